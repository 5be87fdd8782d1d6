"""One look at a step's gradients, safe from whatever the loop does to them next."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from gradvitals_kernels import Summaries
from gradvitals_kernels.formats import FORMATS
from gradvitals_kernels.packing import Packed
from gradvitals_kernels.summary import load_kernels
from gradvitals_protocol.messages import Histogram

_16_BIT_CODES = [code for code, form in enumerate(FORMATS) if form.bits == 16]


@dataclass(slots=True)
class Reading:
    """A raw step has its summaries too: the agent must know of a NaN to get it out before the process dies."""

    states: bytes  # as in the protocol's `Step`
    summaries: Summaries
    packed: Packed | None = None
    unobserved_because: str | None = None
    histogram: Histogram | None = None
    is_rough: bool = False  # as in `Facts`
    _standout: tuple[int, float] | None = field(default=None, init=False)

    def standout(self) -> tuple[int, float]:
        """The position of a non-finite gradient and NaN, or else of the one with the largest norm and that norm."""
        if self._standout is None:
            self._standout = load_kernels().standout(self.summaries.table)
        return self._standout

    def is_finite(self) -> bool:
        return not math.isnan(self.standout()[1])

    def has_16_bit_values(self) -> bool:
        return any(code in self.states for code in _16_BIT_CODES)

    def marked(self, positions: Iterable[int], state: int, because: str | None = None) -> "Reading":
        """With those gradients left out, and given this state instead."""
        table, states, rows = self.summaries.table.copy(), np.frombuffer(self.states, np.int8).copy(), list(positions)
        table[rows], states[rows] = 0, state
        histogram = None if self.histogram and self.histogram.position in rows else self.histogram
        because = because or self.unobserved_because
        return Reading(states.tobytes(), Summaries(table), None, because, histogram, self.is_rough)
