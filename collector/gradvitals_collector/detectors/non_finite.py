from collections.abc import Iterator

import numpy as np

from gradvitals_collector.detectors.base import Finding, RunView, common_place
from gradvitals_collector.detectors.origin_words import advice_on, place_of
from gradvitals_collector.figures import Cause, Figures
from gradvitals_protocol.incidents import Kind, Severity
from gradvitals_protocol.text import counted


class NonFinite:
    """NaN or Inf in a gradient or the loss, with no warm-up.

    Critical if the update was applied, and info if it was skipped or the loop removed the bad values first. Ten such
    steps in a row are critical too, unless a loss scaler skipped them.
    """

    def __init__(self) -> None:
        self._skipped_since: int | None = None
        self._skips = 0

    def check(self, step: Figures, run: RunView) -> Iterator[Finding]:
        if not step.is_non_finite:
            self._skipped_since, self._skips = None, 0
            return
        facts, bad = step.facts, np.flatnonzero(step.non_finite)
        severity, first, outcome = Severity.CRITICAL, facts.step, "The update was applied"
        if not step.is_applied:
            handling = "skipped" if facts.skipped else "cleared of those values by the loop"
            self._skips += 1
            self._skipped_since = facts.step if self._skipped_since is None else self._skipped_since
            if (facts.loss_scale is None or facts.repaired) and self._skips >= run.config.non_finite.skips:
                first, outcome = self._skipped_since, f"{self._skips} updates in a row were {handling}"
            else:
                severity, outcome = Severity.INFO, f"The update was {handling}"

        where = common_place([step.names[i] for i in bad])
        what = _what(step, bad.tolist(), where)
        phase = "forward" if step.has_failed_forward else "backward" if facts.forward_finite else None
        cause = step.cause or Cause(batch=facts.batch)
        if (origin := cause.origin) is None:
            lead, detail = what, _PHASES[phase]
        else:
            phase, where = origin.phase, where if origin.phase == "backward" and len(bad) == 1 else origin.where
            lead = f"first non-finite value in {phase}, {place_of(origin)}"
            all_zero = not (len(bad) or step.summaries.total().norm) and bool((step.states >= 0).any())
            detail = f"{what[0].upper()}{what[1:]}. {advice_on(origin, all_zero=all_zero)}"
        rank = cause.ranks[0] if len(cause.ranks) == 1 else None
        who, batch = cause.who and f", {cause.who}", "" if cause.batch is None else f", batch {cause.batch}"
        clean = "no clean step before it" if run.last_clean_step is None else f"last clean step {run.last_clean_step}"
        text = f"{lead}{who}{batch}. {cause.reason}{detail}{outcome}; {clean}."
        # A rank that comes late may know more of how it began. Once step numbers go back, they no longer say so.
        yield Finding(Kind.NON_FINITE, severity, first, text, where, rank, phase, corrects=facts.lap == 0)


_PHASES = {"forward": "It began in forward. ", "backward": "The loss was finite. ", None: ""}


def _what(step: Figures, bad: list[int], where: str | None) -> str:
    if not bad:
        return f"the loss is {step.facts.loss}" if step.has_failed_forward else "a gradient is not finite"
    first = step.summaries[bad[0]]
    if len(bad) == 1:
        counts = ((first.nan_count, "NaN"), (first.inf_count, "Inf"))
        values = " and ".join(f"{count:,} {kind}" for count, kind in counts if count)
        if step.facts.is_rough:
            values = f"{'NaN' if first.nan_count else 'Inf'} in some"
        return f"non-finite gradient in {where} ({values} of {counted(first.size, 'value')})"
    named = ", ".join(step.names[i] for i in bad[:3]) + (", ..." if len(bad) > 3 else "")
    place = f" under {where}" if where else ""
    return f"non-finite gradients in {len(bad):,} of {int((step.states >= 0).sum()):,} parameters{place} ({named})"
