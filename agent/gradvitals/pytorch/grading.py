"""Whether a tensor holds a NaN or an Inf."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from gradvitals.pytorch import internals
from gradvitals_kernels.activations import load_sampling, view_of
from gradvitals_kernels.formats import FINITE, HAS_INF, HAS_NAN
from gradvitals_kernels.later import wait_for
from gradvitals_kernels.spans import locate
from gradvitals_kernels.summary import summarize_spans


def plain(value: Any) -> Tensor | None:
    """The tensor that holds this rank's values, unless they are still on their way."""
    value = internals.settled_part(value) if internals.is_dtensor(value) else value
    return value if type(value) in (Tensor, torch.nn.Parameter) else None


def grade(value: Any, *, may_wait: bool = False) -> int:
    """What cannot be read is FINITE. An accelerator's tensor is read only if the caller may wait for it."""
    if (tensor := plain(value)) is None:
        return FINITE
    if view := view_of(tensor):
        return load_sampling().grade_all(*view[:3])  # type: ignore[no-any-return]
    if not (tensor.is_floating_point() or tensor.is_complex()) or not (tensor.is_cpu or may_wait):
        return FINITE
    with internals.no_dispatch_modes():
        found = wait_for(summarize_spans(locate([tensor])))[0]
    return HAS_NAN if found.nan_count else HAS_INF if found.inf_count else FINITE


def is_mask(tensor: Any, found: int) -> bool:
    """Infinities that take no gradient were put there on purpose."""
    return found == HAS_INF and not tensor.requires_grad


def tensors_in(value: Any, depth: int = 3) -> Iterator[Any]:
    if isinstance(value, Tensor):
        yield value
    elif depth and isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item, depth - 1)
