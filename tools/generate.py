"""Writes the files that are made from code: `make generate`. A test fails if any is out of date."""

import json
import re
import textwrap
from pathlib import Path
from typing import Any

import yaml
from grafana_foundation_sdk.builders import alerting, expr
from grafana_foundation_sdk.models.alerting import RelativeTimeRange

import dashboards
from alerts import ALERTS, PROMETHEUS_DOWN, Alert
from gradvitals_collector.families import FAMILIES
from gradvitals_collector.metrics import OF_THE_COLLECTOR

ROOT = Path(__file__).parents[1]
_HEADER = "# Made by tools/generate.py in the gradvitals repository, from the list of alerts in tools/alerts.py.\n"
_GROUPS = {alert.group: [one for one in ALERTS if one.group == alert.group] for alert in ALERTS}
_ALL_GROUPS = _GROUPS | {PROMETHEUS_DOWN.group: [PROMETHEUS_DOWN]}
# The SDK builds a rule for Grafana's HTTP API. A provisioning file lacks some keys, and spells others differently.
_API_KEYS = "folderUID", "orgID", "ruleGroup"
_FILE_KEYS = {"keep_firing_for": "keepFiringFor", "missingSeriesEvalsToResolve": "missing_series_evals_to_resolve"}


def _yaml(document: object) -> str:
    return _HEADER + yaml.safe_dump(json.loads(json.dumps(document)), sort_keys=False, width=120)


def _annotations(alert: Alert) -> dict[str, str]:
    link = {"link": "{{ $labels.page }}"} if alert.group == "incidents" else {}
    return {"summary": alert.summary, **link, "runbook": alert.advice}


def _prometheus_rules() -> dict[str, Any]:
    def rule(alert: Alert) -> dict[str, Any]:
        found = {"alert": alert.name, "expr": alert.expression, "for": alert.wait, "labels": alert.labels}
        return {key: value for key, value in found.items() if value not in ("0s", {})} | {
            "annotations": _annotations(alert)
        }

    return {"groups": [{"name": f"gradvitals-{name}", "rules": list(map(rule, own))} for name, own in _GROUPS.items()]}


def _rule_case(alert: Alert) -> dict[str, Any]:
    """A sample each minute. It is quiet, then fires, holds through a failed scrape, and resolves."""
    example = alert.example
    values = {name: example.labels.get(name, "") for name in ("run", "instance", "message", "page")}
    texts = {
        key: re.sub(r"\{\{ \$labels.(\w+) \}\}", lambda found: values[found[1]], text)
        for key, text in _annotations(alert).items()
    }
    firing = [{"exp_labels": example.labels | alert.labels, "exp_annotations": texts}]
    checks = sorted(
        [(at, []) for at in example.quiet_at] + [(at, firing) for at in example.firing_at], key=lambda pair: pair[0]
    )
    return {
        "name": alert.name,
        "interval": "1m",
        "input_series": [{"series": series, "values": samples} for series, samples in example.series.items()],
        "alert_rule_test": [
            {"eval_time": f"{at}m", "alertname": alert.name, "exp_alerts": found} for at, found in checks
        ],
    }


def _grafana_rule(alert: Alert) -> dict[str, Any]:
    series = alerting.Query("A").datasource_uid(dashboards.SOURCE_UID).relative_time_range(RelativeTimeRange(900, 0))
    rule = alerting.Rule(alert.name).uid(alert.name.removeprefix("Gradvitals").lower()).condition("B")
    if alert is PROMETHEUS_DOWN:
        condition = "$A != 1"
        rule.no_data_state("Alerting").exec_err_state("Alerting")
    else:
        # The query has chosen, whatever the values. An alert holds through an outage, and for a minute more, since
        # a restarted Prometheus answers before it has scraped every collector.
        condition = "is_number($A)"
        rule.no_data_state("OK").exec_err_state("KeepLast").missing_series_evals_to_resolve(6)
    rule.with_query(series.model(dashboards.query(alert.expression).instant()))
    test = expr.TypeMath().expression(condition).ref_id("B")
    rule.with_query(alerting.Query("B").datasource_uid("__expr__").model(test))
    rule.for_val(alert.wait).keep_firing_for("1m").labels(alert.labels).annotations(_annotations(alert))
    built = dashboards.plain(rule)
    return {_FILE_KEYS.get(key, key): value for key, value in built.items() if key not in _API_KEYS}


def _grafana_rules() -> dict[str, Any]:
    groups = [
        {"orgId": 1, "name": name, "folder": "gradvitals", "interval": "10s", "rules": list(map(_grafana_rule, own))}
        for name, own in _ALL_GROUPS.items()
    ]
    return {"apiVersion": 1, "groups": groups}


def _runbook() -> str:
    titles = {
        "incidents": "## Incidents\n\nThe alert's summary says what, where and since when. Its link shows the "
        "evidence, as does `gradvitals explain RUN`.\nIt resolves 10 minutes after the incident closes, which does not "
        "mean that the weights are good.",
        "audit": "## The audit\n\nThese state facts, have the severity `audit`, and notify nobody.",
        "collector": "## The collector",
        "prometheus": "## Prometheus",
    }
    parts = ["# Runbook"]
    for name, own in _ALL_GROUPS.items():
        parts += [titles[name], *(f"### {alert.name}\n\n{textwrap.fill(alert.advice, 120)}" for alert in own)]
    return "\n\n".join(parts) + "\n"


def _metrics_page() -> str:
    def named(name: str, labels: tuple[str, ...] = ()) -> str:
        return f"`{name}{'{' + ','.join(labels) + '}' if labels else ''}`"

    rows = ["| metric of a run | meaning |", "| --- | --- |"]
    rows += [f"| {named(family.name, family.labels)} | {family.help} |" for family in FAMILIES]
    rows += ["", "| metric of the collector | meaning |", "| --- | --- |"]
    rows += [f"| {named(name)} | {help} |" for name, help, _ in OF_THE_COLLECTOR]
    return re.sub(
        r"(?s)(?<=<!-- made by tools/generate.py -->\n).*",
        lambda _: "\n" + "\n".join(rows) + "\n",
        (ROOT / "docs/metrics.md").read_text(),
    )


def files() -> dict[str, str]:
    resource = {"apiVersion": "monitoring.coreos.com/v1", "kind": "PrometheusRule", "metadata": {"name": "gradvitals"}}
    return {
        "deploy/prometheus/rules.yml": _yaml(_prometheus_rules()),
        "deploy/prometheus/rules.test.yml": _yaml(
            {"rule_files": ["rules.yml"], "tests": list(map(_rule_case, ALERTS))}
        ),
        "deploy/kubernetes/rules.yaml": _yaml(resource | {"spec": _prometheus_rules()}),
        "deploy/grafana/alerting-rules.yaml": _yaml(_grafana_rules()),
        "deploy/grafana/dashboards/fleet.json": json.dumps(dashboards.fleet(), indent=1) + "\n",
        "deploy/grafana/dashboards/run.json": json.dumps(dashboards.run(), indent=1) + "\n",
        "deploy/runbook.md": _runbook(),
        "docs/metrics.md": _metrics_page(),
    }


if __name__ == "__main__":
    for name, text in files().items():
        (ROOT / name).write_text(text)
