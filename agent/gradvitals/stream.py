"""One run's steps on their way from this process to the collector. `Agent` and `attach` both publish through it."""

import itertools
import logging
import math
import multiprocessing.util
import os
import secrets
import socket
import threading
import time
import weakref
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from gradvitals import workers
from gradvitals.activity import clock, overhead_s
from gradvitals.backlog import Backlog
from gradvitals.embedded import EmbeddedCollector
from gradvitals.endings import Endings, Farewell, may_vanish
from gradvitals.link import Link
from gradvitals.log import Once, guarded, say, swallow
from gradvitals.lookout import Suspicion
from gradvitals.outbox import Entry, Outbox
from gradvitals.reading import Reading
from gradvitals.sender import Sender
from gradvitals.settings import Settings
from gradvitals_kernels.activations import load_sampling
from gradvitals_kernels.later import DeviceError, Later, Soon, value_of, wait_until, when_known
from gradvitals_kernels.packing import pack
from gradvitals_kernels.spans import CODE, LENGTH, Spans
from gradvitals_kernels.summary import load_kernels, summarize_spans
from gradvitals_protocol import __version__
from gradvitals_protocol.addresses import shard_of
from gradvitals_protocol.messages import (
    EXCLUDED,
    Ending,
    Facts,
    Hello,
    Notice,
    Query,
    Verdict,
)
from gradvitals_protocol.text import clean_name, counted, printable, topic_of

# Across the run. docs/performance.md has the measurement behind it.
AUTO_RAW_BYTES = 2**12
_WAIT_FOR_PEERS_S, _WAIT_FOR_PEERS_AT_CLOSE_S = 5.0, 1.0
_WAIT_FOR_NAN_S, _BETWEEN_WAITS_FOR_NAN_S = 0.2, 60.0
_WAIT_FOR_CRASH_S = _WAIT_FOR_DEVICE_S = 10.0
_DEVICE_IS_BEHIND = "its figures did not come from the device in time"
_streams: "weakref.WeakSet[Stream]" = weakref.WeakSet()


def _disown_streams() -> None:
    """A forked child has its parent's locks and sockets, but not the threads behind them."""
    for stream in list(_streams):
        if not stream.is_dormant:
            stream.is_live, stream._asking = False, threading.RLock()


os.register_at_fork(after_in_child=_disown_streams)


def has_dormant_stream() -> bool:
    return any(stream.is_dormant for stream in _streams)


