"""The sums in one Triton launch, for any number of float32, float16 or bfloat16 tensors of one dtype.

Each program takes a piece, by its address. In float64 the squares of these formats can neither overflow nor vanish.
A piece is read a second time only if it holds a non-finite value, or its mean is far above its spread.
"""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from gradvitals_kernels.devices import ports
from gradvitals_kernels.devices.pieces import Cut, Sums, cut
from gradvitals_kernels.formats import FORMATS, ITEM_BYTES, SUM_COLUMNS, Integers
from gradvitals_kernels.spans import ADDRESS, CODE, LENGTH

# Triton's default for fusion differs by release. A fused multiply-add is one float64 operation, with one rounding.
OPTIONS = {"num_warps": 8, "enable_fp_fusion": True}
_BLOCK = tl.constexpr(2048)
_COLUMNS = tl.constexpr(SUM_COLUMNS)
_INFINITY = tl.constexpr(float("inf"))


def sums(tensors: list[Tensor], spans: Integers) -> Sums:
    pieces = cut(spans[:, LENGTH])
    table = tensors[0].new_empty(len(pieces.counts), SUM_COLUMNS, dtype=torch.float64)
    squares = table.new_empty(len(table))
    _launch(sum_pieces, spans, pieces, table, squares)
    return Sums(table, pieces, squares)


def multiply(spans: Integers, factor: Tensor) -> None:
    """In place, by a float32 on the spans' device."""
    _launch(multiply_pieces, spans, cut(spans[:, LENGTH]), factor)


def _launch(kernel: Any, spans: Integers, pieces: Cut, *arguments: Tensor) -> None:
    code, device = int(spans[0, CODE]), arguments[0].device
    jobs = np.column_stack([spans[pieces.owners, ADDRESS] + pieces.starts * ITEM_BYTES[code], pieces.counts])
    with ports.on(device):
        kernel[(len(jobs),)](ports.upload(jobs, device).view(torch.int64), *arguments, FORMATS[code].name, **OPTIONS)


@triton.jit
def _pointer(address: tl.tensor, form: tl.constexpr) -> Any:
    return address.to(tl.pointer_type(tl.int32 if form == "float32" else tl.int16))


@triton.jit
def _as_float32(bits: tl.tensor, form: tl.constexpr) -> Any:
    if form == "float16":
        values = bits.to(tl.float16, bitcast=True).to(tl.float32)
    elif form == "bfloat16":
        values = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        values = bits.to(tl.float32, bitcast=True)
    return values


@triton.jit
def _load_some(first: tl.tensor, count: tl.tensor, form: tl.constexpr) -> Any:
    """Zeros fill the rest of the block."""
    lanes = tl.arange(0, _BLOCK)
    return _as_float32(tl.load(first + lanes, mask=lanes < count, other=0), form)


@triton.jit
def _add(values: tl.tensor, total: tl.tensor, squares: tl.tensor, abs_max: tl.tensor, nonzero: tl.tensor) -> Any:
    wide = values.to(tl.float64)
    return total + wide, squares + wide * wide, tl.maximum(abs_max, tl.abs(values)), nonzero + (values != 0)


