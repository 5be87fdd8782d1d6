"""The outbox and the link against a real hub, in memory."""

import random

import numpy as np
import pytest

from gradvitals.link import Link
from gradvitals.outbox import Outbox
from gradvitals.reading import Reading
from gradvitals_kernels import summarize
from gradvitals_kernels.packing import Packed, pack
from gradvitals_kernels.spans import locate
from gradvitals_protocol.codec import encode
from gradvitals_protocol.limits import CHUNK_BYTES
from gradvitals_protocol.messages import PLAIN, Facts, Hello, Layout
from wire import new_hub

LAYOUT = Layout(["the.only.parameter"], [None], [None], [PLAIN])


def put(outbox, step, value=1.0, size=1, *, raw=False):
    arrays = [np.full(size, value, np.float32)]
    return outbox.put(LAYOUT, Facts(step), Reading(b"\0", pack(locate(arrays), 2**30) if raw else summarize(arrays)))


def link_to(outbox):
    return Link(Hello("run", "stream", 0.0, 0, 1, "host", "1", 0), outbox, 0.0)


def pump(link, hub, peer=b"1"):
    frames = []
    while frame := link.next_frame(0.0):
        frames.append(frame)
        link.receive(encode(hub.receive(peer, frame, 0.0)[peer]), 0.0)
    return frames


def test_raw_steps_lose_detail_before_any_step_is_lost():
    outbox = Outbox(100_000)
    assert sum(put(outbox, step, step, 2500, raw=True) for step in range(60)) == 0
    entries = list(iter(outbox.take, None))
    assert outbox.size_bytes <= 100_000
    assert [entry.reading.summaries()[0].mean for entry in entries] == list(range(60))
    assert [isinstance(entries[i].reading.content, Packed) for i in (0, -1)] == [False, True]


def test_a_full_outbox_keeps_the_first_nan_and_the_newest_steps_and_reports_the_gap():
    outbox, hub = Outbox(100_000), new_hub()
    dropped = 0
    for step in range(5000):
        dropped += put(outbox, step, np.nan if step >= 700 else 1.0)
        assert outbox.size_bytes <= 100_000
    pump(link_to(outbox), hub)
    run = hub.runs["run"]
    assert (run.audit().first_non_finite_step, run.last.facts.step) == (700, 4999)
    assert run.counts["dropped"] == dropped == 5000 - run.counts["steps"]
    assert outbox.size_bytes == 0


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
            replies = hub.receive(peer := bytes(connection + 1), frame, now_s)[peer]
            if not (broken := dice.random() < 0.1):
                link.receive(encode(replies), now_s)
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
