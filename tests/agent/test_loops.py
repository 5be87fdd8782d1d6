"""Loops that do something unusual: the loss, the rate and the alerts must still be right."""

import math
import threading

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

import gradvitals
from gradvitals.pytorch.parameters import Parameters
from processes import eventually
from training import loss_of, make_model, scale_data, train, true_norm
from wire import told


def assign_gradients(model, loss):
    for parameter, gradient in zip(model.parameters(), torch.autograd.grad(loss, model.parameters()), strict=True):
        parameter.grad = gradient


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("set_to_none", [False, True])
def test_the_loss_and_the_rate_need_no_note(model, watch, outcome, collector, scaled, set_to_none):
    groups = [{"params": model[0].parameters(), "lr": 0.001}, {"params": model[2:].parameters()}]
    optimizer, scaler = torch.optim.SGD(groups, torch.tensor(0.25)), torch.amp.GradScaler("cpu", enabled=scaled)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    monitor = watch(model, optimizer)
    for _ in range(3):
        (loss_of(model) * 100).backward()  # a batch that the loop throws away
        optimizer.zero_grad(set_to_none)
        losses = [loss_of(model) / 3 for _ in range(3)]
        for loss in losses:
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
    assert outcome(monitor)["incidents"] == []
    metrics = collector.metrics(monitor.run)
    assert (metrics["loss"], metrics["learning_rate"]) == pytest.approx((sum(losses).item(), 0.0625), rel=1e-6)


def test_a_loss_that_cannot_be_told_is_left_out(model, optimizer, watch, outcome):
    monitor = watch(model, optimizer)
    loss_of(model).backward()
    loss_of(model).backward(torch.tensor(0.5))
    optimizer.step()
    assert outcome(monitor)["last_step"]["loss"] is None


def test_a_nan_loss_pages_though_the_gradient_is_zero_and_the_log_hides_it(model, optimizer, watch, outcome):
    monitor = watch(model, optimizer)
    torch.nn.functional.cross_entropy(model(torch.randn(2, 8)), torch.tensor([-100, -100])).backward()
    monitor.note(loss=0.7)
    optimizer.step()
    assert told(outcome(monitor, [0]), "severity", "phase") == [("critical", "forward")]


@pytest.mark.parametrize(
    ("clip", "applied"),
    [
        (lambda model: clip_grad_norm_(model.parameters(), 0.1), lambda norm: norm),
        (lambda model: clip_grad_norm_(model.parameters(), 1e3), lambda norm: norm),
        (lambda model: scale_data(model, 0.3), lambda norm: norm),
        (lambda model: clip_grad_norm_(model[0].parameters(), 0.1), lambda norm: None),
        (lambda model: torch.nn.utils.clip_grad_value_(model.parameters(), 0.01), lambda norm: None),
    ],
)
def test_the_applied_norm_is_right_or_unknown(model, optimizer, watch, collector, clip, applied):
    monitor = watch(model, optimizer)
    loss_of(model).backward()
    clip(model)
    expected = applied(true_norm(model))
    optimizer.step()
    monitor.close()
    found = collector.metrics(monitor.run).get("applied_gradient_norm")
    assert found is None if expected is None else found == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("noted", ["nothing", "loss", "skip"])
def test_a_gans_two_streams_keep_their_own_losses_and_steps(watch, collector, noted):
    maker, judge = torch.nn.Linear(8, 8), make_model()
    optimizers = [torch.optim.SGD(part.parameters(), 0.01) for part in (judge, maker)]
    monitor, scaler = watch(torch.nn.ModuleList([maker, judge]), optimizers), torch.amp.GradScaler("cpu")
    for step in range(6):
        losses = []
        for optimizer in optimizers:
            optimizer.zero_grad()
            is_maker, fake = optimizer is optimizers[1], maker(torch.randn(4, 8))
            loss = judge(fake if is_maker else fake.detach()).mean() * (math.nan if is_maker and step == 3 else 1)
            scaler.scale(loss).backward()
            if is_maker and noted != "nothing":
                monitor.note(loss=loss, skipped=noted == "skip" and step == 3)
            scaler.step(optimizer)
            losses.append(loss.item())
        scaler.update()
    assert [(incident.severity, incident.step) for incident in monitor.incidents()] == [("info", 3)]
    reports = [collector.report(monitor.run + suffix) for suffix in ("", ".opt1")]
    assert [report["step"] for report in reports] == [5, 5]
    assert [report["last_step"]["loss"] for report in reports] == pytest.approx(losses)


