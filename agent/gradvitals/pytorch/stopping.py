"""`stop_on`: whether this rank has cause to stop, and one all-reduce so that every rank stops at the same step."""

import logging
import weakref
from collections.abc import Iterable

import torch
from torch import distributed

from gradvitals.log import say
from gradvitals.stream import Stream
from gradvitals_protocol.incidents import Kind

Kinds = str | Iterable[str] | None
_CAUSES = (None, *reversed(Kind))  # the ranks agree on the highest place in this, so a NaN is named first


def check_stop_on(value: Kinds) -> frozenset[str]:
    if value is not None and not isinstance(value, Iterable):
        raise TypeError(f"stop_on must be a set of incident kinds, such as {{'non_finite'}}, got {value!r}")
    kinds = [value] if isinstance(value, str) else list(value or ())
    if unknown := [kind for kind in kinds if kind not in list(Kind)]:
        raise ValueError(f"stop_on has the unknown kind {unknown[0]!r}; the kinds are {', '.join(sorted(Kind))}")
    return frozenset(kinds)


class Stopper:
    def __init__(self, streams: list[Stream], kinds: frozenset[str], model: torch.nn.Module) -> None:
        self.kinds = kinds
        self.cause: str | None = None  # the kind that the ranks have agreed to stop on
        self._streams, self._model = streams, weakref.ref(model)
        self._device: torch.device | None = None
        self._is_final = False

    def own_cause(self, *, wait: bool) -> str | None:
        """The collector's word comes some steps late, so a NaN does not wait for it."""
        for stream in self._streams:
            if Kind.NON_FINITE in self.kinds and stream.has_applied_nan(wait=wait):
                return Kind.NON_FINITE
            if heard := self.kinds & stream.link.kinds_heard:
                return max(heard, key=_CAUSES.index)
        return None

    def agree(self, *, wait: bool, is_last: bool = False) -> bool:
        """Once there is a cause, and after the last call, the answer stands and nothing is communicated."""
        if self.kinds and self.cause is None and not self._is_final:
            self.cause, self._is_final = self._of_any_rank(self.own_cause(wait=wait)), is_last
            if self.cause and (settings := self._streams[0].settings).rank == 0:
                say(logging.ERROR, f"{settings.run} is to stop: it has met {self.cause}, which is in stop_on")
        return self.cause is not None

    def _of_any_rank(self, cause: str | None) -> str | None:
        if not (has_group() and distributed.get_world_size() > 1):
            return cause
        self._device = self._device or device_for(distributed.get_backend_config(), self._model())
        place = torch.full((1,), _CAUSES.index(cause), dtype=torch.int32, device=self._device)
        distributed.all_reduce(place, distributed.ReduceOp.MAX)
        return _CAUSES[int(place)]


def has_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def device_for(backends: str, model: torch.nn.Module | None) -> torch.device:
    """`backends` reads like "cpu:gloo,cuda:nccl". The host is preferred, since it need not wait for the device.

    The model's own device comes before the current one, which is the same on every rank of a job that never sets it.
    """
    kinds = [pair.partition(":")[0] for pair in backends.split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    devices = (parameter.device for parameter in (() if model is None else model.parameters()))
    return next((device for device in devices if device.type in kinds), torch.device(kinds[0]))
