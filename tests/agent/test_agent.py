import gc
import logging
import os
import random
import signal
import threading
import time

import numpy as np
import pytest

from gradvitals import Agent, ParamIdentity, launch
from processes import eventually, free_port, run_script
from reference import assert_close, hard_array

ONE = {"w": np.ones(1)}


@pytest.mark.parametrize("seed", range(8))
def test_raw_and_summary_agree_with_each_other_and_with_float64(collector, run, seed):
    dice = np.random.default_rng(seed)
    gradients = {f"p{i}": hard_array(dice) for i in range(25)}
    reports = {}
    for payload in ("raw", "summary"):
        with Agent(f"{run}-{payload}", endpoint=collector.endpoint, payload=payload) as agent:
            agent.publish(0, gradients | {"missing": None})
        assert collector.metrics(agent.run)["received_steps_total", payload] == 1
        reports[payload] = collector.report(agent.run)
        for name, array in gradients.items():
            assert_close(reports[payload]["parameters"][name], array)
    assert reports["raw"]["audit"] == reports["summary"]["audit"]
    norms = [[float(p["norm"]) for p in report["parameters"].values()] for report in reports.values()]
    assert norms[0] == pytest.approx(norms[1], rel=1e-7, abs=0, nan_ok=True)


@pytest.mark.parametrize(
    ("options", "size", "form"),
    [({}, 100, "raw"), ({}, 100_000, "summary"), ({"payload": "raw", "outbox_bytes": 2**16}, 100_000, "summary")],
)
def test_the_form_follows_the_size_and_the_loop_may_reuse_its_array(collector, run, options, size, form):
    array = np.ones(size, np.float32)
    with Agent(run, endpoint=collector.endpoint, **options) as agent:
        agent.publish(0, {"w": array})
        array[:] = np.nan
    metrics = collector.metrics(run)
    assert (metrics["received_steps_total", form], metrics["gradient_norm"]) == (1, pytest.approx(size**0.5))


def test_an_incident_comes_back_to_the_training_log_unasked(collector, run, caplog):
    with Agent(run, endpoint=collector.endpoint) as agent:
        agent.publish(np.int64(4), ONE, loss=np.float32(0.5))
        agent.publish(5, {"w": np.array([np.nan])}, loss=0.5, batch=17)
        eventually(lambda: "critical" in caplog.text)
        assert agent.audit().non_finite_gradients == [ParamIdentity("model", "w")]
    [incident] = agent.incidents()
    assert (incident.step, incident.where, incident.phase) == (5, "w", "backward")
    assert "batch 17." in incident.message
    told = [record for record in caplog.record_tuples if "has not heard of it yet" not in record[2]]  # on a slow day
    assert told == [("gradvitals", logging.ERROR, f"critical: {incident.message}")]


def test_a_loop_can_scale_and_skip_by_itself(collector, run):
    with Agent(run, endpoint=collector.endpoint) as agent:
        agent.publish(0, {"w": np.array([np.inf, 1])}, loss_scale=2048, skipped=True)
        agent.publish(1, {"w": np.array([3072.0, 4096.0])}, loss_scale=1024)
    assert collector.report(run)["parameters"]["w"] == {"norm": 5, "mean": 3.5, "std": 0.5, "abs_max": 4}
    assert [incident.severity for incident in agent.incidents()] == ["info"]
    assert agent.audit().is_clean()


def test_keys_may_come_and_go_and_be_anything(collector, run):
    with Agent(run, endpoint=collector.endpoint) as agent:
        agent.publish(0, {"a": np.ones(1), "b": np.ones(4)})
        agent.publish(1, {"b": np.ones(9), 1: np.ones(1), "1": np.ones(4), "x\n\udc80": np.ones(16)})
    report = collector.report(run)
    assert {name: p["norm"] for name, p in report["parameters"].items()} == {"b": 3, "1": 1, "3:1": 2, r"x\n\udc80": 4}
    assert report["audit"]["missing_gradients"] == []


