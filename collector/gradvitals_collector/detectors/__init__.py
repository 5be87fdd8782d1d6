"""The registry. To add a detector, write its file and list it here."""

from gradvitals_collector.detectors.base import Detector
from gradvitals_collector.detectors.identity_mismatch import IdentityMismatch
from gradvitals_collector.detectors.loss_scale_collapse import LossScaleCollapse
from gradvitals_collector.detectors.monitoring_gap import MonitoringGap
from gradvitals_collector.detectors.non_finite import NonFinite
from gradvitals_collector.detectors.replica_mismatch import ReplicaMismatch
from gradvitals_collector.detectors.suspect_rank import SuspectRank
from gradvitals_collector.detectors.tensor_conflict import TensorConflict

DETECTORS: tuple[type[Detector], ...] = (
    NonFinite,
    LossScaleCollapse,
    ReplicaMismatch,
    TensorConflict,
    IdentityMismatch,
    SuspectRank,
    MonitoringGap,
)
