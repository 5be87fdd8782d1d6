from collections.abc import Iterator

import numpy as np

from gradvitals_collector.detectors.base import Finding, RunView, common_place
from gradvitals_collector.intake import count_of
from gradvitals_collector.merge import MergedStep
from gradvitals_protocol.incidents import Kind, Severity
from gradvitals_protocol.messages import UNOBSERVED
from gradvitals_protocol.text import counted


class MonitoringGap:
    """Part of a step could not be seen: a gradient is unreadable, or a rank is absent. No warm-up."""

    def check(self, step: MergedStep, run: RunView) -> Iterator[Finding]:
        if step.absent_ranks:
            text = f"{counted(step.absent_ranks, 'rank')} did not report this step, so its global norm is unknown."
            yield Finding(Kind.MONITORING_GAP, Severity.WARNING, step.facts.step, text)
        elif count_of(UNOBSERVED, step.states):
            names = [step.names[i] for i in np.flatnonzero(step.states == UNOBSERVED)]
            text = (
                f"{counted(len(names), 'gradient')} could not be read, starting with {names[0]}; the training log "
                "says why. The figures leave them out."
            )
            yield Finding(Kind.MONITORING_GAP, Severity.WARNING, step.facts.step, text, common_place(names))


def lost_steps(count: int, rank: int, step: int) -> Finding:
    text = f"{counted(count, 'step')} of rank {rank} never arrived, and went unchecked; the training log says why."
    return Finding(Kind.MONITORING_GAP, Severity.WARNING, step, text, rank=rank)