def test_ranks_merge_through_real_sockets(collector, run):
    agents = [Agent(run, rank, 2, endpoint=collector.endpoint, sharded="experts.*") for rank in range(2)]
    for agent, shard in zip(agents, (3.0, 4.0), strict=True):
        agent.publish(0, {"experts.w": np.array([shard]), "router": np.array([12.0])})
    for agent in agents:
        agent.close()
    assert collector.report(run)["statistics"]["norm_history"] == [13]


def test_bad_input_to_publish_is_counted_and_logged_once_and_the_rest_goes_on(collector, run, caplog):
    with Agent(run, endpoint=collector.endpoint) as agent:
        for step in range(3):
            agent.publish(step, {"ints": np.arange(3), "object": object(), "w": np.full(4, 2.0)}, loss="low")
            agent.publish("next", ONE)
            agent.publish(step, [np.ones(1)])
    metrics = collector.metrics(run)
    counts = [metrics[f"{name}_total"] for name in ("steps", "unobserved_gradients", "dropped_steps")]
    assert (counts, metrics["gradient_norm"]) == ([3, 6, 6], 4)
    for cause in ("of ints: its dtype is int64", "of object", "cannot record loss", "got 'next'", "got a list"):
        assert caplog.text.count(cause) == 1


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({"run": ""}, "''"),
        ({"run": "a\nb"}, r"'a\nb'"),
        ({"run": 7}, "7"),
        ({"rank": 2, "world_size": 2}, "got 2"),
        ({"rank": 1.0, "world_size": 2}, "1.0"),
        ({"world_size": 0}, "got 0"),
        ({"payload": "full"}, "'full'"),
        ({"endpoint": "localhost:5557"}, "'localhost:5557'"),
        ({"endpoint": "tcp://127.0.0.1:99999"}, "99999"),
        ({"endpoint": "tcp://127.0.0.1:0"}, ":0"),
        ({"endpoint": "ipc:///" + "x" * 200}, "xxx"),
        ({"sharded": [1]}, "[1]"),
        ({"outbox_bytes": 10}, "got 10"),
    ],
)
def test_a_wrong_argument_raises_at_once_and_names_the_value(options, shown):
    with pytest.raises((TypeError, ValueError)) as raised:
        Agent(**options)
    assert shown in str(raised.value)


def test_the_environment_sets_the_defaults(collector, run, monkeypatch):
    for name, value in {"GRADVITALS_RUN": run, "GRADVITALS_ENDPOINT": collector.endpoint}.items():
        monkeypatch.setenv(name, value)
    with Agent() as agent:
        agent.publish(0, ONE)
    assert (collector.report(run)["step"], agent.url) == (0, collector.url)


def test_a_default_name_is_unique_to_a_launch_and_equal_on_its_ranks(monkeypatch):
    assert launch.default_run_name(0, 1) != launch.default_run_name(0, 1)
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    assert launch.default_run_name(0, 2) == (name := launch.default_run_name(1, 2))
    monkeypatch.setenv("SLURM_JOB_ID", "2")
    assert launch.default_run_name(0, 2) != name


def test_with_no_collector_there_is_no_verdict_and_the_loss_is_logged(run, caplog):
    with Agent(run, endpoint=f"tcp://127.0.0.1:{free_port()}") as agent:
        agent.publish(0, ONE)
        audit = agent.audit(timeout_s=0.1)
    assert (audit.is_clean(), audit.has_unknown_evidence()) == (False, True)
    assert [incident.kind for incident in agent.incidents()] == ["monitoring_gap"]
    assert f"1 step of {run} did not reach the collector" in caplog.text


def test_steps_wait_for_a_collector_that_is_late_frozen_or_restarted(own_collector, run):
    def publish(steps):
        for step in steps:
            agent.publish(step, {"w": np.array([float(step)])})

    def history():
        assert agent.audit(timeout_s=60).is_clean()
        return own_collector.report(run)["statistics"]["norm_history"]

    own_collector.kill()
    with Agent(run, endpoint=own_collector.endpoint) as agent:
        publish(range(1, 10))
        own_collector.start()
        assert history() == list(range(1, 10))
        own_collector.process.send_signal(signal.SIGSTOP)
        publish(range(10, 20))
        assert agent.audit().has_unknown_evidence()  # long enough for the agent to try a new connection
        own_collector.process.send_signal(signal.SIGCONT)
        assert history() == list(range(1, 20))
        own_collector.kill()
        publish(range(20, 30))
        own_collector.start()
        assert history() == list(range(1, 30))
    assert agent.incidents() == []


