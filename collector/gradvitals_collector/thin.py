"""Merges a step of which some rank kept only the totals, one for each kind of placement, to save room in its outbox."""

import weakref
from dataclasses import replace

import numpy as np

from gradvitals_collector.alignment import kinds_of
from gradvitals_collector.figures import Figures
from gradvitals_collector.intake import RankStep
from gradvitals_collector.merge import Merger
from gradvitals_kernels import Summaries
from gradvitals_protocol.messages import EXCLUDED, UNOBSERVED, Layout

_thin_layouts: weakref.WeakKeyDictionary[Layout, Layout] = weakref.WeakKeyDictionary()


def merge_thin(merger: Merger, parts: dict[int, RankStep], world_size: int) -> Figures:
    """Totals line up only if the ranks group the same names alike. Otherwise the norm is unknown."""
    step = merger.merge({rank: _thinned(part) for rank, part in parts.items()}, world_size)
    first, *others = (part.layout for part in parts.values())
    groups = kinds_of(first).numbers.tobytes()
    lines_up = all(one.names == first.names and kinds_of(one).numbers.tobytes() == groups for one in others)
    none = np.zeros(0, bool)
    return replace(
        step.without_ranks(),
        names=[],
        is_matrix=none,
        unobserved=none,
        unknown=none,
        is_thin=True,
        states=step.states[:0],
        summaries=Summaries(step.summaries.table[:0]),
        total=step.total if lines_up else None,
    )


def _thinned(part: RankStep) -> RankStep:
    placements, numbers = kinds_of(part.layout)
    count = len(placements)
    if (layout := _thin_layouts.get(part.layout)) is None:
        blank: list[str | None] = [None] * count
        layout = _thin_layouts[part.layout] = Layout(
            list(map(str, range(count))), blank, blank, placements, part.layout.whole
        )
    states = np.full(count, EXCLUDED, np.int8)
    np.maximum.at(states, numbers, part.states)
    if (unread := part.states == UNOBSERVED).any():
        states[numbers[unread]] = UNOBSERVED
    summaries = part.summaries if part.is_thin else part.summaries.merge_by(numbers.astype(np.int64), count)
    return RankStep(part.sequence, layout, part.facts, states, summaries, raw=False, is_finite=part.is_finite)
