"""Everything that the collector knows about one run. Time is an argument."""

import math
from collections import Counter, deque
from collections.abc import Mapping

from gradvitals_collector.auditor import Auditor
from gradvitals_collector.config import Config
from gradvitals_collector.detectors import DETECTORS
from gradvitals_collector.detectors.monitoring_gap import lost_steps
from gradvitals_collector.detectors.non_finite import NonFinite
from gradvitals_collector.gather import Gatherer, Rank
from gradvitals_collector.incident_log import IncidentLog
from gradvitals_collector.intake import RankStep, count_of
from gradvitals_collector.merge import MergedStep, Merger
from gradvitals_collector.progress import Progress
from gradvitals_collector.samples import Samples
from gradvitals_kernels import GradientMonitor, GradientStatistics
from gradvitals_protocol.audit import RuntimeAudit
from gradvitals_protocol.incidents import Kind, Severity
from gradvitals_protocol.limits import MAX_RANKS
from gradvitals_protocol.messages import UNOBSERVED, Hello

_SHORTEST_STALL_S = 60.0


class RefusedError(Exception):
    """A stream cannot join; the message goes to its training log."""


class SupersededError(RefusedError):
    pass


class Run:
    """The history outlives a restart under the same name. Ranks, detectors and the audit belong to one attempt."""

    def __init__(self, name: str, world_size: int, now_s: float, config: Config) -> None:
        self.name, self.config = name, config
        self.statistics = GradientStatistics()
        self.monitor = GradientMonitor()
        self.log = IncidentLog(name, config)
        self.counts: Counter[str] = Counter()
        self._recent_skips: deque[bool] = deque(maxlen=100)
        self.last_heard_s = now_s
        self._superseded: deque[str] = deque(maxlen=MAX_RANKS)
        self._merger, self._merger_out_of_turn = Merger(), Merger()
        self._begin_attempt(Gatherer(world_size), now_s)

    def _begin_attempt(self, gatherer: Gatherer, now_s: float) -> None:
        self.gatherer = gatherer
        self.auditor, self.samples = Auditor(), Samples(self.config)
        self.progress = Progress()
        self.last: MergedStep | None = None
        self.last_clean_step: int | None = None
        self._detectors = [make() for make in DETECTORS]
        self._last_step_s, self._longest_pause_s = now_s, 0.0
        self.log.open.clear()
        for rank in gatherer.ranks.values():
            self.auditor.meet(rank.hello)

    @property
    def ranks(self) -> Mapping[int, Rank]:
        return self.gatherer.ranks

    @property
    def skip_rate(self) -> float | None:
        return sum(self._recent_skips) / len(self._recent_skips) if self._recent_skips else None

    def is_open(self, kind: Kind) -> bool:
        return self.log.has_open(kind, Severity.WARNING)

    def is_paging(self, kind: Kind) -> bool:
        return self.log.has_open(kind, Severity.CRITICAL)

    def state(self, now_s: float) -> str:
        if all(rank.closed for rank in self.ranks.values()):
            return "finished"
        stalled = now_s - self._last_step_s > max(_SHORTEST_STALL_S, 3 * self._longest_pause_s)
        return "stalled" if stalled else "running"

    def audit(self) -> RuntimeAudit:
        return self.auditor.audit(self.last, self.samples.saturating)

    def join(self, hello: Hello, now_s: float) -> Rank:
        """A new attempt begins with a new stream for a rank that is taken, or for one beyond a world that has run."""
        holder = self.ranks.get(hello.rank)
        if holder is not None and holder.hello.stream == hello.stream:
            return holder
        if hello.stream in self._superseded or (holder and hello.started_at_s < holder.hello.started_at_s):
            raise SupersededError(f"a later process has taken over the run name {self.name!r}")
        if holder is not None or (hello.rank >= self.gatherer.world_size and self.last is not None):
            self._restart(hello, holder.last_heard_s if holder else math.inf, now_s)
        self.gatherer.world_size = max(self.gatherer.world_size, hello.world_size)
        self.auditor.meet(hello)
        rank = self.gatherer.ranks[hello.rank] = Rank(hello, hello.acked, now_s, now_s)
        return rank

    def _restart(self, hello: Hello, old_attempt_ended_s: float, now_s: float) -> None:
        """A rank of the new launch may have come first, and found its own place in the old attempt empty."""
        gatherer = Gatherer(hello.world_size)
        for rank in list(self.ranks.values()):
            if rank.joined_s > old_attempt_ended_s and rank.hello.world_size == hello.world_size and not rank.closed:
                self.gatherer.hand_over(rank, gatherer)
        self.advance(now_s, everything=True)
        self._superseded.extend(rank.hello.stream for rank in self.ranks.values())
        self._begin_attempt(gatherer, now_s)

    def add(self, rank: Rank, part: RankStep, now_s: float) -> None:
        """Applies a step once, however often it is sent."""
        if part.sequence <= rank.acked:
            return
        self.account_for(rank, part.sequence - 1, now_s, next_step=part.facts.step)
        rank.acked = part.sequence
        self.counts["raw" if part.raw else "summary"] += 1
        self.counts["unobserved"] += count_of(UNOBSERVED, part.states)
        if not self.gatherer.add(rank, part, now_s):
            self._check_out_of_turn({rank.hello.rank: part}, now_s)
        elif self.gatherer.is_full(rank.position):
            self.advance(now_s)

    def account_for(self, rank: Rank, sequence: int, now_s: float, next_step: int = 0) -> None:
        """Counts as lost whatever has not come of the rank's steps up to `sequence`."""
        if (lost := sequence - rank.acked) > 0:
            rank.acked = sequence
            self.counts["dropped"] += lost
            step = rank.position[1] + 1 or max(next_step - lost, 0)
            self.log.report(lost_steps(lost, rank.hello.rank, step), step + lost - 1, now_s)

    def advance(self, now_s: float, *, everything: bool = False) -> None:
        for parts in self.gatherer.release(math.inf if everything else now_s):
            self.apply(self._merger.merge(parts, self.gatherer.world_size), now_s)

    def check_waiting(self, rank: Rank, now_s: float) -> None:
        """A verdict that cannot wait for the other ranks must still know of this one's NaN."""
        for parts in self.gatherer.waiting_for(rank):
            self._check_out_of_turn(parts, now_s)

    def apply(self, step: MergedStep, now_s: float) -> None:
        facts = step.facts
        if self.last is not None:
            self._longest_pause_s = max(self._longest_pause_s, now_s - self._last_step_s)
        self.last, self._last_step_s = step, now_s
        self.counts["steps"] += 1
        self.counts["skipped"] += facts.skipped
        self._recent_skips.append(facts.skipped)
        self.counts["edited"] += facts.edited
        self.counts["unknown"] += step.total is None
        self.counts["incomplete"] += step.is_incomplete
        if step.total is not None:
            self.statistics.update(step.total.norm, clipped=facts.clipped)
            self.monitor.record(step.total)
        self.auditor.observe(step)
        self.samples.observe(step)
        self.progress.observe(step)
        self.log.begin_steps(1)
        for detector in self._detectors:
            for finding in detector.check(step, self):
                self.log.report(finding, facts.step, now_s)
        if not step.is_non_finite and (step.total is not None or not step.is_incomplete):
            self.last_clean_step = facts.step

    def _check_out_of_turn(self, parts: dict[int, RankStep], now_s: float) -> None:
        """These parts give no figures now, but a NaN in them must be heard."""
        step = self._merger_out_of_turn.merge(parts, self.gatherer.world_size)
        number = step.facts.step
        self.auditor.latch(step)
        if step.is_non_finite and self.last_clean_step is not None and self.last_clean_step >= number:
            self.last_clean_step = number - 1 if number else None
        for finding in NonFinite().check(step, self):
            self.log.report(finding, number, now_s)
