import pytest
import torch

import gradvitals
from training import make_model


@pytest.fixture
def model():
    return make_model()


@pytest.fixture
def optimizer(model):
    return torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, nesterov=True, foreach=True)


@pytest.fixture(params=["summary", "raw"])
def watch(request, collector, run):
    monitors = []

    def attach(model, optimizer, **options):
        monitors.append(
            gradvitals.attach(model, optimizer, run, endpoint=collector.endpoint, payload=request.param, **options)
        )
        return monitors[-1]

    yield attach
    for monitor in monitors:
        monitor.close()


@pytest.fixture
def outcome(collector):
    def report(monitor, norms=None):
        monitor.close()
        found = collector.report(monitor.run)
        if norms is not None:
            assert found["statistics"]["norm_history"] == pytest.approx(norms, rel=1e-6)
        return found

    return report
