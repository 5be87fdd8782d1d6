"""Steps that the collector has not acknowledged, within a cap in bytes. No sockets and no clocks.

Under pressure, raw steps become summaries first. Then the oldest healthy steps go. The first non-finite steps stay.
"""

import math
import threading
from collections import deque
from dataclasses import dataclass

from gradvitals.reading import Reading
from gradvitals_kernels.packing import Packed
from gradvitals_protocol.messages import Evidence, Facts, Layout, Sample

_ENTRY_BYTES = 700  # the Python objects around one step
_LAYOUT_BYTES_PER_NAME = 250


@dataclass(slots=True)
class Entry:
    sequence: int
    layout: Layout
    facts: Facts
    reading: Reading
    evidence: Evidence | None
    sample: Sample | None
    size_bytes: int

    def is_suspect(self) -> bool:
        """A skipped step did no harm, and a scaler skips steps all through a healthy run."""
        loss = self.facts.loss
        return not self.facts.skipped and not (self.reading.is_finite() and (loss is None or math.isfinite(loss)))


class Outbox:
    """The training thread puts, and the sender takes and acknowledges."""

    def __init__(self, cap_bytes: int) -> None:
        self.last_sequence = self.acked = self.size_bytes = 0
        self._cap_bytes = cap_bytes
        self._lock = threading.Lock()
        # In order of sequence: sent, then spared from eviction, then the rest.
        self._sent: deque[Entry] = deque()
        self._spared: deque[Entry] = deque()
        self._waiting: deque[Entry] = deque()
        self._spared_bytes = 0
        self._raw: deque[Entry] = deque()
        self._layout: Layout | None = None

    @property
    def room_for_raw_bytes(self) -> int:
        return self._cap_bytes * 7 // 8 - self.size_bytes

    def put(
        self,
        layout: Layout,
        facts: Facts,
        reading: Reading,
        evidence: Evidence | None = None,
        sample: Sample | None = None,
    ) -> int:
        """Returns how many steps were dropped to make room. The newest always stays."""
        size = _ENTRY_BYTES + reading.size_bytes
        if evidence is not None:
            size += _ENTRY_BYTES + 2 * len(evidence.weights) + 32 * len(evidence.own_norms)
            size += sum(map(len, evidence.terms))
        if sample is not None:
            size += _ENTRY_BYTES + 2 * len(sample.activations) + 100 * len(sample.updated) + 8 * len(sample.stuck)
        if layout is not self._layout:
            names = len(layout.names) + (len(layout.outline.modules) if layout.outline else 0)
            self._layout, size = layout, size + _LAYOUT_BYTES_PER_NAME * names
        with self._lock:
            entry = Entry(self.last_sequence + 1, layout, facts, reading, evidence, sample, size)
            self._waiting.append(entry)
            if isinstance(reading.content, Packed):
                self._raw.append(entry)
            self.size_bytes += size
            self.last_sequence += 1
            return self._shed() if self.size_bytes > self._cap_bytes else 0

    def lose_one(self) -> None:
        """Leaves a hole in the sequence, which the collector counts as a lost step."""
        with self._lock:
            self.last_sequence += 1

    def take(self) -> Entry | None:
        with self._lock:
            if not (queue := self._spared or self._waiting):
                return None
            self._spared_bytes -= queue[0].size_bytes if self._spared else 0
            self._sent.append(queue.popleft())
            return self._sent[-1]

    def rewind(self) -> None:
        """Makes every unacknowledged step due again."""
        with self._lock:
            self._waiting.extendleft(reversed(self._sent + self._spared))
            self._sent.clear()
            self._spared.clear()
            self._spared_bytes = 0

    def acknowledge(self, sequence: int) -> None:
        with self._lock:
            self.acked = max(self.acked, min(sequence, self.last_sequence))
            for queue in (self._sent, self._spared, self._waiting):
                while queue and queue[0].sequence <= self.acked:
                    size = queue.popleft().size_bytes
                    self.size_bytes -= size
                    self._spared_bytes -= size if queue is self._spared else 0
            while self._raw and self._raw[0].sequence <= self.acked:
                self._raw.popleft()

    def _shed(self) -> int:
        while self._raw and self.size_bytes > self._cap_bytes:
            entry = self._raw.popleft()
            summary = Reading(entry.reading.states, entry.reading.summaries())
            saved = entry.reading.size_bytes - summary.size_bytes
            entry.reading, entry.size_bytes = summary, entry.size_bytes - saved
            self.size_bytes -= saved
        dropped = 0
        while self.size_bytes > self._cap_bytes and len(self._waiting) > 1:
            entry = self._waiting.popleft()
            if self._spared_bytes < self._cap_bytes // 4 and entry.is_suspect():
                self._spared.append(entry)
                self._spared_bytes += entry.size_bytes
            else:
                self.size_bytes -= entry.size_bytes
                dropped += 1
        return dropped
