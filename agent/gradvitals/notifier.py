"""Calls the user's `on_incident` on a thread of its own, so that neither the loop nor the sender waits for it."""

import functools
import inspect
import multiprocessing.util
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

from gradvitals.link import Link
from gradvitals.log import Once
from gradvitals_protocol.incidents import Incident
from gradvitals_protocol.messages import Alert

OnIncident = Callable[[Incident], object]
_MOST_WAITING = 1000
_LONGEST_WAIT_S = 2.0


def check_on_incident(function: OnIncident | None) -> OnIncident | None:
    if function is not None and (not callable(function) or inspect.iscoroutinefunction(function)):
        raise TypeError(f"on_incident must be a plain function that takes an Incident, got {function!r}")
    return function


class Notifier:
    """The links own this. Its thread ends at `stop`, or when they are gone."""

    def __init__(self, function: OnIncident, links: list[Link]) -> None:
        self._function, self._once = function, Once()
        self._told: deque[tuple[object, ...]] = deque(maxlen=_MOST_WAITING)
        self._worker = _Worker(self._once)
        self.start, self.catch_up, self.stop = self._worker.start, self._worker.catch_up, self._worker.stop
        weakref.finalize(self, self.stop).atexit = False
        for link in links:
            link.on_alert = self._hear

    def _hear(self, run: str, alert: Alert) -> None:
        """A correction keeps its incident's number, and an escalation gets a new one."""
        incident = alert.incident
        if alert.is_copy or (key := (run, alert.number, incident.kind, incident.severity)) in self._told:
            return
        self._told.append(key)
        if self._worker.calls.qsize() < _MOST_WAITING:
            self._worker.calls.put(functools.partial(self._function, incident))
        else:
            self._once.warn("full", "on_incident does not return, so it misses some incidents")


class _Worker:
    def __init__(self, once: Once) -> None:
        self.calls: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._once, self._caught_up = once, threading.Event()
        self._caught_up.set()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        if self._thread is None:
            # After the streams, which close at priority 0 and may hear of one last incident.
            self._at_exit = multiprocessing.util.Finalize(None, self.catch_up, exitpriority=-1)
            self._thread = threading.Thread(target=self._run, name="gradvitals-notifier", daemon=True)
            self._thread.start()

    def catch_up(self, timeout_s: float | None = None) -> None:
        """Waits briefly for the calls so far, unless the function is still stuck where the last wait left it."""
        if self._thread is None or self._thread is threading.current_thread() or sys.is_finalizing():
            return
        if self._caught_up.is_set() and self._thread.is_alive():
            self._caught_up.clear()
            self.calls.put(self._caught_up.set)
            self._caught_up.wait(_LONGEST_WAIT_S if timeout_s is None else min(timeout_s, _LONGEST_WAIT_S))

    def stop(self) -> None:
        self.calls.put(None)

    def _run(self) -> None:
        while call := self.calls.get():
            try:
                call()
            except BaseException as error:  # `sys.exit` too, which here would only end this thread
                self._once.warn(type(error), f"on_incident raised {error!r}; training goes on", traceback=True)
        self._at_exit.cancel()
        self._caught_up.set()
