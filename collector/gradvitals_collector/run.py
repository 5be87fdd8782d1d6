"""What the collector makes of one run's merged steps. Time is an argument."""

import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from gradvitals_collector.auditor import Auditor
from gradvitals_collector.blame import cause_of
from gradvitals_collector.config import Config
from gradvitals_collector.detectors import DETECTORS, READ_RANKS
from gradvitals_collector.detectors.monitoring_gap import thin_steps
from gradvitals_collector.figures import Figures
from gradvitals_collector.frozen import freeze, restore, thaw
from gradvitals_collector.gather import Gatherer, Rank
from gradvitals_collector.histograms import Distribution, offender, shows
from gradvitals_collector.history import History
from gradvitals_collector.incident_log import Entry, IncidentLog
from gradvitals_collector.intake import RankStep
from gradvitals_collector.layers import Layers
from gradvitals_collector.merge import MergedStep
from gradvitals_collector.progress import Progress
from gradvitals_collector.recorder import Recorded, Recorder
from gradvitals_collector.samples import Samples
from gradvitals_kernels import GradientMonitor, GradientStatistics
from gradvitals_protocol.audit import RuntimeAudit
from gradvitals_protocol.incidents import Kind, Severity
from gradvitals_protocol.messages import Ending

_SHORTEST_STALL_S = 60.0
_WAIT_FOR_BLAME_S = 2.0  # before a log hears of a NaN that only some ranks have reported
_SEEN_IN_TOTALS = {Kind.NON_FINITE, Kind.LOSS_SCALE_COLLAPSE, Kind.LOSS_SPIKE, Kind.EXPLODING_GRADIENTS}
_NOT_SEEN_IN_TOTALS = frozenset(Kind) - _SEEN_IN_TOTALS