def test_threads_with_their_own_models_and_scalers_do_not_meet(collector, run):
    def work(name):
        model = make_model()
        optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler("cpu")
        with gradvitals.attach(model, optimizer, name, endpoint=collector.endpoint):
            for step in range(300):
                optimizer.zero_grad()
                scaler.scale(loss_of(model) * (math.inf if step % 30 == 0 else 1)).backward()
                scaler.step(optimizer)
                scaler.update()

    threads = [threading.Thread(target=work, args=[f"{run}-{i}"]) for i in range(2)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    for metrics in (collector.metrics(f"{run}-{i}") for i in range(2)):
        assert (metrics["steps_total"], metrics["skipped_steps_total"]) == (300, 10)


@pytest.mark.parametrize("style", ["closure", "assigned"])
def test_the_step_after_a_noted_skip_is_reported(model, optimizer, watch, outcome, style):
    monitor = watch(model, optimizer)
    for factor in (1, None, math.nan):
        optimizer.zero_grad()
        if style == "assigned":
            assign_gradients(model, loss_of(model) * (factor or 1))
        if factor is None:
            monitor.note(skipped=True)
        else:
            optimizer.step(lambda factor=factor: style == "closure" and (loss_of(model) * factor).backward())
    assert told(outcome(monitor), "severity", "step") == [("critical", 2)]


REPAIRS = {
    "nan_to_num": lambda model: [torch.nan_to_num(p.grad, out=p.grad) for p in model.parameters()],
    "zero_grad": lambda model: math.isfinite(true_norm(model)) or model.zero_grad(),
    "after the clip": lambda model: clip_grad_norm_(model.parameters(), 1e3).isfinite() or model.zero_grad(),
}


@pytest.mark.parametrize("repair", REPAIRS.values(), ids=REPAIRS)
def test_a_nan_that_the_loop_removes_is_only_recorded(model, optimizer, watch, outcome, repair):
    monitor = watch(model, optimizer)
    for step in range(9):
        optimizer.zero_grad()
        (loss_of(model) * (math.nan if step in (4, 6) else 1)).backward()
        repair(model)
        optimizer.step()
    report = outcome(monitor)
    assert told(report, "severity", "step", "last_step") == [("info", 4, 6)]
    assert report["audit"]["first_non_finite_step"] is None


def test_a_nan_put_in_after_the_clip_pages(model, optimizer, watch, outcome):
    def add_noise(step):
        clip_grad_norm_(model.parameters(), 0.1)
        for parameter in model.parameters():
            parameter.grad += math.nan if step == 6 else 1e-3

    monitor = watch(model, optimizer)
    norms = train(model, optimizer, 7, add_noise)
    assert told(outcome(monitor, norms[:6]), "severity", "step") == [("critical", 6)]


@pytest.mark.parametrize("source", ["an edit", "a backward"])
def test_a_nan_in_one_middle_parameter_after_the_clip_pages(model, optimizer, watch, outcome, source):
    def spoil(step):
        clip_grad_norm_(model.parameters(), 0.1)
        if step == 6:
            (model[2].weight * math.nan).sum().backward() if source == "a backward" else model[2].weight.grad.div_(0)

    monitor = watch(model, optimizer)
    train(model, optimizer, 7, spoil)
    assert told(outcome(monitor), "severity", "step", "where") == [("critical", 6, "2.weight")]


def test_a_clip_after_each_backward_is_counted_and_marked(model, optimizer, watch, outcome):
    monitor = watch(model, optimizer)
    for limit in (0.1, 1e3):
        loss_of(model).backward()
        clip_grad_norm_(model.parameters(), limit)
    optimizer.step()
    last = outcome(monitor)["last_step"]
    assert (last["clipped"], last["edited"], last["applied_norm"]) == (True, True, None)


def test_an_inf_that_a_clip_by_value_removes_is_only_recorded(model, optimizer, watch, outcome):
    def clip(step):
        model[2].weight.grad[0, 0] = math.inf if step == 6 else 0
        torch.nn.utils.clip_grad_value_(model.parameters(), 1e3)

    monitor = watch(model, optimizer)
    train(model, optimizer, 8, clip)
    assert told(outcome(monitor), "severity", "step") == [("info", 6)]


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_loop_that_quietly_skips_nan_after_nan_pages(model, optimizer, watch, outcome, collector, phase):
    monitor = watch(model, optimizer)
    for step in range(30):
        optimizer.zero_grad()
        factor = math.nan if 5 <= step < 25 else 1.0
        (loss_of(model) * factor).backward() if phase == "forward" else loss_of(model).backward(torch.tensor(factor))
        if math.isfinite(true_norm(model)):
            optimizer.step()
    assert told(outcome(monitor), "severity", "step") == [("info", 5), ("critical", 5)]
    assert (collector.metrics(monitor.run)["steps_total"], collector.metrics(monitor.run)["skipped_steps_total"]) == (
        30,
        20,
    )


@pytest.mark.parametrize(
    ("weights", "gradients"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)], ids=str
)
def test_a_gradient_is_read_in_its_own_dtype(model, watch, outcome, collector, weights, gradients):
    """Healthy gradients are cleared on the way, and one that has a single NaN is thrown away."""
    for parameter in model.to(weights).parameters():
        parameter.grad_dtype = gradients
    model[0].weight.register_hook(lambda gradient: gradient.put(torch.tensor(0), first.to(gradient)))
    optimizer, norms = torch.optim.SGD(model.parameters(), 0.01), []
    monitor = watch(model, optimizer)
    for step in range(8):
        first = torch.tensor(math.nan if step == 6 else 1.0)
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.randn(4, 8, dtype=weights)).sum().backward()
            if step == 6:
                break
        if step != 6:
            norms.append(true_norm(model))
            optimizer.step()
    assert model[0].weight.grad.dtype is gradients
    assert told(outcome(monitor, norms), "kind", "severity", "step") == [("non_finite", "info", 6)]
    assert collector.metrics(monitor.run)["skipped_steps_total"] == 1


