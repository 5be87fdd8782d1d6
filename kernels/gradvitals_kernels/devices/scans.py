"""Summarises tensors where they lie: chooses the way for each, and sends one table from each device."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradvitals_kernels.devices import direct, ports, staged
from gradvitals_kernels.devices.pieces import PIECE, Sums, run_of
from gradvitals_kernels.formats import Integers, Table
from gradvitals_kernels.interrupts import reraise_if_signalled
from gradvitals_kernels.later import Soon, cause_of, wait_for, when_known
from gradvitals_kernels.spans import CODE, LENGTH, Spans, locate
from gradvitals_kernels.summary import Summaries, summaries_from_sums

Way = Callable[[list[Tensor], Integers], Sums]
_NARROW_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_FEWEST_DIRECT = 2**17  # elements; a smaller tensor takes fewer launches as a share of the stage
_logger = logging.getLogger("gradvitals")
_fused: dict[torch.device, Way | None] = {}  # None where the check failed


def prepare_fused(tensors: Iterable[Tensor]) -> None:
    """Compiles the kernel for their devices, or else for the GPU in use, and checks it against the staged way."""
    devices = {tensor.device for tensor in tensors if not (tensor.is_cpu or tensor.is_meta)}
    if not devices and torch.cuda.is_initialized():
        devices = {torch.device("cuda", torch.cuda.current_device())}
    if not devices:
        _logger.warning("the Triton kernel is not used, since nothing is on a GPU yet. Move the model there first")
    for device in devices - _fused.keys():
        try:
            from gradvitals_kernels.devices import fused

            _check(fused, device)
            _fused[device] = fused.sums
        except Exception as error:  # Triton may be absent, or fail to build for this device
            reraise_if_signalled(error)
            _fused[device], cause = None, cause_of(error)
            _logger.warning("the Triton kernel is not used on %s, and torch operations stand in: %s", device, cause)


def fused_way(tensor: Tensor) -> Way | None:
    return _fused.get(tensor.device) if tensor.dtype in _NARROW_DTYPES else None


def scan(spans: Spans, way: Way | None = None, *, exact: bool = False) -> Soon[Summaries]:
    """Each array that is not on a device gets the row of an empty one. `exact` rules out the direct way."""
    tensors, positions, rows = list(spans.remote.values()), np.array(list(spans.remote)), spans.remote_rows
    groups: defaultdict[torch.device, defaultdict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for number, (tensor, code) in enumerate(zip(tensors, rows[:, CODE].tolist(), strict=True)):
        groups[tensor.device][code].append(number)
    owners, counts, conversions, tables = [], [], [], []
    with ports.unnoticed():
        for by_format in groups.values():
            parts = []
            for numbers in by_format.values():
                for chosen, sums in _sums([tensors[i] for i in numbers], rows[numbers], way, exact):
                    parts.append(sums.table)
                    owners.append(positions[numbers][chosen][sums.cut.owners])
                    counts.append(sums.cut.counts)
                    conversions.append(sums.convert)
                    spans.squares.append(sums.squares)
                    spans.is_rough |= sums.convert is not None
            tables.append(ports.send(torch.cat(parts) if len(parts) > 1 else parts[0]))
    return when_known(_finish, owners, counts, conversions, len(spans.rows), *tables)


def _sums(tensors: list[Tensor], rows: Integers, way: Way | None, exact: bool) -> Iterator[tuple[Any, Sums]]:
    """Of one dtype and device, each with an index of the tensors that it covers a part of."""
    first, lengths = tensors[0], rows[:, LENGTH]
    is_direct = first.dtype in _NARROW_DTYPES and ports.widest_dtype(first.device) is torch.float64
    is_direct = is_direct and not exact and int(lengths.sum()) > staged.STAGE and int(lengths.max()) >= _FEWEST_DIRECT
    if (way := way or fused_way(first)) or not is_direct:
        yield slice(None), (way or staged.sums)(tensors, rows)
        return
    bodies = np.where(lengths >= _FEWEST_DIRECT, lengths - lengths % direct.ROW, 0)
    for way, starts, counts in ((direct.sums, 0 * bodies, bodies), (staged.sums, bodies, lengths - bodies)):
        if len(chosen := np.flatnonzero(counts)):
            runs = zip(chosen.tolist(), starts[chosen].tolist(), counts[chosen].tolist(), strict=True)
            parts = [
                tensors[i] if count == lengths[i] else run_of(tensors[i], start, count) for i, start, count in runs
            ]
            (part_rows := rows[chosen])[:, LENGTH] = counts[chosen]
            yield chosen, way(parts, part_rows)


def _finish(
    owners: list[Integers], counts: list[Integers], conversions: list[Any], size: int, *tables: Table
) -> Summaries:
    parts = np.split(np.concatenate(tables), np.cumsum(list(map(len, counts)))[:-1])
    parts = [convert(part) if convert else part for convert, part in zip(conversions, parts, strict=True)]
    return summaries_from_sums(np.concatenate(owners), np.concatenate(counts), size, *parts)


def _check(fused: Any, device: torch.device) -> None:
    """On values that take each branch: several pieces, odd edges, zeros, NaN and Inf, and a mean above the spread."""
    values = np.random.default_rng(0).standard_normal((3, PIECE + 5000))
    values[0, ::7], values[1, 100:103], values[2] = 0, (math.nan, math.inf, -math.inf), 64 + values[2] / 4
    for dtype in _NARROW_DTYPES:
        plain, spoiled, offset = torch.tensor(values, dtype=dtype, device=device)
        spans = locate([plain, plain[3:20], spoiled[1:5000], offset[:5000]])
        found, expected = (wait_for(scan(spans, one)).table for one in (fused.sums, staged.sums))
        if not np.allclose(found, expected, rtol=1e-9, atol=1e-12):
            raise ValueError(f"its figures for {dtype} are wrong")
        factor, scaled = torch.full([], 0.375, dtype=torch.float32, device=device), plain.clone()
        fused.multiply(locate([scaled[:3], scaled[3:8], scaled[8:]]).remote_rows, factor)
        if not torch.equal(scaled, plain * factor):
            raise ValueError(f"its products for {dtype} are wrong")
