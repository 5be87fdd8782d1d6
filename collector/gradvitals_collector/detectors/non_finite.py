import math
from collections.abc import Iterator

import numpy as np

from gradvitals_collector.detectors.base import Finding, RunView, common_place
from gradvitals_collector.merge import MergedStep, has_non_finite
from gradvitals_protocol.incidents import Kind, Severity
from gradvitals_protocol.text import counted

_SKIPS_THAT_PAGE = 10


class NonFinite:
    """NaN or Inf in a gradient or the loss, with no warm-up.

    Critical if the update was applied, and info if it was skipped. A loop with no loss scaler that skips ten such
    steps in a row is critical too.
    """

    def __init__(self) -> None:
        self._skipped_since: int | None = None
        self._skips = 0

    def check(self, step: MergedStep, run: RunView) -> Iterator[Finding]:
        if not step.is_non_finite:
            self._skipped_since, self._skips = None, 0
            return
        facts, bad = step.facts, np.flatnonzero(step.non_finite)
        severity, first, outcome = Severity.CRITICAL, facts.step, "The update was applied"
        if facts.skipped:
            self._skips += 1
            self._skipped_since = facts.step if self._skipped_since is None else self._skipped_since
            if facts.loss_scale is None and self._skips >= _SKIPS_THAT_PAGE:
                first, outcome = self._skipped_since, f"{self._skips} updates in a row were skipped"
            else:
                severity, outcome = Severity.INFO, "The update was skipped"

        where = common_place([step.names[i] for i in bad])
        forward_failed = not math.isfinite(facts.loss or 0) or facts.forward_finite is False
        phase = "forward" if forward_failed else "backward" if facts.forward_finite else None
        rank = _only_rank(step)
        origin = "" if rank is None else f", rank {rank} ({run.ranks[rank].hello.host})"
        batch = "" if facts.batch is None else f", batch {facts.batch}"
        clean = "no clean step before it" if run.last_clean_step is None else f"last clean step {run.last_clean_step}"
        text = f"{_what(step, bad.tolist(), where)}{origin}{batch}. {_ORIGINS[phase]}{outcome}; {clean}."
        yield Finding(Kind.NON_FINITE, severity, first, text, where, rank, phase)


_ORIGINS = {"forward": "It began in forward. ", "backward": "The loss was finite. ", None: ""}


def _what(step: MergedStep, bad: list[int], where: str | None) -> str:
    if not bad:
        return f"the loss is {step.facts.loss}"
    first = step.summaries[bad[0]]
    if len(bad) == 1:
        counts = ((first.nan_count, "NaN"), (first.inf_count, "Inf"))
        values = " and ".join(f"{count:,} {kind}" for count, kind in counts if count)
        return f"non-finite gradient in {where} ({values} of {counted(first.size, 'value')})"
    named = ", ".join(step.names[i] for i in bad[:3]) + (", ..." if len(bad) > 3 else "")
    place = f" under {where}" if where else ""
    return f"non-finite gradients in {len(bad):,} of {int((step.states >= 0).sum()):,} parameters{place} ({named})"


def _only_rank(step: MergedStep) -> int | None:
    """The rank to look at, if the evidence singles one out. A reduction spreads a NaN to all of them."""
    if step.absent_ranks or (len(step.parts) == 1 and next(iter(step.parts.values())).layout.whole):
        return None
    by_loss = [rank for rank, part in step.parts.items() if part.facts.forward_finite is False]
    # A shard is read after the reduction, so its holder says nothing about where a NaN came from.
    by_gradient = [
        rank
        for rank, part in step.parts.items()
        if (has_non_finite(part.summaries.table) & ~np.array(part.layout.sharded, bool)).any()
    ]
    suspects = by_loss or (by_gradient if step.disputed.any() else list(step.parts))
    return suspects[0] if len(suspects) == 1 else None
