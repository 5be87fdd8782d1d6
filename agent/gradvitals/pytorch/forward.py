"""Watches forward: a sentinel on every module's output at every step, and full figures at a sampled step."""

import functools
import math
from collections import deque
from typing import Any
from weakref import ref

import torch
from torch import Tensor, is_grad_enabled

from gradvitals.activity import clock
from gradvitals.outlines import Modules
from gradvitals.pytorch import origins
from gradvitals.pytorch.far_sentinel import FarSentinel, FindOrigin
from gradvitals.pytorch.grading import plain, tensors_in
from gradvitals.pytorch.internals import backward_id, is_compiled, is_tracing, sequence_number, skip_code, version_of
from gradvitals.pytorch.measuring import Measuring
from gradvitals.pytorch.taps import Began, Tap
from gradvitals.pytorch.trace import Culprit
from gradvitals_kernels.activations import Activation, load_sampling, view_of
from gradvitals_kernels.devices.ports import is_capturing
from gradvitals_kernels.formats import FINITE, GLANCED
from gradvitals_kernels.later import Soon
from gradvitals_protocol.limits import MAX_MODULES
from gradvitals_protocol.messages import Origin
from gradvitals_protocol.text import clean_name

_TRAIL_CALLS = 32
_MOST_EXTENTS = 1_000_000
_COMPILED = "they run under torch.compile"
_UNSEEN = "no module's call has been seen, as when the model runs under torch.compile"


