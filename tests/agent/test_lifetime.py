"""The model may be freed, and the interpreter may exit, at any moment."""

import gc
import signal
import threading
import weakref

import pytest
import torch

import gradvitals
from processes import eventually, run_script
from training import make_model, train


@pytest.fixture
def no_garbage_collection():
    gc.disable()
    yield
    gc.enable()


def train_and_return(collector, run):
    """The last layer is left out of the optimizer."""
    model = make_model()
    optimizer = torch.optim.SGD(model[:4].parameters(), 0.01)
    monitor = gradvitals.attach(model, optimizer, run, endpoint=collector.endpoint)
    train(model, optimizer, 60)
    return monitor, model


def test_the_model_is_freed_at_once_with_no_help_from_the_garbage_collector(collector, run, no_garbage_collection):
    monitor, model = train_and_return(collector, run)
    weight = weakref.ref(model[0].weight)
    del model
    monitor.close()
    assert weight() is None


@pytest.mark.parametrize("closes", [False, True])
def test_a_verdict_waits_for_the_close_that_freeing_the_model_began(own_collector, run, closes):
    monitor, model = train_and_return(own_collector, run)
    own_collector.process.send_signal(signal.SIGSTOP)
    del model
    eventually(lambda: not monitor._streams[0].is_live)
    assert [incident.kind for incident in monitor.incidents(timeout_s=0.01)][-1] == "monitoring_gap"
    threading.Timer(0.1, own_collector.process.send_signal, [signal.SIGCONT]).start()
    if closes:
        monitor.close()
    incidents = monitor.incidents(timeout_s=0 if closes else 20)
    assert [incident.kind for incident in incidents] == ["not_optimized"]


def test_an_exit_is_silent_and_clean_where_a_library_keeps_the_scripts_globals(collector, run):
    """dill does that. The model then outlives the globals of our own modules."""
    script = """
        import os, sys, torch, gradvitals
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU())
        optimizer = torch.optim.Adam(model.parameters())
        gradvitals.attach(model, optimizer, sys.argv[1], endpoint=sys.argv[2], on_incident=print)
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        os.kept_by_a_library = lambda: None
    """
    assert run_script(script, run, collector.endpoint).stderr == ""
    assert collector.report(run)["ending"] == "clean"
