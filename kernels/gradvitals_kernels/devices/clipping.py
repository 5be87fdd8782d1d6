"""Clipping where the norm stays on a device: its threshold, and the rewrite."""

import math
import operator

import torch
from torch import Tensor

from gradvitals_kernels.devices import ports, scans
from gradvitals_kernels.spans import locate
from gradvitals_kernels.statistics import HISTORY, NORMS_BEFORE_THRESHOLD


class Threshold:
    """`GradientStatistics.adaptive_threshold`, with no value read, and infinite in place of 0."""

    def __init__(self, like: Tensor) -> None:
        with torch.inference_mode(False):  # or it could be written only in that mode
            self._history = torch.full([HISTORY], math.nan, dtype=like.dtype, device=like.device)

    def value(self) -> Tensor:
        count = (self._history == self._history).sum(0, keepdim=True)
        middle = torch.cat([count - 1, count]).clamp(min=0) // 2
        twice_median = self._history.sort().values.gather(0, middle).sum()  # NaN sorts last
        return twice_median.masked_fill((count[0] < NORMS_BEFORE_THRESHOLD) | (twice_median == 0), math.inf)

    def update(self, norm: Tensor) -> None:
        moved_on = torch.cat([self._history[1:], norm[None]])
        self._history.copy_(torch.where(norm.isfinite(), moved_on, self._history))


def multiply(tensors: list[Tensor], factor: Tensor) -> None:
    """In place. The fused kernel touches no memory if the factor is 1."""
    for (device, dtype), group in ports.by_device_and_dtype(tensors).items():
        if scans.fused_way(group[0]) and not ports.is_capturing():
            from gradvitals_kernels.devices import fused

            spans = locate(group)
            if spans.remote and not spans.errors and all(map(operator.is_, spans.owners, group)):  # none is a copy
                fused.multiply(spans.remote_rows, factor.to(device, torch.float32))
                continue
        # torch has one launch for many tensors only if the factor has their dtype, and float16 would flush a small one.
        for part in [factor.sqrt()] * 2 if dtype is torch.float16 else [factor]:
            ports.multiply_each(group, part.to(device, dtype))
