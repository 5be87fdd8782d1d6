import sys
from pathlib import Path

import pytest

from gradvitals.link import Link
from gradvitals.stream import Stream

sys.path.insert(0, str(Path(__file__).parent))  # for the two modules of models, which scripts import too


@pytest.fixture
def options(collector, run):
    return {"run": run, "endpoint": collector.endpoint}


@pytest.fixture
def reported(collector, run):
    """The run's report, once its norms are seen to be the framework's own, which are sums in float32."""

    def report(norms=None, name=run):
        found = collector.report(name)
        if norms is not None:
            assert found["statistics"]["norm_history"] == pytest.approx(norms, rel=1e-5)
        return found

    return report


@pytest.fixture(params=["prompt", "late"])
def verdicts(request, monkeypatch):
    """When they are late, a NaN shows only to a caller that waits for the device, and no alert comes in time."""
    if request.param == "late":
        has_applied_nan = Stream.has_applied_nan
        monkeypatch.setattr(Stream, "has_applied_nan", lambda self, *, wait: wait and has_applied_nan(self, wait=True))
        monkeypatch.setattr(Link, "_announce", lambda self, alert: None)
    return request.param
