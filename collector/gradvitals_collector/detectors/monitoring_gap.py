from collections.abc import Iterator

import numpy as np

from gradvitals_collector.detectors.base import Finding, RunView, common_place
from gradvitals_collector.gather import name_ranks
from gradvitals_collector.merge import MergedStep
from gradvitals_protocol.incidents import Kind, Severity
from gradvitals_protocol.messages import Notice
from gradvitals_protocol.text import counted, topic_of

_GAP = Kind.MONITORING_GAP


class MonitoringGap:
    """Part of a step could not be seen: a rank is absent, a gradient is unreadable, or a shard is. No warm-up.

    An absent rank is only info where its replicas give the figures, as when a DDP script attaches on rank 0 alone.
    """

    def check(self, step: MergedStep, run: RunView) -> Iterator[Finding]:
        number = step.facts.step
        for part in step.parts.values():
            if part.sample is not None and (because := part.sample.unseen_because):
                text = f"the outputs of some modules are not observed: {because}. Their gradients are still checked."
                yield Finding(_GAP, Severity.INFO, number, text, cause="outputs")
                break
        if not step.is_incomplete:
            return
        if step.absent_ranks:
            yield _absent_ranks(step, run)
        elif names := [step.names[i] for i in np.flatnonzero(step.short & ~step.unobserved)]:
            text = (
                f"the figures of {counted(len(names), 'gradient')} and the global norm are unknown, starting with "
                f"{names[0]}: a shard is on no rank of this run, or ranks hold too much of a sum still to be made."
            )
            yield Finding(_GAP, Severity.WARNING, number, text, common_place(names), cause="short")
        if names := [step.names[i] for i in np.flatnonzero(step.unobserved)]:
            reasons = (part.facts.unobserved_because for part in step.parts.values())
            outcome = "The global norm is unknown" if step.total is None else "The figures cover the rest"
            text = (
                f"{counted(len(names), 'gradient')} could not be read, starting with {names[0]}: "
                f"{next(filter(None, reasons), 'no reason was given')}. {outcome}."
            )
            yield Finding(_GAP, Severity.WARNING, number, text, common_place(names), cause="unobserved")


def _absent_ranks(step: MergedStep, run: RunView) -> Finding:
    late = sorted(run.ranks.keys() - step.parts.keys())
    unmet = step.absent_ranks - len(late)
    who = [f"nothing came from {name_ranks(late, run.ranks)}"] if late else []
    who += [f"{counted(unmet, 'rank')} never connected"] if unmet else []
    unknown = step.total is None
    outcome = "its global norm is unknown" if unknown else "its figures come from the other replicas"
    text = f"{' and '.join(who)}, so this step is incomplete and {outcome}."
    rank = late[0] if len(late) == step.absent_ranks == 1 else None
    return Finding(_GAP, Severity.WARNING if unknown else Severity.INFO, step.facts.step, text, rank=rank, cause="rank")


def lost_steps(count: int, rank: int, step: int) -> Finding:
    text = f"{counted(count, 'step')} of rank {rank} never arrived, and went unchecked; the training log says why."
    return Finding(_GAP, Severity.WARNING, step, text, rank=rank, cause="lost")


def thin_steps(step: int) -> Finding:
    text = "a full outbox kept only the totals of some steps, so their parameters were not checked one by one."
    return Finding(_GAP, Severity.INFO, step, text, cause="thin")


def lost_history(step: int, because: str) -> Finding:
    return Finding(_GAP, Severity.WARNING, step, f"{because} The collector's log has the details.", cause="history")


def failing_store(step: int, because: str) -> Finding:
    text = (
        f"the collector cannot write to its store: {because}. It goes on checking, and the agents keep what they can, "
        "but a crash of the collector now would lose steps."
    )
    return Finding(_GAP, Severity.WARNING, step, text, cause="store", is_timed=True)


def unseen_steps(notice: Notice, rank: int) -> Finding:
    return Finding(_GAP, Severity.WARNING, notice.step, notice.text, rank=rank, cause=topic_of(notice.text))
