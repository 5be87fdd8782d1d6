"""The collector's side of the protocol: frames in, replies out. No sockets, and time is an argument."""

import logging
import math
from collections import defaultdict
from dataclasses import dataclass, field

from gradvitals_collector.config import DEFAULTS, Config
from gradvitals_collector.detectors.monitoring_gap import unseen_steps
from gradvitals_collector.gather import MERGE_DEADLINE_S, Rank
from gradvitals_collector.intake import Intake
from gradvitals_collector.run import RefusedError, Run, SupersededError
from gradvitals_protocol import messages as m
from gradvitals_protocol.codec import ProtocolError, VersionError, decode
from gradvitals_protocol.incidents import Severity
from gradvitals_protocol.limits import MAX_NAME_BYTES, MAX_RANKS, MAX_STEP
from gradvitals_protocol.text import check_run_name, is_clean, printable

MAX_RUNS = 1000
_ABANDONED_S = 3600.0
_MOST_COMPLAINTS = 100
_LEVELS = {Severity.INFO: logging.DEBUG, Severity.WARNING: logging.WARNING, Severity.CRITICAL: logging.ERROR}
_log = logging.getLogger(__name__)

Replies = dict[bytes, list[m.Message]]  # by peer


@dataclass(slots=True)
class _Session:
    run: Run
    rank: Rank
    intake: Intake = field(default_factory=Intake)


