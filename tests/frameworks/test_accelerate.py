"""test_transformers.py has Accelerate on two ranks, in the one launch that it makes."""

import math

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState

import gradvitals
from hugging_face import accelerate_loop
from training import make_model, weight_bytes
from wire import told


@pytest.fixture(autouse=True)
def fresh_state():
    """Accelerate keeps its settings for the life of the process."""
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def prepared(accelerator, **adam):
    model = make_model()
    return accelerator.prepare(model, torch.optim.AdamW(model.parameters(), **adam))


@pytest.mark.parametrize(
    "setup", [{}, {"gradient_accumulation_steps": 3}, {"mixed_precision": "bf16"}, {"dynamo_backend": "eager"}]
)
def test_prepared_objects_are_taken_as_they_are(options, reported, setup):
    accelerator = Accelerator(cpu=True, **setup)
    bare, optimizer = prepared(accelerator)
    accelerate_loop(accelerator, bare, optimizer, 4)
    model, optimizer = prepared(accelerator)
    with gradvitals.attach(model, optimizer, **options) as monitor:
        norms = accelerate_loop(accelerator, model, optimizer, 4)
    assert list(reported(norms)["parameters"]) == [name for name, _ in make_model().named_parameters()]
    assert weight_bytes(model) == weight_bytes(bare)
    monitor.assert_healthy()


@pytest.mark.parametrize("fused", [False, True])
def test_a_scalers_skips_are_seen_and_stop_nothing(options, reported, fused):
    accelerator = Accelerator(cpu=True)
    # Accelerate makes its own scaler only for an accelerator.
    accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler("cpu", init_scale=2.0**127), True
    accelerator.state._mixed_precision = "fp16"
    model, optimizer = prepared(accelerator, fused=fused)
    with gradvitals.attach(model, optimizer, **options, stop_on={"non_finite"}) as monitor:
        norms = accelerate_loop(accelerator, model, optimizer, 2)
        accelerator.scaler.update(2.0**8)
        norms += accelerate_loop(accelerator, model, optimizer, 3)
    assert [math.isfinite(norm) for norm in norms] == [False, False, True, True, True]
    report = reported(norms[2:])
    assert (report["step"], told(report, "kind", "severity")) == (4, [("non_finite", "info")])
    assert not monitor.should_stop()
