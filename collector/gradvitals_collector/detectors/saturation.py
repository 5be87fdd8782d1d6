from collections.abc import Iterator

import numpy as np

from gradvitals_collector.detectors.base import Finding, RunView, and_others, common_place
from gradvitals_collector.detectors.streaks import Streaks
from gradvitals_collector.figures import Figures
from gradvitals_collector.samples import nears_float16_limit
from gradvitals_kernels.formats import ABS_MAX, FLOAT16, FLOAT16_LIMIT
from gradvitals_protocol.incidents import Kind, Severity

_LEARNED = 0.1  # of the first loss


class Saturation:
    """Most of a tanh, sigmoid or softmax is pinned for 20 steps, or float16 values are past half their limit.

    A last layer is left alone, and any once the loss has fallen tenfold: a confident model pins them. So are gradients
    under a loss scaler, whose whole purpose is to keep them near the limit.
    """

    def __init__(self) -> None:
        self._pinned = Streaks()

    def check(self, step: Figures, run: RunView) -> Iterator[Finding]:
        if run.is_paging(Kind.NON_FINITE):
            return
        number, outputs, config = step.facts.step, run.samples.outputs, run.config.saturation
        if run.samples.is_new:
            pinned = run.samples.pinned
            if held := self._pinned.update(pinned if run.progress.loss_share > _LEARNED else (), number, config.steps):
                first = outputs[name := next(iter(held))]
                text = (
                    f"{first.figures.pinned_share:.0%} of the {'rows' if first.function == 'softmax' else 'outputs'} "
                    f"of the {first.function} {name} are pinned at its limits, so little gradient gets through"
                    f"{and_others(held, 'module')}. Check the scale of what goes into it: the initialisation, the "
                    "normalisation and the learning rate."
                )
                yield Finding(Kind.SATURATION, Severity.WARNING, held[name], text, name or None, cause="pinned")
            if near := run.samples.near_limit:
                # A dropout or a residual sum may be first past the line, with values that were made just before it.
                peak = outputs[near[0]].figures.abs_max
                name = next(n for n, output in outputs.items() if output.headroom and output.figures.abs_max > peak / 2)
                what, others = f"the output of {name or 'the model'}", and_others({name, *near}, "module")
                yield _near_limit(what, outputs[name].figures.abs_max, others, name, number)
        if step.facts.loss_scale is None and FLOAT16 in step.states.tobytes():
            peaks = np.where(step.states == FLOAT16, step.summaries.table[:, ABS_MAX], 0)
            if nears_float16_limit(peak := peaks.max(), config.headroom):
                near = [step.names[i] for i in np.flatnonzero(peaks > FLOAT16_LIMIT / config.headroom)]
                what = f"the gradient of {step.names[peaks.argmax()]}"
                yield _near_limit(what, peak, and_others(near, "parameter"), common_place(near), number)


def _near_limit(what: str, peak: float, others: str, where: str | None, number: int) -> Finding:
    text = (
        f"{what} has reached {peak:,.0f}, and float16 overflows at {FLOAT16_LIMIT:,.0f}{others}. "
        "Use bfloat16 or float32 there, or scale it down."
    )
    return Finding(Kind.SATURATION, Severity.WARNING, number, text, where or None, cause="float16")
