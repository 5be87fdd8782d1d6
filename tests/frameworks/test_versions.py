import importlib
import sys

import pytest

PACKAGES = {"transformers": ["transformers"], "lightning": ["lightning.pytorch", "pytorch_lightning"]}


@pytest.fixture(params=PACKAGES)
def framework(request):
    return request.param


def load(framework):
    """Runs the module again, and leaves the one that other tests have imported."""
    spec = importlib.util.find_spec(f"gradvitals.integrations.{framework}")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def claim(monkeypatch, framework, version):
    for name in PACKAGES[framework]:
        monkeypatch.setattr(importlib.import_module(name), "__version__", version)


def test_a_missing_framework_is_one_line(monkeypatch, framework):
    for name in PACKAGES[framework]:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=rf"^this integration of .*cannot import.*: pip install '{framework}>=.*'$"):
        load(framework)


def test_an_old_release_is_one_line(monkeypatch, framework):
    claim(monkeypatch, framework, "1.10.0rc1")
    with pytest.raises(ImportError, match=rf"^this integration of .*found {framework} 1\.10\.0rc1: pip.*$"):
        load(framework)


def test_a_later_major_release_gets_a_warning(monkeypatch, framework, caplog):
    claim(monkeypatch, framework, "10.0.0")
    assert load(framework).GradvitalsCallback().monitor is None
    assert f"{framework} 10.0.0 is newer than" in caplog.text


def test_either_name_of_lightning_is_enough(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightning.pytorch", None)
    assert issubclass(load("lightning").GradvitalsCallback, importlib.import_module("pytorch_lightning").Callback)
