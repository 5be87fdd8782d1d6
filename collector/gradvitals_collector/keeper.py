"""Keeps the runs: the live ones in memory and checkpointed, and the others in the store until their time is up."""

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gradvitals_collector.config import Config, Retention
from gradvitals_collector.detectors.monitoring_gap import lost_history
from gradvitals_collector.frozen import DamagedError, freeze
from gradvitals_collector.incident_log import Entry
from gradvitals_collector.live import LiveRun, RefusedError
from gradvitals_collector.recorder import Recorded
from gradvitals_collector.report import headline
from gradvitals_collector.sections import Written, changed_sections, cursor_of, load
from gradvitals_collector.store import Listing, Store, StoreError
from gradvitals_protocol.text import printable

MAX_RUNS = 1000
LISTED_AFTER_END_S = 900.0  # longer than an alert rule looks back
_UNSCRAPED_FOR_S = 3600.0, 86_400.0  # before Prometheus has ever come, and after
_SPARE_ROWS = 100_000  # of routine steps that one checkpoint writes, about 10 MB. The rest wait in memory
_MOST_UNSTORED_ROWS = 2_000_000
_RETENTION_EVERY_S = 60.0
_log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Saved:
    run: LiveRun
    written: Written
    steps_left: list[Recorded]


class Keeper:
    def __init__(self, store: Store, config: Config, retention: Retention, now_s: float) -> None:
        """Raises `StoreError` for a store that cannot be opened. A damaged one is set aside."""
        self.store, self._config, self._retention = store, config, retention
        self.runs: dict[str, LiveRun] = {}
        self.failure: str | None = None  # why the last checkpoint failed
        self.last_error_s: float | None = None
        self.scraped_s = self._stored_scraped_s = 0.0  # by Prometheus
        self.size_bytes = 0
        self._written: dict[str, Written] = {}
        self._unfreezable: set[str] = set()
        self._retention_due_s = now_s
        damage = None
        try:
            store.open()
            self.scraped_s = self._stored_scraped_s = store.meta("scraped_s") or 0.0
            for listing in [listing for listing in store.listings() if not listing.is_archived]:
                try:
                    self._take_up(listing.run, now_s)
                except DamagedError as error:
                    damage = error
        except DamagedError as error:
            damage = error
        if damage is not None:
            self._start_afresh(damage, now_s)
            store.open()

    def read(self, name: str, now_s: float) -> LiveRun | None:
        """An archived run is loaded for the caller alone."""
        if name in self.runs:
            return self.runs[name]
        sections = self.store.sections(name)
        return load(name, sections, self._config, now_s)[0] if sections else None

    def is_unscraped(self, entry: Entry, now_s: float) -> bool:
        """Whether it has yet to reach Prometheus, as after an outage of either. If none has ever come, none may."""
        return self.scraped_s < entry.last_seen_s > now_s - _UNSCRAPED_FOR_S[bool(self.scraped_s)]

    def admit(self, name: str, world_size: int, now_s: float) -> LiveRun:
        if name not in self.runs:
            if len(self.runs) >= MAX_RUNS:
                over = self._ended()
                if not (over and self.checkpoint(now_s, [], [min(over, key=lambda run: run.ended_s or 0)])):
                    raise RefusedError(f"the collector already has its limit of {MAX_RUNS} live runs")
            try:
                self._take_up(name, now_s)
            except DamagedError as error:
                with self._failures(now_s):
                    raise error
            except StoreError as error:  # starting it afresh would overwrite its history
                if self.store.is_open:
                    raise RefusedError(f"the collector cannot read its store: {error}") from None
        if name not in self.runs:
            self.runs[name] = LiveRun(name, world_size, self._config)
        return self.runs[name]

    def tend(self, now_s: float) -> None:
        """Checkpoints every run that has changed, archives those that ended long ago, and bounds the store."""
        old = [run for run in self._ended() if now_s - (run.ended_s or 0) > LISTED_AFTER_END_S]
        if self.scraped_s:
            old = [run for run in old if not any(self.is_unscraped(entry, now_s) for entry in run.log.entries)]
        if self.checkpoint(now_s, self.runs.values(), old):
            with self._failures(now_s):
                self._enforce_retention(now_s)

    def flush(self, now_s: float) -> None:
        """Before a planned stop: everything, the latest routine steps included."""
        for run in self.runs.values():
            run.is_changed |= bool(run.recorder.unstored)
        self.checkpoint(now_s, self.runs.values(), spare_rows=math.inf)

    def checkpoint(
        self, now_s: float, runs: Iterable[LiveRun], leaving: Iterable[LiveRun] = (), spare_rows: float = _SPARE_ROWS
    ) -> bool:
        """In one transaction. Only then do the ranks' `stored` cursors move."""
        archived = dict.fromkeys(leaving, True)
        due = {run: False for run in runs if run.is_changed} | archived
        if not due and self.scraped_s == self._stored_scraped_s and self.failure is None:
            return True
        held = sum(_rows(run.recorder.unstored) for run in self.runs.values())
        spare, saved = spare_rows if held < _MOST_UNSTORED_ROWS else held, []
        with self._failures(now_s):
            with self.store.transaction():
                self.store.set_meta("scraped_s", self.scraped_s)
                for run, is_archived in due.items():
                    rows = _rows(run.recorder.unstored)
                    is_whole = rows <= spare or run.ended_s is not None
                    spare -= rows * is_whole
                    try:
                        saved.append(self._write(run, now_s, is_archived=is_archived, is_whole=is_whole))
                    except (TypeError, ValueError, OverflowError):  # from `freeze`: the other runs must go on
                        if run.name not in self._unfreezable:
                            _log.exception("cannot store %s", printable(run.name))
                        self._unfreezable.add(run.name)
                        self.last_error_s = now_s
            self._stored_scraped_s, self.size_bytes = self.scraped_s, self.store.size_bytes()
            for one in saved:
                self._mark_stored(one)
            for run in archived:
                del self.runs[run.name]
                self._written.pop(run.name, None)
            if self.failure is not None:
                _log.info("the store can be written again")
            self.failure = None
            return True
        return False

    def _ended(self) -> list[LiveRun]:
        return [run for run in self.runs.values() if run.ended_s is not None and run.ending is not None]

    def _write(self, run: LiveRun, now_s: float, *, is_archived: bool, is_whole: bool) -> _Saved:
        sections, written = changed_sections(run, self._written.get(run.name, Written()), now_s)
        recorder = run.recorder
        end = recorder.position if is_whole else recorder.windows[-1][1] if recorder.windows else -1
        steps = ((one.position, freeze(one)) for one in recorder.unstored if one.position <= end)
        self.store.write_steps(run.name, steps, recorder.stretches)
        self.store.write_run(Listing(**headline(run, now_s), ended_s=run.ended_s, is_archived=is_archived), sections)
        return _Saved(run, written, [one for one in recorder.unstored if one.position > end])

    def _mark_stored(self, saved: _Saved) -> None:
        run = saved.run
        self._written[run.name], run.recorder.unstored = saved.written, saved.steps_left
        run.is_changed = run.has_new_ranks = run.is_urgent = False
        for rank in run.ranks.values():
            rank.stored = cursor_of(rank)

    def _take_up(self, name: str, now_s: float) -> None:
        if sections := self.store.sections(name):
            self.runs[name], self._written[name] = load(name, sections, self._config, now_s)

    def _enforce_retention(self, now_s: float) -> None:
        """Archived runs go first, oldest first, and then the recordings of the others."""
        most_bytes = self._retention.most_bytes
        if now_s < self._retention_due_s and self.size_bytes <= most_bytes:
            return
        self._retention_due_s, size_before = now_s + _RETENTION_EVERY_S, self.size_bytes
        with self.store.transaction():
            for listing in self.store.listings():
                is_old = listing.ended_s is not None and now_s - listing.ended_s > self._retention.keep_s
                if listing.run not in self.runs and (is_old or self.store.size_bytes() > most_bytes):
                    _log.info(
                        "removing %s, to keep within the store's %s",
                        printable(listing.run),
                        "age" if is_old else "size",
                    )
                    self.store.delete_run(listing.run)
            while self.runs and self.store.size_bytes() > most_bytes:
                run = max(self.runs.values(), key=lambda run: len(run.recorder.windows))
                if not run.recorder.windows:
                    break
                _log.info("removing a recording of %s, to keep within the store's size", printable(run.name))
                run.recorder.give_up_a_window()
                run.is_changed = True
                self.store.write_steps(run.name, (), run.recorder.stretches)
        if (size := self.store.size_bytes()) < size_before:
            self.store.shrink()
        self.size_bytes = size

    @contextmanager
    def _failures(self, now_s: float) -> Iterator[None]:
        """The collector goes on from memory, and the next checkpoint tries again."""
        try:
            try:
                yield
            except DamagedError as error:
                self._start_afresh(error, now_s)
        except StoreError as error:
            if self.failure is None:
                _log.error(
                    "cannot write to %s: %s. Steps are still checked, but not acknowledged",
                    self.store.path or "the store",
                    error,
                )
            self.failure, self.last_error_s = printable(str(error)), now_s

    def _start_afresh(self, damage: DamagedError, now_s: float) -> None:
        aside = self.store.set_aside()
        _log.error(
            "the store is damaged: %s. It is kept as %s, and a new one takes its place", printable(str(damage)), aside
        )
        self.last_error_s = now_s
        self._written.clear()
        for run in self.runs.values():
            run.is_changed = run.has_new_ranks = True
            if run.ended_s is None:
                because = "the collector's store was damaged and has been set aside, with this run's recordings."
                run.report([lost_history(run.step_number, because)], run.step_number, now_s)


def _rows(steps: list[Recorded]) -> int:
    return len(steps) * (len(steps[-1].figures.names) + 30) if steps else 0
