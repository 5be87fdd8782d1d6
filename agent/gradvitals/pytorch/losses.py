"""A step's loss, taken from the tensors that backward started from."""

import math
from typing import Any

import torch

from gradvitals.notes import Number, read_number
from gradvitals.pytorch import internals
from gradvitals_kernels.later import Soon, is_known, value_of


class Loss:
    """Their sum is the objective whose gradient the step has, however the loop divides it among micro-batches."""

    __slots__ = ("_is_whole", "_sum", "_terms")

    def __init__(self) -> None:
        self._sum: float | None = None
        self._terms: list[tuple[Number, float | None]] = []  # not yet in the sum; with no weight, a restart
        self._is_whole = True

    def add(self, root: Any, weight: float = 1.0) -> None:
        """None stands for a backward that may have added to the gradient from a loss that cannot be seen."""
        if type(root) is not torch.Tensor and internals.is_dtensor(root):
            root = internals.local_part(root) if all(p.is_replicate() for p in root.placements) else None
        is_number = type(root) is torch.Tensor and root.numel() == 1 and root.is_floating_point()
        if is_number and root.is_cpu and not self._terms:
            self._sum = (self._sum or 0.0) + root.item() * weight
        else:
            self._terms.append((read_number("the loss", root) if is_number else None, weight))
            self._add_up()

    def start_again_if(self, was_cleared: Soon[bool]) -> None:
        self._terms.append((was_cleared, None))

    def is_known(self) -> bool:
        self._add_up()
        return not self._terms

    def value(self, scale: float | None) -> float | None:
        """Of the terms that are known."""
        if self._terms:
            self._add_up()
        if self._sum is None or (scale and math.isinf(self._sum)):  # the scaling itself may have overflowed
            return None
        return self._sum / (scale or 1) if self._is_whole or not math.isfinite(self._sum) else None

    def _add_up(self) -> None:
        while self._terms and is_known(self._terms[0][0]):
            term, weight = self._terms.pop(0)
            number = value_of(term)
            if weight is None:
                self._sum, self._is_whole = (None, True) if number else (self._sum, self._is_whole)
            elif number is None:
                self._is_whole = False
            else:
                self._sum = (self._sum or 0.0) + number * weight
