"""Keeps the `RuntimeAudit` of one attempt."""

from collections.abc import Iterator, Mapping

import numpy as np

from gradvitals_collector.merge import MergedStep
from gradvitals_kernels import Summaries, TensorSummary
from gradvitals_kernels.formats import COUNT, ZEROS
from gradvitals_protocol.audit import (
    GradientConflict,
    GradientState,
    IdentityMismatch,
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
        self.ledger = TensorLedger()
        self.new_conflicts: list[str] = []  # the names whose shape or dtype first conflicted at the last step
        self._hellos: dict[int, Hello] = {}
        self._layouts: Mapping[int, Layout] = {}  # of the last step, by rank
        self._mismatches: list[tuple[IdentityMismatch, list[int]]] | None = None

    def meet(self, hello: Hello) -> None:
        self._hellos[hello.rank], self._mismatches = hello, None

    def latch(self, step: MergedStep) -> None:
        if step.is_non_finite and step.is_applied:
            earlier = self.first_non_finite_step
            self.first_non_finite_step = step.facts.step if earlier is None else min(earlier, step.facts.step)

    def observe(self, step: MergedStep) -> None:
        self.latch(step)
        self.new_conflicts = []
        if step.alignment.layouts is not self._layouts:
            for rank, layout in step.alignment.layouts.items():
                if self._layouts.get(rank) is not layout:
                    self._enter(layout)
            self._layouts, self._mismatches = step.alignment.layouts, None

    def _enter(self, layout: Layout) -> None:
        if len(self.ledger) > 4 * MAX_PARAMETERS:  # a loop that keeps inventing names
            return
        for name, shape, dtype, place in zip(
            layout.names, layout.shapes, layout.dtypes, layout.placements, strict=True
        ):
            # A shard cut by hand has only its own shape; any other has the whole parameter's.
            for kind, value in (("shape", shape if place.shards else None), ("dtype", dtype)):
                if value is not None and self.ledger.observe(name, kind, value):
                    self.new_conflicts.append(name)

    @property
    def mismatches(self) -> list[tuple[IdentityMismatch, list[int]]]:
        """Each with the ranks that have the observed value."""
        if self._mismatches is None:
            self._mismatches = [
                (found, [rank for rank, identity in identities.items() if identity[found.field] == found.observed])
                for identities in self._comparable_identities()
                for found in identity_mismatches(identities.values())
            ]
        return self._mismatches

    def _comparable_identities(self) -> Iterator[dict[int, dict[str, str | None]]]:
        yield {
            rank: {
                "world_size": str(hello.world_size),
                "library_version": hello.library_version,
                "framework": hello.framework,
                "code": hello.code,
            }
            for rank, hello in sorted(self._hellos.items())
        }
        # Ranks that begin with different parameters are taken for different parts of one model, as in a pipeline.
        stages: dict[str, dict[int, dict[str, str | None]]] = {}
        for rank, layout in self._layouts.items():
            if layout.names:
                stages.setdefault(layout.names[0], {})[rank] = {"model": layout.model}
        yield from stages.values()

    def audit(self, last: MergedStep | None, saturating: list[str]) -> RuntimeAudit:
        return RuntimeAudit.from_states(
            _states(last) if last else {},
            gradient_conflicts=_conflicts(last) if last else [],
            tensor_conflicts=self.ledger.conflicts(),
            identity_mismatches=[found for found, _ in self.mismatches],
            first_non_finite_step=self.first_non_finite_step,
            saturating_activations=[ParamIdentity(_ROOT, name) for name in saturating],
        )


def _states(step: MergedStep) -> dict[ParamIdentity, GradientState]:
    table = step.summaries.table
    settled = ~step.unknown & (step.total is not None or not step.absent_ranks)  # or an absent rank may hold it
    masks = {
        GradientState.MISSING: (step.states == MISSING) & settled,
        GradientState.ZERO: (table[:, ZEROS] == table[:, COUNT]) & (table[:, COUNT] > 0) & settled,
        GradientState.NON_FINITE: step.non_finite,
    }
    return {ParamIdentity(_ROOT, step.names[i]): state for state, mask in masks.items() for i in np.flatnonzero(mask)}


def _conflicts(step: MergedStep) -> list[GradientConflict]:
    aligned, rows = step.alignment, Summaries(step.rows)
    seen: dict[str, dict[int, GradientState]] = {}
    for row in np.flatnonzero(step.disputed[aligned.name] & (step.row_states >= 0)).tolist():
        seen.setdefault(step.names[aligned.name[row]], {})[aligned.rank[row]] = _state_of(rows[row])
    return [
        GradientConflict(ParamIdentity(_ROOT, name), sorted(set(states.values())), [f"rank {r}" for r in states])
        for name, states in sorted(seen.items())
    ]


def _state_of(summary: TensorSummary) -> GradientState:
    if not summary.is_finite:
        return GradientState.NON_FINITE
    return GradientState.ZERO if summary.zero_count == summary.size else GradientState.PRESENT
