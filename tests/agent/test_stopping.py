"""`stop_on`, `on_incident` and `assert_healthy`, against a real collector."""

import asyncio
import json
import math
import threading

import numpy as np
import pytest
import torch

import gradvitals
from gradvitals.link import Link
from gradvitals.outbox import Outbox
from gradvitals.pytorch.stopping import device_for
from gradvitals_protocol.codec import encode
from gradvitals_protocol.messages import Alert, Ending, Verdict
from processes import eventually, free_port, torchrun
from training import loss_of, make_model, scale_data, train
from wire import Peer, new_hub, pair


@pytest.fixture
def attach(model, optimizer, collector, run):
    monitors = []

    def start(model=model, optimizer=optimizer, **options):
        monitors.append(gradvitals.attach(model, optimizer, run, **{"endpoint": collector.endpoint} | options))
        return monitors[-1]

    yield start
    for monitor in monitors:
        monitor.close(timeout_s=1)


@pytest.fixture
def nobody():
    return f"tcp://127.0.0.1:{free_port()}"


def apply_nan(model, optimizer):
    train(model, optimizer, 1, lambda step: scale_data(model, math.nan))


def skip_nan(monitor, model, optimizer):
    optimizer.zero_grad()
    (loss_of(model) * math.nan).backward()
    monitor.note(skipped=True)


def forget_to_clear(model, optimizer):
    optimizer.param_groups[0]["lr"] = 1e-5
    for _ in range(30):
        loss_of(model).backward()
        optimizer.step()


def test_a_nan_stops_the_run_at_its_own_step_with_no_collector(attach, model, optimizer, nobody, caplog):
    monitor = attach(stop_on={"non_finite"}, endpoint=nobody)
    train(model, optimizer, 3)
    assert not monitor.should_stop()
    apply_nan(model, optimizer)
    assert monitor.should_stop()
    assert monitor.should_stop(before_save=True)
    assert caplog.text.count("is to stop: it has met non_finite") == 1
    monitor.close(timeout_s=0)


@pytest.mark.parametrize(("stop_on", "stops"), [("stale_gradients", True), (["rank_silent"], False), (None, False)])
def test_only_a_kind_that_is_asked_for_stops_the_run(attach, model, optimizer, stop_on, stops):
    monitor = attach(stop_on=stop_on)
    forget_to_clear(model, optimizer)
    apply_nan(model, optimizer)
    assert {"stale_gradients", "non_finite"} <= {incident.kind for incident in monitor.incidents()}
    assert monitor.should_stop() is stops


def test_a_nan_of_the_second_optimizer_stops_the_run(attach):
    models = torch.nn.ModuleList([make_model(), make_model()])
    optimizers = [torch.optim.SGD(one.parameters(), 0.01) for one in models]
    monitor = attach(models, optimizers, stop_on={"non_finite"})
    apply_nan(models[1], optimizers[1])
    assert monitor.should_stop()
    with pytest.raises(AssertionError, match=r"\.opt1 step 0"):
        monitor.assert_healthy()


def test_a_lone_skipped_step_neither_stops_the_run_nor_fails_it(attach, model, optimizer):
    monitor = attach(stop_on={"non_finite"})
    train(model, optimizer, 2)
    skip_nan(monitor, model, optimizer)
    train(model, optimizer, 2)
    assert [(one.kind, one.severity) for one in monitor.incidents()] == [("non_finite", "info")]
    assert not monitor.should_stop()
    monitor.assert_healthy()


def test_an_earlier_attempt_is_not_held_against_this_one(attach, model, optimizer):
    with attach():
        apply_nan(model, optimizer)
    model, seen = make_model(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    monitor = attach(model, optimizer, stop_on={"non_finite"}, on_incident=seen.append)
    train(model, optimizer, 3)
    assert [incident.kind for incident in monitor.incidents()] == ["non_finite"]
    monitor.assert_healthy()
    assert (monitor.should_stop(), seen) == (False, [])
    apply_nan(model, optimizer)
    with pytest.raises(AssertionError, match=r"has 1 incident:\n  critical non_finite: \S+ step 3"):
        monitor.assert_healthy()


def test_the_death_of_the_last_attempt_is_logged_and_stops_nothing():
    old = Peer(hub := new_hub())
    old.publish(0, {"w": [1.0]})
    hub.disconnected(old.address, 1.0)
    new = Peer(hub, now_s=2.0)
    new.close(Ending.CLEAN)
    assert [(alert.incident.kind, alert.is_earlier) for alert in new.got(Alert)] == [("rank_silent", True)]
    assert [(len(verdict.incidents), verdict.earlier) for verdict in new.got(Verdict)] == [(1, 1)]
    link = Link(new.hello, Outbox(2**16), 0.0)
    link.receive(encode(new.got(Alert)), 0.0)
    assert (len(link.alerts), link.kinds_heard) == (1, set())


def test_the_rank_that_is_named_gets_a_copy():
    ranks = pair(sharded=["w"])
    for peer, value in zip(ranks, (1.0, math.nan), strict=True):
        peer.publish(0, {"w": [value]})
    assert [alert.is_copy for alert in ranks[1].got(Alert)] == [True]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"stop_on": {"non_finite", "nan"}}, ValueError, "unknown kind 'nan'; the kinds are dead_units, "),
        ({"stop_on": True}, TypeError, "stop_on must be a set of incident kinds"),
        ({"on_incident": "print"}, TypeError, "on_incident must be a plain function"),
        ({"on_incident": asyncio.sleep}, TypeError, "on_incident must be a plain function"),
    ],
)
def test_a_wrong_option_raises_at_attach(attach, options, error, words):
    with pytest.raises(error, match=words):
        attach(**options)


