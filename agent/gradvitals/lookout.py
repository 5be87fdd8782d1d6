"""Picks out suspect steps while their gradients can still be read. The collector judges; this only saves evidence."""

import math
from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from gradvitals.reading import Reading
from gradvitals_kernels.activations import pick_values
from gradvitals_kernels.formats import Table
from gradvitals_kernels.later import Soon, when_known
from gradvitals_kernels.spans import Spans, locate
from gradvitals_protocol.messages import Facts, Histogram

_SPIKE = 4.0  # times the usual largest norm
_EPISODE_STEPS = 20  # that are suspect, of many bad ones in a row; and between two histograms
_SAMPLED_RUNS = 1024  # of 64 values


class Suspicion(IntEnum):
    NONE = 0
    ODD = 1  # a spike, or a non-finite step that was skipped
    NON_FINITE = 2


class Lookout:
    def __init__(self) -> None:
        self.requested: str | None = None  # by the collector: the parameter whose histogram it wants
        self._usual = math.inf
        self._bad_steps = self._steps_to_histogram = 0
        self._was_finite = True

    def histogram(self, reading: Reading | None, spans: Spans, names: Sequence[str]) -> Soon[Histogram | None]:
        """With no reading yet, as on a device, it takes only one that is asked for."""
        position, norm = (0, 0.0) if reading is None else reading.standout()
        if math.isnan(norm):
            is_due = self._was_finite or not self._steps_to_histogram
        else:
            is_due = norm > _SPIKE * self._usual and not self._steps_to_histogram
        if not is_due:
            if (requested := self.requested) is None or requested not in names:
                return None
            position = names.index(requested)
        if position in spans.errors or position in spans.jax:
            return None
        return when_known(_histogram_of, position, pick_values(locate([spans.owners[position]]), _SAMPLED_RUNS))

    def grade(self, facts: Facts, reading: Reading, names: Sequence[str]) -> Suspicion:
        """Call it once for each step that is sent."""
        norm = reading.standout()[1]
        if reading.histogram is not None:
            self._steps_to_histogram = _EPISODE_STEPS
            if names[reading.histogram.position] == self.requested:
                self.requested = None
        elif self._steps_to_histogram:
            self._steps_to_histogram -= 1
        is_spike, was_finite = norm > _SPIKE * self._usual, self._was_finite
        is_finite = not math.isnan(norm) and math.isfinite(facts.loss or 0)
        self._was_finite = is_finite or not facts.is_applied
        if 0 < norm < math.inf:
            self._usual = (
                norm if self._usual == math.inf else 0.95 * self._usual + 0.05 * min(norm, _SPIKE * self._usual)
            )
        self._bad_steps = (
            0 if is_finite and not is_spike else 1 if was_finite > self._was_finite else self._bad_steps + 1
        )
        if not 0 < self._bad_steps <= _EPISODE_STEPS:
            return Suspicion.NONE
        return Suspicion.ODD if self._was_finite else Suspicion.NON_FINITE


def _histogram_of(position: int, values: Table) -> Histogram:
    values = values[np.isfinite(values) & (values != 0)]
    exponents = np.frexp(values)[1]
    lowest = int(exponents.min(initial=0))
    bins = 2 * (exponents - lowest) + (values > 0)
    counts = np.bincount(bins, minlength=2 * (exponents.max(initial=0) - lowest + 1)).reshape(-1, 2)
    used = np.flatnonzero(counts.any(axis=1))
    return Histogram(position, (used + lowest).tolist(), *counts[used].T.tolist())
