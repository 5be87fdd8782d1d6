"""Measures a module's output where it lies. In host memory, no torch operation runs on it."""

import functools
import itertools
import math
import sys
from collections import deque
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from gradvitals_kernels.arrays import LARGEST_OFFSET, has_memory
from gradvitals_kernels.formats import FLOAT16, FORMATS, RUN_LENGTH, Table
from gradvitals_kernels.later import Soon, when_known
from gradvitals_kernels.spans import Spans
from gradvitals_kernels.summary import TensorSummary, load_devices, load_kernels

View = tuple[int, int, int, int, int]  # address, count and code, and then units and inner as `sampling` reads them

FUNCTIONS = ("tanh", "sigmoid", "softmax", "relu")
# Beyond these, tanh and sigmoid pass on under 2% of the gradient that they do at best.
_UNPINNED = {"tanh": (-0.99, 0.99), "sigmoid": (0.005, 0.995), "softmax": (-math.inf, 0.99)}
DEAD_WINDOW_SAMPLES = 3
_FEWEST_ROWS = 48  # that a unit must sit out to be dead
_FEWEST_UNITS = 4
_codes: dict[Any, int] = {}  # of torch's dtypes


@functools.cache
def load_sampling() -> ModuleType:
    from gradvitals_kernels import sampling

    return sampling


def _torch_codes() -> dict[Any, int]:
    _codes.update({getattr(sys.modules["torch"], form.name): code for code, form in enumerate(FORMATS)})
    return _codes


def view_of(tensor: Any, unit_dim: int = -1, *, on_device: bool = False) -> View | None:
    """None unless it is a plain, dense, floating-point torch tensor with values, in host memory or else on a device."""
    try:
        code, address, count = (_codes or _torch_codes()).get(tensor.dtype), tensor.data_ptr(), tensor.numel()
        if (
            code is None
            or tensor.is_cpu is on_device
            or not (count and (address > LARGEST_OFFSET or has_memory(tensor)))
        ):
            return None
        shape = tensor.shape
        if not (is_contiguous := tensor.is_contiguous()) and not _is_dense(shape, tensor.stride()):
            return None
    except RuntimeError:  # sparse, nested, or inside a transform such as vmap
        return None
    if not -len(shape) <= unit_dim < len(shape) or (units := shape[unit_dim]) == 1:
        return address, count, code, 1, 1
    return address, count, code, units, 1 if is_contiguous and unit_dim == -1 else tensor.stride(unit_dim)


def _is_dense(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    covered = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride != covered:
            return False
        covered *= size
    return True


def pick_values(spans: Spans, runs: int) -> Soon[Table]:
    """For each span, all its values if they are few, or else evenly spaced runs of them. Zeros fill the rest."""
    picked: Table = load_sampling().pick_values(spans.rows, runs)
    if not spans.remote:
        return picked
    remote = load_devices().sampling.pick_values(list(spans.remote.values()), runs, RUN_LENGTH)
    return when_known(_with_rows, picked, list(spans.remote), remote)


def _with_rows(table: Table, positions: list[int], rows: list[Table]) -> Table:
    table = np.pad(table, [(0, 0), (0, max(0, max(map(len, rows)) - table.shape[1]))])
    for position, values in zip(positions, rows, strict=True):
        table[position, : len(values)] = values
    return table


class Activation(NamedTuple):
    """A share that does not apply, or is not yet known, is NaN. `rms` and `abs_max` cover the finite values."""

    size: float
    rms: float
    abs_max: float
    non_finite_count: float
    pinned_share: float
    dead_share: float
    is_float16: float


class Meter:
    """Measures one module's outputs, and remembers when each of a ReLU's units last fired."""

    def __init__(self, function: str | None) -> None:
        self.function = function
        self.wants_every_step = False  # its samples are too small to tell a dead unit by themselves
        self._last_fired = np.zeros(0, np.int64)  # by the count of rows seen
        self._rows = 0
        self._starts: deque[int] = deque()  # that count after each recent sample

    def measure(self, view: View) -> Activation:
        address, count, code, units, _ = view
        summary = TensorSummary.from_row(load_kernels().scan_one(address, count, code).tolist())
        outside = dead = math.nan
        if summary.is_finite and (bounds := self._bounds(units)):
            outside = load_sampling().count_outside(address, count, code, *bounds) / count
        elif summary.is_finite and self._may_die(units):
            self.count_firings(view)
            dead = self._dead_share()
        return self._activation(view, summary, outside, dead)

    def measure_tensor(self, tensor: Any, view: View) -> Soon[Activation]:
        """On a device, firings are counted only at samples, so with small batches a dead unit takes longer to show."""
        if getattr(tensor, "is_cpu", True):
            return self.measure(view)
        sampling, (_, _, _, units, inner) = load_devices().sampling, view

        def finish(summary: TensorSummary, outside: float, fired: Any) -> Activation:
            if not summary.is_finite or fired is None:
                return self._activation(view, summary, outside if summary.is_finite else math.nan, math.nan)
            self._add_rows(view)
            self._last_fired[fired] = self._rows
            return self._activation(view, summary, math.nan, self._dead_share())

        outside = sampling.share_outside(tensor, *bounds) if (bounds := self._bounds(units)) else math.nan
        fired = sampling.fired(tensor, units, inner) if self._may_die(units) else None
        return when_known(finish, sampling.summary(tensor), outside, fired)

    def count_firings(self, view: View) -> None:
        self.wants_every_step = DEAD_WINDOW_SAMPLES * self._add_rows(view) < _FEWEST_ROWS
        load_sampling().mark_fired(*view, self._last_fired, self._rows)

    def _bounds(self, units: int) -> tuple[float, float] | None:
        return _UNPINNED.get(self.function or "") if units > 1 or self.function != "softmax" else None

    def _may_die(self, units: int) -> bool:
        return self.function == "relu" and units >= _FEWEST_UNITS

    def _activation(self, view: View, summary: TensorSummary, outside: float, dead: float) -> Activation:
        _, count, code, units, _ = view
        pinned = min(outside * units, 1.0) if self.function == "softmax" else outside  # a row has at most one
        rms, bad = math.hypot(summary.mean, summary.std), summary.nan_count + summary.inf_count
        return Activation(count, rms, summary.abs_max, bad, pinned, dead, code == FLOAT16)

    def _add_rows(self, view: View) -> int:
        if len(self._last_fired) != view[3]:
            self._last_fired, self._rows = np.zeros(view[3], np.int64), 0
            self._starts = deque([0], _FEWEST_ROWS)
        self._rows += (rows := view[1] // view[3])
        return rows

    def _dead_share(self) -> float:
        starts = itertools.islice(reversed(self._starts), DEAD_WINDOW_SAMPLES - 1, None)
        start = next((start for start in starts if self._rows - start >= _FEWEST_ROWS), None)
        self._starts.append(self._rows)
        return math.nan if start is None else np.count_nonzero(self._last_fired <= start) / len(self._last_fired)
