"""The metrics of a run: each one's name, meaning and samples. A figure that is unknown has no sample, never a zero."""

import functools
import math
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

import numpy as np

from gradvitals_collector.health import MOST_SHOWN, count_states, worst_ranks
from gradvitals_collector.incident_log import Entry
from gradvitals_collector.keeper import Keeper
from gradvitals_collector.run import Run
from gradvitals_collector.samples import Outputs
from gradvitals_kernels.formats import NORM, Table
from gradvitals_protocol.incidents import Kind, Severity

_OVERDUE_S = 120.0
_MOST_PARAMETERS = 10
_MOST_ALERTS, _ALERT_LIFE_S = 20, 1800.0
Samples = Iterable[tuple[tuple[str, ...], float | None]]


class Moment:
    """One scrape's time and address, and what several families read of a run."""

    def __init__(self, now_s: float, url: str, keeper: Keeper) -> None:
        self.now_s, self.url, self._keeper = now_s, url, keeper
        self.peaks = functools.cache(lambda run: run.layers.peaks(now_s).tolist())
        self.state = functools.cache(lambda run: run.state(now_s))
        self.ranks = functools.cache(lambda run: worst_ranks(run, now_s))

    def seen_s(self, entry: Entry) -> float:
        """A rule would never fire for an old time, so what Prometheus has missed counts as seen now."""
        is_overdue = self.now_s - entry.last_seen_s > _OVERDUE_S and self._keeper.is_unscraped(entry, self.now_s)
        return self.now_s if is_overdue else entry.last_seen_s


@dataclass(frozen=True)
class Family:
    """A counter if its name ends in `_total`. Every sample is also labelled `run`."""

    name: str
    help: str
    samples: Callable[[Run, Moment], Samples]
    labels: tuple[str, ...] = ()


def _single(name: str, help: str, read: Callable[[Run], float | None]) -> Family:
    return Family(name, help, lambda run, at: [((), read(run))])


def _count(name: str, help: str, key: str) -> Family:
    return _single(name, help, lambda run: run.counts[key])


def _rolling(name: str, help: str, field: str) -> Family:
    return _single(name, help, lambda run: getattr(run.statistics, field) if run.statistics.norm_history else None)


def _fact(name: str, help: str, field: str) -> Family:
    return _single(name, help, lambda run: getattr(run.last.facts, field) if run.last else None)


def _worst(name: str, help: str, read: Callable[[Outputs], Table], pick: Any = np.max) -> Family:
    def worst(run: Run) -> float | None:
        values = read(run.samples.outputs)
        return float(pick(known)) if len(known := values[~np.isnan(values)]) else None

    return _single(name, f"{help}, at the last sample.", worst)


def _incident_steps(run: Run, at: Moment) -> Samples:
    for key, entry in run.log.latest.items():
        incident = entry.incident
        rank = "" if incident.rank is None else str(incident.rank)
        yield (*key, incident.where or "", rank, incident.phase or ""), incident.step


def _alerts(run: Run, at: Moment) -> Samples:
    """One that is open in a live run stays fresh, or a pause between two steps would resolve it and page again."""
    lasting = list(run.log.open.values()) if run.log.open and run.ending is None else []
    told = (one for one in run.log.entries if one.headline and one.incident.severity != Severity.INFO)
    times = {entry: at.now_s if entry in lasting else at.seen_s(entry) for entry in told}
    recent = [entry for entry, time_s in times.items() if at.now_s - time_s < _ALERT_LIFE_S]
    recent.sort(key=lambda one: (one.incident.severity != Severity.CRITICAL, -times[one]))
    for entry in recent[:_MOST_ALERTS]:
        one = entry.headline or entry.incident
        page = f"{at.url}/?{urlencode({'run': run.name})}#incident-{entry.number}"
        rank = "" if one.rank is None else str(one.rank)
        yield (one.kind, one.severity, str(one.step), one.where or "", rank, one.message, page), times[entry]


