"""Every private torch API that the agent uses. `patches` wraps the functions that are named here.

A new torch release may lack any of them, so none is imported directly. `missing_hooks` says what is lost without one.
"""

import functools
import itertools
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

_FSDP1, _FSDP2 = "torch.distributed.fsdp", "torch.distributed.fsdp._fully_shard._fsdp_param_group"
_STAGE = "torch.distributed.pipelining.stage:_PipelineStageBase"
_INNER_MODULES = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module")

# `clip_grad_norm_` looks up its second half at each call, so even a copy imported before `attach` is seen.
TARGETS = {
    "torch.autograd:backward": "backward",
    "torch.nn.utils.clip_grad:_clip_grads_with_norm_": "clip by norm",
    "torch.nn.utils:clip_grads_with_norm_": "clip by norm",
    "torch.nn.utils.clip_grad:clip_grad_value_": "clip by value",
    "torch.nn.utils:clip_grad_value_": "clip by value",
    "torch.amp:GradScaler.unscale_": "unscale",
    "torch.amp:GradScaler.step": "scaler step",
    "torch.cuda:CUDAGraph.replay": "graph replay",
}
FORWARD_TARGETS = {"torch.nn:Module._compiled_call_impl": "module call"}
PARALLEL_TARGETS = {
    "torch.nn.parallel:DistributedDataParallel.__init__": "wrapper made",
    "torch.nn.parallel:DistributedDataParallel._pre_forward": "DDP forward",
    "torch.nn.parallel:DistributedDataParallel.finalize_backward": "DDP finalize",
    "torch.nn.parallel.distributed:_DDPJoinHook.main_hook": "joined",
    f"{_FSDP1}:FullyShardedDataParallel.clip_grad_norm_": "FSDP1 clip",
    f"{_FSDP1}.sharded_grad_scaler:ShardedGradScaler.unscale_": "FSDP1 unscale",
    f"{_FSDP1}._runtime_utils:_post_backward_hook": "FSDP1 backward",
    f"{_FSDP2}:FSDPParamGroup.pre_backward": "FSDP2 backward",
    f"{_FSDP2}:FSDPParamGroup.post_backward": "FSDP2 backward",
    f"{_FSDP2}:FSDPParamGroup.finalize_backward": "FSDP2 finalize",
    f"{_FSDP2}:foreach_reduce": "FSDP2 reduce",
    f"{_STAGE}.forward_one_chunk": "stage forward",
    "torch.distributed.pipelining.schedules:_PipelineSchedule._maybe_compute_loss": "stage loss",
    f"{_STAGE}.perform_reduce_grad": "stage done",
    f"{_STAGE}.scale_grads": "stage done",
    f"{_STAGE}.wait_for_gradient_reduction": "stage reduced",
}


def resolve(target: str) -> tuple[Any, str] | None:
    """The module or class that holds a target, and its name there. None if this torch has no such thing."""
    module, _, path = target.partition(":")
    holder, _, name = path.rpartition(".")
    try:
        owner = pkgutil.resolve_name(f"{module}:{holder}" if holder else module)
    except (ImportError, AttributeError):
        return None
    return (owner, name) if hasattr(owner, name) else None


missing_essentials: list[str] = []  # without any of these, no hook is safe


def _function(target: str, *, is_essential: bool = True) -> Any:
    """A function that this torch lacks does nothing, and returns None."""
    if (found := resolve(target)) is not None:
        return getattr(*found)
    if is_essential:
        missing_essentials.append(target)
    return lambda *arguments: None


# Autograd and the compiler.

get_eval_frame_callback: Callable[[], object] = _function("torch:_C._dynamo.eval_frame.get_eval_frame_callback")
skip_code: Callable[[Any], None] = _function("torch._dynamo.eval_frame:skip_code")
backward_id: Callable[[], int] = _function("torch:_C._current_graph_task_id")  # -1 outside a backward
sequence_number: Callable[[], int] = _function("torch:_C._autograd._get_sequence_nr")  # of the next operation
no_dispatch_modes: Callable[[], Any] = _function("torch:_C._DisableTorchDispatch")
at_end_of_backward: Callable[[Any], None] = _function("torch.autograd:Variable._execution_engine.queue_callback")
is_tracing: Callable[[], bool] = _function("torch:_C._is_tracing", is_essential=False)  # for TorchScript
_count_dispatch_modes: Callable[[], int] = _function("torch:_C._len_torch_dispatch_stack", is_essential=False)
_proxy_mode: Callable[[], object] = _function("torch.fx.experimental.proxy_tensor:get_proxy_mode", is_essential=False)


def is_near_compiler() -> bool:
    return is_dynamo_compiling() or get_eval_frame_callback() is not None


def is_autograd_compiled() -> bool:
    return getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False)


