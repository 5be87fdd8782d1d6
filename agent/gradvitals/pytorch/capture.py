"""Follows one optimizer's steps, and reads their gradients accumulated, unscaled and not yet clipped.

The reading is taken at the first of torch's clip functions, the scaler's step, and the optimizer's step (after its
closure's first call). `edits` deals with a loop that changes its gradients before any of those.
"""

import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradvitals.notes import read_number
from gradvitals.pytorch import internals, missing_hooks
from gradvitals.pytorch.closures import watch_closure
from gradvitals.pytorch.edits import Shot
from gradvitals.pytorch.patches import enter
from gradvitals.pytorch.probe import holds_values, is_cleared, is_far, look_at
from gradvitals.pytorch.sampler import largest_rate
from gradvitals.pytorch.step import Step
from gradvitals.pytorch.stepping import MOST_CLIPS, Stepping
from gradvitals_kernels.devices.ports import is_capturing
from gradvitals_kernels.later import known_or, when_known
from gradvitals_protocol.messages import Facts

_IN_A_GRAPH = (
    "the optimizer's step is captured in a CUDA graph, whose replays go unchecked. Leave the step outside the graph, "
    "or publish the gradients with `Agent`."
)
_CLIPPED_WHILE_SCALED = (
    "the loop clips gradients that are still multiplied by the loss scale, so its limit is that many times too low. "
    "Unscale them first."
)
_TAKEN_OVER = (
    "DeepSpeed has taken over the gradients, so the steps go unchecked. Attach to the engine, after "
    "`deepspeed.initialize` or Accelerate's `prepare`."
)


