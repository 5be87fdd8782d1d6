"""Decides when to read one optimizer's gradients, so that they are accumulated, unscaled and not yet clipped.

The reading is taken at the first of torch's clip functions, the scaler's step, and the optimizer's step (after its
closure's first call). A loop may edit its gradients before any of those. A probe after each backward shows that, as
does a second reading on a few steps; from then on every step is also read at the end of backward.
"""

import math
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from gradvitals.pytorch.parameters import Parameters
from gradvitals.pytorch.patches import enter
from gradvitals.pytorch.probe import Glance, Probe, is_cleared
from gradvitals.reading import Reading
from gradvitals.stream import Stream
from gradvitals_kernels.formats import ABS_MAX
from gradvitals_protocol.messages import Facts, Layout

_CROSS_CHECK_EVERY = 256
_SAME_NORM = 1e-5  # unscaling by a scale that is no power of two rounds each element


@dataclass(slots=True)
class _Shot:
    layout: Layout
    reading: Reading
    scaled: bool  # taken before any unscaling


@dataclass(slots=True)
class _Step:
    """What has been seen since the last step was committed."""

    facts: Facts
    backwards: int = 0
    glance: Glance | None = None  # the gradients as backward, or the scaler, left them
    early: _Shot | None = None  # at the end of the last backward
    late: _Shot | None = None  # at the clip or the step
    edited: bool = False
    unscaled: bool = False
    roots_finite: bool | None = None
    noted: Facts | None = None


