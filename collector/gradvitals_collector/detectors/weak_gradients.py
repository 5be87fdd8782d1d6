import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradvitals_collector.alignment import Mask
from gradvitals_collector.config import VanishingGradients
from gradvitals_collector.detectors.base import Finding, RunView, common_place, name_some
from gradvitals_collector.merge import MergedStep
from gradvitals_kernels.formats import COUNT, NORM, ZEROS, Table
from gradvitals_protocol.incidents import Kind, Severity
from gradvitals_protocol.messages import MISSING

_BATCH_STEPS, _WINDOW_STEPS = 10, 60
_HOLD_PER_REST, _LONGEST_HOLD_STEPS = 5, 1000
_FAR_BELOW_TOP = 1e-4
_CONVERGED = 1e-2  # of the strongest layer, against its highest
_IN_WARM_UP = 1e-4  # of the floor: a layer scale or a zero initialisation holds gradients down until the rate is up

_MISSING, _ZERO, _VANISHING = range(3)
# What is kept of each parameter. `length` and `since` have an entry for each of those three streaks.
_RECORD = np.dtype([("length", "i8", 3), ("since", "i8", 3), ("baseline", "f8"), ("level", "f8"), ("waking", "?")])


class WeakGradients:
    """Gradients that are missing, zero or vanishing for 30 steps. One cause often gives two of these, and one is told.

    Steps are judged ten at a time. Experts, and a model whose parameters have rested before, get longer. Only matrices
    count for zero and vanishing: a bias before a normalisation has no gradient in a healthy model.
    """

    def __init__(self) -> None:
        self._names: list[str] = []
        self._records = np.zeros(0, _RECORD)
        self._is_expert = np.zeros(0, bool)
        self._batch: list[tuple[int, Any, Mask, Table]] = []
        self._all_zero: list[tuple[int, bool]] = []  # of the last steps
        self._longest_rest = 0
        self._highest_top = self._last_top = self._highest_rate = 0.0

    def check(self, step: MergedStep, run: RunView) -> Iterator[Finding]:
        if step.is_non_finite or step.absent_ranks or run.is_paging(Kind.NON_FINITE):
            return
        if step.names is not self._names:
            self._rename(step.names)
        self._highest_rate = self._highest_rate or step.facts.learning_rate or 0
        self._batch.append((step.facts.step, step.states, step.unknown, step.summaries.table))
        if len(self._batch) < _BATCH_STEPS:
            return
        numbers, states, unknown, tables = map(np.array, zip(*self._batch, strict=True))
        self._batch = []
        present = (states >= 0) & ~unknown & (tables[..., COUNT] > 0)
        rms = np.where(present, tables[..., NORM] / np.sqrt(np.maximum(tables[..., COUNT] - tables[..., ZEROS], 1)), 0)
        is_matrix = step.alignment.is_matrix
        peak = np.where(is_matrix, rms.max(axis=0), 0)
        self._records["waking"] |= (self._records["baseline"] == 0) & present[0] & (rms[0] == 0)

        resting = self._is_expert & bool(peak[self._is_expert].any())
        config = run.config
        missing = self._held(_MISSING, (states == MISSING) & ~unknown, numbers, resting, config.missing_gradients.steps)
        is_zero, matrices = present & (rms == 0), present & is_matrix
        all_zero = matrices.any(axis=1) & ~(matrices & ~is_zero).any(axis=1)
        self._all_zero = [*self._all_zero, *zip(numbers.tolist(), all_zero.tolist(), strict=True)][-_WINDOW_STEPS:]
        zero_steps = [number for number, was in self._all_zero if was]
        zero = self._held(_ZERO, is_zero, numbers, resting, config.zero_gradients.steps, learns=not zero_steps)
        onsets = self._records["since"][:, _ZERO]
        zero &= np.isin(onsets, onsets[zero & is_matrix]) if zero.any() else False  # a vector only along with a matrix
        rate = step.facts.learning_rate or 0
        floor = min(run.samples.epsilon or math.inf, config.vanishing_gradients.rms)
        # A branch that is held down leaves the first layer's gradient alone, as a deep stack does not.
        if rate > self._highest_rate and peak[peak > 0][:1].sum() > floor:
            floor *= _IN_WARM_UP
        self._highest_rate = max(self._highest_rate, rate)
        vanishing = self._vanishing(present, rms, peak, numbers, floor, config.vanishing_gradients)
        yield from self._tell_missing(missing, run)
        if any(one.is_dead or (one.is_pinned and one.feeds_a_layer) for one in run.samples.outputs.values()):
            return
        weak = self._records["length"][:, _VANISHING] > 0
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

    def _rename(self, names: list[str]) -> None:
        if names != self._names:
            old = dict(zip(self._names, self._records, strict=True))
            blank = np.zeros(1, _RECORD)[0]
            self._records, self._batch = np.array([old.get(name, blank) for name in names], _RECORD), []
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
        length, since = self._records["length"][:, streak], self._records["since"][:, streak]
        if bad.any() or length.any():
            for number, row in zip(numbers, bad, strict=True):
                if learns and (rests := length[~row]).any():
                    self._longest_rest = max(self._longest_rest, int(rests.max()))
                since[length == 0] = number
                length[:] = (length + 1) * row
        return length

    def _vanishing(
        self, present: Mask, rms: Table, peak: Table, numbers: Any, floor: float, config: VanishingGradients
    ) -> Mask:
        """At the optimizer's epsilon, or collapsed against its past, while the strongest layer is not."""
        records, top = self._records, peak.max(initial=0)
        baseline, level = records["baseline"], records["level"]
        self._highest_top, self._last_top = max(self._highest_top, top), top or self._last_top
        records["waking"] &= peak <= floor  # it began at zero, as one half of a LoRA pair does
        left_behind = (peak <= _FAR_BELOW_TOP * top) & (not self._has_converged())
        never_trained = self._highest_top <= 100 * floor  # as against a loss that has been driven to zero
        at_floor = (rms <= floor) & (left_behind | never_trained) & ~records["waking"]
        known = baseline > 0
        common_fall = min((peak[known] / baseline[known]).max(initial=0), 1)
        low = (at_floor | (rms < config.fall * common_fall * baseline)) & present & (peak > 0)

        length = records["length"][:, _VANISHING]
        length[peak > 2 * level] = 0  # it is growing, as under a small layer scale
        level[length == 0] = peak[length == 0]
        healthy = (peak > 0) & ~low.any(axis=0)
        baseline[healthy] = (np.where(known, baseline, peak) ** 0.8 * peak**0.2)[healthy]
        return self._extend(_VANISHING, low, numbers) >= config.steps  # type: ignore[no-any-return]

    def _tell_missing(self, missing: Mask, run: RunView) -> Iterator[Finding]:
        """Parameters that lost their gradients at the same step have one cause."""
        onsets = self._records["since"][:, _MISSING]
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
        return int(self._records["since"][mask, streak].min())
