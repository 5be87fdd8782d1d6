"""The registry. To add a detector, write its file and list it here."""

from gradvitals_collector.detectors.base import Detector
from gradvitals_collector.detectors.loss_scale_collapse import LossScaleCollapse
from gradvitals_collector.detectors.monitoring_gap import MonitoringGap
from gradvitals_collector.detectors.non_finite import NonFinite

DETECTORS: tuple[type[Detector], ...] = (NonFinite, LossScaleCollapse, MonitoringGap)
