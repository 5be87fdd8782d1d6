"""The compiled kernels that compare and merge the ranks' rows. Importing this module compiles them."""

import math

import numpy as np
import numpy.typing as npt

from gradvitals_kernels.compiler import kernel
from gradvitals_kernels.formats import ABS_MAX, COLUMNS, COUNT, INFS, MEAN, NANS, NORM, Integers, Table
from gradvitals_kernels.scan import merge_groups

_TOLERANCE = 1e-6


@kernel("boolean(float64[:, ::1], int64, int64)")
def _differ(table: Table, this: int, that: int) -> bool:
    rms = table[that, NORM] / math.sqrt(max(table[that, COUNT], 1.0))
    return bool(
        table[this, COUNT] != table[that, COUNT]
        or table[this, NANS] != table[that, NANS]
        or table[this, INFS] != table[that, INFS]
        or abs(table[this, MEAN] - table[that, MEAN]) > _TOLERANCE * rms
        or abs(table[this, NORM] - table[that, NORM]) > _TOLERANCE * table[that, NORM]
        or abs(table[this, ABS_MAX] - table[that, ABS_MAX]) > _TOLERANCE * table[that, ABS_MAX]
    )


@kernel("void(float64[:, ::1], int64[::1], int64[::1], boolean[::1])")
def compare_replicas(table: Table, sets: Integers, speakers: Integers, differing: npt.NDArray[np.bool_]) -> None:
    """Marks the rows that differ from the one that speaks for their set. A row of set -1 is left out.

    Where `speakers` has -1, it gets the set's first non-finite row, or else its first row.
    """
    has_new_speaker = False
    for row in range(len(table)):
        if sets[row] < 0:
            continue
        speaker = speakers[sets[row]]
        if speaker < 0:
            speakers[sets[row]] = row
        elif _differ(table, row, speaker):
            differing[row] = True
            if table[row, NANS] + table[row, INFS] > 0 and table[speaker, NANS] + table[speaker, INFS] == 0:
                speakers[sets[row]], has_new_speaker = row, True
    for row in range(len(table) * has_new_speaker):
        if sets[row] >= 0:
            differing[row] = _differ(table, row, speakers[sets[row]])


@kernel("float64[:, ::1](float64[:, ::1], int64[::1], int64[::1])")
def merge_chosen(table: Table, chosen: Integers, bounds: Integers) -> Table:
    """Row i of the result merges the rows that `chosen[bounds[i] : bounds[i + 1]]` names, where it is not -1."""
    merged, both = np.empty((len(bounds) - 1, COLUMNS)), np.zeros(2, np.int64)
    longest = 0
    for i in range(len(merged)):
        longest = max(longest, bounds[i + 1] - bounds[i])
    rows = np.empty((longest, COLUMNS))
    for i in range(len(merged)):
        both[1] = 0
        for place in range(bounds[i], bounds[i + 1]):
            if chosen[place] >= 0:
                for column in range(COLUMNS):
                    rows[both[1], column] = table[chosen[place], column]
                both[1] += 1
        row = rows if both[1] == 1 else merge_groups(rows, both)
        for column in range(COLUMNS):
            merged[i, column] = row[0, column]
    return merged
