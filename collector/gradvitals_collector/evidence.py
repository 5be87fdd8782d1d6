"""What the flight recorder has on one incident: the steps around it, and the parameters that changed most."""

import math
from typing import Any

import numpy as np

from gradvitals_collector.figures import Figures
from gradvitals_collector.frozen import thaw
from gradvitals_collector.incident_log import Entry
from gradvitals_collector.recorder import Recorded
from gradvitals_collector.run import Run
from gradvitals_collector.store import Store
from gradvitals_kernels.formats import NORM
from gradvitals_protocol.messages import MISSING
from gradvitals_protocol.text import lies_in

_STEPS_BEFORE, _STEPS_AFTER = 50, 20
_MOST_PARAMETERS = 8


def evidence_of(run: Run, entry: Entry, store: Store) -> dict[str, Any]:
    if entry.position is None:
        return {"steps": [], "step": None, "parameters": []}
    unstored = {one.position: one for one in run.recorder.unstored}
    found: list[Recorded] = []
    for position in range(max(entry.position - _STEPS_BEFORE, 0), entry.position + _STEPS_AFTER):
        if position in unstored:
            found.append(unstored[position])
        elif data := store.step(run.name, position):
            found.append(thaw(data))
    steps = [one.figures for one in found if one.attempt == entry.attempt]
    incident = entry.incident
    before = [step for step in steps if step.facts.step < incident.step]
    bad = next((step for step in steps if step.facts.step >= incident.step and not step.is_thin), None)
    return {
        "steps": list(map(_point, steps)),
        "step": bad.facts.step if bad else None,
        "parameters": _most_changed(bad, before, incident.where) if bad and not entry.is_timed else [],
    }


def _point(step: Figures) -> dict[str, Any]:
    facts = {name: getattr(step.facts, name) for name in ("step", "loss", "learning_rate", "batch", "skipped")}
    return facts | {"norm": step.total.norm if step.total else None}


def _most_changed(bad: Figures, before: list[Figures], where: str | None) -> list[dict[str, Any]]:
    """Those at the incident's place come first. `usual` is the median norm over the steps before it."""
    alike = [step.summaries.table[:, NORM] for step in before if step.names == bad.names and not step.is_non_finite]
    usual = np.median(alike, axis=0) if alike else np.full(len(bad.names), np.nan)
    with np.errstate(all="ignore"):
        change = np.nan_to_num(np.abs(np.log(bad.summaries.table[:, NORM] / usual)), posinf=1e3)
    change = np.where(bad.non_finite, 1e6, np.where(bad.states == MISSING, np.maximum(change, 1), change))
    inside = np.array([lies_in(name, where) for name in bad.names], bool)
    rows = [row for row in np.lexsort((-change, ~inside)).tolist() if change[row] and bad.states[row] >= MISSING]
    parameters = []
    for row in rows[:_MOST_PARAMETERS]:
        summary, is_known = bad.summaries[row], bad.states[row] >= 0 and (bad.non_finite[row] or not bad.unknown[row])
        parameters.append(
            {
                "name": bad.names[row],
                "is_missing": bool(bad.states[row] == MISSING),
                "norm": summary.norm if is_known else None,
                "usual": None if math.isnan(usual[row]) else float(usual[row]),
                "non_finite_count": None if bad.facts.is_rough else summary.nan_count + summary.inf_count,
                "size": summary.size,
            }
        )
    return parameters
