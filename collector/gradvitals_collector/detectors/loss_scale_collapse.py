from collections.abc import Iterator

from gradvitals_collector.detectors.base import Finding, RunView
from gradvitals_collector.detectors.origin_words import advice_on, place_of
from gradvitals_collector.figures import Figures
from gradvitals_protocol.incidents import Kind, Severity


class LossScaleCollapse:
    """The loss scaler skips step after step, and scaling down cannot be the cure.

    A search for the right scale, at start-up or later, is normal. So it pages after ten skips in a row only once the
    scale is down to 1 or has not fallen, and otherwise after forty. It recovers when updates are applied again.
    """

    def __init__(self) -> None:
        self._skips = self._first_step = 0
        self._first_scale = 0.0

    def check(self, step: Figures, run: RunView) -> Iterator[Finding]:
        scale = step.facts.loss_scale
        if not step.facts.skipped or scale is None:
            self._skips = 0
            return
        if not self._skips:
            self._first_step, self._first_scale = step.facts.step, scale
        self._skips += 1
        hopeless = scale <= 1 or scale >= self._first_scale
        config = run.config.loss_scale_collapse
        if self._skips >= (config.skips if hopeless else config.skips_at_any_scale) and not run.is_paging(
            Kind.NON_FINITE
        ):
            text = (
                f"the loss scaler has skipped {self._skips} updates in a row, and its scale went from "
                f"{self._first_scale:g} to {scale:g}. The model is not training."
            )
            origin = step.cause.origin if step.cause else None
            where, phase = (origin.where, origin.phase) if origin else (None, None)
            if origin:
                text += f" The first bad value is in {phase}, {place_of(origin)}. {advice_on(origin, all_zero=False)}"
            yield Finding(
                Kind.LOSS_SCALE_COLLAPSE, Severity.CRITICAL, self._first_step, text.rstrip(), where, None, phase
            )
