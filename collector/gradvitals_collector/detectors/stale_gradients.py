from collections import deque
from collections.abc import Iterator

from gradvitals_collector.detectors.base import Finding, RunView
from gradvitals_collector.figures import Figures
from gradvitals_protocol.incidents import Kind, Severity

_WINDOW_STEPS = 20


class StaleGradients:
    """On 8 of the last 20 steps, `zero_grad` was missing, or came between the step's backwards.

    The second is only info: a GAN or a sharpness-aware optimizer does it on purpose.
    """

    def __init__(self) -> None:
        self._steps = 0
        # Each entry is the count of steps seen, and the step's number.
        self._stale: deque[tuple[int, int]] = deque(maxlen=_WINDOW_STEPS)
        self._discarding: deque[tuple[int, int]] = deque(maxlen=_WINDOW_STEPS)

    def check(self, step: Figures, run: RunView) -> Iterator[Finding]:
        self._steps += 1
        if step.facts.stale and (since := self._began(self._stale, step, run)) is not None:
            text = (
                "backward keeps adding to gradients that an earlier step has already used. Check that every branch "
                "of the loop calls `zero_grad`."
            )
            if not run.is_paging(Kind.NON_FINITE):
                yield Finding(Kind.STALE_GRADIENTS, Severity.WARNING, since, text, cause="stale")
        if step.facts.discarded and (since := self._began(self._discarding, step, run)) is not None:
            text = (
                f"the gradients of {step.facts.discarded} of each step's backwards are cleared before the update. If "
                "they are meant to accumulate, call `zero_grad` once a step."
            )
            yield Finding(Kind.STALE_GRADIENTS, Severity.INFO, since, text, cause="discarded")

    def _began(self, times: deque[tuple[int, int]], step: Figures, run: RunView) -> int | None:
        times.append((self._steps, step.facts.step))
        recent = [number for count, number in times if self._steps - count < _WINDOW_STEPS]
        return recent[0] if len(recent) >= run.config.stale_gradients.times else None
