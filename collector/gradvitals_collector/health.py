"""How each rank of a run is doing, with the worst first, since there may be thousands."""

import heapq
import math
import statistics
from collections import Counter
from typing import Any

from gradvitals_collector.gather import Rank
from gradvitals_collector.run import Run

STATES = ("reporting", "silent", "crashed", "closed", "absent")
MOST_SHOWN = 32
_QUIET_S = 3.0  # a rank is heard each second


def _state_of(rank: Rank) -> str:
    if rank.closed:
        return "crashed" if rank.ending == "crashed" else "closed"
    return "silent" if rank.is_silent else "reporting"


def count_states(run: Run) -> dict[str, int]:
    counts = Counter(map(_state_of, run.ranks.values()))
    counts["absent"] = max(run.gatherer.world_size - len(run.ranks), 0)
    return {state: counts[state] for state in STATES}


def worst_ranks(run: Run, now_s: float) -> list[dict[str, Any]]:
    """By death, then silence, then lag, then the distance of its own gradient from its peers'."""
    ranks = run.ranks.values()
    lead = max((rank.position[1] for rank in ranks), default=0)
    usual = statistics.median([rank.own_norm for rank in ranks if 0 < (rank.own_norm or 0) < math.inf] or [0])  # type: ignore[type-var]

    def badness(rank: Rank) -> tuple[object, ...]:
        own, is_quiet = rank.own_norm, not rank.closed and now_s - rank.last_heard_s > _QUIET_S
        distance = 0 if own is None else abs(math.log(own / usual)) if usual and 0 < own < math.inf else math.inf
        is_dead = rank.is_silent or rank.ending == "crashed"
        return is_dead, is_quiet, lead - rank.position[1] > 2, distance > math.log(2) and distance, -rank.hello.rank

    return [
        {
            "rank": rank.hello.rank,
            "host": rank.hello.host,
            "state": _state_of(rank),
            "step": rank.position[1] if rank.position[1] >= 0 else None,
            "steps_behind": lead - rank.position[1],
            "unheard_s": None if rank.closed else max(now_s - rank.last_heard_s, 0.0),
            "own_norm": rank.own_norm,
            "place": rank.cause or rank.place,
        }
        for rank in heapq.nlargest(MOST_SHOWN, ranks, badness)
    ]
