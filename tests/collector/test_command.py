import json
import signal
import socket
import subprocess
import sys
import urllib.error

import numpy as np
import pytest
import zmq

from gradvitals import Agent
from processes import eventually, get


def collect(*options):
    safe = ["--listen", "tcp://127.0.0.1:0", "--http", "127.0.0.1:0"]
    command = [sys.executable, "-m", "gradvitals_collector", "collect", *safe, *options]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    return result.stderr


def test_a_taken_address_or_folder_is_named(collector):
    assert f"cannot listen on {collector.endpoint}" in collect("--listen", collector.endpoint)
    assert "cannot serve HTTP on" in collect("--http", collector.url.removeprefix("http://"))
    assert "another collector is using" in collect("--state", collector.state)
    assert get(f"{collector.url}/healthz") == "ok\n"
    assert (collector.state / "address.json").exists()


def test_listening_on_a_path_destroys_nothing(tmp_path):
    (tmp_path / "notes").write_text("mine")
    assert "a file is in the way" in collect("--listen", f"ipc://{tmp_path}/notes")
    assert (tmp_path / "notes").read_text() == "mine"
    with socket.create_server(str(tmp_path / "s"), family=socket.AF_UNIX):
        assert "already in use" in collect("--listen", f"ipc://{tmp_path}/s")


def test_a_wrong_address_is_named():
    assert "expected HOST:PORT" in collect("--http", "http://127.0.0.1:0")
    assert "'5557'" in collect("--listen", "5557")
    assert "not a loopback address" in collect("--http", "0.0.0.0:0")


def test_it_ends_cleanly_on_a_signal(own_collector):
    own_collector.process.send_signal(signal.SIGTERM)
    assert own_collector.process.wait(30) == 0
    assert not (own_collector.state / "address.json").exists()


def test_the_api_takes_any_run_name_and_spells_out_non_finite_numbers(collector):
    name = "team/a b?<script>é%20"
    with Agent(name, endpoint=collector.endpoint) as agent:
        agent.publish(3, {"a": np.array([np.nan, 2.0]), "b": np.array([np.inf])})
    assert {"run": name, "state": "finished", "step": 3} in json.loads(get(f"{collector.url}/api/runs"))
    report = collector.report(name)
    assert report["parameters"]["a"] == {"norm": "NaN", "mean": 2, "std": 0, "abs_max": 2}
    assert report["parameters"]["b"]["norm"] == report["statistics"]["adaptive_threshold"] == "Infinity"
    with pytest.raises(urllib.error.HTTPError, match="404"):
        collector.report("no such run")


def test_junk_on_the_socket_is_counted_and_logged_once(own_collector, run):
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger = 0
        dealer.connect(own_collector.endpoint)
        for parts in ([b"\xc1"], [b"two", b"parts"]) * 5:
            dealer.send_multipart(parts)
        eventually(lambda: own_collector.metrics(run)["rejected_messages_total"] == 10)
    with Agent(run, endpoint=own_collector.endpoint) as agent:
        agent.publish(0, {"w": np.ones(4)})
    assert own_collector.metrics(run)["gradient_norm"] == 2
    assert own_collector.log().count("rejected a message") == 2
