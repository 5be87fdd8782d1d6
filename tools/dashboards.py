"""The Grafana dashboards, built with Grafana's SDK."""

import json
from typing import Any

from grafana_foundation_sdk.builders import common, dashboard, heatmap, prometheus, stat, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.common import ScaleDistribution
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode, HeatmapColorScale
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE_UID = "gradvitals-prometheus"
_SOURCE = models.DataSourceRef("prometheus", SOURCE_UID)
_RUN = 'run="$run"'
_TO_RUN = "/d/gradvitals-run?var-run=${__data.fields.run:percentencode}&${__url_time_range}"


def plain(builder: Any) -> Any:
    return json.loads(JSONEncoder().encode(builder.build()))


def query(expression: str, legend: str = "", ref: str = "A") -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(_SOURCE).expr(expression).legend_format(legend).ref_id(ref)


def _panel(kind: Any, title: str, span: int, height: int = 8) -> Any:
    return kind.Panel().title(title).datasource(_SOURCE).span(span).height(height)


def _lines(title: str, span: int, series: dict[str, str], *, unit: str = "none", is_log: bool = False) -> Any:
    panel = _panel(timeseries, title, span).unit(unit).legend(common.VizLegendOptions().show_legend(True))
    for ref, (legend, expression) in zip("ABCDEF", series.items(), strict=False):
        panel.with_target(query(expression, legend, ref).range())
    scale = common.ScaleDistributionConfig().type(ScaleDistribution.LOG).log(10)
    return panel.scale_distribution(scale) if is_log else panel


def _number(title: str, expression: str, *, is_bad: bool = False) -> Any:
    steps = [models.Threshold(None, "green" if is_bad else "text"), *[models.Threshold(1, "red")] * is_bad]
    panel = _panel(stat, title, 4, 4).with_target(query(expression).instant())
    panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    return panel.thresholds(dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps))


def _table(
    title: str, span: int, expression: str, value: str | None, links: dict[str, str] | None = None, number: str = ""
) -> Any:
    """With `number`, rows go by falling value, and ties by that label. As text, it would put 10 before 2."""
    panel = _panel(table, title, span).with_target(query(expression).instant().format(PromQueryFormat.TABLE))
    for column, url in (links or {}).items():
        panel.override_by_name(column, [models.DynamicConfigValue("links", [{"title": "Open", "url": url}])])
    sorting = [
        ("convertFieldType", {"conversions": [{"targetField": number, "destinationType": "number"}]}),
        ("sortBy", {"sort": [{"field": number}]}),  # it takes one field at a time, and keeps the order of ties
        ("sortBy", {"sort": [{"field": "Value", "desc": True}]}),
    ]
    columns = {"excludeByName": {"Time": True, "Value": value is None}, "renameByName": {"Value": value or ""}}
    for name, options in [*(sorting if number else []), ("organize", columns)]:
        panel.with_transformation(models.DataTransformerConfig(name, options=options))
    return panel


def _incidents(selector: str) -> Any:
    series = f"max_over_time(gradvitals_alert_timestamp_seconds{{{selector}}}[$__range])"
    links = {"run": _TO_RUN, "page": "${__value.raw}"}
    return _table("Incidents", 24, f"max by (run, severity, kind, step, message, page) ({series})", None, links, "step")


def _in_order(series: str, number: str, other: str) -> str:
    """The series with the labels `number` and `other`, in the order of `number`.

    Grafana keeps Prometheus's order in legends, and in heat maps whose rows are not named by numbers. Prometheus sorts
    a range query by its labels as text, whatever `sort` says. So this adds a label whose name comes first, and which
    holds the number padded with zeros.
    """
    padded = f'label_replace({series}, "_order", "000000$1", "{number}", "(.*)")'
    return f'max by (_order, {number}, {other}) (label_replace({padded}, "_order", "$1", "_order", ".*(.{{7}})"))'


def _by_rank(name: str) -> dict[str, str]:
    return {"{{rank}} {{host}}": _in_order(f"gradvitals_{name}{{{_RUN}}}", "rank", "host")}


def _of_run(name: str, selector: str = "") -> str:
    """One series, even if the run has moved between shards."""
    return f"max(gradvitals_{name}{{{_RUN}{selector}}})"


def _board(uid: str, title: str, panels: list[Any]) -> dashboard.Dashboard:
    board = dashboard.Dashboard(title).uid(uid).tags(["gradvitals"]).refresh("30s").time("now-6h", "now")
    for number, panel in enumerate(panels, 1):
        board.with_panel(panel.id(number))
    return board.tooltip(models.DashboardCursorSync.CROSSHAIR)


