"""How the process is ending. Nothing is hooked: Python leaves the exception where it can be seen at exit."""

import builtins
import multiprocessing
import sys
import traceback
from types import FrameType
from typing import NamedTuple

from gradvitals.activity import place_of
from gradvitals_protocol.messages import Ending
from gradvitals_protocol.text import clean_name


class Farewell(NamedTuple):
    ending: Ending = Ending.CLEAN
    cause: str | None = None  # without the exception's own text, which may hold a secret


def may_vanish() -> bool:
    """Whether it is routine for this process to idle and then be killed, as for a notebook or a pool's worker."""
    return _is_interactive() or multiprocessing.current_process().daemon


class Endings:
    """Make it on the thread that trains."""

    def __init__(self) -> None:
        self._earlier = _mark(getattr(sys, "last_value", None))
        self._at_close: tuple[int, type] | None = None
        self._worker = _frame_of_spawned_worker()

    @property
    def may_yet_crash(self) -> bool:
        return self._at_close is not None

    def at_close(self) -> Farewell:
        """An exception in flight may still be caught, so it is only remembered."""
        farewell = _farewell_for(error := sys.exception())
        if farewell.ending != Ending.CRASHED:
            return farewell
        self._at_close = _mark(error)
        return Farewell()

    def at_exit(self) -> Farewell:
        """After a close, only the exception that was in flight then counts."""
        uncaught = None if _is_interactive() else getattr(sys, "last_value", None)
        error = sys.exception() or (None if _mark(uncaught) == self._earlier else uncaught)
        if error is None and self._worker is not None and self._worker.f_locals.get("exitcode"):
            return Farewell(Ending.CRASHED)
        seen, link = [], error
        while link is not None and _mark(link) not in seen:
            seen.append(_mark(link))
            link = link.__context__
        return _farewell_for(error) if self._at_close in (None, *seen) else Farewell()


def _is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.inspect) or hasattr(builtins, "__IPYTHON__")


def _mark(error: BaseException | None) -> tuple[int, type]:
    """The exception itself would keep its frames' tensors alive."""
    return id(error), type(error)


def _frame_of_spawned_worker() -> FrameType | None:
    """Newer Pythons run a worker's exit functions once its exception is gone. This frame keeps the exit code.

    Only under torch's `spawn`, where Ctrl-C gives 0.
    """
    frames = {(frame.f_globals.get("__name__"), frame.f_code.co_name): frame for frame, _ in traceback.walk_stack(None)}
    is_spawned = ("torch.multiprocessing.spawn", "_wrap") in frames
    return frames.get(("multiprocessing.process", "_bootstrap")) if is_spawned else None


def _farewell_for(error: BaseException | None) -> Farewell:
    """An exit with a failing status stands for the exception that it handles, as in a worker of torch's `spawn`."""
    if isinstance(error, SystemExit):
        error = error.__context__ if error.code else None
    if isinstance(error, KeyboardInterrupt):
        return Farewell(Ending.INTERRUPTED)
    if not isinstance(error, Exception):
        return Farewell()
    stack = list(traceback.walk_tb(error.__traceback__))
    return Farewell(Ending.CRASHED, clean_name(type(error).__name__ + (f" in {place_of(stack)}" if stack else "")))
