"""Keeps the `RuntimeAudit` of one attempt."""

import numpy as np

from gradvitals_collector.merge import MergedStep
from gradvitals_kernels import TensorSummary
from gradvitals_kernels.formats import COUNT, ZEROS
from gradvitals_protocol.audit import (
    GradientConflict,
    GradientState,
    ParamIdentity,
    RuntimeAudit,
    TensorLedger,
    identity_mismatches,
)
from gradvitals_protocol.limits import MAX_PARAMETERS
from gradvitals_protocol.messages import MISSING, Hello, Layout

_ROOT = "model"


class Auditor:
    def __init__(self) -> None:
        self.first_non_finite_step: int | None = None
        self._ledger = TensorLedger()
        self._layouts: dict[int, Layout] = {}  # the last one entered in the ledger, by rank

    def observe(self, step: MergedStep) -> None:
        if step.is_non_finite and not step.facts.skipped:
            earlier = self.first_non_finite_step
            self.first_non_finite_step = step.facts.step if earlier is None else min(earlier, step.facts.step)
        for rank, part in step.parts.items():
            if self._layouts.get(rank) is not part.layout:
                self._layouts[rank] = part.layout
                self._enter(part.layout)

    def _enter(self, layout: Layout) -> None:
        if len(self._ledger) > 4 * MAX_PARAMETERS:  # a loop that keeps inventing names
            return
        for name, shape, dtype, sharded in zip(layout.names, layout.shapes, layout.dtypes, layout.sharded, strict=True):
            if shape is not None and not sharded:
                self._ledger.observe(name, "shape", shape)
            if dtype is not None:
                self._ledger.observe(name, "dtype", dtype)

    def audit(self, last: MergedStep | None, hellos: list[Hello]) -> RuntimeAudit:
        identities = ({"world_size": str(h.world_size), "library_version": h.library_version} for h in hellos)
        return RuntimeAudit.from_states(
            _states(last) if last else {},
            gradient_conflicts=_conflicts(last) if last else [],
            tensor_conflicts=self._ledger.conflicts(),
            identity_mismatches=list(identity_mismatches(identities)),
            first_non_finite_step=self.first_non_finite_step,
        )


def _states(step: MergedStep) -> dict[ParamIdentity, GradientState]:
    table = step.summaries.table
    settled = ~step.unknown & (step.absent_ranks == 0)  # an absent rank may hold the gradient that the others lack
    masks = {
        GradientState.MISSING: (step.states == MISSING) & settled,
        GradientState.ZERO: (table[:, ZEROS] == table[:, COUNT]) & (table[:, COUNT] > 0) & settled,
        GradientState.NON_FINITE: step.non_finite,
    }
    return {ParamIdentity(_ROOT, step.names[i]): state for state, mask in masks.items() for i in np.flatnonzero(mask)}


def _conflicts(step: MergedStep) -> list[GradientConflict]:
    seen: dict[str, dict[int, GradientState]] = {step.names[i]: {} for i in np.flatnonzero(step.disputed)}
    for rank, part in step.parts.items() if seen else ():
        for i, name in enumerate(part.layout.names):
            if name in seen and part.states[i] >= 0:
                seen[name][rank] = _state_of(part.summaries[i])
    return [
        GradientConflict(ParamIdentity(_ROOT, name), sorted(set(states.values())), [f"rank {r}" for r in states])
        for name, states in sorted(seen.items())
    ]


def _state_of(summary: TensorSummary) -> GradientState:
    if not summary.is_finite:
        return GradientState.NON_FINITE
    return GradientState.ZERO if summary.zero_count == summary.size else GradientState.PRESENT
