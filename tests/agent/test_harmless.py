"""Training is the same with the agent as without it."""

import copy
import gc
import io
import signal
import warnings
import weakref

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.fx.experimental.proxy_tensor import make_fx

import gradvitals
from gradvitals import log
from gradvitals.pytorch.parameters import Parameters
from processes import eventually, run_script
from training import loss_of, make_model, true_norm, weight_bytes


def train(attach=None, midway=lambda: None):
    """The weights and the generator's state after a run wide enough to use threads, with a scaler and clipping."""
    model = make_model(width=900)
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu")
    monitor = attach(model, optimizer) if attach else None
    for step in range(40):
        if step == 20:
            midway()
        optimizer.zero_grad()
        for _ in range(2):
            scaler.scale(loss_of(model)).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    if monitor:
        monitor.close(timeout_s=0.2)
    return weight_bytes(model), torch.get_rng_state().numpy().tobytes(), torch.get_num_threads()


@pytest.fixture(scope="module")
def unwatched():
    return train()


@pytest.mark.parametrize("payload", ["raw", "summary"])
@pytest.mark.parametrize("fate", ["healthy", "absent", "frozen", "killed"])
def test_weights_are_bit_identical_whatever_becomes_of_the_collector(own_collector, unwatched, run, fate, payload):
    def attach(model, optimizer):
        monitor = gradvitals.attach(model, optimizer, run, endpoint=own_collector.endpoint, payload=payload)
        assert fate == "absent" or monitor.audit().is_clean()
        return monitor

    if fate == "absent":
        own_collector.kill()
    midway = {"frozen": lambda: own_collector.process.send_signal(signal.SIGSTOP), "killed": own_collector.kill}
    assert train(attach, midway.get(fate, lambda: None)) == unwatched


def test_a_fault_of_our_own_stays_out_of_the_loop_and_is_reported(collector, unwatched, run, monkeypatch):
    monkeypatch.setattr(Parameters, "locate_gradients", lambda self, left_out: 1 / 0)
    assert train(lambda *pair: gradvitals.attach(*pair, run, endpoint=collector.endpoint)) == unwatched
    assert "ZeroDivisionError" in log.caught[0]
    log.caught.clear()
    eventually(lambda: collector.metrics(run).get("dropped_steps_total") == 40)


def wrapped_by_attach():
    utils, scaler = torch.nn.utils, torch.amp.GradScaler
    return (
        torch.autograd.backward,
        utils.clip_grad._clip_grads_with_norm_,
        utils.clip_grad_value_,
        scaler.step,
        torch.nn.Module._compiled_call_impl,
    )


def test_closing_the_last_monitor_leaves_torch_as_it_was(collector):
    model, before = make_model(), wrapped_by_attach()
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for _ in range(2)]
    first, second = (gradvitals.attach(model, optimizer, endpoint=collector.endpoint) for optimizer in optimizers)
    first.close()
    assert wrapped_by_attach() != before
    second.close()
    assert wrapped_by_attach() == before
    assert not optimizers[0]._optimizer_step_pre_hooks | optimizers[0]._optimizer_step_post_hooks


def test_a_watched_model_saves_copies_and_is_freed(collector, run):
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters())
    with gradvitals.attach(model, optimizer, run, endpoint=collector.endpoint), warnings.catch_warnings():
        warnings.simplefilter("error")
        loss_of(model).backward()
        optimizer.step()
        torch.save((model, optimizer), io.BytesIO())
        twin, twin_optimizer = copy.deepcopy((model, optimizer))
        loss_of(twin).backward()
        twin_optimizer.step()
        weight = weakref.ref(model[0].weight)
        del model, optimizer
        gc.collect()
        assert weight() is None
        eventually(lambda: collector.metrics(run).get("steps_total") and collector.report(run)["state"] == "finished")
    assert collector.metrics(run)["steps_total"] == 1


@pytest.mark.parametrize("compiled", ["model", "clip", "whole step"])
def test_compiled_training_is_read_right_and_does_not_recompile(collector, run, compiled):
    def go(watched):
        torch.compiler.reset()
        counter, norms, model = CompileCounter(), [], make_model()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)

        def maybe(part, function, **options):
            return torch.compile(function, backend=counter, **options) if part == compiled else function

        forward = maybe("model", model, fullgraph=True)
        clip = maybe("clip", lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1), fullgraph=True)
        record = torch.compiler.disable(lambda: norms.append(true_norm(model)))

        def step():
            optimizer.zero_grad()
            loss_of(forward).backward()
            record()
            clip()
            optimizer.step()

        monitor = gradvitals.attach(forward, optimizer, run, endpoint=collector.endpoint) if watched else None
        step = maybe("whole step", step)
        for _ in range(12):
            step()
        if monitor:
            monitor.close()
        return counter.frame_count, weight_bytes(model), norms

    unwatched = go(False)
    assert go(True) == unwatched
    report = collector.report(run)
    assert report["statistics"]["norm_history"] == pytest.approx(unwatched[2], rel=1e-6)
    assert next(iter(report["parameters"])) == "0.weight"


class PreemptedError(Exception):
    pass


def preempt(number, frame):
    signal.signal(number, signal.SIG_DFL)
    raise PreemptedError


def test_an_exception_from_the_jobs_signal_handler_reaches_its_loop(model, optimizer, watch, monkeypatch):
    watch(model, optimizer)
    signal.signal(signal.SIGUSR1, preempt)
    monkeypatch.setattr(Parameters, "refresh", lambda self: signal.raise_signal(signal.SIGUSR1))
    with pytest.raises(PreemptedError):
        loss_of(model).backward()


def test_a_closed_standard_error_does_not_end_the_job(collector, run):
    script = """
        import sys, gradvitals
        with gradvitals.Agent(sys.argv[1], endpoint=sys.argv[2]) as agent:
            sys.stderr.close()
            agent.publish(0, {"w": "text"})
    """
    run_script(script, run, collector.endpoint)
    assert collector.metrics(run)["unobserved_gradients_total"] == 1


def test_forked_data_workers_come_and_go_and_memory_stays_flat(model, optimizer, watch, outcome):
    monitor = watch(model, optimizer)
    loader = torch.utils.data.DataLoader(torch.randn(500, 8), num_workers=2, multiprocessing_context="fork")
    objects = []
    for _ in range(3):
        for batch in loader:
            optimizer.zero_grad()
            model(batch).square().sum().backward()
            optimizer.step()
        torch.save((model, optimizer), io.BytesIO())
        monitor.audit()
        eventually(lambda: monitor._streams[0]._outbox.size_bytes == 0)  # steps stay there until the next checkpoint
        gc.collect()
        objects.append(len(gc.get_objects()))
    assert objects[2] - objects[1] < 250  # half an object for each step
    assert outcome(monitor)["statistics"]["total_updates"] == 1500


def test_a_backward_that_make_fx_records_is_not_read(model, optimizer, watch, outcome):
    monitor = watch(model, optimizer)
    graph = make_fx(lambda inputs: model(inputs).sum().backward())(torch.ones(8))
    assert "_local_scalar_dense" not in graph.code
    optimizer.zero_grad()
    loss_of(model).backward()
    norm = true_norm(model)
    optimizer.step()
    assert outcome(monitor, [norm])["incidents"] == []
