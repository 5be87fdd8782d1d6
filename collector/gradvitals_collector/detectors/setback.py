import itertools
import math

from gradvitals_collector.detectors.base import Finding, RunView
from gradvitals_collector.detectors.points import Follower, Found, Points
from gradvitals_collector.figures import Figures
from gradvitals_protocol.incidents import Kind, Severity

_BLOCK_POINTS, _HOLD_BLOCKS = 10, 5
_GROWN = 3.0  # times the first loss
_LEARNED, _GIVEN_BACK = 0.6, 0.8  # of the first loss, and of the gain
_NEAR_ZERO = 0.05
_STEADY, _VERY_STEADY = 0.12, 0.04  # the usual jump, against the level. A loss that wanders often gives back a gain


class Setback(Follower):
    """`no_progress` for a loss that rose too slowly, or too early, to be a spike.

    For 50 points it has been three times its first value, or has given back most of what it had gained. A loss that is
    noisy, negative or has a rival says too little. One that has clearly fallen again is not told of twice.
    """

    def __init__(self) -> None:
        self._block: list[float] = []
        self._first: float | None = None
        self._best = math.inf
        self._bad_blocks = self._since = 0
        self._has_recovered = False

    @property
    def _is_told(self) -> bool:
        return self._bad_blocks >= _HOLD_BLOCKS

    def follow(self, points: Points, run: RunView, step: Figures | None = None) -> Found:
        for i, loss in enumerate(() if step is not None and step.facts.has_rival else points.losses.tolist()):
            if not math.isfinite(loss):
                continue
            if not (self._block or self._bad_blocks):
                self._since = int(points.steps[i])
            self._block.append(loss)
            if len(self._block) == _BLOCK_POINTS:
                block, self._block = self._block, []
                if text := self._judge(block):
                    causes = Kind.EXPLODING_GRADIENTS, Kind.LOSS_SPIKE, Kind.NON_FINITE
                    yield i, Finding(Kind.NO_PROGRESS, Severity.WARNING, self._since, text, sequel_of=causes)

    def _judge(self, block: list[float]) -> str | None:
        ordered = sorted(block)
        level = ordered[_BLOCK_POINTS // 2]
        first = self._first = max(level, *block[:3]) if self._first is None else self._first
        best = self._best = min(self._best, level if ordered[0] >= 0 else -math.inf)
        limit = best + _GIVEN_BACK * (first - best) if best < _LEARNED * first else _GROWN * first
        is_bad = (
            best >= 0 and not self._has_recovered and level > max(limit * (0.9 if self._is_told else 1), _NEAR_ZERO)
        )
        if is_bad and not self._is_told:
            jump = sorted(abs(a - b) for a, b in itertools.pairwise(block))[_BLOCK_POINTS // 2 - 1]
            is_bad = jump < (_STEADY if level > _GROWN * first else _VERY_STEADY) * level
        self._has_recovered |= self._is_told and not is_bad
        self._bad_blocks = (self._bad_blocks + 1) * is_bad
        if not self._is_told:
            return None
        return (
            f"the loss began at {first:.4g}, was {best:.4g} at best, and is now {level:.4g}. Check the learning rate, "
            "and the sign of the loss and of the update."
        )
