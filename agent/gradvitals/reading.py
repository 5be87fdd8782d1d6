"""One look at a step's gradients, safe from whatever the loop does to them next."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from gradvitals_kernels import Summaries
from gradvitals_kernels.formats import FORMATS, INFS, NANS
from gradvitals_kernels.packing import Packed

_16_BIT_CODES = [code for code, form in enumerate(FORMATS) if form.bits == 16]


@dataclass(slots=True)
class Reading:
    states: bytes  # as in the protocol's `Step`
    content: Packed | Summaries
    unobserved_because: str | None = None

    @property
    def size_bytes(self) -> int:
        content = self.content
        return len(content.data) + 32 * len(self.states) if isinstance(content, Packed) else 65 * len(self.states)

    def summaries(self) -> Summaries:
        return self.content.summarize() if isinstance(self.content, Packed) else self.content

    def is_finite(self) -> bool:
        return not self.summaries().table[:, [NANS, INFS]].any()

    def has_16_bit_values(self) -> bool:
        return any(code in self.states for code in _16_BIT_CODES)

    def marked(self, positions: Iterable[int], state: int, because: str | None = None) -> "Reading":
        """With those gradients left out, and given this state instead."""
        table, states, rows = self.summaries().table.copy(), np.frombuffer(self.states, np.int8).copy(), list(positions)
        table[rows], states[rows] = 0, state
        return Reading(states.tobytes(), Summaries(table), because or self.unobserved_because)
