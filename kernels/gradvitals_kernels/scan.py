"""The compiled kernels. Importing this module compiles them, or loads them from the cache.

A tensor is cut into pieces of a fixed size, each piece becomes a row, and the rows merge in order. So the result does
not depend on how many threads shared the pieces.
"""

import math
from typing import Any

import numpy as np
from numba import carray

from gradvitals_kernels.compiler import c_function, kernel
from gradvitals_kernels.formats import (
    ABS_MAX,
    ANY_TABLE,
    COLUMNS,
    COUNT,
    INFS,
    ITEM_BYTES,
    MEAN,
    NANS,
    NORM,
    STD,
    ZEROS,
    Bytes,
    Codes,
    Integers,
    Table,
)
from gradvitals_kernels.simd import careful_sweep, claim, copy_bytes, pointer, quick_sweep

JOB_FIELDS = 6
_MOST_ELEMENTS = 2**40
_PACKED = "Array(int64, 1, 'A', True), Array(int8, 1, 'A', True), int64[::1]"  # lengths, codes and starts
_PIECE = 2**16  # elements; a second look at a piece finds it in the core's own cache


@kernel("float64(float64)")
def _safe_scale(abs_max: float) -> float:
    """A power of two that keeps the squares of values up to `abs_max` inside float64."""
    if abs_max > 1e120:
        return 2.0**-600
    return 2.0**600 if 0 < abs_max < 1e-120 else 1.0


@kernel("float64(Array(float64, 1, 'C', True))")
def _finite_count(row: Table) -> float:
    return float(row[COUNT] - row[NANS] - row[INFS])


@kernel("void(float64[::1], float64, UniTuple(float64, 6), float64, float64)")
def _finish_row(row: Table, count: float, sums: tuple[float, ...], scale: float, shift: float) -> None:
    total, squares, abs_max, zeros, nans, infs = sums
    row[COUNT], row[ABS_MAX], row[ZEROS], row[NANS], row[INFS] = count, abs_max, zeros, nans, infs
    row[MEAN] = row[STD] = row[NORM] = 0.0
    finite = count - nans - infs
    if finite:
        row[MEAN] = (shift + total / finite) / scale
        row[STD] = math.sqrt(max(squares - total * total / finite, 0.0) / finite) / scale
        row[NORM] = math.sqrt(squares + shift * (2 * total + finite * shift)) / scale


@kernel("float64[:, ::1](float64[:, ::1], int64[::1])")
def finish_pieces(sums: Table, counts: Integers) -> Table:
    """A row for each piece, from a device's sums."""
    rows = np.empty((len(sums), COLUMNS))
    for i in range(len(sums)):
        total, squares, shift, scale, abs_max, zeros, numbers, finites = sums[i]
        nans, infs = counts[i] - zeros - numbers, numbers - finites
        _finish_row(rows[i], counts[i], (total, squares, abs_max, zeros, nans, infs), scale, shift)
    return rows


@kernel("void(int64, int64, int64, float64[::1])")
def _scan_piece(address: int, count: int, code: int, row: Table) -> None:
    total, squares, abs_max, zeros, nans, infs = quick_sweep(address, count, code)
    trusted = math.isfinite(abs_max) and _safe_scale(abs_max) == 1
    if ITEM_BYTES[code] == 2 and abs_max != 0:
        # These were summed in float32, which can overflow, underflow, or lose a small sum among large terms.
        trusted = 1e-12 < abs_max < 1e18 and 1e-10 * squares < total * total < 0.5 * count * squares

    scale, shift = 1.0, 0.0
    for _ in range(3):  # at worst: leave out the non-finite values, then rescale, then centre
        if not trusted:
            total, squares, abs_max, zeros, nans, infs = careful_sweep(address, count, code, scale, shift)
        finite = max(count - nans - infs, 1.0)
        spread = squares - total * total / finite
        trusted = False
        if scale != _safe_scale(abs_max):
            scale = _safe_scale(abs_max)
            continue
        if shift != 0 or spread >= 1e-4 * squares:
            break
        shift = total / finite  # the mean is far above the spread, so the subtraction above cancelled
    _finish_row(row, count, (total, squares, abs_max, zeros, nans, infs), scale, shift)


