"""Real processes on loopback, and ways to wait for them."""

import json
import os
import shutil
import socket
import subprocess
import sys
import textwrap
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from gradvitals_protocol.keys import Keys

ROOT = Path(__file__).parents[2]
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def eventually(check, timeout_s=60):
    """The first true value of `check`. The deadline is only there so that a failure ends."""
    deadline = time.monotonic() + timeout_s
    while not (value := _unless_absent(check)):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


def _unless_absent(check):
    """A collector may not have heard of a run yet."""
    try:
        return check()
    except urllib.error.HTTPError as error:
        if error.code != 404:
            raise
        error.close()
        return None


def get(url, headers=None):
    with _direct.open(urllib.request.Request(url, headers=headers or {}), timeout=30) as response:
        return response.read().decode()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def program(name):
    """A missing program fails in CI, and skips elsewhere."""
    if path := shutil.which(name):
        return path
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is missing; .ci/run shows how to install it")


def run_script(source, *arguments, **environment):
    command = [sys.executable, "-P", "-c", textwrap.dedent(source), *arguments]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=150)
    assert result.returncode == 0, result.stderr
    return result


def torchrun(ranks, *arguments, **environment):
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address, *arguments]
    paths = os.pathsep.join(filter(None, [str(ROOT / "tests/support"), os.environ.get("PYTHONPATH")]))
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": paths}
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("GRADVITALS_")}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=inherited | environment, **pipes) as process:
        try:
            output = process.communicate()
        finally:
            process.terminate()  # it then stops its ranks
    assert process.returncode == 0, output[1][-6000:]
    return subprocess.CompletedProcess(command, 0, *output)


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def samples(text, run):
    """A scrape's samples for one run, keyed by the name without its prefix and then the other labels' values."""
    found = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            labels = dict(sample.labels)
            if labels.pop("run", run) == run:
                name = sample.name.removeprefix("gradvitals_")
                found[(name, *labels.values()) if labels else name] = sample.value
    return found


class CollectorProcess:
    def __init__(self, state, *options, token="", prepare=None):
        self.state, self.options, self.token, self.prepare = state, options, token, prepare
        self.headers = {"Authorization": f"Bearer {Keys(token).read_credential}"} if token else {}
        self.endpoint, self.url = "tcp://127.0.0.1:0", "http://127.0.0.1:0"
        state.mkdir(exist_ok=True)
        self.start()

    def start(self):
        """Listens where it did before, if it has run before."""
        address = self.state / "address.json"
        address.unlink(missing_ok=True)
        options = ["--listen", self.endpoint, "--http", self.url.removeprefix("http://"), "--state", self.state]
        with (self.state / "log").open("a") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "gradvitals_collector", "collect", *options, *self.options],
                stderr=log,
                env=os.environ | {"GRADVITALS_TOKEN": self.token},
                preexec_fn=self.prepare,
            )
        eventually(lambda: address.exists() or self.process.poll() is not None)
        assert address.exists(), self.log()
        found = json.loads(address.read_text())
        self.endpoint, self.url = found["endpoint"], found["url"]

    def kill(self):
        self.process.kill()
        self.process.wait()

    def log(self):
        return (self.state / "log").read_text()

    def get(self, path):
        return get(self.url + path, self.headers)

    def report(self, run):
        return json.loads(self.get(f"/api/runs/{urllib.parse.quote(run, safe='')}"), parse_constant=pytest.fail)

    def metrics(self, run):
        return samples(self.get("/metrics"), run)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()
