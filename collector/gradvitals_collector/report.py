"""A run as the JSON that the HTTP API returns."""

import dataclasses
import json
import math
from collections import Counter
from typing import Any

from gradvitals_collector.figures import Figures
from gradvitals_collector.incident_log import Entry
from gradvitals_collector.run import Run
from gradvitals_collector.samples import Output
from gradvitals_protocol.incidents import Severity

_FIGURES = ("norm", "mean", "std", "abs_max")
_FACTS = ("loss", "loss_scale", "learning_rate", "batch", "skipped", "clipped", "edited")


def headline(run: Run, now_s: float) -> dict[str, Any]:
    severities = Counter(entry.incident.severity for entry in run.log.entries)
    return {
        "run": run.name,
        "state": run.state(now_s),
        "step": run.last.facts.step if run.last else None,
        "ending": run.ending,
        "critical": severities[Severity.CRITICAL],
        "warning": severities[Severity.WARNING],
        "updated_s": run.updated_s,
    }


def overview(run: Run, now_s: float) -> dict[str, Any]:
    return headline(run, now_s) | {
        "steps": run.counts["steps"],
        "incidents": [_incident(entry, run) for entry in run.log.entries],
        "last_step": _last_step(run.last) if run.last else None,
    }


def report(run: Run, now_s: float) -> dict[str, Any]:
    return overview(run, now_s) | {
        "statistics": run.statistics.to_dict(),
        "summary": dataclasses.asdict(run.monitor.summary()),
        "audit": run.audit().to_dict(),
        "parameters": _parameters(run.last) if run.last else {},
        "activations": {name: _activation(output, run.samples.step) for name, output in run.samples.outputs.items()},
        "update_ratios": dict(run.samples.update_ratios),
        "skip_rate": run.skip_rate,
    }


def _incident(entry: Entry, run: Run) -> dict[str, Any]:
    return dataclasses.asdict(entry.incident) | {
        "number": entry.number,
        "replaces": entry.replaces,
        "is_past": entry.number < run.log.first_of_attempt,
        "position": entry.position,
        "is_open": entry in run.log.open.values() and run.ending is None,
        "histogram": entry.histogram and dataclasses.asdict(entry.histogram),
    }


def _parameters(step: Figures) -> dict[str, dict[str, float | None]]:
    return {
        name: {figure: None if unknown else getattr(summary, figure) for figure in _FIGURES}
        for name, state, summary, unknown in zip(step.names, step.states, step.summaries, step.unknown, strict=True)
        if state >= 0
    }


def _activation(output: Output, step: int | None) -> dict[str, Any]:
    figures = output.figures
    shares = {"pinned_share": figures.pinned_share, "dead_share": figures.dead_share}
    return {
        "step": step,
        "function": output.function,
        "abs_max": figures.abs_max,
        "rms": figures.rms,
        "non_finite_count": round(figures.non_finite_count),
        "float16_headroom": output.headroom,
    } | {name: None if math.isnan(share) else share for name, share in shares.items()}


def _last_step(step: Figures) -> dict[str, Any]:
    return {name: getattr(step.facts, name) for name in _FACTS} | {
        "norm": step.total.norm if step.total else None,
        "applied_norm": step.applied_norm,
        "incomplete": step.is_incomplete,
        "absent_ranks": step.absent_ranks,
        "unobserved": [step.names[i] for i in step.unobserved.nonzero()[0].tolist()],
    }


def to_json(value: Any) -> str:
    """Strict JSON: non-finite numbers become the strings "NaN", "Infinity" and "-Infinity"."""
    try:
        return json.dumps(value, allow_nan=False)
    except ValueError:
        return json.dumps(_spelled_out(value), allow_nan=False)


def _spelled_out(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _spelled_out(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_spelled_out(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
