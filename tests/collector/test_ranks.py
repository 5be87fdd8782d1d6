from math import nan

import pytest

from gradvitals_collector.gather import MERGE_DEADLINE_S
from gradvitals_protocol.messages import Query, Refusal, Restart, Verdict
from wire import Peer, new_hub


def pair(**options):
    hub = new_hub()
    return [Peer(hub, rank=rank, world_size=2, **options) for rank in range(2)]


def test_shards_add_up_and_replicas_count_once_whoever_is_ahead():
    first, second = pair(sharded=["shard"])
    for step in range(3):
        second.publish(step, {"copy": [12.0], "shard": [4.0, 0.0]}, loss=3.0)
    assert first.report()["step"] is None
    for step in range(3):
        first.publish(step, {"shard": [3.0], "copy": [12.0]}, loss=1.0)
    report = first.report()
    assert report["statistics"]["norm_history"] == [13] * 3
    assert report["parameters"]["shard"] == pytest.approx({"norm": 5, "mean": 7 / 3, "std": 1.6996732, "abs_max": 4})
    assert report["last_step"]["loss"] == 2
    assert report["audit"]["is_clean"]


def test_missing_and_zero_are_decided_across_ranks():
    first, second = pair(sharded=["shard"])
    first.publish(0, {"a": None, "b": None, "shard": [0.0]})
    second.publish(0, {"a": [1.0], "b": None, "shard": [1.0]})
    audit = first.report()["audit"]
    assert ([p["key"] for p in audit["missing_gradients"]], audit["zero_gradients"]) == (["b"], [])


def test_replicas_that_disagree_are_unknown_not_guessed():
    first, second = pair()
    first.publish(0, {"w": [1.0], "b": [2.0]})
    second.publish(0, {"w": [-1.0], "b": [2.0]})
    report = first.report()
    assert [conflict["identity"]["key"] for conflict in report["audit"]["gradient_conflicts"]] == ["w"]
    assert (report["parameters"]["w"]["norm"], report["parameters"]["b"]["norm"]) == (None, 2)
    assert report["statistics"]["total_updates"] == 0


@pytest.mark.parametrize(("values", "rank"), [((1.0, nan), 1), ((nan, 1.0), 0), ((nan, nan), None)])
def test_a_rank_is_named_only_when_it_stands_out(values, rank):
    peers = pair()
    for peer, value in zip(peers, values, strict=True):
        peer.publish(0, {"w": [value]})
    assert peers[0].incidents("kind", "where", "rank") == [("non_finite", "w", rank)]


def test_a_step_short_of_a_rank_is_never_under_reported_and_its_late_nan_is_heard():
    first, second = pair(sharded=["w"])
    first.publish(0, {"w": [3.0]})
    first.hub.tick(MERGE_DEADLINE_S)
    report = first.report()
    assert (report["step"], report["last_step"]["norm"], report["parameters"]["w"]["norm"]) == (0, None, None)
    second.publish(0, {"w": [nan]})
    assert first.incidents("kind", "step") == [("monitoring_gap", 0), ("non_finite", 0)]
    assert first.run.counts["steps"] == 1


def test_one_rank_of_a_replicated_model_is_enough_and_is_not_kept_waiting():
    peer = Peer(new_hub(), world_size=8, whole=True)
    peer.publish(0, {"w": [3.0]})
    peer.hub.tick(MERGE_DEADLINE_S)
    peer.now_s = MERGE_DEADLINE_S
    peer.publish(1, {"w": [4.0]})
    peer.hub.tick(MERGE_DEADLINE_S)
    assert peer.report()["statistics"]["norm_history"] == [3, 4]
    assert peer.incidents() == []


def test_step_numbers_may_repeat_or_go_back():
    peers = pair()
    for peer in peers:
        for step in (5, 6, 6, 2):
            peer.publish(step, {"w": [float(step)]})
    assert peers[0].report()["statistics"]["norm_history"] == [5, 6, 6, 2]


def test_a_verdict_waits_for_the_other_ranks():
    first, second = pair()
    first.publish(0, {"w": [1.0]})
    first.send(Query(1, 1, 5.0, False))
    assert first.got(Verdict) == []
    second.publish(0, {"w": [nan]})
    [verdict] = first.hub.tick(1.0)[first.address]
    assert verdict.audit.first_non_finite_step == 0


def test_ranks_that_disagree_on_their_version_are_a_mismatch():
    hub = new_hub()
    peers = [Peer(hub, rank=rank, world_size=2, version=version) for rank, version in enumerate("12")]
    assert peers[0].report()["audit"]["identity_mismatches"] == [
        {"field": "library_version", "expected": "1", "observed": "2"}
    ]


def test_a_restart_supersedes_the_ranks_and_latches_and_keeps_the_history():
    old = Peer(new_hub())
    old.publish(0, {"w": [1.0]})
    old.publish(1, {"w": [nan]})
    new = Peer(old.hub)
    new.publish(1, {"w": [2.0, 0.0]})
    old.publish(2, {"w": [nan]})
    report = new.report()
    assert report["audit"]["is_clean"]
    assert report["statistics"]["norm_history"] == [1, 2]
    assert new.incidents("step", "last_step") == [(1, 1)]
    assert old.got(Restart)
    old.connect()
    assert "taken over" in old.got(Refusal)[0].reason


def test_a_run_is_running_then_stalled_then_finished():
    peer = Peer(new_hub())
    peer.publish(0, {"w": [1.0]})
    assert (peer.run.state(59), peer.run.state(61)) == ("running", "stalled")
    peer.close()
    assert peer.run.state(61) == "finished"
