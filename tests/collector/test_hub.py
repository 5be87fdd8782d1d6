import dataclasses
import random

import numpy as np
import pytest

from gradvitals_collector import hub as hub_module
from gradvitals_collector.metrics import Snapshot
from gradvitals_collector.report import to_json
from gradvitals_protocol.codec import encode
from gradvitals_protocol.messages import (
    PLAIN,
    Ack,
    Chunk,
    Evidence,
    Facts,
    Layout,
    Origin,
    Outline,
    Placement,
    Refusal,
    Restart,
    Sample,
    Step,
    Welcome,
)
from wire import Peer, new_hub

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
    assert peer.replies[-1] == Ack(1)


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
    assert new_hub().receive(b"x", encode([raw_step(1)]), 0) == {b"x": [Restart()]}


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
    assert (peer.hub.rejected_messages, peer.run.counts["steps"], peer.run.counts["dropped"]) == (2, 2, 0)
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
    assert hub.rejected_messages > 1000
    assert not any(record.exc_info for record in caplog.records)
    assert (bystander.run.counts["steps"], bystander.incidents()) == (3000, [])
    assert list(Snapshot(hub).collect())
    assert to_json(victim.report())


def test_runs_are_limited_and_finished_ones_make_room(monkeypatch):
    monkeypatch.setattr(hub_module, "MAX_RUNS", 2)
    hub = new_hub()
    first, _, third = (Peer(hub, name) for name in "abc")
    assert "limit of 2" in third.got(Refusal)[0].reason
    first.close()
    third.connect()
    assert list(hub.runs) == ["b", "c"]