class Capture(Stepping):
    """The loop's events, in the order that a step meets them."""

    def after_joined_pass(self, hook: Any) -> None:
        """A rank that has run out of data shadows its peers' reductions, and must go on counting their steps."""
        if hook.ddp.require_forward_param_sync and self.parameters.is_inside(hook.ddp):
            self._joined_reductions += 1
            if self._joined_reductions >= self.own.per_step:
                self._joined_reductions, self._step = 0, Step(Facts(self._step.facts.step + 1))

    def clip_is_compiled(self) -> None:
        self._clip_is_compiled = True

    def before_backward(self, loss: Any, roots: Any) -> None:
        if self._in_repeated_closure or threading.get_ident() != self._thread:
            return
        self._step.awaits_reduction = self._is_counted = False  # the end of this backward will tell
        glance = self._before_backward = self._probe.glance()
        if (step := self._step).glance is not None and glance != step.glance:
            # On a device, a change in place may be a clearing or an edit. After a clip or a NaN, it is the first.
            if is_cleared(glance) or (is_far(glance) and (step.late or step.looks_bad or not step.backwards)):
                self._discard()
            elif is_far(glance):
                step.loss.start_again_if(when_known(is_cleared, self._probe.with_values(glance)))
        if not self._step.backwards:
            self._held_values = any(glance) and when_known(holds_values, self._probe.with_values(glance))
        if self.parameters.orphans and not self._step.backwards:
            gradient = self.parameters.tensors[self.parameters.orphans[-1]].grad
            self._step.orphans_are_stale = gradient is not None and holds_values([look_at(gradient)])
        if self.parameters.ddps:
            self.own.arm(self.parameters)
            # A hook may finalize DDP's reduction, and even step, before this backward returns.
            self._loss_under_way = loss.detach() if self.reductions.expected and isinstance(loss, Tensor) else None

    def after_backward(self, root: Any) -> None:
        if self._in_repeated_closure or threading.get_ident() != self._thread or self.parameters.is_staged:
            return
        has_ddp_begun = self.reductions.has_ddp_begun()
        if self.reductions.unfinished or self._is_counted:
            self._after_unfinished_backward(root, is_ours=has_ddp_begun or self.reductions.in_fsdp)
            return
        step, reduced = self._step, self.own.end_reduction()
        glance = self._glance_at_new_gradients()
        in_fsdp, self.reductions.in_fsdp = self.reductions.in_fsdp, False
        if in_fsdp or reduced or (glance != self._before_backward and any(glance)) or self._changed_since_clip():
            self._add_loss(root)
        else:  # another model's backward, unless it reached only gradients that the probe does not look at
            if any(glance):
                step.loss.add(None)
            if step.late is not None or glance != step.glance or not step.backwards:
                step.glance = glance if step.glance is None else step.glance
                return
        self._settle(glance, reduced)

    def _after_unfinished_backward(self, root: Any, *, is_ours: bool) -> None:
        is_counted, self._is_counted, self.reductions.in_fsdp = self._is_counted, False, False
        if is_ours and not is_counted:
            self._add_loss(root)
            self._count_without_looking()
        elif not is_counted:  # it may yet have added to these gradients
            self._step.loss.add(None)
        if self._step.backwards:
            self._look_once_reduced()

    def before_ddp_finalization(self, ddp: Any) -> None:
        """From a hook, it ends the backward under way as far as these gradients go."""
        if id(ddp) not in self.reductions.expected or self._in_repeated_closure or self.parameters.is_staged:
            return
        self.own.flush()  # while the gradients are still this rank's own
        if self.reductions.has_ddp_begun() and not self._is_counted:
            self._add_loss(self._loss_under_way)
            self._count_without_looking()
            self._is_counted = True

    def after_finalization(self, reducer: Any) -> None:
        """Of a DDP, or of one of FSDP2's groups."""
        self.reductions.unfinished.discard(id(reducer))
        if self._step.awaits_reduction:
            self._look_once_reduced()

    def after_stage_forward(self, schedule: Any, stage: Any) -> None:
        if stage.is_last and self.parameters.is_staged and (loss := internals.pipeline_loss(schedule)) is not None:
            self._step.loss.add(*loss)

    def after_stage(self, stage: Any) -> None:
        """A pipeline divides its gradients by the count of micro-batches, so its backward ends only here."""
        if self.parameters.is_staged and self.reductions.unfinished:  # another stage of this rank is still reducing
            self._count_without_looking()
        elif self.parameters.is_staged:
            self._settle(self._glance_at_new_gradients(), self.own.end_reduction() or self._step.reduced)

    def noted(self) -> None:
        self._step.is_spent = False

    def skip(self) -> None:
        self._commit(skipped=True)
        self._step.is_spent, self._step.glance = True, self._probe.glance()  # the loop may call `step` all the same

    def before_unscale(self, optimizer: object, scaler: Any) -> None:
        if self._is_ours(optimizer) and not self._in_scaler_step:
            scale, is_unscaled = self._scaler_state(scaler, optimizer)
            if self._step.clips and not is_unscaled:
                self.stream.once.warn("scaled clip", _CLIPPED_WHILE_SCALED)
            self._step.loss_scale = None if scale is None else read_number("the loss scale", scale, self.stream.once)
            self._look_for_edit()

    def after_unscale(self, optimizer: object) -> None:
        if self._is_ours(optimizer):
            self._step.unscaled = True
            if self._step.glance is not None:
                self._remember(self._probe.glance())

    def scan_for_clip(self, parameters: list[Any]) -> tuple[list[Any], Shot] | None:
        """The step's one scan, unless that was made earlier, when the gradients may have been different."""
        if not self._is_clipped_by(parameters) or self._step.late is not None:
            return None
        return self.parameters.tensors, self._read()

    def before_clip_by_norm(self, parameters: list[Any], max_norm: Any, total_norm: Any) -> None:
        if clip := self._begin_clip(parameters):
            clip.by_norm(self.parameters, parameters, max_norm, total_norm)

    def before_clip_by_value(self, parameters: list[Any], clip_value: Any) -> None:
        if clip := self._begin_clip(parameters):
            clip.by_value(self.parameters, parameters, clip_value)

    def before_fsdp1_clip(self, wrapper: Any) -> None:
        self.before_clip_by_norm(list(wrapper.parameters()), None, None)

    def after_clip(self, wrapper: object = None) -> None:
        if self._clip is not None and threading.get_ident() == self._clip_thread:
            clip, self._clip, self._step.glance = self._clip, None, self._probe.glance()
            self._step.versions = internals.gradient_versions(self.parameters.tensors)
            clip.look_at_witnesses(self.parameters)
            self._step.clips = [*self._step.clips[-MOST_CLIPS:], clip]

    def before_scaler_step(self, optimizer: object, scaler: Any) -> None:
        if self._is_ours(optimizer):
            self._in_scaler_step = False
            if self._scaler_state(scaler, optimizer)[1] and not self._step.unscaled:  # by a subclass's own method
                self._step.unscaled = True
                self._read().scaled = False
            self.before_unscale(optimizer, scaler)
            self._read()
            self._in_scaler_step = True

    def before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.stream.is_live:
            return None
        if is_capturing() or self.parameters.is_taken_over:
            self.stream.give_notice(_TAKEN_OVER if self.parameters.is_taken_over else _IN_A_GRAPH)
            return None
        # A fused optimizer is called even after an overflow, and skips by itself.
        found_inf = getattr(optimizer, "found_inf", None) if self._in_scaler_step else None
        self._step.found_inf = None if found_inf is None else read_number("found_inf", found_inf, self.stream.once)
        self._step.learning_rate = largest_rate(optimizer, self.stream)
        self._in_update = self._watch.in_update = True
        if (len(args) > 1 or kwargs) and (watched := watch_closure(args, kwargs, self._call_closure)):
            return watched
        self._read_for_update()
        return None

    def after_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._in_update:  # the hooks fire twice for a subclass that calls `super().step()`
            self._commit(skipped=bool(known_or(self._step.found_inf, None)))

    def after_scaler_step(self, optimizer: object) -> None:
        if self._in_scaler_step and self._is_ours(optimizer):
            self._commit(skipped=True)

    def _scaler_state(self, scaler: Any, optimizer: object) -> tuple[Tensor | None, bool]:
        try:
            return internals.scaler_state(scaler, optimizer)
        except AttributeError as error:  # every figure would be off by the scale
            missing_hooks.report_unchecked(self.stream, missing_hooks.cannot_read("the loss scaler", error))
            self._is_unchecked = True
            return None, False

    def _is_ours(self, optimizer: object) -> bool:
        """A scaler may be handed a wrapper around the optimizer."""
        ours = self._optimizer()
        return ours is not None and getattr(optimizer, "param_groups", None) is ours.param_groups

    def _call_closure(self, calls: int, closure: Callable[[], Any]) -> Any:
        """A line search calls the closure again at trial weights. The first call's gradient is the step's."""
        self._in_repeated_closure = calls > 1
        try:
            loss = closure()
        finally:
            self._in_repeated_closure = self.reductions.in_fsdp = False
        if calls == 1:
            enter(self._read_for_update)
        return loss
