from collections.abc import Iterator

from gradvitals_collector.detectors.base import Finding, RunView
from gradvitals_collector.merge import MergedStep
from gradvitals_protocol.incidents import Kind, Severity

_FEWEST_SKIPS = 10
_MOST_SKIPS = 40  # more halvings than any search from a real scale needs


class LossScaleCollapse:
    """The loss scaler skips step after step, and scaling down cannot be the cure.

    A search for the right scale, at start-up or later, is normal. So it pages after ten skips in a row only once the
    scale is down to 1 or has not fallen, and otherwise after forty. It recovers when updates are applied again.
    """

    def __init__(self) -> None:
        self._skips = self._first_step = 0
        self._first_scale = 0.0

    def check(self, step: MergedStep, run: RunView) -> Iterator[Finding]:
        scale = step.facts.loss_scale
        if not step.facts.skipped or scale is None:
            self._skips = 0
            return
        if not self._skips:
            self._first_step, self._first_scale = step.facts.step, scale
        self._skips += 1
        hopeless = scale <= 1 or scale >= self._first_scale
        if self._skips >= (_FEWEST_SKIPS if hopeless else _MOST_SKIPS) and not run.is_paging(Kind.NON_FINITE):
            text = (
                f"the loss scaler has skipped {self._skips} updates in a row, and its scale went from "
                f"{self._first_scale:g} to {scale:g}. The model is not training."
            )
            yield Finding(Kind.LOSS_SCALE_COLLAPSE, Severity.CRITICAL, self._first_step, text)
