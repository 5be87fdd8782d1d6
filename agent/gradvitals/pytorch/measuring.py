"""Takes the full figures of each module's output during a sampled step."""

import math
from weakref import ref

from torch import Tensor, is_grad_enabled

from gradvitals.pytorch.internals import version_of
from gradvitals.pytorch.taps import Tap
from gradvitals_kernels.activations import Activation, Meter, View, view_of
from gradvitals_kernels.later import Soon, when_known

_MOST_CALLS = 32  # of one module in a pass
_PLAIN = Meter(None)


class Measuring:
    """A sample has each module's first call, with the worst shares of a function's calls in that pass."""

    def __init__(self) -> None:
        self.measured: dict[str, Soon[Activation]] | None = {}  # None between samples
        self.unseen_because: str | None = None
        self._calls: dict[Tap, int] = {}  # in this pass
        self._is_first_pass = True
        self._last: tuple[object, int, Soon[Activation]] | None = None  # an output, its version and its figures

    def see(self, tap: Tap, output: Tensor, unit_dim: int) -> None:
        measured, is_frozen = self.measured, is_grad_enabled() and not output.requires_grad
        call = self._calls[tap] = self._calls.get(tap, -1) + 1
        if tap.function and call < _MOST_CALLS and not is_frozen and (view := _view_of(output, unit_dim)):
            tap.meters += [Meter(tap.function) for _ in range(len(tap.meters), call + 1)]
            if measured is not None and (self._is_first_pass or tap.name not in measured):
                figures = tap.meters[call].measure_tensor(output, view)
                measured[tap.name] = when_known(_with_worse_shares, measured.get(tap.name, figures), figures)
            elif tap.meters[call].wants_every_step and output.is_cpu:
                tap.meters[call].count_firings(view)
        elif measured is not None and tap.name not in measured:
            self._measure_plainly(tap.name, output, measured)

    def _measure_plainly(self, name: str, output: Tensor, measured: dict[str, Soon[Activation]]) -> None:
        """A container, or a dropout that is off, hands on an output that has just been measured."""
        reference, version = ref(output), version_of(output)
        if self._last and self._last[0] is reference and self._last[1] == version:
            measured[name] = self._last[2]
        elif view := _view_of(output, -1):
            measured[name] = _PLAIN.measure_tensor(output, view)
            self._last = reference, version, measured[name]
        elif output.device.type == "xla":
            self.unseen_because = "they are on xla, which has no memory to read"

    def end_pass(self) -> None:
        if self._calls:
            self._calls, self._is_first_pass = {}, False

    def begin_sample(self) -> None:
        self.measured, self.unseen_because, self._last, self._is_first_pass = {}, None, None, True

    def end_sample(self) -> dict[str, Soon[Activation]]:
        measured, self.measured = self.measured or {}, None
        return measured


def _view_of(output: Tensor, unit_dim: int) -> View | None:
    return view_of(output, unit_dim, on_device=not output.is_cpu)


def _with_worse_shares(first: Activation, other: Activation) -> Activation:
    pairs = {name: (getattr(first, name), getattr(other, name)) for name in ("pinned_share", "dead_share")}
    return first._replace(**{name: b if math.isnan(a) or b > a else a for name, (a, b) in pairs.items()})