@triton.jit
def _quick_sweep(address: tl.tensor, count: tl.tensor, form: tl.constexpr) -> Any:
    """Right only if every value is finite. Loads are 16 bytes wide between the edges, which may lie anywhere."""
    item: tl.constexpr = 4 if form == "float32" else 2
    aligned = (address + 15) // 16 * 16
    head = tl.minimum(((aligned - address) // item).to(tl.int32), count)
    body, blocks = _pointer(aligned, form), (count - head) // _BLOCK

    total, squares = tl.zeros([_BLOCK], tl.float64), tl.zeros([_BLOCK], tl.float64)
    abs_max, nonzero = tl.zeros([_BLOCK], tl.float32), tl.zeros([_BLOCK], tl.int32)
    for block in tl.range(blocks, loop_unroll_factor=4):
        values = _as_float32(tl.load(tl.multiple_of(body + block * _BLOCK + tl.arange(0, _BLOCK), 16)), form)
        total, squares, abs_max, nonzero = _add(values, total, squares, abs_max, nonzero)
    for edge in range((head == 0).to(tl.int32), 1 + (blocks * _BLOCK < count - head).to(tl.int32)):
        start = edge * (head + blocks * _BLOCK)
        values = _load_some(_pointer(address, form) + start, tl.where(edge == 0, head, count - start), form)
        total, squares, abs_max, nonzero = _add(values, total, squares, abs_max, nonzero)
    return tl.sum(total), tl.sum(squares), tl.max(abs_max), tl.sum(nonzero)


@triton.jit
def _careful_sweep(address: tl.tensor, count: tl.tensor, shift: tl.tensor, form: tl.constexpr) -> Any:
    """Of the finite values, less `shift`. Also counts the NaNs, and the values that are not finite."""
    total, squares = tl.zeros([_BLOCK], tl.float64), tl.zeros([_BLOCK], tl.float64)
    abs_max, flaws = tl.zeros([_BLOCK], tl.float32), tl.zeros([_BLOCK], tl.int32)
    for start in range(0, count, _BLOCK):
        values = _load_some(_pointer(address, form) + start, count - start, form)
        is_finite = tl.abs(values) < _INFINITY
        wide = tl.where(is_finite & (tl.arange(0, _BLOCK) < count - start), values.to(tl.float64) - shift, 0.0)
        total, squares = total + wide, squares + wide * wide
        abs_max = tl.maximum(abs_max, tl.where(is_finite, tl.abs(values), 0.0))
        flaws += tl.where(is_finite, 0, tl.where(values != values, 0x1_0001, 1))  # two counts in one register
    return tl.sum(total), tl.sum(squares), tl.max(abs_max), tl.sum(flaws >> 16), tl.sum(flaws & 0xFFFF)


@triton.jit
def _own_job(jobs: tl.tensor) -> Any:
    piece = tl.program_id(0).to(tl.int64)
    return piece, tl.load(jobs + 2 * piece), tl.load(jobs + 2 * piece + 1).to(tl.int32)


@triton.jit
def sum_pieces(jobs: tl.tensor, table: tl.tensor, all_squares: tl.tensor, form: tl.constexpr) -> None:
    piece, address, count = _own_job(jobs)
    total, squares, abs_max, nonzero = _quick_sweep(address, count, form)
    tl.store(all_squares + piece, squares)
    shift, nans, non_finite = tl.zeros([], tl.float64), tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    for _ in range(2):  # at worst: leave out the non-finite values, then centre
        finite = (count - non_finite).to(tl.float64)
        is_cancelled = (shift == 0) & (total * total > 0.9999 * finite * squares)
        if is_cancelled | ((squares < _INFINITY) == 0):
            shift = tl.where(is_cancelled, total / finite, shift)
            total, squares, abs_max, nans, non_finite = _careful_sweep(address, count, shift, form)
    figures = total, squares, shift, 1.0, abs_max, count - nonzero, nonzero - nans, nonzero - non_finite
    for column in tl.static_range(_COLUMNS):
        tl.store(table + piece * _COLUMNS + column, figures[column])


@triton.jit
def _as_bits(values: tl.tensor, form: tl.constexpr) -> Any:
    """Rounded to the nearest, and ties to even."""
    bits = values.to(tl.int32, bitcast=True)
    if form == "float16":
        bits = values.to(tl.float16).to(tl.int16, bitcast=True)
    elif form == "bfloat16":
        bits = tl.where(values != values, 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.int16)
    return bits


@triton.jit(do_not_specialize_on_alignment=["factors"])
def multiply_pieces(jobs: tl.tensor, factors: tl.tensor, form: tl.constexpr) -> None:
    factor = tl.load(factors)
    if factor != 1:
        _, address, count = _own_job(jobs)
        first, lanes = _pointer(address, form), tl.arange(0, _BLOCK)
        aligned = tl.where(address % 16 == 0, count // _BLOCK * _BLOCK, 0)
        for start in tl.range(0, aligned, _BLOCK, loop_unroll_factor=4):
            places = tl.multiple_of(first + start + lanes, 16)
            tl.store(places, _as_bits(_as_float32(tl.load(places), form) * factor, form))
        for start in range(aligned, count, _BLOCK):
            values = _load_some(first + start, count - start, form) * factor
            tl.store(first + start + lanes, _as_bits(values, form), mask=lanes < count - start)
