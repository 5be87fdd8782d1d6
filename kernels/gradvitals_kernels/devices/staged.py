"""The exact sums in torch operations, on any device. No value is looked at, so every piece takes the careful way.

Pieces are copied in batches into the rows of one small float64 stage, so that nothing is as large as a gradient and
small tensors share their launches. NaN pads a row.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from gradvitals_kernels.devices import ports
from gradvitals_kernels.devices.pieces import PIECE, Cut, Sums, cut, run_of
from gradvitals_kernels.formats import SUM_COLUMNS, Integers, scaling_for
from gradvitals_kernels.spans import LENGTH

STAGE = 24 * PIECE  # elements: 12 MiB
_WIDTHS = np.array([2**8, 2**12, PIECE])  # of a row


class _Batch(NamedTuple):
    width: int
    rows: slice  # of the table
    runs: list[tuple[int, int, int]]  # a tensor's number, a start and a count
    sizes: list[int]  # of each run, and of the padding that follows it


def sums(tensors: list[Tensor], spans: Integers) -> Sums:
    """For dense tensors of one dtype and device."""
    pieces, batches = _plan(spans[:, LENGTH].tobytes())
    device = tensors[0].device
    dtype = ports.widest_dtype(device)
    stage = torch.empty(max(sum(batch.sizes) for batch in batches), dtype=dtype, device=device)
    table = torch.ones(SUM_COLUMNS, len(pieces.owners), dtype=dtype, device=device)
    may_overflow = torch.finfo(tensors[0].dtype).max > math.sqrt(torch.finfo(dtype).max)
    for batch in batches:
        sources = [run_of(tensors[number], start, count) for number, start, count in batch.runs]
        _sweep(sources, stage[: sum(batch.sizes)], batch, table[:, batch.rows], may_overflow)
    return Sums(table.t(), pieces)


def _sweep(sources: list[Tensor], stage: Tensor, batch: _Batch, out: Tensor, may_overflow: bool) -> None:
    total, squares, shift, scale, abs_max, zeros, numbers, finites = out.unbind()
    rows, places = stage.view(-1, batch.width), stage.split_with_sizes(batch.sizes)[::2]

    def load() -> None:
        if any(batch.sizes[1::2]):
            rows.fill_(math.nan)
        ports.copy_each(places, sources)

    load()
    vector_norm(rows, 0, 1, out=zeros).neg_().add_(batch.width)  # the 0-norm counts what is not zero
    vector_norm(rows.nan_to_num_(0, math.inf, -math.inf), 0, 1, out=numbers)
    vector_norm(rows.nan_to_num_(0, 0, 0), 0, 1, out=finites)
    vector_norm(rows, math.inf, 1, out=abs_max)
    if may_overflow:
        limit, factor = scaling_for(torch.finfo(scale.dtype).max)
        scale.masked_fill_(abs_max > limit, 1 / factor).masked_fill_(abs_max < 1 / limit, factor)
        rows.mul_(scale[:, None])
    torch.div(rows.sum(1), zeros + finites, out=shift)

    load()  # again, since only a NaN stays out of the sums once the rest are centred
    if may_overflow:
        rows.mul_(scale[:, None])
    torch.sum(rows.sub_(shift[:, None]).nan_to_num_(0, 0, 0), 1, out=total)
    torch.sum(rows.mul_(rows), 1, out=squares)


@functools.lru_cache(maxsize=64)
def _plan(lengths_as_bytes: bytes) -> tuple[Cut, list[_Batch]]:
    pieces = cut(np.frombuffer(lengths_as_bytes, np.int64))
    widths = _WIDTHS[np.searchsorted(_WIDTHS, pieces.counts)]
    order = np.argsort(widths, kind="stable")
    pieces, widths = Cut(*(column[order] for column in pieces)), widths[order]
    batches, first = [], 0
    while first < len(widths):
        width = int(widths[first])
        rows = slice(first, min(first + STAGE // width, int(np.searchsorted(widths, width, "right"))))
        runs: list[tuple[int, int, int]] = []
        for number, start, count in zip(*(column[rows].tolist() for column in pieces), strict=True):
            if runs and runs[-1][0] == number:  # a tensor's pieces of one width lie end to end
                _, start, before = runs.pop()
                count += before
            runs.append((number, start, count))
        batches.append(_Batch(width, rows, runs, [size for *_, count in runs for size in (count, -count % width)]))
        first = rows.stop
    return pieces, batches
