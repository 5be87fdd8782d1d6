"""How the process is ending. Nothing is hooked: Python leaves the exception where it can be seen at exit."""

import builtins
import sys
import traceback
from typing import NamedTuple

from gradvitals.activity import place_of
from gradvitals_protocol.messages import Ending
from gradvitals_protocol.text import clean_name


class Farewell(NamedTuple):
    ending: Ending = Ending.CLEAN
    cause: str | None = None  # without the exception's own text, which may hold a secret


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.inspect) or hasattr(builtins, "__IPYTHON__")


def last_uncaught() -> BaseException | None:
    return getattr(sys, "last_value", None)


def farewell_for(error: BaseException | None) -> Farewell:
    """An exit with a failing status stands for the exception that it handles, as in a worker of torch's `spawn`."""
    if isinstance(error, SystemExit):
        error = error.__context__ if error.code else None
    if isinstance(error, KeyboardInterrupt):
        return Farewell(Ending.INTERRUPTED)
    if not isinstance(error, Exception):
        return Farewell()
    places = list(traceback.walk_tb(error.__traceback__))
    return Farewell(
        Ending.CRASHED, clean_name(type(error).__name__ + (f" in {place_of(*places[-1])}" if places else ""))
    )
