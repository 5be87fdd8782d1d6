"""Reads a few values of the weights now and then: how far an update moves them, and which never move."""

import math
from collections.abc import Callable, Sequence

from gradvitals.pytorch.parameters import Parameters
from gradvitals_kernels import Summaries
from gradvitals_kernels.activations import load_sampling, pick_values
from gradvitals_kernels.formats import COUNT, NORM, Table
from gradvitals_kernels.later import Soon, known_or, value_of, when_known
from gradvitals_kernels.spans import locate
from gradvitals_kernels.summary import summarize_spans
from gradvitals_protocol.messages import Layout, Sample

_RUNS = 16  # of 64 values, from each parameter
_TURN = 32  # parameters in one sample
_LEFT_OUT = "no attached optimizer has them. Check the parameters that the optimizer was given, or freeze these"
_REPLACED = "the optimizer still holds the tensors that they replaced. Build it again after changing the model"
_NO_RATE = "their learning rate is 0. Check the schedule and the parameter groups"
_NO_EFFECT = "the updates change nothing. Check the learning rate, and whether the weights' dtype rounds them away"

Moves = list[tuple[int, float, float, bool]]  # a position, the norms of its picks' change and size, and if they are all


class Weights:
    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._next = 0
        self._before: tuple[int, Layout, list[int], Soon[Table]] | None = None
        self._last_moves: Moves = []
        self._digests: dict[int, int] = {}  # of those that might be stuck, by the tensor's id

    def before_update(self, step: int) -> None:
        """Called when the step before it has ended."""
        parameters = self._parameters
        first = self._next if self._next < len(parameters.tensors) else 0
        self._next = min(first + _TURN, len(parameters.tensors))
        turn = [i for i in range(first, self._next) if self._is_trained(i)]
        self._before = step, parameters.layout, turn, self._pick(turn)

    def after_update(self, sample: Sample, step: int, groups_without_rate: list[int]) -> Callable[[Summaries], None]:
        """Reads the weights now. The function that it returns fills the sample, given the step's gradients."""
        parameters, before, self._before = self._parameters, self._before, None
        moves: Soon[Moves] = []
        if before is not None and before[:2] == (step, parameters.layout):
            turn, old = before[2:]
            moves = when_known(_compare, turn, [parameters.size_at(i) for i in turn], old, self._pick(turn))
        recent = known_or(moves, self._last_moves)
        nothing_moved = bool(recent) and not any(moved for _, moved, _, _ in recent)
        without_rate = parameters.positions_in_groups(groups_without_rate) if groups_without_rate else []
        find_stuck = self._look_for_stuck(without_rate, nothing_moved)

        def fill(gradients: Summaries) -> None:
            self._last_moves = value_of(moves)
            for position, moved, size, is_whole in self._last_moves:
                # No change among a few of its values says little of a tensor, as of an embedding's rows.
                if 0 < moved + size < math.inf and (moved or is_whole):
                    sample.updated.append(position)
                    sample.update_norms.append(moved)
                    sample.weight_norms.append(size)
            sample.stuck, sample.stuck_because = find_stuck(gradients)

        return fill

    def _look_for_stuck(
        self, without_rate: list[int], nothing_moved: bool
    ) -> Callable[[Summaries], tuple[list[int], str | None]]:
        """The suspects are read whole, since an update may touch only a few rows.

        An optimizer that is not attached may be moving the parameters that seem to have none.
        """
        parameters, orphans = self._parameters, self._parameters.orphans
        suspects = range(len(parameters.tensors)) if nothing_moved else sorted({*orphans, *without_rate})
        ids = {i: id(parameters.tensors[i]) for i in suspects if self._is_trained(i)}
        reads = (parameters.weights_at, parameters.gradient_at) if ids else ()
        soon = [summarize_spans(locate(map(read, ids))) for read in reads]
        why_left_out = _REPLACED if orphans and parameters.has_strays() else _LEFT_OUT

        def find(gradients: Summaries) -> tuple[list[int], str | None]:
            digests = _digests_of(list(ids), gradients, *map(value_of, soon)) if ids else {}
            stuck = [i for i, digest in digests.items() if self._digests.get(ids[i]) == digest]
            self._digests = {ids[i]: digest for i, digest in digests.items()}
            if left_out := sorted(set(stuck).intersection(orphans)):
                return left_out, why_left_out
            if still := sorted(set(stuck).intersection(without_rate)):
                return still, _NO_RATE
            return (stuck, _NO_EFFECT) if stuck and len(stuck) == len(digests) else ([], None)

        return find

    def _is_trained(self, position: int) -> bool:
        return self._parameters.tensors[position].requires_grad and self._parameters.layout.shapes[position] is not None

    def _pick(self, positions: Sequence[int]) -> Soon[Table]:
        return pick_values(locate(map(self._parameters.weights_at, positions)), _RUNS)


def _compare(positions: list[int], sizes: list[int], old: Table, new: Table) -> Moves:
    if new.shape != old.shape:
        return []
    moved, norms = load_sampling().compare_picks(old, new).tolist()
    return list(zip(positions, moved, norms, [size <= old.shape[1] for size in sizes], strict=True))


def _digests_of(positions: list[int], reported: Summaries, weights: Summaries, left: Summaries) -> dict[int, int]:
    """Of those whose gradient is not zero. An update may clear a gradient, and a step may not report one."""
    flowing = ((reported.table[positions, NORM] > 0) | (left.table[:, NORM] > 0)) & (weights.table[:, COUNT] > 0)
    return {i: hash(row.tobytes()) for i, row, flows in zip(positions, weights.table, flowing, strict=True) if flows}
