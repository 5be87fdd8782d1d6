"""The model as at most 64 layers: their norms now, their recent peaks, and their peaks over the whole run."""

import itertools
import math
import re
from collections import deque

import numpy as np

from gradvitals_collector.figures import Figures
from gradvitals_kernels.formats import Table
from gradvitals_kernels.trends import norms_of_groups

MOST_LAYERS, MOST_COLUMNS = 64, 128
PEAK_WINDOW_S, _PEAK_BUCKETS = 120.0, 4  # twice Prometheus's default interval
_NUMBER = re.compile(r"(?:^|(?<=\.))\d+(?=\.)")


def group_names(names: list[str]) -> tuple[list[str], list[int]]:
    """A layer is a numbered block, as deep as fits, or else a module. Neighbours share one if there are too many."""
    ends = [[found.end() for found in _NUMBER.finditer(name)] or [name.rfind(".") % (len(name) + 1)] for name in names]
    for depth in range(min(max(map(len, ends), default=1), 4), 0, -1):
        numbers: dict[str, int] = {}
        groups = [
            numbers.setdefault(name[: own[:depth][-1]], len(numbers)) for name, own in zip(names, ends, strict=True)
        ]
        if len(numbers) <= MOST_LAYERS:
            break
    labels, width = list(numbers), math.ceil(len(numbers) / MOST_LAYERS) or 1
    spans = itertools.batched(labels, width)
    return [span[0] if len(span) == 1 else f"{span[0]} to {span[-1]}" for span in spans], [i // width for i in groups]


class Layers:
    """In each array, NaN is unknown and infinity is non-finite. It ends with the global norm and the loss."""

    def __init__(self) -> None:
        self.labels: list[str] = []
        self.latest = np.full(2, np.nan)
        self._names: list[str] = []
        self._groups = np.zeros(0, np.int64)
        self._peaks: deque[tuple[float, Table]] = deque(maxlen=_PEAK_BUCKETS + 1)  # each with the time that it began
        self._columns = np.full((MOST_COLUMNS, 2), np.nan, np.float32)
        self._first_steps: list[int] = []
        self._width, self._room = 1, 0  # in steps: of a column, and left in the last one

    def add(self, step: Figures, now_s: float) -> None:
        if step.names is not self._names and not step.is_thin:
            self._regroup(step.names)
        if not self._peaks or not 0 <= now_s - self._peaks[-1][0] < PEAK_WINDOW_S / _PEAK_BUCKETS:
            self._peaks.append((now_s, np.full(len(self.latest), np.nan)))
        if not self._room:
            self._open_column(step.facts.step)
        self._room -= 1
        norm = math.nan if step.total is None else step.total.norm if step.total.is_finite else math.inf
        loss = math.nan if (loss_ := step.facts.loss) is None else loss_ if math.isfinite(loss_) else math.inf
        peak, column = self._peaks[-1][1], self._columns[len(self._first_steps) - 1]
        if step.is_non_finite and not step.is_applied:  # routine under a loss scaler, and it would hide all else
            peak, column = peak.copy(), column.copy()
        rows = step.summaries.table, step.states, step.unknown
        norms_of_groups(*rows, self._groups, norm, loss, self.latest, peak, column)

    def peaks(self, now_s: float) -> Table:
        """Over the last two minutes or a little more, or else the last step's."""
        since_s = now_s - PEAK_WINDOW_S * (1 + 1 / _PEAK_BUCKETS)
        recent = [peak for began_s, peak in self._peaks if began_s > since_s]
        return np.asarray(np.fmax.reduce(recent)) if recent else self.latest

    def heat_map(self) -> dict[str, object]:
        columns = self._columns[: len(self._first_steps), :-2].T.tolist()
        peaks = [[None if math.isnan(peak) else peak for peak in row] for row in columns]
        return {"labels": self.labels, "first_steps": list(self._first_steps), "peaks": peaks}

    def _open_column(self, step: int) -> None:
        if len(self._first_steps) == MOST_COLUMNS:
            merged = np.fmax(self._columns[::2], self._columns[1::2])
            self._columns = np.vstack([merged, np.full_like(merged, np.nan)])
            self._first_steps, self._width = self._first_steps[::2], 2 * self._width
        self._first_steps.append(step)
        self._room = self._width

    def _regroup(self, names: list[str]) -> None:
        labels, groups = group_names(names)
        old = dict(zip(self.labels, itertools.count()))
        places = [*(old.get(label, -1) for label in labels), len(old), len(old) + 1]

        def moved(array: Table) -> Table:
            return np.insert(array, array.shape[-1], np.nan, axis=-1).take(places, axis=-1)

        self._names, self.labels, self._groups = names, labels, np.array(groups, np.int64)
        self.latest, self._columns = moved(self.latest), moved(self._columns)  # type: ignore[assignment, arg-type]
        self._peaks = deque(((began_s, moved(peak)) for began_s, peak in self._peaks), self._peaks.maxlen)
