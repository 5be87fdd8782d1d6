"""Holds each step until every rank's part of it has come, or cannot come, or the deadline passes."""

import heapq
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from gradvitals_collector.intake import RankStep
from gradvitals_protocol.messages import Ending, Hello

MERGE_DEADLINE_S = 10.0  # after the last part that came
LONGEST_WAIT_S = 60.0  # after the first
_MOST_WAITING_ROWS = 8_000_000  # 512 MB of summaries, which only agents that pass their window can reach

Position = tuple[int, int, int]  # the lap, step and repeat of a step's facts
START: Position = (0, -1, 0)


@dataclass(slots=True)
class Rank:
    hello: Hello
    received: int  # the last sequence that is merged, waiting or lost
    joined_s: float
    last_heard_s: float
    counted: int = 0  # ahead of `received` after a restart of the collector, which forgets what was waiting
    stored: int = 0
    waiting: deque[RankStep] = field(default_factory=deque)
    position: Position = START
    is_given_up: bool = False  # it missed a deadline, and is not awaited until it sends a step again
    ending: Ending | None = None
    cause: str | None = None  # of a crash
    gone_since_s: float | None = None  # its connection has closed
    is_silent: bool = False  # for long enough to be taken for dead
    idle_s: float = 0.0  # when it was last heard
    place: str | None = None  # where it was idle
    own_norm: float | None = None  # of its last gradient, before the reduction

    @property
    def closed(self) -> bool:
        return self.ending is not None

    @property
    def merged(self) -> int:
        return self.waiting[0].sequence - 1 if self.waiting else self.received


def name_ranks(indices: Sequence[int], ranks: Mapping[int, Rank]) -> str:
    """The first few, with their hosts."""
    shown = ", ".join(f"{index} ({ranks[index].hello.host})" for index in indices[:4])
    more = f" and {len(indices) - 4:,} more" if len(indices) > 4 else ""
    return f"rank{'s' * (len(indices) > 1)} {shown}{more}"


@dataclass(slots=True)
class _Waiting:
    first_s: float
    last_s: float
    parts: dict[int, RankStep] = field(default_factory=dict)
    rows: int = 0


def position_of(part: RankStep) -> Position:
    return part.facts.lap, part.facts.step, part.facts.repeat


class Gatherer:
    UNSTORED = ("ranks", "patient_until_s", "_waiting", "_order", "_waiting_rows")

    def __init__(self, world_size: int) -> None:
        self.world_size = world_size
        self.ranks: dict[int, Rank] = {}
        self.released = START
        self.has_given_up_on_unmet = False
        self.patient_until_s = 0.0  # while the ranks come back to a restarted collector
        self._waiting: dict[Position, _Waiting] = {}
        self._order: list[Position] = []  # a heap
        self._waiting_rows = 0

    def add(self, rank: Rank, part: RankStep, now_s: float) -> bool:
        """False if the step has already been released without this part."""
        position, rank.is_given_up = position_of(part), False
        if position <= self.released or (rank.waiting and position <= rank.position):
            rank.position = max(rank.position, position)
            return False
        rank.position = position
        if (waiting := self._waiting.get(position)) is None:
            waiting = self._waiting[position] = _Waiting(now_s, now_s)
            heapq.heappush(self._order, position)
        rows = len(part.states) + 16 + (sum(map(len, part.terms)) // 8 if part.terms else 0)
        waiting.parts[rank.hello.rank], waiting.last_s = part, now_s
        waiting.rows += rows
        self._waiting_rows += rows
        rank.waiting.append(part)
        return True

    def skip_over(self, rank: Rank, part: RankStep) -> bool:
        """Whether the part is the whole of its step and is next, so that it need not wait at all."""
        if self.world_size > 1 or (position := position_of(part)) <= self.released:
            return False
        self.released = rank.position = position
        return True

    def hand_over(self, rank: Rank, successor: "Gatherer") -> None:
        """Moves a rank, and its parts that are still waiting, to another attempt."""
        successor.ranks[rank.hello.rank] = self.ranks.pop(rank.hello.rank)
        parts, rank.waiting = rank.waiting, deque()
        for part in parts:
            waiting = self._waiting[position_of(part)]
            successor.add(rank, waiting.parts.pop(rank.hello.rank), waiting.first_s)

    @property
    def is_waiting(self) -> bool:
        return bool(self._order)

    def is_full(self, position: Position) -> bool:
        return len(self._waiting[position].parts) >= self.world_size

    def parts_at(self, position: Position) -> dict[int, RankStep]:
        """What has come so far."""
        return waiting.parts if (waiting := self._waiting.get(position)) else {}

    def excuse(self, seconds: float) -> None:
        self.patient_until_s += seconds
        for waiting in self._waiting.values():
            waiting.first_s += seconds
            waiting.last_s += seconds

    def release(self, now_s: float) -> Iterator[dict[int, RankStep]]:
        """The parts of each step that is ready, in order."""
        while self._order:
            position = self._order[0]
            waiting = self._waiting[position]
            if len(waiting.parts) < self.world_size and not self._stops_waiting(position, waiting, now_s):
                return
            del self._waiting[heapq.heappop(self._order)]
            self._waiting_rows -= waiting.rows
            self.released = position
            for index in waiting.parts:
                self.ranks[index].waiting.popleft()
            if waiting.parts:
                yield waiting.parts

    def _stops_waiting(self, position: Position, waiting: _Waiting, now_s: float) -> bool:
        awaited = (
            one for one in self.ranks.values() if one.position < position and not (one.is_given_up or one.ending)
        )
        has_unmet = len(self.ranks) < self.world_size
        deadline_s = max(min(waiting.last_s + MERGE_DEADLINE_S, waiting.first_s + LONGEST_WAIT_S), self.patient_until_s)
        if now_s < deadline_s and self._waiting_rows < _MOST_WAITING_ROWS:
            return has_unmet <= self.has_given_up_on_unmet and not any(awaited)
        self.has_given_up_on_unmet = has_unmet
        for rank in awaited:
            rank.is_given_up = True
        return True
