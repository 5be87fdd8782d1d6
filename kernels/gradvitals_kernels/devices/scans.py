"""Summarises tensors where they lie: chooses the way for each device, and sends one table from each."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from gradvitals_kernels.devices import portable, ports
from gradvitals_kernels.devices.pieces import PIECE, Sums
from gradvitals_kernels.formats import Integers
from gradvitals_kernels.interrupts import reraise_if_signalled
from gradvitals_kernels.later import Soon, wait_for, when_known
from gradvitals_kernels.spans import CODE, Spans, locate
from gradvitals_kernels.summary import Summaries, summaries_from_sums

Way = Callable[[list[Tensor], Integers], Sums]
_FUSED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_logger = logging.getLogger("gradvitals")
_checked: dict[torch.device, Way] = {}


def prepare_fused(tensors: Iterable[Tensor]) -> None:
    """Compiles the kernel for their devices, or else for the GPU in use, and checks it against the portable way."""
    devices = {tensor.device for tensor in tensors if not (tensor.is_cpu or tensor.is_meta)}
    if not devices and torch.cuda.is_initialized():
        devices = {torch.device("cuda", torch.cuda.current_device())}
    if not devices:
        _logger.warning("the Triton kernel is not used, since nothing is on a GPU yet. Move the model there first")
    for device in devices - _checked.keys():
        try:
            from gradvitals_kernels.devices import fused

            _check(fused.sums, device)
            _checked[device] = fused.sums
        except Exception as error:  # Triton may be absent, or fail to build for this device
            reraise_if_signalled(error)
            _checked[device], cause = portable.sums, str(error).strip().partition("\n")[0]
            _logger.warning("the Triton kernel is not used on %s, and torch operations stand in: %s", device, cause)


def is_fused(tensor: Tensor) -> bool:
    return _way_for(tensor) is not portable.sums


def _way_for(tensor: Tensor) -> Way:
    return _checked.get(tensor.device, portable.sums) if tensor.dtype in _FUSED_DTYPES else portable.sums


def scan(spans: Spans, way: Way | None = None) -> Soon[Summaries]:
    """Each array that is not on a device gets the row of an empty one."""
    tensors, positions, rows = list(spans.remote.values()), np.array(list(spans.remote)), spans.remote_rows
    groups: defaultdict[torch.device, defaultdict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for number, (tensor, code) in enumerate(zip(tensors, rows[:, CODE].tolist(), strict=True)):
        groups[tensor.device][code].append(number)
    owners, counts, tables = [], [], []
    with ports.unnoticed():
        for by_format in groups.values():
            parts = []
            for numbers in by_format.values():
                table, cut = (way or _way_for(tensors[numbers[0]]))([tensors[i] for i in numbers], rows[numbers])
                parts.append(table)
                owners.append(positions[numbers][cut.owners])
                counts.append(cut.counts)
            tables.append(ports.send(torch.cat(parts) if len(parts) > 1 else parts[0]))
    return when_known(summaries_from_sums, np.concatenate(owners), np.concatenate(counts), len(spans.rows), *tables)


def _check(way: Way, device: torch.device) -> None:
    """On values that take each branch: several pieces, odd edges, zeros, NaN and Inf, and a mean above the spread."""
    values = np.random.default_rng(0).standard_normal((3, PIECE + 5000))
    values[0, ::7], values[1, 100:103], values[2] = 0, (math.nan, math.inf, -math.inf), 64 + values[2] / 4
    for dtype in _FUSED_DTYPES:
        plain, spoiled, offset = torch.tensor(values, dtype=dtype, device=device)
        spans = locate([plain, plain[3:20], spoiled[1:5000], offset[:5000]])
        found, expected = (wait_for(scan(spans, one)).table for one in (way, portable.sums))
        if not np.allclose(found, expected, rtol=1e-9, atol=1e-12):
            raise ValueError(f"its figures for {dtype} are wrong")
