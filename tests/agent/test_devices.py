"""Training on an accelerator: the same reports, and the loop never waits."""

import math
import time
import weakref
from contextlib import contextmanager

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

import gradvitals
from accelerator import DEVICES, using
from gradvitals import backlog
from gradvitals_kernels import later
from gradvitals_kernels.devices import scans
from processes import eventually
from training import loss_of, make_model, scale_data, train, true_norm, weight_bytes
from wire import told


@pytest.fixture(params=DEVICES)
def device(request):
    with using(request.param) as chosen:
        yield chosen
        assert not getattr(chosen, "waits", None)


@pytest.fixture
def simulated():
    with using("simulated") as chosen:
        yield chosen


@pytest.fixture
def watch(collector, run):
    monitors = []

    def attach(model, optimizer=None, **options):
        optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.01)
        monitors.append(gradvitals.attach(model, optimizer, run, endpoint=collector.endpoint, **options))
        return monitors[-1], optimizer

    yield attach
    for monitor in monitors:
        monitor.close()


@contextmanager
def no_sync(device):
    """On the stand-in, the fixture checks that too."""
    if device is torch.cuda:
        device.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device is torch.cuda:
            device.set_sync_debug_mode("default")


def mixed_precision_loop(model, optimizer, steps, note=lambda **facts: None):
    """It reads nothing back, and its step 3 overflows. Returns each step's norm and loss, still on the device."""
    kind = next(model.parameters()).device.type
    scaler, truths = torch.amp.GradScaler(kind, init_scale=2.0**8), []
    torch.manual_seed(1)
    for step in range(steps):
        optimizer.zero_grad()
        losses = []
        for _ in range(2):
            with torch.autocast(kind, torch.float16):
                losses.append(loss_of(model) * (1e30 if step == 3 else 0.5))
            scaler.scale(losses[-1]).backward()
        scaler.unscale_(optimizer)
        norm = torch.cat([p.grad.flatten() for p in model.parameters()]).double().norm()
        truths.append(torch.stack([norm, sum(losses).detach().double()]))
        clip_grad_norm_(model.parameters(), 0.5)
        note(batch=torch.full([], step))
        scaler.step(optimizer)
        scaler.update()
    return torch.stack(truths)


def test_every_figure_is_right_with_no_wait_and_the_same_weights(device, watch, outcome, collector):
    def made():
        model = make_model()
        return model, torch.optim.AdamW(model.parameters(), torch.tensor(2.0**-7), fused=True)

    bare, (model, optimizer) = made(), made()
    mixed_precision_loop(*bare, 25)
    monitor, _ = watch(model, optimizer)
    with no_sync(device):
        truths = mixed_precision_loop(model, optimizer, 25, monitor.note)
    norms, losses = truths.t().tolist()
    report = outcome(monitor, norms[:3] + norms[4:])
    assert told(report, "kind", "severity", "step") == [("non_finite", "info", 3)]
    assert report["statistics"]["clip_count"] == sum(0.5 < norm < math.inf for norm in norms) > 0
    assert report["last_step"]["loss"] == pytest.approx(losses[-1], rel=1e-6)
    assert report["last_step"]["batch"] == "24"
    metrics = collector.metrics(monitor.run)
    assert (metrics["skipped_steps_total"], metrics["loss_scale"], metrics["learning_rate"]) == (1, 2**7, 2**-7)
    assert report["activations"]["1"]["pinned_share"] is not None
    assert len(report["update_ratios"]) == 6
    assert weight_bytes(model.cpu()) == weight_bytes(bare[0].cpu())


def test_activations_and_updates_read_as_they_do_in_host_memory(collector, run):
    def report(name):
        torch.manual_seed(0)
        layers = [torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.Conv2d(8, 64, 3), torch.nn.Tanh()]
        model = torch.nn.Sequential(*layers, torch.nn.Softmax(1)).to(memory_format=torch.channels_last)
        torch.nn.init.constant_(model[0].bias[:3], -99)
        torch.nn.init.normal_(model[2].weight)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with gradvitals.attach(model, optimizer, name, endpoint=collector.endpoint):
            for _ in range(21):
                optimizer.zero_grad()
                model(torch.randn(4, 3, 9, 9)).square().sum().backward()
                optimizer.step()
        return collector.report(name)

    near = report(f"{run}-host")
    with using("simulated"):
        far = report(run)
    assert (near["activations"]["1"]["dead_share"], near["activations"]["3"]["pinned_share"] > 0.1) == (3 / 8, True)
    assert far["update_ratios"] == near["update_ratios"]
    for part in ("activations", "parameters"):
        found, expected = (
            {(a, b): x for a in one[part] for b, x in one[part][a].items() if type(x) is float} for one in (far, near)
        )
        assert found == pytest.approx(expected, rel=1e-6)


