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
    "Zero",
    "ByHand",
    "Fsdp2",
    "Fsdp2NoSync",
    "Fsdp2AfterAttach",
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
]
ON_A_DEVICE = ["DdpNoSync", "DdpBucketViews", "Fsdp2", "Fsdp1", "SequenceParallel", "Pipeline"]
OWN_CLIP = ["Ddp", "Fsdp2", "Hsdp", "SequenceParallel", "Fsdp2AndTensorParallel"]
