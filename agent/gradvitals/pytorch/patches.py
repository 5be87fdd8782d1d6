"""Wraps torch's backward, clip functions, loss scalers and reductions while anything listens, and passes events on.

Wrapping backward costs the same for any number of parameters, where hooks cost a microsecond each, and it survives
parameters being replaced. It also returns after DDP's reduction and after nested backwards.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any, Protocol, cast

import torch
from torch.compiler import is_dynamo_compiling

from gradvitals.activity import overhead_s
from gradvitals.log import swallow
from gradvitals.pytorch import internals, missing_hooks, taps
from gradvitals.pytorch.internals import backward_id, is_making_fx, is_near_compiler, skip_code
from gradvitals.stream import Stream
from gradvitals_kernels.devices.ports import is_capturing

Call = Callable[..., Any]
Wrap = Callable[[Call], Call]


class Listener(Protocol):
    """Hears each event that it has a method for, until its stream closes."""

    stream: Stream


_lock = threading.RLock()
_listeners: tuple[weakref.ref[Listener], ...] = ()
_handlers: dict[str, list[tuple[weakref.ref[Listener], Call]]] = {}  # by event
_installed: dict[tuple[Any, str], tuple[Call, Call]] = {}  # the original and its wrapper


def uncompiled[F: Call](function: F, *, recursive: bool = True) -> F:
    return cast(F, torch.compiler.disable(function, recursive=recursive))


def enter(handler: Call, *arguments: Any) -> Any:
    """The one way from the training loop into a capture: no error gets out, and torch.compile does not get in."""
    if is_near_compiler():
        return _enter_uncompiled(handler, *arguments)  # too slow to take when nothing is being compiled
    began_s = perf_counter()
    try:
        return handler(*arguments)
    except Exception as error:
        swallow(handler, error)
        return None
    finally:
        overhead_s[0] += perf_counter() - began_s


def hook(handler: Call) -> Call:
    return functools.partial(enter, handler)


def _tell(event: str, *arguments: Any) -> None:
    """As `enter`, for each listener."""
    if is_near_compiler():
        _tell_uncompiled(event, *arguments)
        return
    if is_capturing() or is_making_fx():  # the operations are being recorded, and no value can be read
        return
    began_s = perf_counter()
    for reference, method in _handlers.get(event, ()):
        if (listener := reference()) is not None and listener.stream.is_live:
            try:
                method(listener, *arguments)
            except Exception as error:
                swallow(method, error)
                if isinstance(error, AttributeError):  # a private attribute has gone from this torch
                    missing_hooks.report_unread(listener.stream, error)
    overhead_s[0] += perf_counter() - began_s


_enter_uncompiled, _tell_uncompiled = uncompiled(enter), uncompiled(_tell)
for _function in (enter, _tell, is_near_compiler):
    skip_code(_function.__code__)


def _note_compiled_clip() -> bool:
    """Runs while the clip is being traced, and leaves nothing in the graph."""
    _tell("clip_is_compiled")
    return True


torch.compiler.assume_constant_result(_note_compiled_clip)


def _wrap_backward(original: Call) -> Call:
    def backward(*args: Any, **kwargs: Any) -> Any:
        if backward_id() != -1:  # nested, as under reentrant checkpointing
            return original(*args, **kwargs)
        roots = args[0] if args else kwargs.get("tensors")
        loss = roots if (args[1] if len(args) > 1 else kwargs.get("grad_tensors")) is None else None
        _tell("before_backward", loss, roots)
        result = original(*args, **kwargs)
        _tell("after_backward", loss)
        return result

    return uncompiled(backward, recursive=False)


def _wrap_clip_by_norm(original: Call) -> Call:
    def clip(parameters: Any, max_norm: Any, total_norm: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() and _note_compiled_clip():  # there, the clip shows as an edit instead
            return original(parameters, max_norm, total_norm, *args, **kwargs)
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        _tell("before_clip_by_norm", parameters, max_norm, total_norm)
        result = original(parameters, max_norm, total_norm, *args, **kwargs)
        _tell("after_clip")
        return result

    skip_code(clip.__code__)
    return clip


def _wrap_clip_by_value(original: Call) -> Call:
    def clip(parameters: Any, clip_value: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() and _note_compiled_clip():
            return original(parameters, clip_value, *args, **kwargs)
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        _tell("before_clip_by_value", parameters, clip_value)
        result = original(parameters, clip_value, *args, **kwargs)
        _tell("after_clip")
        return result

    skip_code(clip.__code__)
    return clip


def _wrap_scaler(before: str, after: str) -> Wrap:
    def wrap(original: Call) -> Call:
        def method(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if not self.is_enabled():
                return original(self, optimizer, *args, **kwargs)
            _tell(before, optimizer, self)
            result = original(self, optimizer, *args, **kwargs)
            _tell(after, optimizer)
            return result

        return uncompiled(method, recursive=False)

    return wrap


def around(before: str | None, after: str | None, told: int = 1) -> Wrap:
    """The events get the first `told` arguments."""

    def wrap(original: Call) -> Call:
        def function(*args: Any, **kwargs: Any) -> Any:
            if before and not is_dynamo_compiling():
                _tell(before, *args[:told])
            result = original(*args, **kwargs)
            if after and not is_dynamo_compiling():
                _tell(after, *args[:told])
            return result

        skip_code(function.__code__)
        return function

    return wrap


_WRAPPERS: dict[str, Wrap] = {
    "backward": _wrap_backward,
    "module call": lambda original: taps.call,
    "clip by norm": _wrap_clip_by_norm,
    "clip by value": _wrap_clip_by_value,
    "unscale": _wrap_scaler("before_unscale", "after_unscale"),
    "scaler step": _wrap_scaler("before_scaler_step", "after_scaler_step"),
    "graph replay": around("before_replay", None, told=0),
    "wrapper made": around(None, "meet_wrapper"),
    "DDP forward": around("before_ddp_forward", None),
    "DDP finalize": around("before_ddp_finalization", "after_finalization"),
    "joined": around(None, "after_joined_pass"),
    "FSDP1 clip": around("before_fsdp1_clip", "after_clip"),
    "FSDP1 unscale": _wrap_scaler("before_unscale", "after_unscale"),
    "FSDP1 backward": around("in_fsdp1_backward", None, told=2),
    "FSDP2 backward": around("in_fsdp2_backward", None),
    "FSDP2 reduce": around("before_fsdp2_reduction", None, told=2),
    "FSDP2 finalize": around(None, "after_finalization"),
    "stage forward": around("meet_wrapper", None),
    "stage loss": around(None, "after_stage_forward", told=2),
    "stage done": around("meet_wrapper", "after_stage"),
    "stage reduced": around(None, "after_stage"),
}


def targets(*, parallel: bool, forward: bool) -> tuple[dict[tuple[Any, str], Wrap], dict[str, str]]:
    """How to wrap each target that this torch has, and the kind of each one that it lacks."""
    wanted = internals.TARGETS | (internals.PARALLEL_TARGETS if parallel else {})
    wanted |= internals.FORWARD_TARGETS if forward else {}
    found, missing = {}, {}
    for target, kind in wanted.items():
        if (place := internals.resolve(target)) is None:
            missing[target] = kind
        else:
            found[place] = _WRAPPERS[kind]
    return found, missing


def add(listeners: list[Listener], wanted: dict[tuple[Any, str], Wrap]) -> None:
    with _lock:
        _listen([*_live(), *listeners])
        for (owner, name), wrap in wanted.items():
            if (owner, name) not in _installed:
                original = getattr(owner, name)
                wrapper = wrap(original)
                if original is not None:
                    functools.update_wrapper(wrapper, original, updated=())
                _installed[owner, name] = original, wrapper
                setattr(owner, name, wrapper)


def remove_if_unused() -> None:
    with _lock:
        _listen(_live())
        for (owner, name), (original, wrapper) in [] if _listeners else list(_installed.items()):
            if getattr(owner, name) is wrapper:  # else another library has wrapped ours, which stays, inert
                setattr(owner, name, original)
                del _installed[owner, name]


def _listen(listeners: list[Listener]) -> None:
    global _listeners, _handlers
    handlers: dict[str, list[tuple[weakref.ref[Listener], Call]]] = {}
    for listener in listeners:
        for event, method in vars(type(listener)).items():
            handlers.setdefault(event, []).append((weakref.ref(listener), method))
    _listeners, _handlers = tuple(map(weakref.ref, listeners)), handlers


def _live() -> list[Listener]:
    return [listener for reference in _listeners if (listener := reference()) is not None and listener.stream.is_live]
