"""A glance at a few gradients, cheap enough for every backward, that shows whether they have changed since.

A glance at a device has no values. `Probe.with_values` fetches them, to be known later.
"""

import ctypes
from collections.abc import Sequence
from typing import Any
from weakref import ref

from torch import Tensor, strided

from gradvitals.pytorch.internals import is_dtensor, local_part, version_of
from gradvitals_kernels.arrays import LARGEST_OFFSET, has_memory
from gradvitals_kernels.devices.sampling import first_bytes
from gradvitals_kernels.later import Soon, when_known

_WINDOW_BYTES = 512
_window_at = (ctypes.c_char * _WINDOW_BYTES).from_address
_ORDINARY_TOP_BYTES = bytes(byte for byte in range(256) if byte & 0x7C != 0x7C)  # in every float format

Look = tuple[object, int, Any]  # a tensor's storage, weakly; its version; and some of its bytes, or None if far
Glance = list[Look | None]


class Probe:
    def __init__(self) -> None:
        self._sentinels: list[Tensor] = []
        self._chosen_from: Sequence[Tensor] = ()
        self.is_on_orphans = False

    def choose(self, parameters: Sequence[Tensor], orphans: Sequence[int]) -> None:
        """Takes the first and last parameters that have a gradient now, unless the first in use still does.

        The orphans, which no optimizer clears, are the last resort.
        """
        is_usable = self._sentinels and self._sentinels[0].grad is not None and not self.is_on_orphans
        if parameters is not self._chosen_from or not is_usable:
            live = [p for p in parameters if p.grad is not None]
            orphaned = {id(parameters[i]) for i in orphans}
            optimized = [p for p in live if id(p) not in orphaned]
            live, self.is_on_orphans = optimized or live, not optimized
            live = [p for p in live if _held(p.grad).numel()] or live  # a rank's shard may be empty
            self._sentinels, self._chosen_from = live[:1] + live[1:][-1:], parameters

    def sees_non_finite(self, glance: Soon[Glance]) -> Soon[bool]:
        """In the first gradient, which a NaN from anywhere in backward reaches. All but infinite counts too."""
        gradient = self._sentinels[0].grad if self._sentinels else None  # `grad_dtype` may give it a dtype of its own
        return gradient is not None and when_known(_begins_non_finite, glance, gradient.element_size())

    def with_values(self, glance: Glance) -> Soon[Glance]:
        """Of a glance that has just been taken."""
        if not is_far(glance):
            return glance
        return when_known(
            _as_list, *(look and with_values(look, p.grad) for look, p in zip(glance, self._sentinels, strict=False))
        )

    def glance(self) -> Glance:
        return [None if (grad := parameter.grad) is None else look_at(grad) for parameter in self._sentinels]


def _held(tensor: Any) -> Any:
    return local_part(tensor, wait=False) if is_dtensor(tensor) else tensor


def look_at(tensor: Tensor) -> Look:
    if type(tensor) is not Tensor:
        tensor = _held(tensor)
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return None, version_of(tensor), b""
    if tensor.layout is not strided:
        return None, version_of(tensor), b""
    window: Any = b""
    if ((is_cpu := tensor.is_cpu) or tensor.device.type != "xla") and (
        (address := tensor.data_ptr()) > LARGEST_OFFSET or has_memory(tensor)
    ):
        size = tensor.nbytes if tensor.is_contiguous() else min(tensor.element_size(), tensor.nbytes)
        window = _window_at(address)[:size] if is_cpu else None if size else b""
    return ref(tensor.untyped_storage()), version_of(tensor), window


def with_values(look: Look, tensor: Any) -> Soon[Look]:
    if look[2] is not None:
        return look
    return when_known(lambda window: (*look[:2], window), first_bytes(_held(tensor), _WINDOW_BYTES))


def _as_list(*looks: Look | None) -> Glance:
    return list(looks)


def _begins_non_finite(glance: Glance, size: int) -> bool:
    return bool(glance and glance[0] and glance[0][2][size - 1 :: size].translate(None, _ORDINARY_TOP_BYTES))


def is_far(glance: Glance) -> bool:
    return None in [look[2] for look in glance if look]


def is_cleared(glance: Glance) -> bool:
    return all(look is None or (look[2] and not any(look[2])) for look in glance)


def holds_values(glance: Glance) -> bool:
    """Those that are far are taken to."""
    return any(look is not None and (look[2] is None or look[2].strip(b"\0")) for look in glance)


def is_replaced(before: Glance, now: Glance) -> bool:
    """Whether the gradients are other tensors now, rather than the same ones edited."""
    return any(old and new and old[0] != new[0] for old, new in zip(before, now, strict=False))
