"""`monitor.clip_grad_norm_`: clips from the step's one scan, and rewrites the gradients only if it must.

It does the loop's own work, so it is right whatever has become of the monitoring, and its errors do reach the loop.
"""

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from gradvitals.pytorch import internals, patches
from gradvitals.pytorch.capture import Capture
from gradvitals.pytorch.clips import TORCH_EPSILON
from gradvitals.pytorch.edits import Shot
from gradvitals_kernels import GradientStatistics, Summaries
from gradvitals_kernels.devices import clipping, ports
from gradvitals_kernels.later import Later
from gradvitals_kernels.spans import locate
from gradvitals_kernels.summary import norm_on_host

Limit = float | Tensor | Literal["adaptive"]
Figure = float | Tensor  # a tensor only if it is on a device
Scan = tuple[list[Tensor], Shot]  # with the parameters that it has a row for


def check_limit(max_norm: object) -> None:
    if isinstance(max_norm, Tensor | numbers.Real) and not isinstance(max_norm, bool):
        if not isinstance(max_norm, Tensor) and not float(max_norm) >= 0:
            raise ValueError(f"max_norm must be 0 or more, got {max_norm!r}")
    elif not (isinstance(max_norm, str) and max_norm == "adaptive"):
        hint = (
            "; pass the parameters as `parameters=`"
            if isinstance(max_norm, Iterable) and type(max_norm) is not str
            else ""
        )
        raise TypeError(f"max_norm must be a number or 'adaptive', got {type(max_norm).__name__}{hint}")


class Clipper:
    """For one set of parameters, whose norms it remembers."""

    def __init__(self) -> None:
        self._statistics = GradientStatistics()
        self._far_threshold: clipping.Threshold | None = None

    def clip(
        self, parameters: list[Tensor], captures: Sequence[Capture], max_norm: Limit, must_be_finite: bool
    ) -> Tensor:
        held: list[Any] = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
        if not held:
            return torch.tensor(0.0)
        scans = [scan for capture in captures if (scan := patches.enter(capture.scan_for_clip, parameters))]
        gradients, norm = _local_gradients_and_norm(parameters, held, scans)
        if must_be_finite and not math.isfinite(norm):
            raise RuntimeError(f"the gradients' norm is {float(norm)}, so it cannot be clipped (error_if_nonfinite)")
        limit = self._limit(max_norm, norm)
        for capture in captures:
            patches.enter(capture.before_clip_by_norm, parameters, limit, norm)
        if isinstance(norm, Tensor):
            clipping.multiply(gradients, (limit / (norm + TORCH_EPSILON)).clamp(max=1))
        elif not (factor := float(limit) / (norm + TORCH_EPSILON)) >= 1:  # a NaN spreads, as it does in torch
            _multiply_on_host(gradients, factor)
        for capture in captures:
            patches.enter(capture.after_clip)
        return _as_result(norm, held[0])

    def _limit(self, max_norm: Limit, norm: Figure) -> Figure:
        """An adaptive one is from before this norm, so that a spike does not raise its own. It is never 0."""
        if not isinstance(norm, Tensor):
            limit = (self._statistics.adaptive_threshold or math.inf) if isinstance(max_norm, str) else float(max_norm)
            self._statistics.update(norm)
            return limit
        far = self._far_threshold = self._far_threshold or clipping.Threshold(norm)
        far_limit = far.value() if isinstance(max_norm, str) else max_norm
        far.update(norm)
        return far_limit.reshape(()) if isinstance(far_limit, Tensor) else far_limit


def _multiply_on_host(gradients: list[Tensor], factor: float) -> None:
    if min(map(Tensor.element_size, gradients)) > 2:
        ports.multiply_each(gradients, factor)
    else:  # that would round the factor to 16 bits
        for gradient in gradients:
            gradient.mul_(factor)


