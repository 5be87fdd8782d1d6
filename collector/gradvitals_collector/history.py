"""The whole run in a fixed space. Neighbouring buckets merge as it grows, and each keeps its extremes."""

import math
import struct
from typing import Any

from gradvitals_collector.figures import Figures

MOST_BUCKETS = 1024
_COLUMNS = (
    *("first_step", "last_step", "time_s", "steps", "non_finite_steps", "skipped_steps", "learning_rate"),
    *(f"{series}_{name}" for series in ("loss", "norm") for name in ("count", "mean", "min", "max", "max_step")),
)
_FIRST, _LAST, _TIME, _STEPS, _NON_FINITE, _SKIPPED, _RATE, _LOSS, *_ = range(len(_COLUMNS))
_NORM = _LOSS + 5
_ROW = struct.Struct(f"<{len(_COLUMNS)}d")
_EMPTY = [math.nan, math.nan, math.nan, 0, 0, 0, math.nan, *[0, 0.0, math.inf, -math.inf, math.nan] * 2]


class History:
    def __init__(self) -> None:
        self._buckets = bytearray()  # float64 rows
        self._open = list(_EMPTY)
        self._width = 1  # in steps

    def add(self, step: Figures, time_s: float) -> None:
        bucket, facts = self._open, step.facts
        if not bucket[_STEPS]:
            bucket[_FIRST] = facts.step
        bucket[_LAST], bucket[_TIME] = facts.step, time_s
        bucket[_STEPS] += 1
        bucket[_NON_FINITE] += step.is_non_finite
        bucket[_SKIPPED] += facts.skipped
        if facts.learning_rate is not None:
            bucket[_RATE] = facts.learning_rate
        if facts.loss is not None and math.isfinite(facts.loss):
            _join(bucket, _LOSS, 1, facts.loss, facts.loss, facts.loss, facts.step)
        if step.total is not None and math.isfinite(norm := step.total.norm):
            _join(bucket, _NORM, 1, norm, norm, norm, facts.step)
        if bucket[_STEPS] >= self._width:
            self._buckets += _ROW.pack(*bucket)
            self._open = list(_EMPTY)
            if len(self._buckets) == MOST_BUCKETS * _ROW.size:
                rows, self._width = self._rows(), 2 * self._width
                self._buckets = bytearray().join(_ROW.pack(*row) for row in map(_merged, rows[::2], rows[1::2]))

    def _rows(self) -> list[list[float]]:
        return list(map(list, _ROW.iter_unpack(self._buckets)))

    def to_list(self) -> list[dict[str, Any]]:
        """A figure that is unknown is None."""
        rows = self._rows() + [self._open] * bool(self._open[_STEPS])
        buckets = []
        for row in rows:
            cells = [value if math.isfinite(value) else None for value in row]
            for series in (_LOSS, _NORM):
                cells[series + 1] = cells[series + 1] if row[series] else None
            buckets.append(
                {
                    name: int(cell) if cell is not None and name.endswith(("step", "steps", "count")) else cell
                    for name, cell in zip(_COLUMNS, cells, strict=True)
                }
            )
        return buckets


def _join(bucket: list[float], at: int, count: float, mean: float, low: float, high: float, high_step: float) -> None:
    bucket[at] += count
    share = count / bucket[at]
    bucket[at + 1] = bucket[at + 1] * (1 - share) + mean * share
    if low < bucket[at + 2]:
        bucket[at + 2] = low
    if high > bucket[at + 3]:
        bucket[at + 3], bucket[at + 4] = high, high_step


def _merged(first: list[float], second: list[float]) -> list[float]:
    first[_LAST], first[_TIME] = second[_LAST], second[_TIME]
    first[_RATE] = first[_RATE] if math.isnan(second[_RATE]) else second[_RATE]
    for column in (_STEPS, _NON_FINITE, _SKIPPED):
        first[column] += second[column]
    for series in (_LOSS, _NORM):
        if second[series]:
            _join(first, series, *second[series : series + 5])
    return first
