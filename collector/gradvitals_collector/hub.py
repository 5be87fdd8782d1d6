"""The collector's side of the protocol: frames in, replies out. No sockets, and time is an argument."""

import math
from collections import defaultdict
from dataclasses import dataclass

from gradvitals_collector.announcements import Addressed, announce, histogram_request, told_before
from gradvitals_collector.detectors.monitoring_gap import failing_store, unseen_steps
from gradvitals_collector.gather import MERGE_DEADLINE_S, Rank
from gradvitals_collector.intake import Intake
from gradvitals_collector.keeper import Keeper
from gradvitals_collector.live import LiveRun, RefusedError, SupersededError
from gradvitals_collector.rejections import Rejections
from gradvitals_protocol import messages as m
from gradvitals_protocol.codec import ProtocolError, VersionError, decode
from gradvitals_protocol.incidents import Severity
from gradvitals_protocol.limits import MAX_RANKS, MAX_STEP
from gradvitals_protocol.text import check_run_name, is_clean

_WINDOWS_BYTES = 64 * 2**20  # shared among the connected ranks, so that backlogs wait in their outboxes
_ANSWER_EVERY_S, _MOST_UNANSWERED_BYTES = 0.25, 2**20  # each answer costs a fifth of a step
_WATCH_EVERY_S = 1.0
_PROBE_AFTER_S = 1.5

Replies = dict[bytes, list[m.Message]]  # by peer


@dataclass(slots=True, eq=False)
class _Session:
    peer: bytes
    run: LiveRun
    rank: Rank
    intake: Intake
    previewed: int = 0
    quiet_until_s: float = 0.0  # steps need no answer before then,
    quiet_bytes: int = 0  # and for this many bytes
    query: m.Query | None = None
    answer_by_s: float = 0.0


