"""Steps that the collector has not stored, within a cap in bytes. No sockets and no clocks.

Under pressure, in this order: raw steps become summaries; steps that the collector has in memory go; the oldest routine
steps are thinned to their totals; and the oldest thin steps go. Suspect steps keep their detail, and stay.
"""

import functools
import threading
from collections import Counter, deque
from dataclasses import dataclass, replace

import numpy as np

from gradvitals.lookout import Suspicion
from gradvitals.reading import Reading
from gradvitals_kernels.formats import Integers
from gradvitals_protocol.messages import Evidence, Facts, Layout, Sample

_RECORD_BYTES = 900  # the Python objects around a step, or around one of its extras
_LAYOUT_BYTES_PER_NAME = 250
_SPARED_SHARE = {Suspicion.NONE: 0, Suspicion.ODD: 1 / 8, Suspicion.NON_FINITE: 1 / 4}  # of the cap


@dataclass(slots=True)
class Entry:
    layout: Layout
    facts: Facts
    reading: Reading
    evidence: Evidence | None = None
    sample: Sample | None = None
    suspicion: Suspicion = Suspicion.NONE
    sequence: int = 0
    is_thin: bool = False
    is_spared: bool = False
    layout_bytes: int = 0  # for the first entry that holds it
    size_bytes: int = 0
    queue: "_Queue | None" = None

    def measure(self) -> int:
        reading, evidence, sample = self.reading, self.evidence, self.sample
        size = _RECORD_BYTES + self.layout_bytes + len(reading.states) + reading.summaries.table.nbytes
        if reading.packed is not None:
            size += len(reading.packed.data) + 32 * len(reading.states)
        if reading.histogram is not None:
            size += _RECORD_BYTES + 100 * len(reading.histogram.exponents)
        if evidence is not None:
            size += _RECORD_BYTES + 2 * len(evidence.weights) + 32 * len(evidence.own_norms)
            size += sum(map(len, evidence.terms))
        if sample is not None:
            size += _RECORD_BYTES + 2 * len(sample.activations) + 100 * len(sample.updated) + 8 * len(sample.stuck)
        return size


class _Queue:
    """One thread may add while another takes."""

    def __init__(self) -> None:
        self.entries: deque[Entry] = deque()
        self._added_bytes = self.removed_bytes = 0

    @property
    def size_bytes(self) -> int:
        return self._added_bytes - self.removed_bytes

    def add(self, entry: Entry) -> None:
        entry.queue = self
        self._added_bytes += entry.size_bytes
        self.entries.append(entry)

    def put_back(self, entry: Entry) -> None:
        entry.queue = self
        self.removed_bytes -= entry.size_bytes
        self.entries.appendleft(entry)

    def pop(self) -> Entry:
        entry = self.entries.popleft()
        self.removed_bytes += entry.size_bytes
        entry.queue = None
        return entry

    def starts_by(self, sequence: int) -> bool:
        return bool(self.entries) and self.entries[0].sequence <= sequence


