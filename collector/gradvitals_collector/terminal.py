"""`status` and `explain`: the status page's objects as lines of text."""

import itertools
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import click

from gradvitals_collector.sources import Search, Source
from gradvitals_protocol.text import counted, printable

_BARS, _WIDTH = "▁▂▃▄▅▆▇█", 64
COLOURS = {"critical": "red", "warning": "yellow"}
_MOST_EXPLAINED, _MOST_ROWS = 5, 8
_STEPS_BEFORE, _STEPS_FROM = 3, 5


def status_lines(search: Search) -> Iterator[str]:
    found: dict[str, list[object]] = {}
    for source, runs in search.listings():
        for run in runs:
            row = [run["run"], run["state"], run["step"], run["critical"], run["warning"], _ago(run["updated_s"])]
            found.setdefault(run["run"], [run["updated_s"] or 0, *row, source.place])
    if found:
        rows = [row[1:] for row in sorted(found.values(), key=lambda row: row[:1], reverse=True)]
        yield from _table([["run", "state", "step", "critical", "warning", "last step", "from"], *rows], "")
    elif not search.problems:
        yield "no runs"


def explain_lines(source: Source, run: str) -> Iterator[str]:
    status = source.view("status", run)
    ending = f" ({status['ending']})" if status["ending"] not in (None, "clean") else ""
    ranks = ", ".join(f"{count:,} {state}" for state, count in status["rank_counts"].items() if count)
    yield click.style(printable(run), bold=True) + printable(
        f": {status['state']}{ending}, step {_shown(status['step'])}"
    )
    yield printable(f"  ranks: {ranks}. Last step {_ago(status['updated_s'])}. From {source.place}")
    for name in ("loss", "norm"):
        peaks = [one[f"{name}_max"] for one in status["history"]]
        if any(peak is not None for peak in peaks):
            marked = [
                math.inf if one["non_finite_steps"] > one["skipped_steps"] else one[f"{name}_max"]
                for one in status["history"]
            ]
            yield f"  {name}  {_spark(marked, is_log=name == 'norm')}  now {_shown(status['last_step'][name])}"

    alerts = [one for one in status["incidents"] if one["severity"] != "info"]
    gravest = sorted(alerts, key=lambda one: one["severity"] != "critical")[:_MOST_EXPLAINED]
    yield ""
    if not alerts:
        yield click.style("No incidents", fg="green")
    for incident in alerts:
        title = click.style(
            printable(f"{incident['severity']} {incident['kind']}"), fg=COLOURS.get(incident["severity"]), bold=True
        )
        span = f"steps {_shown(incident['step'])} to {_shown(incident['last_step'])}"
        yield f"{title}, {span}{', still open' * incident['is_open']}"
        yield f"  {printable(incident['message'])}"
        if incident in gravest:
            yield from _evidence(incident, source.view("evidence", run, incident["number"]))
        yield ""
    if quiet := len(status["incidents"]) - len(alerts):
        yield f"{counted(quiet, 'incident')} of severity info: see --json"

    findings = [
        [name, count, example_of(status["audit"][name])] for name, count in status["audit_counts"].items() if count
    ]
    yield "Audit" if findings else "The audit is clean"
    yield from _table(findings)
    if sum(status["rank_counts"].values()) > 1:
        yield "Ranks, worst first"
        keys = "rank", "host", "state", "step", "own_norm", "place"
        yield from _table([keys, *([rank[key] for key in keys] for rank in status["ranks"][:_MOST_ROWS])])
    layers = status["layers"]
    rows = [(label, list(map(_number, peaks))) for label, peaks in zip(layers["labels"], layers["peaks"], strict=True)]
    if rows:
        yield "Layers' norms over the run, most changed first"
        changed = sorted(rows, key=lambda row: -_range(row[1]))[:_MOST_ROWS]
        yield from _table([label, _spark(peaks, is_log=True), peaks[-1]] for label, peaks in changed)


def _evidence(incident: dict[str, Any], evidence: dict[str, Any] | None) -> Iterator[str]:
    if evidence and (steps := evidence["steps"]):
        first = next((i for i, one in enumerate(steps) if one["step"] >= incident["step"]), len(steps))
        keys = "step", "loss", "norm", "learning_rate", "batch"
        shown = steps[max(first - _STEPS_BEFORE, 0) : first + _STEPS_FROM]
        yield ""
        yield from _table([keys, *([one[key] for key in keys] for one in shown)], "    ")
    if evidence and evidence["parameters"]:
        rows = [
            [one["name"], "missing" if one["is_missing"] else one["norm"], one["usual"], one["non_finite_count"]]
            for one in evidence["parameters"]
        ]
        yield ""
        yield from _table([[f"at step {evidence['step']}", "norm", "usually", "non-finite"], *rows], "    ")
    if histogram := incident["histogram"]:
        counts = ", ".join(
            f"{histogram[f'{key}_count']:,} {name}" for key, name in (("zero", "zero"), ("nan", "NaN"), ("inf", "Inf"))
        )
        yield ""
        whose = f"{histogram['parameter']}, rank {histogram['rank']}, step {histogram['step']}"
        yield printable(f"    {whose}: {counted(histogram['size'], 'value')}, {counts}")
        if bins := histogram["bins"]:
            yield f"    {_shown(bins[0][0])} {_spark([count for *_, count in bins])} {_shown(bins[-1][1])}"


def example_of(found: Any) -> str | None:
    """The name of the first entry in a field of the audit."""
    first = found[0].get("identity", found[0]) if isinstance(found, list) else {"key": f"step {found}"}
    name: str | None = first.get("key") or first.get("static_id") or first.get("field")
    return name


def _number(value: Any) -> float | None:
    return None if value is None else float(value)


def _range(values: list[float | None]) -> float:
    known = [value for value in values if value]
    return max(known) / min(known) if known and min(known) < math.inf else math.inf if known else 0


def _spark(values: Sequence[float | None], *, is_log: bool = False) -> str:
    """Each character stands for the largest of its values. `!` is non-finite."""
    width = math.ceil(len(values) / _WIDTH) or 1
    peaks = [max((v for v in batch if v is not None), default=None) for batch in itertools.batched(values, width)]
    heights = [(math.log(peak) if peak > 0 else None) if is_log and peak is not None else peak for peak in peaks]
    finite = [height for height in heights if height is not None and height < math.inf] or [0]
    low, span = min(finite), (max(finite) / 2 - min(finite) / 2) or 1
    return "".join(
        " " if one is None else "!" if one == math.inf else _BARS[round((one / 2 - low / 2) / span * 7)]
        for one in heights
    )


def _ago(time_s: float | None) -> str:
    if time_s is None:
        return "never"
    seconds = max(time.time() - time_s, 0)
    size, unit = next((one for one in ((86_400, "d"), (3600, "h"), (60, "min")) if seconds >= 2 * one[0]), (1, "s"))
    return f"{seconds / size:.0f} {unit} ago"


def _shown(value: object) -> str:
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else printable(str(value))


def _table(rows: Iterable[Sequence[object]], indent: str = "  ") -> Iterator[str]:
    cells = [list(map(_shown, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
