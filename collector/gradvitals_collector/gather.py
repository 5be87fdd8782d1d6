"""Holds each step until every rank's part of it has come, or cannot come, or the deadline passes."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from gradvitals_collector.intake import RankStep
from gradvitals_protocol.messages import Hello

MERGE_DEADLINE_S = 10.0
_MOST_WAITING_ROWS = 4_000_000  # 256 MB of summaries

Position = tuple[int, int]  # how often the rank's step number has failed to rise, then that number
_START: Position = (0, -1)


@dataclass(slots=True)
class Rank:
    hello: Hello
    acked: int
    closed: bool = False
    position: Position = _START


@dataclass(slots=True)
class _Waiting:
    since_s: float
    parts: dict[int, RankStep] = field(default_factory=dict)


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
        rewinds, previous = rank.position
        rank.position = (rewinds + (part.facts.step <= previous), part.facts.step)
        if rank.position <= self._released:
            return False
        self._given_up.discard(rank.hello.rank)
        self._waiting.setdefault(rank.position, _Waiting(now_s)).parts[rank.hello.rank] = part
        self._waiting_rows += len(part.states) + 16
        return True

    def is_full(self, position: Position) -> bool:
        return len(self._waiting[position].parts) >= self.world_size

    def has_released(self, rank: Rank) -> bool:
        return rank.position <= self._released

    def release(self, now_s: float) -> Iterator[dict[int, RankStep]]:
        """The parts of each step that is ready, in order."""
        for position in sorted(self._waiting):
            waiting = self._waiting[position]
            if not self.is_full(position) and (awaited := self._awaited(position)):
                if now_s - waiting.since_s < MERGE_DEADLINE_S and self._waiting_rows < _MOST_WAITING_ROWS:
                    return
                self._given_up |= awaited
            del self._waiting[position]
            self._waiting_rows -= sum(len(part.states) + 16 for part in waiting.parts.values())
            self._released = position
            yield waiting.parts

    def _awaited(self, position: Position) -> set[int]:
        done = {index for index, rank in self.ranks.items() if rank.closed or rank.position >= position}
        return set(range(self.world_size)) - done - self._given_up
