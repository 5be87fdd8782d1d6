"""Whether a call of one of torch's clip functions shrank the gradient, and by how much."""

import math
from typing import Any

import numpy as np
import torch

from gradvitals.pytorch.parameters import Parameters
from gradvitals.reading import Reading
from gradvitals_kernels import summarize
from gradvitals_kernels.formats import ABS_MAX, COUNT, INFS, NORM
from gradvitals_protocol.messages import Facts

_TORCH_EPSILON = 1e-6  # which it adds to the norm


class Clip:
    """One call, from just before it. `reading` is from before the step's first."""

    def __init__(self, parameters: Parameters, clipped: list[Any], reading: Reading, facts: Facts) -> None:
        self._parameters, self._clipped, self._reading, self._facts = parameters, clipped, reading, facts
        self.spreads_nan = False
        self._witness: tuple[int, float] | None = None

    def by_value(self, limit: Any) -> None:
        if not self._facts.clipped:
            rows = self._reading.summaries.table[self._parameters.positions_of(self._clipped)]
            self._facts.clipped = bool(rows[:, ABS_MAX].max() > float(limit) or rows[:, INFS].any())
        else:
            self._facts.clip_factor = None

    def by_norm(self, limit: Any, total_norm: Any) -> None:
        if type(total_norm) is torch.Tensor and total_norm.is_cpu:
            self.spreads_nan = not math.isfinite(total := total_norm.item())
            if total > float(limit):
                self._shrank(float(limit) / (total + _TORCH_EPSILON))
            return
        # To read a DTensor's norm would take a collective. A small gradient shows afterwards what the clip did.
        table = self._reading.summaries.table
        positions = np.array(self._parameters.positions_of(self._clipped))
        if len(positions := positions[table[positions, NORM] > 0]):
            position = int(positions[table[positions, COUNT].argmin()])
            self._witness = position, self._norm_at(position)

    def finish(self) -> None:
        if self._witness and (after := self._norm_at(self._witness[0])) < self._witness[1]:
            self._shrank(after / self._witness[1])

    def _norm_at(self, position: int) -> float:
        return summarize([self._parameters.gradient_at(position)])[0].norm

    def _shrank(self, factor: float) -> None:
        """One factor tells the story only of the step's one clip, of all its gradients, with no 16-bit rounding."""
        facts = self._facts
        exact = not facts.clipped and not self._reading.has_16_bit_values()
        left_out = self._parameters.ids.difference(map(id, self._clipped))
        if left_out and any(id(p) in left_out and p.grad is not None for p in self._parameters.tensors):
            exact = False
        facts.clipped, facts.clip_factor = True, factor if exact else None
