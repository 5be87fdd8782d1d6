"""Adds to a step what was seen of forward, and at every tenth step the activations and the weights."""

import math
from collections.abc import Callable
from typing import Any

import torch

from gradvitals.outlines import Outliner
from gradvitals.pytorch.edits import Shot
from gradvitals.pytorch.forward import Forward
from gradvitals.pytorch.parameters import Parameters
from gradvitals.pytorch.weights import Weights
from gradvitals.stream import Stream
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

    def end_step(self, shot: Shot, facts: Facts) -> tuple[Layout, Sample | None]:
        forward, parameters, sample, measured = self._forward, self._parameters, None, None
        if (origin := forward.origin) is not None:
            facts.origin = origin
            forward.end_step(was_finite=math.isfinite(facts.loss or 0) and shot.reading.is_finite())
        phase = facts.step % SAMPLE_EVERY_STEPS
        if phase == 0 or not self._has_sampled:
            sample, self._has_sampled = self._sample_weights(shot, facts), True
            if self._is_first:
                measured, sample.unseen_because = forward.end_sample()
            forward.update_modules()
        layout = self._outliner.outline(shot.layout, forward.modules, parameters.ties)
        if sample and measured:
            self._outliner.fill(sample, measured)
        if phase == SAMPLE_EVERY_STEPS - 1:
            self._weights.before_update(facts.step + 1)
            if self._is_first:
                forward.measuring.begin_sample()
        return layout, sample

    def _sample_weights(self, shot: Shot, facts: Facts) -> Sample:
        parameters, optimizer = self._parameters, self._optimizer()
        sample, parameters.untied = Sample(untied=parameters.untied), []
        if optimizer is not None:
            epsilon = optimizer.defaults.get("eps")
            sample.epsilon = epsilon if type(epsilon) is float and epsilon > 0 else None
            if not facts.skipped and shot.layout is parameters.layout:
                idle = (group for group in optimizer.param_groups if _rate_of(group, self._stream) == 0)
                self._weights.after_update(sample, facts.step, [p for group in idle for p in group["params"]])
        return sample


def _rate_of(group: dict[str, Any], stream: Stream) -> float | None:
    if type(rate := group.get("lr")) is float:
        return rate
    return stream.number("the learning rate", rate) if isinstance(rate, int | float | torch.Tensor) else None


def largest_rate(optimizer: Any, stream: Stream) -> float | None:
    largest = None
    for group in () if optimizer is None else optimizer.param_groups:
        if (rate := _rate_of(group, stream)) is not None and (largest is None or rate > largest):
            largest = rate
    return largest
