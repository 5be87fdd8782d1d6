"""Counts of vanishing and exploding steps, with bounded histories."""

import logging
import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from gradvitals_kernels.callbacks import Callback, TrainingState
from gradvitals_kernels.formats import Table
from gradvitals_kernels.summary import TensorSummary, summarize

_HISTORY = 1000
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GradientSummary:
    total_batches: int
    average_norm: float  # of every finite norm so far
    vanishing_count: int
    exploding_count: int


class GradientMonitor(Callback):
    """Tracks the global norm, mean and std of each batch's gradients. Its counts are figures, not alerts."""

    def __init__(
        self, log_frequency: int = 10, vanishing_threshold: float = 1e-7, exploding_threshold: float = 100.0
    ) -> None:
        if not log_frequency >= 1:
            raise ValueError(f"log_frequency must be at least 1, got {log_frequency!r}")
        if not 0 <= vanishing_threshold <= exploding_threshold:
            raise ValueError(
                "expected 0 <= vanishing_threshold <= exploding_threshold, "
                f"got {vanishing_threshold!r} and {exploding_threshold!r}"
            )
        self.log_frequency = log_frequency
        self.vanishing_threshold = vanishing_threshold
        self.exploding_threshold = exploding_threshold
        self.gradient_norms: deque[float] = deque(maxlen=_HISTORY)
        self.gradient_means: deque[float] = deque(maxlen=_HISTORY)
        self.gradient_stds: deque[float] = deque(maxlen=_HISTORY)
        self.vanishing_count = 0
        self.exploding_count = 0
        self._batches = 0
        self._finite_batches = 0
        self._average_norm = 0.0

    def on_batch_end(self, batch: int, state: TrainingState) -> None:
        """A batch with no gradients is not counted."""
        gradients = state.gradients.values() if isinstance(state.gradients, Mapping) else state.gradients
        if present := [gradient for gradient in gradients if gradient is not None]:
            self.record(summarize(present).total())

    def on_train_end(self, state: TrainingState) -> None:
        _log.info("%s", self.summary())

    def record(self, total: TensorSummary) -> None:
        """Takes a batch whose gradients are already summarised."""
        self._batches += 1
        self.gradient_norms.append(total.norm)
        self.gradient_means.append(total.mean)
        self.gradient_stds.append(total.std)
        finite = math.isfinite(total.norm)
        if finite:
            self._finite_batches += 1
            self._average_norm += (total.norm - self._average_norm) / self._finite_batches
        self.vanishing_count += total.norm < self.vanishing_threshold
        self.exploding_count += not finite or total.norm > self.exploding_threshold
        if self._batches % self.log_frequency == 0:
            _log.info("batch %d: gradient norm %g, mean %g, std %g", self._batches, total.norm, total.mean, total.std)

    def record_norms(self, norms: Table) -> None:
        """Takes batches of which only the norms are known."""
        finite = norms[np.isfinite(norms)]
        self._batches, self._finite_batches = self._batches + len(norms), self._finite_batches + len(finite)
        self._average_norm += float(((finite - self._average_norm) / max(self._finite_batches, 1)).sum())
        self.gradient_norms.extend(norms[-_HISTORY:].tolist())
        self.vanishing_count += int((finite < self.vanishing_threshold).sum())
        self.exploding_count += len(norms) - int((finite <= self.exploding_threshold).sum())

    def summary(self) -> GradientSummary:
        return GradientSummary(self._batches, self._average_norm, self.vanishing_count, self.exploding_count)
