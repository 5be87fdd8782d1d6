"""The agent's side of the protocol: frames out, replies in. No sockets, and time is an argument."""

import logging
import random
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from gradvitals.log import Once, say
from gradvitals.outbox import Entry, Outbox
from gradvitals_kernels.packing import Packed
from gradvitals_protocol import messages as m
from gradvitals_protocol.codec import ProtocolError, decode, encode
from gradvitals_protocol.incidents import Incident, Severity
from gradvitals_protocol.limits import CHUNK_BYTES
from gradvitals_protocol.text import printable

_PING_S = 1.0
_FIRST_PATIENCE_S, _LONGEST_PATIENCE_S = 2.0, 30.0
_MESSAGES_PER_FRAME = 1000
_LEVELS = {Severity.INFO: logging.DEBUG, Severity.WARNING: logging.WARNING, Severity.CRITICAL: logging.ERROR}


class Link:
    """Belongs to the sender thread. Other threads only set `query` and `notice`, and read the public attributes."""

    def __init__(self, hello: m.Hello, outbox: Outbox, now_s: float) -> None:
        self.query: m.Query | None = None
        self.notice: m.Notice | None = None
        self.verdict: m.Verdict | None = None
        self.alerts: deque[Incident] = deque(maxlen=100)
        self.url: str | None = None
        self.refused = self.superseded = False
        self.last_heard_s = now_s
        self._hello, self._outbox = hello, outbox
        self._patience_s = _FIRST_PATIENCE_S
        self._random = random.Random()  # the global generator belongs to the training script
        self._once = Once()
        self.begin_connection()

    def begin_connection(self) -> None:
        self.welcomed = self._greeted = self._restart = False
        self._deadline_s: float | None = None  # for any reply to what has been sent
        self._last_sent_s = 0.0
        self._layout: m.Layout | None = None
        self._asked: m.Query | None = None
        self._told: m.Notice | None = None
        self._backlog: deque[tuple[m.Message, int]] = deque()
        self._outbox.rewind()

    @property
    def is_unanswered(self) -> bool:
        return self._patience_s > _FIRST_PATIENCE_S

    def needs_new_connection(self, now_s: float) -> bool:
        if self._deadline_s is None or now_s < self._deadline_s:
            return self._restart
        self._patience_s = min(2 * self._patience_s, _LONGEST_PATIENCE_S)
        return True

    def next_frame(self, now_s: float) -> bytes | None:
        messages: list[m.Message] = []
        if not self._greeted:
            messages.append(replace(self._hello, acked=self._outbox.acked))
            self._greeted = True
        elif not self.welcomed or not ((messages := self._due()) or now_s - self._last_sent_s >= _PING_S):
            return None
        self._last_sent_s = now_s
        if self._deadline_s is None:  # with jitter, or thousands of ranks would all come back at once
            self._deadline_s = now_s + self._patience_s * self._random.uniform(1, 1.25)
        return encode(messages)

    def _due(self) -> list[m.Message]:
        """Many steps share a frame: each send hands the GIL back and forth with the training thread."""
        query = self.query  # read first, so that every step it covers is taken below
        messages: list[m.Message] = []
        size = 0
        while size < CHUNK_BYTES and len(messages) < _MESSAGES_PER_FRAME:
            if not self._backlog:
                if (entry := self._outbox.take()) is None:
                    if (notice := self.notice) is not None and notice is not self._told:
                        messages.append(notice)
                        self._told = notice
                    if query is not None and query is not self._asked:
                        messages.append(query)
                        self._asked = query
                    break
                self._backlog.extend(self._messages_of(entry))
            message, message_size = self._backlog.popleft()
            messages.append(message)
            size += message_size
        return messages

    def _messages_of(self, entry: Entry) -> Iterator[tuple[m.Message, int]]:
        if entry.layout is not self._layout:
            self._layout = entry.layout
            yield entry.layout, 100 * len(entry.layout.names)
        states, content = entry.reading.states, entry.reading.content
        extras = entry.evidence, entry.sample
        if isinstance(content, Packed):
            step = m.Step(entry.sequence, entry.facts, states, None, content.lengths.tobytes(), *extras)
            yield step, entry.size_bytes - len(content.data)
            for start in range(0, len(content.data), CHUNK_BYTES):
                chunk = content.data[start : start + CHUNK_BYTES]
                yield m.Chunk(chunk), len(chunk)  # type: ignore[arg-type]  # msgpack packs a view as it does bytes
        else:
            yield m.Step(entry.sequence, entry.facts, states, content.table.tobytes(), None, *extras), entry.size_bytes

    def receive(self, frame: bytes, now_s: float) -> None:
        for message in decode(frame):
            match message:
                case m.Welcome():
                    self.welcomed, self.refused, self.url = True, False, printable(message.url)
                case m.Ack():
                    self._outbox.acknowledge(message.sequence)
                    self.last_heard_s, self._deadline_s, self._patience_s = now_s, None, _FIRST_PATIENCE_S
                case m.Alert():
                    self._announce(message.incident)
                case m.Verdict():
                    self.verdict = message
                case m.Restart():
                    self._restart = self.welcomed
                case m.Refusal():
                    self.refused, self.superseded = True, message.final
                    self._once.warn(message.reason, f"the collector refused {self._hello.run}: {message.reason}")
                case ProtocolError():
                    self._once.warn(type(message), f"cannot understand the collector: {message}")

    def _announce(self, incident: Incident) -> None:
        if all((seen.severity, seen.message) != (incident.severity, incident.message) for seen in self.alerts):
            self.alerts.append(incident)
            say(_LEVELS[incident.severity], f"{incident.severity}: {incident.message}")
