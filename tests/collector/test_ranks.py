from math import nan

import ml_dtypes
import numpy as np
import pytest
import torch

from gradvitals_collector.gather import MERGE_DEADLINE_S
from gradvitals_protocol.messages import Evidence, Placement, Query, Refusal, Restart, Verdict
from reference import assert_close
from wire import Peer, new_hub, pair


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
    assert peer.incidents("kind", "severity") == [("monitoring_gap", "info")]
    assert peer.report()["last_step"]["incomplete"]


def test_step_numbers_may_repeat_or_go_back():
    peers = pair()
    for peer in peers:
        for step, lap, repeat in ((5, 0, 0), (6, 0, 0), (6, 0, 1), (2, 1, 0)):
            peer.publish(step, {"w": [float(step)]}, lap=lap, repeat=repeat)
    assert peers[0].report()["statistics"]["norm_history"] == [5, 6, 6, 2]


def test_a_verdict_waits_for_the_other_ranks():
    first, second = pair()
    first.publish(0, {"w": [1.0]})
    first.send(Query(1, 1, 5.0, False))
    assert first.got(Verdict) == []
    second.publish(0, {"w": [nan]})
    first.tick(1.0)
    assert first.got(Verdict)[0].audit.first_non_finite_step == 0


def test_ranks_that_disagree_on_their_version_are_a_mismatch():
    hub = new_hub()
    peers = [Peer(hub, rank=rank, world_size=2, version=version) for rank, version in enumerate("12")]
    assert peers[0].report()["audit"]["identity_mismatches"] == [
        {"field": "library_version", "expected": "1", "observed": "2"}
    ]
    for peer in peers:
        peer.publish(0, {"w": [1.0]})
    assert peers[0].incidents("kind", "severity", "rank") == [("identity_mismatch", "warning", 1)]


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


def test_a_verdict_that_cannot_wait_knows_of_the_ranks_nan_and_the_blame_follows():
    first, second = pair(whole=True)
    first.publish(0, {"w": [nan]}, Evidence([1.0]))
    first.close()
    assert first.got(Verdict)[0].audit.first_non_finite_step == 0
    second.publish(0, {"w": [nan]}, Evidence([nan]))
    assert first.incidents("kind", "rank") == [("non_finite", 1)]


def test_a_late_rank_moves_an_incident_back_to_its_real_start():
    first, second = pair(sharded=["w"])
    for step in range(8):
        first.publish(step, {"w": [nan if step == 7 else 1.0]})
    first.hub.tick(MERGE_DEADLINE_S)
    second.publish(3, {"w": [nan]})
    assert first.incidents("kind", "step", "last_step")[1] == ("non_finite", 3, 7)


def test_a_missing_replica_of_a_shard_leaves_the_norm_exact_and_a_missing_shard_unknown():
    hub = new_hub()
    peers = [Peer(hub, "run", r, 4, whole=True, placements={"w": Placement(r % 2, 2, r % 2)}) for r in range(4)]
    for step, ranks in enumerate([(0, 1, 2), (0, 2)]):
        for rank in ranks:
            peers[rank].publish(step, {"w": [3.0 + rank % 2]})
        hub.tick(MERGE_DEADLINE_S)
    assert peers[0].report()["statistics"]["norm_history"] == [5]
    assert peers[0].incidents("severity", "step", "rank") == [("info", 0, 3), ("warning", 1, None)]
    assert peers[0].run.counts["incomplete"] == 2


def test_a_shard_that_cannot_be_read_is_a_gap_that_says_why():
    first, second = pair(sharded=["w"])
    first.publish(0, {"w": np.ones(1, np.float32)})
    second.publish(0, {"w": torch.ones(1, device="meta")}, unobserved_because="it is on meta")
    [(message,)] = first.incidents("message")
    assert message.endswith("starting with w: it is on meta. The global norm is unknown.")
    assert first.report()["last_step"]["unobserved"] == ["w"]


@pytest.mark.parametrize(("second_term", "norm"), [(np.array([4.0, 0.0]).tobytes(), 2.5), (b"", None)])
def test_a_sum_that_the_ranks_have_not_made_is_made_or_unknown(second_term, norm):
    hub = new_hub()
    for rank, term in enumerate([np.array([-1.0, 4.0]).tobytes(), second_term]):
        peer = Peer(hub, "run", rank, 2, placements={"w": Placement(0, 1, 0, rank, 2)})
        peer.publish(0, {"w": [1.0 + rank, 1.0]}, Evidence(terms=[term]), loss_scale=2.0, scaled=True)
    assert peer.report()["last_step"]["norm"] == norm
    assert peer.incidents("kind") == ([] if norm else [("monitoring_gap",)])


