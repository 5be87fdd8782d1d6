"""Reads a few values of the weights now and then: how far an update moves them, and which never move."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from gradvitals.pytorch.parameters import Parameters
from gradvitals_kernels.activations import load_sampling
from gradvitals_kernels.formats import Table
from gradvitals_kernels.spans import locate
from gradvitals_protocol.messages import Layout, Sample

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
        if before is not None and before[:2] == (step, parameters.layout):
            turn, old = before[2:]
            if (new := _pick(parameters.weights_at, turn)).shape == old.shape:
                for position, moved, size in zip(turn, *load_sampling().compare_picks(old, new).tolist(), strict=True):
                    if 0 < moved + size < math.inf:
                        sample.updated.append(position)
                        sample.update_norms.append(moved)
                        sample.weight_norms.append(size)
        self._find_stuck(sample, parameters.positions_of(without_rate) if without_rate else [])

    def _find_stuck(self, sample: Sample, without_rate: list[int]) -> None:
        """An optimizer that is not attached may be moving the parameters that seem to have none."""
        parameters = self._parameters
        nothing_moved = bool(sample.updated) and not any(sample.update_norms)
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
        """Only of those that have a gradient among the values that are picked."""
        parameters = self._parameters
        digests: dict[int, int] = {}
        dense = [i for i in positions if (g := parameters.gradient_at(i)) is not None and not g.is_sparse]
        for start in range(0, len(dense), _TURN):
            turn = dense[start : start + _TURN]
            weights, flows = _pick(parameters.weights_at, turn), _pick(parameters.gradient_at, turn)
            digests |= {i: hash(row.tobytes()) for i, row, flow in zip(turn, weights, flows, strict=True) if flow.any()}
        return digests

    def _is_trained(self, position: int) -> bool:
        return self._parameters.tensors[position].requires_grad and self._parameters.layout.shapes[position] is not None


def _pick(read: Callable[[int], Any], positions: Sequence[int]) -> Table:
    spans = locate(map(read, positions))
    return load_sampling().pick_values(spans.rows)  # type: ignore[no-any-return]
