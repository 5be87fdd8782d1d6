"""How the process is ending. No handler is replaced: Python leaves the exception where it can be seen at exit."""

import builtins
import multiprocessing
import sys
import traceback
from multiprocessing.process import BaseProcess
from types import CodeType
from typing import NamedTuple

from gradvitals.activity import place_of
from gradvitals.log import guarded
from gradvitals_protocol.messages import Ending
from gradvitals_protocol.text import clean_name

type Mark = tuple[int, type]  # stands for an exception

_TOOL = "gradvitals"
_SPARE_TOOL_IDS = 4, 3  # the others are for debuggers, coverage, profilers and optimizers


class Farewell(NamedTuple):
    ending: Ending = Ending.CLEAN
    cause: str | None = None  # without the exception's own text, which may hold a secret


def may_vanish() -> bool:
    """Whether it is routine for this process to idle and then be killed, as for a notebook or a pool's worker."""
    return _is_interactive() or multiprocessing.current_process().daemon


class _Failure(NamedTuple):
    farewell: Farewell
    marks: list[Mark]  # of the exception, and of those that it was handling


class Endings:
    """Make it on the thread that trains."""

    def __init__(self) -> None:
        self._earlier = _mark(getattr(sys, "last_exc", None))
        self._at_close: Mark | None = None
        _watch_for_the_workers_exception()

    @property
    def may_yet_crash(self) -> bool:
        return self._at_close is not None

    def at_close(self) -> Farewell:
        """An exception in flight may still be caught, so it is only remembered."""
        if _worker_failure is not None:  # the worker's variables are being freed, after its exception
            return _worker_failure.farewell
        farewell = _farewell_for(error := sys.exception())
        if farewell.ending != Ending.CRASHED:
            return farewell
        self._at_close = _mark(error)
        return Farewell()

    def at_exit(self) -> Farewell:
        """After a close, only the exception that was in flight then counts."""
        uncaught = None if _is_interactive() else getattr(sys, "last_exc", None)
        error = sys.exception() or (None if _mark(uncaught) == self._earlier else uncaught)
        failure = _worker_failure or _failure_of(error)
        return failure.farewell if self._at_close in (None, *failure.marks) else Farewell()


_worker_failure: _Failure | None = None


def _watch_for_the_workers_exception() -> None:
    """multiprocessing prints a worker's exception and drops it, before the exit functions run.

    So `sys.monitoring` follows the one function that catches it. No other code is slowed.
    """
    monitoring = sys.monitoring
    tool = next((tool for tool in _SPARE_TOOL_IDS if monitoring.get_tool(tool) in (None, _TOOL)), None)
    if multiprocessing.parent_process() is None or tool is None or monitoring.get_tool(tool) == _TOOL:
        return
    monitoring.use_tool_id(tool, _TOOL)
    monitoring.register_callback(tool, monitoring.events.LINE, _note_worker_failure)
    monitoring.set_local_events(tool, vars(BaseProcess)["_bootstrap"].__code__, monitoring.events.LINE)


@guarded
def _note_worker_failure(code: CodeType, line: int) -> None:
    global _worker_failure
    error = sys.exception()
    if error is not None and error.__traceback__ is not None and error.__traceback__.tb_frame.f_code is code:
        _worker_failure = _worker_failure or _failure_of(error)


def _is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.inspect) or hasattr(builtins, "__IPYTHON__")


def _mark(error: BaseException | None) -> Mark:
    """The exception itself would keep its frames' tensors alive."""
    return id(error), type(error)


def _failure_of(error: BaseException | None) -> _Failure:
    marks, link = [], error
    while link is not None and _mark(link) not in marks:
        marks.append(_mark(link))
        link = link.__context__
    return _Failure(_farewell_for(error), marks)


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
