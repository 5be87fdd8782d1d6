"""Combines the ranks' readings of one step: shards add up, and replicas count once."""

import math
from dataclasses import dataclass, fields
from operator import attrgetter

import numpy as np

from gradvitals_collector.alignment import Alignment, Mask, compare_replicas
from gradvitals_collector.figures import Figures, States
from gradvitals_collector.intake import RankStep, count_of
from gradvitals_kernels import Summaries, summarize
from gradvitals_kernels.formats import COLUMNS, Integers, Table
from gradvitals_kernels.ranks import merge_chosen
from gradvitals_protocol.messages import EXCLUDED, MISSING, UNOBSERVED, Facts, Layout

_fields_of = attrgetter(*(one.name for one in fields(Facts)))


@dataclass(slots=True, eq=False)
class MergedStep(Figures):
    """With what each rank said."""

    alignment: Alignment
    parts: dict[int, RankStep]  # by rank
    rows: Table  # every rank's, as the alignment numbers them. Good until the next merge
    row_states: States
    disputed: Mask  # replicas disagree
    short: Mask  # of a shard, or of a term of a sum


class Merger:
    """Keeps the last alignment, which holds for as long as the ranks and their layouts do."""

    def __init__(self) -> None:
        self._align({})

    def _align(self, layouts: dict[int, Layout]) -> None:
        self._alignment = Alignment(layouts)
        self._none = np.zeros(len(self._alignment.names), bool)
        self._rows = np.empty((len(self._alignment.name), COLUMNS))  # a new one would cost more in faults than the copy

    def merge(self, parts: dict[int, RankStep], world_size: int) -> MergedStep:
        parts = dict(sorted(parts.items())) if len(parts) > 1 else parts
        if (layouts := {rank: part.layout for rank, part in parts.items()}) != self._alignment.layouts:
            self._align(layouts)
        aligned, absent_ranks = self._alignment, max(world_size - len(parts), 0)
        if aligned.is_plain:  # what `_merge_rows` gives for one rank with plain tensors, in a tenth of the time
            [part] = parts.values()
            facts, summaries, rows = part.facts, part.summaries, part.summaries.table
            states = row_states = part.states
            disputed = short = unknown = unobserved = self._none
            if unread := count_of(UNOBSERVED, states):
                unobserved = states == UNOBSERVED
            is_short = is_unknown = False
        else:
            rows = np.concatenate([part.summaries.table for part in parts.values()], out=self._rows)
            row_states = np.concatenate([part.states for part in parts.values()])
            states, summaries, unobserved, disputed, short = _merge_rows(parts, aligned, rows, row_states, absent_ranks)
            unknown = disputed | short | (aligned.has_conflicting_forms & (states >= 0))
            unread, is_short, is_unknown = (bool(np.count_nonzero(mask)) for mask in (unobserved, short, unknown))
            facts = _merge_facts(list(parts.values()))
        total = summaries.total()
        observed = total.size or (count_of(MISSING, states) and not unread)
        is_known = observed and not is_unknown and (aligned.is_whole or not absent_ranks)
        return MergedStep(
            *(facts, aligned.names, aligned.is_matrix, states, summaries, unobserved, unknown, absent_ranks),
            total if is_known else None,
            not (total.is_finite and math.isfinite(facts.loss or 0)),
            bool(absent_ranks or unread or is_short),
            *(False, None, aligned, parts, rows, row_states, disputed, short),
        )


