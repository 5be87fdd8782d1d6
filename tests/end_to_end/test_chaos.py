"""Real agents and a real collector, with everything between them going wrong. CHAOS_SEEDS=20 runs it for longer."""

import os
import random
import resource
import signal
import threading
import time
from contextlib import ExitStack

import numpy as np
import psutil
import pytest

import story
from curves import alerts, verdict
from gradvitals import Agent
from gradvitals_protocol.addresses import shard_of
from gradvitals_protocol.keys import new_token
from processes import CollectorProcess, eventually, run_script
from proxy import Proxy

ONE, NOT_COUNTS = {"w": np.ones(1)}, ("rejected_messages_total", "agent_seconds_total")


def outcome(collector, agents):
    for agent in agents:
        agent.close(60)
    run = agents[0].run
    report, metrics = collector.report(run), collector.metrics(run)
    counts = {key: value for key, value in metrics.items() if "_total" in str(key) and key not in NOT_COUNTS}
    counts["received"] = sum(counts.pop(("received_steps_total", form)) for form in ("raw", "summary"))
    incidents = alerts(report, "kind", "severity", "step", "last_step", "where", "rank")
    return incidents, counts, {key: report[key] for key in ("state", "statistics", "summary", "audit", "parameters")}


@pytest.mark.parametrize("seed", range(int(os.environ.get("CHAOS_SEEDS", 1))))
def test_a_run_comes_through_it_all_exactly_as_an_undisturbed_one(tmp_path, run, seed, caplog):
    dice, token = random.Random(seed), new_token()
    with CollectorProcess(tmp_path / "state", token=token) as collector, Proxy(collector.endpoint) as proxy:

        def agents_of(name, endpoint):
            return [Agent(name, rank, 2, endpoint=endpoint, token=token, sharded="shard.*") for rank in range(2)]

        def kill():
            collector.kill()
            collector.start()

        def stop():
            collector.process.send_signal(signal.SIGSTOP)
            time.sleep(2.6)  # long enough for the agents to give up on their connections
            collector.process.send_signal(signal.SIGCONT)

        def stop_and_kill():
            collector.process.send_signal(signal.SIGSTOP)
            time.sleep(0.2)
            kill()

        def cut():
            proxy.swallows = True
            time.sleep(0.5)
            proxy.reset()

        def fork():
            if (child := os.fork()) == 0:
                story.publish(agents, [0])
                agents[0].close()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0

        calm = agents_of("calm", collector.endpoint)
        story.publish(calm)
        expected = outcome(collector, calm)
        assert [incident[:3] for incident in expected[0]] == story.INCIDENTS

        collector.kill()
        agents = agents_of(run, proxy.endpoint)
        faults = [collector.start, *dice.sample([kill, kill, kill, stop, stop_and_kill, cut, fork], 7)]
        for fault, steps in zip(faults, np.array_split(range(story.STEPS), len(faults)), strict=True):
            strike = threading.Timer(dice.uniform(0, 0.4), fault)
            strike.start()
            for step in steps.tolist():
                story.publish(agents, [step])
                time.sleep(0.005)
            strike.join()
            if dice.random() < 0.7:
                agents[0].audit(60)
        assert outcome(collector, agents) == expected
        assert alerts(verdict(tmp_path, collector.get(f"/api/recordings/{run}"))) == story.INCIDENTS
        assert "Traceback" not in collector.log()
    heard = [caplog.text.count(f"{severity}: {run} step {step}:") for _, severity, step in story.INCIDENTS]
    assert {*heard[:2]} <= {1, 2}  # after a restart, each rank may be the lowest that is connected
    assert 1 <= heard[2] <= 3  # the rank that the NaN names logs it too if it is connected, and may have come late


def test_a_disk_that_fills_is_an_alert_and_costs_no_step(own_collector, run, caplog):
    process = psutil.Process(own_collector.process.pid)
    with Agent(run, endpoint=own_collector.endpoint) as agent:
        process.rlimit(resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
        for step in range(10):
            agent.publish(step, ONE)
        eventually(lambda: "the collector cannot write to its store" in caplog.text)
        assert own_collector.metrics(run)["store_writable"] == 0
        own_collector.kill()
        own_collector.start()
        agent.audit(60)
    assert own_collector.metrics(run)["steps_total"] == 10


def test_a_job_with_few_file_descriptors_lives_and_delivers_once_it_has_more(collector, run):
    source = """
        import os, resource, sys, numpy as np, gradvitals
        gradvitals.Agent(sys.argv[1], endpoint=sys.argv[2]).close()
        resource.setrlimit(resource.RLIMIT_NOFILE, (400, 400))
        held = []
        try:
            while True:
                held.append(os.dup(0))
        except OSError:
            agents = []
        for free in range(30):
            agents.append(gradvitals.Agent(f"{sys.argv[1]}-{free}", endpoint=sys.argv[2]))
            agents[-1].publish(free, {"w": np.ones(1)})
            os.close(held.pop())
        for descriptor in held:
            os.close(descriptor)
        print(all(agent.audit(60).is_clean() for agent in agents))
    """
    result = run_script(source, run, collector.endpoint)
    assert (result.stdout, "too few file descriptors" in result.stderr) == ("True\n", True)
    assert "Traceback" not in result.stderr, result.stderr
    assert [collector.report(f"{run}-{free}")["step"] for free in range(30)] == list(range(30))


def test_a_collector_with_few_file_descriptors_refuses_with_a_reason_and_goes_on(tmp_path, run, caplog):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    with CollectorProcess(tmp_path, prepare=limit) as collector, ExitStack() as stack:
        agents = [stack.enter_context(Agent(f"{run}-{i}", endpoint=collector.endpoint)) for i in range(17)]
        assert sum(agent.audit(60).is_clean() for agent in agents) == 16
        assert "limit on open files allows 16 ranks" in caplog.text
        assert collector.metrics(run)["connected_ranks"] == collector.metrics(run)["connected_ranks_limit"] == 16


def test_every_rank_of_a_run_picks_the_same_shard(collector, own_collector, run, monkeypatch):
    shards = {one.endpoint: one for one in (collector, own_collector)}
    monkeypatch.setenv("GRADVITALS_ENDPOINT", ",".join(shards))
    names = {shard_of(f"{run}-{i}", list(shards)): f"{run}-{i}" for i in range(64)}
    for endpoint, name in names.items():
        with Agent(name, 0, 2) as first, Agent(name, 1, 2, endpoint=list(shards)[::-1]) as second:
            first.publish(0, ONE)
            second.publish(0, ONE)
        assert shards[endpoint].metrics(name)["received_steps_total", "raw"] == 2
    assert len(names) == 2
