"""Hears DDP, FSDP and pipelines at work, and reads this rank's own gradient just before FSDP reduces it.

A reduction usually ends inside backward. A loop may instead end it later, with `finalize_backward`. Until then the
gradients are still the rank's own, or are being written.
"""

from typing import Any

from gradvitals.pytorch import internals, placements
from gradvitals.pytorch.evidence import OwnNorms
from gradvitals.pytorch.parameters import Parameters
from gradvitals.stream import Stream


class Reductions:
    def __init__(self, stream: Stream, parameters: Parameters, own: OwnNorms) -> None:
        self.stream, self._parameters, self._own = stream, parameters, own
        self.in_fsdp = False  # its backward has reached these parameters; with sync off, nothing shows in `.grad`
        self.expected: set[int] = set()  # the id of each DDP that the loop will finalize, from forward until backward
        self.unfinished: set[int] = set()  # the id of each DDP and FSDP2 group that has yet to finalize its backward

    def meet_wrapper(self, wrapper: Any) -> None:
        self._parameters.meet(wrapper)

    def before_ddp_forward(self, ddp: Any) -> None:
        self._parameters.meet(ddp)
        if self._parameters.is_inside(ddp) and internals.begins_a_reduction(ddp):
            self._own.is_begun = True
            if internals.is_finalized_by_hand(ddp):
                self.expected.add(id(ddp))
            else:
                self.expected.discard(id(ddp))

    def has_ddp_begun(self) -> bool:
        """Whether this backward has begun a reduction that the loop will finalize. It may be another model's."""
        if not (self.expected and self._own.was_reached):
            return False
        self.unfinished |= self.expected
        self.expected.clear()
        return True

    def in_fsdp1_backward(self, wrapper: Any, handle: Any) -> None:
        self._parameters.meet(wrapper)
        tensors, gradient = internals.fsdp1_backward(wrapper, handle)
        if self._parameters.holds_any(tensors):
            self.in_fsdp = True
            if gradient is not None:
                self._own.add([gradient], placements.lowest_rank(wrapper.process_group))

    def in_fsdp2_backward(self, group: Any) -> None:
        if id(group) in self.unfinished or self._parameters.holds_any(internals.fsdp2_parameters(group.fsdp_params)):
            self.in_fsdp = True
            self.unfinished.add(id(group))

    def before_fsdp2_reduction(self, fsdp_params: list[Any], gradients: list[Any]) -> None:
        pairs = zip(internals.fsdp2_parameters(fsdp_params), gradients, strict=True)
        if ours := [gradient for parameter, gradient in pairs if id(parameter) in self._parameters.ids]:
            self._own.add(ours, self._parameters.meshes.lowest_rank(internals.fsdp2_mesh(fsdp_params)))