def is_making_fx() -> bool:
    """Whether `make_fx` is recording this thread's operations. It refuses any reading of a value."""
    return bool(_count_dispatch_modes()) and _proxy_mode() is not None


def is_custom(node: Any) -> bool:
    """Whether an autograd node runs the backward of a `torch.autograd.Function`."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)


class AfterCustomBackward:
    """Calls `see` with the gradient for each of a custom node's edges, as a hook would. The engine knows of no hook."""

    def __init__(self, node: Any, see: Callable[[tuple[Any, ...]], object]) -> None:
        self._node, self._see = node, see
        self._methods = [name for name in ("apply", "apply_boxed") if hasattr(node, name)]
        for name in self._methods:
            setattr(node, name, functools.partial(self._call, getattr(node, name)))

    def _call(self, method: Callable[..., Any], *gradients: Any) -> Any:
        result = method(*gradients)
        # It returns a value for each argument of forward, and only those that need a gradient have an edge.
        needed = itertools.compress(result if isinstance(result, tuple) else [result], self._node.needs_input_grad)
        self._see(tuple(None if target is None else next(needed, None) for target, _ in self._node.next_functions))
        return result

    def remove(self) -> None:
        for name in self._methods:
            vars(self._node).pop(name, None)


def sequence_number_of(node: Any) -> int:
    number: int = node._sequence_nr()
    return number


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name.removeprefix("_raw_saved_") for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_by(node: Any) -> Iterator[tuple[str, Tensor]]:
    """Leaves out what is freed, was changed in place, or is behind a hook: to unpack that may run forward again."""
    if is_custom(node) and getattr(node._forward_cls, "clear_saved_tensors_on_access", False):
        return  # they can be read only once, and backward needs them
    for name in _saved_names(node.__class__):
        try:
            raw = getattr(node, f"_raw_saved_{name}")
            several = isinstance(raw, tuple | list)
            if any(one is not None and one.unpack_hook is not None for one in (raw if several else [raw])):
                continue
            values = node.saved_tensors if is_custom(node) else getattr(node, f"_saved_{name}")
        except RuntimeError:
            continue
        named = [(f"{name}{i}", value) for i, value in enumerate(values)] if several else [(name, values)]
        yield from (pair for pair in named if pair[1] is not None)


def version_of(tensor: Tensor) -> int:
    """Rises with most in-place edits, but not with those made through `.data`."""
    try:
        return tensor._version
    except RuntimeError:  # made in inference mode
        return 0


def gradient_versions(parameters: list[Tensor]) -> int:
    try:
        return sum([gradient._version for p in parameters if (gradient := p.grad) is not None])
    except RuntimeError:  # as in `version_of`
        return 0


def scaler_state(scaler: Any, optimizer: object) -> tuple[Tensor | None, bool]:
    """The scale, and whether this optimizer's gradients have been unscaled."""
    stage = scaler._per_optimizer_states.get(id(optimizer), {}).get("stage")
    return scaler._scale, stage is not None and stage.name == "UNSCALED"


# Modules and optimizers.


def own_parameters(module: Module) -> dict[str, Any]:
    return module._parameters


def children(module: Module) -> dict[str, Any]:
    return module._modules


def unwrap(module: Module) -> Module:
    """The module inside one layer of compilation, data parallelism or checkpointing, or else the module itself."""
    if isinstance(module, DistributedDataParallel | torch.nn.DataParallel):
        inner: Module = module.module
        return inner
    return next((module.get_submodule(name) for name in _INNER_MODULES if name in module._modules), module)


def unwrap_optimizer(optimizer: Any) -> Any:
    """Wrappers such as Accelerate's subclass `Optimizer` but have no hooks of their own."""
    while not _takes_step_hooks(optimizer):
        inner = getattr(optimizer, "optimizer", getattr(optimizer, "optim", None))
        if not isinstance(inner, torch.optim.Optimizer):
            raise TypeError(f"optimizer takes no step hooks; pass the one inside this {type(optimizer).__name__}")
        optimizer = inner
    return optimizer


def _takes_step_hooks(optimizer: Any) -> bool:
    """A wrapper may pass the call on to the optimizer inside it, which then is the one that steps."""
    try:
        handle = optimizer.register_step_pre_hook(lambda *arguments: None)
    except AttributeError:
        return False
    handle.remove()
    return any(value is handle.hooks_dict_ref() for value in vars(optimizer).values())


# Parallelism.


