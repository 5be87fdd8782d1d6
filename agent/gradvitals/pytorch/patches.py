"""Wraps torch's backward, clip functions and loss scaler while any capture is live. All private torch APIs are here.

Wrapping backward costs the same for any number of parameters, where hooks cost a microsecond each, and it survives
parameters being replaced. It also returns after DDP's reduction and after nested backwards.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._dynamo.eval_frame import skip_code
from torch.amp.grad_scaler import GradScaler, OptState
from torch.compiler import is_dynamo_compiling
from torch.nn.utils import clip_grad

from gradvitals.log import swallow

if TYPE_CHECKING:
    from gradvitals.pytorch.capture import Capture

Call = Callable[..., Any]
F = TypeVar("F", bound=Call)

_lock = threading.RLock()
_captures: tuple["weakref.ref[Capture]", ...] = ()
_installed: dict[tuple[Any, str], tuple[Call, Call]] = {}  # the original and its wrapper


def uncompiled(function: F, *, recursive: bool = True) -> F:
    return cast(F, torch.compiler.disable(function, recursive=recursive))


def enter(handler: Call, *arguments: Any) -> Any:
    """The one way from the training loop into a capture: no error gets out, and torch.compile does not get in."""
    if is_dynamo_compiling() or get_eval_frame_callback() is not None:
        return _enter_uncompiled(handler, *arguments)  # too slow to take when nothing is being compiled
    try:
        return handler(*arguments)
    except Exception as error:
        swallow(handler, error)
        return None


def step_hook(handler: Call) -> Call:
    return functools.partial(enter, handler)


def version_of(tensor: torch.Tensor) -> int:
    """Rises with most in-place edits, but not with those made through `.data`."""
    try:
        return tensor._version
    except RuntimeError:  # made in inference mode
        return 0


def members_of(module: torch.nn.Module) -> list[Iterable[Any]]:
    """Live views of a module's own parameters and children."""
    return [module._parameters.values(), module._modules.values()]


def unwrap(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside one layer of torch.compile, DDP or DataParallel, or else the module itself."""
    if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        inner: torch.nn.Module = module.module
        return inner
    return module.get_submodule("_orig_mod") if "_orig_mod" in module._modules else module


def unwrap_optimizer(optimizer: Any) -> Any:
    """Wrappers such as Accelerate's subclass `Optimizer` but have no hooks of their own."""
    while "_optimizer_step_pre_hooks" not in vars(optimizer):
        if not isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
            raise TypeError(f"optimizer takes no step hooks; pass the one inside this {type(optimizer).__name__}")
        optimizer = inner
    return optimizer


def _live() -> list["Capture"]:
    return [capture for reference in _captures if (capture := reference()) is not None and capture.stream.is_live]


def _tell(event: str, *arguments: Any) -> None:
    for reference in _captures:
        if (capture := reference()) is not None and capture.stream.is_live:
            enter(getattr(capture, event), *arguments)


_enter_uncompiled = uncompiled(enter)
for _function in (enter, _tell):
    skip_code(_function.__code__)


def _wrap_backward(original: Call) -> Call:
    def backward(*args: Any, **kwargs: Any) -> Any:
        if torch._C._current_graph_task_id() != -1:  # nested, as under reentrant checkpointing
            return original(*args, **kwargs)
        _tell("before_backward")
        result = original(*args, **kwargs)
        _tell("after_backward", args[0] if args else kwargs["tensors"])
        return result

    return uncompiled(backward, recursive=False)


def _wrap_clip_by_norm(original: Call) -> Call:
    def clip(parameters: Any, max_norm: Any, total_norm: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():  # there, the clip shows as an edit instead
            parameters = _listed(parameters)
            _tell("before_clip_by_norm", parameters, max_norm, total_norm)
        return original(parameters, max_norm, total_norm, *args, **kwargs)

    skip_code(clip.__code__)
    return clip


def _wrap_clip_by_value(original: Call) -> Call:
    def clip(parameters: Any, clip_value: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            parameters = _listed(parameters)
            _tell("before_clip_by_value", parameters, clip_value)
        return original(parameters, clip_value, *args, **kwargs)

    skip_code(clip.__code__)
    return clip


def _listed(parameters: Any) -> list[Any]:
    return [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)


def _wrap_scaler(before: str, after: str) -> Callable[[Call], Call]:
    def wrap(original: Call) -> Call:
        def method(self: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if not self.is_enabled():
                return original(self, optimizer, *args, **kwargs)
            state = self._per_optimizer_states.get(id(optimizer), {})
            _tell(before, optimizer, self._scale, state.get("stage") is OptState.UNSCALED)
            result = original(self, optimizer, *args, **kwargs)
            _tell(after, optimizer)
            return result

        return uncompiled(method, recursive=False)

    return wrap


# `clip_grad_norm_` looks up its second half at each call, so even a copy imported before `attach` is seen.
_TARGETS: list[tuple[Any, str, Callable[[Call], Call]]] = [
    (torch.autograd, "backward", _wrap_backward),
    (clip_grad, "_clip_grads_with_norm_", _wrap_clip_by_norm),
    (torch.nn.utils, "clip_grads_with_norm_", _wrap_clip_by_norm),
    (clip_grad, "clip_grad_value_", _wrap_clip_by_value),
    (torch.nn.utils, "clip_grad_value_", _wrap_clip_by_value),
    (GradScaler, "unscale_", _wrap_scaler("before_unscale", "after_unscale")),
    (GradScaler, "step", _wrap_scaler("before_scaler_step", "after_scaler_step")),
]


def check_torch() -> None:
    needed = [(owner, name) for owner, name, _ in _TARGETS] + [(torch._C, "_current_graph_task_id")]
    if missing := [name for owner, name in needed if not hasattr(owner, name)]:
        raise RuntimeError(f"torch {torch.__version__} is not supported: it has no {', '.join(missing)}")


def add(capture: "Capture") -> None:
    global _captures
    with _lock:
        _captures = (*map(weakref.ref, _live()), weakref.ref(capture))
        for owner, name, wrap in _TARGETS:
            if (owner, name) not in _installed:
                original = getattr(owner, name)
                wrapper = functools.update_wrapper(wrap(original), original, updated=())
                _installed[owner, name] = original, wrapper
                setattr(owner, name, wrapper)


def remove_if_unused() -> None:
    global _captures
    with _lock:
        _captures = tuple(map(weakref.ref, _live()))
        for (owner, name), (original, wrapper) in [] if _captures else list(_installed.items()):
            if getattr(owner, name) is wrapper:  # else another library has wrapped ours, which stays, inert
                setattr(owner, name, original)
                del _installed[owner, name]
