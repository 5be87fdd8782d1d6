"""The one list of alerts, from which the Prometheus rules, the Grafana rules and the runbook are made."""

from dataclasses import dataclass, field

from gradvitals_protocol.audit import RuntimeAudit
from gradvitals_protocol.incidents import Kind

HOLD_S = 600
_LABELS = "run, kind, severity, step, where, rank, message, page"


@dataclass(frozen=True)
class Example:
    """For `promtool test rules`: samples a minute apart, the alert's own labels, and minutes at which to look."""

    series: dict[str, str]
    labels: dict[str, str]
    firing_at: tuple[int, ...]
    quiet_at: tuple[int, ...]


@dataclass(frozen=True)
class Alert:
    """It fires for each series that `expression` returns. One that Prometheus does not evaluate has no example."""

    name: str
    group: str
    expression: str
    summary: str
    advice: str
    example: Example | None
    labels: dict[str, str] = field(default_factory=dict)
    wait: str = "0s"


_INCIDENTS = {
    Kind.NON_FINITE: (
        "If the update was applied, the weights are spoiled: stop the job, and resume from a checkpoint at or "
        "before the last clean step. Look at the named module and batch first. If one host is named again and "
        "again, take it out."
    ),
    Kind.LOSS_SCALE_COLLAPSE: (
        "Every update is being skipped, so the job only burns time. Stop it. The overflow does not depend on the "
        "scale: run the named module in bfloat16 or float32."
    ),
    Kind.LOSS_SPIKE: (
        "See on the page whether the loss is coming back. If not, resume from before the first bad step, with those "
        "batches skipped or a lower learning rate."
    ),
    Kind.EXPLODING_GRADIENTS: (
        "If it is critical, the loss has followed: resume from before the first bad step. Otherwise check that "
        "clipping is on, and look in the heat map for the layer that grew first."
    ),
    Kind.NO_PROGRESS: (
        "Try to overfit one batch. Check the learning rate, the sign of the loss, and that the labels go with the "
        "inputs."
    ),
    Kind.VANISHING_GRADIENTS: (
        "The named layers are not learning. Check their initialisation, and the residual connections and "
        "normalisation after them."
    ),
    Kind.MISSING_GRADIENTS: (
        "Look for a `detach` or `no_grad` between the named parameters and the loss. If they are unused on purpose, "
        "freeze them."
    ),
    Kind.ZERO_GRADIENTS: ("Look for a mask, clamp, rounding or zero weight between the named parameters and the loss."),
    Kind.SATURATION: (
        "Scale down what goes into the named module, or normalise it. Near the float16 limit, move it to bfloat16 "
        "before it overflows."
    ),
    Kind.DEAD_UNITS: (
        "Dead units do not come back. Resume from before the first bad step with a lower learning rate, or use a "
        "leaky activation."
    ),
    Kind.STALE_GRADIENTS: (
        "Gradients from earlier steps are being applied again. Make every path through the loop call `zero_grad`, "
        "and restart."
    ),
    Kind.NOT_OPTIMIZED: (
        "Build the optimizer after the last change to the model, and check its groups and their rates."
    ),
    Kind.REPLICA_MISMATCH: (
        "The ranks are training different models, and a checkpoint holds only one. Stop the job. Look for a call of "
        "`.module`, or a clip or skip that only some ranks make."
    ),
    Kind.TENSOR_CONFLICT: (
        "If the parameter is split on purpose, pass `sharded=`. Otherwise find what changed its shape, dtype or tie."
    ),
    Kind.IDENTITY_MISMATCH: (
        "Check that the named ranks have the same script and environment, and that two launches do not share a run "
        "name."
    ),
    Kind.SUSPECT_RANK: (
        "Check the named rank's data. If the trouble stays with its host after a restart, test the host."
    ),
    Kind.RANK_SILENT: (
        "Read the named rank's log and the scheduler's, and look for an out-of-memory kill on its host. Its peers "
        "may be hanging and holding their machines: cancel the job and resume."
    ),
    Kind.RUN_STALLED: (
        "Take a stack of the rank that is somewhere else than its peers, with `py-spy dump`. Check the data source "
        "and the interconnect, and then restart from the last checkpoint."
    ),
    Kind.MONITORING_GAP: (
        "Training is unharmed, but part of it went unchecked. The rank's log or the collector's says why."
    ),
}
_AUDIT = {
    "missing_gradients": "A resting expert is normal. If it lasts, GradvitalsMissingGradients follows.",
    "zero_gradients": "LoRA's first step is normal. If it lasts, GradvitalsZeroGradients follows.",
    "non_finite_gradients": "A step that a loss scaler skips is normal. Otherwise see GradvitalsNonFinite.",
    "tensor_conflicts": "The figures of those parameters are unknown. See GradvitalsTensorConflict.",
    "gradient_conflicts": "The global norm is unknown meanwhile. See GradvitalsReplicaMismatch.",
    "identity_mismatches": "See GradvitalsIdentityMismatch.",
    "first_non_finite_step": "It stays until the run is restarted. Trust no checkpoint from after that step.",
    "saturating_activations": "A confident last layer is normal. Otherwise GradvitalsSaturation follows.",
}