def is_dtensor(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and "_local_tensor" in getattr(type(tensor), "__slots__", ())


def local_part(tensor: Any, *, wait: bool = True) -> Any:
    """What this rank holds of a DTensor. To wait for a collective that is under way is what the optimizer does next."""
    local = tensor._local_tensor
    if type(local) is not Tensor and hasattr(local, "trigger_wait"):
        return local.trigger_wait() if wait else local.elem
    return local


def settled_part(tensor: Any) -> Any:
    """As `local_part`, or a subclass if a collective may still be writing it."""
    return tensor._local_tensor


def is_compiled(module: Module) -> bool:
    return "_orig_mod" in module._modules or "_compiled_call_impl" in vars(module)


def reduced_by(ddp: Any) -> list[Tensor]:
    parameters: list[Tensor] = ddp._module_parameters
    return parameters


def keeps_replicas_equal(ddp: Any) -> bool:
    return not any(getattr(hook, "__name__", "") == "post_localSGD_hook" for hook, _ in ddp._comm_hooks)


def begins_a_reduction(ddp: Any) -> bool:
    """Of a forward that is about to run. One that follows it may reset what `will_reduce` reads."""
    return torch.is_grad_enabled() and bool(ddp.require_backward_grad_sync)


def is_finalized_by_hand(ddp: Any) -> bool:
    return getattr(ddp, "require_manual_backward_finalization", False)


def is_joined(ddp: Any) -> bool:
    """Whether it is under `Join`, for ranks with uneven inputs."""
    return getattr(getattr(ddp, "_join_config", None), "enable", False)


def will_reduce(ddp: Any, *, in_pipeline: bool, begun: bool) -> bool:
    """Whether DDP's own hooks reduce the coming backward. A pipeline decides at backward, and others at forward."""
    prepared = ddp.require_backward_grad_sync if in_pipeline else begun or ddp.require_forward_param_sync
    return bool(prepared and not ddp._use_python_reducer)


def pipeline_loss(schedule: Any) -> tuple[Tensor, float] | None:
    """The last stage's newest loss, and the weight that its gradient will have. None in an evaluation."""
    if not (schedule._has_backward and schedule._internal_losses):
        return None
    return schedule._internal_losses[-1].detach(), 1 / schedule._n_microbatches if schedule.scale_grads else 1.0


def is_fsdp2(module: Module) -> bool:
    return isinstance(module, getattr(sys.modules.get(_FSDP1), "FSDPModule", ()))


def fsdp2_stand_ins(module: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Each unsharded parameter that FSDP2 puts in the model for a time, and the sharded one that it stands for."""
    for group in module._get_fsdp_state()._fsdp_param_groups if is_fsdp2(module) else ():
        yield from ((p._unsharded_param, p.sharded_param) for p in group.fsdp_params if hasattr(p, "_unsharded_param"))


def fsdp2_parameters(fsdp_params: Iterable[Any]) -> list[Tensor]:
    return [one.sharded_param for one in fsdp_params]


def fsdp2_mesh(fsdp_params: list[Any]) -> Any:
    return fsdp_params[0].mesh_info.mesh


class FlatPart(NamedTuple):
    """One parameter within an FSDP1 flat parameter."""

    module: Module
    name: str
    shape: torch.Size
    flat: Tensor
    span: slice  # of this rank's shard of `flat`
    original: Tensor | None  # with `use_orig_params`


def is_fsdp1(module: object) -> bool:
    return isinstance(module, Module) and "_fsdp_wrapped_module" in module._modules


def is_flattened(parameter: Tensor) -> bool:
    return hasattr(parameter, "_fsdp_flattened")


def fsdp1_parts(wrapper: Any) -> Iterator[FlatPart]:
    if (flat := wrapper._flat_param) is not None:
        for i, (info, shard) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
            start = shard.offset_in_shard or 0
            span, original = slice(start, start + (shard.numel_in_shard or 0)), flat._params and flat._params[i]
            yield FlatPart(info.module, info.param_name, flat._shapes[i], flat, span, original)


def fsdp1_managed(wrapper: Any) -> list[tuple[Module, str]]:
    """Every place in the model where FSDP1 swaps tensors in and out."""
    flat = wrapper._flat_param
    infos = () if flat is None else (*flat._param_infos, *flat._shared_param_infos)
    return [(wrapper.module, "_flat_param"), *((info.module, info.param_name) for info in infos)]


def fsdp1_groups(wrapper: Any) -> tuple[Any, Any]:
    """The process groups that shard its parameters and that replicate them; either may be None."""
    if wrapper._handle is not None and wrapper._handle.uses_sharded_strategy:
        return wrapper.process_group, vars(wrapper).get("_inter_node_pg")
    return None, wrapper.process_group


def fsdp1_weights(flat: Any) -> Tensor:
    shard: Tensor = flat._local_shard
    return shard


def fsdp1_backward(wrapper: Any, handle: Any) -> tuple[list[Tensor], Tensor | None]:
    """The handle's parameters, and its gradient if that is about to be reduced."""
    flat = handle.flat_param
    return flat._params or [flat], flat.grad if wrapper._sync_gradients else None
