"""Puts an `Origin` into words."""

from gradvitals_protocol.messages import Clue, Origin

_ADVICE = {
    Clue.INPUT: "Check the batch and its preprocessing.",
    Clue.WEIGHTS: "Its weights were already bad: check the last update, or the checkpoint.",
    Clue.OVERFLOW: "It overflowed float16: use bfloat16 or float32 there, or scale its output down.",
    Clue.ATTENTION: "Check for a fully masked row.",
}
_IN_LOSS = "Check the labels, and any log or division in the loss."
_ALL_IGNORED = "Every gradient is zero: check for a batch whose labels are all ignored."
_IN_BACKWARD = (
    "Check there for a square root, log, norm or division at zero, even in a branch that `where` drops; "
    "`attach(trace=True)` names the operation."
)


def place_of(origin: Origin) -> str:
    where, after, before = (name or "the model" for name in (origin.where, origin.after, origin.before))
    if origin.clue is Clue.INPUT:
        return "in the model's input" + (f", first seen in {origin.before}" if origin.before else "")
    if origin.clue is Clue.LOSS:
        return f"between {after} and the loss" if origin.where or origin.phase != "forward" else "in the loss"
    if origin.before is None:
        return f"at {where}" if origin.where else "outside the model's modules"
    if origin.after is None:
        return f"at or before {before}"
    ends = "the end of " if origin.includes_before or not origin.before or after.startswith(f"{before}.") else ""
    return f"between {after} and {ends}{before}"


def advice_on(origin: Origin, *, all_zero: bool) -> str:
    """Sentences, each with its closing space."""
    if origin.phase != "forward":
        advice = "" if origin.operation else _IN_BACKWARD
    elif origin.clue is Clue.LOSS:
        advice = _ALL_IGNORED if all_zero else _IN_LOSS
    else:
        advice = _ADVICE[origin.clue] if origin.clue else "Check the values that go into it."
    return "".join(f"{sentence} " for sentence in (origin.operation and f"{origin.operation}.", advice) if sentence)