def _known(value: float) -> float | None:
    return None if math.isnan(value) else value


def _by_layer(name: str, help: str, read: Callable[[Run, Moment], list[float]]) -> Family:
    def samples(run: Run, at: Moment) -> Samples:
        pairs = zip(run.layers.labels, read(run, at), strict=False)
        return (((label, f"{i:02}"), _known(value)) for i, (label, value) in enumerate(pairs))

    return Family(name, help, samples, ("layer", "order"))


def _by_rank(name: str, help: str, key: str) -> Family:
    def samples(run: Run, at: Moment) -> Samples:
        return (((str(rank["rank"]), rank["host"]), rank[key]) for rank in at.ranks(run))

    return Family(name, f"{help}, for the {MOST_SHOWN} worst ranks.", samples, ("rank", "host"))


def _largest_parameters(run: Run, at: Moment) -> Samples:
    if (step := run.last) is not None:
        sizes = np.where(step.non_finite, np.inf, step.summaries.table[:, NORM] * ~step.unknown)
        for row in np.argsort(-sizes, kind="stable")[:_MOST_PARAMETERS].tolist():
            yield (step.names[row],), step.summaries[row].norm if sizes[row] else None


FAMILIES = (
    Family(
        "run_state",
        "1 for the state that the run is in.",
        lambda run, at: [((state,), state == at.state(run)) for state in ("running", "stalled", "finished")],
        ("state",),
    ),
    _fact("step", "Number of the last step merged.", "step"),
    _fact("loss", "Loss at the last step, averaged over ranks.", "loss"),
    _fact("loss_scale", "Loss scale at the last step.", "loss_scale"),
    _fact("learning_rate", "Largest learning rate of the optimizer at the last step.", "learning_rate"),
    _single(
        "applied_gradient_norm",
        "Global gradient norm at the last step after clipping, where that is known.",
        lambda run: run.last.applied_norm if run.last else None,
    ),
    _single(
        "gradient_norm",
        "Global gradient norm at the last step, unscaled and before clipping.",
        lambda run: run.last.total.norm if run.last and run.last.total else None,
    ),
    Family(
        "gradient_norm_max",
        "Largest global norm of the last two minutes; +Inf if any was non-finite.",
        lambda run, at: [((), _known(at.peaks(run)[-2]))],
    ),
    Family("loss_max", "Likewise for the loss.", lambda run, at: [((), _known(at.peaks(run)[-1]))]),
    _by_layer(
        "layer_gradient_norm",
        "Norm of each of at most 64 layers at the last step; +Inf if non-finite.",
        lambda run, at: run.layers.latest.tolist(),
    ),
    _by_layer("layer_gradient_norm_max", "Largest of those in the last two minutes.", lambda run, at: at.peaks(run)),
    Family(
        "parameter_gradient_norm",
        f"The {_MOST_PARAMETERS} largest or non-finite norms at the last step.",
        _largest_parameters,
        ("parameter",),
    ),
    _rolling("gradient_norm_average", "Moving average of the finite norms, with momentum 0.95.", "avg_norm"),
    _rolling("gradient_norm_stddev", "Sample standard deviation of the last 100 finite norms.", "std_norm"),
    _rolling("gradient_norm_threshold", "Twice the median of the last 100 finite norms.", "adaptive_threshold"),
    _worst("activation_abs_max", "Largest magnitude in any module's output", lambda one: one.column("abs_max")),
    _worst(
        "pinned_ratio", "Largest pinned share of a tanh, sigmoid or softmax", lambda one: one.column("pinned_share")
    ),
    _worst("dead_units_ratio", "Largest dead share of a ReLU's units", lambda one: one.column("dead_share")),
    _worst("float16_headroom_ratio", "Least growth that overflows a float16 output", Outputs.headrooms, np.min),
    _single(
        "update_ratio",
        "Median over parameters of the update's norm over the weights' norm, from a sample of their values.",
        lambda run: statistics.median(ratios) if (ratios := run.samples.update_ratios.values()) else None,
    ),
    _single("skipped_steps_ratio", "Share of the last 100 updates that were skipped.", lambda run: run.skip_rate),
    _count("steps_total", "Steps merged.", "steps"),
    _single("clipped_steps_total", "Steps on which clipping shrank the gradient.", lambda r: r.statistics.clip_count),
    _single("vanishing_steps_total", "Steps with a norm below 1e-7.", lambda run: run.monitor.vanishing_count),
    _single("exploding_steps_total", "Steps with a norm above 100 or non-finite.", lambda r: r.monitor.exploding_count),
    _count("skipped_steps_total", "Steps whose update the loss scaler or the loop skipped.", "skipped"),
    _count("edited_steps_total", "Steps read only after the loop had edited their gradients.", "edited"),
    _count("unknown_steps_total", "Steps merged whose global norm is unknown.", "unknown"),
    _count("incomplete_steps_total", "Steps merged without one of their ranks, shards or gradients.", "incomplete"),
    _count("thin_steps_total", "Steps of which a full outbox kept only the totals.", "thin"),
    _count("dropped_steps_total", "Steps of any rank that never arrived.", "dropped"),
    _count("unobserved_gradients_total", "Gradients that an agent could not read.", "unobserved"),
    _single(
        "merge_lag_seconds",
        "Age of the last step when it was merged, by two machines' clocks.",
        lambda run: run.lag_s if run.last else None,
    ),
    _single("last_step_timestamp_seconds", "When the last step was merged.", lambda run: run.updated_s),
    _single(
        "agent_seconds_total",
        "Time that the loop has spent in the agent, on each step's slowest rank.",
        lambda run: run.overhead_s,
    ),
    Family(
        "ranks",
        "Ranks in each state.",
        lambda run, at: [((state,), n) for state, n in count_states(run).items()],
        ("state",),
    ),
    _by_rank("rank_steps_behind", "Steps behind the furthest rank", "steps_behind"),
    _by_rank("rank_unheard_seconds", "Time since a rank that has not closed was heard", "unheard_s"),
    _by_rank("rank_gradient_norm", "Norm of a rank's own gradient before the reduction", "own_norm"),
    Family(
        "received_steps_total",
        "Steps of any rank received, by the form they travelled in.",
        lambda run, at: [((payload,), run.counts[payload]) for payload in ("raw", "summary")],
        ("payload",),
    ),
    Family(
        "audit_findings",
        "Entries in each RuntimeAudit field; 0 or 1 for first_non_finite_step.",
        lambda run, at: [((name,), count) for name, count in run.audit().finding_counts().items()],
        ("field",),
    ),
    _single(
        "first_non_finite_step",
        "First step whose update was applied with a non-finite gradient or loss.",
        lambda run: run.auditor.first_non_finite_step,
    ),
    Family(
        "incidents_total",
        "Incidents opened.",
        # Present from 0, or `increase()` would miss the first one.
        lambda run, at: [((kind, severity), run.log.counts[kind, severity]) for kind in Kind for severity in Severity],
        ("kind", "severity"),
    ),
    Family(
        "incident_last_seen_timestamp_seconds",
        "When the collector last saw evidence of such an incident.",
        lambda run, at: [(key, at.seen_s(entry)) for key, entry in run.log.latest.items()],
        ("kind", "severity"),
    ),
    Family(
        "incident_step",
        "First bad step of the latest such incident.",
        _incident_steps,
        ("kind", "severity", "where", "rank", "phase"),
    ),
    Family(
        "alert_timestamp_seconds",
        f"When each of up to {_MOST_ALERTS} recent warning or critical incidents was last seen. Its labels are fixed.",
        _alerts,
        ("kind", "severity", "step", "where", "rank", "message", "page"),
    ),
)
