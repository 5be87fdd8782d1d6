"""Tells a DeepSpeed engine that can be read from one that cannot. A set-up that is not known to be right is refused."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from gradvitals.integrations.deepspeed import shards

VERSION = "0.20"  # its private buffers, and when they hold what, change from release to release

_ENGINE = "deepspeed.runtime.engine"
_SHARDS: dict[str, type[shards.Shards]] = {
    "deepspeed.runtime.fp16.unfused_optimizer.FP16_UnfusedOptimizer": shards.Unfused,
    "deepspeed.runtime.fp16.fused_optimizer.FP16_Optimizer": shards.Fused,
    "deepspeed.runtime.bf16_optimizer.BF16_Optimizer": shards.Bf16,
    "deepspeed.runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer": shards.Stage2,
    "deepspeed.runtime.zero.stage3.DeepSpeedZeroOptimizer_Stage3": shards.Stage3,
}
# Stages 1 to 3 leave one of these on each parameter that they train.
_MARKS = ("_zero_optimizer", "_z3_optimizer", "_hp_mapping")


def is_engine(model: object) -> bool:
    return isinstance(model, getattr(sys.modules.get(_ENGINE), "DeepSpeedEngine", ()))


def is_under_zero(parameters: Iterable[Any]) -> bool:
    return _ENGINE in sys.modules and any(getattr(p, mark, None) is not None for p in parameters for mark in _MARKS)


def refuse_parts_of_an_engine(model: torch.nn.Module, optimizer: object) -> None:
    """Only the engine knows the loss scale, and which flat tensor holds which parameter."""
    is_wrapped = any(_name_of(one) in _SHARDS for one in (optimizer, getattr(optimizer, "optimizer", None)))
    if is_wrapped or is_under_zero(model.parameters()):
        raise TypeError("DeepSpeed trains this model: pass the engine that `deepspeed.initialize` returned instead")


def shards_of(engine: Any, optimizer: object) -> shards.Shards:
    """`optimizer` is what the user passed, if anything."""
    version = sys.modules["deepspeed"].__version__
    if version.split(".")[:2] != VERSION.split("."):
        raise RuntimeError(f"DeepSpeed {version} is not supported: gradvitals needs DeepSpeed {VERSION}.x")
    require(sys.modules[_ENGINE], "_ENGINE_BACKWARD_GRAPH_TRACKER")
    require(engine, "_running_engine_backward global_steps")
    if obstacle := _obstacle(engine):
        raise RuntimeError(f"DeepSpeed with {obstacle} is not supported: its gradients cannot be read correctly")
    kind = _SHARDS.get(_name_of(engine.optimizer), shards.Shards)
    require(engine.optimizer, kind.needs)
    ours = engine.optimizer, engine.basic_optimizer
    if optimizer is not None and optimizer not in ours and getattr(optimizer, "optimizer", None) not in ours:
        raise ValueError("optimizer is not this DeepSpeed engine's. Leave it out: the engine has its own")
    return kind(engine.optimizer)


def require(holder: Any, names: str) -> None:
    for name in names.split():
        if not hasattr(holder, name):
            owner = getattr(holder, "__name__", type(holder).__name__)
            raise RuntimeError(f"this build of DeepSpeed is not supported: it has no {owner}.{name}")


def is_in_an_engines_backward() -> bool:
    """As opposed to `loss.backward()`."""
    return bool(sys.modules[_ENGINE]._ENGINE_BACKWARD_GRAPH_TRACKER.is_current_graph_registered())


def _obstacle(engine: Any) -> str | None:
    inner, outer = getattr(engine, "basic_optimizer", None), engine.optimizer
    offloads = engine.zero_offload_optimizer(), engine.zero_offload_param()
    obstacles = {
        f"a {type(engine).__name__}": _name_of(engine) != f"{_ENGINE}.DeepSpeedEngine",
        "no torch optimizer": not isinstance(inner, torch.optim.Optimizer),
        f"a {type(outer).__name__}": outer is not inner and _name_of(outer) not in _SHARDS,
        "a mixture of experts": engine.has_moe_layers,
        "tensor or sequence parallelism": (
            engine.dp_world_size != dist.get_world_size()
            or max(engine.autotp_size(), engine.sequence_parallel_size) > 1
        ),
        "NVMe offload": any(offload is not None and offload.device == "nvme" for offload in offloads),
        "DeepCompile": engine.is_deepcompile_enabled(),
        "Muon under ZeRO": engine.zero_optimization() and "muon" in type(inner).__name__.lower(),
        "torch_autocast in float16": engine.torch_autocast_enabled() and engine.torch_autocast_dtype() is torch.float16,
    }
    return next((name for name, is_met in obstacles.items() if is_met), None)


def _name_of(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"
