"""The compiled kernels for activations and weights. Importing this module compiles them, or loads them from the cache.

An activation is a dense run of memory, read as [outer, units, inner].
"""

import math

import numpy as np

from gradvitals_kernels.compiler import kernel
from gradvitals_kernels.formats import (
    FINITE,
    FLOAT16,
    GLANCED,
    HAS_INF,
    HAS_NAN,
    ITEM_BYTES,
    MOST_READ_WHOLE,
    RUN_LENGTH,
    Integers,
    Table,
)
from gradvitals_kernels.simd import quick_sweep

_PIECE = 2**16
_VIEW = "int64, int64, int64, int64, int64"  # address, count, code, units and inner


@kernel("float64(int64, int64, int64)")
def _value(address: int, index: int, code: int) -> float:
    return quick_sweep(address + index * ITEM_BYTES[code], 1, code)[0]  # type: ignore[no-any-return]


@kernel("int64(float64)")
def _grade(value: float) -> int:
    return FINITE if math.isfinite(value) else HAS_NAN if math.isnan(value) else HAS_INF


@kernel("int64(int64, int64, int64)")
def grade_all(address: int, count: int, code: int) -> int:
    worst = FINITE
    for start in range(0, count, _PIECE):
        worst = max(worst, _grade(quick_sweep(address + start * ITEM_BYTES[code], min(count - start, _PIECE), code)[2]))
    return worst


@kernel(f"int64({_VIEW})")
def sentinel(address: int, count: int, code: int, units: int, inner: int) -> int:
    """The grade of one unit of every row, which shows a bad input to a matrix product, and of one row, which shows a
    bad weight. If those are finite and are not the whole, GLANCED.

    float16 is read whole, since it fails by one value overflowing.
    """
    if count <= MOST_READ_WHOLE or units <= 32 or code == FLOAT16:
        return grade_all(address, count, code)
    worst = FINITE
    for start in range(0, count, units * inner):
        for i in range(start, start + inner):
            worst = max(worst, _grade(_value(address, i, code)))
    for unit in range(units):
        worst = max(worst, _grade(_value(address, unit * inner, code)))
    return worst or GLANCED


@kernel("int64(int64, int64, int64, float64, float64)")
def count_outside(address: int, count: int, code: int, low: float, high: float) -> int:
    outside = 0
    for i in range(count):
        value = _value(address, i, code)
        outside += (value < low) | (value > high)
    return outside


@kernel(f"void({_VIEW}, int64[::1], int64)")
def mark_fired(address: int, count: int, code: int, units: int, inner: int, marks: Integers, mark: int) -> None:
    """Gives the mark to each unit that has a value other than zero, and stops once all have it."""
    left = units
    for start in range(0, count, units * inner):
        for unit in range(units):
            first = start + unit * inner
            for i in range(first, first if marks[unit] == mark else first + inner):
                if _value(address, i, code) != 0:
                    marks[unit], left = mark, left - 1
                    break
        if not left:
            return


@kernel("float64[:, ::1](int64[:, ::1], int64)")
def pick_values(spans: Integers, runs: int) -> Table:
    """For each span, all its values if they are few, or else evenly spaced runs of them. Zeros fill the rest."""
    longest = 0
    for i in range(len(spans)):
        longest = max(longest, min(spans[i, 1], runs * RUN_LENGTH))
    picked = np.zeros((len(spans), longest))
    for i in range(len(spans)):
        address, count, code = spans[i, 0], spans[i, 1], spans[i, 2]
        gap = max(count // runs - RUN_LENGTH, 0)
        for j in range(min(count, longest)):
            picked[i, j] = _value(address, j + j // RUN_LENGTH * gap, code)
    return picked


@kernel("float64[:, ::1](float64[:, ::1], float64[:, ::1])")
def compare_picks(old: Table, new: Table) -> Table:
    """The norm of each row's change, and below that its norm from before."""
    norms = np.zeros((2, len(old)))
    for i in range(len(old)):
        moved = size = 0.0
        for j in range(old.shape[1]):
            moved += (new[i, j] - old[i, j]) ** 2
            size += old[i, j] ** 2
        norms[0, i], norms[1, i] = math.sqrt(moved), math.sqrt(size)
    return norms