class Run:
    """The history outlives a restart under the same name. Ranks, detectors and the audit belong to one attempt."""

    UNSTORED: tuple[str, ...] = ("name", "config", "history", "unannounced", "is_urgent", "_checks")

    def __init__(self, name: str, world_size: int, config: Config) -> None:
        self.name, self.config = name, config
        self.statistics, self.monitor = GradientStatistics(), GradientMonitor()
        self.log, self.recorder, self.history = IncidentLog(name, config), Recorder(), History()
        self.unannounced: dict[Entry, float] = {}  # each with the time to announce it
        self.is_urgent = False  # an incident is not yet stored
        self.away_until_s = -math.inf  # the end of the collector's last absence
        self.layers = Layers()
        self.updated_s: float | None = None  # when the last step was merged
        self.lag_s = self.overhead_s = 0.0  # that step's age by then, and the agents' time in all
        self.counts: Counter[str] = Counter()
        self._recent_skips: deque[bool] = deque(maxlen=100)
        self.begin_attempt(Gatherer(world_size))

    def begin_attempt(self, gatherer: Gatherer) -> None:
        self.counts["attempts"] += 1
        self.gatherer = gatherer
        self.auditor, self.samples, self.progress = Auditor(), Samples(self.config), Progress()
        self.last: Figures | None = None
        self.last_clean_step: int | None = None
        self.detectors = SimpleNamespace(**{make.__name__: make() for make in DETECTORS})
        self._checks: list[tuple[Any, bool]] = [
            (one.check, type(one) in READ_RANKS) for one in vars(self.detectors).values()
        ]
        self.longest_pause_s = self._last_step_s = 0.0
        self._histograms: deque[Distribution] = deque(maxlen=8)
        self.log.begin_attempt()
        self.recorder.begin_attempt()
        for rank in gatherer.ranks.values():
            self.auditor.meet(rank.hello)

    @property
    def ranks(self) -> Mapping[int, Rank]:
        return self.gatherer.ranks

    @property
    def step_number(self) -> int:
        return self.last.facts.step if self.last else 0

    @property
    def skip_rate(self) -> float | None:
        return sum(self._recent_skips) / len(self._recent_skips) if self._recent_skips else None

    @property
    def ending(self) -> str | None:
        """None while any rank is alive, and then the worst of their endings."""
        if not all(rank.closed or rank.is_silent for rank in self.ranks.values()):
            return None
        endings = {rank.ending or "silent" for rank in self.ranks.values()}
        return next((one for one in (Ending.INTERRUPTED, Ending.CRASHED, "silent") if one in endings), Ending.CLEAN)

    def is_open(self, kind: Kind) -> bool:
        return self.log.has_open(kind, Severity.WARNING)

    def is_paging(self, kind: Kind) -> bool:
        return self.log.has_open(kind, Severity.CRITICAL)

    def state(self, now_s: float) -> str:
        if ending := self.ending:
            return "finished" if ending in (Ending.CLEAN, Ending.INTERRUPTED) else "stalled"
        idle_s = now_s + min([rank.idle_s - rank.last_heard_s for rank in self.ranks.values() if not rank.ending])
        return "stalled" if idle_s > max(_SHORTEST_STALL_S, 3 * self.longest_pause_s) else "running"

    def audit(self) -> RuntimeAudit:
        return self.auditor.audit(self.last, self.samples.saturating)

    def apply(self, step: Figures, now_s: float, replayed: Recorded | None = None) -> None:
        """A step that is `replayed` brings what was read from its ranks."""
        facts, samples, log = step.facts, self.samples, self.log
        baselines = self._baselines() if self.recorder.needs_key else None
        samples.is_new, parts = False, step.parts if isinstance(step, MergedStep) else {}
        if isinstance(step, MergedStep):
            samples.observe(step)
            if step.is_non_finite or facts.skipped:
                step.cause = cause_of(step, self.ranks)
        elif replayed is not None:
            samples.epsilon = replayed.epsilon
            if replayed.outputs is not None:
                samples.take(replayed.outputs, facts.step)
        self.last = step.without_ranks()
        self._count(step, facts.time_s or now_s)
        self.layers.add(step, now_s)
        self.updated_s, self.lag_s = now_s, now_s - (facts.time_s or now_s)
        self.overhead_s += facts.overhead_s
        self.auditor.observe(step)
        self.progress.observe(step)

        outputs = samples.outputs if samples.is_new else None
        attempt, earlier = self.counts["attempts"], self.recorder.take_loose()
        recorded = Recorded(
            self.recorder.position, attempt, self.last, samples.epsilon, outputs, earlier, [], baselines
        )
        if log.open:
            log.pass_provisional(facts.step)
            log.begin_steps(1, _NOT_SEEN_IN_TOTALS if step.is_thin else ())
        if step.is_thin:
            log.report(thin_steps(facts.step), facts.step, now_s)
        for finding in replayed.findings if replayed else ():
            log.report(finding, facts.step, now_s)
        for check, reads_ranks in self._checks:
            if parts or not reads_ranks:
                for finding in check(step if reads_ranks else self.last, self):
                    log.report(finding, facts.step, now_s)
                    recorded.findings += [finding] * reads_ranks
        if not step.is_non_finite and (step.total is not None or not step.is_incomplete):
            self.last_clean_step = facts.step
        self.recorder.add(recorded)
        if log.news or any(part.histogram for part in parts.values()):
            self.follow_up(now_s, parts)

    def follow_up(self, now_s: float, parts: Mapping[int, RankStep]) -> None:
        """Secures the evidence of each new incident, and queues its announcement."""
        news, self.log.news = self.log.news, []
        sent = [part.histogram for part in parts.values() if part.histogram]
        for entry in [entry for entry in self.log.entries[-20:] if entry.incident.severity != Severity.INFO]:
            if entry in news or entry.histogram is None:
                fitting = [one for one in (*self._histograms, *sent) if _is_evidence(one, entry)]
                is_blamed = lambda one, rank=entry.incident.rank: one.rank == rank  # noqa: E731
                entry.histogram = next(filter(is_blamed, fitting), None) or entry.histogram or next(iter(fitting), None)
            if entry in news:
                self.is_urgent = True
                self.recorder.keep()
                entry.attempt, entry.position = self.counts["attempts"], self.recorder.position
                if entry.histogram is None and self.last is not None:
                    entry.wanted = _wanted(entry, self.last, parts)
        self._histograms.extend(sent[:1])
        for entry in news:
            self.unannounced[entry] = now_s + _WAIT_FOR_BLAME_S * entry.is_provisional

    def resume(self, baselines: bytes) -> None:
        """Takes up the detectors' state from a key step of a recording."""
        state = thaw(baselines)
        self.log.close_all_but(state.pop("open"))
        self.samples.take(state.pop("outputs"), None)
        restore(self, state)

    def _baselines(self) -> bytes:
        detectors = {name: one for name, one in vars(self.detectors).items() if type(one) not in READ_RANKS}
        state = {"detectors": SimpleNamespace(**detectors), "progress": self.progress, "outputs": self.samples.outputs}
        return freeze(state | {"last_clean_step": self.last_clean_step, "open": [key[0] for key in self.log.open]})

    def _count(self, step: Figures, time_s: float) -> None:
        counts, facts = self.counts, step.facts
        if self._last_step_s and time_s - self._last_step_s > self.longest_pause_s:
            self.longest_pause_s = time_s - self._last_step_s
        self._last_step_s = time_s
        counts["steps"] += 1
        self._recent_skips.append(facts.skipped)
        if facts.skipped or facts.edited or step.total is None or step.is_incomplete or step.is_thin:
            marks = facts.skipped, facts.edited, step.total is None, step.is_incomplete, step.is_thin
            counts.update(
                dict(zip(("skipped", "edited", "unknown", "incomplete", "thin"), map(int, marks), strict=True))
            )
        if step.total is not None:
            self.statistics.update(step.total.norm, clipped=facts.clipped)
            self.monitor.record(step.total)
        self.history.add(step, time_s)


def _is_evidence(histogram: Distribution, entry: Entry) -> bool:
    return entry.wanted == (histogram.parameter, histogram.rank) or shows(histogram, entry.incident)


def _wanted(entry: Entry, step: Figures, parts: Mapping[int, RankStep]) -> tuple[str, int] | None:
    """From the rank that is blamed, or else the first that holds some of it."""
    name = offender(entry.incident, step)
    ranks: Sequence[int] = sorted(parts, key=lambda rank: rank != entry.incident.rank)
    for rank in ranks if name is not None else ():
        names = parts[rank].layout.names
        if name in names and parts[rank].summaries[names.index(name)].size:
            return name, rank
    return None
