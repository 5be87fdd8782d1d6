"""The DeepSpeed configurations that the job trains and the tests then check."""

GUILTY = 1
LIMIT = 0.5
BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8}}
BF16_IN_FP32 = BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


def config(stage, more=None, **zero):
    return {
        "train_micro_batch_size_per_gpu": 16,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": LIMIT,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 150, "allgather_bucket_size": 1000, **zero},
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,
    } | (more or {})


_PRECISIONS = {"fp32": {}, "bf16": BF16, "fp16": FP16}
_UNMANAGED = {"managed_gradient_accumulation": False}
# Each has its configuration, and the job's options.
HEALTHY = {
    **{f"{stage}-{name}": (config(stage, more), {}) for stage in range(4) for name, more in _PRECISIONS.items()},
    **{f"{stage}-bf16-in-fp32": (config(stage, BF16_IN_FP32), {}) for stage in (1, 2, 3)},
    **{f"{stage}-offload": (config(stage, **OFFLOAD), {}) for stage in (1, 2, 3)},
    **{f"{stage}-idle": (config(stage), {"idle": True}) for stage in range(4)},
    **{f"{stage}-unmanaged": (config(stage, _UNMANAGED), {}) for stage in (0, 2)},
    "0-bf16-fused": (config(0, BF16), {"fused": True}),
    "0-fp16-fused": (config(0, FP16), {"fused": True}),
    "2-bf16-unchecked": (config(2, {"bf16": {"enabled": True, "check_grad_overflow": False}}), {}),
    "1-overlap": (config(1, overlap_comm=True), {}),
    "1-unclipped": (config(1, {"gradient_clipping": 0}), {}),
    "2-direct-backward": (config(2), {"direct": True}),
    "2-fp16-direct-backward": (config(2, FP16), {"direct": True}),
    "2-round-robin": (config(2, round_robin_gradients=True), {}),
    "2-aligned": (config(2, parameter_alignment=True), {}),
    "2-scattered": (config(2, contiguous_gradients=False), {}),
    "2-bf16-in-fp32-offload": (config(2, BF16_IN_FP32, **OFFLOAD), {}),
    "2-autocast": (config(2, {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}), {}),
    "3-released": (config(3, stage3_param_persistence_threshold=0, sub_group_size=20), {}),
    "3-idle-offload": (config(3, offload_param={"device": "cpu"}, **OFFLOAD), {"idle": True}),
}
ON_DEVICE = ["0-fp32", "2-fp16", "3-bf16"]
LONG = ["0-bf16", "1-bf16-in-fp32", "2-fp16", "2-offload", "3-bf16"]
# Each has whether DeepSpeed applies an update with a NaN in it.
SPOILED = {
    "0-fp32": True,
    "0-bf16": False,
    "1-bf16": False,
    "1-bf16-in-fp32": False,
    "2-bf16-unchecked": True,
    "2-offload": False,
    "3-bf16": False,
}
