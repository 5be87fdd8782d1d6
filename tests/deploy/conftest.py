import pytest

from gradvitals_collector.init_deploy import init_deploy


@pytest.fixture(scope="session")
def deployed(tmp_path_factory):
    init_deploy(folder := tmp_path_factory.mktemp("deployed"))
    return folder
