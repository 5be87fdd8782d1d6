"""A file's verdict: the object that the HTTP API gives for a live run, and that object in words."""

from collections.abc import Iterator, Mapping
from typing import Any

import click

from gradvitals_collector.config import Config
from gradvitals_collector.offline.columns import Chosen
from gradvitals_collector.offline.logs import audit_log
from gradvitals_collector.offline.recordings import Replay, is_recording
from gradvitals_collector.offline.runtime_audit import audit_of, replay
from gradvitals_collector.offline.runtime_traces import is_runtime_trace, read_runtime_trace
from gradvitals_collector.offline.source import Source
from gradvitals_collector.report import report
from gradvitals_collector.run import Run
from gradvitals_collector.terminal import COLOURS, example_of
from gradvitals_kernels.trends import WARM_UP_POINTS
from gradvitals_protocol.incidents import Severity
from gradvitals_protocol.text import counted, printable

Verdict = dict[str, Any]
_MOST_SHOWN = 10


def verdict_on(source: Source, name: str, config: Config, chosen: Chosen, expected: Mapping[str, str]) -> Verdict:
    if is_recording(source.head):
        return _verdict_on_recording(source, config)
    run = Run(name, 1, config)
    if not is_runtime_trace(source.head):
        step = audit_log(source, chosen, run)
        return report(run, 0.0) | {"step": step, "points": run.counts["steps"], "notes": source.notes}
    trace = read_runtime_trace(source)
    audit = audit_of(trace, expected)
    last = replay(trace, audit, run)
    found: Verdict = report(run, 0.0) | {"step": last, "audit": audit.to_dict(), "last_step": None}
    unknown = dict.fromkeys(("mean", "std", "abs_max"))
    found["parameters"] = {name: figures | unknown for name, figures in found["parameters"].items()}
    return found | {"points": run.counts["steps"], "notes": source.notes}


def _verdict_on_recording(source: Source, config: Config) -> Verdict:
    """It goes by the run's own name. The figures are the collector's, which cover the whole run."""
    replay = Replay(source, lambda name: Run(name, 1, config))
    found = report(replay.run, 0.0)
    histograms = {(incident.kind, incident.step): histogram for incident, histogram in replay.incidents}
    for incident in found["incidents"]:
        incident["histogram"] = histograms.get((incident["kind"], incident["step"]))
    replayed = {key: found[key] for key in ("incidents", "critical", "warning")}
    replayed |= {"points": replay.run.counts["steps"], "notes": source.notes}
    return found | {key: replay.recorded[key] for key in found.keys() & replay.recorded.keys()} | replayed


def has_critical(verdict: Verdict) -> bool:
    return any(incident["severity"] == Severity.CRITICAL for incident in verdict["incidents"])


def in_words(verdict: Verdict) -> Iterator[str]:
    alerts = [incident for incident in verdict["incidents"] if incident["severity"] != Severity.INFO]
    findings = {name: found for name, found in verdict["audit"].items() if isinstance(found, list) and found}
    severity = Severity.CRITICAL if has_critical(verdict) else Severity.WARNING
    is_healthy = not (findings or verdict["incidents"]) and verdict["points"] > WARM_UP_POINTS
    outcome = counted(len(alerts), "incident") if alerts else "healthy" if is_healthy else "no incidents"
    span = "" if verdict["step"] is None else f" ({counted(verdict['points'], 'point')}, to step {verdict['step']})"
    yield f"{verdict['run']}: {click.style(outcome, fg=COLOURS[severity] if alerts else 'green', bold=True)}{span}"
    gravest = sorted(alerts, key=lambda incident: incident["severity"] != Severity.CRITICAL)[:_MOST_SHOWN]
    for incident in (one for one in alerts if one in gravest):
        title = click.style(f"{incident['severity']} {incident['kind']}", fg=COLOURS[incident["severity"]])
        yield f"  {title} at {incident['message'].removeprefix(verdict['run']).lstrip()}"
    if rest := len(verdict["incidents"]) - len(gravest):
        yield f"  --json lists {rest} more{' of severity info' * (len(alerts) == len(gravest))}"
    for name, found in findings.items():
        example = example_of(found) or ""
        yield f"  {name}: {printable(example)}{f' and {len(found) - 1:,} more' * (len(found) > 1)}"
    yield from (f"  note: {note}" for note in verdict["notes"])
