"""Finds the step, the loss, the norm and the learning rate among a log's names, and reads their values."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from gradvitals_collector.offline.source import BadInputError, shown

ROLES = ("step", "loss", "norm", "rate")
Row = tuple[int, float | None, float | None, float | None, float | None]  # its line, and a figure for each role
Chosen = Mapping[str, str | None]  # the names that the user gave, by role

SAMPLE_ROWS = 200  # from which the names are chosen
_TRAIN = r"(?:train(?:ing|er)?_)?"
# For each role, from the surest form of a name to the least. The first form that any name has decides.
_FORMS = {
    "step": [
        rf"{_TRAIN}global_?steps?",
        rf"{_TRAIN}(?:steps?|iter|iterations?|(?:num_)?updates)",
        r"(?:\w+_)?(?:step|iter|it|iteration|batch)(?:_(?:num|number|no|id|idx))?",
    ],
    "loss": [
        r"loss",
        r"(?:train(?:ing)?_loss|loss_train|loss)_step",
        r"train(?:ing)?_?loss|loss_train",
        r"(?:\w+_)?(?:train(?:ing)?|total|lm)_loss",
        r"(?:\w+_)?loss(?:_\w+)?",
    ],
    "norm": [
        rf"{_TRAIN}(?:grad(?:ient)?_?|g)norm",
        r"\w*(?:total|global)\w*norm|\w*norm_total",
        r"\w*grad\w*norm\w*|\w+_gnorm",
        "norm",
    ],
    "rate": [rf"{_TRAIN}(?:lr|learning_?rate)", r"(?:\w+_)?(?:lr|learning_rate)(?:_\w+)?"],
}
_NOT_OF_TRAINING = re.compile(
    r"(?:^|_)(?:eval\w*|val|valid\w*|test|dev|best|scale|scaler|min|max|per|param|weight|clip|warmup|logging|save)(?:_|$)"
)
_NOTHING = {"", "null", "none", "na", "n/a", "#n/a", "-", "no log"}
_NOT_A_NUMBER = {"#num!", "#div/0!", "nan(ind)", "-nan(ind)"}
_GROUPED = re.compile(r"\d{1,3}(?:[.,'\s]\d{3})+")


def _plain(name: str) -> str:
    """Weights & Biases puts the run's name before a column's."""
    return re.sub(r"[\W_]+", "_", name.rpartition(" - ")[2].lower()).strip("_")


def find(role: str, names: Iterable[str], chosen: Chosen) -> str | None:
    """Raises if several fit as well."""
    names = list(names)
    if (given := chosen.get(role)) is not None:
        return (
            given if given in names else next((name for name in names if name.strip().lower() == given.lower()), None)
        )
    plain = [(name, _plain(name)) for name in names]
    for form in _FORMS[role]:
        fits = [name for name, text in plain if re.fullmatch(form, text) and not _NOT_OF_TRAINING.search(text)]
        if len(fits) > 1 and role in ("loss", "norm"):
            raise BadInputError(f"the {role} could be {' or '.join(map(shown, fits[:6]))}. Name it with --{role}")
        if fits:
            return fits[0]
    return None


def find_split(names: Iterable[str]) -> str | None:
    """The name whose value says whether a row is of training."""
    return next((name for name in names if _plain(name) in ("split", "phase", "mode", "stage", "subset", "set")), None)


def is_evaluation(split: object) -> bool:
    return isinstance(split, str) and split.strip().lower().startswith(("val", "eval", "test", "dev"))


def check_found(found: Chosen, chosen: Chosen, names: Iterable[str]) -> None:
    listed = ", ".join(map(shown, list(names)[:20]))
    for role, name in chosen.items():
        if name is not None and found.get(role) is None:
            raise BadInputError(f"--{role} names {shown(name)}, and the file has only {listed}")
    if found.get("loss") is None and found.get("norm") is None:
        raise BadInputError(
            f"no loss or gradient norm is among {listed or 'its names'}. Name them with --loss and --norm"
        )


def number(value: Any, role: str, line: int, *, decimal_comma: bool = False) -> float | None:
    """The slow way, for whatever `float` does not take. None is an empty cell."""
    if isinstance(value, int | float) and not isinstance(value, bool) and -(2**1023) < value < 2**1023:
        return float(value)
    if value is None or (text := str(value).strip().lower().replace("\u2212", "-")) in _NOTHING:
        return None
    if role == "step" and _GROUPED.fullmatch(text):
        return float(re.sub(r"\D", "", text))
    if "," in text and "." in text:  # the later one is the decimal mark
        text = text.replace(",", "") if text.rfind(".") > text.rfind(",") else text.replace(".", "")
    elif not decimal_comma and re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
        raise BadInputError(
            f"the {role} {shown(value)} could have a decimal or a thousands comma. Write it with a point", line
        )
    try:
        return float(
            "nan" if text in _NOT_A_NUMBER else re.sub(r"['\s]", "", text).replace(",", ".").replace("∞", "inf")
        )
    except ValueError:
        raise BadInputError(f"the {role} is {shown(value)}, which is not a number", line) from None
