"""As the host's `sampling`, for activations and weights on a device. Each tensor must be dense."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from gradvitals_kernels.devices import ports, scans
from gradvitals_kernels.devices.pieces import PIECE, run_of, spread_runs
from gradvitals_kernels.formats import MOST_READ_WHOLE
from gradvitals_kernels.later import Later, Soon, when_known
from gradvitals_kernels.spans import locate
from gradvitals_kernels.summary import Summaries, TensorSummary

_SAMPLED_RUNS = 16  # pieces, where it would be slow to read a whole activation


def sentinel(tensor: Tensor, units: int, inner: int) -> tuple[Tensor, bool]:
    """The largest magnitude, or NaN, along a walk that meets every row and every unit; and whether it read all."""
    count = tensor.numel()
    stride = _walking_stride(count, units, inner)
    dtype = torch.promote_types(tensor.dtype, torch.float32)  # numbers of one dtype are stacked in one launch
    with ports.unnoticed():
        return vector_norm(tensor.as_strided((-(-count // stride),), (stride,)), math.inf, dtype=dtype), stride == 1


@functools.lru_cache(maxsize=1024)
def _walking_stride(count: int, units: int, inner: int) -> int:
    """No longer than the shortest run in memory, and coprime with it, so that the walk moves across that run."""
    run, runs = (inner, units) if inner > 1 else (units, count // units)
    longest = 1 if count <= MOST_READ_WHOLE else min(run, runs)
    return next(stride for stride in range(longest, 0, -1) if math.gcd(stride, run) == 1)


def summary(tensor: Tensor) -> Soon[TensorSummary]:
    """The portable way reads a sample of a large tensor, but all of it for `abs_max` and for any non-finite value."""
    if scans.fused_way(tensor) or (count := tensor.numel()) <= _SAMPLED_RUNS * PIECE:
        return when_known(lambda found: found[0], scans.scan(locate([tensor])))
    with ports.unnoticed():
        largest = ports.send_number(vector_norm(run_of(tensor, 0, count), math.inf))
        sample = spread_runs(tensor, _SAMPLED_RUNS, PIECE)
    return when_known(_widened, scans.scan(locate([sample])), largest, count)


def _widened(summaries: Summaries, largest: float, count: int) -> TensorSummary:
    sample = summaries[0]
    nans, infs = max(sample.nan_count, math.isnan(largest)), max(sample.inf_count, math.isinf(largest))
    abs_max = largest if math.isfinite(largest) else sample.abs_max
    return sample._replace(size=count, abs_max=abs_max, nan_count=nans, inf_count=infs)


def share_outside(tensor: Tensor, low: float, high: float) -> Soon[float]:
    with ports.unnoticed():
        values = spread_runs(tensor, _SAMPLED_RUNS, PIECE).float()
        outside = vector_norm(values.clamp(low, high).sub_(values), 0)
        return ports.send_number(outside / len(values))


def fired(tensor: Tensor, units: int, inner: int) -> Later[Any]:
    """For each unit, whether it has a value other than zero."""
    with ports.unnoticed():
        rows = run_of(tensor, 0, tensor.numel()).view(-1, units, inner)
        return ports.send(vector_norm(rows, math.inf, (0, 2)) != 0)


def pick_values(tensors: list[Tensor], runs: int, length: int) -> Soon[list[Any]]:
    picks: dict[torch.device, dict[int, Tensor]] = {}
    with ports.unnoticed():
        for number, tensor in enumerate(tensors):
            picks.setdefault(tensor.device, {})[number] = spread_runs(tensor, runs, length)
        parcels = [ports.send_floats(torch.cat(list(group.values()))) for group in picks.values()]
    sizes = {number: len(values) for group in picks.values() for number, values in group.items()}

    def split(*arrived: Any) -> list[Any]:
        parts = dict(zip(sizes, np.split(np.concatenate(arrived), np.cumsum(list(sizes.values()))), strict=False))
        return [parts[number] for number in range(len(parts))]

    return when_known(split, *parcels)


def first_bytes(tensor: Tensor, size: int) -> Soon[bytes]:
    with ports.unnoticed():
        values = run_of(tensor, 0, min(size // tensor.element_size(), tensor.numel()) if tensor.is_contiguous() else 1)
        return when_known(np.ndarray.tobytes, ports.send(values.view(torch.uint8)))
