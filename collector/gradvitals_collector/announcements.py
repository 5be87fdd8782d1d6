"""What a run's ranks are told of its incidents, and asked for as evidence."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace

from gradvitals_collector.incident_log import Entry
from gradvitals_collector.live import LiveRun
from gradvitals_protocol import messages as m
from gradvitals_protocol.incidents import Severity

_ALERTS_ON_WELCOME = 20
_NOT_ALL_IN = " Not every rank has reported yet, and they may place it earlier or elsewhere: see the page."
_LEVELS = {Severity.INFO: logging.DEBUG, Severity.WARNING: logging.WARNING, Severity.CRITICAL: logging.ERROR}
_log = logging.getLogger(__name__)

Addressed = Iterator[tuple[int | None, m.Message]]  # each with its rank


def announce(run: LiveRun, due_by_s: float, now_s: float, is_connected: Callable[[int], bool]) -> Addressed:
    """Tells the lowest live rank and the rank that is named, so that a large job's log has each incident once."""
    for entry in [entry for entry, due_s in run.unannounced.items() if due_s <= due_by_s]:
        del run.unannounced[entry]
        incident = entry.incident
        if entry.told != (incident.step, incident.rank):
            _mark_told(run, entry, now_s)
            listening = (rank for rank in run.ranks.values() if is_connected(rank.hello.rank))
            lowest = min(listening, key=lambda rank: (rank.is_silent, rank.closed, rank.hello.rank), default=None)
            first, is_earlier = lowest.hello.rank if lowest else None, entry.number < run.log.first_of_attempt
            for index in {first, incident.rank}:
                yield index, m.Alert(incident, entry.number, is_earlier, index != first)
        yield from histogram_request(run)


def _mark_told(run: LiveRun, entry: Entry, now_s: float) -> None:
    incident, caveat = entry.incident, _NOT_ALL_IN * (entry.is_provisional and run.gatherer.world_size > 1)
    entry.headline = entry.headline or replace(incident, message=incident.message + caveat)
    entry.told, entry.last_seen_s, run.is_changed = (incident.step, incident.rank), now_s, True
    _log.log(_LEVELS[incident.severity], "%s: %s", incident.severity, incident.message)


def histogram_request(run: LiveRun) -> Addressed:
    if wanted := next((one.wanted for one in run.log.open.values() if one.wanted and not one.histogram), None):
        yield wanted[1], m.HistogramRequest(wanted[0])


def told_before(run: LiveRun) -> list[m.Alert]:
    """The latest of this attempt, since an alert may have gone down with a stream's last connection."""
    told = [one for one in run.log.entries if one.number >= run.log.first_of_attempt and one not in run.unannounced]
    return [m.Alert(entry.incident, entry.number) for entry in told[-_ALERTS_ON_WELCOME:]]
