"""A real fine-tune, a real collector and a real Prometheus."""

import json
import os
import re
import subprocess
import sys
import urllib.parse

import pytest

from processes import ROOT, eventually, free_port, get, program


@pytest.fixture
def query(collector, tmp_path):
    target, address = collector.url.removeprefix("http://"), f"127.0.0.1:{free_port()}"
    job = {"job_name": "gradvitals", "scrape_interval": "1s", "static_configs": [{"targets": [target]}]}
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))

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

    rule = re.search(r"expr: >-\n((?: {10}.*\n)+)", (ROOT / "docs/collector.md").read_text()).group(1)
    assert run in [firing["metric"]["run"] for firing in query(rule)]

    # torch's own float32 norm reads a little low on tensors this large.
    printed = [float(norm) for norm in re.findall(r"gradient norm ([\d.]+)", result.stdout)]
    assert collector.report(run)["statistics"]["norm_history"] == pytest.approx(printed, rel=5e-3)
