"""What was seen of one step, and how that becomes the figures that are sent."""

import math
from dataclasses import dataclass, field

from gradvitals.pytorch.edits import Edits, Shot
from gradvitals.pytorch.evidence import OwnNorms
from gradvitals.pytorch.losses import Loss
from gradvitals.pytorch.parameters import Parameters
from gradvitals.pytorch.probe import Glance
from gradvitals.pytorch.sampler import Sampler
from gradvitals.stream import Stream
from gradvitals_protocol.messages import EXCLUDED, MISSING, UNOBSERVED, Evidence, Facts

_EDITED = (
    "{run} step {step}: the loop changed its gradients after backward, and this step's figures are from after that. "
    "Later steps are read at the end of backward too."
)
_NONE_SEEN = (
    "backward ran, but left no `.grad` on the model. Either the loss does not depend on it, or the framework keeps "
    "gradients elsewhere"
)


@dataclass(slots=True)
class Step:
    """What has been seen since the last step was committed, or its gradients were cleared."""

    facts: Facts
    loss: Loss = field(default_factory=Loss)
    backwards: int = 0  # from the first that reached these gradients
    glance: Glance | None = None  # the gradients as backward, the scaler or a clip left them
    versions: int | None = None  # of all the gradients, as a clip left them
    early: Shot | None = None  # at the end of the last backward
    late: Shot | None = None  # at the clip or the step
    evidence: Evidence | None = None
    reduced: bool = False  # by a framework, in the last backward
    probe_was_bad: bool = False  # at the end of the last backward
    clipped_by_value: bool = False  # which makes an Inf finite
    clip_spread_nan: bool = False  # perhaps from gradients that are not watched
    edited: bool = False
    replaced: bool = False
    unscaled: bool = False
    orphans_are_stale: bool = False  # nothing has cleared their gradients
    is_spent: bool = False  # these gradients were already reported, as a skipped step

    @property
    def looks_bad(self) -> bool:
        return self.probe_was_bad or not math.isfinite(self.loss.value(None) or 0)


class Reporter:
    def __init__(self, stream: Stream, parameters: Parameters, edits: Edits, own: OwnNorms, sampler: Sampler) -> None:
        self.has_seen_gradient = False
        self._stream, self._parameters, self._edits, self._own = stream, parameters, edits, own
        self._sampler = sampler

    def report(self, step: Step, note: Facts | None, after_backward: bool) -> None:
        facts, shot, own_norms, parameters = step.facts, step.late, self._own.take(), self._parameters
        assert shot is not None
        if step.replaced:  # the loop assigned its gradients, and backward's loss may have nothing to do with them
            step.loss.add(None)
        by_hand = _describe(facts, step.loss, note)
        if facts.loss_scale is not None and parameters.orphans:  # nothing unscales or clears their gradients
            for one in (step.early, shot):
                if one is not None and one.layout is parameters.layout:
                    one.reading = one.reading.marked(parameters.orphans, EXCLUDED)
        if step.edited and not math.isfinite(facts.loss or 0):
            facts.repaired |= shot.reading.is_finite()
        if step.early is not None:
            unreduced = step.evidence is not None and not (step.reduced and parameters.is_all_declared)
            shot, own_norm = self._edits.choose(
                step.early, shot, facts, scaled_by_hand=by_hand, replaced=step.replaced, unreduced=unreduced
            )
            own_norms = own_norms or ([] if own_norm is None else [own_norm])
        elif step.edited or parameters.has_copies:
            facts.edited, shot.scaled = facts.edited or step.edited, shot.scaled and not by_hand
            if step.edited:
                self._stream.once.warn("edit", _EDITED.format(run=self._stream.settings.run, step=facts.step))
        facts.scaled = shot.scaled and facts.loss_scale is not None and 0 < facts.loss_scale < math.inf
        if not self.has_seen_gradient and after_backward:
            self._check_for_hidden_gradients(shot)
        if evidence := step.evidence:
            evidence.own_norms, evidence.own_group, evidence.terms = own_norms, self._own.group, shot.terms
            if shot.layout is not parameters.layout:
                evidence.weighed, evidence.weights = [], b""
        layout, sample = self._sampler.end_step(shot, facts)
        self._stream.submit(layout, facts, shot.reading, evidence, sample)

    def _check_for_hidden_gradients(self, shot: Shot) -> None:
        model = self._parameters.model()
        tensors = [*self._parameters.tensors, *(() if model is None else model.parameters())]
        self.has_seen_gradient = any(tensor.grad is not None for tensor in tensors)
        if not self.has_seen_gradient:
            missing = [i for i, state in enumerate(memoryview(shot.reading.states).cast("b")) if state == MISSING]
            shot.reading = shot.reading.marked(missing, UNOBSERVED, _NONE_SEEN)


def _describe(facts: Facts, loss: Loss, note: Facts | None) -> bool:
    """Fills in the loss and what the user noted. Returns whether the loop scales its loss by hand."""
    by_hand = note is not None and facts.loss_scale is None and note.loss_scale is not None
    if note is not None:
        facts.loss_scale, facts.batch = note.loss_scale if by_hand else facts.loss_scale, note.batch
    facts.loss = loss.value(facts.loss_scale)
    if note is not None and note.loss is not None and math.isfinite(facts.loss or 0):  # a log may hide a NaN
        facts.loss = note.loss
    facts.forward_finite = None if facts.loss is None else math.isfinite(facts.loss)
    return by_hand
