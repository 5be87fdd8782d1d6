"""Works out where forward first went bad, from the outputs of the last few modules. It runs only once one is bad."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from gradvitals.pytorch.grading import grade, is_mask, tensors_in
from gradvitals.pytorch.internals import version_of
from gradvitals.pytorch.taps import Tap
from gradvitals_kernels.formats import FINITE, HAS_INF
from gradvitals_protocol.messages import Clue, Origin
from gradvitals_protocol.text import common_module

_MASKED = ("attention", "attn", "softmax")
Weak = Callable[[], Any]
# A module's tap, when it began and ended, its output and that output's version, whether the sentinel could vouch for
# that output, and its first input. A plain tuple, since one is made for every call.
Call = tuple[Tap, int, int, Weak | None, int, bool, Weak | None]


def is_bad(tap: Tap, output: Any, found: int) -> bool:
    return found > tap.harmless_grade and (output.dtype is torch.float16 or not is_mask(output, found))


def has_bad_input(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    graded = ((tensor, grade(tensor)) for tensor in tensors_in([args, kwargs], 4))
    return any(found and not (i and is_mask(tensor, found)) for i, (tensor, found) in enumerate(graded))


class Suspect(NamedTuple):
    """Of the first call whose output is bad."""

    has_bad_input: bool  # or may have
    is_scalar: bool
    overflowed: bool
    has_bad_weights: bool


def trace_back(trail: Sequence[Call], bad_input: bool | None) -> tuple[Origin, Tap | None]:
    """The origin, and the first module with a bad output. That of the last call is bad, unless `bad_input` is None:
    then it is the loss, which follows them all.
    """
    states = [_is_clean(call) for call in trail]
    if False not in states:
        return place(trail, states, None), None
    tap, _, _, output, _, _, fed = trail[first := states.index(False)]
    if first < len(trail) - 1 or bad_input is None:
        bad_input = (given := fed and fed()) is None or grade(given) != FINITE
    tensor, module = output and output(), tap.module()
    assert tensor is not None
    overflowed = tensor.dtype is torch.float16 and grade(tensor) == HAS_INF
    is_alone = not (bad_input or _ran_others(trail, first))
    bad_weights = is_alone and module is not None and any(map(grade, module.parameters()))
    return place(trail, states, Suspect(bad_input, tensor.numel() == 1, overflowed, bad_weights)), tap


def place(trail: Sequence[tuple[Any, ...]], states: Sequence[bool | None], suspect: Suspect | None) -> Origin:
    """Each call begins as a `Call` does, and its state says whether its output was clean. No suspect: none was bad."""
    first = len(trail) if suspect is None else states.index(False)
    clean = next((i for i in reversed(range(first)) if states[i]), -1)
    after = trail[clean][0].name if clean >= 0 else None
    unknown = [call[0].name for call in trail[clean + 1 : first]]
    if suspect is None:
        return Origin("forward", next(filter(None, unknown), None), after, clue=Clue.LOSS)
    tap: Tap = trail[first][0]
    if _ran_others(trail, first):
        if not unknown and suspect.is_scalar and not tap.name:
            return Origin("forward", None, after, clue=Clue.LOSS)
        origin = Origin("forward", next(iter(unknown), tap.name) or None, after, tap.name)
    elif suspect.has_bad_input:
        where = unknown[0] if unknown else (after and common_module([after, tap.name])) or tap.name
        origin = Origin("forward", where or None, after, tap.name, Clue.INPUT if not first else None)
    else:
        origin = Origin("forward", tap.name or None, clue=Clue.WEIGHTS if suspect.has_bad_weights else None)
    names = f"{type(tap.module()).__name__} {origin.where}".lower()
    if origin.clue is None and suspect.overflowed:
        origin.clue = Clue.OVERFLOW
    elif origin.clue is None and any(word in names for word in _MASKED):
        origin.clue = Clue.ATTENTION
    return origin


def _ran_others(trail: Sequence[tuple[Any, ...]], index: int) -> bool:
    return bool(index and trail[index - 1][2] > trail[index][1])


def check_model_input(origin: Origin, fed: object, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """For an origin found during the model's call with these arguments. `fed` went into the module that showed it.

    A bad argument is not enough, since a model may fill in missing values.
    """
    if origin.before is None:
        return
    if (origin.after is None or any(fed is one for one in tensors_in([args, kwargs], 4))) and has_bad_input(
        args, kwargs
    ):
        origin.clue = Clue.INPUT
    elif origin.clue is Clue.INPUT:  # the model's own code came before its first module
        origin.clue = None


def _is_clean(call: Call) -> bool | None:
    """None if the output is gone or has been changed since, and the sentinel saw too little of it."""
    tap, _, _, reference, version, vouched, _ = call
    if (output := reference and reference()) is not None and version_of(output) == version:
        return not is_bad(tap, output, grade(output))
    return vouched or None
