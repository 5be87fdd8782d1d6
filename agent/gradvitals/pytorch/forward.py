"""Watches forward: a sentinel on every module's output at every step, and full figures at a sampled step."""

import math
from collections import deque
from typing import Any
from weakref import ref

import torch
from torch import Tensor, is_grad_enabled

from gradvitals.outlines import Modules
from gradvitals.pytorch import origins
from gradvitals.pytorch.grading import plain, tensors_in
from gradvitals.pytorch.internals import backward_id, is_compiled, is_tracing, sequence_number, skip_code, version_of
from gradvitals.pytorch.taps import Began, Tap, clock
from gradvitals.pytorch.trace import Culprit
from gradvitals_kernels.activations import Activation, load_sampling, view_of
from gradvitals_kernels.formats import FINITE, GLANCED, HAS_INF
from gradvitals_protocol.limits import MAX_MODULES
from gradvitals_protocol.messages import Origin
from gradvitals_protocol.text import clean_name

_TRAIL_CALLS = 32
_MOST_EXTENTS = 1_000_000
_COMPILED = "they run under torch.compile"


class Forward:
    """Holds no module, and no output."""

    def __init__(self, *, for_trace: bool) -> None:
        self.modules: Modules = {}
        self._sentinel = load_sampling().sentinel
        self._taps: dict[int, Tap] = {}
        self._trail: deque[origins.Call] = deque(maxlen=_TRAIL_CALLS)
        self._unit_dim = -1
        self._has_new_places = self._has_new_modules = self._has_compiled = False
        self._measured: dict[str, Activation] | None = {}  # None between samples
        self._last_measured: tuple[object, int, Activation] | None = None
        self._unseen_because: str | None = None
        self.origin: Origin | None = None
        self._first_bad: Tap | None = None
        self._found = self._found_at = 0
        self._is_told = False
        # The autograd operations that each call made, by their sequence numbers.
        self._extents: deque[tuple[str, int, int]] | None = deque(maxlen=_MOST_EXTENTS) if for_trace else None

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
            self._unseen_because = _COMPILED
            return
        if not (is_grad_enabled() or module.training) or backward_id() != -1 or is_tracing():  # not a training pass
            return
        if tap.place is None:
            self._place(tap)
        if type(output) is not Tensor:
            output = plain(next(tensors_in(output), None))
        if (unit_dim := tap.unit_dim) is None:
            unit_dim = self._unit_dim
        elif tap.meter.function is None:
            self._unit_dim = unit_dim
        if self._extents is not None:
            self._extents.append((tap.name, began[1], sequence_number()))
        if output is None:
            self._trail.append((tap, began[0], next(clock), None, 0, False, None))
            return
        reference, version, trail = ref(output), version_of(output), self._trail
        if (measured := self._measured) is not None and tap.name not in measured:
            self._measure(tap, output, unit_dim, measured)
        if trail and (last := trail[-1])[3] is reference and last[4] == version:  # as a container hands it on
            found, vouched = GLANCED, last[5]
        elif tap.is_harmless or (view := view_of(output, unit_dim)) is None:
            found, vouched = GLANCED, False
        else:
            vouched = (found := self._sentinel(*view)) == FINITE or tap.multiplies
        fed = ref(args[0]) if args and type(args[0]) is Tensor else None
        trail.append((tap, began[0], next(clock), reference, version, vouched, fed))
        if found > FINITE and origins.is_bad(tap, output, found) and (self.origin is None or self._is_told):
            self._found, self._found_at, self._is_told = found, next(clock), False
            self.origin, self._first_bad = origins.trace_back(list(self._trail), origins.has_bad_input(args, kwargs))
        if self.origin is not None and not tap.name and began[0] < self._found_at:
            origins.check_model_input(self.origin, args, kwargs)

    def end_pass(self, root: Any) -> None:
        """Backward is about to start."""
        if self._is_told:
            self.origin, self._is_told = None, False
        is_number = type(root) is Tensor and root.is_cpu and root.numel() == 1
        if is_number and self.origin is None and self._trail and not math.isfinite(abs(root.item())):
            self.origin, self._first_bad, self._found = *origins.trace_back(list(self._trail), None), 0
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

    def end_step(self, *, was_finite: bool) -> None:
        """The origin stays for any other optimizer that steps on the same backward."""
        if self.origin is not None:
            if was_finite and self._first_bad is not None and self._found == HAS_INF:
                self._first_bad.may_hold_inf = True
            self._is_told = True

    def begin_sample(self) -> None:
        self._measured, self._last_measured, self._unseen_because = {}, None, None

    def end_sample(self) -> tuple[dict[str, Activation], str | None]:
        """Also says why any output could not be read."""
        measured, self._measured = self._measured or {}, None
        return measured, _COMPILED if self._has_compiled else self._unseen_because

    def update_modules(self) -> None:
        """Only at a sample: a mixture of experts meets new modules for a long time, and each change is sent."""
        if self._has_new_modules:
            self._has_new_modules = False
            self.modules = {tap.name: tap.meter.function for tap in self._in_order()}

    def _measure(self, tap: Tap, output: Tensor, unit_dim: int, measured: dict[str, Activation]) -> None:
        """A container, or a dropout that is off, hands on an output that has just been measured."""
        key = ref(output), version_of(output)
        if (last := self._last_measured) and last[0] is key[0] and last[1] == key[1] and not tap.meter.function:
            measured[tap.name] = last[2]._replace(pinned_share=math.nan, dead_share=math.nan)
        elif view := view_of(output, unit_dim):
            measured[tap.name] = tap.meter.measure(view)
            self._last_measured = *key, measured[tap.name]
        elif not (output.is_cpu or output.is_meta):
            self._unseen_because = f"they are on {output.device.type}, not in host memory"

    def _place(self, tap: Tap) -> None:
        """After the furthest module of this pass: a shared one keeps the place of its first call."""
        furthest = max((call[0].place[0] for call in list(self._trail) if call[0].place), default=0)
        tap.place, self._has_new_places, self._has_new_modules = (furthest, next(clock) + 1), True, True

    def _in_order(self) -> list[Tap]:
        return sorted((tap for tap in self._taps.values() if tap.place), key=lambda tap: tap.place or ())


skip_code(Forward.see.__code__)
