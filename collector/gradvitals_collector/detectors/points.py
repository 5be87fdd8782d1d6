"""A stretch of a run's loss and norm. A log gives many points at a time and a live run one, with the same findings."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from gradvitals_collector.alignment import Mask
from gradvitals_collector.detectors.base import Finding, RunView
from gradvitals_collector.figures import Figures
from gradvitals_kernels.formats import Table

_LONGEST_SILENCE = 8  # points; well within what would close an incident


class Points(NamedTuple):
    """A figure that is absent is NaN here too."""

    steps: Table
    losses: Table
    norms: Table
    rates: Table

    @classmethod
    def of(cls, step: Figures) -> Self:
        facts = step.facts
        loss, norm = facts.loss, None if step.total is None else step.total.norm
        figures = np.array((facts.step, loss, norm, facts.learning_rate), float)  # None becomes NaN
        return cls(figures[:1], figures[1:2], figures[2:3], figures[3:])


_points_of = functools.lru_cache(maxsize=1)(Points.of)  # for all the followers
Found = Iterator[tuple[int, Finding]]  # each with its point's index


class Follower(ABC):
    """A detector that needs nothing but points."""

    @abstractmethod
    def follow(self, points: Points, run: RunView, step: Figures | None = None) -> Found:
        """Of `run` it may read only the config: the incidents are those from before the first point."""

    def check(self, step: Figures, run: RunView) -> Iterator[Finding]:
        for _, finding in () if step.is_non_finite else self.follow(_points_of(step), run, step):
            yield finding


def worth_telling(*masks: Mask) -> list[int]:
    """The points where any mask holds, less those in the middle of a stretch that would add nothing to an incident."""
    told = np.zeros(len(masks[0]), bool)
    for mask in masks:
        inner = np.zeros(len(mask), bool)
        inner[1:-1] = mask[:-2] & mask[2:]
        inner[::_LONGEST_SILENCE] = False
        told |= mask & ~inner
    return np.flatnonzero(told).tolist()
