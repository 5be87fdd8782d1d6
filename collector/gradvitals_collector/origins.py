"""Finds where a step's NaN was made. The agents see that for forward; for backward, the bad gradients show it."""

import re

import numpy as np

from gradvitals_collector.merge import MergedStep
from gradvitals_protocol.messages import Clue, Layout, Origin
from gradvitals_protocol.text import common_module

_STAGE = re.compile(r"stage(\d+)\b")


def reported_origin(step: MergedStep, blamed: list[int]) -> tuple[Origin, list[int]] | None:
    """With the ranks that saw it begin. Under tensor or pipeline parallelism, the others see it later."""
    loss_is_bad = step.facts.forward_finite is False
    seen = {
        rank: origin
        for rank, part in step.parts.items()
        if (origin := part.facts.origin) and (origin.clue is not Clue.LOSS or loss_is_bad or origin.operation)
    }
    seen = {rank: seen[rank] for rank in blamed if rank in seen} or seen
    if not seen:
        return None
    order = {rank: _order(origin, step.parts[rank].layout) for rank, origin in seen.items()}
    first = min(order.values())
    ranks = [rank for rank in seen if order[rank] == first]
    return seen[ranks[0]], ranks


def _order(origin: Origin, layout: Layout) -> tuple[bool, int, int]:
    modules = layout.outline.modules if layout.outline else []
    place = modules.index(origin.where) if origin.where in modules else len(modules)
    return origin.phase != "forward", _stage_of(origin.where or origin.after), place


def _stage_of(name: str | None) -> int:
    return int(found[1]) if (found := _STAGE.match(name or "")) else -1


def origin_in_backward(step: MergedStep) -> Origin | None:
    """A NaN spoils the gradients of the modules that ran before its source, and spares those that ran after."""
    bad = {step.names[i] for i in np.flatnonzero(step.non_finite)}
    if len(bad) < 2 or step.facts.edited:
        return None
    clean = {step.names[i] for i in np.flatnonzero(step.states >= 0)} - bad
    # Ranks that begin with the same parameter are taken for the same part of the model.
    layouts = {part.layout.names[0]: part.layout for part in step.parts.values() if part.layout.names}
    found = filter(None, (_after_last_bad(layout, bad, clean) for layout in layouts.values()))
    return max(found, key=lambda origin: _stage_of(origin.after), default=None)


def _after_last_bad(layout: Layout, bad: set[str], clean: set[str]) -> Origin | None:
    if (outline := layout.outline) is None:
        return None
    spoiled, spared = (
        {user for name, user in zip(layout.names, outline.users, strict=True) if name in names and user >= 0}
        for names in (bad, clean)
    )
    if not spoiled:
        return None
    last = max(spoiled)
    after = outline.modules[last]
    if len(spoiled) == 1 and min(spared, default=last) < last:  # it went no further than this module
        return Origin("backward", after or None)
    following = min((user for user in spared if user > last), default=None)
    between = next(filter(None, outline.modules[last + 1 : following]), None)
    if following is None:
        return Origin("backward", between, after, clue=Clue.LOSS)
    before = outline.modules[following]
    return Origin("backward", between or common_module([after, before]) or after, after, before)
