"""Reads a log that is plain text, with figures such as `loss 2.31` and `grad_norm=0.8` on a line."""

import itertools
import re
from collections.abc import Callable, Iterator

from gradvitals_collector.offline.columns import ROLES, SAMPLE_ROWS, Chosen, Row
from gradvitals_collector.offline.source import BadInputError, Source, shown

_COLOUR = re.compile(r"\x1b\[[\d;]*[a-z]")
_LINK = r"""['"]?\s*[:=]?\s*(?:tensor\(|['"\[])?\s*"""
_FIGURE = r"([-+]?(?:\d{1,3}(?:,\d{3})+\.\d*|\d+\.?\d*(?:e[-+]?\d+)?|\.\d+|nan\b|inf(?:inity)?\b))"
_COUNT = r"(\d{1,3}(?:,\d{3})+(?!\d)|\d+)"
_EVALUATION = re.compile(r"(?<![\w/-])(?:val|valid|validation|eval|evaluation|test)(?![\w/-])")


def _not_after(word: str, *others: str) -> str:
    """The word comes first in the pattern, which makes the search several times quicker."""
    return word + "".join(f"(?<!{other}{word})" for other in others)


_OF_OTHERS = ("val.", "valid.", "validation.", "evaluation.", "test.", "dev.", "best.")
_OF_SETTINGS = ("max.", "clip.", "warmup.", "logging.", "save.", "eval.", "accum.", "accumulation.", "total.", "loss.")
# For each role, its labels. The one that most lines have is the file's, and of equals the first.
_LABELS = {
    "step": [
        _not_after("step", "[a-z]", *_OF_SETTINGS) + "s?",
        _not_after("iter", "[a-z]", *_OF_SETTINGS) + "(?:ations?)?",
        "num_updates",
    ],
    "loss": [
        r"train(?:ing)?[_/ ]loss(?:_step)?",
        _not_after("loss", r"[\w/]", "avg.", "aux.", *_OF_OTHERS),
        _not_after("loss", *_OF_OTHERS),
    ],
    "norm": [
        _not_after("grad", "max.", "clip.") + "(?:ient)?[_ -]?norm",
        "gnorm",
        _not_after("norm", "params.", "param.", "weight.", "grad.", "[a-z]", "max.", "clip."),
    ],
    "rate": [_not_after("lr", "[a-z]"), "learning[_ ]rate"],
}
Search = Callable[[str], re.Match[str] | None]


def read_text(source: Source, chosen: Chosen) -> Iterator[Row]:
    options = {role: _searches_for(role, chosen) for role in ROLES}
    lines = (
        (number, _COLOUR.sub("", text) if "\x1b" in text else text)
        for number, text in enumerate(map(str.lower, source.lines()), 1)
    )
    with_figures = (pair for pair in lines if any(search(pair[1]) for search in options["loss"] + options["norm"]))
    sample = list(itertools.islice(with_figures, SAMPLE_ROWS))
    # A run or a logger may be called "test", and then no line is left out for that.
    training = [text for _, text in sample if not _is_evaluation(text)]
    has_evaluation = bool(training)
    found = {role: _most_used(options[role], training or [text for _, text in sample]) for role in ROLES}
    for role, name in chosen.items():
        if name is not None and found[role] is None:
            raise BadInputError(f"--{role} names {shown(name)}, and no line has a figure after that")
    if not sample:
        raise BadInputError("no line or column has a loss or a gradient norm. Name them with --loss and --norm")

    find_step, find_loss, find_norm, find_rate = (found[role] or options[role][0] for role in ROLES)
    had = False, False
    for line, text in itertools.chain(sample, lines):
        loss, norm = find_loss(text), find_norm(text)
        if not (loss or norm) or (has_evaluation and ("val" in text or "test" in text) and _is_evaluation(text)):
            continue
        if text[-1] != "\n" and ((had[0] and not loss) or (had[1] and not norm)):
            source.note_torn(line)
            return
        step, rate, had = find_step(text), find_rate(text), (bool(loss), bool(norm))
        yield (
            line,
            float(step[1].replace(",", "")) if step else None,
            float(loss[1].replace(",", "")) if loss else None,
            float(norm[1].replace(",", "")) if norm else None,
            float(rate[1].replace(",", "")) if rate else None,
        )


def _searches_for(role: str, chosen: Chosen) -> list[Search]:
    labels = _LABELS[role] if (name := chosen.get(role)) is None else [rf"(?<!\w){re.escape(name.lower())}"]
    return [re.compile(label + _LINK + (_COUNT if role == "step" else _FIGURE)).search for label in labels]


def _most_used(searches: list[Search], texts: list[str]) -> Search | None:
    counts = [sum(map(bool, map(search, texts))) for search in searches]
    return next((search for search, count in zip(searches, counts, strict=True) if count > 0.9 * max(counts)), None)


def _is_evaluation(text: str) -> bool:
    """By a word that comes before its loss."""
    return _EVALUATION.search(text.partition("loss")[0]) is not None