def test_the_sender_delivers_a_step_that_no_other_follows(device, watch, collector):
    monitor, optimizer = watch(model := make_model())
    (loss_of(model) * math.nan).backward()
    optimizer.step()
    device.synchronize()
    eventually(lambda: told(collector.report(monitor.run), "kind", "severity") == [("non_finite", "critical")])


def test_no_gradient_or_output_is_kept_while_its_figures_travel(device, watch):
    _, optimizer = watch(model := make_model())
    kept = []
    model[0].register_forward_hook(lambda *call: kept.append(weakref.ref(call[2].untyped_storage())))
    loss_of(model).backward()
    clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    kept += [weakref.ref(p.grad.untyped_storage()) for p in model.parameters()]
    optimizer.zero_grad()
    assert [reference() for reference in kept] == [None] * 7


@pytest.mark.parametrize("set_to_none", [False, True])
def test_a_batch_that_is_thrown_away_is_not_in_the_loss(device, watch, outcome, set_to_none):
    monitor, optimizer = watch(model := make_model())
    for _ in range(3):
        (loss_of(model) * 100).backward()
        optimizer.zero_grad(set_to_none)
        (loss := loss_of(model)).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none)
    report = outcome(monitor)
    assert (report["incidents"], report["last_step"]["loss"]) == ([], pytest.approx(loss.item()))


def test_a_clip_by_hand_that_begins_late_is_marked_and_then_read_before(device, watch, outcome, collector):
    monitor, optimizer = watch(model := make_model())
    norms = train(model, optimizer, 40, lambda step: step >= 30 and scale_data(model, 0.5))
    history = outcome(monitor)["statistics"]["norm_history"]
    halved = [step for step in range(40) if history[step] != pytest.approx(norms[step], rel=1e-6)]
    assert halved in ([], [30], [30, 31])  # step 30 may be one of those that are read twice anyway
    assert collector.metrics(monitor.run)["edited_steps_total"] == len(halved)


def test_an_inf_that_a_clip_by_value_removes_does_not_page(device, watch, outcome):
    def clip(step):
        model[2].weight.grad[0, 0] = math.inf if step == 6 else 0
        torch.nn.utils.clip_grad_value_(model.parameters(), 1e3)

    monitor, optimizer = watch(model := make_model())
    train(model, optimizer, 8, clip)
    assert told(outcome(monitor), "severity", "step") == [("info", 6)]


def test_a_nan_that_the_loop_removes_through_data_after_the_clip_does_not_page(device, watch, outcome):
    monitor, optimizer = watch(model := make_model())
    for step in range(9):
        optimizer.zero_grad()
        (loss_of(model) * (math.nan if step == 6 else 1)).backward()
        clip_grad_norm_(model.parameters(), 1.0)
        for parameter in model.parameters():
            parameter.grad.data.nan_to_num_(0)
        optimizer.step()
    assert told(outcome(monitor), "severity", "step") == [("info", 6)]


def test_a_nan_in_a_large_gradient_is_given_no_count_that_is_not_known(device, watch, outcome):
    monitor, optimizer = watch(model := make_model(width=1300))
    loss_of(model).backward()
    model[2].weight.grad[7, 7] = math.nan
    optimizer.step()
    [(message,)] = told(outcome(monitor), "message")
    assert f"in 2.weight ({'1 NaN' if scans._fused else 'NaN in some'} of 1,690,000 values)" in message


def test_a_signals_handler_may_close_in_the_middle_of_collecting(simulated, watch, collector):
    monitor, optimizer = watch(model := make_model())
    train(model, optimizer, 2)
    with later._transit.lock:
        time.sleep(0.1)  # the sender comes to want it
        monitor.close()
    assert (collector.report(monitor.run)["step"], monitor.audit().is_clean()) == (1, True)


@pytest.mark.parametrize("set_to_none", [False, True])
def test_a_loop_that_quietly_skips_nan_after_nan_pages(device, watch, outcome, collector, set_to_none):
    monitor, optimizer = watch(model := make_model())
    for step in range(30):
        optimizer.zero_grad(set_to_none)
        (loss_of(model) * (math.nan if 5 <= step < 25 else 1)).backward()
        if math.isfinite(true_norm(model)):
            optimizer.step()
    assert told(outcome(monitor), "severity", "step") == [("info", 5), ("critical", 5)]
    assert collector.metrics(monitor.run)["skipped_steps_total"] == 20


@pytest.mark.parametrize(("factor", "incidents"), [(1, []), (math.nan, [("info", 1)])])
def test_a_job_that_stops_before_its_update_reports_only_a_nan(device, watch, outcome, factor, incidents):
    monitor, optimizer = watch(model := make_model())
    train(model, optimizer, 1)
    (loss_of(model) * factor).backward()
    report = outcome(monitor)
    assert (told(report, "severity", "step"), report["step"]) == (incidents, len(incidents))


