import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from gradvitals import Agent
from gradvitals_protocol.addresses import DEFAULT_HTTP, parse_host_port
from processes import eventually, get, has_ended, run_script, samples

ONE, NAN = {"w": np.ones(1)}, {"w": np.array([np.nan])}
AS_PROMETHEUS = {"X-Prometheus-Scrape-Timeout-Seconds": "10"}


def collectors(pid=None):
    found = []
    for child in psutil.Process(pid).children():
        with suppress(psutil.Error):
            found += [child] if "gradvitals_collector.embedded" in child.cmdline() else []
    return found


@pytest.fixture(autouse=True)
def none_is_left_behind():
    yield
    eventually(lambda: not collectors())


def test_it_starts_by_itself_survives_a_taken_port_and_cleans_up(run, caplog):
    with socket.socket() as squatter:
        squatter.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with suppress(OSError):  # already taken, which serves as well
            squatter.bind(parse_host_port(DEFAULT_HTTP))
            squatter.listen()
        with Agent(run) as agent:
            agent.publish(0, ONE)
            assert agent.audit().is_clean()
            assert DEFAULT_HTTP not in agent.url
            assert json.loads(get(f"{agent.url}/api/runs/{run}"))["step"] == 0
            [process] = collectors()
            folder = Path(process.cmdline()[-1])
            assert folder.stat().st_mode & 0o077 == 0
    eventually(lambda: not process.is_running())
    assert not folder.exists()
    assert [agent.url in message for message in caplog.messages] == [True]


def test_ranks_share_one_and_it_stays_for_the_last_of_them(run):
    first, second = (Agent(run, rank, 2) for rank in range(2))
    for agent in (first, second):
        agent.publish(0, ONE)
    first.close()
    assert second.audit().is_clean()
    assert (len(collectors()), first.url) == (1, second.url)
    second.close()


def test_the_same_name_can_be_used_again_at_once(run):
    for step in range(3):
        with Agent(run) as agent:
            agent.publish(step, NAN)
        assert agent.audit().first_non_finite_step == step


def test_a_killed_one_is_replaced(run, caplog):
    with Agent(run) as agent:
        assert agent.audit().is_clean()
        collectors()[0].kill()
        agent.publish(0, NAN)
        assert agent.audit(timeout_s=60).first_non_finite_step == 0
    assert "ended with status -9" in caplog.text


def test_a_script_that_just_ends_still_prints_its_alert():
    result = run_script("import gradvitals, numpy; a = gradvitals.Agent(); a.publish(3, {'w': numpy.array([1e999])})")
    own_word, address, alert = result.stderr.splitlines()
    assert "step 3: the gradient of w is not finite; the collector has not heard of it yet" in own_word
    assert "/metrics" in address
    assert "step 3: non-finite gradient in w" in alert


def test_it_ends_when_the_job_is_killed_even_if_a_forked_worker_lives_on():
    source = """if True:
        import os, sys, gradvitals
        agent = gradvitals.Agent()
        agent.audit()
        if os.fork():
            print("ready", flush=True)
        sys.stdin.read()
    """
    with subprocess.Popen([sys.executable, "-c", source], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        [process] = collectors(job.pid)
        os.kill(job.pid, signal.SIGKILL)
        eventually(lambda: has_ended(process))


def test_it_waits_for_prometheus_to_see_a_last_alert(run):
    with Agent(run) as agent:
        agent.audit()
        get(f"{agent.url}/metrics", AS_PROMETHEUS)
        agent.publish(0, NAN)
    [process] = collectors()
    with pytest.raises(psutil.TimeoutExpired):
        process.wait(1)
    assert samples(get(f"{agent.url}/metrics", AS_PROMETHEUS), run)["first_non_finite_step"] == 0
