from collections.abc import Iterator

from gradvitals_collector.detectors.base import Finding, RunView
from gradvitals_collector.gather import name_ranks
from gradvitals_collector.merge import MergedStep
from gradvitals_protocol.incidents import Kind, Severity

_MOST_TOLD = 3


class IdentityMismatch:
    """Ranks disagree on the model, the world size, the script or a library's version. It lasts as long as they do."""

    def check(self, step: MergedStep, run: RunView) -> Iterator[Finding]:
        if not (mismatches := run.auditor.mismatches):
            return
        told = "; ".join(
            f"{found.field.replace('_', ' ')} is {found.observed} on {name_ranks(ranks, run.ranks)}, "
            f"not {found.expected}"
            for found, ranks in mismatches[:_MOST_TOLD]
        )
        odd = {rank for _, ranks in mismatches for rank in ranks}
        text = f"the ranks disagree: {told}. Check that they belong to one launch, with one environment."
        rank = min(odd) if len(odd) == 1 else None
        yield Finding(Kind.IDENTITY_MISMATCH, Severity.WARNING, step.facts.step, text, rank=rank)