def _merge_rows(
    parts: dict[int, RankStep], aligned: Alignment, rows: Table, row_states: States, absent_ranks: int
) -> tuple[States, Summaries, Mask, Mask, Mask]:
    """Each name's state and summary, and whether it is unobserved, disputed and short."""
    unsummed = aligned.any_by_name(_sum_terms(parts, aligned, rows, row_states))
    is_all_present = row_states.min(initial=0) >= 0
    sets = aligned.piece if is_all_present else np.where(row_states >= 0, aligned.piece, -1)
    speakers, differing = compare_replicas(rows, sets, len(aligned.name_of_piece))
    summaries = Summaries(merge_chosen(rows, speakers, aligned.first_piece))

    states, unobserved = np.full(len(aligned.names), EXCLUDED, np.int8), np.zeros(len(aligned.names), bool)
    too_few = aligned.lacks_a_shard
    if not is_all_present:
        unobserved = aligned.any_by_name(unread := row_states == UNOBSERVED)
        states[aligned.any_by_name(row_states == MISSING)] = MISSING
        states[unobserved] = UNOBSERVED
        if unobserved.any():
            read = aligned.name_of_piece[np.unique(aligned.piece[~unread])]
            too_few = np.bincount(read, minlength=len(states)) < aligned.shards
    speaker = np.maximum.reduceat(speakers, aligned.first_piece[:-1]) if len(states) else speakers
    states = np.where(speaker >= 0, row_states[speaker], states)

    short = too_few | unsummed | (aligned.split_by_hand & (unobserved | bool(absent_ranks)))
    short &= (states >= 0) | (states == MISSING)
    return states, summaries, unobserved, aligned.any_by_name(differing) & ~unsummed, short


def _sum_terms(parts: dict[int, RankStep], aligned: Alignment, rows: Table, row_states: States) -> Integers:
    """Gives each row of a sum that the ranks have yet to make the figures of that sum. Returns those that it cannot."""
    unsummed = []
    if aligned.terms:
        sums: dict[int, dict[int, Table | None]] = {}  # by piece, then by term
        members: dict[int, list[int]] = {}
        values = {rank: iter(part.terms) for rank, part in parts.items()}
        holders = aligned.ranks_of(listed := np.array(list(aligned.terms))).tolist()
        for (row, place), rank, piece in zip(
            aligned.terms.items(), holders, aligned.piece[listed].tolist(), strict=True
        ):
            sums.setdefault(piece, {}).setdefault(place.term, next(values[rank], None))
            members.setdefault(piece, []).append(row)
        for piece, own_rows in members.items():
            terms = [term for term in sums[piece].values() if term is not None and len(term)]
            if len(terms) == aligned.terms[own_rows[0]].terms and len(set(map(len, terms))) == 1:
                with np.errstate(all="ignore"):
                    rows[own_rows] = summarize([np.sum(terms, axis=0)]).table[0]
            else:
                unsummed += [row for row in own_rows if row_states[row] >= 0]
    return np.array(unsummed, np.int64)


def _merge_facts(parts: list[RankStep]) -> Facts:
    facts = [part.facts for part in parts]
    losses = [one.loss for one in facts if one.loss is not None]
    factors = [one.clip_factor for one in facts if one.clipped]
    forward = {one.forward_finite for one in facts}
    # A scaler may skip on the rank that holds the overflow and nowhere else, and that is enough.
    deciders = [part.facts for part in parts if not part.is_finite] or facts
    skipped = all(one.skipped for one in deciders)
    merged = Facts(*_fields_of(facts[0]))
    merged.loss = sum([loss / len(losses) for loss in losses]) if losses else None
    merged.learning_rate = max([one.learning_rate for one in facts if one.learning_rate is not None], default=None)
    merged.skipped, merged.repaired = skipped, not skipped and all(one.skipped or one.repaired for one in deciders)
    merged.clipped, merged.clip_factor = bool(factors), _agreed(factors) if len(factors) == len(facts) else None
    merged.stale, merged.edited = (any(map(attrgetter(name), facts)) for name in ("stale", "edited"))
    merged.forward_finite = False if False in forward else None if None in forward else True
    merged.overhead_s = max([one.overhead_s for one in facts])
    return merged


def _agreed(factors: list[float | None]) -> float | None:
    first = factors[0]
    agree = all(factor is not None and math.isclose(factor, first or 0, rel_tol=1e-6) for factor in factors)
    return first if agree else None
