"""The distribution of an offending gradient's values, which only the agent can see."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradvitals_collector.figures import Figures
from gradvitals_kernels import Summaries
from gradvitals_kernels.formats import COUNT, NORM
from gradvitals_protocol.incidents import Incident, Kind
from gradvitals_protocol.messages import Histogram
from gradvitals_protocol.text import lies_in

_EXPONENTS = range(-1074, 1025)
_OF_WEAK_GRADIENTS = {Kind.VANISHING_GRADIENTS, Kind.ZERO_GRADIENTS, Kind.DEAD_UNITS, Kind.SATURATION, Kind.NO_PROGRESS}
_OF_NO_GRADIENT = {
    Kind.MISSING_GRADIENTS,
    Kind.IDENTITY_MISMATCH,
    Kind.MONITORING_GAP,
    Kind.RANK_SILENT,
    Kind.RUN_STALLED,
}


@dataclass(slots=True)
class Distribution:
    """One rank's gradient of one parameter, unscaled. The counts are exact, and the bins are of a sample."""

    parameter: str
    step: int
    size: int
    zero_count: int
    nan_count: int
    inf_count: int
    abs_max: float
    bins: list[list[float]]  # lower edge, upper edge and count, in rising order
    rank: int = 0


def distribution_of(
    sent: Histogram, names: Sequence[str], summaries: Summaries, step: int, scale: float
) -> Distribution:
    is_ordered = sent.exponents == sorted(set(sent.exponents)) and all(e in _EXPONENTS for e in sent.exponents)
    if not (is_ordered and 0 <= sent.position < len(names)) or min(sent.negative + sent.positive, default=0) < 0:
        raise ValueError("its histogram is out of range")
    lows = [math.ldexp(1, exponent - 1) / scale for exponent in sent.exponents]
    negative = [[-2 * low, -low, count] for low, count in zip(lows, sent.negative, strict=True) if count]
    positive = [[low, 2 * low, count] for low, count in zip(lows, sent.positive, strict=True) if count]
    row = summaries[sent.position]
    counts = row.size, row.zero_count, row.nan_count, row.inf_count
    return Distribution(names[sent.position], step, *counts, row.abs_max, negative[::-1] + positive)


def shows(distribution: Distribution, incident: Incident) -> bool:
    """Whether one that an agent sent unasked is evidence of this incident."""
    if not incident.step <= distribution.step <= incident.last_step + 20:
        return False
    if distribution.nan_count or distribution.inf_count:
        return incident.kind in (Kind.NON_FINITE, Kind.LOSS_SCALE_COLLAPSE)
    is_inside = lies_in(distribution.parameter, incident.where)
    return is_inside and incident.kind in (Kind.EXPLODING_GRADIENTS, Kind.LOSS_SPIKE)


def offender(incident: Incident, step: Figures) -> str | None:
    """The parameter to ask for: the strongest gradient at the incident's place, or the weakest if that is the fault."""
    present = (step.states >= 0) & (step.summaries.table[:, COUNT] > 0)
    if incident.kind in _OF_NO_GRADIENT or not present.any():
        return None
    inside = np.array([lies_in(name, incident.where) for name in step.names])
    chosen = present
    for narrower in (inside, step.non_finite, step.is_matrix):
        chosen = chosen & narrower if (chosen & narrower).any() else chosen
    rows = np.flatnonzero(chosen)
    rms = step.summaries.table[rows, NORM] / np.sqrt(step.summaries.table[rows, COUNT])
    return step.names[int(rows[rms.argmin() if incident.kind in _OF_WEAK_GRADIENTS else rms.argmax()])]
