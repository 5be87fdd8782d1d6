"""How tensors on a device are cut into pieces. The device gives sums for each piece, and the host does the rest."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from gradvitals_kernels.formats import Integers, Table

PIECE = 2**16  # elements


class Cut(NamedTuple):
    """For each piece: its tensor's number, its first element there, and its count of elements."""

    owners: Integers
    starts: Integers
    counts: Integers


class Sums(NamedTuple):
    table: Tensor  # on the device: a row for each piece, with the columns that `formats` names
    cut: Cut
    squares: Tensor | None = None  # each piece's, of all its values, if they came at no cost
    convert: Callable[[Table], Table] | None = None  # on the host, if the table has other columns


def cut(lengths: Integers) -> Cut:
    each = -(-lengths // PIECE)
    owners = np.repeat(np.arange(len(lengths)), each)
    starts = (np.arange(len(owners)) - (np.cumsum(each) - each)[owners]) * PIECE
    return Cut(owners, starts, np.minimum(lengths[owners] - starts, PIECE))


def run_of(tensor: Tensor, start: int, count: int) -> Tensor:
    """Of a dense tensor, in memory order."""
    return tensor.as_strided((count,), (1,), tensor.storage_offset() + start)


def spread_runs(tensor: Tensor, runs: int, length: int) -> Tensor:
    """All the values of a dense tensor if they are few, or else a copy of evenly spaced runs of them."""
    if (count := tensor.numel()) <= runs * length:
        return run_of(tensor, 0, count)
    return tensor.as_strided((runs, length), (count // runs, 1)).reshape(-1)
