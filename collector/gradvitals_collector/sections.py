"""A live run as the named sections of the store, and back.

Only merged steps are in them, with cursors to match, and agents send the rest again. The exception is the waiting
steps of a rank that has closed, which nobody else has.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gradvitals_collector.config import Config
from gradvitals_collector.frozen import DamagedError, freeze, restore, thaw
from gradvitals_collector.gather import Rank, position_of
from gradvitals_collector.intake import RankStep
from gradvitals_collector.live import LiveRun

_OF_A_RANK = (
    "counted",
    "joined_s",
    "last_heard_s",
    "is_given_up",
    "ending",
    "cause",
    "gone_since_s",
    "is_silent",
    "idle_s",
    "place",
    "own_norm",
)
_HELD = "held/"
_TIME_TO_COME_BACK_S = 45.0  # an agent's longest back-off


@dataclass(slots=True)
class Written:
    """What the store has of a run, so that a section that has not changed is not written again."""

    history: bytes = b""  # its checksum
    held: set[str] = field(default_factory=set)


def cursor_of(rank: Rank) -> int:
    return rank.received if rank.closed else rank.merged


def changed_sections(run: LiveRun, before: Written, now_s: float) -> tuple[dict[str, bytes | None], Written]:
    run.audit()  # works out what it takes from the ranks
    ranks = list(run.ranks.values())
    columns = {name: [getattr(rank, name) for rank in ranks] for name in _OF_A_RANK}
    columns["received"] = list(map(cursor_of, ranks))
    columns["position"] = [list(min(rank.position, run.gatherer.released)) for rank in ranks]
    sections: dict[str, bytes | None] = {"run": freeze(run), "ranks": freeze({"saved_s": now_s, "columns": columns})}
    if run.has_new_ranks:
        sections["hellos"] = freeze({"hellos": [rank.hello for rank in ranks], "superseded": run.superseded})
    history = freeze(run.history)
    held = {f"{_HELD}{rank.hello.stream}": rank for rank in ranks if rank.closed and rank.waiting}
    after = Written(history[:4], set(held))
    if after.history != before.history:
        sections["history"] = history
    sections |= {key: _freeze_parts(rank) for key, rank in held.items() if key not in before.held}
    return sections | dict.fromkeys(before.held - after.held), after


def _freeze_parts(rank: Rank) -> bytes:
    """Each layout once, with the parts that share it."""
    shared = itertools.groupby(rank.waiting, lambda part: part.layout)
    return freeze([[layout, [replace(part, layout=None) for part in parts]] for layout, parts in shared])  # type: ignore[arg-type]


def _thaw_parts(data: bytes) -> list[RankStep]:
    return [replace(part, layout=layout) for layout, parts in thaw(data) for part in parts]


def load(name: str, sections: Mapping[str, bytes], config: Config, now_s: float) -> tuple[LiveRun, Written]:
    """The time since the last checkpoint counts against no rank."""
    if missing := {"run", "ranks", "hellos", "history"} - sections.keys():
        raise DamagedError(f"a run lacks its {min(missing)} section")
    run, roster, ranks = LiveRun(name, 1, config), thaw(sections["hellos"]), thaw(sections["ranks"])
    restore(run, thaw(sections["run"]))
    restore(run.history, thaw(sections["history"]))
    run.log.relink()
    run.unannounced = {entry: now_s for entry in run.log.entries if entry.told is None}
    run.samples.judge()
    run.superseded, run.is_changed, run.has_new_ranks = roster["superseded"], False, False
    for i, hello in enumerate(roster["hellos"]):
        values: dict[str, Any] = {key: column[i] for key, column in ranks["columns"].items()}
        values["position"], values["stored"] = tuple(values["position"]), values["received"]
        run.gatherer.ranks[hello.rank] = Rank(hello, **values)
        run.auditor.meet_again(hello)
    run.excuse(now_s - ranks["saved_s"], now_s)
    for rank in run.ranks.values():
        for part in _thaw_parts(held) if (held := sections.get(f"{_HELD}{rank.hello.stream}")) else ():
            if position_of(part) > run.gatherer.released:
                run.gatherer.add(rank, part, now_s)
        if not (rank.closed or rank.is_silent):
            rank.last_heard_s, rank.gone_since_s = now_s, now_s + _TIME_TO_COME_BACK_S
            run.gatherer.patient_until_s = now_s + _TIME_TO_COME_BACK_S
    return run, Written(held={key for key in sections if key.startswith(_HELD)})
