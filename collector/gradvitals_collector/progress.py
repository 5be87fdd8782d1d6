"""How far a run has come. What is a fault in a model that is stuck is normal in one that is done."""

import math

from gradvitals_collector.figures import Figures


class Progress:
    """Each share is the last finite figure over the first, or 1 where there is none."""

    def __init__(self) -> None:
        self.loss_share = self.norm_share = 1.0
        self._first_loss = self._first_norm = 0.0

    def observe(self, step: Figures) -> None:
        if (loss := step.facts.loss) is not None and math.isfinite(loss):
            self._first_loss = self._first_loss or abs(loss)
            self.loss_share = abs(loss) / self._first_loss if self._first_loss else 1.0
        if step.total is not None and math.isfinite(norm := step.total.norm):
            self._first_norm = self._first_norm or norm
            self.norm_share = norm / self._first_norm if self._first_norm else 1.0
