"""A glance at a few gradients, cheap enough for every backward, that shows whether they have changed since."""

import ctypes
from collections.abc import Sequence

import torch

from gradvitals.pytorch.patches import version_of

_SENTINELS = 4
_SAMPLE_BYTES = 256

Glance = list[tuple[int, bytes] | None]  # each sentinel gradient's version, and some of its bytes


class Probe:
    def __init__(self) -> None:
        self._sentinels: list[torch.Tensor] = []
        self._chosen_from: Sequence[torch.Tensor] = ()

    def choose(self, parameters: Sequence[torch.Tensor]) -> None:
        """Spreads the sentinels over the parameters that have a gradient now, unless those in use still do."""
        if parameters is not self._chosen_from or all(p.grad is None for p in self._sentinels):
            live = [p for p in parameters if p.grad is not None]
            places = {place * (len(live) - 1) // (_SENTINELS - 1) for place in range(_SENTINELS)} if live else ()
            self._sentinels, self._chosen_from = [live[place] for place in places], parameters

    def glance(self) -> Glance:
        return [None if (grad := p.grad) is None else (version_of(grad), _sample(grad)) for p in self._sentinels]


def is_cleared(glance: Glance) -> bool:
    return all(seen is None or (seen[1] and not any(seen[1])) for seen in glance)


def _sample(grad: torch.Tensor) -> bytes:
    plain = type(grad) is torch.Tensor and grad.is_cpu and grad.layout is torch.strided
    if not plain or not (address := grad.data_ptr()):
        return b""
    size = grad.nbytes if grad.is_contiguous() else min(grad.element_size(), grad.nbytes)
    return ctypes.string_at(address, min(size, _SAMPLE_BYTES))
