import math

import numpy as np

from gradvitals_collector.config import NoProgress as Thresholds
from gradvitals_collector.detectors.base import Finding, RunView
from gradvitals_collector.detectors.points import Follower, Found, Points
from gradvitals_collector.figures import Figures
from gradvitals_protocol.incidents import Kind, Severity

_CHECK_EVERY = 10  # points
_FIRST_POINTS = 3
_MOST_CLASSES = 50
_STEADY = 0.1  # a loss that varies more, or grows, is no measure of progress
_RECOVERED = 0.95
_AT_CHANCE = 0.01  # how near to the log of a count of classes the loss is, and how little it varies
_CAUSES = (
    Kind.NOT_OPTIMIZED,
    Kind.VANISHING_GRADIENTS,
    Kind.ZERO_GRADIENTS,
    Kind.DEAD_UNITS,
    Kind.SATURATION,
    Kind.EXPLODING_GRADIENTS,
    Kind.LOSS_SCALE_COLLAPSE,
    Kind.NON_FINITE,
)


class NoProgress(Follower):
    """After 200 points, the loss is high and has not fallen 2% from its start, or it sits at the loss of guessing.

    A flat loss that is low is a fine-tune, and one that is flat from a late step is a resumed run. It waits for the
    learning rate to stop rising, and says nothing once the run has been seen to learn, or of a loss that has a rival.
    """

    def __init__(self) -> None:
        self._losses: list[float] = []
        self._count = 0
        self._first: list[tuple[float, float]] = []  # steps and losses
        self._highest_rate = 0.0
        self._stuck: tuple[str, float] | None = None  # the words, and the level
        self._is_warming_up = self._is_settled = False

    def follow(self, points: Points, run: RunView, step: Figures | None = None) -> Found:
        config = run.config.no_progress
        if step is not None and step.facts.has_rival:
            return
        for i, (number, loss, _, rate) in enumerate(() if self._is_settled else np.transpose(points).tolist()):
            self._is_warming_up |= rate > self._highest_rate > 0
            self._highest_rate = max(self._highest_rate, rate)
            if not math.isfinite(loss):
                continue
            self._count += 1
            self._losses.append(loss)
            if len(self._first) < _FIRST_POINTS:
                self._first.append((number, loss))
            if self._count % _CHECK_EVERY:
                continue
            del self._losses[: -config.points]
            was_warming_up, self._is_warming_up = self._is_warming_up, False
            if self._count >= config.points and (self._stuck or not was_warming_up) and (text := self._verdict(run)):
                yield i, Finding(Kind.NO_PROGRESS, Severity.WARNING, int(self._first[0][0]), text, symptom_of=_CAUSES)
            elif self._is_settled:
                return

    def _verdict(self, run: RunView) -> str | None:
        """It stands until the loss has clearly fallen."""
        ordered = sorted(self._losses[len(self._losses) // 2 :])
        low, level, high = (ordered[len(ordered) * quarter // 4] for quarter in (1, 2, 3))
        if self._stuck is None:
            self._stuck = (text, level) if (text := self._judge(low, level, high, run.config.no_progress)) else None
        elif level < _RECOVERED * self._stuck[1]:
            self._stuck, self._is_settled = None, True
        return self._stuck[0] if self._stuck else None

    def _judge(self, low: float, level: float, high: float, config: Thresholds) -> str | None:
        steps, first = zip(*self._first, strict=True)
        start, advice = max(first), "Check the learning rate, that the labels go with the inputs, and the update."
        is_resumed = steps[0] > 10 * max(steps[-1] - steps[0], 1)
        if not is_resumed and 0 < level < math.log(_MOST_CLASSES) and start < 1.25 * level:
            classes = max(round(math.exp(level)), 2)
            if max(abs(level - math.log(classes)), (high - low) / 2) < _AT_CHANCE * level:
                return (
                    f"the loss has stayed at {level:.4g}, which is that of guessing among {classes} classes. {advice}"
                )
        is_flat = (1 - config.fall) * start < level < 1.25 * start and high - low < _STEADY * level
        if not is_resumed and is_flat and level >= config.high_loss:
            return f"the loss began at {start:.4g}, and is still {level:.4g} after {self._count:,} points. {advice}"
        self._is_settled = is_resumed or level < 0.8 * start or self._count > 10 * config.points
        return None
