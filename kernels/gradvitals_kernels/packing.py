"""Copies arrays into one buffer, and summarises such a buffer, whole or a chunk at a time."""

from dataclasses import dataclass

import numpy as np

from gradvitals_kernels.formats import COLUMNS, Codes, Integers
from gradvitals_kernels.spans import CODE, LENGTH, Spans
from gradvitals_kernels.summary import Summaries, load_kernels


@dataclass(frozen=True, slots=True)
class Packed:
    """Arrays end to end, each starting on an 8-byte boundary."""

    rows: Integers  # of the spans that they came from
    data: memoryview

    @property
    def lengths(self) -> Integers:
        return self.rows[:, LENGTH]

    def summarize(self) -> Summaries:
        reader = PackedReader(self.lengths, self.rows[:, CODE].astype(np.int8))
        reader.feed(self.data)
        return reader.summaries


def pack(spans: Spans, limit_bytes: int) -> Packed | None:
    """A snapshot of the arrays, or None if it would be over the limit or one is sparse or on a device."""
    if limit_bytes < 0 or spans.implicit_zeros or spans.is_remote:
        return None
    data = load_kernels().pack_spans(spans.rows, limit_bytes)
    return None if data is None else Packed(spans.rows, data.data)


class PackedReader:
    """Summarises a packed buffer as its chunks arrive, keeping none. Checks its input, which may come from a peer."""

    def __init__(self, lengths: Integers, codes: Codes) -> None:
        if len(lengths) != len(codes):
            raise ValueError(f"{len(lengths)} lengths for {len(codes)} formats")
        self._arrays = lengths, codes, np.empty(len(lengths), np.int64)
        self.remaining_bytes: int = load_kernels().plan_unpacking(*self._arrays)
        if self.remaining_bytes < 0:
            raise ValueError("a length is out of range, or goes with no known format")
        self.summaries = Summaries(np.zeros((len(lengths), COLUMNS)))
        self._offset = 0

    def feed(self, chunk: bytes | memoryview) -> None:
        size = len(chunk)
        if size % 8 or size > self.remaining_bytes:
            raise ValueError(f"a chunk of {size} bytes does not fit the {self.remaining_bytes} that are due")
        load_kernels().scan_chunk(*self._arrays, np.frombuffer(chunk, np.uint8), self._offset, self.summaries.table)
        self._offset += size
        self.remaining_bytes -= size
