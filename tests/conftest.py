import os
import uuid

import pytest

from gradvitals import log
from processes import CollectorProcess

LAUNCHER_PREFIXES = ("GRADVITALS_", "SLURM_", "OMPI_", "TORCHELASTIC_", "MASTER_", "RANK", "WORLD_SIZE")


@pytest.fixture(autouse=True)
def no_swallowed_errors():
    log.caught.clear()
    yield
    assert not log.caught


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg"))
    for name in list(os.environ):
        if name.startswith(LAUNCHER_PREFIXES):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def collector(tmp_path_factory):
    """Shared by the tests that leave it running."""
    with CollectorProcess(tmp_path_factory.mktemp("collector")) as process:
        yield process
        assert "Traceback" not in process.log()


@pytest.fixture
def own_collector(tmp_path):
    with CollectorProcess(tmp_path / "collector") as process:
        yield process


@pytest.fixture
def run():
    return f"test-{uuid.uuid4().hex[:8]}"