class Capture:
    """The optimizer's hooks own this, and it holds the model and the optimizer weakly, so it keeps neither alive."""

    def __init__(self, stream: Stream, parameters: Parameters, optimizer: torch.optim.Optimizer, step: int) -> None:
        self.stream = stream
        self._parameters, self._probe = parameters, Probe()
        self._optimizer = weakref.ref(optimizer)
        self._thread = threading.get_ident()  # another thread's backward is another model's
        self._step = _Step(Facts(step))
        self._steps_done = self._next_cross_check = 0
        self._loop_edits = False
        self._fewest_backwards = 0
        self._in_update = self._in_scaler_step = self._in_repeated_closure = self._skip_was_noted = False

    # The loop's events, in the order that a step meets them. Each comes through `patches.enter`.

    def before_backward(self) -> None:
        step = self._step
        if step.late is not None and self._is_our_backward():
            step.glance = self._probe.glance()
            if is_cleared(step.glance) and not step.late.reading.is_finite():
                self._commit(skipped=True)  # the loop saw the clip's norm, and threw the step away

    def after_backward(self, roots: Any) -> None:
        if not self._is_our_backward():
            return
        step = self._step
        if not step.backwards:
            self._parameters.refresh()
        self._probe.choose(self._parameters.tensors)
        glance = self._probe.glance()
        if step.late is not None and glance == step.glance:
            return  # it was another model's backward
        step.backwards += 1
        step.glance, step.early, step.late = glance, None, None
        step.edited = step.unscaled = step.facts.clipped = self._skip_was_noted = False
        if step.roots_finite is not False:
            step.roots_finite = _are_finite(roots)
        if (
            self._loop_edits or self._steps_done >= self._next_cross_check
        ) and step.backwards >= self._fewest_backwards:
            step.early = self._shoot()

    def note(self, loss: Any, batch: object, skipped: bool, loss_scale: Any) -> None:
        self._skip_was_noted = False
        self._step.noted = self._step.noted or Facts(0)
        self.stream.describe(self._step.noted, loss, loss_scale, batch)
        if skipped:
            self._commit(skipped=True)
            self._skip_was_noted = True

    def before_unscale(self, optimizer: object, scale: torch.Tensor | None, unscaled: bool) -> None:
        if self._is_ours(optimizer) and not self._in_scaler_step and scale is not None:
            self._step.facts.loss_scale = self.stream.number("the loss scale", scale)
            self._look_for_edit()

    def after_unscale(self, optimizer: object) -> None:
        if self._is_ours(optimizer):
            self._step.unscaled = True
            if self._step.glance is not None and self._step.late is None:
                self._step.glance = self._probe.glance()

    def before_clip_by_norm(self, parameters: list[Any], max_norm: Any, total_norm: Any) -> None:
        if self._read_for_clip(parameters) and (total := self.stream.number("the clip's norm", total_norm)) is not None:
            self._step.facts.clipped |= total > float(max_norm)

    def before_clip_by_value(self, parameters: list[Any], clip_value: Any) -> None:
        if (shot := self._read_for_clip(parameters)) and not self._step.facts.clipped:
            positions = self._parameters.positions
            clipped = [positions[key] for key in map(id, parameters) if key in positions]
            self._step.facts.clipped = bool(shot.reading.summaries().table[clipped, ABS_MAX].max() > float(clip_value))

    def before_scaler_step(self, optimizer: object, scale: torch.Tensor | None, unscaled: bool) -> None:
        self._in_scaler_step = False
        if self._is_ours(optimizer):
            if unscaled and not self._step.unscaled:  # by a subclass's own method
                self._step.unscaled = True
                self._read().scaled = False
            self.before_unscale(optimizer, scale, unscaled)
            self._read()
            self._in_scaler_step, self._step.facts.skipped = True, True  # until the optimizer's step says otherwise

    def before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.stream.is_live or self._skip_was_noted:
            return None
        # A fused optimizer is called even after an overflow, and skips by itself.
        found_inf = getattr(optimizer, "found_inf", None) if self._in_scaler_step else None
        self._step.facts.skipped = found_inf is not None and bool(self.stream.number("found_inf", found_inf))
        self._in_update = True
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._watch(kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._watch(args[1]), *args[2:]), kwargs
        self._read()
        return None

    def after_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._skip_was_noted = False
        if self._in_update:  # the hooks fire twice for a subclass that calls `super().step()`
            self._commit(skipped=self._step.facts.skipped)

    def after_scaler_step(self, optimizer: object) -> None:
        if self._in_scaler_step and not self._skip_was_noted:
            self._commit(skipped=True)
        self._in_scaler_step = False

    def finish(self) -> None:
        """A job that stops at its NaN, before the update, still reports it."""
        if self.stream.is_live and self._step.backwards and not self._read().reading.is_finite():
            self._commit(skipped=True)

    # Reading and committing.

    def _is_ours(self, optimizer: object) -> bool:
        """A scaler may be handed a wrapper around the optimizer."""
        ours = self._optimizer()
        return ours is not None and getattr(optimizer, "param_groups", None) is ours.param_groups

    def _is_our_backward(self) -> bool:
        return not self._in_repeated_closure and threading.get_ident() == self._thread

    def _watch(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        """A line search calls the closure again at trial weights. The first call's gradient is the step's."""
        calls = 0

        def watched(*args: Any, **kwargs: Any) -> Any:
            nonlocal calls
            calls += 1
            self._in_repeated_closure = calls > 1
            try:
                loss = closure(*args, **kwargs)
            finally:
                self._in_repeated_closure = False
            if calls == 1:
                enter(self._read)
            return loss

        return watched

    def _read_for_clip(self, parameters: list[Any]) -> _Shot | None:
        if self._in_repeated_closure:
            return None
        if self._step.late is None and not self._step.backwards:
            self._parameters.refresh()
        return None if self._parameters.positions.keys().isdisjoint(map(id, parameters)) else self._read()

    def _read(self) -> _Shot:
        step = self._step
        if step.late is None:
            if not step.backwards:
                self._parameters.refresh()
            self._look_for_edit()
            step.late = self._shoot()
        return step.late

    def _look_for_edit(self) -> None:
        step = self._step
        if step.late is None and step.glance is not None and self._probe.glance() != step.glance:
            step.edited = self._loop_edits = True

    def _shoot(self) -> _Shot:
        spans, frozen = self._parameters.locate_gradients()
        layout = self._parameters.layout
        return _Shot(layout, self.stream.read(spans, layout.names, frozen), scaled=not self._step.unscaled)

    def _commit(self, *, skipped: bool) -> None:
        step = self._step
        try:
            facts, noted = step.facts, step.noted
            facts.skipped, facts.forward_finite, by_hand = skipped, step.roots_finite, False
            if noted is not None:
                facts.loss, facts.batch = noted.loss, noted.batch
                if facts.forward_finite is not False and noted.forward_finite is not None:
                    facts.forward_finite = noted.forward_finite
                if by_hand := facts.loss_scale is None and noted.loss_scale is not None:
                    facts.loss_scale = noted.loss_scale
            shot = self._choose(step, step.late or self._read(), by_hand)
            facts.scaled = shot.scaled and facts.loss_scale is not None and 0 < facts.loss_scale < math.inf
            self.stream.submit(shot.layout, facts, shot.reading)
        except Exception as error:
            self.stream.lose_step("error", repr(error))
            raise
        finally:
            if step.backwards:
                self._fewest_backwards = min(self._fewest_backwards or step.backwards, step.backwards)
            self._step, self._thread = _Step(Facts(step.facts.step + 1)), threading.get_ident()
            self._steps_done += 1
            self._in_update = self._in_scaler_step = False

    def _choose(self, step: _Step, late: _Shot, scaled_by_hand: bool) -> _Shot:
        """The early reading if the loop then shrank the gradient, as a clip does. A NaN is reported from either."""
        early, facts = step.early, step.facts
        if early is None:
            if step.edited:
                facts.edited, late.scaled = True, late.scaled and not scaled_by_hand
                self.stream.once.warn("edit", _EDITED.format(run=self.stream.settings.run, step=facts.step))
            return late
        before, after = (shot.reading.summaries().total().norm for shot in (early, late))
        if not math.isfinite(before):
            return early
        # Steps 0, 1, 4, 16 and 64, then now and then. A step that overflowed compares nothing, so it does not count.
        self._next_cross_check = self._steps_done + min(3 * self._steps_done or 1, _CROSS_CHECK_EVERY)
        if not math.isfinite(after) or math.isclose(before, after, rel_tol=_SAME_NORM * (not scaled_by_hand)):
            return late
        if scaled_by_hand:
            self._loop_edits, late.scaled = True, False
        before /= facts.loss_scale if facts.loss_scale and not late.scaled else 1
        if math.isclose(before, after, rel_tol=_SAME_NORM):
            return early
        self._loop_edits = True
        facts.clipped |= after < before
        return early if after < before or scaled_by_hand else late


_EDITED = (
    "{run} step {step}: the loop changed its gradients after backward, and this step's figures are from after that. "
    "Later steps are read at the end of backward too."
)


def _are_finite(roots: Any) -> bool | None:
    """Whether the loss that backward started from is finite, where that can be seen for free."""
    if type(roots) is torch.Tensor and roots.is_cpu and roots.numel() == 1 and roots.is_floating_point():
        return math.isfinite(roots.item())
    return None