def test_16_bit_shards_merge_in_float64_however_they_are_cut():
    values = np.random.default_rng(0).standard_normal(3000).astype(ml_dtypes.bfloat16)
    for ranks in (1, 2, 7):
        hub = new_hub()
        for rank, shard in enumerate(np.array_split(values, ranks)):
            (peer := Peer(hub, "run", rank, ranks, sharded=["w"])).publish(0, {"w": shard})
        assert_close(peer.report()["parameters"]["w"], values)


def test_a_scaler_that_skips_only_where_the_overflow_is_does_not_page():
    first, second = pair(sharded=["w"])
    first.publish(0, {"w": [1.0]}, loss_scale=8.0)
    second.publish(0, {"w": [nan]}, loss_scale=8.0, skipped=True)
    assert first.incidents("severity", "rank") == [("info", 1)]


def test_replicas_of_two_shapes_have_no_figures_and_one_incident():
    peers = pair()
    for step in range(30):
        for peer, shape in zip(peers, [(2, 3), (3, 2)], strict=True):
            peer.publish(step, {"w": np.ones(shape)})
    assert peers[0].incidents("kind", "where", "last_step") == [("tensor_conflict", "w", 29)]
    assert peers[0].report()["parameters"]["w"]["norm"] is None


@pytest.mark.parametrize(("old_ranks", "world_size", "order"), [((1,), 2, (0, 1)), ((0, 1), 4, (3, 0, 2, 1))])
def test_every_rank_of_a_restart_joins_the_new_attempt_whoever_comes_first(old_ranks, world_size, order):
    hub = new_hub()
    for rank in old_ranks:
        Peer(hub, "run", rank, 2, sharded=["w"]).publish(0, {"w": [1.0]})
    hub.tick(MERGE_DEADLINE_S)
    peers = []
    for rank in order:
        peers.append(Peer(hub, "run", rank, world_size, sharded=["w"], now_s=20.0))
        peers[-1].publish(1, {"w": [2.0]})
    assert not any(peer.got(Restart) or peer.got(Refusal) for peer in peers)
    report = peers[0].report()
    assert report["last_step"]["norm"] == pytest.approx(2 * world_size**0.5)
    assert report["audit"]["is_clean"]


def own_norm_incidents(norms):
    """`norms` has a row for each step and a column for each rank."""
    hub = new_hub()
    peers = [Peer(hub, "run", rank, norms.shape[1], whole=True) for rank in range(norms.shape[1])]
    for step, row in enumerate(norms.tolist()):
        for peer, norm in zip(peers, row, strict=True):
            peer.publish(step, {"w": [1.0]}, Evidence([norm]))
    return peers[0].incidents("kind", "rank")


@pytest.mark.parametrize(("ranks", "factor"), [(2, 20), (2, 0), (2, nan), (8, 20), (8, 0.01)])
def test_a_rank_that_is_often_far_is_a_suspect(ranks, factor):
    norms = np.random.default_rng(0).lognormal(0, 0.2, (200, ranks))
    norms[100::5, 1] *= factor
    assert own_norm_incidents(norms) == [("suspect_rank", 1)]


@pytest.mark.parametrize("ranks", [2, 4])
def test_spikes_that_fall_on_any_rank_make_no_suspect(ranks):
    random = np.random.default_rng(0)
    norms = random.lognormal(0, np.linspace(0.2, 2.5, 1000)[:, None], (1000, ranks))
    assert own_norm_incidents(norms * np.where(random.random(norms.shape) < 0.01, 25, 1)) == []


def test_a_rank_that_missed_a_deadline_is_awaited_again_once_it_is_heard():
    first, second = pair(sharded=["w"])
    first.publish(0, {"w": [3.0]})
    first.tick(MERGE_DEADLINE_S)
    for step in range(1, 4):
        second.publish(step - 1, {"w": [4.0]})
        first.publish(step, {"w": [3.0]})
        first.tick(MERGE_DEADLINE_S)
    assert first.report()["statistics"]["norm_history"] == [5, 5]
