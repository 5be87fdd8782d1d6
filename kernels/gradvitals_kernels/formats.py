"""The float formats that the kernels read, and the columns of the table that they write."""

import math
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

Table = npt.NDArray[np.float64]
Integers = npt.NDArray[np.int64]
Codes = npt.NDArray[np.int8]
Bytes = npt.NDArray[np.uint8]


class Format(NamedTuple):
    name: str
    bits: int
    infinity: int  # the bit pattern of +Inf; any larger magnitude is a NaN


# A format's position is its code, in spans and on the wire.
FORMATS = (
    Format("float32", 32, 0x7F80_0000),
    Format("float64", 64, 0x7FF0_0000_0000_0000),
    Format("float16", 16, 0x7C00),
    Format("bfloat16", 16, 0x7F80),
)
ITEM_BYTES = tuple(form.bits // 8 for form in FORMATS)

# One row summarises one tensor. MEAN, STD, NORM and ABS_MAX cover its finite values. The row keeps roots, not sums of
# squares, so that it holds whatever a float64 tensor can.
COUNT, MEAN, STD, NORM, ABS_MAX, ZEROS, NANS, INFS = range(8)
COLUMNS = 8
# A device gives sums for each piece of a tensor: the total and the squares of its finite values, each multiplied by a
# scale and less a shift; that shift and that scale; the abs max; and counts of the zeros, of the other values that are
# not NaN, and of the other values that are finite.
SUM_COLUMNS = 8
ANY_TABLE = "Array(float64, 2, 'C', True)"  # for a kernel's signature: it may be a read-only view of a message

MOST_READ_WHOLE = 2**14  # elements, by a sentinel; up to here that is as quick as a column
RUN_LENGTH = 64  # of the values that are picked from a tensor
GLANCED, FINITE, HAS_INF, HAS_NAN = range(-1, 3)  # an array's grade: the worst that it was seen to hold
FLOAT16 = 2
FLOAT16_LIMIT = 65504.0


def scaling_for(largest: float) -> tuple[float, float]:
    """A limit and a factor, powers of two, for sums in a format with this largest value.

    Values beyond the limit or its inverse have squares in range, once the factor has brought them towards 1.
    """
    bits = math.frexp(largest)[1]
    return 2.0 ** (bits * 3 // 10), 2.0 ** (bits * 6 // 10)
