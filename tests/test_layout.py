import ast

import pytest

import gradvitals
from processes import ROOT

SHARED = {"gradvitals_kernels", "gradvitals_protocol"}
MAY_IMPORT = {
    "kernels": {"gradvitals_kernels"},
    "protocol": {"gradvitals_protocol"},
    "agent": {"gradvitals", *SHARED},
    "collector": {"gradvitals_collector", *SHARED},
}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_packages_import_only_what_lies_below_them(folder):
    modules = set()
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules |= {node.module} if isinstance(node, ast.ImportFrom) else {alias.name for alias in node.names}
    assert {module.split(".")[0] for module in modules if module.startswith("gradvitals")} == MAY_IMPORT[folder]


def test_every_lazy_name_exists():
    assert [name for name in dir(gradvitals) if getattr(gradvitals, name).__name__ != name] == []
