"""The sums of large tensors in torch operations: four reductions, with no copy and a few launches for each tensor.

The norm, the abs max and the zeros are exact. Without a copy there is no way to pass over a value, so a tensor with a
NaN or an Inf counts as nothing but that. The mean starts from float32 sums of short rows.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from gradvitals_kernels.devices import ports
from gradvitals_kernels.devices.pieces import Cut, Sums
from gradvitals_kernels.formats import SUM_COLUMNS, Integers, Table
from gradvitals_kernels.spans import LENGTH

ROW = 512  # elements


def sums(tensors: list[Tensor], spans: Integers) -> Sums:
    """For dense tensors of one dtype and device, each a whole number of rows long. Each is one piece."""
    counts = spans[:, LENGTH].copy()
    table = tensors[0].new_zeros(len(tensors), SUM_COLUMNS, dtype=torch.float64)
    for tensor, count, out in zip(tensors, counts.tolist(), table[:, :2], strict=True):
        rows = tensor.as_strided((count // ROW, ROW), (ROW, 1))
        of_rows = tensor.new_empty(2, len(rows), dtype=torch.float32)
        torch.sum(rows, 1, dtype=torch.float32, out=of_rows[0])
        vector_norm(rows, 0, 1, dtype=torch.float32, out=of_rows[1])
        torch.sum(of_rows, 1, dtype=torch.float64, out=out)
    for column, order in ((2, 2), (3, math.inf)):
        table[:, column] = torch.stack(ports.norm_of_each(tensors, order, torch.float64))
    return Sums(table, Cut(np.arange(len(counts)), 0 * counts, counts), None, functools.partial(_as_sums, counts))


def _as_sums(counts: Integers, table: Table) -> Table:
    total, nonzero, norm, abs_max = table[:, :4].T
    is_finite, has_nan = np.isfinite(abs_max), np.isnan(abs_max)
    total = np.where(np.isfinite(total), total, 0)  # a row's sum overflows from about 1e36
    norm, abs_max, nonzero = (np.where(is_finite, column, 0) for column in (norm, abs_max, nonzero))
    is_constant = np.isclose(norm**2, counts * abs_max**2, 1e-9, 0) & np.isclose(abs(total), counts * abs_max, 1e-6, 0)
    total, squares, shift = np.where(
        is_constant, [0 * total, 0 * total, np.sign(total) * abs_max], [total, norm**2, 0 * total]
    )
    zeros, numbers = is_finite * (counts - nonzero), np.where(is_finite, nonzero, ~has_nan * counts)
    return np.column_stack([total, squares, shift, np.ones(len(counts)), abs_max, zeros, numbers, nonzero])
