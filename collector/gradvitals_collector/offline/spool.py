"""Puts a log's rows in order of their steps, in a temporary file, so that a restart can take back what it repeats."""

import bisect
import math
import struct
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np

from gradvitals_collector.offline.columns import Row
from gradvitals_collector.offline.source import BadInputError, shown
from gradvitals_kernels.formats import Table
from gradvitals_protocol.limits import MAX_STEP
from gradvitals_protocol.text import counted

# A figure that is absent is NaN, and has no bit in HAS.
STEP, LOSS, NORM, RATE, HAS = range(5)
HAS_LOSS, HAS_NORM = 1, 2
_POINT = struct.Struct("5d")
_CHUNK_POINTS = 2**14
_MOST_BACKWARD_ROWS = 3


class Spool:
    def __init__(self, file: IO[bytes], notes: list[str], *, counts_in_epochs: bool) -> None:
        self.count = 0
        self._file, self._notes, self._counts_in_epochs = file, notes, counts_in_epochs
        self._left_out = 0
        self._offset = 0.0  # of steps that start again at each epoch
        self._restarts: list[int] = []  # their lines
        self._backward_rows = self._count_at_restart = 0

    def fill(self, rows: Iterable[Row]) -> None:
        """Rows of one step that follow each other make one point."""
        write, pack, nan = self._file.write, _POINT.pack, math.nan
        point: list[float] | None = None
        has_steps: bool | None = None
        for line, step, loss, norm, rate in rows:
            if loss is None and norm is None:
                if rate is not None and point is not None and step == point[STEP] - self._offset:
                    point[RATE] = rate
                continue
            if has_steps is None or (step is not None and not has_steps and self.count < _MOST_BACKWARD_ROWS):
                has_steps, point, self.count = step is not None, None, self._file.truncate(self._file.seek(0))
            if not has_steps:
                step = self.count + (point is not None)
            elif step is None and (loss is not None or point is None):
                self._left_out += 1
                continue
            elif step is None:  # a norm on the line after its loss
                step = point[STEP] - self._offset  # type: ignore[index]
            if not 0 <= step <= MAX_STEP or step % 1:
                raise BadInputError(f"the step is {shown(step)}, which is not a whole number from 0 to 2**53", line)
            if norm is not None and norm < 0:
                raise BadInputError(f"the norm is {norm:g}, and a norm cannot be negative", line)
            if point is None or step + self._offset != point[STEP]:
                if point is not None:
                    write(pack(*point))
                    self.count += 1
                    if step + self._offset < point[STEP]:
                        self._go_back(step, loss, line)
                point = [step + self._offset, nan, nan, nan, 0]
            if loss is not None:
                point[LOSS], point[HAS] = loss, int(point[HAS]) | HAS_LOSS
            if norm is not None:
                point[NORM], point[HAS] = norm, int(point[HAS]) | HAS_NORM
            if rate is not None:
                point[RATE] = rate
        if point is None:
            raise BadInputError("it has no row with a loss or a gradient norm")
        write(pack(*point))
        self.count += 1
        self._note(has_steps=bool(has_steps))

    def _go_back(self, step: float, loss: float | None, line: int) -> None:
        self._backward_rows = self._backward_rows + 1 if self.count == self._count_at_restart + 1 else 1
        if self._backward_rows >= _MOST_BACKWARD_ROWS:
            raise BadInputError("the steps run backwards. Sort the rows by step, or name the step with --step", line)
        first, last = self._point(0), self._point(self.count - 1)
        gain = first[LOSS] - last[LOSS]
        goes_on = loss is not None and gain > 0.2 * abs(first[LOSS]) and abs(loss - last[LOSS]) < gain / 2
        is_new_epoch = step <= first[STEP] and self.count > 1 and (goes_on or self._offset or self._counts_in_epochs)
        if is_new_epoch:
            self._offset = last[STEP] + self._point(1)[STEP] - first[STEP] - step
        else:
            self._restarts.append(line)
            del self._restarts[1:-1]
            self.count = bisect.bisect_left(range(self.count), step + self._offset, key=lambda i: self._point(i)[STEP])
        self._count_at_restart = self.count
        self._file.truncate(self._file.seek(self.count * _POINT.size))

    def _point(self, index: int) -> tuple[float, ...]:
        self._file.seek(index * _POINT.size)
        return _POINT.unpack(self._file.read(_POINT.size))

    def _note(self, *, has_steps: bool) -> None:
        if self._left_out > self.count:
            raise BadInputError(
                f"{self._left_out:,} rows have no step, and only {self.count:,} have one. Name it with --step"
            )
        if self._left_out:
            self._notes.append(f"left out for want of a step: {counted(self._left_out, 'row')}")
        if not has_steps:
            self._notes.append(f"it gives no steps, so its {counted(self.count, 'row')} are numbered from 0")
        if self._offset:
            self._notes.append("its steps start again while the loss goes on, as at each epoch, so they are counted on")
        if self._restarts:
            lines = f"line {self._restarts[0]}" + f" and last on line {self._restarts[-1]}" * (len(self._restarts) > 1)
            self._notes.append(f"a restart repeats steps on {lines}; the later rows take the place of the earlier")

    def chunks(self) -> Iterator[Table]:
        """Each has a row for each field of a point."""
        self._file.seek(0)
        while data := self._file.read(_CHUNK_POINTS * _POINT.size):
            yield np.frombuffer(data).reshape(-1, 5).T.copy()
