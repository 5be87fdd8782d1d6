"""Follows one optimizer's steps, and reads their gradients accumulated, unscaled and not yet clipped.

The reading is taken at the first of torch's clip functions, the scaler's step, and the optimizer's step (after its
closure's first call). `edits` deals with a loop that changes its gradients before any of those.
"""

import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from gradvitals.notes import read_number
from gradvitals.pytorch import internals
from gradvitals.pytorch.clips import Clip
from gradvitals.pytorch.closures import watch_closure
from gradvitals.pytorch.edits import Edits, Shot
from gradvitals.pytorch.evidence import OwnNorms, Scales, terms_of
from gradvitals.pytorch.parameters import Parameters
from gradvitals.pytorch.patches import enter
from gradvitals.pytorch.probe import Glance, Probe, holds_values, is_cleared, is_far, is_replaced, look_at
from gradvitals.pytorch.reductions import Reductions
from gradvitals.pytorch.reporter import Reporter
from gradvitals.pytorch.sampler import Sampler, largest_rate
from gradvitals.pytorch.step import Step
from gradvitals.pytorch.watch import Watch
from gradvitals.stream import Stream
from gradvitals_kernels.devices.ports import is_capturing
from gradvitals_kernels.later import Later, Soon, known_or, when_known
from gradvitals_kernels.spans import LENGTH
from gradvitals_protocol.messages import EXCLUDED, Facts

_ALL_COMPILED = (
    "backward and the clip both run inside torch.compile, so the gradients are read only after clipping. Leave "
    "either one uncompiled."
)
_IN_A_GRAPH = (
    "the optimizer's step is captured in a CUDA graph, whose replays go unchecked. Leave the step outside the graph, "
    "or publish the gradients with `Agent`."
)
_TAKEN_OVER = (
    "DeepSpeed has taken over the gradients, so the steps go unchecked. Attach to the engine, after "
    "`deepspeed.initialize` or Accelerate's `prepare`."
)
_MOST_CLIPS = 64  # that a step remembers