def test_updates_by_an_optimizer_that_is_not_watched_open_a_gap(device, watch, outcome):
    monitor, _optimizer = watch(model := make_model())
    train(model, torch.optim.SGD(model.parameters(), 0.01), 20)
    assert told(outcome(monitor), "kind") == [("monitoring_gap",)]


def test_publish_takes_tensors_on_a_device_and_beside_them_arrays(device, collector, run):
    gradient, pinned, loss = torch.full([4], 2.0), torch.full([8, 8], 1.0), torch.tensor(0.25)
    with gradvitals.Agent(run, endpoint=collector.endpoint, payload="raw") as agent, no_sync(device):
        gradients = {"a": gradient, "b": torch.full([1], 3.0, device="cpu").numpy(), "c": None}
        agent.publish(0, gradients, loss=loss, activations={"gate.tanh": pinned})
        gradient.zero_(), loss.zero_(), pinned.zero_()
    report = collector.report(run)
    assert (report["statistics"]["current_norm"], report["last_step"]["loss"]) == (5, 0.25)
    assert report["activations"]["gate.tanh"]["pinned_share"] == 1


def test_gradients_that_are_offloaded_go_with_a_loss_on_the_device(simulated, watch, outcome):
    monitor, optimizer = watch(model := make_model())
    (loss := loss_of(model)).backward()
    simulated.on_host.update(p.grad.data_ptr() for p in model[2:].parameters())
    optimizer.step()
    assert outcome(monitor, [true_norm(model)])["last_step"]["loss"] == pytest.approx(loss.item())


def test_a_device_that_hangs_holds_nothing_up_and_its_steps_count_as_lost(simulated, watch, collector, monkeypatch):
    monkeypatch.setattr(backlog, "_MOST_STEPS", 4)
    monitor, optimizer = watch(model := make_model())
    train(model, optimizer, 2)
    assert monitor.audit(60).is_clean()
    simulated.has_hung = True
    train(model, optimizer, 10)
    assert not monitor.audit(0.1).is_clean()
    monitor.close(4)
    assert eventually(lambda: collector.metrics(monitor.run)["dropped_steps_total"]) == 10
    assert told(collector.report(monitor.run), "kind") == [("monitoring_gap",)]


def test_a_device_that_fails_is_named_once(simulated, watch, outcome, caplog):
    monitor, optimizer = watch(model := make_model())
    loss_of(model).backward()
    optimizer.step()
    simulated.fault = "CUDA error: an illegal memory access was encountered\nCompile with"
    assert told(outcome(monitor), "kind") == [("monitoring_gap",)]
    assert caplog.text.count("cpu failed: CUDA error: an illegal memory access was encountered") == 1


def test_a_capture_is_left_alone_and_a_captured_step_opens_a_gap(simulated, watch, outcome, monkeypatch):
    monitor, optimizer = watch(model := make_model())
    norms, recorded = train(model, optimizer, 10), simulated.recorded
    with monkeypatch.context() as capturing:
        capturing.setattr(torch.cuda, "_initialized", True)
        capturing.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        train(model, optimizer, 1, lambda step: (monitor.note(loss=torch.ones(1)), clip_grad_norm_(model[0].bias, 1)))
    assert simulated.recorded == recorded
    [incident] = outcome(monitor, norms)["incidents"]
    assert "captured in a CUDA graph" in incident["message"]


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["portable", "triton"])
class TestOnlyOnAGpu:
    def test_a_graph_is_captured_while_the_sender_collects(self, kernel, watch, outcome):
        with using(kernel):
            monitor, optimizer = watch(model := make_model())
            side, graph, inputs = torch.cuda.Stream(), torch.cuda.CUDAGraph(), torch.randn(32, 8)
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                norms = train(model, optimizer, 3)
                optimizer.zero_grad()
                graph.capture_begin()
                model(inputs).square().mean().backward()
                time.sleep(0.3)  # for several of the sender's ticks
                graph.capture_end()
            torch.cuda.synchronize()
            for _ in range(3):
                graph.replay()
                norms.append(true_norm(model))
                optimizer.step()
            assert outcome(monitor, norms)["incidents"] == []

    def test_a_slow_stream_of_the_loops_own_is_followed(self, kernel, watch, outcome):
        with using(kernel), torch.cuda.stream(torch.cuda.Stream()):
            monitor, optimizer = watch(model := make_model())
            loss_of(model).backward()
            torch.cuda._sleep(10**9)
            for parameter in model.parameters():
                parameter.grad = torch.ones_like(parameter)
            optimizer.step()
            outcome(monitor, [math.sqrt(sum(p.numel() for p in model.parameters()))])

    def test_it_takes_under_16_mb_of_the_device(self, kernel, watch):
        with using(kernel):
            _, optimizer = watch(model := make_model(width=8192))
            train(model, optimizer, 9)
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            optimizer.step(), optimizer.step()
            assert torch.cuda.max_memory_allocated() - before < 16e6
