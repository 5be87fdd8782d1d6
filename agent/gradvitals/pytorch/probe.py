"""A glance at a few gradients, cheap enough for every backward, that shows whether they have changed since."""

import ctypes
from collections.abc import Sequence
from typing import Any

from torch import Tensor, strided

from gradvitals.pytorch.patches import version_of

_Window = ctypes.c_char * 512

Glance = list[tuple[int, Any] | None]  # each sentinel gradient's version, and some of its bytes


class Probe:
    def __init__(self) -> None:
        self._sentinels: list[Tensor] = []
        self._chosen_from: Sequence[Tensor] = ()

    def choose(self, parameters: Sequence[Tensor]) -> None:
        """Takes the first and last parameters that have a gradient now, unless the first in use still does."""
        if parameters is not self._chosen_from or not self._sentinels or self._sentinels[0].grad is None:
            live = [p for p in parameters if p.grad is not None]
            self._sentinels, self._chosen_from = live[:1] + live[1:][-1:], parameters

    def glance(self) -> Glance:
        glance: Glance = []
        for parameter in self._sentinels:
            if (grad := parameter.grad) is None:
                glance.append(None)
            elif type(grad) is Tensor and grad.is_cpu and grad.layout is strided and (address := grad.data_ptr()):
                size = grad.nbytes if grad.is_contiguous() else min(grad.element_size(), grad.nbytes)
                glance.append((version_of(grad), _Window.from_address(address)[:size]))
            else:
                glance.append((version_of(grad), b""))
        return glance


def is_cleared(glance: Glance) -> bool:
    return all(seen is None or (seen[1] and not any(seen[1])) for seen in glance)