@pytest.mark.parametrize("clipped", [False, True])
def test_gradients_that_nothing_clears_or_applies_are_left_out(model, watch, outcome, clipped):
    optimizer, norms = torch.optim.SGD(model[4].parameters(), 0.01), []
    monitor = watch(model, optimizer)
    for step in range(8):
        optimizer.zero_grad()
        (loss_of(model) * (math.nan if step == 5 else 1)).backward()
        norms.append(true_norm(model[4] if step else model))
        if clipped and step == 7:  # which spreads their old NaN
            clip_grad_norm_(model.parameters(), 1.0)
        monitor.note(skipped=True) if step == 5 else optimizer.step()
    report = outcome(monitor, [norms[i] for i in (0, 1, 2, 3, 4, 6, 7)][: 7 - clipped])
    assert told(report, "severity", "step") == [("info", 5), ("critical", 7)][: 1 + clipped]


def test_the_step_that_distributed_checkpointing_takes_is_not_counted(model, watch, outcome):
    from torch.distributed.checkpoint.state_dict import get_state_dict

    optimizer = torch.optim.AdamW(model.parameters())
    monitor = watch(model, optimizer, step=100)
    get_state_dict(model, optimizer)
    assert outcome(monitor, train(model, optimizer, 3))["step"] == 102


def test_a_compiled_backward_with_a_compiled_clip_opens_a_gap(model, optimizer, watch, outcome):
    torch.compiler.reset()
    monitor, options = watch(model, optimizer), {"fullgraph": True, "backend": "eager"}
    backward = torch.compile(lambda: loss_of(model).backward(), **options)
    clip = torch.compile(lambda: clip_grad_norm_(list(model.parameters()), 0.01), **options)
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        for _ in range(3):
            optimizer.zero_grad()
            backward(), clip(), optimizer.step()
    report = outcome(monitor)
    assert ("monitoring_gap", "warning") in told(report, "kind", "severity")
    assert report["last_step"]["edited"]


def test_assigned_gradients_that_were_thrown_away_are_not_taken_for_the_next(model, optimizer, watch, outcome):
    monitor, norms = watch(model, optimizer), []
    for factor in (1, math.nan, 1, 1):
        assign_gradients(model, loss_of(model) * factor)
        norms.append(true_norm(model))
        if clip_grad_norm_(model.parameters(), 0.1).isfinite():
            optimizer.step()
    assert told(outcome(monitor, list(filter(math.isfinite, norms))), "severity", "step") == [("info", 1)]


