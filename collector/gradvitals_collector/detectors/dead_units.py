from collections import deque
from collections.abc import Iterator

from gradvitals_collector.detectors.base import Finding, RunView, and_others
from gradvitals_collector.detectors.streaks import Streaks
from gradvitals_collector.figures import Figures
from gradvitals_kernels.activations import DEAD_WINDOW_SAMPLES
from gradvitals_protocol.incidents import Kind, Severity

_HOLD_STEPS = 10


class DeadUnits:
    """Four in five of a ReLU's units have stopped firing. Half are silent in a healthy deep layer at its start."""

    def __init__(self) -> None:
        self._dead = Streaks()
        self._sampled_at: deque[int] = deque(maxlen=64)

    def check(self, step: Figures, run: RunView) -> Iterator[Finding]:
        if not run.samples.is_new or run.is_paging(Kind.NON_FINITE):
            return
        outputs = run.samples.outputs
        self._sampled_at.append(step.facts.step)
        if held := self._dead.update(run.samples.dead, step.facts.step, _HOLD_STEPS):
            name = next(iter(held))
            window = [number for number in self._sampled_at if number <= held[name]][-DEAD_WINDOW_SAMPLES:]
            text = (
                f"{outputs[name].figures.dead_share:.0%} of the units of the ReLU {name} no longer fire, so they "
                f"cannot learn{and_others(held, 'module')}. Check for a learning rate that is too high, or a large "
                "negative bias before it."
            )
            yield Finding(Kind.DEAD_UNITS, Severity.WARNING, min(window, default=held[name]), text, name or None)
