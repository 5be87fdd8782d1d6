"""`attach` reports gradients accumulated, unscaled and before clipping, whatever the loop."""

import inspect
import math
import types

import pytest
import torch
from torch.nn.utils import clip_grad_norm_ as clip_imported_early
from torch.nn.utils import clip_grad_value_ as clip_value_imported_early
from torch.utils.checkpoint import checkpoint

import gradvitals
from reference import assert_close
from training import loss_of, make_model, scale_data, train, true_norm

CLIPS = {
    "none": (lambda model: None, 0),
    "by norm": (lambda model: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1), 8),
    "by norm, never needed": (lambda model: torch.nn.utils.clip_grad_norm_(model.parameters(), 1e3), 0),
    "by norm, imported early": (lambda model: clip_imported_early(model.parameters(), 0.1), 8),
    "by norm, one at a time": (lambda model: [clip_imported_early(p, 0.1) for p in model.parameters()], 8),
    "with a given norm": (lambda m: torch.nn.utils.clip_grads_with_norm_(m.parameters(), 1, torch.tensor(9.0)), 8),
    "by value": (lambda model: torch.nn.utils.clip_grad_value_(model.parameters(), 0.01), 8),
    "by value, never needed": (lambda model: torch.nn.utils.clip_grad_value_(model.parameters(), 1e3), 0),
    "by value, imported early": (lambda model: clip_value_imported_early(model.parameters(), 0.01), 8),
    "by hand": (lambda model: scale_data(model, 0.1), 8),
    "by hand, one inner layer": (lambda model: model[2].weight.grad.data.clamp_(-1e-3, 1e-3), 8),
}


@pytest.mark.parametrize(("clip", "clips"), CLIPS.values(), ids=CLIPS)
def test_gradients_are_accumulated_and_taken_before_clipping(model, optimizer, watch, outcome, clip, clips):
    monitor = watch(model, optimizer)
    norms = train(model, optimizer, 8, lambda step: clip(model), lambda step: 1 + step % 3)
    report = outcome(monitor, norms)
    assert (report["step"], report["statistics"]["clip_count"], report["incidents"]) == (7, clips, [])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_each_parameter_agrees_with_float64(model, watch, outcome, dtype):
    optimizer = torch.optim.SGD(model.to(dtype).parameters(), 0.01)
    monitor = watch(model, optimizer, step=500)
    model(torch.randn(4, 8, dtype=dtype)).sum().backward()
    optimizer.step()
    report = outcome(monitor)
    assert report["step"] == 500
    for name, parameter in model.named_parameters():
        assert_close(report["parameters"][name], parameter.grad.double().numpy())


def test_a_clip_by_hand_that_starts_late_marks_one_step(model, optimizer, watch, outcome, collector, caplog):
    monitor = watch(model, optimizer)
    norms = train(model, optimizer, 12, lambda step: step >= 7 and scale_data(model, 0.5))
    norms[7] /= 2
    outcome(monitor, norms)
    assert collector.metrics(monitor.run)["edited_steps_total"] == 1
    assert "step 7: the loop changed its gradients" in caplog.text


@pytest.mark.parametrize("bad_step", [0, 1, 6])
@pytest.mark.parametrize("name", ["0.weight", "2.bias"])
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_nan_is_named_before_the_clip_spreads_it(model, optimizer, watch, bad_step, name, by_hand):
    def spoil(step):
        if by_hand:
            scale_data(model, 0.5)
        if step == bad_step:
            model.get_parameter(name).grad[0] = math.nan
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    monitor = watch(model, optimizer)
    train(model, optimizer, 9, spoil)
    assert [(i.severity, i.step, i.last_step, i.where) for i in monitor.incidents()] == [
        ("critical", bad_step, 8, name)
    ]


def test_the_phase_is_known_without_a_note(model, optimizer, watch):
    monitor = watch(model, optimizer)
    model(torch.full((1, 8), math.nan)).sum().backward()
    loss_of(model).backward()
    monitor.note(loss=0.5)
    optimizer.step()
    assert [incident.phase for incident in monitor.incidents()] == ["forward"]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("between", ["nothing", "clip", "clip by hand"])
