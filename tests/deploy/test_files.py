"""Each file is checked by its own program."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

import generate
from gradvitals_protocol.incidents import Kind
from processes import ROOT, program


def call(name, *arguments, **options):
    result = subprocess.run([program(name), *map(str, arguments)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_generated_files_are_up_to_date():
    assert [name for name, text in generate.files().items() if (ROOT / name).read_text() != text] == [], "make generate"


def test_every_rule_passes_its_case_and_has_a_runbook_entry_and_a_twin_in_grafana(deployed):
    assert "SUCCESS" in call("promtool", "test", "rules", "rules.test.yml", cwd=deployed / "prometheus")
    rules, twins = (
        [rule for group in yaml.safe_load((deployed / name).read_text())["groups"] for rule in group["rules"]]
        for name in ("prometheus/rules.yml", "grafana/alerting-rules.yaml")
    )
    outage = twins.pop()
    assert outage["title"] == "GradvitalsPrometheusDown"
    assert f"### {outage['title']}\n" in (deployed / "runbook.md").read_text()
    assert all(any(f'kind="{kind}"' in rule["expr"] for rule in rules) for kind in Kind)
    assert all(f"### {rule['alert']}\n" in (deployed / "runbook.md").read_text() for rule in rules)
    assert [rule["expr"] for rule in rules] == [twin["data"][0]["model"]["expr"] for twin in twins]
    assert len({twin["uid"] for twin in twins if len(twin["uid"]) <= 40}) == len(rules)


@pytest.mark.parametrize("notifier", ["prometheus", "grafana"])
def test_a_failed_query_fires_one_rule_of_grafana_which_is_not_muted_and_the_others_hold(deployed, notifier):
    groups = yaml.safe_load((deployed / "grafana/alerting-rules.yaml").read_text())["groups"]
    rules = [rule for group in groups for rule in group["rules"]]
    [outage] = [rule for rule in rules if rule["execErrState"] != "KeepLast"]
    assert (outage["execErrState"], outage["labels"]) == ("Alerting", {"severity": "critical"})
    others = [rule for rule in rules if rule is not outage]
    assert {(rule["keepFiringFor"], rule["missing_series_evals_to_resolve"]) for rule in others} == {("1m", 6)}

    [policy] = yaml.safe_load((deployed / f"notifier/{notifier}/grafana-policy.yaml").read_text())["policies"]

    def route_of(rule):
        """The first route that matches, with what it inherits."""
        labels = {"alertname": rule["title"], "grafana_folder": "gradvitals"}
        for route in policy.get("routes", []):
            if all(sign == "=" and labels[name] == value for name, sign, value in route["object_matchers"]):
                return policy | route
        return policy

    assert "mute_time_intervals" not in route_of(outage)
    assert (route_of(outage)["receiver"], route_of(outage)["repeat_interval"]) == ("alertmanager", "1m")
    assert {"mute_time_intervals" in route_of(rule) for rule in others} == {notifier == "prometheus"}


@pytest.mark.parametrize(
    ("labels", "receiver"),
    [
        ("severity=critical", "pager"),
        ("severity=warning", "morning"),
        ("severity=audit audit=zero_gradients", "nobody"),
    ],
)
def test_alertmanager_routes_by_severity(deployed, labels, receiver):
    config = deployed / "alertmanager/alertmanager.yml"
    assert call("amtool", "config", "routes", "test", f"--config.file={config}", *labels.split()).strip() == receiver


@pytest.mark.parametrize("notifier", ["prometheus", "grafana"])
def test_compose_finds_its_files_and_one_switch_chooses_who_notifies(deployed, notifier):
    environment = os.environ | {"NOTIFIER": notifier}
    config = json.loads(call("docker-compose", "config", "--format=json", cwd=deployed, env=environment))
    volumes = [volume for service in config["services"].values() for volume in service["volumes"]]
    mounted = {Path(one["target"]).name: Path(one["source"]) for one in volumes if one["type"] == "bind"}
    assert all(
        path.exists() for path in (*mounted.values(), *(Path(one["file"]) for one in config["secrets"].values()))
    )
    assert all(
        service["image"].rpartition(":")[2].lstrip("v").count(".") == 2 for service in config["services"].values()
    )
    has_target = bool(json.loads(mounted["alertmanagers.json"].read_text()))
    is_muted = "routes" in yaml.safe_load(mounted["policy.yaml"].read_text())["policies"][0]
    assert has_target == is_muted == (notifier == "prometheus")


def test_kustomize_builds_shards_that_the_agents_list_in_full(deployed):
    built = {one["kind"]: one for one in yaml.safe_load_all(call("kustomize", "build", deployed / "kubernetes"))}
    assert built.keys() == {"StatefulSet", "Service", "Secret", "ConfigMap", "ServiceMonitor", "PrometheusRule"}
    assert built["ConfigMap"]["data"]["GRADVITALS_ENDPOINT"].count("tcp://") == built["StatefulSet"]["spec"]["replicas"]
    credentials = built["ServiceMonitor"]["spec"]["endpoints"][0]["authorization"]["credentials"]
    assert credentials["name"] == built["Secret"]["metadata"]["name"]
    assert built["Secret"]["data"][credentials["key"]]


def test_the_image_has_the_python_that_the_package_requires():
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"]
    versions = re.findall(r"python:?(3\.\d+)", (ROOT / "deploy/Dockerfile").read_text())
    assert {f">={version}" for version in versions} == {required}


def test_the_unit_and_the_batch_script_parse(deployed, tmp_path):
    unit = (deployed / "systemd/gradvitals.service").read_text().replace("/opt/gradvitals", sys.prefix)
    (tmp_path / "gradvitals.service").write_text(unit)
    command = program("systemd-analyze"), "verify", "--man=no", tmp_path / "gradvitals.service"
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "gradvitals.service" in result.stderr) == (0, False), result.stderr
    call("bash", "-n", deployed / "slurm/train.sbatch")


def test_the_batch_script_asks_for_what_its_ranks_need_and_hands_it_to_them(deployed, tmp_path):
    script = deployed / "slurm/train.sbatch"
    header = script.read_text().partition("\nset ")[0]  # sbatch reads no option after the first command
    asked = dict(re.findall(r"^#SBATCH --([\w-]+)=(\S+)$", header, re.MULTILINE))
    assert {"cpus-per-task", "mem", "time"} <= asked.keys()
    assert (asked["ntasks-per-node"], asked["open-mode"]) == ("1", "append")

    for name, body in {"scontrol": "echo node-1", "srun": 'echo "$OMP_NUM_THREADS" "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / ".config/gradvitals").mkdir(parents=True)
    shutil.copy(deployed / "secrets/token", tmp_path / ".config/gradvitals")
    environment = {
        "HOME": str(tmp_path),
        "PATH": f"{tmp_path}:{os.defpath}",
        "SLURM_CPUS_PER_TASK": asked["cpus-per-task"],
        "SLURM_GPUS_ON_NODE": asked["gpus-per-node"],
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NAME": asked["job-name"],
        "SLURM_JOB_NODELIST": "node-[1-2]",
        "SLURM_JOB_NUM_NODES": asked["nodes"],
    }
    threads, *options = call("bash", script, env=environment).partition("torchrun")[0].split()
    assert {f"--cpus-per-task={asked['cpus-per-task']}", "--export=ALL"} <= set(options)
    assert 1 < int(threads) <= int(asked["cpus-per-task"]) / int(asked["gpus-per-node"])


def test_tables_sort_ranks_and_steps_as_numbers(deployed):
    boards = [json.loads(path.read_text()) for path in (deployed / "grafana/dashboards").iterdir()]
    tables = [panel for board in boards for panel in board["panels"] if panel["type"] == "table"]
    columns = [
        (label, [(one["id"], one["options"]) for one in table["transformations"]])
        for table in tables
        for label in re.findall(r"\b(?:rank|step)\b", table["targets"][0]["expr"])
    ]
    assert {label for label, _ in columns} == {"rank", "step"}
    for label, transformations in columns:
        assert transformations[:2] == [
            ("convertFieldType", {"conversions": [{"targetField": label, "destinationType": "number"}]}),
            ("sortBy", {"sort": [{"field": label}]}),
        ]


TYPED = """
import type { Dashboard, AnnotationQuery } from "@grafana/schema";
// JSON has strings where the schema has enums.
type Plain<T> = T extends string ? `${T}` : T extends object ? { [K in keyof T]: Plain<T[K]> } : T;
type OfPrometheus = { expr: string; titleFormat: string; textFormat: string; tagKeys: string; step: string };
type Board = Omit<Dashboard, "annotations"> & { annotations?: { list?: (AnnotationQuery & OfPrometheus)[] } };
"""


def test_the_dashboards_fit_grafanas_schema_and_a_misspelt_key_would_not(deployed, tmp_path):
    (tmp_path / "node_modules").symlink_to(Path(program("tsc")).parents[1])
    boards = [path.read_text() for path in sorted((deployed / "grafana/dashboards").iterdir())]
    for i, board in enumerate([*boards, boards[0].replace('"gridPos"', '"gridPosition"', 1)]):
        (tmp_path / f"board{i}.ts").write_text(f"{TYPED}export const board: Plain<Board> = {board};")
    options = "--strict", "--noEmit", "--skipLibCheck", "--moduleResolution", "bundler"
    files = sorted(path.name for path in tmp_path.glob("*.ts"))
    output = subprocess.run(
        [shutil.which("tsc"), *options, *files], cwd=tmp_path, capture_output=True, text=True
    ).stdout
    assert {line.partition("(")[0] for line in output.splitlines() if "error TS" in line} == {"board2.ts"}, output