@kernel(f"float64[:, ::1]({ANY_TABLE}, int64[::1])")
def merge_groups(rows: Table, bounds: Integers) -> Table:
    """Row i of the result merges `rows[bounds[i] : bounds[i + 1]]`."""
    table = np.zeros((len(bounds) - 1, COLUMNS))
    for group in range(len(table)):
        out, first, last = table[group], bounds[group], bounds[group + 1]
        if last - first == 1:
            for column in range(COLUMNS):
                out[column] = rows[first, column]
            continue
        base = heaviest = 0.0  # means are summed relative to the largest row's, so equal ones merge without rounding
        for i in range(first, last):
            for column in (COUNT, ZEROS, NANS, INFS):
                out[column] += rows[i, column]
            out[ABS_MAX] = max(out[ABS_MAX], rows[i, ABS_MAX])
            if _finite_count(rows[i]) > heaviest:
                base, heaviest = rows[i, MEAN], _finite_count(rows[i])
        scale = _safe_scale(out[ABS_MAX])
        finite = max(_finite_count(out), 1.0)
        offset = squares = spread = 0.0
        for i in range(first, last):
            offset += _finite_count(rows[i]) * (rows[i, MEAN] * scale - base * scale)
            squares += (rows[i, NORM] * scale) ** 2
        mean = base * scale + offset / finite
        for i in range(first, last):
            deviation = (rows[i, STD] * scale) ** 2 + (rows[i, MEAN] * scale - mean) ** 2
            spread += _finite_count(rows[i]) * deviation
        out[MEAN], out[STD], out[NORM] = mean / scale, math.sqrt(spread / finite) / scale, math.sqrt(squares) / scale
    return table


@kernel(f"boolean({ANY_TABLE})")
def is_plausible(table: Table) -> bool:
    """Whether real arrays could have given this table."""
    elements, is_good = 0.0, True
    for i in range(len(table)):
        row = table[i]
        elements += row[COUNT]
        is_good &= (row[COUNT] >= 0) & (row[STD] >= 0) & (row[NORM] >= 0) & (row[ABS_MAX] >= 0) & (row[ZEROS] >= 0)
        is_good &= (row[NANS] >= 0) & (row[INFS] >= 0) & (abs(row[MEAN]) < math.inf)
        is_good &= row[ZEROS] + row[NANS] + row[INFS] <= row[COUNT]
    return bool(is_good and elements <= 2**53)


@kernel(f"Tuple((int64, float64))({ANY_TABLE})")
def standout(table: Table) -> tuple[int, float]:
    """The last row with a non-finite value and NaN, or else the row with the largest norm and that norm."""
    row, largest = -1, 0.0
    for i in range(len(table)):
        if table[i, NANS] or table[i, INFS]:
            row, largest = i, math.nan
        elif table[i, NORM] > largest:
            row, largest = i, table[i, NORM]
    return row, largest


@kernel("int64(int64[:, ::1], int64[::1])")
def plan_pieces(spans: Integers, bounds: Integers) -> int:
    """Fills `bounds` with the number of each span's first piece, and returns the bytes to read."""
    size = bounds[0] = 0
    for i in range(len(spans)):
        count, code = spans[i, 1], spans[i, 2]
        bounds[i + 1] = bounds[i] + (count + _PIECE - 1) // _PIECE
        size += count * ITEM_BYTES[code] if count else 0
    return size


@kernel("void(int64[:, ::1], int64[::1], float64[:, ::1], int64[::1])")
def _take_pieces(spans: Integers, bounds: Integers, rows: Table, cursor: Integers) -> None:
    """Scans pieces until the cursor runs out. Any number of threads may share one cursor."""
    i = 0
    while True:
        piece = claim(cursor)
        if piece >= len(rows):
            return
        while bounds[i + 1] <= piece:
            i += 1
        address, count, code = spans[i, 0], spans[i, 1], spans[i, 2]
        start = (piece - bounds[i]) * _PIECE
        _scan_piece(address + start * ITEM_BYTES[code], min(count - start, _PIECE), code, rows[piece])


@kernel("optional(float64[:, ::1])(int64[:, ::1], int64)")
def scan_alone(spans: Integers, limit_bytes: int) -> Table | None:
    """The whole scan in one call on this thread, or None if there is more than the limit to read."""
    bounds, cursor = np.empty(len(spans) + 1, np.int64), np.empty(1, np.int64)
    if plan_pieces(spans, bounds) > limit_bytes:
        return None
    rows, cursor[0] = np.empty((bounds[-1], COLUMNS)), 0
    _take_pieces(spans, bounds, rows, cursor)
    return merge_groups(rows, bounds)