def _camel(name: str) -> str:
    return name.title().replace("_", "")


def _of_incident(kind: Kind) -> Alert:
    """With no `for`, one bad step fires. The look back holds it through a failed scrape or a restart."""
    series = f'gradvitals_alert_timestamp_seconds{{kind="{kind}"}}'
    expression = f"time() - max by ({_LABELS}) (max_over_time({series}[15m])) < {HOLD_S}"
    labels = {"run": "r", "kind": kind, "severity": "critical", "step": "7", "message": "r step 7: bad.", "page": "p"}
    selector = ", ".join(f'{name}="{value}"' for name, value in labels.items())
    example = Example(
        {f"gradvitals_alert_timestamp_seconds{{{selector}}}": "_ 60 stale _ 60x20"}, labels, (1, 3, 10), (0, 11)
    )
    return Alert(
        f"Gradvitals{_camel(kind)}", "incidents", expression, "{{ $labels.message }}", _INCIDENTS[kind], example
    )


def _of_audit(name: str) -> Alert:
    expression = f'max by (run) (max_over_time(gradvitals_audit_findings{{field="{name}"}}[5m])) > 0'
    summary, labels = f"The audit of {{{{ $labels.run }}}} lists {name}.", {"severity": "audit", "audit": name}
    example = Example(
        {f'gradvitals_audit_findings{{run="r", field="{name}"}}': "0 2 stale 0x9"}, {"run": "r"}, (1, 2), (0, 7)
    )
    return Alert(f"GradvitalsAudit{_camel(name)}", "audit", expression, summary, _AUDIT[name], example, labels)


ALERTS = (
    *map(_of_incident, Kind),
    *map(_of_audit, RuntimeAudit().finding_counts()),
    Alert(
        "GradvitalsCollectorDown",
        "collector",
        'up{job="gradvitals"} == 0 or absent(up{job="gradvitals"})',
        "No run is being watched: Prometheus cannot scrape the collector {{ $labels.instance }}",
        "Start it again on the same state folder, and the agents will send what they hold. If it is running, check "
        "the read credential and the target's page in Prometheus.",
        Example(
            {'up{job="gradvitals", instance="i"}': "1 0 1 0x4 1"},
            {"job": "gradvitals", "instance": "i"},
            (6,),
            (1, 5, 8),
        ),
        {"severity": "critical"},
        "3m",
    ),
    Alert(
        "GradvitalsShardMissing",
        "collector",
        'count(up{job="gradvitals"}) < max_over_time(count(up{job="gradvitals"})[1h:1m])',
        "A collector has gone from Prometheus's targets, so its runs are not being watched.",
        "Look for a pod that is pending or deleted. After a planned removal, silence this for an hour.",
        Example(
            {'up{job="gradvitals", instance="a"}': "1x70", 'up{job="gradvitals", instance="b"}': "1 1 stale"},
            {},
            (7, 30),
            (1, 6, 70),
        ),
        {"severity": "critical"},
        "5m",
    ),
    Alert(
        "GradvitalsStoreFailing",
        "collector",
        f"time() - max by (instance) (max_over_time(gradvitals_store_last_error_timestamp_seconds[15m])) < {HOLD_S}",
        "The store of the collector {{ $labels.instance }} cannot be written, or was found damaged.",
        "The collector's log says which. Free some of its disk: it goes on by itself. Do not restart it meanwhile.",
        Example(
            {'gradvitals_store_last_error_timestamp_seconds{instance="i"}': "0x19 1200 stale 0x20"},
            {"instance": "i"},
            (20, 29),
            (19, 30),
        ),
        {"severity": "warning"},
    ),
    Alert(
        "GradvitalsCollectorNearlyFull",
        "collector",
        "max by (instance) (gradvitals_connected_ranks / gradvitals_connected_ranks_limit) > 0.9",
        "The collector {{ $labels.instance }} will soon refuse ranks.",
        "Raise its limit on open files, or add a shard.",
        Example(
            {
                'gradvitals_connected_ranks{instance="i"}': "90 91x6 0",
                'gradvitals_connected_ranks_limit{instance="i"}': "100x9",
            },
            {"instance": "i"},
            (6,),
            (5, 8),
        ),
        {"severity": "warning"},
        "5m",
    ),
)

# Prometheus cannot report its own outage, so only Grafana has this rule. It fires when the query fails.
PROMETHEUS_DOWN = Alert(
    "GradvitalsPrometheusDown",
    "prometheus",
    "vector(1)",
    "Grafana cannot query Prometheus, so incidents may notify nobody.",
    "Start Prometheus again, and the incidents that it has missed will fire. Until then, watch the collector's page. "
    "If Prometheus is running, repair Grafana's data source.",
    None,
    {"severity": "critical"},
    "1m",
)