class Capture:
    """The optimizer's hooks own this, and it holds the model and the optimizer weakly, so it keeps neither alive."""

    def __init__(self, watch: Watch, stream: Stream, parameters: Parameters, optimizer: Any, step: int) -> None:
        self.stream, self.parameters, self.own = stream, parameters, OwnNorms()
        self.reductions = Reductions(stream, parameters, self.own)
        self.stepped_at = 0  # by the watch's count of backwards
        self._step = Step(Facts(step))
        self._watch, self._probe, self._edits = watch, Probe(), Edits()
        self._scales = Scales(stream.settings.world_size) if stream.settings.world_size > 1 else None
        self._optimizer = weakref.ref(optimizer)
        self._thread = threading.get_ident()  # another thread's backward is another model's
        self._before_backward: Glance = []
        self._held_values: Soon[bool] = False  # before this backward
        self._clip: Clip | None = None
        self._clip_thread = 0
        self._in_update = self._in_scaler_step = self._in_repeated_closure = False
        self._clip_is_compiled = False
        self._joined_reductions = 0
        sampler = Sampler(stream, parameters, watch.forward, self._optimizer, is_first=stream is watch.streams[0])
        self._reporter = Reporter(stream, parameters, self._edits, self.own, sampler)

    def __del__(self) -> None:
        """For a function that returns at its NaN."""
        if self.stream.is_live and (self._step.backwards or self._watch.unused_note):
            self.stream.do_in_background(self.finish)

    @property
    def has_gradient(self) -> bool:
        return bool(self._step.backwards or self._step.late)

    # The loop's events, in the order that a step meets them.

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

    def after_backward(self, root: Any) -> None:
        if self._in_repeated_closure or threading.get_ident() != self._thread or self.parameters.is_staged:
            return
        step, reduced = self._step, self.own.end_reduction()
        glance = self._glance_at_new_gradients()
        in_fsdp, self.reductions.in_fsdp = self.reductions.in_fsdp, False
        if in_fsdp or reduced or (glance != self._before_backward and any(glance)) or self._changed_since_clip():
            step.loss.add(root)
            if not step.backwards and not self._probe.is_on_orphans:
                step.stale = self._held_values
        else:  # another model's backward, unless it reached only gradients that the probe does not look at
            if any(glance):
                step.loss.add(None)
            if step.late is not None or glance != step.glance or not step.backwards:
                step.glance = glance if step.glance is None else step.glance
                return
        self._settle(glance, reduced)

    def after_stage_forward(self, schedule: Any, stage: Any) -> None:
        if stage.is_last and self.parameters.is_staged and (loss := internals.pipeline_loss(schedule)) is not None:
            self._step.loss.add(*loss)

    def after_stage(self, stage: Any) -> None:
        """A pipeline divides its gradients by the count of micro-batches, so its backward ends only here."""
        if self.parameters.is_staged:
            self._settle(self._glance_at_new_gradients(), self.own.end_reduction() or self._step.reduced)

    def noted(self) -> None:
        self._step.is_spent = False

    def skip(self) -> None:
        self._commit(skipped=True)
        self._step.is_spent, self._step.glance = True, self._probe.glance()  # the loop may call `step` all the same

    def before_unscale(self, optimizer: object, scaler: Any) -> None:
        if self._is_ours(optimizer) and not self._in_scaler_step:
            scale, _ = internals.scaler_state(scaler, optimizer)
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
            self._step.clips = [*self._step.clips[-_MOST_CLIPS:], clip]

    def before_scaler_step(self, optimizer: object, scaler: Any) -> None:
        if self._is_ours(optimizer):
            self._in_scaler_step = False
            if internals.scaler_state(scaler, optimizer)[1] and not self._step.unscaled:  # by a subclass's own method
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

    def finish(self) -> None:
        """A job that stops at its NaN, before the update, still reports it."""
        step, note = self._step, self._watch.unused_note
        if not self.stream.is_live or step.is_spent:
            return
        if not self.has_gradient:
            if note is None and step.loss.is_known() and not step.looks_bad:
                return
            step.late = self._blank_shot()  # it stopped before backward, so any gradients are the last step's
        self._commit(skipped=True, only_if_bad=True)

    # Reading.

    def _is_ours(self, optimizer: object) -> bool:
        """A scaler may be handed a wrapper around the optimizer."""
        ours = self._optimizer()
        return ours is not None and getattr(optimizer, "param_groups", None) is ours.param_groups

    def _changed_since_clip(self) -> bool:
        versions = self._step.versions
        return versions is not None and versions != internals.gradient_versions(self.parameters.tensors)

    def _glance_at_new_gradients(self) -> Glance:
        if not self._step.backwards:
            self.parameters.refresh()
        self._probe.choose(self.parameters.tensors, self.parameters.orphans)
        return self._probe.glance()

    def _settle(self, glance: Glance, reduced: bool) -> None:
        """Backward has ended, and whatever was read before it is out of date."""
        step = self._step
        step.backwards += 1
        step.early, step.late, step.applied, step.versions, step.reduced = None, None, None, None, reduced
        step.edited = step.replaced = step.unscaled = step.is_spent = False
        if step.clips:
            step.overtaken_clips, step.clips = (step.overtaken_clips + step.clips)[-_MOST_CLIPS:], []
        self._reporter.has_seen_gradient = True
        # A loop may clear a bad gradient, and skip the step, before any other event.
        step.probe_was_bad = self._probe.sees_non_finite(self._remember(glance))
        if (step.looks_bad or self._edits.wants_reading(step.backwards)) and not self.parameters.has_copies:
            step.early = self._shoot()

    def _remember(self, glance: Glance) -> Soon[Glance]:
        """For `_look_for_edit`. Returns it with its values."""
        full = self._probe.with_values(glance)
        self._step.glance, self._step.far_glance = glance, full if isinstance(full, Later) else None
        return full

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

    def _is_clipped_by(self, clipped: list[Any]) -> bool:
        step = self._step
        if step.late is None and not step.backwards:
            self.parameters.refresh()
        if self._in_repeated_closure or not self.parameters.holds_any(clipped):
            return False
        if step.late is not None and is_replaced(step.glance or [], self._probe.glance()):
            self._discard()  # a loop that assigns its gradients did not step on the last ones
        return True

    def _begin_clip(self, clipped: list[Any]) -> Clip | None:
        if not self._is_clipped_by(clipped):
            return None
        self._clip_thread = threading.get_ident()
        self._clip = Clip(self._read())
        return self._clip

    def _read_for_update(self) -> None:
        step = self._step
        if step.late is None:
            self._read()
        elif (
            (step.glance is not None and self._probe.glance() != step.glance)
            or self._changed_since_clip()
            or any(clip.spreads_nan for clip in step.clips)
        ):
            step.applied = self._shoot()
        elif step.clips and is_far(step.glance or []):  # the clip's norm is not known yet
            step.applied_looks_bad = self._probe.sees_non_finite(self._probe.with_values(self._probe.glance()[:1]))

    def _read(self) -> Shot:
        step = self._step
        if step.late is None:
            self._look_for_edit()
            if not step.backwards:
                step.glance = self._glance_at_new_gradients()
            step.late = self._shoot()
            if self._clip_is_compiled and not step.backwards:
                step.facts.edited = True
                self.stream.give_notice(_ALL_COMPILED)
            if self._scales:  # before the update, when no rank can still be gathering its weights
                step.evidence = self._scales.weigh(self.parameters, step.facts.step)
        return step.late

    def _look_for_edit(self) -> None:
        step = self._step
        if step.late is not None or step.glance is None:
            return
        glance, far_glance, step.far_glance = self._probe.glance(), step.far_glance, None
        can_tell = step.backwards and not self.parameters.has_copies
        if glance != step.glance:
            step.is_spent &= is_cleared(glance) or (is_far(glance) and not is_replaced(step.glance, glance))
            if can_tell:
                step.edited = self._edits.loop_edits = True
                step.replaced |= is_replaced(step.glance, glance)
            step.glance = glance
        elif can_tell and far_glance is not None:  # an edit through `.data` shows only in the values
            differs = when_known(operator.ne, far_glance, self._probe.with_values(glance))
            step.edited = when_known(operator.or_, step.edited, differs)

    def _left_out(self) -> Sequence[int]:
        return self.parameters.orphans if self._step.orphans_are_stale else ()

    def _shoot(self) -> Shot:
        spans, frozen = self.parameters.locate_gradients(self._left_out())
        layout = self.parameters.layout
        terms = terms_of(self.parameters) if self.parameters.has_terms else []
        shot = Shot(layout, self.stream.read(spans, layout.names, frozen), not self._step.unscaled, terms)
        if spans.absent or spans.errors:
            shot.unread = {*spans.absent, *spans.errors}
        if spans.squares and all(one is not None for one in spans.squares) and not spans.rows[:, LENGTH].any():
            shot.far_squares = spans.squares
        return shot

    def _blank_shot(self) -> Shot:
        shot = self._shoot()
        shot.mark(range(len(shot.layout.names)), EXCLUDED)
        return shot

    # Committing.

    def _discard(self) -> None:
        """After a clip, the loop has thrown a step away. Before one, it may only be clearing a GAN's by-product."""
        step, alone = self._step, len(self._watch.streams) == 1
        # Ranks must count alike, whichever holds the NaN, and whatever one of them does by itself.
        if self._scales and step.late is not None:
            is_skip = step.reduced or not self.parameters.ddps
        elif self._scales:
            is_skip = alone and step.reduced and bool(self.parameters.ddps) and known_or(step.probe_was_bad, False)
        elif step.late is not None:
            is_skip = alone or step.late.looks_bad
        else:
            is_skip = alone and step.looks_bad
        if is_skip and not (step.late or step.early or self.parameters.has_copies):  # it was known too late to be read
            self._edits.cross_check_next()
            step.late = self._blank_shot()
        if is_skip and (shot := step.late or step.early):
            step.late = shot
            self._commit(skipped=True)
        else:
            self._step = Step(Facts(step.facts.step, discarded=step.facts.discarded + alone * step.backwards))
            self.own.take()

    def _commit(self, *, skipped: bool, only_if_bad: bool = False) -> None:
        step = self._step
        try:
            if not step.is_spent:
                step.facts.skipped = skipped
                shot = self._read()
                if step.learning_rate is None:
                    step.learning_rate = largest_rate(self._optimizer(), self.stream)
                # Distributed checkpointing takes such a step to make the optimizer's state.
                is_idle = not (step.backwards or skipped) and step.learning_rate == 0
                step.is_spent = is_idle and (isinstance(shot.soon, Later) or shot.reading.summaries.total().norm == 0)
            if not step.is_spent:
                step.facts.has_rival = 0 < step.backwards < self._watch.backwards - self.stepped_at
                note, after_backward = self._watch.take_note(self), self._watch.backwards > self.stepped_at
                self._reporter.report(step, note, after_backward, only_if_bad=only_if_bad)
        except BaseException as error:
            self.stream.lose_step("error", repr(error))
            raise
        finally:
            self._edits.end_step(step.backwards)
            if not only_if_bad:
                self._watch.stepped()
            self._step, self._thread = Step(Facts(step.facts.step + (not step.is_spent))), threading.get_ident()
            self._in_update = self._in_scaler_step = self._watch.in_update = False
            self.stepped_at, self._clip = self._watch.backwards, None
