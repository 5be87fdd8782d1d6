"""The life of a run's incidents: findings open, extend and escalate them, and quiet steps close them."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from gradvitals_collector.config import Config
from gradvitals_collector.detectors.base import Finding
from gradvitals_collector.histograms import Distribution
from gradvitals_protocol.incidents import Incident, Kind, Severity

QUIET_STEPS_TO_CLOSE = 20
_KEPT_PER_SEVERITY = 100

Key = tuple[Kind, str | int | None, bool]  # family or kind, cause, and silence


@dataclass(slots=True, eq=False)
class Entry:
    number: int
    incident: Incident
    gravity: Severity  # the detector's, which the config may have changed in the incident
    last_seen_s: float  # by the collector's clock: an alert rule compares it with Prometheus's own
    is_silenced: bool  # it still absorbs its symptoms
    quiet_steps: int = 0
    is_timed: bool = False
    is_provisional: bool = False  # its step has not been merged, and the other ranks may know better
    histogram: Distribution | None = None
    wanted: tuple[str, int] | None = None  # the parameter whose histogram is asked for, and the rank that is asked
    told: tuple[int, int | None] | None = None  # the step and the rank that the logs have heard
    headline: Incident | None = None  # as it was first told. Any change to it would be a second page
    attempt: int = 0
    replaces: int | None = None  # the number of the milder incident that it took over
    position: int | None = None  # in the flight recorder, where it opened


class IncidentLog:
    UNSTORED = ("_run", "_config", "news")

    def __init__(self, run: str, config: Config) -> None:
        self._run, self._config = run, config
        self.entries: list[Entry] = []
        self.open: dict[Key, Entry] = {}
        self.latest: dict[tuple[Kind, Severity], Entry] = {}
        self.counts: Counter[tuple[Kind, Severity]] = Counter()
        self.news: list[Entry] = []  # opened or corrected
        self.first_of_attempt = self._next_number = 0
        self._ever_critical: set[Kind] = set()

    @property
    def incidents(self) -> list[Incident]:
        return [entry.incident for entry in self.entries]

    def begin_attempt(self) -> None:
        self.open.clear()
        self._ever_critical.clear()
        self.first_of_attempt = self._next_number

    def relink(self) -> None:
        """The store gives each of these its own copy of an entry."""
        known = {entry.number: entry for entry in self.entries}
        self.open = {key: known.setdefault(entry.number, entry) for key, entry in self.open.items()}
        self.latest = {key: known.setdefault(entry.number, entry) for key, entry in self.latest.items()}

    def has_open(self, kind: Kind, at_least: Severity, *, even_provisional: bool = False) -> bool:
        """A provisional incident lies ahead of the steps that are being judged, so it explains nothing in them."""
        return bool(self.open) and any(
            key[0] == kind and not at_least.outranks(entry.gravity) and entry.is_provisional <= even_provisional
            for key, entry in self.open.items()
        )

    def close_all_but(self, kinds: Collection[Kind]) -> None:
        self.open = {key: entry for key, entry in self.open.items() if key[0] in kinds}

    def report(self, finding: Finding, step: int, now_s: float) -> Key:
        """Extends the open incident of that kind and cause. A graver finding takes it over, or else opens its own."""
        is_silenced = self._config.silences(finding.kind, self._run, finding.where)
        key, is_provisional = (finding.family or finding.kind, finding.cause, is_silenced), finding.is_provisional
        if (entry := self.open.get(key)) is None or finding.severity.outranks(entry.gravity):
            is_symptom = any(
                self.has_open(kind, Severity.WARNING, even_provisional=finding.is_timed) for kind in finding.symptom_of
            )
            if not is_symptom and self._ever_critical.isdisjoint(finding.sequel_of):
                replaces = None
                if (
                    entry is not None
                    and finding.family
                    and (entry.gravity != Severity.INFO or entry.incident.step >= finding.step)
                ):
                    finding = replace(finding, step=min(finding.step, entry.incident.step))
                    self.entries = [other for other in self.entries if other is not entry]
                    replaces = entry.number
                self.open[key] = self._open(finding, step, now_s, is_silenced=is_silenced)
                self.open[key].replaces = replaces
                self.open[key].is_provisional, self.open[key].is_timed = is_provisional, finding.is_timed
            return key
        known = entry.incident
        last_step = max(step, known.last_step)
        if finding.severity == Severity.INFO != entry.gravity and entry.quiet_steps > 1:
            return key  # once the trouble has let up, a scaler's routine skips must not keep its page alive
        knows_better = (entry.is_provisional and finding.step <= known.step) or (
            finding.corrects and not is_provisional and _says_more(finding, known)
        )
        if knows_better and finding.severity == entry.gravity:
            if entry.is_provisional and entry in self.entries:  # it takes its turn, after those of the steps before it
                self.entries.append(self.entries.pop(self.entries.index(entry)))
            entry.incident, entry.is_provisional = self._incident(finding, last_step), is_provisional
            self.news += [] if is_silenced else [entry]
        elif last_step != known.last_step:
            entry.incident = replace(known, last_step=last_step)
        entry.last_seen_s, entry.quiet_steps = now_s, 0
        return key

    def report_timed(self, findings: Iterable[Finding], step: int, now_s: float) -> bool:
        """All that a clock now finds. What it opened before and does not find now closes; returns whether any did."""
        keys = [self.report(finding, step, now_s) for finding in findings]
        closing = [key for key, entry in self.open.items() if entry.is_timed and key not in keys]
        for key in closing:
            del self.open[key]
        return bool(closing)

    def pass_provisional(self, step: int) -> None:
        """One whose own step has gone by without a word stands as it is."""
        for entry in self.open.values():
            entry.is_provisional &= step <= entry.incident.step

    def begin_steps(self, count: int, unjudged: Collection[Kind] = ()) -> None:
        """Steps that say nothing of a kind do not count toward closing it."""
        for key, entry in list(self.open.items()):
            if not (entry.is_timed or entry.is_provisional or key[0] in unjudged):
                entry.quiet_steps += count
                if entry.quiet_steps > QUIET_STEPS_TO_CLOSE:
                    del self.open[key]

    def _incident(self, finding: Finding, last_step: int) -> Incident:
        return Incident(
            kind=finding.kind,
            severity=self._config.severity_of(finding.kind, finding.severity),
            step=finding.step,
            last_step=last_step,
            where=finding.where,
            rank=finding.rank,
            phase=finding.phase,
            message=f"{self._run} step {finding.step}: {finding.text}",
        )

    def _open(self, finding: Finding, step: int, now_s: float, *, is_silenced: bool) -> Entry:
        entry = Entry(self._next_number, self._incident(finding, step), finding.severity, now_s, is_silenced)
        self._next_number += 1
        if finding.severity == Severity.CRITICAL:
            self._ever_critical.add(finding.kind)
        if not is_silenced:
            severity = entry.incident.severity
            self.latest[finding.kind, severity] = entry
            self.counts[finding.kind, severity] += 1
            self.entries.append(entry)
            self.news.append(entry)
            peers = [i for i, other in enumerate(self.entries) if other.incident.severity == severity]
            if len(peers) > _KEPT_PER_SEVERITY:
                del self.entries[peers[1]]  # the very first often explains the rest
        return entry


def _says_more(finding: Finding, known: Incident) -> bool:
    return finding.step < known.step or (finding.step == known.step and known.rank is None and finding.rank is not None)
