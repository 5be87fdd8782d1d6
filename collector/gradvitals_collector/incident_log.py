"""The life of a run's incidents: findings open, extend and escalate them, and quiet steps close them."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, replace

from gradvitals_collector.config import Config
from gradvitals_collector.detectors.base import Finding
from gradvitals_protocol.incidents import Incident, Kind, Severity

QUIET_STEPS_TO_CLOSE = 20
_KEPT_PER_SEVERITY = 100


@dataclass(slots=True, eq=False)
class Entry:
    incident: Incident
    gravity: Severity  # the detector's, which the config may have changed in the incident
    last_seen_s: float  # by the collector's clock: an alert rule compares it with Prometheus's own
    is_silenced: bool  # it still absorbs its symptoms
    quiet_steps: int = 0


class IncidentLog:
    def __init__(self, run: str, config: Config) -> None:
        self._run, self._config = run, config
        self.entries: list[Entry] = []
        self.open: dict[tuple[Kind, Hashable, bool], Entry] = {}  # by family or kind, cause, and silence
        self.latest: dict[tuple[Kind, Severity], Entry] = {}
        self.counts: Counter[tuple[Kind, Severity]] = Counter()
        self.unannounced: list[Incident] = []
        self._ever_critical: set[Kind] = set()

    @property
    def incidents(self) -> list[Incident]:
        return [entry.incident for entry in self.entries]

    def has_open(self, kind: Kind, at_least: Severity) -> bool:
        entries = self.open.items()
        return bool(entries) and any(key[0] == kind and not at_least.outranks(entry.gravity) for key, entry in entries)

    def report(self, finding: Finding, step: int, now_s: float) -> None:
        """Extends the open incident of that kind and cause. A graver finding takes it over, or else opens its own."""
        is_silenced = self._config.silences(finding.kind, self._run, finding.where)
        key = finding.family or finding.kind, finding.cause, is_silenced
        if (entry := self.open.get(key)) is None or finding.severity.outranks(entry.gravity):
            is_symptom = any(self.has_open(kind, Severity.WARNING) for kind in finding.symptom_of)
            if not is_symptom and self._ever_critical.isdisjoint(finding.sequel_of):
                if (
                    entry is not None
                    and finding.family
                    and (entry.gravity != Severity.INFO or entry.incident.step >= finding.step)
                ):
                    finding = replace(finding, step=min(finding.step, entry.incident.step))
                    self.entries = [other for other in self.entries if other is not entry]
                self.open[key] = self._open(finding, step, now_s, is_silenced=is_silenced)
            return
        known = entry.incident
        last_step = max(step, known.last_step)
        if finding.severity == Severity.INFO != entry.gravity and entry.quiet_steps > 1:
            return  # once the trouble has let up, a scaler's routine skips must not keep its page alive
        if finding.corrects and finding.severity == entry.gravity and _says_more(finding, known):
            entry.incident = self._incident(finding, last_step)
            self.unannounced += [] if is_silenced else [entry.incident]
        else:
            entry.incident = replace(known, last_step=last_step)
        entry.last_seen_s, entry.quiet_steps = now_s, 0

    def begin_steps(self, count: int) -> None:
        for key, entry in list(self.open.items()):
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
        entry = Entry(self._incident(finding, step), finding.severity, now_s, is_silenced)
        if finding.severity == Severity.CRITICAL:
            self._ever_critical.add(finding.kind)
        if not is_silenced:
            severity = entry.incident.severity
            self.latest[finding.kind, severity] = entry
            self.counts[finding.kind, severity] += 1
            self.entries.append(entry)
            self.unannounced.append(entry.incident)
            peers = [i for i, other in enumerate(self.entries) if other.incident.severity == severity]
            if len(peers) > _KEPT_PER_SEVERITY:
                del self.entries[peers[1]]  # the very first often explains the rest
        return entry


def _says_more(finding: Finding, known: Incident) -> bool:
    return finding.step < known.step or (finding.step == known.step and known.rank is None and finding.rank is not None)
