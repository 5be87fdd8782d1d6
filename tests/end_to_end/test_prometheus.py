"""A real fine-tune, a real collector and a real Prometheus."""

import json
import os
import re
import subprocess
import sys
import urllib.parse
from contextlib import ExitStack

import numpy as np
import pytest

from gradvitals import Agent
from gradvitals_protocol.addresses import shard_of
from gradvitals_protocol.keys import Keys, new_token
from processes import ROOT, CollectorProcess, eventually, free_port, get, program


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    token = new_token()
    with ExitStack() as stack:
        yield [stack.enter_context(CollectorProcess(tmp_path_factory.mktemp("shard"), token=token)) for _ in range(2)]


@pytest.fixture(scope="module")
def query(collector, shards, tmp_path_factory):
    """Prometheus with the manual's scrape config."""
    tmp_path, address = tmp_path_factory.mktemp("prometheus"), f"127.0.0.1:{free_port()}"
    targets = json.dumps([one.url.removeprefix("http://") for one in (collector, *shards)])
    config = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/security.md").read_text(), re.DOTALL).group(1)
    (tmp_path / "prometheus.yml").write_text(
        "global: {scrape_interval: 1s}\n" + config.replace('["HOST:9557"]', targets)
    )
    (tmp_path / "read-credential").write_text(Keys(shards[0].token).read_credential + "\n")

    def ask(expression):
        try:
            return json.loads(get(f"http://{address}/api/v1/query?query={urllib.parse.quote(expression)}"))["data"][
                "result"
            ]
        except OSError:  # still starting
            return []

    with subprocess.Popen(
        [
            program("prometheus"),
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            f"--web.listen-address={address}",
        ],
        cwd=tmp_path,
    ) as prometheus:
        yield ask
        prometheus.kill()


@pytest.mark.timeout(900)  # the first run downloads the model
def test_prometheus_shows_the_step_and_the_parameter_of_a_nan_in_distilgpt2(collector, query, run):
    result = subprocess.run(
        [sys.executable, ROOT / "examples/finetune_distilgpt2.py", "--steps=5", "--nan-at=3"],
        env=os.environ | {"GRADVITALS_ENDPOINT": collector.endpoint, "GRADVITALS_RUN": run},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert f"{run} step 3: non-finite gradient in transformer.h.3.mlp.c_fc.weight (1 NaN of" in result.stderr

    eventually(lambda: query(f'gradvitals_steps_total{{run="{run}"}} == 5'))
    [incident] = query(f'gradvitals_incident_step{{run="{run}", kind="non_finite", severity="critical"}}')
    assert (incident["metric"]["where"], incident["value"][1]) == ("transformer.h.3.mlp.c_fc.weight", "3")

    rule = re.search(r"expr: (.*?< 600)", (ROOT / "deploy/prometheus/rules.yml").read_text(), re.DOTALL).group(1)
    assert run in [firing["metric"]["run"] for firing in query(rule)]

    # torch's own float32 norm reads a little low on tensors this large.
    printed = [float(norm) for norm in re.findall(r"gradient norm ([\d.]+)", result.stdout)]
    assert collector.report(run)["statistics"]["norm_history"] == pytest.approx(printed, rel=5e-3)


def test_prometheus_presents_the_read_credential_and_joins_the_shards(shards, query):
    endpoints = [shard.endpoint for shard in shards]
    names = {shard_of(f"sharded-{i}", endpoints): f"sharded-{i}" for i in range(64)}.values()
    for name in names:
        with Agent(name, endpoint=endpoints, token=shards[0].token) as agent:
            agent.publish(0, {"w": np.ones(1)})
    eventually(lambda: query('sum(gradvitals_steps_total{run=~"sharded-.*"}) == 2'))
    assert len({found["metric"]["instance"] for found in query('gradvitals_step{run=~"sharded-.*"}')}) == 2