class Hub:
    """`receive` answers what needs no disk. `settle` stores what is urgent and then tells of it."""

    def __init__(self, url: str, keeper: Keeper, most_peers: float = math.inf) -> None:
        self.keeper, self.runs = keeper, keeper.runs
        self.rejections = Rejections()
        self.last_alert_s = self._watched_s = -math.inf
        self.most_peers, self.url = most_peers, url
        self._sessions: dict[bytes, _Session] = {}
        self._current: dict[tuple[str, int], _Session] = {}  # by run and rank
        self._asking: set[_Session] = set()
        self._held_up: dict[_Session, int] = {}  # with the last `merged` that each was told
        self._to_acknowledge: set[_Session] = set()
        self._unsettled: set[_Session | LiveRun] = set()
        self._replies: Replies = defaultdict(list)

    @property
    def peers(self) -> int:
        return len(self._sessions)

    @property
    def is_settled(self) -> bool:
        return not self._unsettled

    def receive(self, peer: bytes, frame: bytes | memoryview, now_s: float) -> None:
        """A known peer is answered, which is how it tells that the collector is alive. Steps share an answer."""
        message = None
        if session := self._sessions.get(peer):
            self._held_up.pop(session, None)
        for message in decode(frame):
            try:
                if type(message) is m.Hello:
                    session = self._greet(peer, message, now_s)
                elif isinstance(message, ProtocolError):
                    raise message
                elif session is not None:
                    self._handle(session, message, now_s)
            except (RefusedError, VersionError) as error:
                self._replies[peer] = [m.Refusal(str(error), final=isinstance(error, SupersededError))]
                self.rejections.add(error)
            except Exception as error:  # `isolated` would cost each message a generator
                self.rejections.add(error)
        if session is not None and peer in self._sessions:
            rank = session.rank
            rank.last_heard_s, rank.gone_since_s = now_s, None
            if rank.is_silent:
                session.run.hear_again(rank)
            session.quiet_bytes -= len(frame)
            if type(message) is not m.Step or session.quiet_bytes < 0 or now_s >= session.quiet_until_s:
                session.quiet_until_s = now_s + _ANSWER_EVERY_S
                self._to_acknowledge.add(session)
            if session.run.unannounced:
                self._unsettled.add(session.run)
        elif peer not in self._replies:
            self._replies[peer] = [m.Restart()]

    def tick(self, now_s: float) -> None:
        """Call it often, and `settle` after it."""
        is_watching = abs(now_s - self._watched_s) >= _WATCH_EVERY_S
        for run in self.runs.values():
            if is_watching or run.gatherer.is_waiting:
                with self.rejections.isolated():
                    run.advance(now_s)
                    if is_watching:
                        self._watch(run, now_s)
            if run.unannounced:
                self._unsettled.add(run)
        if is_watching:
            self._watched_s = now_s
            for session in self._sessions.values():
                if now_s - session.rank.last_heard_s > _PROBE_AFTER_S:
                    self._to_acknowledge.add(session)  # fails if the connection has closed
        for session, told in list(self._held_up.items()):
            if session.rank.merged > told:
                self._to_acknowledge.add(session)
        self._unsettled |= self._asking

    def settle(self, now_s: float) -> None:
        unsettled, self._unsettled = self._unsettled, set()
        due = [one for one in self._asking & unsettled if now_s >= one.answer_by_s or not one.rank.waiting]
        asked = {session.run for session in due}
        closing = {session.run for session in due if session.rank.closed}
        runs = asked | {one for one in unsettled if isinstance(one, LiveRun)}
        for run in closing:
            with self.rejections.isolated():
                self._watch(run, now_s)
        if urgent := closing | {run for run in runs if run.is_urgent}:
            with self.rejections.isolated():
                self.keeper.checkpoint(now_s, urgent)
        for run in runs:
            with self.rejections.isolated():
                self._announce(run, math.inf if run in asked else now_s, now_s)
        for session in due:
            with self.rejections.isolated():
                self._answer(session)

    def take_replies(self) -> Replies:
        """Each peer's end with its latest cursors."""
        due, self._to_acknowledge = self._to_acknowledge, set()
        for session in due:
            rank, share = session.rank, max(len(self._sessions), session.run.gatherer.world_size)
            ack = m.Ack(rank.stored, rank.merged, max(rank.received, session.previewed), _WINDOWS_BYTES // share)
            self._replies[session.peer].append(ack)
            session.quiet_bytes = min(ack.window_bytes // 4, _MOST_UNANSWERED_BYTES)
            if session in self._held_up:
                self._held_up[session] = ack.merged
        replies, self._replies = self._replies, defaultdict(list)
        return replies

    def tend(self, now_s: float) -> None:
        """Call it about once a second."""
        with self.rejections.isolated():
            self.keeper.tend(now_s)
        self._forget_archived()

    def disconnected(self, peer: bytes, now_s: float) -> None:
        if session := self._sessions.get(peer):
            session.rank.gone_since_s = now_s
            self._forget(session)

    def excuse(self, seconds: float, now_s: float) -> None:
        for run in self.runs.values():
            run.excuse(seconds, now_s)

    def give_up_on_all(self, now_s: float) -> None:
        """For a caller that knows that every agent's process has ended."""
        for run in self.runs.values():
            for rank in run.ranks.values():
                rank.gone_since_s = -math.inf
            self._watch(run, now_s)
            self._unsettled.add(run)

    def _handle(self, session: _Session, message: m.Message, now_s: float) -> None:
        run, rank = session.run, session.rank
        match message:
            case m.Step() | m.Chunk():
                if part := session.intake.add(message):
                    run.add(rank, part, now_s)
            case m.Pulse() if 0 <= message.idle_s < math.inf and is_clean(message.place):
                rank.idle_s, rank.place = message.idle_s, message.place
                if message.is_held_up:
                    self._held_up[session] = 0
            case m.Urgent():
                pass
            case m.Layout():
                session.intake.set_layout(message)
            case m.Preview():
                (intake := Intake(rank.hello.rank)).set_layout(message.layout)
                if (part := intake.add(message.step)) and part.is_non_finite and part.sequence > rank.received:
                    run.foresee(rank, part, now_s)
                    session.previewed = part.sequence
            case m.Query() if message.last_sequence <= MAX_STEP and message.wait_s >= 0 and is_clean(message.cause):
                run.account_for(rank, message.last_sequence, now_s)
                if message.ending == m.Ending.CRASHED and not any(one.cause for one in run.ranks.values()):
                    # Finds the peers that had gone before it, and so may be its cause.
                    self._to_acknowledge.update(one for one in self._sessions.values() if one.run is run)
                if message.closing:
                    run.close(rank, message.ending, message.cause)
                session.query, session.answer_by_s = message, now_s + min(message.wait_s, MERGE_DEADLINE_S)
                self._asking.add(session)
                self._unsettled.add(session)
            case m.Notice() if 0 <= message.step <= MAX_STEP and is_clean(message.text):
                run.report([unseen_steps(message, rank.hello.rank)], message.step, now_s)
            case _:
                raise ProtocolError(f"an agent cannot send this {type(message).__name__}")

    def _greet(self, peer: bytes, hello: m.Hello, now_s: float) -> _Session:
        _check_hello(hello)
        if (known := self._sessions.get(peer)) and (known.run.name, known.rank.hello.rank) != (hello.run, hello.rank):
            raise RefusedError("a connection serves one rank of one run")
        if len(self._sessions) >= self.most_peers and (hello.run, hello.rank) not in self._current:
            raise RefusedError(f"the collector's limit on open files allows {self.most_peers:,} ranks in all")
        is_new, run = hello.run not in self.runs, self.keeper.admit(hello.run, hello.world_size, now_s)
        if is_new:  # another may have made room for it
            self._forget_archived()
        ranks = run.ranks
        rank = run.join(hello, now_s)
        replaced = (
            [] if run.ranks is ranks else [index for index, old in ranks.items() if run.ranks.get(index) is not old]
        )
        for index in (*replaced, hello.rank):
            self._forget(self._current.get((run.name, index)))
        session = self._sessions[peer] = self._current[run.name, hello.rank] = _Session(
            peer, run, rank, Intake(hello.rank)
        )
        self._replies[peer].append(m.Welcome(self.url))
        if hello.rank == 0:
            self._replies[peer] += told_before(run)
        return session

    def _forget_archived(self) -> None:
        for session in [one for one in self._sessions.values() if self.runs.get(one.run.name) is not one.run]:
            self._forget(session)

    def _forget(self, session: _Session | None) -> None:
        if session is not None:
            del self._sessions[session.peer], self._current[session.run.name, session.rank.hello.rank]
            self._asking.discard(session)
            self._to_acknowledge.discard(session)
            self._held_up.pop(session, None)

    def _watch(self, run: LiveRun, now_s: float) -> None:
        failure = self.keeper.failure
        run.watch(now_s, [failing_store(run.step_number, failure)] if failure else [])
        self._send(run, histogram_request(run))

    def _announce(self, run: LiveRun, due_by_s: float, now_s: float) -> None:
        if any(entry.incident.severity != Severity.INFO for entry in run.unannounced):
            self.last_alert_s = now_s
        self._send(run, announce(run, due_by_s, now_s, lambda rank: (run.name, rank) in self._current))

    def _send(self, run: LiveRun, messages: Addressed) -> None:
        for rank, message in messages:
            if rank is not None and (session := self._current.get((run.name, rank))):
                self._replies[session.peer].append(message)

    def _answer(self, session: _Session) -> None:
        self._asking.remove(session)
        assert session.query is not None
        self._to_acknowledge.add(session)
        log = session.run.log
        earlier = sum(entry.number < log.first_of_attempt for entry in log.entries)
        self._replies[session.peer].append(m.Verdict(session.query.number, session.run.audit(), log.incidents, earlier))


def _check_hello(hello: m.Hello) -> None:
    try:
        check_run_name(hello.run)
    except ValueError as error:
        raise RefusedError(str(error)) from None
    if not 0 <= hello.rank < hello.world_size <= MAX_RANKS:
        raise RefusedError(f"rank {hello.rank} of {hello.world_size} is out of range (at most {MAX_RANKS} ranks)")
    texts = (hello.stream, hello.host, hello.library_version, hello.code, hello.framework)
    if not (0 <= hello.acked <= MAX_STEP and math.isfinite(hello.started_at_s) and all(map(is_clean, texts))):
        raise RefusedError("the greeting holds a value that is out of range")
