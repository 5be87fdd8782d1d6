"""The outbox and the link against a real hub, in memory."""

import dataclasses
import random
import sys
import threading

import numpy as np
import pytest

from gradvitals.link import Link
from gradvitals.lookout import Lookout
from gradvitals.outbox import Entry, Outbox
from gradvitals.reading import Reading
from gradvitals_kernels import summarize
from gradvitals_kernels.packing import pack
from gradvitals_kernels.spans import locate
from gradvitals_protocol.codec import encode, seems_urgent
from gradvitals_protocol.limits import CHUNK_BYTES
from gradvitals_protocol.messages import PLAIN, Facts, Hello, Layout, Placement, Query
from wire import deliver, new_hub, tick

LAYOUT = Layout(["the.only.parameter"], [None], [None], [PLAIN])
WIDE = Layout([f"layer{i}.weight" for i in range(100)], ["[2, 2]"] * 100, ["float32"] * 100, [PLAIN] * 100)


def put(outbox, step, value=1.0, size=1, *, raw=False, layout=LAYOUT, lookout=None):
    arrays = [np.full(size, value, np.float32)] * len(layout.names)
    reading = Reading(bytes(len(arrays)), summarize(arrays), pack(locate(arrays), 2**30) if raw else None)
    entry = Entry(layout, Facts(step, loss=1.0), reading)
    entry.suspicion = lookout.grade(entry.facts, reading, layout.names) if lookout else entry.suspicion
    return outbox.put(entry)


def link_to(outbox, rank=0, world_size=1):
    return Link(Hello("run", f"stream{rank}", 0.0, rank, world_size, "host", "1", 0), outbox, 0.0)


def pump(link, hub, peer=b"1"):
    frames = []
    while frame := link.next_frame(0.0):
        frames.append(frame)
        link.receive(encode(deliver(hub, peer, frame, 0.0)), 0.0)
    return frames


def drain(links, hub):
    for _ in range(50):
        for rank, link in enumerate(links):
            link.receive(encode(deliver(hub, bytes([rank]), encode([]), 0.0)), 0.0)
            pump(link, hub, bytes([rank]))


def test_raw_steps_lose_detail_before_any_step_is_lost():
    outbox = Outbox(100_000)
    assert sum(put(outbox, step, step, 2500, raw=True) for step in range(60)) == 0
    entries = list(iter(outbox.take, None))
    assert outbox.size_bytes <= 100_000
    assert [entry.reading.summaries[0].mean for entry in entries] == list(range(60))
    assert [entries[i].reading.packed is not None for i in (0, -1)] == [False, True]


def test_a_full_outbox_keeps_the_first_nan_and_the_newest_steps_and_reports_the_gap():
    outbox, hub = Outbox(100_000), new_hub()
    dropped, lookout = 0, Lookout()
    for step in range(5000):
        dropped += put(outbox, step, np.nan if step >= 700 else 1.0, lookout=lookout)
        assert outbox.size_bytes <= 100_000
    pump(link := link_to(outbox), hub)
    run = hub.runs["run"]
    assert (run.audit().first_non_finite_step, run.last.facts.step) == (700, 4999)
    assert run.counts["dropped"] == dropped == 5000 - run.counts["steps"]
    hub.tend(0.0)
    link.receive(encode(deliver(hub, b"1", link.next_frame(1.0), 1.0)), 1.0)
    assert outbox.size_bytes == 0


def test_a_long_outage_costs_routine_detail_before_any_step_and_suspect_steps_keep_theirs():
    outbox, hub, lookout = Outbox(2**20), new_hub(), Lookout()
    values = [50.0 if step == 30 else np.nan if step == 60 else 1.0 for step in range(600)]
    assert sum(put(outbox, step, value, layout=WIDE, lookout=lookout) for step, value in enumerate(values)) == 0
    assert outbox.size_bytes <= 2**20
    whole = [entry.facts.step for entry in outbox.undelivered() if not entry.is_thin]
    assert whole[:2] == [30, 60]
    assert whole[2:] == list(range(whole[2], 600))
    pump(link_to(outbox), hub)
    run = hub.runs["run"]
    assert list(run.monitor.gradient_norms) == pytest.approx([10 * value for value in values], nan_ok=True)
    assert (run.counts["thin"], run.counts["dropped"]) == (600 - len(whole), 0)
    assert [(one.kind, one.severity) for one in run.log.incidents if one.step == 60] == [("non_finite", "critical")]
    assert {one.severity for one in run.log.incidents if one.kind == "monitoring_gap"} == {"info"}


def test_thin_and_whole_parts_of_a_step_give_its_exact_norm():
    hub, links = new_hub(), []
    for rank, cap_bytes in enumerate([2**18, 2**26]):
        places = [Placement(rank, 2)] * 50 + [Placement(group=0)] * 50
        outbox, layout = Outbox(cap_bytes), dataclasses.replace(WIDE, placements=places)
        assert sum(put(outbox, step, 2.0, layout=layout) for step in range(100)) == 0
        links.append(link_to(outbox, rank, 2))
    drain(links, hub)
    assert hub.runs["run"].counts["thin"] > 50
    assert hub.runs["run"].statistics.norm_history == pytest.approx([2 * 150**0.5] * 100)