def _local_gradients_and_norm(
    parameters: list[Tensor], gradients: list[Any], scans: list[Scan]
) -> tuple[list[Tensor], Figure]:
    """Shards are added up by one all-reduce for each way that they are spread. Anything else counts once."""
    is_plain = set(map(type, gradients)) == {Tensor}
    if is_plain and scans and scans[0][0] is parameters:  # the usual case, with no more work for each tensor
        shot = scans[0][1]
        if len(parameters) - len(shot.unread) == len(gradients) and (norms := _from_scan(shot, None)):
            return gradients, _combined(norms)
    holders = [parameter for parameter in parameters if parameter.grad is not None]
    if is_plain:
        return gradients, _norm_of(holders, gradients, scans)
    groups: dict[Any, list[int]] = {}
    for i, gradient in enumerate(gradients):
        groups.setdefault(_spread_of(gradient), []).append(i)
    local = [internals.local_part(gradient) if internals.is_dtensor(gradient) else gradient for gradient in gradients]
    norms = []
    for spread, members in groups.items():
        if spread == "partial":  # the terms must be added before they are squared
            norms.append(_norm_of([], [gradients[i].full_tensor() for i in members], []))
        else:
            norm = _norm_of([holders[i] for i in members], [local[i] for i in members], scans)
            if not isinstance(norm, Tensor) and not (shard := local[members[0]]).is_cpu:  # its shards are all empty
                norm = shard.new_zeros([], dtype=ports.widest_dtype(shard.device))
            norms.append(norm if spread is None else _over_shards(norm, *spread))
    return local, _combined(norms)


def _spread_of(gradient: Any) -> Any:
    if not internals.is_dtensor(gradient):
        return None
    if any(placement.is_partial() for placement in gradient.placements):
        return "partial"
    return gradient.device_mesh, tuple(not placement.is_replicate() for placement in gradient.placements)


def _over_shards(norm: Figure, mesh: Any, is_split: tuple[bool, ...]) -> Figure:
    from torch.distributed.tensor import DTensor, Partial, Replicate

    own = norm if isinstance(norm, Tensor) else torch.full([], norm, dtype=torch.float64, device="cpu")
    placements = [Partial() if split else Replicate() for split in is_split]
    total = DTensor.from_local(own.square(), mesh, placements).full_tensor().sqrt()
    return total if isinstance(norm, Tensor) else total.item()


def _norm_of(holders: list[Tensor], gradients: list[Tensor], scans: list[Scan]) -> Figure:
    """Reads only the gradients that no scan has."""
    norms: list[Figure] = []
    unread = set(map(id, holders))
    for tensors, shot in scans:
        read = [i for i, tensor in enumerate(tensors) if id(tensor) in unread and i not in shot.unread]
        if found := _from_scan(shot, None if len(read) == len(tensors) - len(shot.unread) else read):
            norms += found
            unread.difference_update(id(tensors[i]) for i in read)
    if holders and not unread:
        return _combined(norms)
    rest = [g for p, g in zip(holders, gradients, strict=True) if id(p) in unread] if holders else gradients
    spans = locate(rest)
    norms.append(norm_on_host(spans))
    norms += [torch.stack(group).square().sum().sqrt() for group in ports.wide_norms(list(spans.remote.values()))]
    return _combined(norms + [torch.linalg.vector_norm(rest[i]) for i in spans.errors])


def _from_scan(shot: Shot, rows: list[int] | None) -> list[Figure]:
    """Norms that make up that of these rows, or of all. Empty if they cannot be had without waiting."""
    if isinstance(shot.soon, Later):
        return [squares.sum().sqrt() for squares in shot.far_squares] if rows is None else []
    summaries = shot.reading.summaries
    return [(summaries if rows is None else Summaries(summaries.table[rows])).total().norm]


def _combined(norms: list[Figure]) -> Figure:
    """NaN wins over Inf, which it does not in `hypot`."""
    if len(norms) == 1 and type(norms[0]) is float:
        return norms[0]
    near = [float(norm) for norm in norms if not isinstance(norm, Tensor) or norm.is_cpu]
    far = [norm for norm in norms if isinstance(norm, Tensor) and not norm.is_cpu]
    total = math.nan if any(map(math.isnan, near)) else math.hypot(*near)
    if not far:
        return total
    if len(far) == 1 and total == 0:
        return far[0]
    return (torch.stack([norm.to(far[0]) for norm in far]).square().sum() + total * total).sqrt()


def _as_result(norm: Figure, first: Any) -> Tensor:
    """Where torch's would be, and in at least float32."""
    dtype = torch.float64 if first.dtype in (torch.float64, torch.complex128) else torch.float32
    if isinstance(norm, Tensor):
        result = norm.to(first.device, dtype)
    else:
        result = torch.scalar_tensor(norm, dtype=torch.float64, device=first.device).to(dtype)
    return type(first).from_local(result, first.device_mesh) if internals.is_dtensor(first) else result
