"""The Prometheus metrics, built at scrape time. A figure that is unknown has no sample, never a zero."""

import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from gradvitals_collector.hub import Hub
from gradvitals_collector.run import Run
from gradvitals_collector.samples import Outputs
from gradvitals_kernels.formats import Table
from gradvitals_protocol.incidents import Kind, Severity

Samples = Iterable[tuple[tuple[str, ...], float | None]]


@dataclass(frozen=True)
class Family:
    """A counter if its name ends in `_total`. Every sample is also labelled `run`."""

    name: str
    help: str
    samples: Callable[[Run], Samples]
    labels: tuple[str, ...] = ()


def _single(name: str, help: str, read: Callable[[Run], float | None]) -> Family:
    return Family(name, help, lambda run: [((), read(run))])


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


def _incident_steps(run: Run) -> Samples:
    for key, entry in run.log.latest.items():
        incident = entry.incident
        rank = "" if incident.rank is None else str(incident.rank)
        yield (*key, incident.where or "", rank, incident.phase or ""), incident.step


FAMILIES = (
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
    Family(
        "received_steps_total",
        "Steps of any rank received, by the form they travelled in.",
        lambda run: [((payload,), run.counts[payload]) for payload in ("raw", "summary")],
        ("payload",),
    ),
    Family(
        "audit_findings",
        "Entries in each RuntimeAudit field; 0 or 1 for first_non_finite_step.",
        lambda run: [((name,), count) for name, count in run.audit().finding_counts().items()],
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
        lambda run: [((kind, severity), run.log.counts[kind, severity]) for kind in Kind for severity in Severity],
        ("kind", "severity"),
    ),
    Family(
        "incident_last_seen_timestamp_seconds",
        "When the collector last saw evidence of such an incident.",
        lambda run: [(key, entry.last_seen_s) for key, entry in run.log.latest.items()],
        ("kind", "severity"),
    ),
    Family(
        "incident_step",
        "First bad step of the latest such incident.",
        _incident_steps,
        ("kind", "severity", "where", "rank", "phase"),
    ),
)


_OF_THE_COLLECTOR: tuple[tuple[str, str, Callable[[Hub], float]], ...] = (
    ("rejected_messages_total", "Malformed or refused messages.", lambda hub: hub.rejected_messages),
    ("connected_ranks", "Ranks of all runs that are connected.", lambda hub: hub.peers),
    ("connected_ranks_limit", "Ranks that the limit on open files allows.", lambda hub: hub.most_peers),
    ("store_writable", "0 while checkpoints fail, as on a full disk.", lambda hub: hub.keeper.failure is None),
    ("store_size_bytes", "Space in use in the store.", lambda hub: hub.keeper.size_bytes),
    (
        "store_last_error_timestamp_seconds",
        "When the store last failed or was found damaged, or 0.",
        lambda hub: hub.keeper.last_error_s or 0,
    ),
)


class Snapshot:
    """The hub's metrics at one moment, so that rendering them holds no lock."""

    def __init__(self, hub: Hub, taken_s: float = 0.0) -> None:
        self.taken_s = taken_s
        self._metrics = [_build(family, hub.runs.values()) for family in FAMILIES]
        for name, help, read in _OF_THE_COLLECTOR:
            self._metrics.append(_kind_of(name)(f"gradvitals_{name}", help, read(hub)))

    def collect(self) -> Iterator[Metric]:
        return iter(self._metrics)


def _kind_of(name: str) -> type[CounterMetricFamily | GaugeMetricFamily]:
    return CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily


def _build(family: Family, runs: Iterable[Run]) -> Metric:
    metric = _kind_of(family.name)(f"gradvitals_{family.name}", family.help, labels=("run", *family.labels))
    for run in runs:
        for labels, value in family.samples(run):
            if value is not None:
                metric.add_metric((run.name, *map(str, labels)), value)
    return metric
