"""Rules for users' names, which end up in labels, logs and terminals."""

import hashlib
import itertools
import re
from collections.abc import Iterable

from gradvitals_protocol.limits import MAX_NAME_BYTES


def printable(text: str) -> str:
    """Escapes control characters and lone surrogates, so that the text is one inert line of valid UTF-8."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def clean_name(text: str) -> str:
    """The text made printable. If it is too long, a digest takes the place of its end, and keeps it distinct."""
    encoded = printable(text).encode()
    if len(encoded) > MAX_NAME_BYTES:
        encoded = encoded[: MAX_NAME_BYTES - 9] + b"~" + hashlib.sha256(encoded).hexdigest()[:8].encode()
    return encoded.decode(errors="ignore")


def is_clean(text: str | None) -> bool:
    """Whether a peer's text is such as `clean_name` gives."""
    return text is None or (len(text) <= MAX_NAME_BYTES and text.isprintable())


def check_run_name(run: object) -> str:
    if not isinstance(run, str):
        raise TypeError(f"run must be a string, got {run!r}")
    if not run.strip() or not run.isprintable() or len(run.encode()) > MAX_NAME_BYTES:
        raise ValueError(f"run must be 1 to {MAX_NAME_BYTES} bytes of printable text, got {run[:MAX_NAME_BYTES]!r}")
    return run


def common_module(paths: Iterable[str]) -> str:
    """The innermost of the dotted paths that holds or is each of these. The model's own is empty."""
    levels = zip(*(path.split(".") for path in paths), strict=False)
    return ".".join(level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels))


def lies_in(name: str, where: str | None) -> bool:
    """Whether a dotted path is `where` or is under it. Every path lies in None, the whole model."""
    return where is None or f"{name}.".startswith(f"{where}.")


def topic_of(notice: str) -> str:
    """Notices that differ only in their numbers are about the same thing."""
    return re.sub(r"\d+", "", notice)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
