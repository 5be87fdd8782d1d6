"""The sentinel for outputs on a device: one small reduction for each, sent together when the pass ends.

By the time that they are known the outputs are gone, so nothing can be read again as `origins` does on the host.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor

from gradvitals.pytorch import origins
from gradvitals.pytorch.grading import plain, tensors_in
from gradvitals.pytorch.internals import version_of
from gradvitals.pytorch.taps import Tap
from gradvitals_kernels.activations import view_of
from gradvitals_kernels.devices import ports, sampling
from gradvitals_kernels.formats import FINITE, HAS_INF, HAS_NAN
from gradvitals_kernels.later import Soon, is_known, value_of, when_known
from gradvitals_protocol.messages import Clue, Origin

FindOrigin = Callable[[bool, bool], Origin | None]  # given whether the loss and the gradients are bad
_MOST_CALLS = 2048  # in one copy; each holds 512 bytes of the device until then
_MOST_PASSES = 16  # that are known to hold a bad value
_MOST_ARGUMENTS = 4


class _Look(NamedTuple):
    slot: int
    is_whole: bool
    is_float16: bool
    is_scalar: bool
    may_be_mask: bool


class _Call(NamedTuple):
    tap: Tap
    began: int
    ended: int
    look: _Look | None
    has_sure_input: bool  # its input holds no floats, or is known if the outputs before it are


class _Pass(NamedTuple):
    calls: list[_Call]
    arguments: list[_Look]  # of the model
    largest: list[float]  # by slot

    def grade(self, look: _Look | None) -> int:
        if look is None or math.isfinite(value := self.largest[look.slot]):
            return FINITE
        return HAS_NAN if math.isnan(value) else FINITE if look.may_be_mask else HAS_INF

    def has_bad_value(self) -> bool:
        return not all(map(math.isfinite, self.largest))


class FarSentinel:
    def __init__(self) -> None:
        self._passes: list[Soon[_Pass]] = []  # since the last step
        self._is_told = False
        self._begin_pass()

    def _begin_pass(self) -> None:
        self._calls: list[_Call] = []
        self._arguments: list[_Look] = []
        self._basket = ports.Basket()
        self._last: tuple[object, int, _Look | None] = None, 0, None  # an output, its version and its look
        self._last_is_sure = False

    def see(self, tap: Tap, began: int, ended: int, output: Tensor, unit_dim: int, given: tuple[Any, Any]) -> None:
        fed = given[0][0] if given[0] else None
        follows = type(fed) is Tensor and self._last[0] is ref(fed) and (fed is output or self._is_unchanged(fed))
        has_sure_input = (follows and self._last_is_sure) or (type(fed) is Tensor and not fed.is_floating_point())
        if self._last[0] is ref(output) and self._is_unchanged(output):  # as a container hands it on
            look = self._last[2]
        else:
            look = None if tap.is_harmless else self._look_at(output, unit_dim)
            self._last = ref(output), version_of(output), look
            self._last_is_sure = has_sure_input if tap.is_harmless else bool(look and (look.is_whole or tap.multiplies))
        self._calls.append(_Call(tap, began, ended, look, has_sure_input))
        if not tap.name:
            arguments = (plain(one) for one in tensors_in(given, 4) if one.is_floating_point())
            looks = (self._look_at(one, -1) for one in itertools.islice(arguments, _MOST_ARGUMENTS) if one is not None)
            self._arguments += [look._replace(may_be_mask=i > 0) for i, look in enumerate(looks) if look]
        if len(self._calls) >= _MOST_CALLS:
            self.end_pass()

    def _is_unchanged(self, tensor: Tensor) -> bool:
        return self._last[1] == version_of(tensor)

    def _look_at(self, tensor: Tensor, unit_dim: int) -> _Look | None:
        if (view := view_of(tensor, unit_dim, on_device=True)) is None:
            return None
        largest, is_whole = sampling.sentinel(tensor, *view[3:])
        is_float16 = tensor.dtype is torch.float16
        may_be_mask = not (tensor.requires_grad or is_float16)
        return _Look(self._basket.add([largest]), is_whole, is_float16, view[1] == 1, may_be_mask)

    def end_pass(self) -> None:
        if self._calls:
            earlier = [] if self._is_told else self._passes
            earlier = [one for one in earlier if not is_known(one) or value_of(one).has_bad_value()]
            earlier = [one for i, one in enumerate(earlier) if i < _MOST_PASSES or not is_known(one)]
            calls, arguments, basket = self._calls, self._arguments, self._basket
            self._begin_pass()
            self._passes, self._is_told = [*earlier, when_known(_Pass, calls, arguments, basket.send())], False

    def end_step(self) -> FindOrigin | None:
        """The passes stay for any other optimizer that steps on the same backward."""
        self.end_pass()
        passes, self._is_told = self._passes, True
        return (lambda *flaws: _origin_of(list(map(value_of, passes)), *flaws)) if passes else None


def _origin_of(passes: list[_Pass], loss_is_bad: bool, gradient_is_bad: bool) -> Origin | None:
    if not (loss_is_bad or gradient_is_bad):
        last = passes[-1]  # the loop may have thrown an earlier one away
        for call in last.calls if last.has_bad_value() else ():
            call.tap.harmless_grade = max(call.tap.harmless_grade, last.grade(call.look))
        return None
    for one in passes if loss_is_bad else map(_without_spare_calls, passes):
        states = [_is_clean(call, one) for call in one.calls]
        if False in states:
            return _trace_back(one, states)
    return _trace_back(one, states) if loss_is_bad else None


def _without_spare_calls(within: _Pass) -> _Pass:
    """The model's last call alone. A loop may have thrown away those before it, whose NaN then reached no loss."""
    ends = [i + 1 for i, call in enumerate(within.calls) if not call.tap.name]
    return within._replace(calls=within.calls[ends[-2] :]) if len(ends) > 1 else within


def _is_clean(call: _Call, within: _Pass) -> bool | None:
    if within.grade(call.look) > call.tap.harmless_grade:
        return False
    return (call.look is not None and (call.look.is_whole or call.tap.multiplies)) or None


def _trace_back(within: _Pass, states: list[bool | None]) -> Origin:
    calls, first = within.calls, states.index(False) if False in states else len(states)
    last_clean = next((i for i in reversed(range(first)) if states[i]), None)
    is_doubtful = last_clean is not None and (look := calls[last_clean].look) and look.is_float16 and not look.is_whole
    if last_clean is not None and is_doubtful:  # one value may have overflowed, which only a later product shows
        states[last_clean] = None
    if first == len(calls):
        return origins.place(calls, states, None)
    call, look = calls[first], calls[first].look
    assert look is not None
    overflowed = look.is_float16 and within.grade(look) == HAS_INF
    has_good_input = not is_doubtful and (call.has_sure_input or (overflowed and call.tap.multiplies))
    origin = origins.place(calls, states, origins.Suspect(not has_good_input, look.is_scalar, overflowed, False))
    if origin.before is not None:
        origin.includes_before = True
        if origin.after is None and any(map(within.grade, within.arguments)):
            origin.clue = Clue.INPUT
        elif origin.clue is Clue.INPUT:
            origin.clue = None
    return origin
