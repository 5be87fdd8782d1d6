"""Real models that really fail give one incident at the right place, and healthy ones give none."""

import functools

import pytest
import torch

import gradvitals
from accelerator import DEVICES, using
from curves import alerts, verdict
from faults import FAULTS
from healthy import HEALTHY, PRETRAINED, fine_tune
from processes import get


@pytest.fixture
def incidents_of(collector, run):
    def train(make, steps, **options):
        torch.manual_seed(0)
        job = make()
        with gradvitals.attach(job.model, job.optimizer, run, endpoint=collector.endpoint, **options) as monitor:
            job.train(steps)
            return monitor.incidents(60)

    return train


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_fault_gives_its_one_incident_within_50_steps_and_again_in_replay(
    incidents_of, fault, collector, run, tmp_path
):
    incidents = incidents_of(fault.make, (fault.step or 0) + 50)
    [incident] = [one for one in incidents if one.severity in (fault.severity, "warning", "critical")]
    found = incident.kind, incident.severity, incident.where, incident.phase
    assert found == (fault.kind, fault.severity, fault.where, fault.phase), incident.message
    assert fault.step in (None, incident.step)
    assert fault.words in incident.message
    replayed = verdict(tmp_path, get(f"{collector.url}/api/recordings/{run}"))
    fields = "kind", "severity", "step", "where", "phase", "message"
    assert alerts(replayed, *fields) == alerts(collector.report(run), *fields)


ON_A_DEVICE = "masked_row deep_in_forward bad_input float16_overflow dead_relu pinned_tanh replaced".split()  # noqa: SIM905


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ON_A_DEVICE)
def test_a_fault_on_a_device_gives_the_same_incident(incidents_of, name, device):
    fault = FAULTS[name]
    with using(device):
        [incident] = [one for one in incidents_of(fault.make, (fault.step or 0) + 50) if one.severity != "info"]
    assert (incident.kind, incident.where, incident.phase) == (fault.kind, fault.where, fault.phase), incident.message


@pytest.mark.parametrize("name", ["dead_relu", "sigmoid_stack", "replaced", "pinned_tanh", "deep_in_forward"])
def test_a_fault_that_lasts_stays_one_incident(incidents_of, name):
    assert [incident.kind for incident in incidents_of(FAULTS[name].make, 200)] == [FAULTS[name].kind]


@pytest.mark.parametrize(
    ("name", "where", "words"),
    [
        ("root_of_zero", None, "SqrtBackward0 made it from a finite gradient, which saved result (32 values"),
        ("unselected_log", "body.0.act", "LogBackward0 made it from a finite gradient"),
        ("masked_row", "attention", "came out of the forward of SoftmaxBackward0"),
    ],
)
def test_a_trace_adds_the_operation(incidents_of, name, where, words):
    [incident] = incidents_of(FAULTS[name].make, 20, trace=True)
    assert (incident.phase, incident.where) == (FAULTS[name].phase, where)
    assert words in incident.message


def test_a_loss_that_overflows_now_and_then_shows_in_the_skip_rate(incidents_of, collector, run):
    def make():
        job = FAULTS["scale_collapse"].make()
        loss = job.loss
        job.loss = lambda step: loss(100 if step % 10 == 9 else 0)
        return job

    assert {incident.severity for incident in incidents_of(make, 100)} == {"info"}
    assert collector.report(run)["skip_rate"] == collector.metrics(run)["skipped_steps_ratio"] == 0.1


@pytest.mark.parametrize("make", HEALTHY)
def test_healthy_training_raises_nothing(incidents_of, make):
    assert [incident.message for incident in incidents_of(make, 300) if incident.severity != "info"] == []


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", PRETRAINED)
def test_a_fine_tune_raises_nothing(incidents_of, name):
    assert incidents_of(functools.partial(fine_tune, name), 200) == []
