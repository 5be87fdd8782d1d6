"""Decides which reading is a step's gradient when the loop edits it by hand, and when to take one after backward.

A probe after each backward shows an edit, as does a second reading on a few steps. From then on every step is also
read at the end of backward.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradvitals.reading import Reading
from gradvitals_kernels.formats import ABS_MAX, MEAN, NORM, STD, Table
from gradvitals_kernels.later import Soon, is_known, value_of, when_known
from gradvitals_protocol.messages import Facts, Layout

_CROSS_CHECK_EVERY = 256
_SAME_NORM = 1e-5  # unscaling by a scale that is no power of two rounds each element
_SAME_NORM_IN_16_BITS = 1e-2
_FIRST_MEMORY_STEPS = 16


@dataclass(slots=True)
class Shot:
    layout: Layout
    soon: Soon[Reading]
    scaled: bool  # taken before any unscaling
    terms: list[Soon[bytes]] = field(default_factory=list)
    unread: Collection[int] = ()  # the positions that are absent, left out or unreadable
    far_squares: Sequence[Any] = ()  # tensors that add up to its squared norm, if all of that is on devices

    @property
    def reading(self) -> Reading:
        return value_of(self.soon)

    @property
    def looks_bad(self) -> bool:
        """As far as is known."""
        return is_known(self.soon) and not self.reading.is_finite()

    def mark(self, positions: Sequence[int], state: int, because: str | None = None) -> None:
        self.soon = when_known(Reading.marked, self.soon, positions, state, because)


class Edits:
    def __init__(self) -> None:
        self.loop_edits = self._reduces_by_hand = False
        self._steps_done = self._next_cross_check = 0
        # Only a step's last backward needs a reading, and it comes no sooner than in any recent step.
        self._fewest_backwards = self._fewest_until = 0
        self._memory_steps = _FIRST_MEMORY_STEPS

    def wants_reading(self, backwards: int) -> bool:
        return (self.loop_edits or self._steps_done >= self._next_cross_check) and backwards >= self._fewest_backwards

    def cross_check_next(self) -> None:
        self._next_cross_check = 0

    def end_step(self, backwards: int) -> None:
        self._steps_done += 1
        if 0 < backwards < self._fewest_backwards:  # such short steps may well come again
            self._memory_steps *= 8
        if backwards and (backwards <= self._fewest_backwards or self._steps_done >= self._fewest_until):
            self._fewest_backwards, self._fewest_until = backwards, self._steps_done + self._memory_steps

    def choose(
        self, early: Shot, late: Shot, facts: Facts, *, scaled_by_hand: bool, replaced: bool, unreduced: bool
    ) -> tuple[Shot, float | None]:
        """The early reading if the loop then shrank the gradient, as a clip does. A NaN is reported from either.

        `unreduced` says that there are other ranks, and that no framework has reduced the early reading. If the loop
        then did, the second result is this rank's own norm.
        """
        first, second = early.reading.summaries, late.reading.summaries
        before, after = first.total().norm, second.total().norm
        if not (math.isfinite(before) and math.isfinite(after)):
            if replaced and math.isfinite(after):
                return late, None
            facts.repaired |= math.isfinite(after)
            return late if math.isfinite(before) else early, before if unreduced else None
        # Steps 0, 1, 4, 16 and 64, then now and then. A step that overflowed compares nothing, so it does not count.
        self._next_cross_check = self._steps_done + min(3 * self._steps_done or 1, _CROSS_CHECK_EVERY)
        own = before if unreduced and self._reduces_by_hand else None
        if math.isclose(before, after, rel_tol=_SAME_NORM * (not scaled_by_hand)):
            return late, own
        if scaled_by_hand:
            self.loop_edits, late.scaled = True, False
        unscaled = before / (facts.loss_scale if facts.loss_scale and not late.scaled else 1)
        if math.isclose(unscaled, after, rel_tol=_SAME_NORM):
            return early, own
        self.loop_edits = True
        rounding = _SAME_NORM_IN_16_BITS if late.reading.has_16_bit_values() else _SAME_NORM
        is_another = (unreduced or replaced) and not _is_rescaled(first.table, second.table, rounding)
        if is_another or own is not None:  # the loop has reduced or assigned the gradient, not clipped it
            self._reduces_by_hand |= unreduced
            return late, before if unreduced else None
        if after < unscaled:
            facts.clip_factor = None if facts.clipped else after / unscaled
            facts.clipped = True
        return early if after < unscaled or scaled_by_hand else late, own


def _is_rescaled(before: Table, after: Table, rounding: float) -> bool:
    """Whether each tensor could have been multiplied by a number, and those that changed by much the same one."""
    if before.shape != after.shape:
        return False
    with np.errstate(all="ignore"):
        factors = np.where(before[:, NORM] > 0, after[:, NORM] / before[:, NORM], 1.0)
    columns = [MEAN, STD, NORM, ABS_MAX]
    sizes = np.column_stack([after[:, STD] + np.abs(after[:, MEAN])] * 2 + [after[:, NORM], after[:, ABS_MAX]])
    alike = np.abs(before[:, columns] * factors[:, None] - after[:, columns]) <= rounding * sizes
    changed = factors[factors != 1]
    return bool(alike.all() and (not len(changed) or changed.max() <= changed.min() * (1 + rounding)))
