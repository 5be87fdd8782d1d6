"""What one rank of several reads beside its gradients, for the collector to compare with its peers'."""

import math
import zlib
from collections.abc import Iterable
from typing import Any

import torch

from gradvitals.pytorch import internals, patches, placements
from gradvitals.pytorch.internals import backward_id
from gradvitals.pytorch.parameters import Parameters
from gradvitals_kernels.activations import view_of
from gradvitals_kernels.arrays import as_numpy
from gradvitals_kernels.devices import ports
from gradvitals_kernels.later import Soon, is_known, value_of, when_known
from gradvitals_kernels.spans import locate
from gradvitals_kernels.summary import load_kernels, norm_on_host, summarize_spans
from gradvitals_protocol.limits import MAX_REDUCTIONS, MAX_TERM_BYTES
from gradvitals_protocol.messages import Evidence, Layout

WEIGHT_ROTATION_STEPS = 8
_MOST_READ_ALONE = 2**19  # elements; more are worth sharing between threads


class OwnNorms:
    """The norm of this rank's gradient before each reduction. It keeps no parameter, since their hooks keep it."""

    def __init__(self) -> None:
        self._norms: list[Soon[float]] = []
        self.group = 0
        self.is_begun = False  # by a forward of DDP
        self.was_reached = False  # by the backward under way, with a gradient for DDP to reduce
        self.per_step = 1  # reductions, in the last step that had any
        self._squares: float | None = None  # of the reduction under way
        self._far_norms: ports.Basket | None = None  # its part on a device
        self._unreadable = False
        self._pending: dict[int, Any] = {}
        self._flushing_in = -1  # the backward whose end will flush them
        self._hooked: list[Any] = []  # handles
        self._hooked_for: object = None
        self._hooks: list[tuple[dict[int, Any], int, Any]] = []
        self._armed = False

    def add(self, gradients: list[Any], group: int) -> None:
        if ports.is_capturing():
            return
        spans = locate(gradients)
        self._unreadable |= bool(spans.errors)
        if spans.remote:
            self._far_norms = self._far_norms or ports.Basket()
            with ports.unnoticed():
                for norms in ports.wide_norms(list(spans.remote.values())):
                    self._far_norms.add(norms)
        norm = norm_on_host(spans)
        self._squares, self.group = (self._squares or 0.0) + norm * norm, group

    def end_reduction(self) -> bool:
        """Returns whether there was one."""
        squares, self._squares, self.is_begun = self._squares, None, self.is_begun and self._squares is None
        far, self._far_norms = self._far_norms, None
        if squares is not None and not self._unreadable:
            self._norms.append(when_known(_norm_of, squares, far.send() if far else ()))
            if len(self._norms) > 2 * MAX_REDUCTIONS and is_known(self._norms[2 * MAX_REDUCTIONS - 1]):
                self._norms[: 2 * MAX_REDUCTIONS] = _within_limit(*map(value_of, self._norms[: 2 * MAX_REDUCTIONS]))
        return squares is not None

    def take(self) -> Soon[list[float]]:
        self.end_reduction()
        if not (norms := self._norms):
            return []
        self._norms, self.per_step = [], min(len(norms), MAX_REDUCTIONS)
        return when_known(_within_limit, *norms)

    # DDP reduces from hooks in C++, so only a hook on each parameter comes before it.

    def arm(self, parameters: Parameters) -> None:
        """Under `no_sync` the hooks are taken out, so that a micro-batch pays nothing for them."""
        ddps = [ddp for reference in parameters.ddps if (ddp := reference()) is not None]
        wanted = any(internals.will_reduce(ddp, in_pipeline=parameters.is_staged, begun=self.is_begun) for ddp in ddps)
        self.was_reached = wanted and (self._unreadable or internals.is_autograd_compiled())  # no hook will tell
        wanted = wanted and not self.was_reached
        if wanted and self._hooked_for is not parameters.ddps:
            self._hook(parameters, ddps)
        self._pending.clear()
        if wanted != self._armed:
            self._armed = wanted
            for hooks, key, hook in self._hooks:
                if wanted:
                    hooks[key] = hook
                else:
                    del hooks[key]

    def unhook(self) -> None:
        for handle in self._hooked:
            handle.remove()
        self._hooked, self._hooks, self._hooked_for, self._armed = [], [], None, False

    def _hook(self, parameters: Parameters, ddps: list[Any]) -> None:
        self.unhook()
        self._hooked_for, self._armed = parameters.ddps, True
        for ddp in ddps:
            self.group = placements.lowest_rank(ddp.process_group)
            hook = patches.hook(self._read_now) if ddp.gradient_as_bucket_view else self._read_later
            for parameter in internals.reduced_by(ddp):
                if parameter.requires_grad and id(parameter) in parameters.ids:
                    self._hooked.append(handle := parameter.register_post_accumulate_grad_hook(hook))
                    self._hooks.append((handle.hooks_dict_ref(), handle.id, hook))

    def _read_now(self, parameter: Any) -> None:
        """A bucket view is reduced in place as soon as this returns."""
        self.was_reached = True
        view = view_of(gradient) if type(gradient := parameter.grad) is torch.Tensor else None
        if view is None or view[1] > _MOST_READ_ALONE:
            self.add([gradient], self.group)
        else:
            self._squares = (self._squares or 0.0) + load_kernels().square_norm(*view[:3])

    def _read_later(self, parameter: Any) -> None:
        """Any other gradient stays the rank's own until DDP's callback, which is queued after this one.

        It cannot raise, and so does without the cost of `patches.hook`.
        """
        self._pending[id(parameter)] = parameter.grad
        if self._flushing_in != (current := backward_id()):
            self._flushing_in, self.was_reached = current, True
            internals.at_end_of_backward(patches.hook(self.flush))

    def flush(self) -> None:
        pending, self._pending = self._pending, {}
        if pending:
            self.add(list(pending.values()), self.group)


