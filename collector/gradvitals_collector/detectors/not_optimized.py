from collections.abc import Iterator

from gradvitals_collector.detectors.base import Finding, RunView, common_place, name_some
from gradvitals_collector.detectors.streaks import Streaks
from gradvitals_collector.merge import MergedStep
from gradvitals_protocol.incidents import Kind, Severity

_HOLD_STEPS = 10


class NotOptimized:
    """Parameters get gradients and have not moved over three samples. The agent knows why."""

    def __init__(self) -> None:
        self._stuck = Streaks(_HOLD_STEPS)
        self._began = 0

    def check(self, step: MergedStep, run: RunView) -> Iterator[Finding]:
        samples = [(part.layout.names, part.sample) for part in step.parts.values() if part.sample is not None]
        if not samples or step.facts.skipped or run.is_paging(Kind.NON_FINITE):
            return
        stuck = {names[i]: sample.stuck_because for names, sample in samples for i in sample.stuck}
        if not stuck:
            self._began = step.facts.step  # the next sample is compared with this one
        if held := list(self._stuck.update(stuck, step.facts.step)):
            text = f"gradients reach {name_some(held)}, but the weights do not move: {stuck[held[0]]}."
            yield Finding(Kind.NOT_OPTIMIZED, Severity.WARNING, self._began, text, common_place(held))
