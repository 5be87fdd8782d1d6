"""The registry. To add a detector, write its file and list it here: see docs/detectors.md."""

from gradvitals_collector.detectors.base import Detector, Watch
from gradvitals_collector.detectors.blow_up import BlowUp
from gradvitals_collector.detectors.dead_units import DeadUnits
from gradvitals_collector.detectors.identity_mismatch import IdentityMismatch
from gradvitals_collector.detectors.loss_scale_collapse import LossScaleCollapse
from gradvitals_collector.detectors.monitoring_gap import MonitoringGap
from gradvitals_collector.detectors.no_progress import NoProgress
from gradvitals_collector.detectors.non_finite import NonFinite
from gradvitals_collector.detectors.not_optimized import NotOptimized
from gradvitals_collector.detectors.rank_silent import RankSilent
from gradvitals_collector.detectors.replica_mismatch import ReplicaMismatch
from gradvitals_collector.detectors.run_stalled import RunStalled
from gradvitals_collector.detectors.saturation import Saturation
from gradvitals_collector.detectors.setback import Setback
from gradvitals_collector.detectors.stale_gradients import StaleGradients
from gradvitals_collector.detectors.suspect_rank import SuspectRank
from gradvitals_collector.detectors.tensor_conflict import TensorConflict
from gradvitals_collector.detectors.weak_gradients import WeakGradients

DETECTORS: tuple[type[Detector], ...] = (
    NonFinite,
    LossScaleCollapse,
    Saturation,
    DeadUnits,
    NotOptimized,
    WeakGradients,
    StaleGradients,
    BlowUp,
    NoProgress,
    Setback,
    ReplicaMismatch,
    TensorConflict,
    IdentityMismatch,
    SuspectRank,
    MonitoringGap,
)
# These read what each rank said. A recording holds only the merged figures, so it keeps their findings instead.
READ_RANKS = frozenset({NotOptimized, ReplicaMismatch, TensorConflict, IdentityMismatch, SuspectRank, MonitoringGap})
WATCHES: tuple[Watch, ...] = (RankSilent(), RunStalled())
