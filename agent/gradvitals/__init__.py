"""Checks every gradient of every training step. Names load on first use, so importing this costs next to nothing."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradvitals.agent import Agent as Agent
    from gradvitals.pytorch.monitor import Monitor as Monitor
    from gradvitals.pytorch.monitor import attach as attach
    from gradvitals.pytorch.trace import Trace as Trace
    from gradvitals_kernels import Callback as Callback
    from gradvitals_kernels import CallbackList as CallbackList
    from gradvitals_kernels import GradientError as GradientError
    from gradvitals_kernels import GradientMonitor as GradientMonitor
    from gradvitals_kernels import GradientStatistics as GradientStatistics
    from gradvitals_kernels import GradientSummary as GradientSummary
    from gradvitals_kernels import GradientVerifier as GradientVerifier
    from gradvitals_kernels import NonFiniteError as NonFiniteError
    from gradvitals_kernels import OutlierError as OutlierError
    from gradvitals_kernels import ShapeMismatchError as ShapeMismatchError
    from gradvitals_kernels import TrainingState as TrainingState
    from gradvitals_protocol.audit import ParamIdentity as ParamIdentity
    from gradvitals_protocol.audit import RuntimeAudit as RuntimeAudit
    from gradvitals_protocol.incidents import Incident as Incident

_EXPORTS = {
    "gradvitals.agent": "Agent",
    "gradvitals.pytorch.monitor": "Monitor attach",
    "gradvitals.pytorch.trace": "Trace",
    "gradvitals_kernels": (
        "Callback CallbackList GradientError GradientMonitor GradientStatistics GradientSummary GradientVerifier "
        "NonFiniteError OutlierError ShapeMismatchError TrainingState"
    ),
    "gradvitals_protocol.audit": "ParamIdentity RuntimeAudit",
    "gradvitals_protocol.incidents": "Incident",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'gradvitals' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted(_HOMES)
