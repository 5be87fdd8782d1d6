"""Follows an engine's steps, and reads the gradients as one begins: DeepSpeed unscales, clips and clears them in it."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradvitals.integrations.deepspeed import support
from gradvitals.integrations.deepspeed.parameters import EngineParameters
from gradvitals.integrations.deepspeed.shards import Shards, Stage2
from gradvitals.pytorch.capture import Capture
from gradvitals.pytorch.clips import Clip
from gradvitals.pytorch.sampler import largest_rate
from gradvitals.pytorch.watch import Watch
from gradvitals.stream import Stream
from gradvitals_protocol.messages import UNOBSERVED

_CLIPPED = "the loop clips before DeepSpeed's step, so the figures are from after that. Set `gradient_clipping` instead"
_MISSED = "DeepSpeed did not have the gradients where they were expected"


class EngineCapture(Capture):
    """Hears only the events that are written here. With no `step`, a step has the number that the engine gives it."""

    parameters: EngineParameters

    def __init__(
        self, watch: Watch, stream: Stream, parameters: EngineParameters, engine: Any, step: int | None
    ) -> None:
        super().__init__(watch, stream, parameters, engine.basic_optimizer, step or 0)
        self._engine: Callable[[], Any] = weakref.ref(engine)
        self._shards, self._counts_itself = parameters.shards, step is not None
        self._reporter.has_seen_gradient = True
        self._scale = 1.0  # that backward multiplies the loss by
        self._loss_share: float | None = None  # once the backward under way has reached the engine

    def before_backward(self, loss: Any, roots: Any) -> None:
        self.own.end_reduction()  # the engine finishes one after autograd has returned
        if (engine := self._engine()) is not None:
            self._loss_share = 1.0 if engine._running_engine_backward else None
            self._describe_step(engine)

    def in_engine_backward(self, engine: Any) -> None:
        """After a bare `loss.backward()`, the engine divides the gradient by the count of micro-batches."""
        if engine is self._engine() and self._loss_share is None:
            self._loss_share = 1.0 if support.is_in_an_engines_backward() else 1 / engine.gradient_accumulation_steps()

    def before_engine_reduction(self, reducer: object) -> None:
        if reducer in (self._engine(), self._shards.optimizer) and (gradients := self._shards.unreduced()):
            self.own.add(gradients, 0)

    def before_zero_bucket(self, optimizer: object, parameter: Any) -> None:
        if optimizer is self._shards.optimizer:
            self.own.add([parameter.grad], 0)

    def after_backward(self, root: Any) -> None:
        share, self._loss_share = self._loss_share, None
        if share is not None:
            self._step.loss.add(root, share)
            self._step.backwards += 1
            self._step.is_spent = False

    def before_clip_by_norm(self, parameters: list[Any], max_norm: Any, total_norm: Any) -> None:
        self.before_clip_by_value(parameters, max_norm)

    def before_clip_by_value(self, parameters: list[Any], clip_value: Any) -> None:
        if self.parameters.holds_any([parameter for parameter in parameters if parameter.grad is not None]):
            self._step.facts.edited = True
            self.stream.once.warn("edit", _CLIPPED)

    def before_engine_step(self, engine: Any) -> None:
        if engine is self._engine():
            self._describe_step(engine)
            self._step.learning_rate = largest_rate(self._optimizer(), self.stream)
            self._in_update = self._watch.in_update = True
            if not isinstance(self._shards, Stage2):
                self._read_whole()

    def before_zero_update(self, optimizer: object) -> None:
        """ZeRO has checked for overflow, and so has waited for its other streams and for offloaded copies."""
        if optimizer is self._shards.optimizer and self._in_update:
            self._read_whole()

    def before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The inner optimizer steps once for each of DeepSpeed's flat tensors, or not at all."""

    def after_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """As `before_step`."""

    def after_engine_step(self, engine: Any) -> None:
        if engine is self._engine():
            if self._step.late is None:
                self._read().mark(range(len(self.parameters.tensors)), UNOBSERVED, _MISSED)
            if is_applied := engine.was_step_applied():
                self._note_clip(engine.gradient_clipping(), engine.get_global_grad_norm())
            self._commit(skipped=not is_applied)

    def _note_clip(self, limit: float, norm: Any) -> None:
        if self._shards.scales()[1] > self._scale:  # the update divided by more than backward had multiplied by
            self._step.facts.clipped = True
        elif limit > 0 and norm is not None:
            norm = norm if torch.is_tensor(norm) else torch.tensor(norm, dtype=torch.float64, device="cpu")
            self._step.clips = [clip := Clip(self._read())]
            clip.by_norm(self.parameters, self.parameters.tensors, limit, norm)

    def _describe_step(self, engine: Any) -> None:
        """Also before each backward, for a job that stops there."""
        step, self._scale = self._step, float(self._shards.scales()[0])
        step.facts.step = step.facts.step if self._counts_itself else engine.global_steps
        has_scaler = engine.fp16_enabled() and isinstance(self._shards, Stage2)
        step.loss_scale = self._scale if has_scaler or self._scale != 1 else None

    def _read_whole(self) -> None:
        self.parameters.refresh()
        self._step.late, self.parameters.is_readable = None, True
        try:
            self._read()
        finally:
            self.parameters.is_readable = False

    def _left_out(self) -> Sequence[int]:
        """A wrapper neither reduces nor clears the gradients of parameters that it does not have."""
        if not self.parameters.is_readable:
            return range(len(self.parameters.tensors))
        return () if type(self._shards) is Shards else self.parameters.orphans
