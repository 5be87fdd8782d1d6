"""Finds the ranks where a step's NaN was born. A reduction spreads it to all, so their own gradients decide."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from gradvitals_collector.figures import Cause
from gradvitals_collector.gather import Rank, name_ranks
from gradvitals_collector.merge import MergedStep
from gradvitals_collector.origins import origin_in_backward, reported_origin


class _Blame(NamedTuple):
    ranks: list[int]  # none, if the evidence singles out none
    reason: str = ""  # a sentence and its closing space


def cause_of(step: MergedStep, known: Mapping[int, Rank]) -> Cause:
    ranks, reason = _blame(step)
    origin, witnesses = reported_origin(step, ranks) or (None, [])
    if origin is None and not step.has_failed_forward:
        origin = origin_in_backward(step)
    ranks = ranks or (witnesses if len(witnesses) < len(step.parts) else [])
    ranks = [rank for rank in ranks if rank in known]  # a file has none
    batch = (step.parts[ranks[0]] if len(ranks) == 1 else step).facts.batch
    return Cause(origin, ranks, name_ranks(ranks, known) if ranks else "", reason, batch)


def _blame(step: MergedStep) -> _Blame:
    parts = step.parts
    if len(parts) == 1 and not step.absent_ranks:
        return _Blame(list(parts))
    # One stage of a pipeline computes the loss for all, so a loss points to its rank only where each has its own.
    losses = [part.facts.forward_finite for part in parts.values()]
    by_loss = [] if None in losses else [rank for rank, finite in zip(parts, losses, strict=True) if not finite]
    first_bad = {
        rank: next((i for i, norm in enumerate(part.own_norms) if not math.isfinite(norm)), math.inf)
        for rank, part in parts.items()
        if part.own_norms
    }
    if (earliest := min(first_bad.values(), default=math.inf)) < math.inf:
        if earliest and step.absent_ranks:  # an earlier reduction may have brought it from an absent rank
            return _Blame([])
        ranks = [rank for rank, index in first_bad.items() if index == earliest]
        if len(ranks) == len(parts) > 1:
            return _if_some(by_loss, step, "Every rank's own gradient was bad before the reduction. ")
        whose = "Its own gradient was" if len(ranks) == 1 else "Their own gradients were"
        return _Blame(ranks, f"{whose} bad before the reduction. ")
    if 0 < len(by_loss) < len(parts) + step.absent_ranks:
        return _Blame(by_loss)
    if step.absent_ranks:
        return _Blame([])

    holders = [rank for rank, part in parts.items() if not part.is_finite]
    if len(first_bad) == len(parts) and holders:
        after = "Every rank's own gradient was finite, so it arose in the reduction or after it. "
        return _if_some(holders, step, after)
    is_split = step.alignment.shards[step.non_finite] != 1
    held = "That is where it was found, which is not always where it began. " if is_split.any() else ""
    return _if_some(holders, step, held if len(holders) < len(parts) else "")


def _if_some(ranks: list[int], step: MergedStep, reason: str) -> _Blame:
    return _Blame(ranks if len(ranks) < len(step.parts) else [], reason)
