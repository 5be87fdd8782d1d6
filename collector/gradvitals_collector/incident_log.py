"""The life of a run's incidents: findings open them and extend them, and quiet steps close them."""

from collections import Counter
from dataclasses import dataclass, replace

from gradvitals_collector.detectors.base import Finding
from gradvitals_protocol.incidents import Incident, Kind, Severity

QUIET_STEPS_TO_CLOSE = 20
_KEPT_PER_SEVERITY = 100


@dataclass(slots=True)
class Entry:
    incident: Incident
    last_seen_s: float  # by the collector's clock: an alert rule compares it with Prometheus's own
    quiet_steps: int = 0


class IncidentLog:
    def __init__(self, run: str) -> None:
        self._run = run
        self.entries: list[Entry] = []
        self.open: dict[Kind, Entry] = {}
        self.latest: dict[tuple[Kind, Severity], Entry] = {}
        self.counts: Counter[tuple[Kind, Severity]] = Counter()
        self.unannounced: list[Incident] = []

    @property
    def incidents(self) -> list[Incident]:
        return [entry.incident for entry in self.entries]

    def report(self, finding: Finding, step: int, now_s: float) -> None:
        """Extends the open incident of that kind, unless the finding is graver: then it opens its own."""
        entry = self.open.get(finding.kind)
        if entry is None or finding.severity.outranks(entry.incident.severity):
            self._open(finding, step, now_s)
        else:
            entry.incident = replace(entry.incident, last_step=max(step, entry.incident.last_step))
            entry.last_seen_s, entry.quiet_steps = now_s, 0

    def begin_step(self) -> None:
        for kind, entry in list(self.open.items()):
            if entry.quiet_steps >= QUIET_STEPS_TO_CLOSE:
                del self.open[kind]
            entry.quiet_steps += 1

    def _open(self, finding: Finding, step: int, now_s: float) -> None:
        incident = Incident(
            kind=finding.kind,
            severity=finding.severity,
            step=finding.step,
            last_step=step,
            where=finding.where,
            rank=finding.rank,
            phase=finding.phase,
            message=f"{self._run} step {finding.step}: {finding.text}",
        )
        entry = self.open[finding.kind] = self.latest[finding.kind, finding.severity] = Entry(incident, now_s)
        self.counts[finding.kind, finding.severity] += 1
        self.entries.append(entry)
        self.unannounced.append(incident)
        peers = [i for i, other in enumerate(self.entries) if other.incident.severity == finding.severity]
        if len(peers) > _KEPT_PER_SEVERITY:
            del self.entries[peers[1]]  # the very first often explains the rest
