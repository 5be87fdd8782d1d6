"""What is lost when this torch lacks a function that the agent wraps, and whether the job needs it.

The job starts all the same. A `monitoring_gap` opens only once the job is seen to use what the hook is for.
"""

from typing import NamedTuple

import torch

from gradvitals.pytorch import internals
from gradvitals.pytorch.parameters import Parameters
from gradvitals.stream import Stream


class _Need(NamedTuple):
    features: set[str]  # the hook is needed by a job that uses all of these
    consequence: str


_UNCHECKED = "the steps go unchecked"
_AFTER_THE_CLIP = "the figures may be from after the clip"
_STILL_SCALED = "the figures may still be multiplied by the loss scale, and skipped steps may go unseen"
_NO_RANK = "the rank that made a NaN may not be named"
_NO_STAGE_END = "the loss may be unknown, and the figures may be from after a clip by hand"

# By the kind of hook. Those that are left out cost no check of the gradients.
_NEEDS = {
    "backward": _Need(set(), "the loss is unknown, and the figures may be from after a clip by hand"),
    "clip by norm": _Need({"edit"}, _AFTER_THE_CLIP),
    "clip by value": _Need({"edit"}, _AFTER_THE_CLIP),
    "unscale": _Need({"scaler"}, _STILL_SCALED),
    "scaler step": _Need({"scaler"}, _STILL_SCALED),
    "DDP forward": _Need({"DDP"}, _NO_RANK),
    "DDP finalize": _Need({"DDP finalized by hand"}, _AFTER_THE_CLIP),
    "joined": _Need({"join"}, _UNCHECKED),  # the ranks would count their steps differently, and seem to disagree
    "FSDP1 clip": _Need({"FSDP1", "edit"}, _AFTER_THE_CLIP),
    "FSDP1 unscale": _Need({"FSDP1", "scaler"}, _STILL_SCALED),
    "FSDP1 backward": _Need({"FSDP1"}, _NO_RANK),
    "FSDP2 backward": _Need({"FSDP2"}, "the loss may be unknown"),
    "FSDP2 reduce": _Need({"FSDP2"}, _NO_RANK),
    "FSDP2 finalize": _Need({"FSDP2"}, _AFTER_THE_CLIP),
    "stage forward": _Need({"pipeline"}, "the first step may be misread"),
    "stage loss": _Need({"pipeline"}, "the loss is unknown"),
    "stage done": _Need({"pipeline"}, _NO_STAGE_END),
    "stage reduced": _Need({"pipeline", "FSDP2"}, _NO_STAGE_END),
}


def lacks(target: str) -> str:
    return f"torch {torch.__version__} has no {target.replace(':', '.')}"


def cannot_read(what: str, error: AttributeError) -> str:
    return f"{what} cannot be read on torch {torch.__version__} ({error})"


def report_unchecked(stream: Stream, because: str) -> None:
    _report(stream, because, _UNCHECKED)


def report_unread(stream: Stream, error: AttributeError) -> None:
    _report(stream, cannot_read("a part of the job", error), "the loss, or the rank that made a NaN, may be unknown")


def report_needed(
    missing: dict[str, str], stream: Stream, parameters: Parameters, *, edits: bool, scales: bool
) -> bool:
    """Opens a gap for a missing hook that this job needs. Returns whether its steps must go unreported."""
    in_use = _features(parameters) | {name for name, is_used in (("edit", edits), ("scaler", scales)) if is_used}
    needs = {target: _NEEDS[kind] for target, kind in missing.items() if kind in _NEEDS}
    lost = {need.consequence: target for target, need in needs.items() if need.features <= in_use}
    if _UNCHECKED in lost:
        report_unchecked(stream, lacks(lost[_UNCHECKED]))
        return True
    for consequence, target in lost.items():
        _report(stream, lacks(target), consequence)
    return False


def _report(stream: Stream, because: str, consequence: str) -> None:
    stream.give_notice(f"{because}, so {consequence}. Training is unharmed. Upgrade gradvitals.")


def _features(parameters: Parameters) -> set[str]:
    ddps = [ddp for reference in parameters.ddps if (ddp := reference()) is not None]
    is_used = {
        "DDP": bool(ddps),
        "DDP finalized by hand": any(map(internals.is_finalized_by_hand, ddps)),
        "join": any(map(internals.is_joined, ddps)),
        "FSDP1": parameters.clippable is None,
        "FSDP2": parameters.has_fsdp2,
        "pipeline": parameters.is_staged,
    }
    return {name for name, value in is_used.items() if value}