class Forward:
    """Holds no module, and no output."""

    def __init__(self, *, for_trace: bool, unseen_because: str | None) -> None:
        """`unseen_because` says why no module's call will be seen, if that is known."""
        self._unseen_because = unseen_because or _UNSEEN
        self.modules: Modules = {}
        self._taps: dict[int, Tap] = {}
        self._trail: deque[origins.Call] = deque(maxlen=_TRAIL_CALLS)
        self._unit_dim = -1
        self._has_new_places = self._has_new_modules = self._has_compiled = False
        self.measuring, self._far = Measuring(), FarSentinel()
        self._saw_compiled = False
        self.origin: Origin | None = None
        self._first_bad: Tap | None = None
        self._found = self._found_at = self._found_in_pass = self._passes = 0
        self._fed: origins.Weak | None = None  # what went into the module that tripped the sentinel
        self._is_told = self._has_run_backward = False  # with this origin
        # The autograd operations that each call made, by their sequence numbers.
        self._extents: deque[tuple[str, int, int]] | None = deque(maxlen=_MOST_EXTENTS) if for_trace else None

    @functools.cached_property
    def _sentinel(self) -> Any:
        """A worker that only imports the script never calls the model, and need not load the kernels."""
        return load_sampling().sentinel

    def follow(self, modules: list[tuple[str, torch.nn.Module]]) -> None:
        old, self._taps = self._taps, {}
        self._has_compiled = any(is_compiled(module) for _, module in modules)
        for name, module in modules[:MAX_MODULES]:
            kept = (tap := old.get(id(module))) is not None and tap.module() is module and tap.name == name
            self._taps[id(module)] = old.pop(id(module)) if kept else Tap(name, module, self.see)
        for tap in old.values():
            tap.remove()
            self._has_new_modules = True

    def stop(self) -> None:
        self.follow([])

    def see(
        self, tap: Tap, module: Any, began: Began | None, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        if began is None:
            self._saw_compiled = True
            return
        if not (is_grad_enabled() or module.training) or backward_id() != -1 or is_tracing():  # not a training pass
            return
        if tap.place is None:
            self._place(tap)
        if type(output) is not Tensor:
            output = plain(next(tensors_in(output), None))
        if (unit_dim := tap.unit_dim) is None:
            unit_dim = self._unit_dim
        elif tap.function is None:
            self._unit_dim = unit_dim
        if self._extents is not None:
            self._extents.append((tap.name, began[1], sequence_number()))
        if output is None:
            self._trail.append((tap, began[0], next(clock), None, 0, False, None))
            return
        reference, version, trail = ref(output), version_of(output), self._trail
        if not output.is_cpu:
            if is_capturing():
                return
            self._far.see(tap, began[0], next(clock), output, unit_dim, (args, kwargs))
        if self.measuring.measured is not None or tap.meters[0].wants_every_step:
            self.measuring.see(tap, output, unit_dim)
        if trail and (last := trail[-1])[3] is reference and last[4] == version:  # as a container hands it on
            found, vouched = GLANCED, last[5]
        elif tap.is_harmless or (view := view_of(output, unit_dim)) is None:
            found, vouched = GLANCED, False
        else:
            vouched = (found := self._sentinel(*view)) == FINITE or tap.multiplies
        fed = ref(args[0]) if args and type(args[0]) is Tensor else None
        trail.append((tap, began[0], next(clock), reference, version, vouched, fed))
        if found > FINITE and origins.is_bad(tap, output, found) and self._is_open_to_an_origin():
            self.origin, self._first_bad = origins.trace_back(list(trail), origins.has_bad_input(args, kwargs))
            self._found, self._found_at, self._found_in_pass, self._fed = found, next(clock), self._passes, fed
            self._is_told = self._has_run_backward = False
        if not tap.name:
            self._passes += 1
            self.measuring.end_pass()
            if self.origin is not None and began[0] < self._found_at:
                origins.check_model_input(self.origin, self._fed and self._fed(), args, kwargs)

    def _is_open_to_an_origin(self) -> bool:
        """The loop may have thrown away a pass that has had no backward."""
        is_doubtful = not self._has_run_backward and self._found_in_pass < self._passes
        return self.origin is None or self._is_told or is_doubtful

    def end_pass(self, root: Any) -> None:
        """Backward is about to start."""
        is_number = type(root) is Tensor and root.is_cpu and root.numel() == 1
        loss_is_bad = is_number and not math.isfinite(abs(root.item()))
        if self.origin is not None:
            was_thrown_away = is_number and not loss_is_bad and self._found_in_pass < self._passes - 1
            if self._is_told or (was_thrown_away and not self._has_run_backward):
                self.origin, self._is_told = None, False
        if loss_is_bad and self.origin is None and self._trail:
            self.origin, self._first_bad, self._found = *origins.trace_back(list(self._trail), None), FINITE
        self._has_run_backward = True
        self.measuring.end_pass()
        self._far.end_pass()
        self._trail.clear()
        if self._has_new_places:
            self._has_new_places = False
            for number, tap in enumerate(self._in_order(), 1):
                tap.place = number, 0

    def add_traced(self, culprit: Culprit | None) -> None:
        assert self._extents is not None
        if culprit is not None and self.origin is None:
            number = culprit.sequence_number
            where = next((name for name, first, end in self._extents if first <= number < end), None)
            self.origin, self._first_bad = Origin(culprit.phase, where or None), None
        if culprit is not None and self.origin is not None and culprit.phase == self.origin.phase:
            self.origin.operation = self.origin.operation or clean_name(culprit.detail)
        self._extents.clear()

    def end_step(self) -> FindOrigin | None:
        """The origin stays for any other optimizer that steps on the same backward."""
        find_far = self._far.end_step()
        if (origin := self.origin) is None:
            return find_far
        tap, found, self._is_told = self._first_bad if self._has_run_backward else None, self._found, True

        def find(loss_is_bad: bool, gradient_is_bad: bool) -> Origin:
            if tap is not None and not (loss_is_bad or gradient_is_bad):
                tap.harmless_grade = max(tap.harmless_grade, found)
            return origin

        return find

    def end_sample(self) -> tuple[dict[str, Soon[Activation]], str | None]:
        """Also says why any output could not be read."""
        measured, saw_compiled, self._saw_compiled = self.measuring.end_sample(), self._saw_compiled, False
        is_unseen = self._has_run_backward and self._taps and not any(tap.place for tap in self._taps.values())
        because = _COMPILED if saw_compiled or self._has_compiled else self._unseen_because if is_unseen else None
        return measured, because or self.measuring.unseen_because

    def update_modules(self) -> None:
        """Only at a sample: a mixture of experts meets new modules for a long time, and each change is sent."""
        if self._has_new_modules:
            self._has_new_modules = False
            self.modules = {tap.name: tap.function for tap in self._in_order()}

    def _place(self, tap: Tap) -> None:
        """After the furthest module of this pass: a shared one keeps the place of its first call."""
        furthest = max((call[0].place[0] for call in list(self._trail) if call[0].place), default=0)
        tap.place, self._has_new_places, self._has_new_modules = (furthest, next(clock) + 1), True, True

    def _in_order(self) -> list[Tap]:
        return sorted((tap for tap in self._taps.values() if tap.place), key=lambda tap: tap.place or ())


skip_code(Forward.see.__code__)
