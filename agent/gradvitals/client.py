"""What `Agent` and `Monitor` have in common: the collector's verdict, and closing."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from types import TracebackType
from typing import Self

from gradvitals.notifier import Notifier, OnIncident
from gradvitals.stream import Stream
from gradvitals_protocol.audit import RuntimeAudit
from gradvitals_protocol.incidents import Incident, Kind, Severity
from gradvitals_protocol.text import counted


@dataclass(frozen=True, kw_only=True)
class NoVerdict(RuntimeAudit):
    """The collector did not answer. Raising could end the job, and an empty audit would pass for a clean one."""

    def is_clean(self) -> bool:
        return False

    def has_unknown_evidence(self) -> bool:
        return True


class Client:
    """With no `timeout_s`, a call waits while the collector shows life: 3 s of silence or 30 s in all ends it."""

    def __init__(self, streams: list[Stream], on_incident: OnIncident | None = None) -> None:
        self._streams = streams
        self._notifier = None if on_incident is None else Notifier(on_incident, [stream.link for stream in streams])
        if self._notifier:
            for stream in streams:
                stream.when_connected(self._notifier.start)

    @property
    def run(self) -> str:
        return self._streams[0].settings.run

    @property
    def url(self) -> str | None:
        """The collector's HTTP address, once it has answered."""
        return self._streams[0].link.url

    def audit(self, timeout_s: float | None = None) -> RuntimeAudit:
        """The audit after every step so far. If the collector does not answer, it is unknown and not clean."""
        verdicts = [stream.verdict(left_s) for stream, left_s in self._in_turn(timeout_s)]
        audits = [verdict.audit for verdict in verdicts if verdict]
        return RuntimeAudit.combine(audits) if len(audits) == len(verdicts) else NoVerdict()

    def incidents(self, timeout_s: float | None = None) -> list[Incident]:
        """The incidents after every step so far. If the collector does not answer, a `monitoring_gap` says so."""
        incidents = []
        for stream, left_s in self._in_turn(timeout_s):
            verdict = stream.verdict(left_s)
            incidents += verdict.incidents if verdict else [*stream.link.alerts.copy(), _no_answer(stream)]
        return incidents

    def assert_healthy(self, timeout_s: float | None = None) -> None:
        """Raises AssertionError if this attempt has had a warning or a critical incident, no step, or no verdict."""
        found = []
        for stream, left_s in self._in_turn(timeout_s):
            verdict = stream.verdict(left_s)
            found += verdict.incidents[verdict.earlier :] if verdict else [_no_answer(stream)]
        if lines := [f"{one.severity} {one.kind}: {one.message}" for one in found if one.severity != Severity.INFO]:
            raise AssertionError("\n  ".join([f"{self.run} has {counted(len(lines), 'incident')}:", *lines]))
        if not any(stream.link.has_steps for stream in self._streams):
            raise AssertionError(f"no step of {self.run} has been seen, so there is no verdict")

    def close(self, timeout_s: float | None = None) -> None:
        """Delivers what is left, and stops. `audit` and `incidents` then give the final verdict."""
        for stream, left_s in self._in_turn(timeout_s):
            stream.close(left_s)
        if self._notifier:
            self._notifier.stop()

    def _in_turn(self, timeout_s: float | None) -> Iterator[tuple[Stream, float | None]]:
        """Each stream, with its share of the time that is left. Then `on_incident` catches up with their answers."""
        began_s = time.monotonic()

        def time_left_s() -> float | None:
            return None if timeout_s is None else max(began_s + timeout_s - time.monotonic(), 0)

        for done, stream in enumerate(self._streams):
            yield stream, (left_s := time_left_s()) and left_s / (len(self._streams) - done)
        if self._notifier:
            self._notifier.catch_up(time_left_s())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()


def _no_answer(stream: Stream) -> Incident:
    message = f"{stream.settings.run} step {stream.last_step}: the collector did not answer, so there is no verdict."
    step = stream.last_step
    return Incident(kind=Kind.MONITORING_GAP, severity=Severity.WARNING, step=step, last_step=step, message=message)