def test_on_incident_hears_an_incident_once_and_its_escalation_once(attach, model, optimizer, own_collector):
    seen = []
    monitor = attach(on_incident=seen.append, endpoint=own_collector.endpoint)
    skip_nan(monitor, model, optimizer)
    for _ in range(3):
        apply_nan(model, optimizer)
    monitor.audit()
    assert [(one.kind, one.severity, one.step) for one in seen] == [
        ("non_finite", "info", 0),
        ("non_finite", "critical", 1),
    ]
    own_collector.kill()
    own_collector.start()  # which sends every alert again
    assert monitor.audit(timeout_s=60).first_non_finite_step == 1
    monitor.close()
    assert len(seen) == 2
    eventually(lambda: "gradvitals-notifier" not in [thread.name for thread in threading.enumerate()])


@pytest.mark.parametrize("error", [ZeroDivisionError, SystemExit])
def test_on_incident_that_raises_is_logged_and_called_again(attach, model, optimizer, caplog, error):
    seen = []

    def fail(incident):
        seen.append(incident.severity)
        raise error

    with attach(on_incident=fail) as monitor:
        skip_nan(monitor, model, optimizer)
        apply_nan(model, optimizer)
    assert seen == ["info", "critical"]
    assert caplog.text.count("on_incident raised") == 1


def test_on_incident_that_blocks_holds_up_neither_steps_nor_close(attach, model, optimizer, collector, run):
    entered, released = threading.Event(), threading.Event()
    monitor = attach(on_incident=lambda incident: (entered.set(), released.wait()))
    skip_nan(monitor, model, optimizer)
    assert entered.wait(60)
    train(model, optimizer, 5)
    eventually(lambda: collector.report(run)["step"] == 5)
    monitor.close(timeout_s=0.5)
    released.set()


def test_assert_healthy_fails_with_no_verdict(attach, model, optimizer, nobody):
    with pytest.raises(AssertionError, match=r"no step of \S+ has been seen"):
        attach().assert_healthy()
    monitor = attach(endpoint=nobody)
    train(model, optimizer, 1)
    with pytest.raises(AssertionError, match="the collector did not answer"):
        monitor.assert_healthy(timeout_s=0.1)
    monitor.close(timeout_s=0)


def test_an_agent_can_assert_its_health_after_it_has_closed(collector, run):
    with gradvitals.Agent(run, endpoint=collector.endpoint) as agent:
        agent.publish(0, {"w": np.ones(2)})
        agent.assert_healthy()
        agent.publish(1, {"w": np.array([1, np.inf])})
    with pytest.raises(AssertionError, match=r"critical non_finite: \S+ step 1: non-finite gradient in w"):
        agent.assert_healthy()


def test_the_all_reduce_uses_a_device_that_the_backend_takes():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1, device="meta"))
    assert device_for("cpu:gloo,cuda:nccl", model) == torch.device("cpu")
    assert device_for("cuda:nccl", model) == torch.device("cuda")
    assert device_for("cuda:nccl,meta:fake", model) == torch.device("meta")


RANKS = """
import json, math, sys, torch, gradvitals
from torch import distributed
from training import make_model, scale_data, train

distributed.init_process_group("gloo")
rank, reduce, reductions, results = distributed.get_rank(), distributed.all_reduce, [], {}
distributed.all_reduce = lambda *args: reductions.append(reduce(*args))
for stop_on in (None, "non_finite", "stale_gradients"):
    model, seen = make_model(), []
    optimizer = torch.optim.SGD(model.parameters(), 1e-5)
    if stop_on == "stale_gradients":  # which only the collector knows of, and tells one rank
        optimizer.zero_grad = lambda: None
    monitor = gradvitals.attach(
        model, optimizer, f"{sys.argv[2]}-{stop_on}", sharded="*", stop_on=stop_on, on_incident=seen.append
    )
    monitor.audit()
    distributed.barrier()  # both have joined
    reductions.clear()
    for step in range(10**6 if stop_on else 6):
        is_bad = (rank, step) == (1, 3) and stop_on != "stale_gradients"
        train(model, optimizer, 1, lambda _: is_bad and scale_data(model, math.nan))
        if monitor.should_stop():
            break
    monitor.audit()
    distributed.barrier()
    monitor.close()
    results[stop_on] = [step, len(reductions), sum(one.kind == (stop_on or "non_finite") for one in seen)]
json.dump(results, open(f"{sys.argv[1]}/{rank}.json", "w"))
distributed.destroy_process_group()
"""


def test_every_rank_stops_at_the_same_step(tmp_path, collector, run):
    (script := tmp_path / "ranks.py").write_text(RANKS)
    torchrun(2, script, tmp_path, run, GRADVITALS_ENDPOINT=collector.endpoint)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    stale = first["stale_gradients"][0]
    # The last step, the all-reduces, and the calls of on_incident.
    assert first == {"null": [5, 0, 1], "non_finite": [3, 4, 1], "stale_gradients": [stale, stale + 1, 1]}
    assert second == {"null": [5, 0, 0], "non_finite": [3, 4, 0], "stale_gradients": [stale, stale + 1, 0]}
