"""From a fault in training to a webhook, through the real Prometheus and Alertmanager with the shipped files.

Only addresses and intervals are changed.
"""

import dataclasses
import functools
import http.server
import json
import re
import subprocess
import threading
import time
import urllib.parse
import urllib.request
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml

import gradvitals
from faults import FAULTS
from gradvitals.demo import main as demo
from gradvitals_protocol.messages import Evidence
from processes import CollectorProcess, eventually, free_port, get, program

AWKWARD = 'llama "8b" {{ é }} <b>'


class Webhook(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.received.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def stack(deployed, tmp_path_factory):
    folder, token = tmp_path_factory.mktemp("stack"), (deployed / "secrets/token").read_text().strip()
    prometheus, alertmanager = (f"127.0.0.1:{free_port()}" for _ in range(2))
    with ExitStack() as resources:

        def copy(name, changes):
            text = (deployed / name).read_text()
            for old, new in changes.items():
                text, count = re.subn(old, new, text)
                assert count
            (folder / name.rpartition("/")[2]).write_text(text)

        def start(name, *options):
            process = resources.enter_context(subprocess.Popen([program(name), *options], cwd=folder))
            resources.callback(process.kill)
            return process

        def ask(path, **query):
            try:
                return json.loads(get(f"http://{prometheus}/api/v1/{path}?{urllib.parse.urlencode(query)}"))["data"]
            except OSError as error:
                assert getattr(error, "code", 503) == 503, error.read()  # noqa: PT017
                return {"result": []}

        hook = resources.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Webhook))
        hook.received = []
        threading.Thread(target=hook.serve_forever, daemon=True).start()
        resources.callback(hook.shutdown)
        collector = CollectorProcess(folder / "state", "--public-url=https://page.example/", token=token)
        resources.enter_context(collector)
        addresses = {"collector:9557": collector.url.removeprefix("http://"), "/run/secrets": str(deployed / "secrets")}
        copy("prometheus/prometheus.yml", addresses | {"interval: 5s": "interval: 500ms"})
        copy("prometheus/rules.yml", {})
        copy("notifier/prometheus/alertmanagers.json", {"alertmanager:9093": alertmanager})
        waits = {"group_wait: 1m": "group_wait: 4s", r"group_wait: 5s|(group_interval): 5m": _one_second}
        copy("alertmanager/alertmanager.yml", waits | {"replace-me.invalid": f"127.0.0.1:{hook.server_port}"})
        options = "--config.file=alertmanager.yml", "--storage.path=alerts", "--cluster.listen-address="
        start("prometheus-alertmanager", *options, f"--web.listen-address={alertmanager}")
        stack = SimpleNamespace(collector=collector, ask=ask, received=hook.received, alertmanager=alertmanager)

        def start_prometheus():
            options = "--config.file=prometheus.yml", "--storage.tsdb.path=data", "--rules.alert.resend-delay=1s"
            stack.prometheus = start("prometheus", *options, f"--web.listen-address={prometheus}")
            eventually(lambda: ask("query", query="up == 1")["result"])
            eventually(lambda: ask("alertmanagers").get("activeAlertmanagers"))

        start_prometheus()
        stack.start_prometheus, stack.connection = start_prometheus, {"endpoint": collector.endpoint, "token": token}
        yield stack


def _one_second(found):
    return f"{found[1] or 'group_wait'}: 1s"


def train(stack, run, job, steps):
    with gradvitals.attach(job.model, job.optimizer, run, **stack.connection) as monitor:
        job.train(steps)
    return monitor.incidents()


def sent(stack, run):
    return [(path, body) for path, body in stack.received if body["commonLabels"].get("run") == run]


def publish_with_own_norm(agent, gradients):
    """Otherwise only a rank under DDP reports the norm of its own gradient."""
    stream = agent._stream
    stream.submit = lambda facts, finish, submit=stream.submit: submit(
        facts, lambda: dataclasses.replace(finish(), evidence=Evidence([1.0]))
    )
    agent.publish(0, gradients)


def series_of(stack, expression, run):
    for variable, value in {"$run": run, "$__range": "1h", "$__rate_interval": "1m"}.items():
        expression = expression.replace(variable, value)
    return stack.ask("query_range", query=expression, start=time.time() - 60, end=time.time(), step=1)["result"]


def test_a_fault_pages_once_with_its_sentence_and_a_healthy_run_sends_nothing(stack):
    torch.manual_seed(0)
    fault = FAULTS["deep_in_forward"]
    assert train(stack, "healthy", fault.make(), fault.step - 1) == []
    with gradvitals.Agent("warned", **stack.connection) as warned, gradvitals.Agent("both", **stack.connection) as both:
        for step in range(40):
            warned.publish(step, {"used": np.ones(1), "unused": None})
            both.publish(step, {"w": np.full(1, np.nan if step == 39 else 40_000 if step == 38 else 1, np.float16)})
    assert [incident.kind for incident in both.incidents()] == ["saturation", "non_finite"]
    [incident] = train(stack, AWKWARD, fault.make(), fault.step + 1)

    [(path, body)] = eventually(lambda: sent(stack, AWKWARD))
    [alert] = body["alerts"]
    assert (path, alert["status"], alert["annotations"]["summary"]) == ("/pager", "firing", incident.message)
    assert f"step {fault.step}: first non-finite value in forward, at {fault.where}, rank 0 (" in incident.message
    labels = [alert["labels"][name] for name in ("alertname", "step", "where", "rank")]
    assert labels == ["GradvitalsNonFinite", str(fault.step), fault.where, "0"]
    assert alert["annotations"]["link"] == f"https://page.example/?run={urllib.parse.quote_plus(AWKWARD)}#incident-0"
    assert "resume from a checkpoint" in alert["annotations"]["runbook"]

    stack.collector.kill()
    eventually(lambda: stack.ask("query", query="up == 0")["result"])
    stack.collector.start()
    eventually(lambda: sent(stack, "warned"))
    with gradvitals.Agent("last", **stack.connection) as agent:  # whatever else was due has come by its page
        agent.publish(0, {"w": np.array([np.nan])})
    eventually(lambda: sent(stack, "last"))
    arrived = sorted((body["commonLabels"]["run"], path, body["status"]) for path, body in stack.received)
    paged = [(run, "/pager", "firing") for run in ("both", "last", AWKWARD)]
    assert arrived == [*paged, ("warned", "/morning", "firing")]
    held = json.loads(get(f"http://{stack.alertmanager}/api/v2/alerts"))
    assert {one["labels"].get("audit") for one in held} >= {"first_non_finite_step", "missing_gradients"}


