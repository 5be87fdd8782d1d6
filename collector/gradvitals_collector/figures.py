"""A step once its ranks are merged: what most detectors read, and what the flight recorder keeps."""

import math
from dataclasses import dataclass, field, fields
from operator import attrgetter

import numpy as np
import numpy.typing as npt

from gradvitals_collector.alignment import Mask, has_non_finite
from gradvitals_kernels import Summaries, TensorSummary
from gradvitals_protocol.messages import Facts, Origin

States = npt.NDArray[np.int8]


@dataclass(slots=True)
class Cause:
    """Where a step's non-finite values began, as far as its ranks can tell."""

    origin: Origin | None = None
    ranks: list[int] = field(default_factory=list)
    who: str = ""  # those ranks in words
    reason: str = ""  # for blaming them: a sentence and its closing space
    batch: str | None = None


@dataclass(slots=True, eq=False)
class Figures:
    """Each mask has an entry for each name. A thin step has no names."""

    facts: Facts
    names: list[str]
    is_matrix: Mask
    states: States
    summaries: Summaries
    unobserved: Mask  # on one rank or more
    unknown: Mask  # disputed, short, or of conflicting shapes or dtypes
    absent_ranks: int
    total: TensorSummary | None  # None where the global figures are unknown
    is_non_finite: bool  # a gradient, or the loss
    is_incomplete: bool
    is_thin: bool
    cause: Cause | None  # if it is non-finite or was skipped

    @property
    def non_finite(self) -> Mask:
        return has_non_finite(self.summaries.table)

    @property
    def has_failed_forward(self) -> bool:
        return not math.isfinite(self.facts.loss or 0) or self.facts.forward_finite is False

    @property
    def is_applied(self) -> bool:
        return self.facts.is_applied

    @property
    def applied_norm(self) -> float | None:
        factor = self.facts.clip_factor if self.facts.clipped else 1.0
        if self.total is None or factor is None or not self.is_applied or not self.total.is_finite:
            return None
        return self.total.norm * factor

    def without_ranks(self) -> "Figures":
        return Figures(*_own_fields(self))


_own_fields = attrgetter(*(one.name for one in fields(Figures)))
