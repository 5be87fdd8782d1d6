"""A torch release that lacks a name which the agent uses does not stop the job. tests/parallel has the wrappers."""

import pytest
import torch
from torch import distributed

import gradvitals
from gradvitals import log
from gradvitals.pytorch import internals, missing_hooks, patches
from processes import run_script
from training import loss_of, train, true_norm
from wire import told

ALL_TARGETS = internals.TARGETS | internals.PARALLEL_TARGETS | internals.FORWARD_TARGETS


@pytest.fixture
def process_group(monkeypatch):
    """With one, `attach` wraps the parallel functions too."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.fixture
def rename(monkeypatch):
    """torch goes on working, and the agent does not find the name."""

    def hide(name):
        [target] = [one for one in ALL_TARGETS if one.endswith(name)]
        resolve = internals.resolve
        monkeypatch.setattr(internals, "resolve", lambda one: None if one == target else resolve(one))

    patches.remove_if_unused()
    return hide


def test_the_torch_that_we_test_has_every_name():
    assert patches.targets(parallel=True, forward=True)[1] == {}
    assert internals.missing_essentials == []
    assert set(ALL_TARGETS.values()) - set(missing_hooks._NEEDS) == {"graph replay", "module call", "wrapper made"}


def test_a_job_that_needs_none_of_the_missing_names_has_no_incident(
    model, optimizer, collector, run, outcome, monkeypatch, process_group
):
    patches.remove_if_unused()
    for target, kind in ALL_TARGETS.items():
        if kind not in ("backward", "module call"):
            monkeypatch.delattr(*internals.resolve(target))
    monitor = gradvitals.attach(model, optimizer, run, endpoint=collector.endpoint)
    assert outcome(monitor, train(model, optimizer, 3))["incidents"] == []


@pytest.mark.parametrize(
    ("name", "severity", "consequence"),
    [
        (":backward", "warning", "the loss is unknown"),
        (":_clip_grads_with_norm_", "warning", "may be from after the clip"),
        (":GradScaler.unscale_", "warning", "loss scale"),
        (":GradScaler.step", "warning", "skipped steps may go unseen"),
        (":Module._compiled_call_impl", "info", "the outputs of some modules are not observed"),
    ],
)
def test_a_job_that_needs_a_missing_name_is_told_once(
    model, optimizer, collector, run, outcome, rename, name, severity, consequence
):
    rename(name)
    monitor = gradvitals.attach(model, optimizer, run, endpoint=collector.endpoint)
    scaler, norms = torch.amp.GradScaler("cpu"), []
    for _ in range(4):
        optimizer.zero_grad()
        scaler.scale(loss_of(model)).backward()
        scaler.unscale_(optimizer)
        norms.append(true_norm(model))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
    [(*found, message)] = told(outcome(monitor, norms), "kind", "severity", "message")
    assert found == ["monitoring_gap", severity]
    assert f"torch {torch.__version__} has no " in message
    assert name[1:] in message
    assert consequence in message


def test_the_gap_of_a_missing_hook_does_not_hide_another(model, optimizer, collector, run, outcome, rename):
    rename(":_clip_grads_with_norm_")
    monitor = gradvitals.attach(model, optimizer, run, endpoint=collector.endpoint)
    train(model, optimizer, 3, lambda step: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1))
    train(model, torch.optim.SGD(model.parameters(), 0.01), 40)
    first, second = (message for (message,) in told(outcome(monitor), "message"))
    assert ("from after the clip" in first, "no watched optimizer has stepped" in second) == (True, True)


def test_a_loss_scale_that_cannot_be_read_gives_no_figures(model, optimizer, collector, run, outcome, monkeypatch):
    monkeypatch.setattr(internals, "scaler_state", lambda scaler, optimizer: scaler._renamed)
    monitor, scaler = gradvitals.attach(model, optimizer, run, endpoint=collector.endpoint), torch.amp.GradScaler("cpu")
    for _ in range(2):
        optimizer.zero_grad()
        scaler.scale(loss_of(model)).backward()
        scaler.step(optimizer)
        scaler.update()
    [(message,)] = told(outcome(monitor, []), "message")
    assert "the loss scaler cannot be read" in message


def test_a_wrapper_that_cannot_be_read_trains_unchecked(model, optimizer, collector, run, outcome, process_group):
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(wrapped, "_module_parameters")
        monitor = gradvitals.attach(wrapped, optimizer, run, endpoint=collector.endpoint)
    train(wrapped, optimizer, 2)
    [(kind, message)] = told(outcome(monitor), "kind", "message")
    assert (kind, "_module_parameters" in message, "the steps go unchecked" in message) == (
        "monitoring_gap",
        True,
        True,
    )
    log.caught.clear()


def test_a_job_trains_and_clips_where_torch_lacks_what_every_hook_needs(collector, run):
    script = """
        import sys, torch, torch._dynamo, gradvitals
        del torch._C._autograd._get_sequence_nr, torch._C._current_graph_task_id
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with gradvitals.attach(model, optimizer, sys.argv[1], endpoint=sys.argv[2]) as monitor:
            model(torch.full([4], 2.0)).backward()
            monitor.note(loss=1.0)
            print(monitor.clip_grad_norm_(1.0).item() ** 2)
            optimizer.step()
    """
    assert float(run_script(script, run, collector.endpoint).stdout) == pytest.approx(17)
    [(kind, message)] = told(collector.report(run), "kind", "message")
    assert kind == "monitoring_gap"
    assert "has no torch._C._current_graph_task_id, so the steps go unchecked" in message
