import os
import re
import subprocess
import sys

import pytest

from gradvitals.demo import main
from gradvitals_collector.cli import _DEMO_FAULTS
from processes import ROOT, free_port


def call(*command, status=0, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def demo(*options, status=0):
    return call(sys.executable, "-m", "gradvitals_collector", "demo", *options, status=status)


@pytest.mark.parametrize(
    ("fault", "verdict"), [("none", "No incidents"), ("loss_scale_collapse", "CRITICAL loss_scale_collapse")]
)
def test_the_demo_learns_and_reports_to_a_given_collector(collector, fault, verdict):
    output = demo("--fault", fault, "--endpoint", collector.endpoint)
    accuracies = [int(percent) for percent in re.findall(r"accuracy +(\d+)%", output)]
    assert accuracies[0] < 70 < 95 < accuracies[-1]
    assert verdict in output


@pytest.mark.parametrize("fault", _DEMO_FAULTS)
def test_each_fault_gives_its_own_kind_first(collector, fault):
    assert main(fault, collector.endpoint) == 0


def test_a_drill_with_no_collector_fails_and_says_so():
    assert "no answer from the collector" in demo("--endpoint", f"tcp://127.0.0.1:{free_port()}", status=1)


@pytest.mark.timeout(900)  # installs the dependencies
def test_the_demo_and_the_deployment_files_come_from_a_wheel_outside_the_checkout_without_torch(tmp_path):
    outside = {"cwd": tmp_path, "env": {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}}
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)  # the wheel, from the sdist
    call(sys.executable, "-m", "venv", tmp_path / "venv")
    call(tmp_path / "venv/bin/pip", "install", "--no-compile", *tmp_path.glob("*.whl"), **outside)
    assert "No module named 'torch'" in call(tmp_path / "venv/bin/python", "-c", "import torch", status=1, **outside)
    first_run = call(tmp_path / "venv/bin/gradvitals", "demo", **outside)
    assert "step 300: non-finite gradient in hidden.weight" in first_run
    assert "no answer" not in first_run
    call(tmp_path / "venv/bin/gradvitals", "init-deploy", "out", **outside)
    assert {path.relative_to(ROOT / "deploy") for path in (ROOT / "deploy").rglob("*")} <= {
        path.relative_to(tmp_path / "out") for path in (tmp_path / "out").rglob("*")
    }
    assert list(tmp_path.glob("venv/lib/*/site-packages/gradvitals_collector/page/main.js"))
