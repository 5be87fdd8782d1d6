"""Real scripts that end, hang or die in each way, against a collector with short patience."""

import os
import pty
import subprocess
import sys
import textwrap
import time

import pytest
import torch

import gradvitals
from processes import CollectorProcess, eventually
from training import loss_of, make_model
from wire import told

START = """
import multiprocessing, os, signal, sys, time, numpy as np, gradvitals
forking = multiprocessing.get_context("fork")  # no other worker can find a function that was given with -c
def start():
    agent = gradvitals.Agent(sys.argv[1], endpoint=sys.argv[2] or None)
    agent.publish(0, {"w": np.ones(1)})
    agent.audit()
    return agent
"""
PAGE = [("rank_silent", "critical")]
ENDINGS = {
    "exit status": ("agent = start(); sys.exit(3)", "clean", []),
    "exception": ("agent = start(); {}['the secret']", "crashed", PAGE),
    "exception in a with block": ("with start(): {}['the secret']", "crashed", PAGE),
    "exception after a slow clean-up": (
        "import gradvitals.stream as s; s._WAIT_FOR_CRASH_S = 0\ntry:\n with start(): 1 / 0\nfinally: time.sleep(0.3)",
        "crashed",
        PAGE,
    ),
    "another exception later": ("try:\n with start(): 1 / 0\nexcept Exception: pass\nraise OSError", "clean", []),
    "a pool's worker": (
        "def work():\n global agent; agent = start()\nwith forking.Pool(1) as pool: pool.apply(work)",
        "silent",
        [("rank_silent", "info")],
    ),
    "exception that is caught": ("try:\n with start(): 1 / 0\nexcept ZeroDivisionError: pass", "clean", []),
    "exception in a worker": (
        "def work():\n global agent; agent = start(); 1 / 0\nforking.Process(target=work).start()",
        "crashed",
        PAGE,
    ),
    "Ctrl-C": ("agent = start(); signal.raise_signal(signal.SIGINT)", "interrupted", []),
    "kill -9": ("agent = start(); signal.raise_signal(signal.SIGKILL)", "silent", PAGE),
    "kill -9 of a prompt": (
        "sys.ps1 = ''; agent = start(); os.kill(os.getpid(), 9)",
        "silent",
        [("rank_silent", "info")],
    ),
    "death right after a NaN": (
        "agent = start(); agent.publish(1, {'w': np.array([np.nan])}); os.kill(os.getpid(), 9)",
        "silent",
        [("non_finite", "critical")],
    ),
}


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    folder = tmp_path_factory.mktemp("impatient")
    (folder / "config.toml").write_text("[rank_silent]\nseconds = 1\n[run_stalled]\nseconds = 1.5")
    with CollectorProcess(folder / "state", "--config", folder / "config.toml") as process:
        yield process


def script(source, run, endpoint):
    command = [sys.executable, "-P", "-c", START + textwrap.dedent(source), run, endpoint]
    return subprocess.run(command, capture_output=True, text=True, timeout=150)


@pytest.fixture(scope="module")
def ended(impatient):
    """All are run first, so that the collector's waits overlap."""
    return {name: script(source, name, impatient.endpoint) for name, (source, *_) in ENDINGS.items()}


@pytest.mark.parametrize("name", ENDINGS)
def test_the_collector_tells_how_a_script_ended(impatient, ended, name):
    _, ending, incidents = ENDINGS[name]
    eventually(lambda: impatient.report(name)["ending"])
    report = impatient.report(name)
    assert (report["ending"], told(report, "kind", "severity")) == (ending, incidents)
    assert (report["state"] == "finished") == (ending in ("clean", "interrupted"))
    assert "internal error" not in ended[name].stderr
    if "the secret" in ENDINGS[name][0]:
        assert "ended on KeyError in <module> (<string>:9)" in report["incidents"][0]["message"]
        assert "the secret" not in str(report)


def test_a_rank_that_exits_with_the_collector_away_says_what_was_not_delivered(own_collector, run):
    source = """
        agent = start()
        os.kill(int(os.environ["COLLECTOR"]), 9)
        for step in range(1, 8):
            agent.publish(step, {"w": np.array([np.nan if step == 5 else 1])})
        agent.close(0.1)
    """.replace('os.environ["COLLECTOR"]', str(own_collector.process.pid))
    words = f"7 steps of {run} did not reach the collector, up to step 7. Among them is step 5: the gradient of w"
    assert words in script(source, run, own_collector.endpoint).stderr


def test_a_script_that_sits_at_a_breakpoint_has_not_stalled(impatient, run):
    """On a terminal, pdb reads its commands in another way than from a pipe."""
    keyboard, terminal = pty.openpty()
    command = [sys.executable, "-P", "-c", START + "agent = start(); breakpoint()", run, impatient.endpoint]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal, env=environment) as process:
        try:
            screen = b""
            while b"(Pdb)" not in screen:
                screen += os.read(keyboard, 4096)
            with gradvitals.Agent(f"{run}-idle", endpoint=impatient.endpoint) as idle:  # for longer than the patience
                idle.audit()
                eventually(lambda: impatient.report(idle.run)["incidents"])
                time.sleep(1)
            assert impatient.report(run)["incidents"] == []
        finally:
            process.kill()
            os.close(keyboard)
            os.close(terminal)


def test_an_evaluation_is_no_stall_and_a_hang_says_where_it_is(impatient, run):
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def wait_for_data():
        while not impatient.report(run)["incidents"]:
            time.sleep(0.5)

    with gradvitals.attach(model, optimizer, run, endpoint=impatient.endpoint) as monitor:
        loss_of(model).backward()
        optimizer.step()
        model.eval()
        with torch.no_grad():
            for _ in range(80):
                loss_of(model)
                time.sleep(0.05)
        assert monitor.incidents() == []
        wait_for_data()
        [incident] = monitor.incidents()
    assert (incident.kind, incident.severity) == ("run_stalled", "warning")
    assert "in wait_for_data (test_endings.py:" in incident.message or "(processes.py:" in incident.message