class Outbox:
    """The training thread puts, and the sender takes and acknowledges.

    A signal's handler may close the stream in the middle of a `put`, so a put that fits takes no lock of the sender's.
    """

    def __init__(self, cap_bytes: int) -> None:
        self.last_sequence = self.acked = self.merged = self._put_bytes = self._freed_bytes = 0
        self._cap_bytes = cap_bytes
        self._lock, self._put_lock = threading.RLock(), threading.RLock()
        self._queues = [_Queue() for _ in range(5)]  # in order of sequence
        self._merged, self._sent, self._spared, self._thin, self._waiting = self._queues
        self._spared_bytes: Counter[Suspicion] = Counter()
        self._raw: deque[Entry] = deque()
        self._layout: Layout | None = None

    @property
    def size_bytes(self) -> int:
        return self._put_bytes - self._freed_bytes

    @property
    def room_for_raw_bytes(self) -> int:
        return self._cap_bytes * 7 // 8 - self.size_bytes + self._merged.size_bytes

    def put(self, entry: Entry) -> int:
        """Returns how many steps were dropped to make room. The newest always stays."""
        if (layout := entry.layout) is not self._layout:
            names = len(layout.names) + (len(layout.outline.modules) if layout.outline else 0)
            self._layout, entry.layout_bytes = layout, _LAYOUT_BYTES_PER_NAME * names
        entry.size_bytes = entry.measure()
        with self._put_lock:
            entry.sequence = self.last_sequence + 1
            self._put_bytes += entry.size_bytes
            self._waiting.add(entry)
            if entry.reading.packed is not None:
                self._raw.append(entry)
            self.last_sequence += 1
            if self.size_bytes <= self._cap_bytes:
                return 0
            with self._lock:
                return self._shed()

    def lose_one(self) -> None:
        """Leaves a hole in the sequence, which the collector counts as a lost step."""
        with self._put_lock:
            self.last_sequence += 1

    def has_due(self) -> bool:
        return bool(self._spared.entries or self._thin.entries or self._waiting.entries)

    def has_room_in(self, window_bytes: int) -> bool:
        """Two steps always fit, so that one can travel while the other waits. What is sent cannot be shed."""
        sent = self._sent
        return sent.size_bytes < self._cap_bytes // 2 and (len(sent.entries) < 2 or sent.size_bytes < window_bytes)

    def take(self) -> Entry | None:
        with self._lock:
            for queue in (self._spared, self._thin, self._waiting):
                if queue.entries:
                    self._sent.add(entry := queue.pop())
                    return entry
            return None

    def undelivered(self) -> list[Entry]:
        with self._lock:
            return [entry for queue in self._queues[1:] for entry in queue.entries.copy()]

    def rewind(self) -> None:
        """Makes every step that is not stored due again."""
        with self._lock:
            if self._merged.entries or self._sent.entries:
                for entry in [queue.pop() for queue in self._queues[:-1] for _ in range(len(queue.entries))][::-1]:
                    self._waiting.put_back(entry)

    def acknowledge(self, stored: int, merged: int) -> None:
        with self._lock:
            self.acked = max(self.acked, min(stored, self.last_sequence))
            self.merged = max(self.acked, min(merged, self.last_sequence))
            while self._raw and self._raw[0].sequence <= self.merged:
                self._drop_raw_values()
            for queue in self._queues:
                while queue.starts_by(self.acked):
                    self._forget(queue.pop())
                while queue is not self._merged and queue.starts_by(self.merged):
                    self._merged.add(queue.pop())

    def _shed(self) -> int:
        dropped = 0
        while self.size_bytes > self._cap_bytes:
            if self._raw:
                self._drop_raw_values()
            elif self._merged.entries:
                self._forget(self._merged.pop())
            elif len(self._waiting.entries) > 1 and (
                self._waiting.size_bytes > self._cap_bytes // 4 or not self._thin.entries
            ):
                self._thin.add(entry := self._waiting.pop())
                self._spare_or_thin(entry)
            elif not self._thin.entries:
                break
            elif (entry := self._thin.pop()).is_spared:
                self._spared.add(entry)
            else:
                self._forget(entry)
                dropped += 1
        return dropped

    def _drop_raw_values(self) -> None:
        entry = self._raw.popleft()
        entry.reading = replace(entry.reading, packed=None)  # the sender may be reading the old one
        self._measure_again(entry)

    def _spare_or_thin(self, entry: Entry) -> None:
        if entry.is_spared or entry.is_thin:
            return
        if self._spared_bytes[entry.suspicion] < _SPARED_SHARE[entry.suspicion] * self._cap_bytes:
            entry.is_spared = True
            self._spared_bytes[entry.suspicion] += entry.size_bytes
            return
        count, groups = _groups_of(entry.layout)
        if count < len(groups):
            reading = Reading(entry.reading.states, entry.reading.summaries.merge_by(groups, count))
            entry.reading, entry.evidence, entry.sample, entry.is_thin = reading, None, None, True
            self._measure_again(entry)

    def _measure_again(self, entry: Entry) -> None:
        assert entry.queue is not None
        saved = entry.size_bytes - entry.measure()
        entry.size_bytes -= saved
        entry.queue.removed_bytes += saved
        self._freed_bytes += saved

    def _forget(self, entry: Entry) -> None:
        self._freed_bytes += entry.size_bytes
        if entry.is_spared:
            self._spared_bytes[entry.suspicion] -= entry.size_bytes


@functools.lru_cache(maxsize=8)
def _groups_of(layout: Layout) -> tuple[int, Integers]:
    kinds, numbers = layout.kinds_of_placement()
    return len(kinds), np.array(numbers, np.int64)
