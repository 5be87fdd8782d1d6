"""Combines the ranks' readings of one step: shards add up, and replicas count once."""

import math
from dataclasses import dataclass, replace

import numpy as np

from gradvitals_collector.alignment import Alignment, Mask, compare_replicas, has_non_finite
from gradvitals_collector.intake import RankStep, States, count_of
from gradvitals_kernels import Summaries, TensorSummary, summarize
from gradvitals_kernels.formats import Table
from gradvitals_protocol.messages import EXCLUDED, MISSING, UNOBSERVED, Facts


@dataclass(slots=True)
class MergedStep:
    """Each mask has an entry for each name."""

    facts: Facts
    alignment: Alignment
    parts: dict[int, RankStep]  # by rank
    absent_ranks: int
    rows: Table  # every rank's, as the alignment numbers them
    row_states: States
    states: States
    summaries: Summaries
    disputed: Mask  # replicas disagree
    unobserved: Mask  # on one rank or more
    short: Mask  # of a shard, or of a term of a sum
    unknown: Mask  # disputed, short, or of conflicting shapes or dtypes
    total: TensorSummary | None = None  # None where the global figures are unknown
    is_non_finite: bool = False  # a gradient, or the loss
    is_incomplete: bool = False

    @property
    def names(self) -> list[str]:
        return self.alignment.names

    @property
    def non_finite(self) -> Mask:
        return has_non_finite(self.summaries.table)

    @property
    def is_applied(self) -> bool:
        return not (self.facts.skipped or self.facts.repaired)

    @property
    def applied_norm(self) -> float | None:
        factor = self.facts.clip_factor if self.facts.clipped else 1.0
        if self.total is None or factor is None or not self.is_applied or not self.total.is_finite:
            return None
        return self.total.norm * factor


class Merger:
    """Keeps the last alignment, which holds for as long as the ranks and their layouts do."""

    def __init__(self) -> None:
        self._alignment = Alignment({})

    def merge(self, parts: dict[int, RankStep], world_size: int) -> MergedStep:
        parts = dict(sorted(parts.items()))
        if (layouts := {rank: part.layout for rank, part in parts.items()}) != self._alignment.layouts:
            self._alignment = Alignment(layouts)
        absent_ranks = max(world_size - len(parts), 0)
        step = (_take_alone if self._alignment.is_plain else _merge_rows)(parts, self._alignment, absent_ranks)
        total, unobserved = step.summaries.total(), count_of(UNOBSERVED, step.row_states)
        step.is_non_finite = not (total.is_finite and math.isfinite(step.facts.loss or 0))
        step.is_incomplete = bool(absent_ranks or unobserved or np.count_nonzero(step.short))
        observed = total.size or (count_of(MISSING, step.states) and not unobserved)
        all_named = not absent_ranks or all(layout.whole for layout in layouts.values())
        if observed and all_named and not np.count_nonzero(step.unknown):
            step.total = total
        return step


def _take_alone(parts: dict[int, RankStep], alignment: Alignment, absent_ranks: int) -> MergedStep:
    """What `_merge_rows` gives for one rank with plain tensors, in a tenth of the time."""
    [part] = parts.values()
    none, unobserved = np.zeros(len(part.states), bool), part.states == UNOBSERVED
    readings = part.summaries.table, part.states, part.states, part.summaries
    return MergedStep(part.facts, alignment, parts, absent_ranks, *readings, none, unobserved, none, none)


def _merge_rows(parts: dict[int, RankStep], aligned: Alignment, absent_ranks: int) -> MergedStep:
    rows = np.concatenate([part.summaries.table for part in parts.values()])
    row_states = np.concatenate([part.states for part in parts.values()])
    present, unread = np.flatnonzero(row_states >= 0), row_states == UNOBSERVED
    states = np.full(len(aligned.names), EXCLUDED, np.int8)
    for these in (row_states == MISSING, unread, present):  # each outweighs those before it
        states[aligned.name[these]] = row_states[these]

    unsummed = aligned.any_by_name(np.array(_sum_terms(parts, aligned, rows, row_states), np.int64))
    speakers, differing = compare_replicas(rows[present], aligned.piece[present])
    speakers = present[speakers]
    summaries = Summaries(rows[speakers]).merge_by(aligned.name[speakers], len(states))

    unobserved = aligned.any_by_name(unread)
    too_few = aligned.distinct_by_name(np.flatnonzero(~unread), aligned.piece) < aligned.shards
    short = too_few | unsummed | (aligned.split_by_hand & (unobserved | bool(absent_ranks)))
    short &= (states >= 0) | (states == MISSING)
    disputed = aligned.any_by_name(present[differing]) & ~unsummed
    unknown = disputed | short | (aligned.has_conflicting_forms & (states >= 0))
    readings = rows, row_states, states, summaries
    facts = _merge_facts(list(parts.values()))
    return MergedStep(facts, aligned, parts, absent_ranks, *readings, disputed, unobserved, short, unknown)


def _sum_terms(parts: dict[int, RankStep], aligned: Alignment, rows: Table, row_states: States) -> list[int]:
    """Gives each row of a sum that the ranks have yet to make the figures of that sum. Returns those that it cannot."""
    sums: dict[int, dict[int, Table | None]] = {}  # by piece, then by term
    values = {rank: iter(part.terms) for rank, part in parts.items()}
    for row, place in aligned.terms.items():
        sums.setdefault(aligned.piece[row], {}).setdefault(place.term, next(values[aligned.rank[row]], None))
    unsummed = []
    for row, place in aligned.terms.items():
        terms = [term for term in sums[aligned.piece[row]].values() if term is not None and len(term)]
        if len(terms) == place.terms and len(set(map(len, terms))) == 1:
            with np.errstate(all="ignore"):
                rows[row] = summarize([np.sum(terms, axis=0)]).table[0]
        elif row_states[row] >= 0:
            unsummed.append(row)
    return unsummed


def _merge_facts(parts: list[RankStep]) -> Facts:
    facts = [part.facts for part in parts]
    losses = [one.loss for one in facts if one.loss is not None]
    factors = [one.clip_factor for one in facts if one.clipped]
    forward = {one.forward_finite for one in facts}
    # A scaler may skip on the rank that holds the overflow and nowhere else, and that is enough.
    deciders = [part.facts for part in parts if has_non_finite(part.summaries.table).any()] or facts
    skipped = all(one.skipped for one in deciders)
    return replace(
        facts[0],
        loss=sum(loss / len(losses) for loss in losses) if losses else None,
        learning_rate=max((one.learning_rate for one in facts if one.learning_rate is not None), default=None),
        skipped=skipped,
        repaired=not skipped and all(one.skipped or one.repaired for one in deciders),
        clipped=bool(factors),
        clip_factor=_agreed(factors) if len(factors) == len(facts) else None,
        stale=any(one.stale for one in facts),
        edited=any(one.edited for one in facts),
        forward_finite=False if False in forward else None if None in forward else True,
    )


def _agreed(factors: list[float | None]) -> float | None:
    first = factors[0]
    agree = all(factor is not None and math.isclose(factor, first or 0, rel_tol=1e-6) for factor in factors)
    return first if agree else None
