"""How each rank of a run is doing, with the worst first, since there may be thousands."""

from collections import Counter
from typing import Any

import numpy as np

from gradvitals_collector.gather import Rank
from gradvitals_collector.run import Run

STATES = ("reporting", "silent", "crashed", "closed", "absent")
MOST_SHOWN = 32
_QUIET_S = 3.0  # a rank is heard each second


def _state_of(rank: Rank) -> str:
    if rank.ending:
        return "crashed" if rank.ending == "crashed" else "closed"
    return "silent" if rank.is_silent else "reporting"


def count_states(run: Run) -> dict[str, int]:
    counts = Counter(map(_state_of, run.ranks.values()))
    counts["absent"] = max(run.gatherer.world_size - len(run.ranks), 0)
    return {state: counts[state] for state in STATES}


def worst_ranks(run: Run, now_s: float) -> list[dict[str, Any]]:
    """By death, then silence, then lag, then the distance of its own gradient from its peers'."""
    if not (ranks := list(run.ranks.values())):
        return []
    indices, steps = np.array([rank.hello.rank for rank in ranks]), np.array([rank.position[1] for rank in ranks])
    is_dead = np.array([rank.is_silent or rank.ending == "crashed" for rank in ranks])
    is_quiet = np.array([not rank.ending and now_s - rank.last_heard_s > _QUIET_S for rank in ranks])
    own, lead = np.array([-1.0 if rank.own_norm is None else rank.own_norm for rank in ranks]), int(steps.max())
    with np.errstate(all="ignore"):
        usual = np.median(sane) if len(sane := own[(own > 0) & (own < np.inf)]) else 1
        distance = np.where(own < 0, 0, np.nan_to_num(np.abs(np.log2(own / usual)), nan=np.inf))
    order = np.lexsort((-indices, np.where(distance > 1, distance, 0), lead - steps > 2, is_quiet, is_dead))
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
        for rank in map(ranks.__getitem__, order[::-1][:MOST_SHOWN].tolist())
    ]