def test_a_nan_keeps_its_detail_though_its_peers_have_thinned_that_step():
    hub, links = new_hub(), []
    for rank in range(2):
        outbox, lookout = Outbox(2**18), Lookout()
        layout = dataclasses.replace(WIDE, placements=[Placement(rank, 2)] * 100)
        for step in range(100):
            put(outbox, step, np.nan if (rank, step) == (1, 3) else 1.0, layout=layout, lookout=lookout)
        links.append(link_to(outbox, rank, 2))
    drain(links, hub)
    [incident] = [one for one in hub.runs["run"].log.incidents if one.severity != "info"]
    assert (incident.step, "100 of 100 parameters (layer0.weight" in incident.message) == (3, True)


def test_a_put_that_is_interrupted_holds_up_no_other_thread():
    outbox, taken = Outbox(2**20), []

    def interrupt(frame, event, argument):
        sender = threading.Thread(target=lambda: (taken.append(outbox.take()), outbox.acknowledge(0, 0)), daemon=True)
        if frame.f_code.co_filename.endswith("outbox.py"):
            sender.start()
            sender.join(30)
            assert not sender.is_alive()
        return interrupt

    sys.settrace(interrupt)
    try:
        put(outbox, 0)
    finally:
        sys.settrace(None)
    assert [entry.sequence for entry in taken if entry] == [1]


def test_what_the_collector_has_in_memory_makes_room_first():
    outbox, hub = Outbox(2**16), new_hub()
    link = link_to(outbox)
    for step in range(150):
        assert put(outbox, step) == 0
        pump(link, hub)
    assert (outbox.acked, hub.runs["run"].counts["steps"], hub.runs["run"].log.incidents) == (0, 150, [])


def test_a_backlog_waits_in_the_outbox_for_a_slow_peer_but_its_nan_does_not():
    outbox, hub, lookout = Outbox(2**26), new_hub(), Lookout()
    for step in range(100):
        put(outbox, step, np.nan if step == 90 else 1.0, layout=WIDE, lookout=lookout)
    link = link_to(outbox, 0, 4096)
    link.urgent, link.query = outbox.undelivered()[90], Query(1, 100, 0.0, True)
    assert list(map(seems_urgent, pump(link, hub))) == [False, True]
    run = hub.runs["run"]
    assert 0 < len(run.ranks[0].waiting) < 10
    assert [(one.kind, one.step) for one in run.log.incidents] == [("non_finite", 90)]
    assert link.seen == 91
    for now_s in range(10, 60):
        link.receive(encode(tick(hub, b"1", now_s)), 0.0)
        pump(link, hub)
    assert run.counts["steps"] == 100
    assert [one.step for one in run.log.incidents if one.kind == "non_finite"] == [90]


def test_names_travel_once_per_connection_and_raw_steps_in_chunks():
    outbox, hub = Outbox(2**26), new_hub()
    link, frames = link_to(outbox), []
    for step in range(5):
        put(outbox, step, size=1_000_000, raw=True)
        frames += pump(link, hub)
    assert b"".join(frames).count(b"the.only.parameter") == 1
    assert max(map(len, frames)) < 2 * CHUNK_BYTES
    link.begin_connection()
    put(outbox, 5, size=4)
    assert b"".join(pump(link, hub, b"2")).count(b"the.only.parameter") == 1
    assert hub.runs["run"].statistics.norm_history == pytest.approx([1000] * 5 + [2])


@pytest.mark.parametrize("seed", range(10))
def test_each_step_is_applied_exactly_once_over_a_link_that_keeps_breaking(seed):
    dice, outbox, hub = random.Random(seed), Outbox(2**28), new_hub()
    link, connection, steps, broken = link_to(outbox), 0, 0, False
    for now_s in range(20_000):
        if steps < 100 and dice.random() < 0.5:
            put(outbox, steps, steps, size=dice.choice([1] * 9 + [2**19]), raw=dice.random() < 0.5)
            steps += 1
        if link.needs_new_connection(now_s):
            link.begin_connection()
            connection, broken = connection + 1, False
        broken |= dice.random() < 0.1
        if (frame := link.next_frame(now_s)) and not broken:
            replies = deliver(hub, bytes(connection + 1), frame, now_s)
            if not (broken := dice.random() < 0.1):
                link.receive(encode(replies), now_s)
        if now_s % 10 == 0:
            hub.tend(now_s)
        if outbox.acked == 100:
            break
    assert connection > 3
    assert list(hub.runs["run"].monitor.gradient_means) == list(range(100))
    assert (outbox.size_bytes, hub.runs["run"].log.incidents) == (0, [])


def test_silence_is_retried_less_and_less_often():
    link, retries = link_to(Outbox(2**20)), []
    for now_s in range(200):
        if link.needs_new_connection(now_s):
            link.begin_connection()
            retries.append(now_s)
        link.next_frame(now_s)
    assert retries[0] <= 3
    assert 30 <= retries[-1] - retries[-2] <= 38
