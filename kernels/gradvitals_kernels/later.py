"""Values that are still on their way from an accelerator. Nothing here waits, except the two functions named so.

Copies are collected in the order that they were sent, so a value is ready once the last copy before it has arrived.
A value from host memory is never a `Later`, and costs none of this.
"""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

_POLL_S = 1e-4
LOCK_PATIENCE_S = 0.02  # the thread that holds a lock may be in a signal's handler, waiting for this one


class DeviceError(RuntimeError):
    """A device's values cannot be read."""


def cause_of(error: Exception) -> str:
    """A device's errors go on for lines, with advice on debugging."""
    return str(error).strip().partition("\n")[0]


class _Transit:
    def __init__(self) -> None:
        self.copies: deque[Callable[[], bool]] = deque()
        self.sent = self.arrived = 0
        self.lock = threading.RLock()


def _after_fork() -> None:
    """The parent's copies are kept, since to free an event or pinned memory would abort a forked child."""
    global _transit
    _inherited.append(_transit)
    _transit = _Transit()


_transit = _Transit()
_inherited: list[_Transit] = []
os.register_at_fork(after_in_child=_after_fork)


def expect(try_to_collect: Callable[[], bool]) -> None:
    """Adds a copy. The function says whether it has ended; any thread may call it, also once it has."""
    with _transit.lock:
        _transit.copies.append(try_to_collect)
        _transit.sent += 1


def collect() -> bool:
    """Returns whether nothing is left on its way."""
    if not (copies := _transit.copies):
        return True
    if not _transit.lock.acquire(timeout=LOCK_PATIENCE_S):
        return False
    try:
        while copies and (oldest := copies[0])():
            if copies and copies[0] is oldest:  # else a signal's handler has been here meanwhile
                copies.popleft()
                _transit.arrived += 1
        return not copies
    finally:
        _transit.lock.release()


class Later[T]:
    """`make` runs once, on any thread. It must hold no tensor of the loop's, whose memory it would keep."""

    __slots__ = ("_make", "_value", "after")

    def __init__(self, make: Callable[[], T], after: int | None = None) -> None:
        self._make: Callable[[], T] | None = make
        self.after = _transit.sent if after is None else after  # this many copies

    def is_ready(self) -> bool:
        return _transit.arrived >= self.after or collect() or _transit.arrived >= self.after

    def get(self) -> T:
        if (make := self._make) is not None:
            assert self.is_ready()
            self._value, self._make = make(), None
        return self._value


type Soon[T] = T | Later[T]


def value_of[T](value: Soon[T]) -> T:
    """For a value that is known to be ready."""
    return value.get() if isinstance(value, Later) else value


def is_known(value: object) -> bool:
    return not isinstance(value, Later) or value.is_ready()


def known_or[T](value: Soon[T], default: T) -> T:
    return value if not isinstance(value, Later) else value.get() if value.is_ready() else default


def when_known[T](function: Callable[..., T], *arguments: Any) -> Soon[T]:
    if Later not in map(type, arguments):
        return function(*arguments)
    after = max(argument.after for argument in arguments if isinstance(argument, Later))
    return Later(lambda: function(*map(value_of, arguments)), after)


def wait_until(is_done: Callable[[], bool], timeout_s: float) -> bool:
    """Polls, since a wait on a device that has hung could not be given up, or interrupted."""
    deadline_s = time.monotonic() + timeout_s
    while not is_done():
        if time.monotonic() >= deadline_s:
            return False
        time.sleep(_POLL_S)
    return True


def wait_for[T](value: Soon[T]) -> T:
    if not isinstance(value, Later):
        return value
    wait_until(value.is_ready, math.inf)
    return value.get()
