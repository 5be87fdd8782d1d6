"""The life of a run's incidents: findings open them and extend them, and quiet steps close them."""

from collections import Counter
from collections.abc import Hashable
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
        self.open: dict[tuple[Kind, Hashable], Entry] = {}  # by kind and cause
        self.latest: dict[tuple[Kind, Severity], Entry] = {}
        self.counts: Counter[tuple[Kind, Severity]] = Counter()
        self.unannounced: list[Incident] = []

    @property
    def incidents(self) -> list[Incident]:
        return [entry.incident for entry in self.entries]

    def report(self, finding: Finding, step: int, now_s: float) -> None:
        """Extends the open incident of that kind and cause, unless the finding is graver: then it opens its own."""
        entry = self.open.get((finding.kind, finding.cause))
        if entry is None or finding.severity.outranks(entry.incident.severity):
            self._open(finding, step, now_s)
            return
        known = entry.incident
        last_step = max(step, known.last_step)
        if known.severity.outranks(finding.severity) and entry.quiet_steps > 1:
            return  # once the trouble has let up, a scaler's routine skips must not keep its page alive
        if finding.corrects and finding.severity == known.severity and _says_more(finding, known):
            entry.incident = self._incident(finding, last_step)
            self.unannounced.append(entry.incident)
        else:
            entry.incident = replace(known, last_step=last_step)
        entry.last_seen_s, entry.quiet_steps = now_s, 0

    def begin_step(self) -> None:
        for key, entry in list(self.open.items()):
            if entry.quiet_steps >= QUIET_STEPS_TO_CLOSE:
                del self.open[key]
            entry.quiet_steps += 1

    def _incident(self, finding: Finding, last_step: int) -> Incident:
        return Incident(
            kind=finding.kind,
            severity=finding.severity,
            step=finding.step,
            last_step=last_step,
            where=finding.where,
            rank=finding.rank,
            phase=finding.phase,
            message=f"{self._run} step {finding.step}: {finding.text}",
        )

    def _open(self, finding: Finding, step: int, now_s: float) -> None:
        entry = Entry(self._incident(finding, step), now_s)
        self.open[finding.kind, finding.cause] = self.latest[finding.kind, finding.severity] = entry
        self.counts[finding.kind, finding.severity] += 1
        self.entries.append(entry)
        self.unannounced.append(entry.incident)
        peers = [i for i, other in enumerate(self.entries) if other.incident.severity == finding.severity]
        if len(peers) > _KEPT_PER_SEVERITY:
            del self.entries[peers[1]]  # the very first often explains the rest


def _says_more(finding: Finding, known: Incident) -> bool:
    return finding.step < known.step or (finding.step == known.step and known.rank is None and finding.rank is not None)
