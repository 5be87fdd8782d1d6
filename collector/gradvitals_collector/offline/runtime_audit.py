"""Audits a runtime trace: its facts give the audit, and its steps go through the live run's detectors."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from gradvitals_collector.detectors.base import Finding
from gradvitals_collector.intake import RankStep
from gradvitals_collector.merge import Merger
from gradvitals_collector.offline.runtime_traces import Record, RuntimeTrace
from gradvitals_collector.run import Run
from gradvitals_kernels import Summaries
from gradvitals_kernels.formats import COLUMNS, COUNT, NANS, NORM, ZEROS
from gradvitals_protocol.audit import (
    TRACE_IDENTITY,
    GradientConflict,
    GradientState,
    ParamIdentity,
    RuntimeAudit,
    TensorConflict,
    identity_mismatches,
)
from gradvitals_protocol.incidents import Kind, Severity
from gradvitals_protocol.messages import EXCLUDED, MISSING, PLAIN, Facts, Layout
from gradvitals_protocol.text import clean_name

_ATTRIBUTES = {
    "dtype": "dtype",
    "device": "device",
    "shape": "shape",
    "layout": "contiguous",
    "requires_grad": "requires_grad",
}
Groups = dict[ParamIdentity, list[Record]]


def audit_of(trace: RuntimeTrace, expected: Mapping[str, str]) -> RuntimeAudit:
    groups: Groups = {}
    for fact in trace.gradients:
        groups.setdefault(ParamIdentity(fact["root"], fact["key"]), []).append(fact)
    conflicts = [
        GradientConflict(
            identity, sorted({fact["state"] for fact in facts}), sorted(fact["event_id"] for fact in facts)
        )
        for identity, facts in sorted(groups.items())
        if _disagree(facts)
    ]
    observed = {name: (trace.run or {}).get(name) for name in TRACE_IDENTITY}
    bad_steps = (fact.get("step") for fact in trace.gradients if fact["state"] == GradientState.NON_FINITE)
    saturating = {
        value["source"] for value in trace.values if value.get("saturated_count") and value.get("source") is not None
    }
    return RuntimeAudit.from_states(
        {identity: max(facts, key=_step_of)["state"] for identity, facts in groups.items()},
        gradient_conflicts=conflicts,
        tensor_conflicts=list(_tensor_conflicts(trace.tensors)),
        identity_mismatches=list(identity_mismatches([{name: expected.get(name) for name in observed}, observed])),
        first_non_finite_step=min((step for step in bad_steps if step is not None), default=None),
        saturating_activations=[ParamIdentity("value", source) for source in sorted(saturating)],
    )


def _step_of(record: Record) -> int:
    return record.get("step") or 0


def _disagree(facts: list[Record]) -> bool:
    """At one step, or at all if any has no step. Two NaNs agree."""
    stepped = all(fact.get("step") is not None for fact in facts)
    seen: dict[int, tuple[str, str]] = {}
    for fact in facts:
        said = fact["state"], "" if (norm := fact.get("norm")) is None else repr(norm + 0.0)
        if seen.setdefault(fact["step"] if stepped else 0, said) != said:
            return True
    return False


def _tensor_conflicts(tensors: list[Record]) -> Iterator[TensorConflict]:
    named = sorted((one for one in tensors if one.get("static_id") is not None), key=lambda one: one["static_id"])
    for static_id, group in itertools.groupby(named, lambda one: one["static_id"]):
        records = list(group)
        for kind, name in _ATTRIBUTES.items():
            values = {str(one[name]).lower() if type(one[name]) is bool else str(one[name]) for one in records}
            if len(values) > 1:
                yield TensorConflict(static_id, kind, sorted(values))


def replay(trace: RuntimeTrace, audit: RuntimeAudit, run: Run) -> int | None:
    """Returns the last step. Records with no step count as step 0."""
    by_step: dict[int, tuple[list[Record], list[Record]]] = {}
    for kind, records in enumerate((trace.gradients, trace.values)):
        for record in records:
            by_step.setdefault(_step_of(record), ([], []))[kind].append(record)
    identities = list(dict.fromkeys((fact["root"], fact["key"]) for fact in trace.gradients))
    has_roots = len({root for root, _ in identities}) > 1
    names = [clean_name(f"{root}.{key}" if has_roots else key) for root, key in identities]
    # A trace gives no shapes, so any parameter may be a matrix.
    layout = Layout(names, ["[?, ?]"] * len(names), [None] * len(names), [PLAIN] * len(names))
    places, merger = {identity: i for i, identity in enumerate(identities)}, Merger()
    previous = 0
    for number, (facts, values) in sorted(by_step.items()):
        if not facts:
            run.log.begin_steps(number - previous)
        previous = number
        if pinned := next((value for value in values if value.get("saturated_count") and value.get("source")), None):
            where = clean_name(pinned["source"])
            text = f"the trace marks values of {where} as saturated."
            run.log.report(Finding(Kind.SATURATION, Severity.WARNING, number, text, where), number, 0)
        if bad := next((value for value in values if value.get("nonfinite_count")), None):
            where = clean_name(bad.get("source") or bad.get("static_id") or bad["event_id"])
            text = f"{where} holds {bad['nonfinite_count']:,} non-finite values."
            run.log.report(Finding(Kind.NON_FINITE, Severity.CRITICAL, number, text, where, phase="forward"), number, 0)
        if facts:
            part, is_whole = _step_from(number, facts, layout, places)
            step = merger.merge({0: part}, 1)
            run.apply(step if is_whole else replace(step, total=None), 0)
    last = max((one["step"] for one in trace.gradients + trace.values if one.get("step") is not None), default=None)
    for finding in _findings_of(audit):
        run.log.report(finding, last or 0, 0)
    return last


def _step_from(
    number: int, facts: list[Record], layout: Layout, places: dict[tuple[str, str], int]
) -> tuple[RankStep, bool]:
    """Each gradient stands as one value, its norm. The step is whole if it has every norm, once."""
    table, states, is_whole = np.zeros((len(places), COLUMNS)), np.full(len(places), EXCLUDED, np.int8), True
    for fact in facts:
        row, state, norm = places[fact["root"], fact["key"]], fact["state"], fact.get("norm")
        is_whole &= states[row] == EXCLUDED
        if state == GradientState.MISSING:
            states[row] = MISSING
        elif state == GradientState.PRESENT and norm is None:
            is_whole = False
        else:
            states[row], table[row, COUNT], table[row, ZEROS] = 0, 1, state == GradientState.ZERO
            table[row, NANS] += state == GradientState.NON_FINITE and not table[row, NANS]
            table[row, NORM] = norm if norm and math.isfinite(norm) else 0
    return RankStep(0, layout, Facts(number), states, Summaries(table), raw=False), bool(is_whole)


def _findings_of(audit: RuntimeAudit) -> Iterator[Finding]:
    for conflict in audit.tensor_conflicts[:1]:
        where, values = clean_name(conflict.static_id), clean_name(" and ".join(conflict.values))
        yield Finding(
            Kind.TENSOR_CONFLICT, Severity.WARNING, 0, f"{where} was seen with {conflict.kind} {values}.", where
        )
    for mismatch in audit.identity_mismatches[:1]:
        text = f"{mismatch.field} is {clean_name(mismatch.observed)}, not {clean_name(mismatch.expected)}."
        yield Finding(Kind.IDENTITY_MISMATCH, Severity.WARNING, 0, text)
