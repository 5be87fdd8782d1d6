"""Turns what was seen of a step into the figures that are sent."""

import math
from dataclasses import dataclass

from gradvitals.notes import Note
from gradvitals.outbox import Entry
from gradvitals.pytorch.clips import remove_every_inf
from gradvitals.pytorch.edits import Edits, Shot
from gradvitals.pytorch.evidence import OwnNorms
from gradvitals.pytorch.parameters import Parameters
from gradvitals.pytorch.sampler import Sampler
from gradvitals.pytorch.step import Step
from gradvitals.stream import Stream
from gradvitals_kernels.later import value_of
from gradvitals_protocol.messages import EXCLUDED, MISSING, UNOBSERVED, Layout

_EDITED = (
    "{run} step {step}: the loop changed its gradients after backward, and this step's figures are from after that. "
    "Later steps are read at the end of backward too."
)
_NONE_SEEN = (
    "backward ran, but left no `.grad` on the model. Either the loss does not depend on it, or the framework keeps "
    "gradients elsewhere"
)


@dataclass(slots=True)
class _Model:
    """As it was when the step ended."""

    layout: Layout
    orphans: list[int]
    has_copies: bool
    is_all_declared: bool
    hides_gradients: bool


class Reporter:
    def __init__(self, stream: Stream, parameters: Parameters, edits: Edits, own: OwnNorms, sampler: Sampler) -> None:
        self.has_seen_gradient = False
        self._stream, self._parameters, self._edits, self._own = stream, parameters, edits, own
        self._sampler = sampler

    def report(self, step: Step, note: Note | None, after_backward: bool, *, only_if_bad: bool) -> None:
        assert step.late is not None
        parameters, facts, own_norms, own_group = self._parameters, step.facts, self._own.take(), self._own.group
        hides = after_backward and not self.has_seen_gradient and not self._look_for_gradients()
        model = _Model(parameters.layout, parameters.orphans, parameters.has_copies, parameters.is_all_declared, hides)
        add_sample = self._sampler.end_step(facts)

        def finish() -> Entry | None:
            """Perhaps later, and on another thread: it must not look at the model."""
            shot, own_norm = self._conclude(step, note, model)
            if only_if_bad and shot.reading.is_finite() and math.isfinite(facts.loss or 0):
                return None
            if evidence := value_of(step.evidence):
                evidence.own_norms = value_of(own_norms) or ([] if own_norm is None else [own_norm])
                evidence.own_group, evidence.terms = own_group, [value_of(term) for term in shot.terms]
                if shot.layout is not model.layout:
                    evidence.weighed, evidence.weights = [], b""
            layout, sample = add_sample(shot)
            return Entry(layout, facts, shot.reading, evidence, sample)

        self._stream.submit(facts, finish)

    def _look_for_gradients(self) -> bool:
        model = self._parameters.model()
        tensors = [*self._parameters.tensors, *(() if model is None else model.parameters())]
        self.has_seen_gradient = any(tensor.grad is not None for tensor in tensors)
        return self.has_seen_gradient

    def _conclude(self, step: Step, note: Note | None, model: _Model) -> tuple[Shot, float | None]:
        """Fills in the facts. Returns the step's reading, and this rank's own norm if the loop reduced by hand."""
        facts, own_norm = step.facts, None
        by_hand = _describe(step, note)
        early, shot = _judge_clips(step)
        if facts.loss_scale is not None and model.orphans:  # nothing unscales or clears their gradients
            for one in (early, shot):
                if one is not None and one.layout is model.layout:
                    one.mark(model.orphans, EXCLUDED)
        if edited := value_of(step.edited):
            self._edits.loop_edits = True
            facts.repaired |= not math.isfinite(facts.loss or 0) and shot.reading.is_finite()
        if early is not None:
            unreduced = step.evidence is not None and not (step.reduced and model.is_all_declared)
            shot, own_norm = self._edits.choose(
                early, shot, facts, scaled_by_hand=by_hand, replaced=step.replaced, unreduced=unreduced
            )
        elif edited or model.has_copies:
            facts.edited, shot.scaled = facts.edited or edited, shot.scaled and not by_hand
            if edited:
                self._stream.once.warn("edit", _EDITED.format(run=self._stream.settings.run, step=facts.step))
        facts.scaled = shot.scaled and facts.loss_scale is not None and 0 < facts.loss_scale < math.inf
        if model.hides_gradients:
            missing = [i for i, state in enumerate(memoryview(shot.reading.states).cast("b")) if state == MISSING]
            shot.mark(missing, UNOBSERVED, _NONE_SEEN)
        return shot, own_norm


def _describe(step: Step, note: Note | None) -> bool:
    """Fills in the single figures, and what the user noted. Returns whether the loop scales its loss by hand."""
    facts, by_hand, noted_loss = step.facts, False, None
    facts.loss_scale, facts.learning_rate = value_of(step.loss_scale), value_of(step.learning_rate)
    facts.skipped, facts.stale = facts.skipped or bool(value_of(step.found_inf)), value_of(step.stale)
    if note is not None:
        facts.batch, noted_loss, noted_scale = value_of(note.batch), value_of(note.loss), value_of(note.loss_scale)
        if by_hand := facts.loss_scale is None and noted_scale is not None:
            facts.loss_scale = noted_scale
    if step.replaced:  # the loop assigned its gradients, and backward's loss may have nothing to do with them
        step.loss.add(None)
    facts.loss = step.loss.value(facts.loss_scale)
    if noted_loss is not None and math.isfinite(facts.loss or 0):  # a log may hide a NaN
        facts.loss = noted_loss
    facts.forward_finite = None if facts.loss is None else math.isfinite(facts.loss)
    return by_hand


def _judge_clips(step: Step) -> tuple[Shot | None, Shot]:
    """The early reading and the late one. An edit since the clip changes no figure, unless it adds or removes a NaN."""
    facts, early, late = step.facts, step.early, step.late
    assert late is not None
    if step.overtaken_clips:
        for clip in step.overtaken_clips:
            clip.judge(facts)
        facts.edited |= facts.clipped  # what a clip took from an earlier backward cannot be read back
        facts.clip_factor = None
    for clip in step.clips:
        clip.judge(facts)
    if step.applied is None:
        if step.clips and not late.reading.is_finite():
            is_cured = any(clip.spoils_everything for clip in step.clips) and not value_of(step.applied_looks_bad)
            facts.repaired = is_cured or remove_every_inf(step.clips)
        return early, late
    facts.clip_factor = None
    if step.applied.reading.is_finite():
        facts.repaired = not late.reading.is_finite()
    elif late.reading.is_finite():
        return None, step.applied
    return early, late
