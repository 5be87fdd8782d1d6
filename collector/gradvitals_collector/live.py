"""A run whose ranks are connected: who has joined, what each has sent, and whether it is still there."""

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from gradvitals_collector.blame import cause_of
from gradvitals_collector.config import Config
from gradvitals_collector.detectors import WATCHES
from gradvitals_collector.detectors.base import Finding
from gradvitals_collector.detectors.monitoring_gap import lost_history, lost_steps
from gradvitals_collector.detectors.non_finite import NonFinite
from gradvitals_collector.detectors.rank_silent import RankSilent
from gradvitals_collector.figures import Figures
from gradvitals_collector.gather import START, Gatherer, Rank, position_of
from gradvitals_collector.intake import RankStep, count_of
from gradvitals_collector.merge import MergedStep, Merger
from gradvitals_collector.run import Run
from gradvitals_collector.thin import merge_thin
from gradvitals_protocol.incidents import Kind, Severity
from gradvitals_protocol.limits import MAX_RANKS, MAX_STEP
from gradvitals_protocol.messages import UNOBSERVED, Ending, Hello

_SURELY_GONE_S = 2.0
_FORGOTTEN = "the collector has no record of this run's earlier steps, so its detectors start afresh."


class RefusedError(Exception):
    """A stream cannot join; the message goes to its training log."""


class SupersededError(RefusedError):
    pass


