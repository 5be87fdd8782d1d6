"""Reads a log that is plain text, with figures such as `loss 2.31` and `grad_norm=0.8` on a line."""

import re
from collections.abc import Iterator

from gradvitals_collector.offline.columns import ROLES, Chosen, Row
from gradvitals_collector.offline.source import BadInputError, Source, shown

_COLOUR = re.compile(r"\x1b\[[\d;]*[a-z]")
_LINK = r"""['"]?\s*[:=]?\s*(?:tensor\(|['"\[])?\s*"""
_FIGURE = r"([-+]?(?:\d{1,3}(?:,\d{3})+\.\d*|\d+\.?\d*(?:e[-+]?\d+)?|\.\d+|nan\b|inf(?:inity)?\b))"
_COUNT = r"(\d{1,3}(?:,\d{3})+(?!\d)|\d+)"


def _not_after(word: str, *others: str) -> str:
    """The word comes first in the pattern, which makes the search several times quicker."""
    return word + "".join(f"(?<!{other}{word})" for other in others)


_OF_TRAINING = ("val.", "valid.", "validation.", "evaluation.", "test.", "dev.", "best.", "avg.", "average.", "mean.")
# For each role, from the surest label to the least. The first line with a figure decides which the file uses.
_LABELS = {
    "step": [_not_after("step", "[a-z]") + "s?", _not_after("iter", "[a-z]") + "(?:ations?)?", "num_updates"],
    "loss": [_not_after("loss", r"[\w/]", *_OF_TRAINING), r"train(?:ing)?[_/]loss", _not_after("loss", *_OF_TRAINING)],
    "norm": [r"grad(?:ient)?[_ -]?norm", "gnorm", _not_after("norm", "params.", "param.", "weight.", "[a-z]")],
    "rate": [_not_after("lr", "[a-z]"), "learning[_ ]rate"],
}
Pattern = re.Pattern[str]


def read_text(source: Source, chosen: Chosen) -> Iterator[Row]:
    options = {
        role: [
            re.compile(label + _LINK + (_COUNT if role == "step" else _FIGURE)) for label in _labels_of(role, chosen)
        ]
        for role in ROLES
    }
    patterns: dict[str, Pattern] = {}
    searches = []
    filled = 0
    for line, text in enumerate(source.lines(), 1):
        text = _COLOUR.sub("", text.lower()) if "\x1b" in text else text.lower()
        if len(patterns) < len(ROLES) and (not patterns or line % 16 == 0 or filled < 16):
            new = {role: next((one for one in options[role] if one.search(text)), None) for role in ROLES}
            if new["loss"] or new["norm"]:
                patterns = {role: pattern for role, pattern in new.items() if pattern} | patterns
                searches = [patterns[role].search if role in patterns else _nothing for role in ROLES]
        if not searches:
            continue
        step, loss, norm, rate = searches[0](text), searches[1](text), searches[2](text), searches[3](text)
        if not (loss or norm):
            continue
        if (
            text[-1] != "\n"
            and filled
            and any(role in patterns and not m for role, m in (("loss", loss), ("norm", norm)))
        ):
            source.note_torn(line)
            return
        filled += 1
        yield (
            line,
            float(step[1].replace(",", "")) if step else None,
            _figure(loss[1]) if loss else None,
            _figure(norm[1]) if norm else None,
            _figure(rate[1]) if rate else None,
        )
    for role, name in chosen.items():
        if name is not None and role not in patterns:
            raise BadInputError(f"--{role} names {shown(name)}, and no line has a figure after that")
    if not patterns:
        raise BadInputError("no line or column has a loss or a gradient norm. Name them with --loss and --norm")


def _labels_of(role: str, chosen: Chosen) -> list[str]:
    return _LABELS[role] if (name := chosen.get(role)) is None else [rf"(?<!\w){re.escape(name.lower())}"]


def _nothing(text: str) -> None:
    return None


def _figure(text: str) -> float:
    return float(text.replace(",", ""))
