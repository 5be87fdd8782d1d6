"""A step's loss, taken from the tensors that backward started from."""

import math
from typing import Any

import torch

from gradvitals.pytorch import internals


class Loss:
    """Their sum is the objective whose gradient the step has, however the loop divides it among micro-batches."""

    __slots__ = ("_is_whole", "_sum")

    def __init__(self) -> None:
        self._sum: float | None = None
        self._is_whole = True

    def add(self, root: Any) -> None:
        """None stands for a backward that may have added to the gradient from a loss that cannot be seen."""
        if type(root) is not torch.Tensor and internals.is_dtensor(root):
            root = internals.local_part(root) if all(p.is_replicate() for p in root.placements) else None
        if type(root) is torch.Tensor and root.is_cpu and root.numel() == 1 and root.is_floating_point():
            self._sum = (self._sum or 0.0) + root.item()
        else:
            self._is_whole = False

    def value(self, scale: float | None) -> float | None:
        if self._sum is None or (scale and math.isinf(self._sum)):  # the scaling itself may have overflowed
            return None
        return self._sum / (scale or 1) if self._is_whole or not math.isfinite(self._sum) else None