class LiveRun(Run):
    """A checkpoint writes it only if `is_changed`. The tests' wire fails on any change that leaves that unset."""

    UNSTORED = (*Run.UNSTORED, "superseded", "is_changed", "has_new_ranks", "_mergers")

    def __init__(self, name: str, world_size: int, config: Config) -> None:
        self.superseded: deque[str] = deque(maxlen=MAX_RANKS)
        self.is_changed = self.has_new_ranks = True  # since the last checkpoint
        self.ended_s: float | None = None
        self._mergers = {use: Merger() for use in ("in turn", "out of turn", "thin")}
        super().__init__(name, world_size, config)

    def begin_attempt(self, gatherer: Gatherer) -> None:
        super().begin_attempt(gatherer)
        self._foreseen = START, False  # the last non-finite step that was checked early, and whether it was applied

    def join(self, hello: Hello, now_s: float) -> Rank:
        """A new attempt begins with a new stream for a rank that is taken, or for one beyond a world that has run."""
        holder = self.ranks.get(hello.rank)
        if holder is not None and holder.hello.stream == hello.stream:
            self.account_for(holder, hello.acked, now_s)
            if not holder.closed:  # it may have been taken for dead, and its run archived
                holder.is_silent, self.ended_s, self.is_changed = False, None, True
            return holder
        if hello.stream in self.superseded or (holder and hello.started_at_s < holder.hello.started_at_s):
            raise SupersededError(f"a later process has taken over the run name {self.name!r}")
        if holder is not None or (hello.rank >= self.gatherer.world_size and self.last is not None):
            self._restart(hello, holder.last_heard_s if holder else math.inf, now_s)
        self.gatherer.world_size = max(self.gatherer.world_size, hello.world_size)
        self.auditor.meet(hello)
        rank = self.gatherer.ranks[hello.rank] = Rank(hello, hello.acked, now_s, now_s, hello.acked, hello.acked)
        rank.is_given_up = self.gatherer.has_given_up_on_unmet
        self.is_changed, self.has_new_ranks, self.ended_s = True, True, None
        if hello.acked:
            self.report([lost_history(self.step_number, _FORGOTTEN)], self.step_number, now_s)
        return rank

    def _restart(self, hello: Hello, old_attempt_ended_s: float, now_s: float) -> None:
        """A rank of the new launch may have come first, and found its own place in the old attempt empty."""
        gatherer = Gatherer(hello.world_size)
        for rank in list(self.ranks.values()):
            if rank.joined_s > old_attempt_ended_s and rank.hello.world_size == hello.world_size and not rank.closed:
                self.gatherer.hand_over(rank, gatherer)
        self.advance(now_s, everything=True)
        if self.ended_s is None:
            self._tell_of_the_old_attempt(now_s)
        self.superseded.extend(rank.hello.stream for rank in self.ranks.values())
        self.begin_attempt(gatherer)

    def _tell_of_the_old_attempt(self, now_s: float) -> None:
        """A job that is restarted before its silence could page must not die again and again unnoticed."""
        for rank in self.ranks.values():
            if not rank.closed and (rank.gone_since_s is not None or now_s - rank.last_heard_s > _SURELY_GONE_S):
                rank.is_silent, rank.gone_since_s = True, min(rank.gone_since_s or now_s, now_s)
        for finding in RankSilent().check(self, math.inf):
            if not any(rank.ending == Ending.CRASHED for rank in self.ranks.values()):
                severity = Severity.WARNING if finding.severity == Severity.CRITICAL else finding.severity
                finding = replace(finding, severity=severity, text=f"{finding.text} The run has been restarted.")
            self.report([finding], self.step_number, now_s)

    def add(self, rank: Rank, part: RankStep, now_s: float) -> None:
        """Applies a step once, however often it is sent."""
        if part.sequence <= rank.received:
            return
        if part.sequence > rank.counted:
            self.account_for(rank, part.sequence - 1, now_s, next_step=part.facts.step)
            rank.counted = part.sequence
            self.counts["raw" if part.raw else "summary"] += 1
            if unobserved := count_of(UNOBSERVED, part.states):
                self.counts["unobserved"] += unobserved
        rank.received, rank.idle_s, rank.place, self.is_changed = part.sequence, 0.0, None, True
        rank.own_norm = part.own_norms[-1] if part.own_norms else None
        if self.gatherer.skip_over(rank, part):
            self._apply_parts({rank.hello.rank: part}, now_s)
        elif not self.gatherer.add(rank, part, now_s):
            self._check_late(rank, part, now_s)
        else:
            if self.gatherer.is_full(rank.position):
                self.advance(now_s)
            if rank.waiting and part.is_non_finite:
                self.foresee(rank, part, now_s)

    def hear_again(self, rank: Rank) -> None:
        """Of a rank that was taken for dead."""
        rank.is_silent, self.is_changed = False, True

    def close(self, rank: Rank, ending: Ending, cause: str | None) -> None:
        """A rank may close twice, if the exception that it closed under goes on to end its script."""
        if rank.ending != ending:
            rank.ending, rank.cause, self.ended_s, self.is_changed = ending, cause, None, True

    def account_for(self, rank: Rank, sequence: int, now_s: float, next_step: int = 0) -> None:
        """Counts as lost whatever has not come of the rank's steps up to `sequence`."""
        if (lost := sequence - rank.counted) > 0:
            rank.counted = rank.received = sequence
            self.counts["dropped"] = min(self.counts["dropped"] + lost, MAX_STEP)
            step = rank.position[1] + 1 or max(next_step - lost, 0)
            self.report([lost_steps(lost, rank.hello.rank, step)], step + lost - 1, now_s)

    def advance(self, now_s: float, *, everything: bool = False) -> None:
        for parts in self.gatherer.release(math.inf if everything else now_s):
            self.is_changed = True
            self._apply_parts(parts, now_s)

    def foresee(self, rank: Rank, part: RankStep, now_s: float) -> None:
        """A NaN opens its incident on arrival: the steps or the ranks that it would wait for may never come."""
        facts, (position, was_applied) = part.facts, self._foreseen
        if part.is_finite and facts.loss_scale is not None:  # the rank that holds the overflow decides the skip
            return
        is_known = (
            position > self.gatherer.released and position_of(part) >= position and was_applied >= facts.is_applied
        )
        if not (is_known or self.is_paging(Kind.NON_FINITE)):
            self._foreseen = position_of(part), facts.is_applied
            parts = self.gatherer.parts_at(position_of(part)) | {rank.hello.rank: part}
            early = [replace(finding, is_provisional=True) for finding in self._non_finite_in(parts)]
            self.report(early, facts.step, now_s, parts)

    def report(
        self, findings: Sequence[Finding], step: int, now_s: float, parts: Mapping[int, RankStep] | None = None
    ) -> None:
        """For what is found between merged steps. The `parts` that it was found in may hold a histogram."""
        for finding in findings:
            self.log.report(finding, step, now_s)
        self._record(findings, now_s, parts or {})

    def _record(self, findings: Sequence[Finding], now_s: float, parts: Mapping[int, RankStep]) -> None:
        self.is_changed = True
        for finding in findings:
            self.recorder.add_loose(finding)
        self.follow_up(now_s, parts)

    def watch(self, now_s: float, others: Iterable[Finding] = ()) -> None:
        """Judges the ranks by the clock. Call it about once a second."""
        config = self.config.rank_silent
        for rank in self.ranks.values():
            is_gone = rank.gone_since_s is not None and now_s - rank.gone_since_s > config.seconds
            is_silent = not rank.closed and (is_gone or now_s - rank.last_heard_s > config.connected_seconds)
            if is_silent > rank.is_silent:
                rank.is_silent = self.is_changed = True
        if (is_over := self.ending is not None) and self.ended_s is not None:
            return
        self.advance(now_s, everything=is_over)
        findings = [*(finding for watch in WATCHES for finding in watch.check(self, now_s)), *others]
        has_closed = self.log.report_timed(findings, self.step_number, now_s)
        if self.log.news:
            self._record(findings, now_s, {})
        ended_s = now_s if is_over else None
        if findings or has_closed or ended_s != self.ended_s:
            self.ended_s, self.is_changed = ended_s, True

    def excuse(self, seconds: float, now_s: float) -> None:
        """For time in which the collector itself was not listening."""
        self.away_until_s = now_s
        self.gatherer.excuse(seconds)
        self.ended_s = self.ended_s and self.ended_s + seconds
        for rank in self.ranks.values():
            rank.joined_s += seconds
            rank.last_heard_s += seconds
            rank.gone_since_s = rank.gone_since_s and rank.gone_since_s + seconds

    def _merge(self, parts: dict[int, RankStep], use: str) -> Figures:
        world_size = self.gatherer.world_size
        if not any(part.is_thin for part in parts.values()):
            return self._mergers[use].merge(parts, world_size)
        thin = merge_thin(self._mergers["thin"], parts, world_size)
        whole = {rank: part for rank, part in parts.items() if not part.is_thin}
        if not any(part.is_non_finite for part in whole.values()):
            return thin
        step = self._mergers["out of turn"].merge(whole, world_size)  # the ranks that saw a NaN have kept its detail
        step.cause, step.facts, step.total = cause_of(step, self.ranks), thin.facts, thin.total
        step.absent_ranks, step.is_incomplete = thin.absent_ranks, thin.is_incomplete
        return step.without_ranks()

    def _apply_parts(self, parts: dict[int, RankStep], now_s: float) -> None:
        self.apply(self._merge(parts, "in turn"), now_s)

    def _check_late(self, rank: Rank, part: RankStep, now_s: float) -> None:
        """It gives no figures now, but a NaN in it must be heard."""
        number, parts = part.facts.step, {rank.hello.rank: part}
        if part.is_non_finite:
            if self.last_clean_step is not None and self.last_clean_step >= number:
                self.last_clean_step = number - 1 if number else None
            self.report(self._non_finite_in(parts), number, now_s, parts)
        elif part.histogram:
            self.follow_up(now_s, parts)

    def _non_finite_in(self, parts: dict[int, RankStep]) -> list[Finding]:
        step = self._merge(parts, "out of turn")
        step.cause = cause_of(step, self.ranks) if isinstance(step, MergedStep) else step.cause
        self.auditor.latch(step)
        return list(NonFinite().check(step, self))
