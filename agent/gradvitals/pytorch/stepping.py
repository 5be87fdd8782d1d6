"""Keeps one optimizer's current step: takes its readings, and commits or discards it. `capture` says when."""

import operator
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from gradvitals.pytorch import internals, missing_hooks
from gradvitals.pytorch.clips import Clip
from gradvitals.pytorch.edits import Edits, Shot
from gradvitals.pytorch.evidence import OwnNorms, Scales, terms_of
from gradvitals.pytorch.parameters import Parameters
from gradvitals.pytorch.probe import Glance, Probe, is_cleared, is_far, is_replaced
from gradvitals.pytorch.reductions import Reductions
from gradvitals.pytorch.reporter import Reporter
from gradvitals.pytorch.sampler import Sampler, largest_rate
from gradvitals.pytorch.step import Step
from gradvitals.pytorch.watch import Watch
from gradvitals.stream import Stream
from gradvitals_kernels.later import Later, Soon, known_or, when_known
from gradvitals_kernels.spans import LENGTH
from gradvitals_protocol.messages import EXCLUDED, Facts

_ALL_COMPILED = (
    "backward and the clip both run inside torch.compile, so the gradients are read only after clipping. Leave "
    "either one uncompiled."
)
MOST_CLIPS = 64  # that a step remembers


class Stepping:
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
        self._loss_under_way: Any = None  # only where a hook of this backward may finalize DDP's reduction
        self._is_counted = False  # the backward under way, since such a hook has
        self._is_unchecked = False  # this torch lacks something without which the figures would be wrong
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

    def _changed_since_clip(self) -> bool:
        versions = self._step.versions
        return versions is not None and versions != internals.gradient_versions(self.parameters.tensors)

    def _glance_at_new_gradients(self) -> Glance:
        if not self._step.backwards:
            self.parameters.refresh()
        self._probe.choose(self.parameters.tensors, self.parameters.orphans)
        return self._probe.glance()

    def _settle(self, glance: Glance, reduced: bool) -> None:
        """Backward has ended, and so has its reduction."""
        self._count_backward()
        self._look_after_backward(glance, reduced)

    def _add_loss(self, root: Any) -> None:
        """Of a backward that has reached these gradients, and is about to be counted."""
        self._step.loss.add(root)
        if not self._step.backwards and not self._probe.is_on_orphans:
            self._step.stale = self._held_values

    def _count_without_looking(self) -> None:
        """For a backward whose reduction has not ended. If its end is never heard, the clip or the step reads it."""
        if not self._step.backwards:
            self.parameters.refresh()
        self._count_backward()
        self._step.glance, self._step.far_glance, self._step.probe_was_bad = None, None, False

    def _look_once_reduced(self) -> None:
        step = self._step
        step.awaits_reduction = bool(self.reductions.unfinished)
        if not step.awaits_reduction and step.late is None:
            self.reductions.in_fsdp = False
            self._look_after_backward(self._glance_at_new_gradients(), self.own.end_reduction())

    def _count_backward(self) -> None:
        """Whatever was read before it is out of date."""
        step = self._step
        step.backwards += 1
        step.early, step.late, step.applied, step.versions = None, None, None, None
        step.edited = step.replaced = step.unscaled = step.is_spent = False
        if step.clips:
            step.overtaken_clips, step.clips = (step.overtaken_clips + step.clips)[-MOST_CLIPS:], []
        self._reporter.has_seen_gradient = True

    def _look_after_backward(self, glance: Glance, reduced: bool) -> None:
        step = self._step
        step.reduced = reduced
        # A loop may clear a bad gradient, and skip the step, before any other event.
        step.probe_was_bad = self._probe.sees_non_finite(self._remember(glance))
        if (step.looks_bad or self._edits.wants_reading(step.backwards)) and not self.parameters.has_copies:
            step.early = self._shoot()

    def _remember(self, glance: Glance) -> Soon[Glance]:
        """For `_look_for_edit`. Returns it with its values."""
        full = self._probe.with_values(glance)
        self._step.glance, self._step.far_glance = glance, full if isinstance(full, Later) else None
        return full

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
            if missing := self._watch.missing_hooks:
                edits, scales = self._edits.loop_edits, step.loss_scale is not None
                self._is_unchecked |= missing_hooks.report_needed(
                    missing, self.stream, self.parameters, edits=edits, scales=scales
                )
            if self._is_unchecked:
                step.is_spent = True
                self.stream.pass_over_step()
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
            self._step = Step(Facts(step.facts.step + (not step.is_spent)))
            if not self._is_counted:  # else a hook of backward has stepped, perhaps on one of autograd's threads
                self._thread = threading.get_ident()
            self._in_update = self._in_scaler_step = self._watch.in_update = False
            self.stepped_at, self._clip = self._watch.backwards, None
