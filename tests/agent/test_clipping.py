"""`monitor.clip_grad_norm_`, in host memory and on a device, against torch's and against float64."""

import copy
import math
from contextlib import nullcontext

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

import gradvitals
from accelerator import DEVICES, using
from gradvitals.pytorch import clipper
from gradvitals.pytorch.parameters import Parameters
from gradvitals_kernels import GradientStatistics
from training import loss_of, make_model, true_norm
from wire import told


@pytest.fixture(params=["host", *DEVICES])
def place(request):
    with nullcontext() if request.param == "host" else using(request.param) as device:
        yield request.param
        assert not getattr(device, "waits", None)


@pytest.fixture
def watched(collector, run):
    monitors = []

    def attach(model=None, optimizer=None, **options):
        model = model or make_model()
        optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.01)
        monitors.append(gradvitals.attach(model, optimizer, run, endpoint=collector.endpoint, **options))
        return model, optimizer, monitors[-1]

    yield attach
    for monitor in monitors:
        monitor.close()


def gradients_of(model):
    return torch.cat([p.grad.flatten() for p in model.parameters()])


@pytest.mark.parametrize("spoil", [1, math.nan, math.inf])
@pytest.mark.parametrize("limit", [0, 0.1, 1e3, math.inf])
def test_it_leaves_the_gradients_that_torchs_would(place, watched, limit, spoil):
    model, _, monitor = watched()
    loss_of(model).backward()
    model[2].weight.grad[0, 0] *= spoil
    twin = copy.deepcopy(model)
    for mine, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        theirs.grad = mine.grad.clone()
    torch.testing.assert_close(
        monitor.clip_grad_norm_(limit), clip_grad_norm_(twin.parameters(), limit), equal_nan=True
    )
    torch.testing.assert_close(gradients_of(model), gradients_of(twin), rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize("fused", [False, True])
def test_under_a_scaler_the_steps_are_reported_as_with_torchs(place, watched, outcome, fused):
    model = make_model()
    _, optimizer, monitor = watched(model, torch.optim.AdamW(model.parameters(), fused=fused))
    scaler, norms, returned = torch.amp.GradScaler(model[0].weight.device.type), [], []
    for step, limit in enumerate([0.1, 1e3, 0.1, 0.1]):
        optimizer.zero_grad()
        scaler.scale(loss_of(model) * (1e38 if step == 2 else 1)).backward()
        scaler.unscale_(optimizer)
        norms.append(true_norm(model))
        returned.append(monitor.clip_grad_norm_(limit).item())
        scaler.step(optimizer)
        scaler.update()
    assert not math.isfinite(returned.pop(2) + norms.pop(2))
    assert returned == pytest.approx(norms, rel=1e-7)
    report = outcome(monitor, norms)
    assert (told(report, "severity", "step"), report["statistics"]["clip_count"]) == ([("info", 2)], 2)
    assert report["last_step"]["applied_norm"] == pytest.approx(0.1, rel=1e-5)


def test_a_step_has_one_scan_and_no_rewrite_unless_it_is_clipped(watched, monkeypatch):
    model, optimizer, monitor = watched()
    scans, locate = [], Parameters.locate_gradients
    monkeypatch.setattr(Parameters, "locate_gradients", lambda *arguments: scans.append(1) or locate(*arguments))
    monkeypatch.setattr(clipper, "locate", None)
    for step in range(30):
        scans.clear()
        optimizer.zero_grad()
        loss_of(model).backward()
        before = model[0].weight.grad._version
        monitor.clip_grad_norm_(0.1 if step % 2 else 1e3)
        assert model[0].weight.grad._version - before == step % 2
        optimizer.step()
        assert len(scans) == 1 + (step in (0, 1, 4, 16))


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e20), (torch.float32, 1e-30), (torch.bfloat16, 1.0)])
def test_the_norm_is_accurate_where_torchs_is_not(place, watched, dtype, size):
    model, _, monitor = watched(torch.nn.Linear(1000, 1000, dtype=dtype))
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter) * size
    expected = true_norm(model)
    assert monitor.clip_grad_norm_(2.0).item() == pytest.approx(expected, rel=1e-7, abs=0)
    assert true_norm(model) == pytest.approx(min(expected, 2), rel=2 * torch.finfo(dtype).eps, abs=0)


@pytest.mark.parametrize("case", ["excluded", "frozen", "orphans", "two optimizers", "twice", "closed", "sparse"])
def test_gradients_that_the_scan_lacks_still_count(place, watched, case):
    model = make_model()
    optimizers = [torch.optim.SGD(part.parameters(), 0.01) for part in (model[:2], model[2:])]
    chosen = {"orphans": optimizers[0], "two optimizers": optimizers}.get(case)
    _, _, monitor = watched(model, chosen, exclude="2.*" if case == "excluded" else None)
    loss_of(model).backward()
    if case == "orphans":
        chosen.step(), chosen.zero_grad(), loss_of(model).backward()
    elif case == "frozen":
        model[2].requires_grad_(False)
    elif case == "twice":
        monitor.clip_grad_norm_(0.5)
    elif case == "closed":
        monitor.close()
    elif case == "sparse":
        model[2].weight.grad = model[2].weight.grad.to_sparse()
    expected = true_norm(model)
    assert (monitor.clip_grad_norm_(0.1).item(), true_norm(model)) == pytest.approx((expected, 0.1), rel=1e-5)


