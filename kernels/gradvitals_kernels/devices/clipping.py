"""Clipping where the norm stays on a device: its threshold, and the rewrite."""

import math
import operator

import torch
from torch import Tensor

from gradvitals_kernels.devices import ports, scans
from gradvitals_kernels.spans import locate
from gradvitals_kernels.statistics import HISTORY, NORMS_BEFORE_THRESHOLD


class Threshold:
    """`GradientStatistics.adaptive_threshold`, with no value read."""

    def __init__(self, like: Tensor) -> None:
        self._history = like.new_full([HISTORY], math.nan)

    def value(self) -> Tensor:
        count = (self._history == self._history).sum(0, keepdim=True)
        middle = torch.cat([count - 1, count]).clamp(min=0) // 2
        twice_median = self._history.sort().values.gather(0, middle).sum()  # NaN sorts last
        return twice_median.masked_fill(count[0] < NORMS_BEFORE_THRESHOLD, math.inf)

    def update(self, norm: Tensor) -> None:
        moved_on = torch.cat([self._history[1:], norm[None]])
        self._history.copy_(torch.where(norm.isfinite(), moved_on, self._history))


def multiply(tensors: list[Tensor], factor: Tensor) -> None:
    """In place. The fused kernel touches no memory if the factor is 1."""
    for (device, _), group in ports.by_device_and_dtype(tensors).items():
        here = factor.to(device, torch.promote_types(group[0].dtype, torch.float32).to_real())
        if scans.fused_way(group[0]) and not ports.is_capturing():
            from gradvitals_kernels.devices import fused

            spans = locate(group)
            if spans.remote and not spans.errors and all(map(operator.is_, spans.owners, group)):  # none is a copy
                fused.multiply(spans.remote_rows, here)
                continue
        ports.multiply_each(group, here)
