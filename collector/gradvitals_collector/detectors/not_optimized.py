from collections.abc import Iterator

from gradvitals_collector.detectors.base import Finding, RunView, common_place, name_some
from gradvitals_collector.detectors.streaks import Streaks
from gradvitals_collector.merge import MergedStep
from gradvitals_protocol.incidents import Kind, Severity

_HOLD_STEPS = 10
_CLEARED_STEPS = 20
_CONVERGED = 1e-3  # of the first norm
_CLEARED = "backward's gradients are cleared before each update. Check for a `zero_grad` between backward and `step`."


class NotOptimized:
    """Parameters get gradients and have not moved over three samples. The agent knows why.

    Or for 20 steps in a row, the loop has cleared the whole gradient before the update.
    """

    def __init__(self) -> None:
        self._stuck = Streaks()
        self._cleared = Streaks()
        self._began = 0

    def check(self, step: MergedStep, run: RunView) -> Iterator[Finding]:
        is_cleared = step.facts.clip_factor == 0 and step.is_applied and not step.is_non_finite
        if since := self._cleared.update([""] if is_cleared else (), step.facts.step, _CLEARED_STEPS):
            yield Finding(Kind.NOT_OPTIMIZED, Severity.WARNING, since[""], _CLEARED)
        samples = [(part.layout.names, part.sample) for part in step.parts.values() if part.sample is not None]
        if not samples or step.facts.skipped or run.is_paging(Kind.NON_FINITE):
            return
        stuck = {names[i]: sample.stuck_because for names, sample in samples for i in sample.stuck}
        if run.progress.norm_share < _CONVERGED and not run.is_open(Kind.NOT_OPTIMIZED):
            stuck = {}
        if not stuck:
            self._began = step.facts.step  # the next sample is compared with this one
        if held := list(self._stuck.update(stuck, step.facts.step, _HOLD_STEPS)):
            text = f"gradients reach {name_some(held)}, but the weights do not move: {stuck[held[0]]}."
            yield Finding(Kind.NOT_OPTIMIZED, Severity.WARNING, self._began, text, common_place(held))