def test_a_gradient_assigned_after_a_backward_is_the_one_reported(model, optimizer, watch, outcome):
    monitor, norms = watch(model, optimizer), []
    for _ in range(4):
        (100 * loss_of(model)).backward()
        optimizer.zero_grad()
        assign_gradients(model, loss_of(model))
        norms.append(true_norm(model))
        optimizer.step()
    report = outcome(monitor, norms)
    assert (report["statistics"]["clip_count"], report["last_step"]["loss"]) == (0, None)


def test_micro_batches_and_other_models_add_no_scans(model, optimizer, watch, monkeypatch):
    scans, locate = [], Parameters.locate_gradients
    monkeypatch.setattr(Parameters, "locate_gradients", lambda *arguments: scans.append(1) or locate(*arguments))
    watch(model, optimizer)

    def scans_of(steps, *arguments):
        scans.clear()
        train(model, optimizer, steps, *arguments)
        return len(scans)

    scans_of(20, lambda step: None, lambda step: 4)
    assert scans_of(10, lambda step: None, lambda step: 4) == 10
    by_hand = lambda step: scale_data(model, 0.5)  # noqa: E731
    scans_of(140, by_hand, lambda step: 1 if step == 3 else 4)  # an epoch's last step is short
    assert scans_of(10, by_hand, lambda step: 4) == 20
    scans.clear()
    for _ in range(10):
        loss_of(make_model()).backward()
    assert scans == []


def test_a_step_may_take_a_module_or_a_closure_with_attributes(model, watch, outcome):
    class Custom(torch.optim.SGD):
        def step(self, argument):
            seen.append(argument if isinstance(argument, torch.nn.Module) else (argument.label, argument())[0])

    def closure():
        loss_of(model).backward()

    optimizer, seen, closure.label = Custom(model.parameters()), [], "mine"
    monitor = watch(model, optimizer)
    optimizer.step(closure)
    optimizer.step(model)
    outcome(monitor, [true_norm(model)] * 2)
    assert seen == ["mine", model]


@pytest.mark.parametrize("old_one", ["kept", "freed"])
def test_updates_by_an_optimizer_that_is_not_watched_open_a_gap(model, watch, outcome, old_one):
    optimizers = [torch.optim.SGD(model.parameters(), 0.01)]
    monitor = watch(model, optimizers[0])
    norms = train(model, optimizers[0], 3)
    optimizers[: old_one == "freed"] = []
    train(model, torch.optim.SGD(model.parameters(), 0.01), 10)
    report = outcome(monitor, norms)
    assert told(report, "kind", "severity", "step") == [("monitoring_gap", "warning", 3)]
    assert "no watched optimizer has stepped" in report["incidents"][0]["message"]


def test_backwards_that_update_nothing_open_no_gap(model, optimizer, watch, outcome):
    monitor = watch(model, optimizer)
    train(model, optimizer, 2)
    for attack in range(100):
        model.zero_grad()
        loss_of(model).backward()
        if attack == 5:
            model.load_state_dict(make_model(1).state_dict())
    assert outcome(monitor)["incidents"] == []


@pytest.mark.parametrize("before_backward", [False, True])
def test_a_function_that_returns_at_its_nan_still_reports_it(collector, run, before_backward):
    def main():
        model = make_model()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        monitor = gradvitals.attach(model, optimizer, run, endpoint=collector.endpoint)
        train(model, optimizer, 2)
        loss = loss_of(model) * math.nan
        monitor.note(loss=loss) if before_backward else loss.backward()
        return monitor

    assert [(incident.severity, incident.step) for incident in main().incidents()] == [("info", 2)]
    assert len(collector.report(run)["statistics"]["norm_history"]) == 2


@pytest.mark.parametrize("rebuilt", [False, True])
def test_attaching_again_replaces_the_first_monitor(model, collector, rebuilt):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    first = gradvitals.attach(model, optimizer, endpoint=collector.endpoint).run
    train(model, optimizer, 2)
    if rebuilt:
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with gradvitals.attach(model, optimizer, endpoint=collector.endpoint) as second:
        train(model, optimizer, 3)
        eventually(lambda: collector.report(first)["state"] == "finished")
    assert [collector.report(name)["step"] for name in (first, second.run)] == [1, 2]
    assert not optimizer._optimizer_step_pre_hooks