internals.skip_code(OwnNorms._read_later.__code__)


def _norm_of(squares: float, norms: Iterable[float]) -> float:
    return math.sqrt(squares + sum(norm * norm for norm in norms))


def _within_limit(*norms: float) -> list[float]:
    """The last one stands for any that are past the limit."""
    last = MAX_REDUCTIONS - 1
    return [*norms[:last], _norm_of(0, norms[last:])] if len(norms) > MAX_REDUCTIONS else list(norms)


class Scales:
    """Weighs a share of the replicated weights at each step. A name's turn depends only on the name and the step."""

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._layout: Layout | None = None
        self._turns: list[list[int]] = []

    def weigh(self, parameters: Parameters, step: int) -> Soon[Evidence]:
        if self._layout is not (layout := parameters.layout):
            self._layout, self._turns = layout, [[] for _ in range(WEIGHT_ROTATION_STEPS)]
            for position, (name, place) in enumerate(zip(layout.names, layout.placements, strict=True)):
                if 0 < place.shards < self._world_size or place.group is not None:
                    self._turns[zlib.crc32(name.encode()) % WEIGHT_ROTATION_STEPS].append(position)
        due = [
            position
            for position in self._turns[step % WEIGHT_ROTATION_STEPS]
            if parameters.tensors[position].requires_grad and layout.shapes[position] is not None
        ]
        spans = locate(map(parameters.weights_at, due))
        summaries = summarize_spans(spans)
        read = sorted(set(range(len(due))) - set(spans.absent) - spans.errors.keys())
        weighed = [due[i] for i in read]
        return when_known(lambda found: Evidence(weighed=weighed, weights=found.table[read].tobytes()), summaries)


def terms_of(parameters: Parameters) -> list[Soon[bytes]]:
    """The values of the gradients that are sums still to be made: no summary of the terms gives the sum's norm."""
    terms: list[Soon[bytes]] = []
    room = MAX_TERM_BYTES
    for position in [i for i, place in enumerate(parameters.layout.placements) if place.terms > 1]:
        values = parameters.gradient_at(position)
        fits = values is not None and values.is_floating_point() and 8 * values.numel() <= room
        if fits and (weight := placements.weight_of_term(parameters.tensors[position].grad)):
            with ports.unnoticed():
                fetched = as_numpy(values.detach().double()) if values.is_cpu else ports.send_floats(values)
            terms.append(when_known(_weighted, fetched, weight))
            room -= 8 * values.numel()
        else:
            terms.append(b"")
    return terms


def _weighted(values: Any, weight: float) -> bytes:
    return bytes((values.astype(float) * weight).tobytes())
