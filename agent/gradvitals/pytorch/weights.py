"""Reads a few values of the weights now and then: how far an update moves them, and which never move."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from gradvitals.pytorch.parameters import Parameters
from gradvitals_kernels.activations import load_sampling
from gradvitals_kernels.formats import COUNT, NORM, Table
from gradvitals_kernels.spans import locate
from gradvitals_kernels.summary import summarize_spans
from gradvitals_protocol.messages import Layout, Sample

_RUNS = 16  # of 64 values, from each parameter
_TURN = 32  # parameters in one sample
_LEFT_OUT = "no attached optimizer has them. Check the parameters that the optimizer was given, or freeze these"
_REPLACED = "the optimizer still holds the tensors that they replaced. Build it again after changing the model"
_NO_RATE = "their learning rate is 0. Check the schedule and the parameter groups"
_NO_EFFECT = "the updates change nothing. Check the learning rate, and whether the weights' dtype rounds them away"


class Weights:
    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._next = 0
        self._before: tuple[int, Layout, list[int], Table] | None = None
        self._digests: dict[int, int] = {}  # of those that might be stuck, by the tensor's id

    def before_update(self, step: int) -> None:
        """Called when the step before it has ended."""
        parameters = self._parameters
        first = self._next if self._next < len(parameters.tensors) else 0
        self._next = min(first + _TURN, len(parameters.tensors))
        turn = [i for i in range(first, self._next) if self._is_trained(i)]
        self._before = step, parameters.layout, turn, _pick(parameters.weights_at, turn)

    def after_update(self, sample: Sample, step: int, without_rate: list[Any]) -> None:
        parameters, before, self._before = self._parameters, self._before, None
        nothing_moved: bool | None = None
        if before is not None and before[:2] == (step, parameters.layout):
            turn, old = before[2:]
            if (new := _pick(parameters.weights_at, turn)).shape == old.shape:
                for position, moved, size in zip(turn, *load_sampling().compare_picks(old, new).tolist(), strict=True):
                    nothing_moved = not moved and nothing_moved is not False
                    # No change among a few of its values says little of a tensor, as of an embedding's rows.
                    if 0 < moved + size < math.inf and (moved or parameters.tensors[position].numel() <= old.shape[1]):
                        sample.updated.append(position)
                        sample.update_norms.append(moved)
                        sample.weight_norms.append(size)
        self._find_stuck(sample, parameters.positions_of(without_rate) if without_rate else [], bool(nothing_moved))

    def _find_stuck(self, sample: Sample, without_rate: list[int], nothing_moved: bool) -> None:
        """An optimizer that is not attached may be moving the parameters that seem to have none."""
        parameters = self._parameters
        suspects = range(len(parameters.tensors)) if nothing_moved else sorted({*parameters.orphans, *without_rate})
        if not suspects and not self._digests:
            return
        digests = self._digests_of([i for i in suspects if self._is_trained(i)])
        stuck = [i for i, digest in digests.items() if self._digests.get(id(parameters.tensors[i])) == digest]
        self._digests = {id(parameters.tensors[i]): digest for i, digest in digests.items()}
        if left_out := sorted(set(stuck).intersection(parameters.orphans)):
            sample.stuck, sample.stuck_because = left_out, _REPLACED if parameters.has_strays() else _LEFT_OUT
        elif still := sorted(set(stuck).intersection(without_rate)):
            sample.stuck, sample.stuck_because = still, _NO_RATE
        elif stuck and len(stuck) == len(digests):
            sample.stuck, sample.stuck_because = stuck, _NO_EFFECT

    def _digests_of(self, positions: list[int]) -> dict[int, int]:
        """Of those whose gradient is not zero. They are read whole, since an update may touch only a few rows."""
        weights, gradients = (
            summarize_spans(locate(map(read, positions))).table
            for read in (self._parameters.weights_at, self._parameters.gradient_at)
        )
        flowing = (gradients[:, NORM] > 0) & (weights[:, COUNT] > 0)
        return {i: hash(row.tobytes()) for i, row, flows in zip(positions, weights, flowing, strict=True) if flows}

    def _is_trained(self, position: int) -> bool:
        return self._parameters.tensors[position].requires_grad and self._parameters.layout.shapes[position] is not None


def _pick(read: Callable[[int], Any], positions: Sequence[int]) -> Table:
    spans = locate(map(read, positions))
    return load_sampling().pick_values(spans.rows, _RUNS)  # type: ignore[no-any-return]
