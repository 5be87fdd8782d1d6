"""Keeps the `RuntimeAudit` of one attempt."""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from gradvitals_collector.alignment import form_of, has_non_finite
from gradvitals_collector.figures import Figures
from gradvitals_collector.merge import MergedStep
from gradvitals_kernels.formats import COUNT, NORM, ZEROS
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
_MOST_MISMATCHES = 32
_MOST_RANKS_NAMED = 16  # in one conflict


class Auditor:
    UNSTORED = ("_hellos", "_layouts", "_disputed", "_audit")

    def __init__(self) -> None:
        self.first_non_finite_step: int | None = None
        self.ledger = TensorLedger()
        self.new_conflicts: list[str] = []  # the names whose shape or dtype first conflicted at the last step
        self._hellos: dict[int, Hello] = {}
        self._layouts: Mapping[int, Layout] = {}  # of the last step, by rank
        self._mismatches: list[tuple[IdentityMismatch, list[int]]] | None = None
        self._conflicts: list[GradientConflict] = []
        self._disputed: MergedStep | None = None  # the last step, until its conflicts are asked for
        self._audit: RuntimeAudit | None = None

    def meet(self, hello: Hello) -> None:
        self._hellos[hello.rank], self._mismatches, self._audit = hello, None, None

    def meet_again(self, hello: Hello) -> None:
        """After a restart of the collector, whose store has what was found."""
        self._hellos[hello.rank] = hello

    def latch(self, step: Figures) -> None:
        self._audit = None
        if step.is_non_finite and step.is_applied:
            earlier = self.first_non_finite_step
            self.first_non_finite_step = step.facts.step if earlier is None else min(earlier, step.facts.step)

    def observe(self, step: Figures) -> None:
        self.latch(step)
        self.new_conflicts, self._conflicts = [], []
        self._disputed = step if isinstance(step, MergedStep) and np.count_nonzero(step.disputed) else None
        if isinstance(step, MergedStep) and step.alignment.layouts is not self._layouts:
            new = (layout for rank, layout in step.alignment.layouts.items() if self._layouts.get(rank) is not layout)
            for layout in {form_of(layout): layout for layout in new}.values():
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
                for found in itertools.islice(identity_mismatches(identities.values()), _MOST_MISMATCHES)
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

    def audit(self, last: Figures | None, saturating: list[str]) -> RuntimeAudit:
        """It changes only with a step or a rank, and thousands of ranks may ask for it."""
        if self._disputed is not None:
            self._conflicts, self._disputed = _conflicts(self._disputed), None
        self._audit = self._audit or RuntimeAudit.from_states(
            _states(last) if last else {},
            gradient_conflicts=self._conflicts,
            tensor_conflicts=self.ledger.conflicts(),
            identity_mismatches=[found for found, _ in self.mismatches],
            first_non_finite_step=self.first_non_finite_step,
            saturating_activations=[ParamIdentity(_ROOT, name) for name in saturating],
        )
        return self._audit


def _states(step: Figures) -> dict[ParamIdentity, GradientState]:
    table = step.summaries.table
    settled = ~step.unknown & (step.total is not None or not step.absent_ranks)  # or an absent rank may hold it
    masks = {
        GradientState.MISSING: (step.states == MISSING) & settled,
        GradientState.ZERO: (table[:, ZEROS] == table[:, COUNT]) & (table[:, COUNT] > 0) & settled,
        GradientState.NON_FINITE: step.non_finite,
    }
    return {ParamIdentity(_ROOT, step.names[i]): state for state, mask in masks.items() for i in np.flatnonzero(mask)}


def _conflicts(step: MergedStep) -> list[GradientConflict]:
    aligned, conflicts = step.alignment, []
    rows = np.flatnonzero(step.disputed[aligned.name] & (step.row_states >= 0))
    rows = rows[np.argsort(aligned.name[rows], kind="stable")]
    ranks, ends = aligned.ranks_of(rows), np.cumsum(np.bincount(aligned.name[rows])).tolist()
    for number in np.flatnonzero(step.disputed).tolist():
        own = slice(ends[number - 1] if number else 0, ends[number])
        table = step.rows[rows[own]]
        is_bad, is_zero = has_non_finite(table), table[:, ZEROS] == table[:, COUNT]
        masks = {
            GradientState.NON_FINITE: is_bad,
            GradientState.PRESENT: ~is_bad & ~is_zero,
            GradientState.ZERO: is_zero,
        }
        farthest = np.argsort(-np.abs(table[:, NORM] - np.median(table[:, NORM])) - is_bad * 1e300, kind="stable")
        named = [f"rank {rank}" for rank in np.sort(ranks[own][farthest[:_MOST_RANKS_NAMED]]).tolist()]
        states: list[str] = [state for state, mask in masks.items() if mask.any()]
        conflicts.append(GradientConflict(ParamIdentity(_ROOT, step.names[number]), states, named))
    return sorted(conflicts, key=lambda conflict: conflict.identity)
