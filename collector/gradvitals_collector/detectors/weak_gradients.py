import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradvitals_collector.alignment import Mask
from gradvitals_collector.config import Config, VanishingGradients
from gradvitals_collector.detectors.base import Finding, RunView, common_place, name_some
from gradvitals_collector.figures import Figures
from gradvitals_kernels.formats import Table
from gradvitals_kernels.trends import IS_MISSING, mark_vanishing, rms_of_rows
from gradvitals_protocol.incidents import Kind, Severity
from gradvitals_protocol.messages import MISSING

_BATCH_STEPS, _WINDOW_STEPS = 10, 60
_HOLD_PER_REST, _LONGEST_HOLD_STEPS = 5, 1000
_FAR_BELOW_TOP = 1e-4
_CONVERGED = 1e-2  # of the strongest layer, against its highest
_IN_WARM_UP = 1e-4  # of the floor: a layer scale or a zero initialisation holds gradients down until the rate is up

_MISSING, _ZERO, _VANISHING = range(3)


class WeakGradients:
    """Gradients that are missing, zero or vanishing for 30 steps. One cause often gives two of these, and one is told.

    Steps are judged ten at a time. Experts, and a model whose parameters have rested before, get longer. Only matrices
    count for zero and vanishing: a bias before a normalisation has no gradient in a healthy model.
    """

    def __init__(self) -> None:
        self._names: list[str] = []
        self._lengths, self._onsets = np.zeros((2, 3, 0), np.int64)  # of each parameter's three streaks
        self._baseline, self._level = np.zeros((2, 0))
        self._waking, self._is_expert = np.zeros((2, 0), bool)
        self._batch = np.zeros((_BATCH_STEPS, 0))  # as `rms_of_rows` gives them
        self._numbers: list[int] = []  # of the batch's steps
        self._all_zero: list[int] = []  # for each of the last steps, its number if it was, or else -1
        self._longest_rest = 0
        self._highest_top = self._last_top = self._highest_rate = 0.0

    def check(self, step: Figures, run: RunView) -> Iterator[Finding]:
        if step.is_non_finite or step.is_thin or step.absent_ranks or run.is_paging(Kind.NON_FINITE):
            return
        if step.names is not self._names:
            self._rename(step.names)
        self._highest_rate = self._highest_rate or step.facts.learning_rate or 0
        rms_of_rows(step.summaries.table, step.states, step.unknown, MISSING, self._batch[len(self._numbers)])
        self._numbers.append(step.facts.step)
        if len(self._numbers) == _BATCH_STEPS:
            numbers, self._numbers = self._numbers, []
            yield from self._judge(numbers, step, run)

    def _judge(self, numbers: list[int], step: Figures, run: RunView) -> Iterator[Finding]:
        rms, is_matrix, config = self._batch, step.is_matrix, run.config
        peak = np.maximum(rms.max(axis=0), 0) * is_matrix
        if rms.min(initial=1) > 0 and not np.count_nonzero(
            self._lengths[:_VANISHING]
        ):  # as nearly always, and it saves much
            missing = zero = np.zeros(len(peak), bool)
            self._all_zero = (self._all_zero + [-1] * len(numbers))[-_WINDOW_STEPS:]
        else:
            missing, zero = self._missing_and_zero(numbers, peak, is_matrix, config)
        zero_steps = [number for number in self._all_zero if number >= 0]
        rate = step.facts.learning_rate or 0
        floor = min(run.samples.epsilon or math.inf, config.vanishing_gradients.rms)
        # A branch that is held down leaves the first layer's gradient alone, as a deep stack does not.
        if rate > self._highest_rate and peak[peak > 0][:1].sum() > floor:
            floor *= _IN_WARM_UP
        self._highest_rate = max(self._highest_rate, rate)
        vanishing = self._vanishing(peak, numbers, floor, config.vanishing_gradients)
        if not (zero_steps or np.count_nonzero(self._lengths)):
            return
        yield from self._tell_missing(missing, run)
        if run.samples.dead or run.samples.pinned:
            return
        weak = self._lengths[_VANISHING] > 0
        if vanishing.any():
            yield self._tell_vanishing(weak, zero, peak)
        elif len(zero_steps) >= config.zero_gradients.steps and run.progress.loss_share > _CONVERGED:
            text = (
                f"every matrix's gradient has been exactly zero on {len(zero_steps)} of the last {len(self._all_zero)} "
                "steps. Check for units that have died, a clamp or a rounding, and a loss with nothing left to count."
            )
            yield Finding(
                Kind.ZERO_GRADIENTS, Severity.WARNING, zero_steps[0], text, common_place(self._named(is_matrix))
            )
        elif zero.any() and not weak.any() and (peak.any() or not self._has_converged()):
            names = self._named(zero)
            text = (
                f"since this step, the gradient of {name_some(names)} has been exactly zero. Check for a weight or a "
                "mask that multiplies it by zero, a clamp or a rounding, and a loss that has nothing left to count."
            )
            yield Finding(Kind.ZERO_GRADIENTS, Severity.WARNING, self._since(_ZERO, zero), text, common_place(names))

    def _missing_and_zero(self, numbers: list[int], peak: Table, is_matrix: Mask, config: Config) -> tuple[Mask, Mask]:
        is_zero, matrices = self._batch == 0, (self._batch >= 0) & is_matrix
        self._waking |= (self._baseline == 0) & is_zero[0]
        resting = self._is_expert & bool(peak[self._is_expert].any())
        missing = self._held(_MISSING, self._batch == IS_MISSING, numbers, resting, config.missing_gradients.steps)
        all_zero = matrices.any(axis=1) & ~(matrices & ~is_zero).any(axis=1)
        self._all_zero = (self._all_zero + np.where(all_zero, numbers, -1).tolist())[-_WINDOW_STEPS:]
        learns = max(self._all_zero) < 0
        zero = self._held(_ZERO, is_zero, numbers, resting, config.zero_gradients.steps, learns=learns)
        onsets = self._onsets[_ZERO]
        zero &= np.isin(onsets, onsets[zero & is_matrix]) if zero.any() else False  # a vector only along with a matrix
        return missing, zero

    def _rename(self, names: list[str]) -> None:
        if names != self._names:
            old = {name: i for i, name in enumerate(self._names)}
            places = [old.get(name, len(old)) for name in names]
            arrays: tuple[Any, ...] = self._lengths, self._onsets, self._baseline, self._level, self._waking
            arrays = tuple(np.insert(array, len(old), 0, axis=-1).take(places, axis=-1) for array in arrays)
            self._lengths, self._onsets, self._baseline, self._level, self._waking = arrays
            self._batch, self._numbers = np.zeros((_BATCH_STEPS, len(names))), []
            self._is_expert = np.array(["expert" in name.lower() for name in names], bool)
        self._names = names

    def _has_converged(self) -> bool:
        return self._last_top < _CONVERGED * self._highest_top

    def _held(self, streak: int, bad: Mask, numbers: Any, resting: Mask, steps: int, *, learns: bool = True) -> Mask:
        hold = max(steps, min(_HOLD_PER_REST * self._longest_rest, _LONGEST_HOLD_STEPS))
        lengths = self._extend(streak, bad, numbers, learns=learns)
        return np.asarray(lengths >= np.where(resting, max(hold, _LONGEST_HOLD_STEPS), hold))

    def _extend(self, streak: int, bad: Mask, numbers: Any, *, learns: bool = False) -> Any:
        """Takes a row of `bad` for each step, and returns each parameter's count of bad steps in a row."""
        length, since = self._lengths[streak], self._onsets[streak]
        if np.count_nonzero(bad) or np.count_nonzero(length):
            for number, row in zip(numbers, bad, strict=True):
                if learns and (rests := length[~row]).any():
                    self._longest_rest = max(self._longest_rest, int(rests.max()))
                since[length == 0] = number
                length[:] = (length + 1) * row
        return length

    def _vanishing(self, peak: Table, numbers: Any, floor: float, config: VanishingGradients) -> Mask:
        """At the optimizer's epsilon, or collapsed against its past, while the strongest layer is not."""
        top, low = float(peak.max(initial=0)), np.empty(self._batch.shape, bool)
        self._highest_top, self._last_top = max(self._highest_top, top), top or self._last_top
        never_trained = self._highest_top <= 100 * floor  # as against a loss that has been driven to zero
        behind = math.inf if never_trained else -1.0 if self._has_converged() else _FAR_BELOW_TOP * top
        records = self._baseline, self._level, self._waking, self._lengths[_VANISHING]
        mark_vanishing(self._batch, peak, *records, floor, behind, config.fall, low)
        return self._extend(_VANISHING, low, numbers) >= config.steps  # type: ignore[no-any-return]

    def _tell_missing(self, missing: Mask, run: RunView) -> Iterator[Finding]:
        """Parameters that lost their gradients at the same step have one cause."""
        onsets = self._onsets[_MISSING]
        if run.is_open(Kind.NOT_OPTIMIZED):  # it tells of the tensors that only the optimizer still has
            missing = missing & np.array([not name.startswith("param_groups.") for name in self._names], bool)
        for onset in np.unique(onsets[missing])[:4].tolist():
            names = self._named(missing & (onsets == onset))
            text = (
                f"since this step, no gradient has reached {name_some(names)}. Check for `detach`, `no_grad`, or "
                "reentrant checkpointing of inputs that need no gradient; freeze what forward does not use."
            )
            yield Finding(Kind.MISSING_GRADIENTS, Severity.WARNING, onset, text, common_place(names), cause=onset)

    def _tell_vanishing(self, vanishing: Mask, zero: Mask, peak: Table) -> Finding:
        names, weakest = self._named(vanishing | zero), np.where(vanishing, peak, np.inf).argmin()
        text = (
            f"since this step, the gradient of {name_some(names)} has been too small to train with: its RMS is "
            f"{peak[weakest]:.2g} in {self._names[weakest]}, against {peak.max():.2g} in the strongest layer. Check "
            "the initialisation, and for a deep stack with no residual connections or normalisation."
        )
        since = self._since(_VANISHING, vanishing)
        return Finding(Kind.VANISHING_GRADIENTS, Severity.WARNING, since, text, common_place(names))

    def _named(self, mask: Mask) -> list[str]:
        return [self._names[i] for i in np.flatnonzero(mask)]

    def _since(self, streak: int, mask: Mask) -> int:
        return int(self._onsets[streak, mask].min())
