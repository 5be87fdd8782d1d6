"""The one thread that touches the socket. It wakes on a timer, so the training thread never has to wake it."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import zmq

from gradvitals.embedded import EmbeddedCollector
from gradvitals.link import Link
from gradvitals.log import Once, guarded, say
from gradvitals_protocol.messages import Query, Verdict

_TICK_S = 0.05
_BUSY_TICK_MS = 5
_SILENCE_TO_REPORT_S = 10.0
_SILENCE_TO_GIVE_UP_S = 3.0
_LONGEST_WAIT_S = 30.0


class Sender:
    def __init__(self, link: Link, endpoint: str, embedded: EmbeddedCollector | None) -> None:
        self.on_stop: Callable[[], None] = lambda: None
        self.close_requested: Callable[[], None] | None = None  # to run on a thread of its own, since it waits on this
        self.on_tick: Callable[[], None] = lambda: None
        self._stopping = False
        self._link, self._endpoint, self._embedded = link, endpoint, embedded
        self._wake, self._answered = threading.Event(), threading.Event()
        self._unsent: bytes | None = None
        self._announced_url: str | None = None
        self._once = Once()
        self._context = zmq.Context()
        try:
            self._socket = self._connect()
        except zmq.ZMQError as error:
            self._context.destroy(linger=0)
            raise ValueError(f"cannot connect to endpoint {endpoint!r}: {error.strerror}") from None
        self._thread = threading.Thread(target=self._run, name="gradvitals-sender", daemon=True)
        self._thread.start()

    def ask(self, query: Query, timeout_s: float | None) -> Verdict | None:
        """Sends all that is due, then waits for the verdict. With no timeout, only while the collector shows life."""
        link, asked_s = self._link, time.monotonic()
        deadline_s = asked_s + (_LONGEST_WAIT_S if timeout_s is None else timeout_s)
        link.query = query
        self._wake.set()
        try:
            while link.verdict is None or link.verdict.number != query.number:
                now_s = time.monotonic()
                silent = now_s - max(asked_s, link.last_heard_s) > _SILENCE_TO_GIVE_UP_S and not self._is_starting()
                if now_s >= deadline_s or not self._thread.is_alive() or link.refused or (timeout_s is None and silent):
                    return None
                self._answered.wait(min(_TICK_S, deadline_s - now_s))
                self._answered.clear()
            return link.verdict
        finally:
            link.query = None

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()
        self._thread.join(1.0)

    def _connect(self) -> "zmq.Socket[bytes]":
        socket: zmq.Socket[bytes] = self._context.socket(zmq.DEALER)
        # No ZMTP heartbeats: with a full queue they make libzmq abort the process. Silence is noticed by `Link`.
        socket.linger, socket.sndhwm, socket.reconnect_ivl_max, socket.ipv6 = 0, 4, 500, "[" in self._endpoint
        try:
            socket.connect(self._endpoint)
        except zmq.ZMQError:
            socket.close()
            raise
        return socket

    def _is_starting(self) -> bool:
        return self._embedded is not None and self._embedded.is_starting()

    def _run(self) -> None:
        while not self._stopping:
            if not self._exchange():
                self._wake.wait(_TICK_S)
                self._wake.clear()
        self._finish()

    @guarded
    def _finish(self) -> None:
        self._socket.close()
        self._context.term()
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
        with suppress(zmq.Again):
            while True:
                link.receive(self._socket.recv(zmq.DONTWAIT), time.monotonic())
        self._report()
        if link.needs_new_connection(time.monotonic()):
            self._reconnect()
        with suppress(zmq.Again):
            while frame := self._unsent or link.next_frame(time.monotonic()):
                self._unsent = frame
                self._socket.send(frame, zmq.DONTWAIT, copy=False)
                self._unsent = None
        if link.query is not None and link.verdict is not None and link.verdict.number == link.query.number:
            self._answered.set()
        elif link.query is not None or self._unsent:
            self._socket.poll(_BUSY_TICK_MS, zmq.POLLIN | (zmq.POLLOUT if self._unsent else 0))
            return True
        return False

    def _reconnect(self) -> None:
        self._link.begin_connection()
        self._unsent = None
        stale, self._socket = self._socket, self._connect()
        stale.close()
        if self._embedded:
            self._embedded.ensure_running()

    def _report(self) -> None:
        link = self._link
        if self._embedded and link.welcomed and self._embedded.note_ready() and link.url != self._announced_url:
            self._announced_url = link.url
            say(logging.INFO, f"the embedded collector serves {link.url}/metrics and {link.url}/api/runs")
        if time.monotonic() - link.last_heard_s > _SILENCE_TO_REPORT_S and link.is_unanswered and not link.refused:
            self._once.warn("silence", f"no answer from the collector at {self._endpoint}; steps wait in the outbox")