def test_a_scaler_is_undone_and_its_skips_are_counted(model, watch, outcome, collector, fused, between):
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=1e6, growth_interval=4)
    monitor, norms = watch(model, optimizer), []
    for _ in range(20):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model)
        scaler.scale(loss).backward()
        norms.append(true_norm(model, scale := scaler.get_scale()))
        if between != "nothing":
            scaler.unscale_(optimizer)
            scale_data(model, 0.5) if "hand" in between else clip_imported_early(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
    finite = list(filter(math.isfinite, norms))
    report, metrics = outcome(monitor, finite), collector.metrics(monitor.run)
    assert 0 < metrics["skipped_steps_total"] == 20 - len(finite)
    assert (metrics["steps_total"], metrics["loss_scale"], metrics["edited_steps_total"]) == (20, scale, 0)
    assert report["statistics"]["clip_count"] == (0 if between == "nothing" else len(finite))
    assert {incident["severity"] for incident in report["incidents"]} == {"info"}
    assert report["audit"]["first_non_finite_step"] is None


def test_a_scaler_with_its_own_unscale_and_a_wrapped_optimizer_are_undone_once(model, optimizer, watch, outcome):
    class Scaler(torch.amp.GradScaler):
        unscale_ = inspect.unwrap(torch.amp.GradScaler.unscale_)

    wrapper = types.SimpleNamespace(param_groups=optimizer.param_groups, step=lambda: optimizer.step())
    monitor, scaler, norms = watch(model, optimizer), Scaler("cpu"), []
    for _ in range(4):
        optimizer.zero_grad()
        scaler.scale(loss_of(model)).backward()
        norms.append(true_norm(model, scaler.get_scale()))
        scaler.unscale_(wrapper)
        clip_imported_early(model.parameters(), 1e3)
        scaler.step(wrapper)
        scaler.update()
    assert outcome(monitor, norms)["statistics"]["clip_count"] == 0


@pytest.mark.parametrize("unscales", [False, True])
def test_a_loop_can_scale_and_skip_by_itself(model, optimizer, watch, outcome, unscales):
    monitor, norms = watch(model, optimizer), []
    for step in range(8):
        optimizer.zero_grad()
        loss = loss_of(model)
        (loss * (math.inf if step == 5 else 128)).backward()
        norms.append(true_norm(model, 128))
        if unscales:
            scale_data(model, 1 / 128)
        monitor.note(loss=loss, batch=step, loss_scale=128, skipped=step == 5)
        if step != 5:
            optimizer.param_groups[0]["lr"] = 1e-4
            optimizer.step()
    report = outcome(monitor, list(filter(math.isfinite, norms)))
    assert (report["step"], report["statistics"]["clip_count"]) == (7, 0)
    assert (report["last_step"]["loss"], report["last_step"]["batch"]) == (loss.item(), "7")
    assert [(incident["severity"], incident["step"]) for incident in report["incidents"]] == [("info", 5)]


def test_a_nan_that_the_loop_throws_away_or_stops_at_is_still_recorded(model, optimizer, watch, outcome):
    monitor = watch(model, optimizer)
    for factor in (1, math.nan, 1, math.nan):
        optimizer.zero_grad()
        (loss_of(model) * factor).backward()
        if clip_imported_early(model.parameters(), 1.0).isfinite():
            optimizer.step()
    assert [(i["severity"], i["step"], i["last_step"]) for i in outcome(monitor)["incidents"]] == [("info", 1, 3)]


@pytest.mark.parametrize("kind", [torch.optim.LBFGS, torch.optim.Adam])
def test_a_closure_reports_its_first_gradient(model, watch, outcome, kind):
    optimizer = kind(model.parameters(), lr=0.01)
    monitor, firsts = watch(model, optimizer), {}

    def closure():
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        firsts.setdefault(step, true_norm(model))
        clip_imported_early(model.parameters(), 0.5)
        return loss

    for step in range(4):
        optimizer.step(closure) if step % 2 else optimizer.step(closure=closure)
    outcome(monitor, list(firsts.values()))


def test_a_subclass_that_calls_super_counts_once(model, optimizer, watch, outcome):
    class Subclass(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    optimizer = Subclass(model.parameters(), 0.01)
    outcome(watch(model, optimizer), train(model, optimizer, 3))


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_is_read_once_whole(model, optimizer, watch, outcome, reentrant):
    monitor, norms = watch(model, optimizer), []
    for _ in range(3):
        optimizer.zero_grad()
        hidden = checkpoint(model[:2], torch.randn(4, 8, requires_grad=True), use_reentrant=reentrant)
        checkpoint(model[2:], hidden, use_reentrant=reentrant).sum().backward()
        norms.append(true_norm(model))
        scale_data(model, 0.1)
        optimizer.step()
    outcome(monitor, norms)


def test_each_optimizer_has_its_own_run(model, watch, collector):
    optimizers = [torch.optim.SGD(part.parameters(), 0.01) for part in (model[:2], model[2:])]
    monitor = watch(model, optimizers)
    for step in range(4):
        model.zero_grad()
        loss_of(model).backward()
        norms = [true_norm(model[:2]), true_norm(model[2:])]
        clip_imported_early(model.parameters(), 0.1)
        for optimizer in optimizers[: 1 + step % 2]:
            optimizer.step()
    assert monitor.audit().is_clean()
    reports = [collector.report(monitor.run + suffix) for suffix in ("", ".opt1")]
    assert [(report["step"], len(report["parameters"])) for report in reports] == [(3, 2), (1, 4)]
    assert [report["statistics"]["current_norm"] for report in reports] == pytest.approx(norms)


def test_another_models_backward_between_clip_and_step_changes_nothing(model, optimizer, watch, outcome):
    other = make_model(1)
    monitor = watch(model, optimizer)
    norms = train(
        model, optimizer, 4, lambda step: (clip_imported_early(model.parameters(), 0.1), loss_of(other).backward())
    )
    outcome(monitor, norms)


def test_a_wrong_argument_raises_and_names_the_value(model, optimizer):
    for arguments, options, shown in [
        ((optimizer, model), {}, "Module, got SGD"),
        ((model, "adam"), {}, "'adam'"),
        ((model, []), {}, r"got \[\]"),
        ((model, [optimizer, optimizer]), {}, "once each"),
        ((model, optimizer), {"step": -1}, "got -1"),
        ((model, optimizer), {"include": "nothing.*"}, r"'nothing\.\*'.* leave no parameter"),
        ((model, optimizer), {"exclude": 3}, "exclude must be a glob"),
        ((model, optimizer), {"payload": "all"}, "'all'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=shown):
            gradvitals.attach(*arguments, **options)
