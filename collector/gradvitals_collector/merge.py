"""Combines the ranks' readings of one step: shards add up, and replicas count once."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt

from gradvitals_collector.intake import RankStep, States, count_of
from gradvitals_kernels import Summaries, TensorSummary
from gradvitals_kernels.formats import ABS_MAX, COUNT, INFS, MEAN, NANS, NORM, Integers, Table
from gradvitals_protocol.messages import EXCLUDED, MISSING, UNOBSERVED, Facts, Layout

Mask = npt.NDArray[np.bool_]
_REPLICA_TOLERANCE = 1e-6


@dataclass(slots=True)
class MergedStep:
    facts: Facts
    names: list[str]
    states: States
    summaries: Summaries
    parts: dict[int, RankStep]  # by rank
    absent_ranks: int  # whose part is needed and did not come
    is_non_finite: bool  # a gradient, or the loss
    disputed: Mask  # replicas disagree
    unknown: Mask  # disputed, or short of a shard
    total: TensorSummary | None  # None where the global figures are unknown

    @property
    def non_finite(self) -> Mask:
        return has_non_finite(self.summaries.table)


def has_non_finite(table: Table) -> Mask:
    return table[:, NANS] + table[:, INFS] > 0


def merge(parts: dict[int, RankStep], world_size: int) -> MergedStep:
    parts = dict(sorted(parts.items()))
    first = next(iter(parts.values()))
    absent_ranks = 0 if first.layout.whole else max(world_size - len(parts), 0)
    if len(parts) == 1:
        facts, names, states, summaries = first.facts, first.layout.names, first.states, first.summaries
        disputed = np.zeros(len(names), bool)
        unknown = np.array(first.layout.sharded, bool) if absent_ranks else disputed
    else:
        names, groups, sharded = _align(tuple(part.layout for part in parts.values()))
        facts = _merge_facts([part.facts for part in parts.values()])
        states, summaries, disputed, short = _merge_rows(list(parts.values()), groups, sharded)
        unknown = disputed | short | (sharded & bool(absent_ranks))
    total = summaries.total()
    is_non_finite = not (total.is_finite and math.isfinite(facts.loss or 0))
    observed = total.size or (count_of(MISSING, states) and not count_of(UNOBSERVED, states))
    known = total if observed and not absent_ranks and not np.count_nonzero(unknown) else None
    return MergedStep(facts, names, states, summaries, parts, absent_ranks, is_non_finite, disputed, unknown, known)


@functools.lru_cache(maxsize=64)
def _align(layouts: tuple[Layout, ...]) -> tuple[list[str], Integers, Mask]:
    """All the ranks' names, the name's number for each of their rows in turn, and which names are sharded."""
    numbers: dict[str, int] = {}
    groups = np.array([numbers.setdefault(name, len(numbers)) for one in layouts for name in one.names], np.int64)
    sharded = _any_by(groups, np.array([flag for one in layouts for flag in one.sharded], bool), len(numbers))
    return list(numbers), groups, sharded


def _any_by(groups: Integers, flags: Mask, count: int) -> Mask:
    return np.bincount(groups[flags], minlength=count) > 0


def _merge_rows(parts: list[RankStep], groups: Integers, sharded: Mask) -> tuple[States, Summaries, Mask, Mask]:
    count = len(sharded)
    rows = np.concatenate([part.summaries.table for part in parts])
    row_states = np.concatenate([part.states for part in parts])
    present = row_states >= 0

    states = np.full(count, EXCLUDED, np.int8)
    for flags, state in ((row_states == MISSING, MISSING), (row_states == UNOBSERVED, UNOBSERVED)):
        states[groups[flags]] = state
    states[groups[present]] = row_states[present]

    # One replica speaks for all: the first, unless another holds a non-finite value.
    replicas = np.flatnonzero(present & ~sharded[groups])
    ranked = replicas[np.argsort(~has_non_finite(rows[replicas]), kind="stable")]
    spoken_for, firsts = np.unique(groups[ranked], return_index=True)
    speaker = np.zeros(count, np.int64)
    speaker[spoken_for] = ranked[firsts]
    disputed = _any_by(groups[replicas], _differ(rows[replicas], rows[speaker[groups[replicas]]]), count)

    counted = present & sharded[groups]
    counted[ranked[firsts]] = True
    short = sharded & _any_by(groups, row_states == UNOBSERVED, count) & (states >= 0)
    return states, Summaries(rows[counted]).merge_by(groups[counted], count), disputed, short


def _differ(these: Table, those: Table) -> Mask:
    counts, sizes = [COUNT, NANS, INFS], [MEAN, NORM, ABS_MAX]
    rms = those[:, NORM] / np.sqrt(np.maximum(those[:, COUNT], 1))
    allowed = _REPLICA_TOLERANCE * np.column_stack([rms, those[:, NORM], those[:, ABS_MAX]])
    far = np.abs(these[:, sizes] - those[:, sizes]) > allowed
    return np.asarray((these[:, counts] != those[:, counts]).any(axis=1) | far.any(axis=1))


def _merge_facts(facts: list[Facts]) -> Facts:
    losses = [one.loss for one in facts if one.loss is not None]
    forward = {one.forward_finite for one in facts}
    return replace(
        facts[0],
        loss=sum(loss / len(losses) for loss in losses) if losses else None,
        skipped=all(one.skipped for one in facts),
        clipped=any(one.clipped for one in facts),
        edited=any(one.edited for one in facts),
        forward_finite=False if False in forward else None if None in forward else True,
    )
