import math
from collections import Counter, deque
from collections.abc import Iterator

import numpy as np

from gradvitals_collector.detectors.base import Finding, RunView
from gradvitals_collector.gather import name_ranks
from gradvitals_collector.intake import RankStep
from gradvitals_collector.merge import MergedStep
from gradvitals_protocol.incidents import Kind, Severity

_WINDOW_STEPS = 100
_FEWEST_TIMES = 5
_SURPRISE = 14.0  # the log of the odds against a rank being that unlucky by chance


class SuspectRank:
    """One rank's own gradient is far from its peers' much more often than any of theirs is.

    Lone spikes are routine, and some runs have them all the time, on any rank. So a rank's count in the last 100 steps
    is judged against its peers' rate, lately and over the whole run. With two ranks that takes about ten times, and
    with many, five. It recovers when the rank is no longer far.
    """

    def __init__(self) -> None:
        self._window: deque[list[int]] = deque()  # the ranks that were far at each step
        self._lately: Counter[int] = Counter()
        self._ever: Counter[int] = Counter()
        self._far_steps: dict[int, deque[int]] = {}  # the numbers of each rank's far steps in the window
        self._steps = 0

    def check(self, step: MergedStep, run: RunView) -> Iterator[Finding]:
        if len(step.parts) == 1 or run.is_paging(Kind.NON_FINITE):
            return
        groups: dict[tuple[object, ...], dict[int, RankStep]] = {}
        for rank, part in step.parts.items():
            if part.own_norms:
                groups.setdefault((part.own_group, len(part.own_norms), *part.layout.names[:1]), {})[rank] = part
        if not (compared := [group for group in groups.values() if len(group) > 1]):
            return
        far = {rank: how for group in compared for rank, how in _far_ranks(group, run.config.suspect_rank.factor)}
        self._record(list(far), step.facts.step)
        peers = sum(map(len, compared)) - 1
        for rank, how in far.items():
            if self._is_singled_out(rank, peers):
                text = (
                    f"the gradient of {name_ranks([rank], run.ranks)} has been far from its peers' before the "
                    f"reduction on {self._lately[rank]} of the last {len(self._window)} steps; at step "
                    f"{step.facts.step} it was {how}. Check its data first, and its hardware if the trouble stays "
                    "with that host."
                )
                first_step = self._far_steps[rank][0]
                yield Finding(Kind.SUSPECT_RANK, Severity.WARNING, first_step, text, rank=rank, cause=rank)

    def _record(self, ranks: list[int], number: int) -> None:
        self._steps += 1
        self._window.append(ranks)
        for rank in ranks:
            self._lately[rank] += 1
            self._ever[rank] += 1
            self._far_steps.setdefault(rank, deque()).append(number)
        for rank in self._window.popleft() if len(self._window) > _WINDOW_STEPS else ():
            self._lately[rank] -= 1
            self._far_steps[rank].popleft()

    def _is_singled_out(self, rank: int, peers: int) -> bool:
        times, steps = self._lately[rank], len(self._window)
        rate = max(
            (counts.total() - counts[rank] + 1) / (peers * seen + 2)
            for counts, seen in ((self._lately, steps), (self._ever, self._steps))
        )
        if times < _FEWEST_TIMES or times <= rate * steps:
            return False
        outcomes = ((times, rate), (steps - times, 1 - rate))
        surprise = sum(count * math.log(count / (steps * chance)) for count, chance in outcomes if count)
        return surprise > _SURPRISE + math.log(peers)  # any of the ranks might have been the unlucky one


def _far_ranks(group: dict[int, RankStep], factor: float) -> Iterator[tuple[int, str]]:
    every = [norm for part in group.values() for norm in part.own_norms]
    if math.isfinite(sum(every)) and max(every) <= factor * min(every):
        return
    norms = np.array([part.own_norms for part in group.values()])  # a row for each rank, a column for each reduction
    norms[np.isnan(norms)] = np.inf
    # Of two ranks, the larger is the far one, unless the other has no gradient at all.
    ordered = np.sort(norms, axis=0)
    usual = ordered[(len(group) - 1) // 2]
    if len(group) == 2:
        usual = np.where(usual > 0, usual, ordered[1])
    with np.errstate(all="ignore"):
        far = ((norms > factor * usual) | (norms < usual / factor)) & (usual > 0) & np.isfinite(usual)
    ranks = list(group)
    for row in np.flatnonzero(far.any(axis=1)):
        column = far[row].argmax()
        ratio = float(norms[row, column]) / float(usual[column])
        yield ranks[row], f"{ratio:.3g} times theirs" if math.isfinite(ratio) else "not finite"
