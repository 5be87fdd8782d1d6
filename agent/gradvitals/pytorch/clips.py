"""Whether a call of one of torch's clip functions shrank the gradient, and by how much."""

import heapq
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gradvitals.notes import Number, read_number
from gradvitals.pytorch.edits import Shot
from gradvitals.pytorch.parameters import Parameters
from gradvitals_kernels import Summaries
from gradvitals_kernels.formats import ABS_MAX, INFS, NANS
from gradvitals_kernels.later import Soon, known_or, value_of
from gradvitals_kernels.spans import locate
from gradvitals_kernels.summary import summarize_spans
from gradvitals_protocol.messages import Facts

TORCH_EPSILON = 1e-6  # which it adds to the norm
_WITNESSES = 8


class Clip:
    """One call. `shot` is from before the first since backward. It is judged once its figures are known."""

    def __init__(self, shot: Shot) -> None:
        self.shot = shot
        self._limit: Number = None
        self._total_norm: Number = None
        self._by_value: list[int] | None = None  # the positions that it covers
        self._is_of_all = False
        self._witnesses: list[int] = []
        self._witnessed: list[Soon[Summaries]] = []  # before and after

    def by_value(self, parameters: Parameters, clipped: list[Any], limit: Any) -> None:
        self._limit, self._by_value = read_number("the clip's limit", limit), parameters.positions_of(clipped)

    def by_norm(self, parameters: Parameters, clipped: list[Any], limit: Any, total_norm: Any) -> None:
        left_out = () if clipped is parameters.tensors else parameters.ids.difference(map(id, clipped))
        self._is_of_all = not (left_out and any(id(p) in left_out and p.grad is not None for p in parameters.tensors))
        if type(total_norm) in (torch.Tensor, float):
            self._limit, self._total_norm = read_number("the clip's limit", limit), read_number("the norm", total_norm)
        else:  # to read a DTensor's norm would take a collective. Small gradients show afterwards what the clip did
            lengths = parameters.lengths
            held = [i for i in parameters.positions_of(clipped) if lengths[i]]
            self._witnesses = heapq.nsmallest(_WITNESSES, held, key=lengths.__getitem__)
            self.look_at_witnesses(parameters)

    def look_at_witnesses(self, parameters: Parameters) -> None:
        if self._witnesses:
            self._witnessed.append(summarize_spans(locate(map(parameters.gradient_at, self._witnesses))))

    @property
    def spreads_nan(self) -> bool:
        """Perhaps from gradients that are not watched. If that is not yet known, the next step will show it."""
        return not math.isfinite(known_or(self._total_norm, None) or 0)

    @property
    def spoils_everything(self) -> bool:
        return self._is_of_all and math.isnan(value_of(self._total_norm) or 0)

    def judge(self, facts: Facts) -> None:
        limit, total = value_of(self._limit), value_of(self._total_norm)
        if self._by_value is not None and limit is not None:
            rows = self.shot.reading.summaries.table[self._by_value]
            facts.clipped |= bool(rows[:, ABS_MAX].max() > limit or rows[:, INFS].any())
            facts.clip_factor = None
        elif limit is not None and total is not None and total > limit:
            self._shrank(facts, limit / (total + TORCH_EPSILON))
        elif len(self._witnessed) == 2:
            before, after = (value_of(one).total().norm for one in self._witnessed)
            if after < before:
                self._shrank(facts, after / before)

    def _shrank(self, facts: Facts, factor: float) -> None:
        """One factor tells the story only of the step's one clip, of all its gradients, with no 16-bit rounding."""
        exact = self._is_of_all and not facts.clipped and not self.shot.reading.has_16_bit_values()
        facts.clipped, facts.clip_factor = True, factor if exact else None


def remove_every_inf(clips: Sequence[Clip]) -> bool:
    """Whether the reading before these clips was not finite, and clips by value have made it so."""
    if not clips or clips[0]._by_value is None:
        return False
    table = clips[0].shot.reading.summaries.table
    infinite = left = set(np.flatnonzero(table[:, INFS]).tolist())
    for clip in clips:
        if clip._by_value is None:
            break
        left = left.difference(clip._by_value)
    return bool(infinite) and not left and not table[:, NANS].any()