@kernel("float64[::1](int64, int64, int64)")
def scan_one(address: int, count: int, code: int) -> Table:
    span = np.empty((1, 3), np.int64)
    span[0, 0], span[0, 1], span[0, 2] = address, count, code
    table: Any = scan_alone(span, 2**62)
    return table[0]  # type: ignore[no-any-return]


@kernel("float64(int64, int64, int64)")
def square_norm(address: int, count: int, code: int) -> float:
    row = scan_one(address, count, code)
    return math.nan if row[NANS] else math.inf if row[INFS] else row[NORM] ** 2


@kernel("int64(int64[:, ::1], int64[::1], float64[:, ::1], int64[::1])")
def describe_job(spans: Integers, bounds: Integers, rows: Table, job: Integers) -> int:
    """Fills `job` with a cursor and the places of the other three arrays, and returns its address."""
    job[0], job[1], job[2] = 0, len(spans), len(rows)
    job[3], job[4], job[5] = spans.ctypes.data, bounds.ctypes.data, rows.ctypes.data
    return job.ctypes.data


@c_function("void(int64)")
def scan_job(job_address: int) -> None:
    job = carray(pointer(job_address), JOB_FIELDS, np.int64)
    spans, bounds = carray(pointer(job[3]), (job[1], 3), np.int64), carray(pointer(job[4]), job[1] + 1, np.int64)
    _take_pieces(spans, bounds, carray(pointer(job[5]), (job[2], COLUMNS), np.float64), job)


@kernel("int64(int64, int64)")
def _packed_bytes(count: int, code: int) -> int:
    return (count * ITEM_BYTES[code] + 7) // 8 * 8 if count else 0


@kernel("optional(uint8[::1])(int64[:, ::1], int64)")
def pack_spans(spans: Integers, limit_bytes: int) -> Bytes | None:
    """The spans end to end, each on an 8-byte boundary, or None if that is more than the limit."""
    size = 0
    for i in range(len(spans)):
        size += _packed_bytes(spans[i, 1], spans[i, 2])
    if size > limit_bytes:
        return None
    packed, offset = np.empty(size, np.uint8), 0
    for i in range(len(spans)):
        if spans[i, 1]:
            used, end = spans[i, 1] * ITEM_BYTES[spans[i, 2]], offset + _packed_bytes(spans[i, 1], spans[i, 2])
            copy_bytes(packed.ctypes.data + offset, spans[i, 0], used)
            for padding in range(offset + used, end):
                packed[padding] = 0  # or stale memory would leave the process
            offset = end
    return packed


@kernel(f"int64({_PACKED})")
def plan_unpacking(lengths: Integers, codes: Codes, starts: Integers) -> int:
    """Fills `starts` with each array's place in a packed buffer, and returns its size, or -1 if the input is absurd."""
    size = 0
    for i in range(len(lengths)):
        if not 0 <= lengths[i] <= (_MOST_ELEMENTS if 0 <= codes[i] < len(ITEM_BYTES) else 0):
            return -1
        starts[i] = size
        size += _packed_bytes(lengths[i], codes[i])
    return size


@kernel(f"void({_PACKED}, Array(uint8, 1, 'C', True), int64, float64[:, ::1])")
def scan_chunk(lengths: Integers, codes: Codes, starts: Integers, chunk: Bytes, offset: int, table: Table) -> None:
    """Merges into `table` the part of each packed array that lies in the chunk at `offset`."""
    span, pair, both = np.empty((1, 3), np.int64), np.empty((2, COLUMNS)), np.empty(2, np.int64)
    both[0], both[1] = 0, 2
    for i in range(len(lengths)):
        item = ITEM_BYTES[codes[i]] if lengths[i] else 1
        first, last = max(starts[i] - offset, 0), min(starts[i] + lengths[i] * item - offset, len(chunk))
        if first < last:
            span[0, 0], span[0, 1], span[0, 2] = chunk.ctypes.data + first, (last - first) // item, codes[i]
            row: Any = scan_alone(span, len(chunk))
            if table[i, COUNT]:  # the array began in an earlier chunk
                for column in range(COLUMNS):
                    pair[0, column], pair[1, column] = table[i, column], row[0, column]
                row = merge_groups(pair, both)
            for column in range(COLUMNS):
                table[i, column] = row[0, column]
