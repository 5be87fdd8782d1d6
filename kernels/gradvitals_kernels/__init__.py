"""Numbers in, numbers out: scans, the verifier, rolling statistics and `GradientMonitor`."""

from gradvitals_kernels.callbacks import Callback, CallbackList, TrainingState
from gradvitals_kernels.monitor import GradientMonitor, GradientSummary
from gradvitals_kernels.spans import UnsupportedArrayError
from gradvitals_kernels.statistics import GradientStatistics
from gradvitals_kernels.summary import Summaries, TensorSummary, summarize
from gradvitals_kernels.verifier import (
    GradientError,
    GradientVerifier,
    NonFiniteError,
    OutlierError,
    ShapeMismatchError,
)

__all__ = [
    "Callback",
    "CallbackList",
    "GradientError",
    "GradientMonitor",
    "GradientStatistics",
    "GradientSummary",
    "GradientVerifier",
    "NonFiniteError",
    "OutlierError",
    "ShapeMismatchError",
    "Summaries",
    "TensorSummary",
    "TrainingState",
    "UnsupportedArrayError",
    "summarize",
]
