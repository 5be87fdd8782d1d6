"""Rolling statistics of the global gradient norm."""

import math
import statistics
from collections import deque
from typing import Any

import numpy as np

from gradvitals_kernels.formats import Table

_MOMENTUM = 0.95
HISTORY = 100
_NORMS_THAT_MATTER = 1000
NORMS_BEFORE_THRESHOLD = 20


class GradientStatistics:
    """A non-finite norm shows in `current_norm` and counts as an update, and stays out of everything else."""

    FIELDS = (
        "current_norm",
        "avg_norm",
        "std_norm",
        "norm_history",
        "total_updates",
        "clip_count",
        "adaptive_threshold",
    )

    def __init__(self) -> None:
        self.current_norm = 0.0
        self.avg_norm = 0.0
        self.total_updates = 0
        self.clip_count = 0
        self._history: deque[float] = deque(maxlen=HISTORY)

    def update(self, norm: float, *, clipped: bool = False) -> None:
        """Takes a step's norm from before clipping, and whether clipping then shrank the gradient."""
        norm = float(norm)
        if norm < 0:
            raise ValueError(f"a norm cannot be negative, got {norm}")
        self.current_norm = norm
        self.total_updates += 1
        if math.isfinite(norm):
            self.clip_count += bool(clipped)
            self.avg_norm = self.avg_norm + (1 - _MOMENTUM) * (norm - self.avg_norm) if self._history else norm
            self._history.append(norm)

    def extend(self, norms: Table) -> None:
        """As `update` for each norm. All but the last thousand finite ones would leave no trace but their count."""
        finite = np.flatnonzero(np.isfinite(norms))
        kept = norms[np.union1d(finite[-_NORMS_THAT_MATTER:], np.arange(len(norms))[-1:])]
        self.total_updates += len(norms) - len(kept)
        for norm in kept.tolist():
            self.update(norm)

    @property
    def norm_history(self) -> list[float]:
        """The last 100 finite norms, oldest first."""
        return list(self._history)

    @property
    def std_norm(self) -> float:
        """The sample standard deviation of the history."""
        return statistics.stdev(self._history) if len(self._history) > 1 else 0.0

    @property
    def adaptive_threshold(self) -> float:
        """Twice the median of the history; infinite before 20 norms. To judge a step, read it before the update."""
        return 2 * statistics.median(self._history) if len(self._history) >= NORMS_BEFORE_THRESHOLD else math.inf

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.FIELDS}

    def __repr__(self) -> str:
        fields = (f"{name}={getattr(self, name)}" for name in self.FIELDS if name != "norm_history")
        return f"GradientStatistics({', '.join(fields)})"
