"""Sees the calls of chosen modules, and stores nothing on them.

A forward hook would be saved and copied with its module, break CUDA graphs, and turn off the transformer's fast path.
`Module.__call__` first looks for a compiled call, so `patches` puts `call` in that place, on the class.
"""

import os
import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from gradvitals.activity import clock, overhead_s
from gradvitals.log import swallow
from gradvitals.pytorch import internals
from gradvitals.pytorch.internals import get_eval_frame_callback, sequence_number, skip_code
from gradvitals.stream import has_dormant_stream
from gradvitals_kernels.activations import Meter
from gradvitals_kernels.formats import FINITE

Began = tuple[int, int]  # by `clock`, and by autograd's count of operations
See = Callable[["Tap", nn.Module, Began | None, tuple[Any, ...], dict[str, Any], Any], None]

_taps: dict[int, tuple["Tap", ...]] = {}  # by the module's id
_FUNCTIONS = {nn.Tanh: "tanh", nn.Sigmoid: "sigmoid", nn.Softmax: "softmax", nn.ReLU: "relu", nn.ReLU6: "relu"}
# These make no bad value from a good one, and the next module's sentinel sees any that they pass on.
_HARMLESS = {*_FUNCTIONS, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Dropout, nn.Flatten, nn.Identity} - {nn.Softmax}


def _forget_taps_in_child() -> None:
    """A forked child reports nothing, unless it is a worker of the fork server and may yet train."""
    if not has_dormant_stream():
        _taps.clear()


os.register_at_fork(after_in_child=_forget_taps_in_child)


class Tap:
    """`see` is called when the module returns. Under torch.compile it gets no `Began`, and must read nothing."""

    def __init__(self, name: str, module: nn.Module, see: See) -> None:
        self.name, self.see, self._key = name, see, id(module)
        self.module = weakref.ref(module, self.remove)
        self._registry = _taps  # a module may be freed at exit, when Python has already cleared this file's globals
        self.function = next((name for kind, name in _FUNCTIONS.items() if isinstance(module, kind)), None)
        self.meters = [Meter(self.function)]  # one `nn.ReLU` may serve several layers, so each call in a pass has one
        own = [p for p in internals.own_parameters(module).values() if p is not None]
        is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        self.multiplies = not is_table and any(nn.parameter.is_lazy(p) or p.ndim > 1 for p in own)
        self.is_harmless = type(module) in _HARMLESS
        self.unit_dim = _unit_dim(module, has_parameters=bool(own))  # None: that of the module before it
        self.place: tuple[int, int] | None = None  # sorts as the modules first finished
        self.harmless_grade = FINITE  # the worst that a healthy step has had here, as with masked logits
        _taps[self._key] = (*_taps.get(self._key, ()), self)

    def remove(self, _: object = None) -> None:
        if others := tuple(tap for tap in self._registry.pop(self._key, ()) if tap is not self):
            self._registry[self._key] = others


def _unit_dim(module: nn.Module, *, has_parameters: bool) -> int | None:
    if isinstance(module, nn.Softmax):
        return 1 if module.dim is None else module.dim
    if has_parameters and isinstance(kernel := getattr(module, "kernel_size", None), tuple):
        return -1 - len(kernel)
    if hasattr(module, "num_features") or isinstance(module, nn.GroupNorm):
        return 1
    return -1 if has_parameters else None


def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling() or (taps := _taps.get(id(module))) is None:
        return module._call_impl(*args, **kwargs)
    began = (next(clock), sequence_number()) if get_eval_frame_callback() is None else None
    output = module._call_impl(*args, **kwargs)
    began_s = perf_counter()
    for tap in taps:
        try:
            tap.see(tap, module, began, args, kwargs, output)
        except Exception as error:
            swallow(tap.see, error)
    overhead_s[0] += perf_counter() - began_s
    return output


skip_code(call.__code__)
