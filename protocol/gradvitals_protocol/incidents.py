"""What a person hears about."""

from dataclasses import dataclass
from enum import StrEnum


class Kind(StrEnum):
    NON_FINITE = "non_finite"
    LOSS_SCALE_COLLAPSE = "loss_scale_collapse"
    LOSS_SPIKE = "loss_spike"
    EXPLODING_GRADIENTS = "exploding_gradients"
    NO_PROGRESS = "no_progress"
    VANISHING_GRADIENTS = "vanishing_gradients"
    MISSING_GRADIENTS = "missing_gradients"
    ZERO_GRADIENTS = "zero_gradients"
    SATURATION = "saturation"
    DEAD_UNITS = "dead_units"
    STALE_GRADIENTS = "stale_gradients"
    NOT_OPTIMIZED = "not_optimized"
    REPLICA_MISMATCH = "replica_mismatch"
    TENSOR_CONFLICT = "tensor_conflict"
    IDENTITY_MISMATCH = "identity_mismatch"
    SUSPECT_RANK = "suspect_rank"
    RANK_SILENT = "rank_silent"
    RUN_STALLED = "run_stalled"
    MONITORING_GAP = "monitoring_gap"


class Severity(StrEnum):
    """Critical pages, a warning waits for morning, and info is only recorded."""

    INFO = "info"
    WARNING = "warning"
    CRITICAL = "critical"

    def outranks(self, other: "Severity") -> bool:
        order = list(Severity)
        return order.index(self) > order.index(other)


@dataclass(frozen=True, kw_only=True)
class Incident:
    kind: str  # a `Kind`, or one that only a newer collector knows
    severity: Severity
    step: int  # the first bad step
    last_step: int
    where: str | None = None  # a parameter's name, or the path of the module that holds all that are affected
    rank: int | None = None
    phase: str | None = None  # "forward" or "backward"
    message: str