class Hub:
    def __init__(self, url: str, config: Config = DEFAULTS) -> None:
        self.runs: dict[str, Run] = {}
        self.rejected_messages = 0
        self.last_alert_s = -math.inf
        self._url, self._config = url, config
        self._sessions: dict[bytes, _Session] = {}
        self._peers: dict[str, bytes] = {}  # each stream's current connection
        self._queries: dict[bytes, tuple[int, float]] = {}  # number and deadline
        self._replies: Replies = defaultdict(list)
        self._complaints: set[str] = set()

    def receive(self, peer: bytes, frame: bytes | memoryview, now_s: float) -> Replies:
        """Every frame of a known peer is answered, which is how an agent tells that the collector is alive."""
        for message in decode(frame):
            try:
                if isinstance(message, ProtocolError):
                    raise message
                self._handle(peer, message, now_s)
            except (RefusedError, VersionError) as error:
                self._replies[peer] = [m.Refusal(str(error), final=isinstance(error, SupersededError))]
                self.reject(error)
            except Exception as error:  # one peer's message must not take other runs down, whatever it sets off
                self.reject(error)
        if session := self._sessions.get(peer):
            session.run.last_heard_s = session.rank.last_heard_s = now_s
            self._replies[peer].append(m.Ack(session.rank.acked))
            self._announce(session.run, now_s)
        elif peer not in self._replies:
            self._replies[peer] = [m.Restart()]
        if peer in self._queries:
            self._answer(peer, now_s)
        return self._take_replies()

    def tick(self, now_s: float) -> Replies:
        for run in self.runs.values():
            try:
                run.advance(now_s)
            except Exception as error:  # as in `receive`
                self.reject(error)
            self._announce(run, now_s)
        for peer in list(self._queries):
            self._answer(peer, now_s)
        return self._take_replies()

    def reject(self, error: Exception) -> None:
        """Counts a bad message, and logs each kind of complaint once."""
        self.rejected_messages += 1
        text = printable(str(error)[:MAX_NAME_BYTES])
        kind = "".join(c for c in text if not c.isdigit())
        if kind not in self._complaints and len(self._complaints) < _MOST_COMPLAINTS:
            self._complaints.add(kind)
            expected = isinstance(error, ProtocolError | RefusedError)
            _log.warning("rejected a message: %s (repeats are only counted)", text, exc_info=not expected)

    def _handle(self, peer: bytes, message: m.Message, now_s: float) -> None:
        if isinstance(message, m.Hello):
            self._greet(peer, message, now_s)
            return
        if (session := self._sessions.get(peer)) is None:
            return
        run, rank = session.run, session.rank
        match message:
            case m.Layout():
                session.intake.set_layout(message)
            case m.Step() | m.Chunk():
                if part := session.intake.add(message):
                    run.add(rank, part, now_s)
            case m.Query() if message.last_sequence <= MAX_STEP and message.wait_s >= 0:
                rank.closed |= message.closing
                run.account_for(rank, message.last_sequence, now_s)
                self._queries[peer] = message.number, now_s + min(message.wait_s, MERGE_DEADLINE_S)
            case m.Notice() if 0 <= message.step <= MAX_STEP and is_clean(message.text):
                run.log.report(unseen_steps(message, rank.hello.rank), message.step, now_s)
            case _:
                raise ProtocolError(f"an agent cannot send this {type(message).__name__}")

    def _greet(self, peer: bytes, hello: m.Hello, now_s: float) -> None:
        _check_hello(hello)
        self._forget(peer)
        if hello.run not in self.runs:
            self._make_room(now_s)
            self.runs[hello.run] = Run(hello.run, hello.world_size, now_s, self._config)
        run = self.runs[hello.run]
        ranks = run.ranks
        rank = run.join(hello, now_s)
        for old in [] if run.ranks is ranks else ranks.values():
            if run.ranks.get(old.hello.rank) is not old:
                self._forget(self._peers.get(old.hello.stream))
        self._forget(self._peers.get(hello.stream))
        self._sessions[peer], self._peers[hello.stream] = _Session(run, rank), peer
        self._replies[peer].append(m.Welcome(self._url))
        if hello.rank == 0:  # an alert may have gone down with the stream's last connection
            self._replies[peer] += [m.Alert(entry.incident) for entry in run.log.open.values() if not entry.is_silenced]

    def _make_room(self, now_s: float) -> None:
        if len(self.runs) < MAX_RUNS:
            return
        over = [r for r in self.runs.values() if r.state(now_s) == "finished" or now_s - r.last_heard_s > _ABANDONED_S]
        if not over:
            raise RefusedError(f"the collector already has its limit of {MAX_RUNS} live runs")
        for rank in self.runs.pop(min(over, key=lambda run: run.last_heard_s).name).ranks.values():
            self._forget(self._peers.get(rank.hello.stream))

    def _forget(self, peer: bytes | None) -> None:
        if peer is not None and (session := self._sessions.pop(peer, None)):
            self._peers.pop(session.rank.hello.stream, None)
            self._queries.pop(peer, None)

    def _announce(self, run: Run, now_s: float) -> None:
        """Tells the lowest live rank and the rank that is named, so that a large job's log has each incident once."""
        while run.log.unannounced:
            incident = run.log.unannounced.pop(0)
            _log.log(_LEVELS[incident.severity], "%s: %s", incident.severity, incident.message)
            if incident.severity != Severity.INFO:
                self.last_alert_s = now_s
            lowest = min(run.ranks, key=lambda index: (run.ranks[index].closed, index))
            for index in {lowest, incident.rank} & run.ranks.keys():
                if index is not None and (peer := self._peers.get(run.ranks[index].hello.stream)):
                    self._replies[peer].append(m.Alert(incident))

    def _answer(self, peer: bytes, now_s: float) -> None:
        number, deadline_s = self._queries[peer]
        session = self._sessions[peer]
        if now_s >= deadline_s or session.run.gatherer.has_released(session.rank):
            del self._queries[peer]
            session.run.check_waiting(session.rank, now_s)
            self._announce(session.run, now_s)
            self._replies[peer].append(m.Verdict(number, session.run.audit(), session.run.log.incidents))

    def _take_replies(self) -> Replies:
        replies, self._replies = self._replies, defaultdict(list)
        return replies


def _check_hello(hello: m.Hello) -> None:
    try:
        check_run_name(hello.run)
    except ValueError as error:
        raise RefusedError(str(error)) from None
    if not 0 <= hello.rank < hello.world_size <= MAX_RANKS:
        raise RefusedError(f"rank {hello.rank} of {hello.world_size} is out of range (at most {MAX_RANKS} ranks)")
    texts = (hello.stream, hello.host, hello.library_version, hello.code, hello.framework)
    if not 0 <= hello.acked <= MAX_STEP or not all(map(is_clean, texts)):
        raise RefusedError("the greeting holds a value that is out of range")
