"""Adds to a step what was seen of forward, and at every tenth step the activations and the weights."""

import math
from collections.abc import Callable
from typing import Any

import torch

from gradvitals.notes import Number, read_number
from gradvitals.outlines import Outliner
from gradvitals.pytorch.edits import Shot
from gradvitals.pytorch.forward import Forward
from gradvitals.pytorch.parameters import Parameters
from gradvitals.pytorch.weights import Weights
from gradvitals.stream import Stream
from gradvitals_kernels import Summaries
from gradvitals_kernels.later import known_or, value_of, when_known
from gradvitals_protocol.messages import Facts, Layout, Sample

SAMPLE_EVERY_STEPS = 10


class Sampler:
    """The activations go with the first optimizer's stream. Ranks sample the same steps, since they count alike."""

    def __init__(
        self, stream: Stream, parameters: Parameters, forward: Forward, optimizer: Callable[[], Any], *, is_first: bool
    ) -> None:
        self._stream, self._parameters, self._forward, self._optimizer = stream, parameters, forward, optimizer
        self._is_first, self._has_sampled = is_first, False
        self._weights, self._outliner = Weights(parameters), Outliner()

    def end_step(self, facts: Facts) -> Callable[[Shot], tuple[Layout, Sample | None]]:
        """Reads the model now. The function that it returns is for when the step's figures are known."""
        forward, parameters, sample, measured, add_weights = self._forward, self._parameters, None, None, None
        find_origin, phase = forward.end_step(), facts.step % SAMPLE_EVERY_STEPS
        if phase == 0 or not self._has_sampled:
            sample, parameters.untied, self._has_sampled = Sample(untied=parameters.untied), [], True
            add_weights = self._sample_weights(sample, facts)
            if self._is_first:
                measured, sample.unseen_because = forward.end_sample()
            forward.update_modules()
        if phase == SAMPLE_EVERY_STEPS - 1:
            self._weights.before_update(facts.step + 1)
            if self._is_first:
                forward.measuring.begin_sample()
        weighed, modules, ties = parameters.layout, forward.modules, parameters.ties

        def finish(shot: Shot) -> tuple[Layout, Sample | None]:
            if find_origin is not None:
                facts.origin = find_origin(not math.isfinite(facts.loss or 0), not shot.reading.is_finite())
            layout = self._outliner.outline(shot.layout, modules, ties)
            if add_weights and not facts.skipped and shot.layout is weighed:
                add_weights(shot.reading.summaries)
            if sample and measured:
                self._outliner.fill(sample, {name: value_of(figures) for name, figures in measured.items()})
            return layout, sample

        return finish

    def _sample_weights(self, sample: Sample, facts: Facts) -> Callable[[Summaries], None] | None:
        if (optimizer := self._optimizer()) is None:
            return None
        epsilon = optimizer.defaults.get("eps")
        sample.epsilon = epsilon if type(epsilon) is float and epsilon > 0 else None
        if facts.skipped:
            return None
        rates = [known_or(_rate_of(group, self._stream), None) for group in optimizer.param_groups]
        return self._weights.after_update(sample, facts.step, [i for i, rate in enumerate(rates) if rate == 0])


def _rate_of(group: dict[str, Any], stream: Stream) -> Number:
    if type(rate := group.get("lr")) is float:
        return rate
    return read_number("the learning rate", rate, stream.once) if isinstance(rate, int | float | torch.Tensor) else None


def largest_rate(optimizer: Any, stream: Stream) -> Number:
    rates = [_rate_of(group, stream) for group in (() if optimizer is None else optimizer.param_groups)]
    return rates[0] if len(rates) == 1 else when_known(_largest, *rates)


def _largest(*rates: float | None) -> float | None:
    return max((rate for rate in rates if rate is not None), default=None)