class Stream:
    def __init__(
        self,
        settings: Settings,
        *,
        collector_of: str | None = None,
        code: str | None = None,
        framework: str | None = None,
    ) -> None:
        """`collector_of` names the run whose collector this one shares."""
        self.settings, self.once = settings, Once()
        limits = {"auto": AUTO_RAW_BYTES // settings.world_size, "raw": settings.outbox_bytes, "summary": -1}
        self._raw_limit_bytes = limits[settings.payload]
        self.last_step = 0
        self._last_facts: Facts | None = None
        self._chores: deque[Callable[[], None]] = deque()
        self._chore_lock = threading.RLock()
        self.before_close: Callable[[], Callable[[], object] | None] = lambda: None  # a weak reference
        self.is_live = True  # until it is closed
        self.is_dormant = True  # until it connects. It has no thread, socket or collector, so it can be forked
        self._on_connect: list[Callable[[], None]] = []
        _streams.add(self)
        self._asking = threading.RLock()  # held for the whole of a verdict or a close, which any thread may ask for
        self._query_numbers = itertools.count(1)
        self._final: Verdict | None = None
        self._may_wait_s = -math.inf
        self._outbox, self._backlog, self._has_applied_nan = Outbox(settings.outbox_bytes), Backlog(), False
        who = settings.rank, settings.world_size, printable(socket.gethostname()), __version__
        is_further_run = collector_of not in (None, settings.run)
        self._hello = Hello(settings.run, "", 0.0, *who, 0, code, framework, never_pages=is_further_run)
        self.link = Link(self._hello, self._outbox, time.monotonic())
        embedded = None if settings.endpoints else EmbeddedCollector(collector_of or settings.run, settings.keys)
        endpoint = embedded.endpoint if embedded else shard_of(collector_of or settings.run, settings.endpoints)
        self._endpoint, self._sender = endpoint, Sender(self.link, endpoint, settings.keys, embedded)
        if not settings.starts_dormant:
            self._connect()

    def when_connected(self, callback: Callable[[], None]) -> None:
        if self.is_dormant:
            self._on_connect.append(callback)
        else:
            callback()

    def _wake(self) -> bool:
        """Connects for a step, unless the worker is only repeating one that its parent has reported."""
        if not workers.is_repeating_parent():
            self._connect()
        return not self.is_dormant

    def _connect(self) -> None:
        """All that belongs to one process is made here, since a dormant stream may have been forked."""
        load_kernels()
        load_sampling()
        self.is_dormant, self._endings = False, Endings()
        self._hello.stream, self._hello.started_at_s = secrets.token_hex(16), time.time()
        self._hello.never_pages |= may_vanish()
        for callback in self._on_connect:
            callback()
        self._sender.on_tick = self._tick
        self._sender.start()
        # Unlike a function given to `atexit`, this does not run in a forked child, and has a set order.
        self._sender.on_stop = multiprocessing.util.Finalize(None, self._close_at_exit, exitpriority=0).cancel

    def read(self, spans: Spans, names: Sequence[str], excluded: Sequence[int] = ()) -> Soon[Reading]:
        summaries = summarize_spans(spans)
        for position, reason in spans.errors.items():
            self.once.warn(
                reason, f"cannot read the gradient of {names[position]}: {reason} (repeats are only counted)"
            )
        states = array("b", spans.cells[CODE::3])
        for position in excluded:
            states[position] = EXCLUDED
        packed = None
        if 2 * sum(spans.cells[LENGTH::3]) <= self._raw_limit_bytes:  # no value is smaller
            packed = pack(spans, min(self._raw_limit_bytes, self._outbox.room_for_raw_bytes - 32 * len(states)))
        because = clean_name(next(iter(spans.errors.values()))) if spans.errors else None
        if isinstance(summaries, Later):
            histogram = self.link.lookout.histogram(None, spans, names)
            return when_known(Reading, states.tobytes(), summaries, None, because, histogram, spans.is_rough)
        reading = Reading(states.tobytes(), summaries, packed, because)
        reading.histogram = value_of(self.link.lookout.histogram(reading, spans, names))
        return reading

    def submit(self, facts: Facts, finish: Callable[[], Entry | None]) -> None:
        """`finish` runs once nothing that was read for the step is still on its way from a device."""
        if self.is_dormant and not self._wake():
            return
        facts.time_s, self.link.activity.thread = time.time(), threading.get_ident()
        facts.overhead_s, overhead_s[0] = overhead_s[0], 0.0
        next(clock)
        if not self._backlog.is_needed():
            self._put(finish(), may_wait=True)
        elif not self._backlog.add(lambda: self._put_later(finish)):
            self.lose_step("device", _DEVICE_IS_BEHIND)

    def _put_later(self, finish: Callable[[], Entry | None]) -> None:
        try:
            self._put(finish(), may_wait=False)
        except Exception as error:
            self.lose_step("error", repr(error))
            if not isinstance(error, DeviceError):
                swallow(finish, error)

    def _put(self, entry: Entry | None, *, may_wait: bool) -> None:
        if entry is None:
            return
        facts, reading = entry.facts, entry.reading
        if (last := self._last_facts) is not None:  # counted here, since a restarted collector could not
            facts.lap, facts.repeat = last.lap + (facts.step < last.step), (last.repeat + 1) * (facts.step == last.step)
        self.last_step, self._last_facts, facts.unobserved_because = facts.step, facts, reading.unobserved_because
        entry.suspicion, facts.is_rough = self.link.lookout.grade(facts, reading, entry.layout.names), reading.is_rough
        if reading.is_rough and reading.histogram and not reading.summaries[reading.histogram.position].is_finite:
            reading.histogram = None  # it would be shown with counts that are not known
        if self._outbox.put(entry):
            self.once.warn("full", f"the outbox of {self.settings.run} is full; the oldest healthy steps are dropped")
        if entry.suspicion == Suspicion.NON_FINITE:
            self._has_applied_nan = True
            self._get_out(entry, may_wait)

    def _get_out(self, entry: Entry, may_wait: bool) -> None:
        """The next line of the loop may end the process, so this is the one place where a step waits, briefly."""
        link = self.link
        if link.urgent is None or link.urgent.sequence <= self._outbox.acked:
            link.urgent = entry
        self._sender.wake()
        if may_wait and not self._sender.is_this_thread and (now_s := time.monotonic()) >= self._may_wait_s:
            self._may_wait_s, sequence = now_s + _BETWEEN_WAITS_FOR_NAN_S, link.urgent.sequence
            if not self._sender.wait(lambda: link.seen >= sequence, 0 if link.is_unanswered else _WAIT_FOR_NAN_S):
                text = f"{self.settings.run} step {entry.facts.step}: {_what_is_bad(entry)}"
                say(logging.WARNING, f"{text}; the collector has not heard of it yet")

    def pass_over_step(self) -> None:
        """For a step that goes unchecked, as a notice has said. It still shows that the job has not stalled."""
        if not self.is_dormant or self._wake():
            next(clock)

    def lose_step(self, topic: str, reason: str) -> None:
        self._outbox.lose_one()
        self.once.warn(topic, f"a step of {self.settings.run} went unchecked: {reason} (repeats are only counted)")

    def give_notice(self, text: str) -> None:
        """Opens a `monitoring_gap` for steps that are not being seen."""
        if (topic := topic_of(text := clean_name(text))) not in self.link.notices:
            notice = Notice(self.last_step + (self._last_facts is not None), text)
            self.link.notices = self.link.notices | {topic: notice}

    def withdraw_notice(self, text: str) -> None:
        """It no longer holds, and may be given again."""
        self.link.notices = {topic: one for topic, one in self.link.notices.items() if topic != topic_of(text)}

    def has_applied_nan(self, *, wait: bool) -> bool:
        """Among the steps whose figures are known. With `wait` that is all of them, unless the device has hung."""
        if wait:
            wait_until(self._backlog.finish_ready, _WAIT_FOR_DEVICE_S)
        return self._has_applied_nan

    def verdict(self, timeout_s: float | None) -> Verdict | None:
        """The collector's verdict on every step so far, or None if it does not come in time."""
        with self._turn_to_ask(timeout_s) as (has_turn, left_s):
            verdict = self._ask(left_s, None) if has_turn and self.is_live else None
            return verdict or self._final  # a signal's handler may have closed the stream meanwhile

    @guarded
    def close(self, timeout_s: float | None = None) -> None:
        with self._turn_to_ask(timeout_s) as (has_turn, left_s):
            if self.is_dormant:
                self._say_last_words()  # a NaN in the worker's first step wakes it
            if self.is_dormant:
                self.is_live = False
            elif not has_turn:
                self.close_in_background()
            elif self.is_live:
                farewell = self._endings.at_close()
                self._close(farewell, left_s, stays=self._endings.may_yet_crash)

    @guarded
    def _close_at_exit(self) -> None:
        with self._asking:
            farewell = self._endings.at_exit()
            if self.is_live:
                self._close(farewell, None, stays=False)
            elif farewell.ending == Ending.CRASHED and self._endings.may_yet_crash and self._final is not None:
                self._report_crash_after_close(farewell)

    @contextmanager
    def _turn_to_ask(self, timeout_s: float | None) -> Iterator[tuple[bool, float | None]]:
        """Waits for another thread, which may be closing the stream. Gives whether that is done, and the time left."""
        began_s = time.monotonic()
        wait_s = -1 if timeout_s is None else min(timeout_s, threading.TIMEOUT_MAX)
        has_turn = self._asking.acquire(timeout=wait_s)
        try:
            yield has_turn, None if timeout_s is None else max(timeout_s - (time.monotonic() - began_s), 0)
        finally:
            if has_turn:
                self._asking.release()

    def _report_crash_after_close(self, farewell: Farewell) -> None:
        if self._sender.is_running:
            self._sender.stop_at_s = math.inf
        elif self.settings.endpoints:
            self._sender.stop()
            self.link.begin_connection()
            self._sender = Sender(self.link, self._endpoint, self.settings.keys, None)
            self._sender.start()
        self._ask(None, farewell)
        self._sender.stop()

    def _close(self, farewell: Farewell, timeout_s: float | None, *, stays: bool) -> None:
        self._say_last_words()
        self.is_live = False
        try:
            self._final = self._ask(timeout_s, farewell)
        finally:
            self.link.is_closed = True
            if stays and self._final is not None:  # to see whether the exception in flight ends the script
                self._sender.on_stop = lambda: None
                self._sender.stop_at_s = time.monotonic() + _WAIT_FOR_CRASH_S
            else:
                self._sender.stop()
        if self._final is None and not self.link.superseded:
            self._tell_undelivered()

    def _say_last_words(self) -> None:
        self._do_chores()
        if last_words := self.before_close():
            guarded(last_words)()

    def _tell_undelivered(self) -> None:
        if count := self._outbox.last_sequence - self._outbox.merged:
            text = f"{counted(count, 'step')} of {self.settings.run} did not reach the collector"
            text += f", up to step {self.last_step}"
            bad = next((one for one in self._outbox.undelivered() if one.suspicion == Suspicion.NON_FINITE), None)
            say(logging.WARNING, text + (f". Among them is step {bad.facts.step}: {_what_is_bad(bad)}" if bad else ""))

    def close_in_background(self) -> None:
        """For a garbage collector's callback, which may run on any thread and under any lock."""
        if self.is_live:
            self._sender.close_requested = self.close

    def do_in_background(self, chore: Callable[[], None]) -> None:
        """As `close_in_background`. It is done before the stream next asks for a verdict, or closes."""
        self._chores.append(chore)

    def _do_chores(self) -> None:
        with self._chore_lock:
            while self._chores:
                guarded(self._chores.popleft())()

    def _tick(self) -> None:
        self._do_chores()
        self._backlog.finish_ready()
        if self.link.superseded:
            self.close_in_background()

    def _ask(self, timeout_s: float | None, farewell: Farewell | None) -> Verdict | None:
        self._do_chores()
        began_s = time.monotonic()
        if not wait_until(self._backlog.finish_ready, _WAIT_FOR_DEVICE_S if timeout_s is None else timeout_s / 2):
            if farewell is None:
                return None
            for _ in range(self._backlog.give_up()):
                self.lose_step("device", _DEVICE_IS_BEHIND)
        timeout_s = timeout_s and timeout_s - (time.monotonic() - began_s)
        wait_s = _WAIT_FOR_PEERS_AT_CLOSE_S if farewell else _WAIT_FOR_PEERS_S
        wait_s = wait_s if timeout_s is None else max(0.0, min(wait_s, timeout_s / 2))
        number, sequence = next(self._query_numbers), self._outbox.last_sequence
        return self._sender.ask(Query(number, sequence, wait_s, farewell is not None, *farewell or ()), timeout_s)


def _what_is_bad(entry: Entry) -> str:
    position, norm = entry.reading.standout()
    if not math.isnan(norm):
        return f"the loss is {entry.facts.loss}"
    return (
        "a gradient is not finite" if entry.is_thin else f"the gradient of {entry.layout.names[position]} is not finite"
    )
