"""The parallel set-ups that are tested, by their names in tests/parallel/setups.py."""

BLAMED = [
    "Ddp",
    "DdpNoSync",
    "DdpBucketViews",
    "DdpStaticGraph",
    "DdpUnused",
    "DdpReentrant",
    "DdpAfterAttach",
    "DdpInnerModule",
    "DdpCompiled",
    "DdpFinalized",
    "DdpFinalizedBucketViews",
    "DdpFinalizedInBackward",
    "Zero",
    "ByHand",
    "Fsdp2",
    "Fsdp2NoSync",
    "Fsdp2AfterAttach",
    "Fsdp2Finalized",
    "Fsdp2FinalizedNoSync",
    "Fsdp2LastBackward",
    "Hsdp",
    "Fsdp1",
    "Fsdp1OriginalParameters",
    "Fsdp1Hybrid",
    "Fsdp1NoShard",
]
HEALTHY = [
    *BLAMED,
    "TensorParallel",
    "SequenceParallel",
    "Fsdp2AndTensorParallel",
    "Pipeline",
    "Pipeline1F1B",
    "PipelineZeroBubble",
    "PipelineAndFsdp2",
    "PipelineInterleavedAndFsdp2",
]
ON_A_DEVICE = [
    "DdpNoSync",
    "DdpBucketViews",
    "DdpFinalized",
    "Fsdp2",
    "Fsdp2Finalized",
    "Fsdp1",
    "SequenceParallel",
    "Pipeline",
]
CLIPPED_BY_HAND = ["DdpFinalized", "DdpFinalizedInBackward", "Fsdp2Finalized", "PipelineInterleavedAndFsdp2"]
# A name that torch is made to lack, and a set-up that needs it.
MISSING_HOOKS = {
    "DistributedDataParallel._pre_forward": "DdpNoSync",
    "DistributedDataParallel.finalize_backward": "DdpFinalized",
    "FullyShardedDataParallel.clip_grad_norm_": "Fsdp1",
    "_post_backward_hook": "Fsdp1",
    "FSDPParamGroup.pre_backward": "Fsdp2",
    "FSDPParamGroup.post_backward": "Fsdp2",
    "FSDPParamGroup.finalize_backward": "Fsdp2",
    "foreach_reduce": "Fsdp2",
    "forward_one_chunk": "Pipeline",
    "_maybe_compute_loss": "Pipeline",
    "perform_reduce_grad": "Pipeline",
    "scale_grads": "Pipeline",
    "wait_for_gradient_reduction": "PipelineInterleavedAndFsdp2",
}
OWN_CLIP = ["Ddp", "Fsdp2", "Hsdp", "SequenceParallel", "Fsdp2AndTensorParallel"]
