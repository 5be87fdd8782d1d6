"""Audits a training log: whichever form it has, its points go through the live run's detectors."""

import heapq
import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from gradvitals_collector.alignment import Mask
from gradvitals_collector.detectors import DETECTORS
from gradvitals_collector.detectors.base import Finding
from gradvitals_collector.detectors.points import Follower, Found, Points, worth_telling
from gradvitals_collector.offline import records, spool, tables, text
from gradvitals_collector.offline.blanks import resolve_blanks
from gradvitals_collector.offline.columns import Chosen, Row
from gradvitals_collector.offline.source import BadInputError, Source
from gradvitals_collector.run import Run
from gradvitals_kernels.formats import Table
from gradvitals_protocol.incidents import Kind, Severity

_WINDOW_POINTS, _BAD_NORMS = 10, 5


def rows_of(source: Source, chosen: Chosen) -> Iterator[Row]:
    start = source.head.lstrip()
    if array := records.ARRAY_START.search(source.head):
        return records.read_records(records.array_items(source, array.end()), chosen)
    with suppress(ValueError, RecursionError):
        first, _, rest = start.partition("\n")
        if type(json.loads(first)) is dict and rest.lstrip()[:1] in ("{", ""):
            return records.read_records(records.json_lines(source), chosen)
    if re.match(r'\{\s*\n\s*"', start):
        raise BadInputError(
            "it is JSON, but has no log_history. Write one object for each step, in an array or as lines"
        )
    if header := tables.find_header(source.head, chosen):
        if long_form := tables.long_form_records(source, header):
            return records.read_records(long_form, chosen)
        return tables.read_table(source, header, chosen)
    return text.read_text(source, chosen)


def audit_log(source: Source, chosen: Chosen, run: Run) -> int:
    """Returns the last step."""
    followers = [make() for make in DETECTORS if issubclass(make, Follower)]
    non_finite, head = _NonFinite(run), source.head.lower()
    with tempfile.TemporaryFile() as file:
        points = spool.Spool(file, source.notes, counts_in_epochs="epoch" in head and "step" not in head)
        points.fill(resolve_blanks(rows_of(source, chosen), source.notes))
        for chunk in points.chunks():
            _apply(chunk, run, non_finite, followers)
    run.counts["steps"] = points.count
    if (
        int(chunk[spool.HAS, -1]) & spool.HAS_LOSS
        and not np.isfinite(chunk[spool.LOSS, -1])
        and not run.is_paging(Kind.NON_FINITE)
    ):
        source.notes.append("it ends on a loss that is not finite")
    return int(chunk[spool.STEP, -1])


def _apply(chunk: Table, run: Run, non_finite: "_NonFinite", followers: list[Follower]) -> None:
    has = chunk[spool.HAS].astype(np.int64)
    norms = chunk[spool.NORM, has & spool.HAS_NORM > 0]
    run.statistics.extend(norms)
    run.monitor.record_norms(norms)
    bad_loss = (has & spool.HAS_LOSS > 0) & ~np.isfinite(chunk[spool.LOSS])
    bad_norm = (has & spool.HAS_NORM > 0) & ~np.isfinite(chunk[spool.NORM])
    points = Points(*chunk[:4].copy())
    points.losses[bad_norm], points.norms[bad_loss] = np.nan, np.nan  # as the live run leaves out the whole step
    found = [non_finite.follow(chunk, bad_loss, bad_norm), *(one.follow(points, run) for one in followers)]
    reached = 0
    for index, finding in heapq.merge(*found, key=lambda pair: pair[0]):
        run.log.begin_steps(index + 1 - reached)
        reached = index + 1
        run.log.report(finding, int(points.steps[index]), 0.0)
    run.log.begin_steps(len(points.steps) - reached)
    run.log.news.clear()


class _NonFinite:
    """A log does not mark a scaler's skips. A bad loss twice running, or a bad norm 5 times in 10, is more than one."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._tail = np.zeros((3, _WINDOW_POINTS - 1))  # the last steps, bad losses and bad norms

    def follow(self, chunk: Table, bad_loss: Mask, bad_norm: Mask) -> Found:
        steps, losses, norms = both = np.hstack([self._tail, [chunk[spool.STEP], bad_loss, bad_norm]])
        self._tail, before = both[:, 1 - _WINDOW_POINTS :], _WINDOW_POINTS - 1
        twice = (losses[before:] > 0) & (losses[before - 1 : -1] > 0)
        often = (np.convolve(norms, np.ones(_WINDOW_POINTS), "valid") >= _BAD_NORMS) & bad_norm
        grave, bad = twice | often, bad_loss | bad_norm
        for i in worth_telling(grave, bad & ~grave):
            what = (
                f"the loss is {chunk[spool.LOSS, i]}" if bad_loss[i] else f"the gradient norm is {chunk[spool.NORM, i]}"
            )
            phase = "forward" if bad_loss[i] else "backward" if np.isfinite(chunk[spool.LOSS, i]) else None
            step, severity, text = int(steps[before + i]), Severity.INFO, f"{what}, as on a step that a scaler skips."
            if grave[i]:
                first = i + int(both[1:, i : i + _WINDOW_POINTS].any(axis=0).argmax())
                step, severity = int(steps[first]), Severity.CRITICAL
                text = f"{what} {'twice running' if twice[i] else f'in {_BAD_NORMS} of {_WINDOW_POINTS} points'}. "
                text += "Go back to a checkpoint before this step."
                if self._run.auditor.first_non_finite_step is None:
                    self._run.auditor.first_non_finite_step = step
            yield i, Finding(Kind.NON_FINITE, severity, step, text, phase=phase, family=Kind.NON_FINITE)