def test_a_forked_child_is_inert(collector, run):
    with Agent(run, endpoint=collector.endpoint) as agent:
        agent.publish(0, ONE)
        if (child := os.fork()) == 0:
            agent.publish(1, {"w": np.array([np.nan])})
            agent.close()
            os._exit(0 if agent.audit().has_unknown_evidence() else 1)
        assert os.waitpid(child, 0)[1] == 0
        agent.publish(1, ONE)
    assert (collector.metrics(run)["steps_total"], agent.incidents()) == (2, [])


def test_an_agent_that_is_dropped_delivers_and_leaves_no_thread(collector, run):
    before, state = set(threading.enumerate()), random.getstate()
    agent = Agent(run, endpoint=collector.endpoint)
    agent.publish(0, ONE)
    del agent
    gc.collect()
    eventually(lambda: set(threading.enumerate()) <= before)
    assert (collector.report(run)["state"], collector.report(run)["step"]) == ("finished", 0)
    assert random.getstate() == state


def test_a_multiprocessing_worker_delivers_at_its_end(collector, run):
    source = """
        import multiprocessing, sys, numpy as np, gradvitals

        def work():
            global agent
            agent = gradvitals.Agent(sys.argv[1], endpoint=sys.argv[2])
            agent.publish(9, {"w": np.ones(1)})

        multiprocessing.get_context("fork").Process(target=work).start()
    """
    run_script(source, run, collector.endpoint)
    assert (collector.report(run)["state"], collector.report(run)["step"]) == ("finished", 9)


def test_importing_loads_nothing_heavy():
    source = "import sys, gradvitals; print({'numba', 'numpy', 'torch', 'zmq'} & set(sys.modules))"
    assert run_script(source).stdout == "set()\n"


def test_globs_the_rate_and_the_batch_reach_the_collector(collector, run):
    with Agent(run, endpoint=collector.endpoint, include="fc.*", exclude="*.bias") as agent:
        gradients = {"fc.weight": np.ones(4), "fc.bias": np.ones(4), "other": None}
        agent.publish(0, gradients, learning_rate=np.float32(0.5), batch="shard-v2.0")
    report = collector.report(run)
    assert (list(report["parameters"]), report["audit"]["is_clean"]) == (["fc.weight"], True)
    assert (report["last_step"]["learning_rate"], report["last_step"]["batch"]) == (0.5, "shard-v2.0")


def test_ranks_stay_in_step_through_a_repeat_on_one_and_a_resume_on_all(collector, run):
    agents = [Agent(run, rank, 2, endpoint=collector.endpoint, sharded="w") for rank in range(2)]
    for agent, steps, value in zip(agents, ([1, 2, 2, 3, 0, 1], [1, 2, 3, 0, 1]), (3.0, 4.0), strict=True):
        for step in steps:
            agent.publish(step, {"w": np.array([value])})
    for agent in agents:
        agent.close(60)
    assert collector.report(run)["statistics"]["norm_history"] == [5] * 5
    assert collector.metrics(run)["incomplete_steps_total"] == 1


def test_an_agent_whose_run_is_taken_over_stops(collector, run, caplog):
    old = Agent(run, endpoint=collector.endpoint)
    old.audit()
    with Agent(run, endpoint=collector.endpoint):
        eventually(lambda: not old._stream.is_live)
    assert "taken over" in caplog.text


def test_the_time_that_the_agent_takes_is_counted(collector, run):
    class Slow:
        def __str__(self):
            time.sleep(0.05)
            return "batch"

    with Agent(run, endpoint=collector.endpoint) as agent:
        for step in range(3):
            agent.publish(step, ONE, batch=Slow())
    assert collector.metrics(run)["agent_seconds_total"] >= 0.1
