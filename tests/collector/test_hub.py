import dataclasses
import math
import os
import random
from contextlib import nullcontext

import msgpack
import numpy as np
import pytest
from prometheus_client import generate_latest

from gradvitals_collector import keeper
from gradvitals_collector.metrics import Snapshot
from gradvitals_collector.recording import recording_of
from gradvitals_collector.report import to_json
from gradvitals_protocol.codec import encode
from gradvitals_protocol.messages import (
    PLAIN,
    Ack,
    Chunk,
    Ending,
    Evidence,
    Facts,
    Histogram,
    Layout,
    Notice,
    Origin,
    Outline,
    Placement,
    Preview,
    Pulse,
    Query,
    Refusal,
    Restart,
    Sample,
    Step,
    Welcome,
)
from wire import Peer, deliver, new_hub

ONE = {"w": [1.0]}


def raw_step(sequence, length=2):
    return Step(sequence, Facts(sequence), b"\0", None, np.array([length]).tobytes())


def test_a_step_sent_twice_is_applied_once():
    peer = Peer(new_hub())
    messages = peer.messages(0, ONE)
    peer.send(*messages)
    peer.connect()
    peer.send(*messages)
    assert peer.run.counts["steps"] == 1
    assert peer.got(Ack)[-1].merged == 1


def test_a_hole_in_the_sequence_is_counted_and_reported_even_at_the_end():
    peer = Peer(new_hub())
    peer.publish(0, ONE)
    peer.sequence += 3
    peer.publish(4, ONE)
    assert peer.incidents("kind", "severity", "step", "last_step") == [("monitoring_gap", "warning", 1, 3)]
    peer.sequence += 2
    peer.close()
    assert peer.run.counts["dropped"] == 5


def test_a_stranger_is_told_to_start_again():
    assert deliver(new_hub(), b"x", encode([raw_step(1)]), 0) == [Restart()]


BAD = {
    "chunk with no step": lambda step: [Chunk(bytes(8))],
    "chunk too long": lambda step: [raw_step(2), Chunk(bytes(16))],
    "negative length": lambda step: [raw_step(2, -1)],
    "ragged table": lambda step: [dataclasses.replace(step, table=b"123")],
    "too many states": lambda step: [dataclasses.replace(step, states=b"\0\0")],
    "unknown state": lambda step: [dataclasses.replace(step, states=b"\x09")],
    "negative step": lambda step: [dataclasses.replace(step, facts=Facts(-1))],
    "zero scale": lambda step: [dataclasses.replace(step, facts=Facts(1, loss_scale=0.0, scaled=True))],
    "repeated name": lambda step: [Layout(["w", "w"], [None] * 2, [None] * 2, [PLAIN] * 2)],
    "control character": lambda step: [Layout(["\x1b[2J"], [None], [None], [PLAIN])],
    "shard out of range": lambda step: [Layout(["w"], [None], [None], [Placement(2, 2)])],
    "user that is no module": lambda step: [Layout(["w"], [None], [None], [PLAIN], outline=Outline([], [], [0]))],
    "activation of no module": lambda step: [dataclasses.replace(step, sample=Sample([0], bytes(56)))],
    "stuck outside the layout": lambda step: [dataclasses.replace(step, sample=Sample(stuck=[1]))],
    "escape in an origin": lambda step: [dataclasses.replace(step, facts=Facts(1, origin=Origin("forward", "\x1b")))],
    "weights of no parameter": lambda step: [dataclasses.replace(step, evidence=Evidence([], 0, [1], bytes(64)))],
    "ragged term": lambda step: [dataclasses.replace(step, evidence=Evidence(terms=[b"123"]))],
    "wrong direction": lambda step: [Welcome("x")],
}


@pytest.mark.parametrize("spoil", BAD.values(), ids=BAD)
def test_a_malformed_message_is_counted_logged_once_and_passed_over(spoil, caplog):
    peer = Peer(new_hub())
    peer.publish(0, ONE)
    layout, step = peer.messages(1, ONE)
    peer.send(*spoil(step), *spoil(step), layout, step)
    assert (peer.hub.rejections.count, peer.run.counts["steps"], peer.run.counts["dropped"]) == (2, 2, 0)
    assert [bool(record.exc_info) for record in caplog.records] == [False]


def test_damaged_frames_disturb_no_other_run(caplog):
    hub, dice = new_hub(), random.Random(0)
    bystander = Peer(hub, "the bystander's run")
    for step in range(3000):
        victim = Peer(hub) if step % 10 == 0 else victim  # noqa: F821
        raw = [raw_step(victim.sequence + 2), Chunk(bytes(8))]
        frame = bytearray(encode([victim.hello, *victim.messages(step, ONE, loss=1.0), *raw]))
        for _ in range(dice.randint(1, 3)):
            frame[dice.randrange(len(frame))] = dice.randrange(256)
        hub.receive(victim.address, bytes(frame), 0.0)
        bystander.publish(step, ONE)
    assert hub.rejections.count > 1000
    assert not any(record.exc_info for record in caplog.records)
    assert (bystander.run.counts["steps"], bystander.incidents()) == (3000, [])
    assert list(Snapshot(hub).collect())
    assert to_json(victim.report())