def test_every_query_of_grafana_runs_on_a_demo_and_every_panel_has_data(stack, deployed, monkeypatch):
    monkeypatch.setenv("GRADVITALS_TOKEN", stack.connection["token"])
    assert demo("non_finite", stack.collector.endpoint) == 0
    [run] = [one["run"] for one in json.loads(stack.collector.get("/api/runs")) if one["run"].startswith("demo-")]
    live = [gradvitals.Agent("live", rank, 2, **stack.connection) for rank in range(2)]
    for agent in live:
        publish_with_own_norm(agent, {"w": np.ones(1)})

    boards = [json.loads(path.read_text()) for path in (deployed / "grafana/dashboards").iterdir()]
    queries = [target["expr"] for board in boards for panel in board["panels"] for target in panel["targets"]]
    queries += [one["expr"] for board in boards for one in board["annotations"].get("list", [])]
    assert len(queries) > 30
    for expression in queries:
        name = "live" if re.search("rank_(gradient|unheard)", expression) else run
        print(expression)  # for a timeout
        eventually(functools.partial(series_of, stack, expression, name), 20)
    assert run in stack.ask("label/run/values", **{"match[]": "gradvitals_steps_total"})
    for agent in live:
        agent.close()

    rules = [
        rule
        for group in yaml.safe_load((deployed / "grafana/alerting-rules.yaml").read_text())["groups"]
        for rule in group["rules"]
    ]
    firing = {
        rule["title"]
        for rule in rules
        for found in stack.ask("query", query=rule["data"][0]["model"]["expr"])["result"]
        if found["metric"].get("run") == run
    }
    assert {title for title in firing if "Audit" not in title} == {"GradvitalsNonFinite"}


def test_more_than_ten_layers_and_ranks_come_in_their_own_order(stack, deployed):
    layers, ranks = ["wte", *(f"h.{i}" for i in range(12)), "head"], range(12)
    panels = json.loads((deployed / "grafana/dashboards/run.json").read_text())["panels"]

    def shown(panel, label, count):
        """Grafana draws series in the order in which Prometheus returns them."""
        [target] = panel["targets"]
        assert f"{{{{{label}}}}}" in target["legendFormat"]
        eventually(lambda: len(series_of(stack, target["expr"], "wide")) == count)
        return [one["metric"][label] for one in series_of(stack, target["expr"], "wide")]

    with ExitStack() as agents:
        for rank in ranks:
            agent = agents.enter_context(gradvitals.Agent("wide", rank, len(ranks), **stack.connection))
            publish_with_own_norm(agent, {f"{layer}.weight": np.ones(1) for layer in layers})
        [heat_map] = [panel for panel in panels if panel["type"] == "heatmap"]
        assert shown(heat_map, "layer", len(layers)) == layers
        of_ranks = [panel for panel in panels if "{{rank}}" in panel["targets"][0]["legendFormat"]]
        assert [shown(panel, "rank", len(ranks)) for panel in of_ranks] == [list(map(str, ranks))] * 2


def test_an_outage_of_prometheus_pages_once_and_hides_no_incident(stack, deployed):
    groups = yaml.safe_load((deployed / "grafana/alerting-rules.yaml").read_text())["groups"]
    [outage] = [rule for group in groups for rule in group["rules"] if rule["execErrState"] == "Alerting"]
    [answer] = stack.ask("query", query=outage["data"][0]["model"]["expr"])["result"]
    assert outage["data"][1]["model"]["expression"] == f"$A != {answer['value'][1]}"

    stack.prometheus.kill()
    stack.prometheus.wait()
    as_grafana = json.dumps([{"labels": {"alertname": outage["title"], **outage["labels"]}}]).encode()
    alerts_url = f"http://{stack.alertmanager}/api/v2/alerts"
    urllib.request.urlopen(urllib.request.Request(alerts_url, as_grafana, {"Content-Type": "application/json"})).close()
    with gradvitals.Agent("meanwhile", **stack.connection) as agent:
        agent.publish(0, {"w": np.array([np.nan])})

    stack.start_prometheus()  # the outage's alert is still firing
    eventually(lambda: sent(stack, "meanwhile"))
    assert [(path, body["status"]) for path, body in sent(stack, "meanwhile")] == [("/pager", "firing")]
    assert [path for path, body in stack.received if body["groupLabels"]["alertname"] == outage["title"]] == ["/pager"]