def fleet() -> Any:
    firing = 'time() - gradvitals_alert_timestamp_seconds{severity="%s"} < 600'
    panels = [
        _number("Running", 'sum(gradvitals_run_state{state="running"}) or vector(0)'),
        _number("Stalled", 'sum(gradvitals_run_state{state="stalled"}) or vector(0)', is_bad=True),
        _number("Critical incidents", f"count({firing % 'critical'}) or vector(0)", is_bad=True),
        _number("Warnings", f"count({firing % 'warning'}) or vector(0)"),
        _number("Ranks", "sum(gradvitals_connected_ranks)"),
        _number("Collectors down", 'count(up{job="gradvitals"} == 0) or vector(0)', is_bad=True),
        _incidents(""),
        _table(
            "Runs",
            8,
            "max by (run, state) (gradvitals_run_state == 1) * on (run) group_left max by (run) (gradvitals_step)",
            "step",
            {"run": _TO_RUN},
        ),
        _lines("Loss", 8, {"{{run}}": "max by (run) (gradvitals_loss)"}),
        _lines(
            "Gradient norm, recent peak", 8, {"{{run}}": "max by (run) (gradvitals_gradient_norm_max)"}, is_log=True
        ),
        _lines(
            "Time in the agent",
            6,
            {"{{run}}": "sum by (run) (rate(gradvitals_agent_seconds_total[$__rate_interval]))"},
            unit="percentunit",
        ),
        _lines("Lag", 6, {"{{run}}": "max by (run) (gradvitals_merge_lag_seconds)"}, unit="s"),
        _lines(
            "Dropped steps",
            6,
            {"{{run}}": "sum by (run) (rate(gradvitals_dropped_steps_total[$__rate_interval]))"},
            unit="cps",
        ),
        _lines("Stores", 6, {"{{instance}}": "gradvitals_store_size_bytes"}, unit="bytes"),
    ]
    return plain(_board("gradvitals-fleet", "gradvitals: fleet", panels))


def run() -> Any:
    colours = heatmap.HeatmapColorOptions().mode(HeatmapColorMode.SCHEME).scheme("Viridis").steps(64)
    layers = _in_order(f"gradvitals_layer_gradient_norm_max{{{_RUN}}}", "order", "layer")
    panels = [
        _number("Step", _of_run("step")),
        _number("Steps a second", f"sum(rate(gradvitals_steps_total{{{_RUN}}}[5m]))"),
        _number("Ranks reporting", _of_run("ranks", ', state="reporting"')),
        _number("Ranks lost", f'sum(gradvitals_ranks{{{_RUN}, state=~"silent|crashed"}})', is_bad=True),
        _number("Share of updates skipped", _of_run("skipped_steps_ratio")),
        _number("Dropped steps", _of_run("dropped_steps_total"), is_bad=True),
        _lines("Loss", 12, {"last": _of_run("loss"), "recent peak": _of_run("loss_max")}),
        _lines(
            "Gradient norm",
            12,
            {
                "last": _of_run("gradient_norm"),
                "recent peak": _of_run("gradient_norm_max"),
                "threshold": _of_run("gradient_norm_threshold"),
            },
            is_log=True,
        ),
        _incidents(_RUN),
        _panel(heatmap, "Layers: log10 of the gradient norm's recent peak", 24, 12)
        .calculate(False)
        .color(colours.scale(HeatmapColorScale.LINEAR))
        .filter_values(heatmap.FilterValueRange().le(-99))  # by default, cells at or below zero are hidden
        .with_target(query(f"clamp(log10({layers}), -20, 10)", "#{{order}} {{layer}}").range()),
        _table(
            "Largest gradients",
            8,
            f"sort_desc(max by (parameter) (gradvitals_parameter_gradient_norm{{{_RUN}}}))",
            "norm",
        ),
        _table("Audit", 8, f"sort_desc(max by (field) (gradvitals_audit_findings{{{_RUN}}}))", "entries"),
        _table(
            "Worst ranks",
            8,
            f"max by (rank, host) (gradvitals_rank_steps_behind{{{_RUN}}})",
            "steps behind",
            number="rank",
        ),
        _lines("Ranks' own gradient norms", 8, _by_rank("rank_gradient_norm"), is_log=True),
        _lines("Ranks unheard for", 8, _by_rank("rank_unheard_seconds"), unit="s"),
        _lines("Learning rate", 8, {"largest": _of_run("learning_rate")}),
    ]
    runs = dashboard.QueryVariable("run").datasource(_SOURCE).query("label_values(gradvitals_steps_total, run)")
    alerts = f"max by (kind, severity, message) (gradvitals_alert_timestamp_seconds{{{_RUN}}})"
    marks = dashboard.AnnotationQuery().name("Incidents").datasource(_SOURCE).enable(True).icon_color("red")
    board = _board("gradvitals-run", "gradvitals: run", panels)
    board.with_variable(runs.refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED))
    marks.expr(f"{alerts} > time() - 120").step("30s")
    marks.title_format("{{kind}}").text_format("{{message}}").tag_keys("severity")
    built = plain(board.annotation(marks))
    [variable] = built["templating"]["list"]
    for key in [key for key in variable if key.startswith("auto")]:  # the SDK adds an interval variable's to any
        del variable[key]
    return built
