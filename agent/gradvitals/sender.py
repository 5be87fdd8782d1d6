"""The one thread that touches the socket. It wakes on a timer, so a healthy step never has to wake it."""

import errno
import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import zmq

from gradvitals.connection import Connection, check_descriptors
from gradvitals.embedded import EmbeddedCollector
from gradvitals.link import Link
from gradvitals.log import Once, guarded, say
from gradvitals_protocol.keys import Keys
from gradvitals_protocol.messages import Query, Verdict

_TICK_S = 0.05
_BUSY_TICK_MS = 5
_SILENCE_TO_REPORT_S = 10.0
_SILENCE_TO_GIVE_UP_S = 3.0
_LONGEST_WAIT_S = 30.0


class Sender:
    def __init__(self, link: Link, endpoint: str, keys: Keys | None, embedded: EmbeddedCollector | None) -> None:
        self.on_stop: Callable[[], None] = lambda: None
        self.close_requested: Callable[[], None] | None = None  # to run on a thread of its own, since it waits on this
        self.on_tick: Callable[[], None] = lambda: None
        self.stop_at_s = math.inf
        self._link, self._endpoint, self._keys, self._embedded = link, endpoint, keys, embedded
        self._wake, self._answered = threading.Event(), threading.Event()
        self._is_awaited = False
        self._unsent: bytes | None = None
        self._announced_url: str | None = None
        self._once = Once()
        self._connection: Connection | None = None  # none while there is no use in trying
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        self._link.last_heard_s = time.monotonic()  # the link may have been made long before
        if self._embedded:
            self._embedded.expect_start()
        try:
            self._connect()
        except zmq.ZMQError as error:
            raise ValueError(f"cannot connect to endpoint {self._endpoint!r}: {error.strerror}") from None
        self._thread = threading.Thread(target=self._run, name="gradvitals-sender", daemon=True)
        self._thread.start()

    def ask(self, query: Query, timeout_s: float | None) -> Verdict | None:
        """Sends all that is due, then waits for the verdict. With no timeout, only while the collector shows life."""
        link = self._link
        link.query = query
        try:
            is_answered = self.wait(lambda: link.verdict is not None and link.verdict.number == query.number, timeout_s)
            return link.verdict if is_answered else None
        finally:
            link.query = None

    def wait(self, is_done: Callable[[], bool], timeout_s: float | None) -> bool:
        link, asked_s = self._link, time.monotonic()
        deadline_s = asked_s + (_LONGEST_WAIT_S if timeout_s is None else timeout_s)
        self._is_awaited = True
        self._wake.set()
        try:
            while not is_done():
                now_s = time.monotonic()
                silent_s = now_s - max(asked_s, link.last_heard_s)
                gives_up = (
                    timeout_s is None and silent_s > _SILENCE_TO_GIVE_UP_S + link.crowd_s and not self._is_starting()
                )
                if now_s >= deadline_s or not self._is_alive() or link.refused or gives_up:
                    return False
                self._answered.wait(min(_TICK_S, deadline_s - now_s))
                self._answered.clear()
            return True
        finally:
            self._is_awaited = False

    @property
    def is_running(self) -> bool:
        return self._is_alive() and time.monotonic() < self.stop_at_s

    def wake(self) -> None:
        self._wake.set()

    def stop(self) -> None:
        self.stop_at_s = -math.inf
        self._wake.set()
        if self._thread is not None:
            self._thread.join(1.0)

    def _is_alive(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @property
    def is_this_thread(self) -> bool:
        return self._thread is threading.current_thread()

    def _connect(self) -> None:
        try:
            check_descriptors()
            if self._embedded:
                self._embedded.ensure_running()
            self._connection = Connection(self._endpoint, self._keys)
        except (OSError, zmq.ZMQError) as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                raise
            self._once.warn("files", "too few file descriptors are free to connect; steps wait in the outbox")

    def _disconnect(self) -> None:
        connection, self._connection, self._unsent = self._connection, None, None
        if connection is not None:
            connection.close()

    def _is_starting(self) -> bool:
        return self._embedded is not None and self._embedded.is_starting()

    def _run(self) -> None:
        while time.monotonic() < self.stop_at_s:
            if not self._exchange():
                self._wake.wait(_TICK_S)
                self._wake.clear()
        self._finish()

    @guarded
    def _finish(self) -> None:
        self._disconnect()
        if self._embedded:
            self._embedded.leave()
        self.on_stop()

    @guarded
    def _exchange(self) -> bool:
        """Returns whether there is more to do at once."""
        link = self._link
        self.on_tick()
        if close := self.close_requested:
            self.close_requested = None
            with suppress(RuntimeError):  # the interpreter is exiting, which closes it too
                threading.Thread(target=close, name="gradvitals-closer").start()
        if self._connection is not None:
            self._receive(self._connection)
        self._report()
        if link.needs_new_connection(time.monotonic()):
            self._disconnect()
            link.begin_connection()
            self._connect()
        if self._connection is None:
            link.next_frame(time.monotonic())  # a greeting that goes nowhere, so that the link waits and tries again
            return False
        socket = self._connection.socket
        with suppress(zmq.Again):
            while frame := self._unsent or link.next_frame(time.monotonic()):
                self._unsent = frame
                socket.send(frame, zmq.DONTWAIT, copy=False)
                self._unsent = None
        if is_busy := self._is_awaited or bool(self._unsent):
            socket.poll(_BUSY_TICK_MS, zmq.POLLIN | (zmq.POLLOUT if self._unsent else 0))
        return is_busy

    def _receive(self, connection: Connection) -> None:
        link = self._link
        with suppress(zmq.Again):
            while True:
                link.receive(connection.socket.recv(zmq.DONTWAIT), time.monotonic())
                if self._is_awaited:
                    self._answered.set()
        if link.welcomed:
            return
        if problem := connection.problem():
            self._once.pass_over("silence")
            advice = "Check GRADVITALS_TOKEN, and any proxy on the way."
            self._once.warn(problem, f"the collector at {self._endpoint} does not let this job in: {problem}. {advice}")
        if link.was_refused_here or (problem and link.url is None):  # one that has been in before keeps knocking
            self._disconnect()

    def _report(self) -> None:
        link = self._link
        if self._embedded and link.welcomed and self._embedded.note_ready() and link.url != self._announced_url:
            self._announced_url = link.url
            say(logging.INFO, f"the embedded collector serves its page at {link.url}/ and {link.url}/metrics")
        is_silent = link.is_unanswered and time.monotonic() - link.last_heard_s > _SILENCE_TO_REPORT_S
        if is_silent and not link.refused and not self._is_starting():
            self._once.warn("silence", f"no answer from the collector at {self._endpoint}; steps wait in the outbox")
