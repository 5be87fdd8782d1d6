"""Stands in for the closure that a loop passes to `optimizer.step`."""

from collections.abc import Callable
from typing import Any

import torch

from gradvitals.pytorch.internals import skip_code

Caller = Callable[[int, Callable[[], Any]], Any]  # given the number of the call, it makes the call


class _Watched:
    def __init__(self, closure: Callable[..., Any], caller: Caller) -> None:
        self.__wrapped__, self._caller, self._calls = closure, caller, 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._calls += 1
        return self._caller(self._calls, lambda: self.__wrapped__(*args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)


skip_code(_Watched.__call__.__code__)


def watch_closure(args: tuple[Any, ...], kwargs: dict[str, Any], caller: Caller) -> tuple[Any, Any] | None:
    """The arguments of `step`, the optimizer first, with their closure watched. None if they have no closure."""
    if _is_closure(kwargs.get("closure")):
        return args, kwargs | {"closure": _Watched(kwargs["closure"], caller)}
    if len(args) > 1 and _is_closure(args[1]):
        return (args[0], _Watched(args[1], caller), *args[2:]), kwargs
    return None


def _is_closure(value: object) -> bool:
    return callable(value) and not isinstance(value, torch.nn.Module | type)
