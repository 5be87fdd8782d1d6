"""Copies arrays into one buffer, and summarises such a buffer, whole or a chunk at a time."""

from dataclasses import dataclass

import numpy as np

from gradvitals_kernels.formats import COLUMNS, FORMATS, ITEM_BYTES, Integers
from gradvitals_kernels.spans import ADDRESS, CODE, LENGTH, UNREADABLE, Spans
from gradvitals_kernels.summary import Summaries, load_kernels, summarize_spans

_MAX_LENGTH = 2**40


@dataclass(frozen=True, slots=True)
class Packed:
    """Arrays end to end, each starting on an 8-byte boundary."""

    lengths: Integers
    codes: Integers
    data: memoryview

    def summarize(self) -> Summaries:
        reader = PackedReader(self.lengths, self.codes)
        reader.feed(self.data)
        return reader.summaries()


def pack(spans: Spans, limit_bytes: int) -> Packed | None:
    """A snapshot of the arrays, or None if it would be over the limit or one of them is sparse."""
    scan = load_kernels()
    offsets = np.empty(len(spans.rows), np.int64)
    size = scan.plan_packing(spans.rows, offsets)
    if size > limit_bytes or spans.implicit_zeros:
        return None
    words = np.empty(size // 8, np.int64)
    scan.pack_spans(spans.rows, offsets, words)
    return Packed(spans.rows[:, LENGTH], spans.rows[:, CODE], words.view(np.uint8).data)


class PackedReader:
    """Summarises a packed buffer as its chunks arrive, keeping none. Checks its input, which may come from a peer."""

    def __init__(self, lengths: Integers, codes: Integers) -> None:
        if len(lengths) != len(codes):
            raise ValueError(f"{len(lengths)} lengths for {len(codes)} formats")
        if np.any((codes < UNREADABLE) | (codes >= len(FORMATS)) | (lengths < 0) | (lengths > _MAX_LENGTH)):
            raise ValueError("a format or a length is out of range")
        if np.any(lengths[codes < 0]):
            raise ValueError("an absent array has a length")
        self._rows = np.column_stack([np.zeros_like(lengths), lengths, codes])
        self._starts = np.empty(len(lengths), np.int64)
        self.remaining_bytes: int = load_kernels().plan_packing(self._rows, self._starts)
        self._item_bytes = np.take(ITEM_BYTES, codes, mode="clip")
        self._ends = self._starts + lengths * self._item_bytes
        self._offset = 0
        self._table = np.zeros((len(lengths), COLUMNS))

    def feed(self, chunk: bytes | memoryview) -> None:
        size = len(chunk)
        if size % 8 or size > self.remaining_bytes:
            raise ValueError(f"a chunk of {size} bytes does not fit the {self.remaining_bytes} that are due")
        first = int(np.searchsorted(self._ends, self._offset, side="right"))
        inside = slice(first, np.searchsorted(self._starts, self._offset + size))
        starts = np.maximum(self._starts[inside] - self._offset, 0)
        rows = self._rows[inside].copy()
        rows[:, ADDRESS] = np.frombuffer(chunk, np.uint8).ctypes.data + starts
        rows[:, LENGTH] = (np.minimum(self._ends[inside] - self._offset, size) - starts) // self._item_bytes[inside]
        table = summarize_spans(Spans(rows, [chunk] * len(rows))).table
        if len(table) and self._starts[first] < self._offset:  # the first array began in an earlier chunk
            table[:1] = Summaries(np.stack([self._table[first], table[0]])).merge_by(np.zeros(2, np.int64), 1).table
        self._table[inside] = table
        self._offset += size
        self.remaining_bytes -= size

    def summaries(self) -> Summaries:
        return Summaries(self._table)
