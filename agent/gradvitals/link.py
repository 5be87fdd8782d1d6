"""The agent's side of the protocol: frames out, replies in. No sockets, and time is an argument."""

import logging
import random
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace

from gradvitals.activity import Activity
from gradvitals.log import Once, say
from gradvitals.lookout import Lookout
from gradvitals.outbox import Entry, Outbox
from gradvitals_protocol import messages as m
from gradvitals_protocol.codec import ProtocolError, decode, encode
from gradvitals_protocol.incidents import Incident, Severity
from gradvitals_protocol.limits import CHUNK_BYTES
from gradvitals_protocol.text import printable

_PULSE_S = 1.0
_FIRST_PATIENCE_S, _LONGEST_PATIENCE_S = 2.0, 30.0
_HANDSHAKES_PER_S = 200  # that a busy collector gets through. Giving up sooner would only lengthen its queue
_MESSAGES_PER_FRAME = 1000
_LEVELS = {Severity.INFO: logging.DEBUG, Severity.WARNING: logging.WARNING, Severity.CRITICAL: logging.ERROR}


class Link:
    """Belongs to the sender thread. Others set only `query`, `notices`, `urgent`, `is_closed` and `on_alert`."""

    def __init__(self, hello: m.Hello, outbox: Outbox, now_s: float) -> None:
        self.query: m.Query | None = None
        self.notices: dict[str, m.Notice] = {}  # by topic. It is replaced, never changed
        self.urgent: Entry | None = None  # a non-finite step, which waits for no other
        self.is_closed = False
        self.verdict: m.Verdict | None = None
        self.alerts: deque[Incident] = deque(maxlen=100)
        self.on_alert: Callable[[str, m.Alert], None] = lambda run, alert: None
        self.kinds_heard: frozenset[str] = frozenset()  # of this attempt's warnings and critical incidents
        self.url: str | None = None
        self.refused = self.superseded = False
        self.last_heard_s = now_s
        self.seen = 0  # the last sequence that the collector has checked for NaN
        self.crowd_s = min(hello.world_size / _HANDSHAKES_PER_S, _LONGEST_PATIENCE_S)
        self.activity, self.lookout = Activity(now_s), Lookout()
        self._hello, self._outbox = hello, outbox
        self._patience_s = _FIRST_PATIENCE_S
        self._hurried_for: m.Query | None = None
        self._random = random.Random()  # the global generator belongs to the training script
        self._once = Once()
        self.begin_connection()

    def begin_connection(self) -> None:
        self.welcomed = self.was_refused_here = self._greeted = self._restart = self._is_held_up = False
        self._deadline_s: float | None = None  # for any reply to what has been sent
        self._last_sent_s = 0.0
        self._window_bytes = self._last_taken = 0
        self._layout: m.Layout | None = None
        self._asked: m.Query | None = None
        self._told: list[m.Notice] = []
        self._previewed: Entry | None = None
        self._backlog: deque[tuple[m.Message, int]] = deque()
        self._outbox.rewind()

    @property
    def is_unanswered(self) -> bool:
        return self._patience_s > _FIRST_PATIENCE_S

    @property
    def has_steps(self) -> bool:
        return self._outbox.last_sequence > 0

    def needs_new_connection(self, now_s: float) -> bool:
        if (query := self.query) is not None and query is not self._hurried_for:
            self._hurried_for = query
            if self.is_unanswered:  # the collector may be back, and a query cannot sit out a long back-off
                return True
        if self._deadline_s is None or now_s < self._deadline_s:
            return self._restart
        self._patience_s = min(2 * self._patience_s, _LONGEST_PATIENCE_S)
        return True

    def next_frame(self, now_s: float) -> bytes | None:
        messages: list[m.Message] = []
        if not self._greeted:
            messages.append(replace(self._hello, acked=self._outbox.acked))
            self._greeted = True
        elif self.welcomed:
            previewed, messages = self._previewed, self._due()
            is_held_up = self._outbox.has_due() and not self._outbox.has_room_in(self._window_bytes)
            is_idle = not (messages or self.is_closed) and now_s - self._last_sent_s >= _PULSE_S
            if is_idle or (is_held_up and (messages or not self._is_held_up)):
                messages.append(self.activity.pulse(now_s, is_held_up=is_held_up))
            self._is_held_up = is_held_up
            if messages and self._previewed is not previewed:
                messages.append(m.Urgent())
        if not messages:
            return None
        self._last_sent_s = now_s
        if self._deadline_s is None:  # with jitter, or thousands of ranks would all come back at once
            self._deadline_s = now_s + (self._patience_s + self.crowd_s) * self._random.uniform(1, 1.25)
        return encode(messages)

    def _due(self) -> list[m.Message]:
        """Many steps share a frame: each send hands the GIL back and forth with the training thread."""
        query, urgent = self.query, self.urgent  # read first, so that every step they cover is there to be taken
        messages: list[m.Message] = []
        size = 0
        while size < CHUNK_BYTES and len(messages) < _MESSAGES_PER_FRAME:
            if not self._backlog:
                if self._outbox.has_due() and not self._outbox.has_room_in(self._window_bytes):
                    break
                if (entry := self._outbox.take()) is None:
                    notices = list(self.notices.values())
                    messages += [notice for notice in notices if notice not in self._told]
                    self._told = notices
                    if query is not None and query is not self._asked:
                        messages.append(query)
                        self._asked = query
                    break
                self._backlog.extend(self._messages_of(entry))
                self._last_taken = entry.sequence
            message, message_size = self._backlog.popleft()
            messages.append(message)
            size += message_size
        if urgent is not None and urgent is not self._previewed:
            self._previewed = urgent
            if urgent.sequence > max(self._last_taken - bool(self._backlog), self._outbox.merged):
                messages.append(m.Preview(urgent.layout, _as_summary(urgent)))
        return messages

    def _messages_of(self, entry: Entry) -> Iterator[tuple[m.Message, int]]:
        if entry.layout is not self._layout:
            self._layout = entry.layout
            yield entry.layout, 100 * len(entry.layout.names)
        if (packed := entry.reading.packed) is None:
            yield _as_summary(entry), entry.size_bytes
            return
        yield _as_step(entry, None, packed.lengths.tobytes()), entry.size_bytes - len(packed.data)
        for start in range(0, len(packed.data), CHUNK_BYTES):
            chunk = packed.data[start : start + CHUNK_BYTES]
            yield m.Chunk(chunk), len(chunk)  # type: ignore[arg-type]  # msgpack packs a view as it does bytes

    def receive(self, frame: bytes, now_s: float) -> None:
        for message in decode(frame):
            match message:
                case m.Welcome():
                    self.welcomed, self.refused, self.url = True, False, printable(message.url)
                case m.Ack():
                    self._outbox.acknowledge(message.sequence, message.merged)
                    self.seen = max(self.seen, message.seen, self._outbox.merged)
                    self._window_bytes = message.window_bytes
                    self.last_heard_s, self._deadline_s, self._patience_s = now_s, None, _FIRST_PATIENCE_S
                case m.Alert():
                    self._announce(message)
                case m.Verdict():
                    self.verdict = message
                case m.HistogramRequest():
                    self.lookout.requested = message.parameter
                case m.Restart():
                    self._restart = self.welcomed
                case m.Refusal():
                    self.refused, self.was_refused_here, self.superseded = True, True, message.final
                    self._once.warn(message.reason, f"the collector refused {self._hello.run}: {message.reason}")
                case ProtocolError():
                    self._once.warn(type(message), f"cannot understand the collector: {message}")

    def _announce(self, alert: m.Alert) -> None:
        incident = alert.incident
        if incident.severity != Severity.INFO and not alert.is_earlier:
            self.kinds_heard |= {incident.kind}
        self.on_alert(self._hello.run, alert)
        if all((seen.severity, seen.message) != (incident.severity, incident.message) for seen in self.alerts):
            self.alerts.append(incident)
            say(_LEVELS[incident.severity], f"{incident.severity}: {incident.message}")


def _as_summary(entry: Entry) -> m.Step:
    return _as_step(entry, entry.reading.summaries.table.tobytes(), None)


def _as_step(entry: Entry, table: bytes | None, lengths: bytes | None) -> m.Step:
    extras = entry.evidence, entry.sample, entry.reading.histogram, entry.is_thin
    return m.Step(entry.sequence, entry.facts, entry.reading.states, table, lengths, *extras)
