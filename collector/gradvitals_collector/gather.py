"""Holds each step until every rank's part of it has come, or cannot come, or the deadline passes."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from gradvitals_collector.intake import RankStep
from gradvitals_protocol.messages import Hello

MERGE_DEADLINE_S = 10.0
_MOST_WAITING_ROWS = 4_000_000  # 256 MB of summaries

Position = tuple[int, int, int]  # the lap, step and repeat of a step's facts
_START: Position = (0, -1, 0)


@dataclass(slots=True)
class Rank:
    hello: Hello
    acked: int
    joined_s: float
    last_heard_s: float
    closed: bool = False
    position: Position = _START


@dataclass(slots=True)
class _Waiting:
    since_s: float
    parts: dict[int, RankStep] = field(default_factory=dict)
    rows: int = 0


class Gatherer:
    def __init__(self, world_size: int) -> None:
        self.world_size = world_size
        self.ranks: dict[int, Rank] = {}
        self._waiting: dict[Position, _Waiting] = {}
        self._waiting_rows = 0
        self._released = _START
        self._given_up: set[int] = set()  # ranks that missed a deadline: not awaited until they are on time again

    def add(self, rank: Rank, part: RankStep, now_s: float) -> bool:
        """False if the step has already been released without this part."""
        rank.position = (part.facts.lap, part.facts.step, part.facts.repeat)
        if rank.position <= self._released:
            return False
        self._given_up.discard(rank.hello.rank)
        waiting = self._waiting.setdefault(rank.position, _Waiting(now_s))
        rows = len(part.states) + 16 + sum(map(len, part.terms)) // 8
        waiting.parts[rank.hello.rank] = part
        waiting.rows += rows
        self._waiting_rows += rows
        return True

    def hand_over(self, rank: Rank, successor: "Gatherer") -> None:
        """Moves a rank, and its parts that are still waiting, to another attempt."""
        successor.ranks[rank.hello.rank] = self.ranks.pop(rank.hello.rank)
        for _, waiting in sorted(self._waiting.items()):
            if part := waiting.parts.pop(rank.hello.rank, None):
                successor.add(rank, part, waiting.since_s)

    def is_full(self, position: Position) -> bool:
        return len(self._waiting[position].parts) >= self.world_size

    def has_released(self, rank: Rank) -> bool:
        return rank.position <= self._released

    def waiting_for(self, rank: Rank) -> list[dict[int, RankStep]]:
        """What has come so far of the rank's steps that are not yet released, in order."""
        return [waiting.parts for _, waiting in sorted(self._waiting.items()) if rank.hello.rank in waiting.parts]

    def release(self, now_s: float) -> Iterator[dict[int, RankStep]]:
        """The parts of each step that is ready, in order."""
        for position in sorted(self._waiting):
            waiting = self._waiting[position]
            if not self.is_full(position) and (awaited := self._awaited(position)):
                if now_s - waiting.since_s < MERGE_DEADLINE_S and self._waiting_rows < _MOST_WAITING_ROWS:
                    return
                self._given_up |= awaited
            del self._waiting[position]
            self._waiting_rows -= waiting.rows
            self._released = position
            if waiting.parts:
                yield waiting.parts

    def _awaited(self, position: Position) -> set[int]:
        done = {index for index, rank in self.ranks.items() if rank.closed or rank.position >= position}
        return set(range(self.world_size)) - done - self._given_up
