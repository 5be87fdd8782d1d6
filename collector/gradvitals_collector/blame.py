"""Finds the ranks where a step's NaN was born. A reduction spreads it to all, so their own gradients decide."""

import math
from typing import NamedTuple

import numpy as np

from gradvitals_collector.alignment import has_non_finite
from gradvitals_collector.merge import MergedStep


class Blame(NamedTuple):
    ranks: list[int]  # none, if the evidence singles out none
    reason: str = ""  # a sentence and its closing space


def blame(step: MergedStep) -> Blame:
    parts = step.parts
    if len(parts) == 1 and not step.absent_ranks:
        return Blame(list(parts))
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
            return Blame([])
        ranks = [rank for rank, index in first_bad.items() if index == earliest]
        if len(ranks) == len(parts) > 1:
            return _if_some(by_loss, step, "Every rank's own gradient was bad before the reduction. ")
        whose = "Its own gradient was" if len(ranks) == 1 else "Their own gradients were"
        return Blame(ranks, f"{whose} bad before the reduction. ")
    if 0 < len(by_loss) < len(parts) + step.absent_ranks:
        return Blame(by_loss)
    if step.absent_ranks:
        return Blame([])

    bad_rows = has_non_finite(step.rows)
    holders = np.unique(step.alignment.rank[bad_rows]).tolist()
    if len(first_bad) == len(parts) and holders:
        after = "Every rank's own gradient was finite, so it arose in the reduction or after it. "
        return _if_some(holders, step, after)
    is_split = step.alignment.shards[step.alignment.name[bad_rows]] != 1
    held = "That is where it was found, which is not always where it began. " if is_split.any() else ""
    return _if_some(holders, step, held if len(holders) < len(parts) else "")


def _if_some(ranks: list[int], step: MergedStep, reason: str) -> Blame:
    return Blame(ranks if len(ranks) < len(step.parts) else [], reason)