def test_some_parameters_or_another_norm_may_be_chosen(place, watched):
    model, _, monitor = watched()
    assert monitor.clip_grad_norm_(1.0) == 0
    loss_of(model).backward()
    head, rest, largest = true_norm(model[4]), true_norm(model[:4]), gradients_of(model[:4]).abs().max()
    assert monitor.clip_grad_norm_(1e-4, parameters=model[4].parameters()).item() == pytest.approx(head)
    assert true_norm(model[:4]) == rest
    assert monitor.clip_grad_norm_(0.01, math.inf) == largest
    assert gradients_of(model).abs().max().item() == pytest.approx(0.01, rel=1e-4)


def test_adaptive_clips_at_the_threshold_from_before_the_step(place, watched, outcome):
    model, optimizer, monitor = watched(torch.nn.Linear(1, 1, bias=False))
    statistics, norms = GradientStatistics(), (1 + torch.rand(130, device="cpu")).tolist()
    norms[10], norms[20], norms[21], norms[22], norms[125] = 50, math.nan, 40, 60, 70
    for norm in norms:
        model.weight.grad = torch.full([1, 1], float(norm))
        monitor.clip_grad_norm_("adaptive")
        assert model.weight.grad.item() == pytest.approx(min(norm, statistics.adaptive_threshold), nan_ok=True)
        statistics.update(norm)
        optimizer.step()
    assert outcome(monitor)["statistics"]["clip_count"] == 3


def test_adaptive_never_clips_to_nothing(place, watched):
    model, _, monitor = watched(torch.nn.Linear(1, 1, bias=False))
    for step in range(30):
        model.weight.grad = torch.full([1, 1], float(step % 3 == 2))
        with torch.inference_mode(step == 0):
            monitor.clip_grad_norm_("adaptive")
    assert model.weight.grad.item() == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_master_weights_are_clipped_only_if_they_are_chosen(place, watched, dtype):
    model = make_model()
    masters = torch.nn.ParameterList(p.detach().to(dtype, copy=True) for p in model.parameters())
    _, _, monitor = watched(model, torch.optim.SGD(masters, 0.01))
    loss_of(model).backward()
    for master, parameter in zip(masters, model.parameters(), strict=True):
        master.grad = parameter.grad.to(dtype, copy=True)
    expected = true_norm(model)
    assert monitor.clip_grad_norm_(torch.tensor([0.1])).item() == pytest.approx(expected)
    assert monitor.clip_grad_norm_(0.2, parameters=[*masters, masters[0]]).item() == pytest.approx(expected)
    assert (true_norm(model), true_norm(masters)) == pytest.approx((0.1, 0.2), rel=1e-5)


def test_a_layer_that_has_just_been_added_among_many_is_clipped(watched):
    model, _, monitor = watched(torch.nn.Sequential(*make_model(), *(torch.nn.Identity() for _ in range(2000))))
    loss_of(model).backward()
    model[1234] = torch.nn.Linear(1, 1)
    loss_of(model).backward()
    assert (true_norm(model), 0.1) == pytest.approx((monitor.clip_grad_norm_(0.1).item(), true_norm(model)), rel=1e-5)


def test_a_small_factor_does_not_flush_float16(place, watched):
    model, _, monitor = watched(torch.nn.Linear(12, 12, bias=False, dtype=torch.float16))
    model.weight.grad = torch.full_like(model.weight, 60_000)
    monitor.clip_grad_norm_(0.01)
    assert true_norm(model) == pytest.approx(0.01, rel=3e-3)


@pytest.mark.parametrize("unscales", [False, True])
def test_a_clip_of_scaled_gradients_is_pointed_out(watched, caplog, unscales):
    (model, optimizer, monitor), scaler = watched(), torch.amp.GradScaler("cpu")
    scaler.scale(loss_of(model)).backward()
    if unscales:
        scaler.unscale_(optimizer)
    monitor.clip_grad_norm_(1.0)
    scaler.step(optimizer)
    assert caplog.text.count("Unscale them first") == (not unscales)


def test_a_broken_capture_does_not_stop_the_clip(watched, monkeypatch):
    model, _, monitor = watched()
    loss_of(model).backward()
    with monkeypatch.context() as broken:
        broken.setattr(Parameters, "locate_gradients", None)
        monitor.clip_grad_norm_(0.1)
    assert true_norm(model) == pytest.approx(0.1, rel=1e-5)
    assert gradvitals.log.caught.pop()
    gradvitals.log.caught.clear()


def test_wrong_arguments_and_a_nan_that_must_not_be_are_named(watched, outcome):
    model, _, monitor = watched()
    (loss_of(model) * math.nan).backward()
    with pytest.raises(TypeError, match="got generator; pass the parameters as `parameters=`"):
        monitor.clip_grad_norm_(model.parameters(), 1.0)
    with pytest.raises(ValueError, match="0 or more, got -1"):
        monitor.clip_grad_norm_(-1)
    with pytest.raises(ValueError, match="'adaptive' needs norm_type=2"):
        monitor.clip_grad_norm_("adaptive", 1)
    with pytest.raises(RuntimeError, match="norm is nan"):
        monitor.clip_grad_norm_(1.0, error_if_nonfinite=True)
    assert told(outcome(monitor), "kind") == [("non_finite",)]
