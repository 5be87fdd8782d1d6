"""What one rank of several reads beside its gradients, for the collector to compare with its peers'."""

import math
import zlib
from typing import Any

import torch

from gradvitals.pytorch import internals, patches, placements
from gradvitals.pytorch.internals import backward_id
from gradvitals.pytorch.parameters import Parameters
from gradvitals_kernels.activations import view_of
from gradvitals_kernels.arrays import as_numpy
from gradvitals_kernels.spans import locate
from gradvitals_kernels.summary import load_kernels, summarize_spans
from gradvitals_protocol.limits import MAX_REDUCTIONS, MAX_TERM_BYTES
from gradvitals_protocol.messages import Evidence, Layout

WEIGHT_ROTATION_STEPS = 8
_MOST_READ_ALONE = 2**19  # elements; more are worth sharing between threads


class OwnNorms:
    """The norm of this rank's gradient before each reduction. It keeps no parameter, since their hooks keep it."""

    def __init__(self) -> None:
        self.norms: list[float] = []
        self.group = 0
        self.is_begun = False  # by a forward of DDP
        self.per_step = 1  # reductions, in the last step that had any
        self._squares: float | None = None  # of the reduction under way
        self._unreadable = False
        self._pending: dict[int, Any] = {}
        self._flushing_in = -1  # the backward whose end will flush them
        self._hooked: list[Any] = []  # handles
        self._hooked_for: object = None
        self._hooks: list[tuple[dict[int, Any], int, Any]] = []
        self._armed = False

    def add(self, gradients: list[Any], group: int) -> None:
        spans = locate(gradients)
        self._unreadable |= bool(spans.errors)
        norm = summarize_spans(spans).total().norm
        self._squares, self.group = (self._squares or 0.0) + norm * norm, group

    def end_reduction(self) -> bool:
        """Returns whether there was one."""
        squares, self._squares, self.is_begun = self._squares, None, self.is_begun and self._squares is None
        if squares is not None and not self._unreadable:
            last = self.norms.pop() if len(self.norms) == MAX_REDUCTIONS else 0.0
            self.norms.append(math.sqrt(squares + last * last))
        return squares is not None

    def take(self) -> list[float]:
        self.end_reduction()
        norms, self.norms = self.norms, []
        self.per_step = len(norms) or self.per_step
        return norms

    # DDP reduces from hooks in C++, so only a hook on each parameter comes before it.

    def arm(self, parameters: Parameters) -> None:
        """Under `no_sync` the hooks are taken out, so that a micro-batch pays nothing for them."""
        ddps = [ddp for reference in parameters.ddps if (ddp := reference()) is not None]
        wanted = any(internals.will_reduce(ddp, in_pipeline=parameters.is_staged, begun=self.is_begun) for ddp in ddps)
        wanted = wanted and not self._unreadable and not internals.is_autograd_compiled()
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
            self._flushing_in = current
            internals.at_end_of_backward(patches.hook(self._flush))

    def _flush(self) -> None:
        pending, self._pending = self._pending, {}
        self.add(list(pending.values()), self.group)


internals.skip_code(OwnNorms._read_later.__code__)


class Scales:
    """Weighs a share of the replicated weights at each step. A name's turn depends only on the name and the step."""

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._layout: Layout | None = None
        self._turns: list[list[int]] = []

    def weigh(self, parameters: Parameters, step: int, evidence: Evidence) -> None:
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
        read = sorted(set(range(len(due))) - set(spans.absent) - spans.errors.keys())
        evidence.weighed, evidence.weights = [due[i] for i in read], summarize_spans(spans).table[read].tobytes()


def terms_of(parameters: Parameters) -> list[bytes]:
    """The values of the gradients that are sums still to be made: no summary of the terms gives the sum's norm."""
    terms, room = [], MAX_TERM_BYTES
    for position in [i for i, place in enumerate(parameters.layout.placements) if place.terms > 1]:
        values = parameters.gradient_at(position)
        fits = values is not None and values.is_cpu and values.is_floating_point() and 8 * values.numel() <= room
        if fits and (weight := placements.weight_of_term(parameters.tensors[position].grad)):
            terms.append(as_numpy(values.detach().to(torch.float64) * weight).tobytes())
        else:
            terms.append(b"")
        room -= len(terms[-1])
    return terms
