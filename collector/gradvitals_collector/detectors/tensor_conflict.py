from collections.abc import Iterator

from gradvitals_collector.detectors.base import Finding, RunView, common_place
from gradvitals_collector.merge import MergedStep
from gradvitals_protocol.incidents import Kind, Severity
from gradvitals_protocol.text import counted


class TensorConflict:
    """A parameter takes a new shape or dtype, has two across the ranks, or loses its tie to another."""

    def check(self, step: MergedStep, run: RunView) -> Iterator[Finding]:
        for part in step.parts.values():
            if part.sample is not None and part.sample.untied:
                first, second = part.sample.untied
                text = (
                    f"{second} was tied to {first}, and is now a parameter of its own. `to_empty` and "
                    "`load_state_dict(assign=True)` do that: tie them again afterwards."
                )
                yield Finding(Kind.TENSOR_CONFLICT, Severity.WARNING, step.facts.step, text, second, cause="tie")
                break
        across_ranks = step.alignment.has_conflicting_forms.nonzero()[0].tolist() if len(step.parts) > 1 else ()
        if not (across_ranks or run.auditor.new_conflicts):
            return
        names = [step.names[i] for i in across_ranks] or list(dict.fromkeys(run.auditor.new_conflicts))
        conflicts = (conflict for conflict in run.auditor.ledger.conflicts() if conflict.static_id == names[0])
        seen = "; ".join(f"{conflict.kind} {' and '.join(conflict.values)}" for conflict in conflicts)
        what = (
            "differ between ranks, so their figures are unknown. If they are split on purpose, pass `sharded=`"
            if len(across_ranks)
            else "changed during the run"
        )
        text = f"the shapes or dtypes of {counted(len(names), 'parameter')} {what}. {names[0]} was seen with {seen}."
        yield Finding(Kind.TENSOR_CONFLICT, Severity.WARNING, step.facts.step, text, common_place(names))