ODD_VALUES = [None, True, -1, 0, 1, 2**31, 2**53, 2**64 - 1, -(2**63), 0.0, -1.0, 1e308, math.inf, math.nan, "", "w"]
ODD_VALUES += ["\x1b", "x" * 600, b"", bytes(8), bytes(56), bytes(64), b"\xff" * 64, [], [0], [[]], [-1, 2**62]]


def with_odd_value(value, dice):
    """One field, at any depth, takes a value that is well formed but unlikely."""
    if not isinstance(value, list) or not value or dice.random() < 0.02:
        fitting = [odd for odd in ODD_VALUES if type(odd) is type(value)]
        return dice.choice(fitting if fitting and value is not None and dice.random() < 0.8 else ODD_VALUES)
    i = dice.randrange(len(value))
    return [*value[:i], with_odd_value(value[i], dice), *value[i + 1 :]]


def one_of_each(peer, step):
    layout, summary = peer.messages(step, {"w": [math.nan if step % 3 else 1.0], "b": None}, loss=1.0, time_s=1.0)
    layout.outline = Outline(["m", "n"], ["relu", None], [0, 1])
    summary.evidence, summary.histogram = Evidence([1.0], 0, [0], bytes(64)), Histogram(0, [1, 2], [1, 0], [0, 3])
    summary.sample = Sample([1, 0], bytes(112), None, [0], [1.0], [1.0], [0], "stuck", ["w", "b"], 1e-8)
    summary.facts.origin = Origin("forward", "m", "m", "n")
    thin = dataclasses.replace(
        summary, sequence=summary.sequence + 1, facts=Facts(step + 1), table=bytes(64), is_thin=True
    )
    peer.sequence += 1
    query = Query(1, peer.sequence, 0.0, step % 7 == 0, Ending.CRASHED, "E")
    return [peer.hello, Preview(layout, summary), layout, summary, thin, Pulse(1.0, "f"), Notice(1, "n"), query]


@pytest.mark.parametrize("seed", range(int(os.environ.get("FUZZ_SEEDS", 2))))
def test_odd_but_well_formed_messages_break_neither_the_store_nor_another_run(seed, tmp_path, caplog):
    hub, dice = new_hub(path=tmp_path / "state.db"), random.Random(seed)
    bystander = Peer(hub, "the bystander's run")
    for turn in range(400):
        if turn % 8 == 0:
            peers = [Peer(hub, f"run {turn}", rank, 1 + turn % 16 // 8) for rank in range(1 + turn % 16 // 8)]
            peers[0].hello.stream = bystander.hello.stream
        for peer in peers:
            version, messages = msgpack.unpackb(encode(one_of_each(peer, 2 * turn)))
            for i in dice.choices([0, 1, 2, 2, 3, 3, 3, 3, 3, 4, 5, 6, 7], k=2):
                messages[i][1] = with_odd_value(messages[i][1], dice)
            encode(deliver(hub, peer.address, msgpack.packb([version, messages]), float(turn)))
        bystander.tick(float(turn))
        bystander.publish(turn, ONE)
        if turn % 8 == 7:
            hub.tend(float(turn))
    assert [record.exc_text for record in caplog.records if record.exc_info] == []
    assert hub.rejections.count > 200
    restarted = new_hub(path=tmp_path / "state.db")
    assert generate_latest(Snapshot(restarted))
    assert all(list(recording_of(run, hub.keeper.store, 0.0, nullcontext())) for run in restarted.runs.values())
    bystander.hub = restarted
    assert (bystander.run.counts["steps"], bystander.incidents()) == (400, [])


def test_one_connection_cannot_open_many_runs():
    peer = Peer(new_hub())
    peer.send(*(dataclasses.replace(peer.hello, run=f"run {i}") for i in range(50)))
    assert (list(peer.hub.runs), peer.got(Refusal)[0].reason) == (["run"], "a connection serves one rank of one run")


def test_runs_are_limited_and_finished_ones_make_room(monkeypatch):
    monkeypatch.setattr(keeper, "MAX_RUNS", 2)
    hub = new_hub()
    first, _, third = (Peer(hub, name) for name in "abc")
    assert "limit of 2" in third.got(Refusal)[0].reason
    first.close()
    third.connect()
    assert list(hub.runs) == ["b", "c"]
