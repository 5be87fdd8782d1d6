from math import inf, nan

import numpy as np
import pytest

from gradvitals_protocol.messages import Alert
from wire import Peer, new_hub

GOOD, BAD = {"a.w": [1.0], "b.w": [2.0]}, {"a.w": [1.0], "b.w": [nan]}


@pytest.fixture
def peer():
    return Peer(new_hub())


def play(peer, pattern, **facts):
    """One step for each letter: good, bad, or bad and skipped."""
    for step, letter in enumerate(pattern):
        peer.publish(step, GOOD if letter == "g" else BAD, skipped=letter == "s", **facts)


def test_a_healthy_run_says_nothing(peer):
    play(peer, "g" * 50)
    assert peer.incidents() == peer.got(Alert) == []
    assert peer.report()["audit"]["is_clean"]


def test_one_cause_is_one_incident_that_says_what_where_and_since_when(peer):
    peer.publish(6, GOOD | {"b.w": [1, 2, 3]})
    peer.publish(7, {"a.w": [1.0], "b.w": [nan, inf, 1]}, forward_finite=True, batch="shard-3")
    for step in range(8, 100):
        peer.publish(step, {"a.w": [nan], "b.w": [nan] * 3}, loss=nan)
    assert peer.report()["incidents"] == [
        {
            "kind": "non_finite",
            "severity": "critical",
            "step": 7,
            "last_step": 99,
            "where": "b.w",
            "rank": 0,
            "phase": "backward",
            "message": "run step 7: non-finite gradient in b.w (1 NaN and 1 Inf of 3 values), rank 0 (node-0), "
            "batch shard-3. The loss was finite. The update was applied; last clean step 6.",
            "number": 0,
            "replaces": None,
            "is_past": False,
            "position": 2,
            "is_open": True,
            "histogram": None,
        }
    ]
    assert len(peer.got(Alert)) == 1


@pytest.mark.parametrize(
    ("names", "where"),
    [(["h.1.fc.w", "h.1.fc.b"], "h.1.fc"), (["h.1.w", "h.10.w"], "h"), (["x.w", "y.w"], None), (["w", "w2"], None)],
)
def test_several_parameters_are_placed_at_their_common_module(peer, names, where):
    peer.publish(0, {name: [inf] for name in names} | GOOD)
    assert peer.incidents("where") == [(where,)]


def test_a_non_finite_loss_pages_even_with_finite_gradients(peer):
    peer.publish(0, GOOD, loss=nan)
    assert peer.incidents("severity", "where", "phase") == [("critical", None, "forward")]
    assert peer.report()["audit"]["first_non_finite_step"] == 0


def test_an_incident_closes_after_twenty_clean_steps_and_the_audit_stays_latched(peer):
    play(peer, "gb" + "g" * 19 + "b" + "g" * 20 + "bg")
    assert peer.incidents("step", "last_step") == [(1, 21), (42, 42)]
    audit = peer.report()["audit"]
    assert (audit["first_non_finite_step"], audit["non_finite_gradients"], audit["is_clean"]) == (1, [], False)


def test_a_skipped_step_is_info_and_does_not_hide_a_later_applied_one(peer):
    play(peer, "gsgb")
    assert peer.incidents("severity", "step") == [("info", 1), ("critical", 3)]
    assert peer.report()["audit"]["first_non_finite_step"] == 3


def test_a_loop_that_skips_every_step_pages(peer):
    play(peer, "g" + "s" * 9 + "g" + "s" * 10)
    assert peer.incidents("severity", "step", "last_step") == [("info", 1, 19), ("critical", 11, 20)]


@pytest.mark.parametrize(
    ("first_scale", "skips", "pages"), [(2**16, 16, 0), (2**16, 17, 1), (2**32, 25, 0), (2**60, 40, 1)]
)
def test_a_scaler_may_search_but_not_collapse(peer, first_scale, skips, pages):
    for step in range(skips):
        peer.publish(step, BAD, skipped=True, loss_scale=first_scale / 2**step)
    assert peer.incidents("kind", "severity", "step") == [
        ("non_finite", "info", 0),
        *[("loss_scale_collapse", "critical", 0)] * pages,
    ]


def test_what_follows_from_a_nan_opens_nothing_more(peer):
    play(peer, "gb" + "s" * 60, loss_scale=1.0)
    assert peer.incidents("kind", "last_step") == [("non_finite", 61)]


def test_the_list_is_bounded_and_info_does_not_push_out_a_page(peer):
    play(peer, "b" + ("g" * 20 + "s") * 150)
    assert peer.incidents("severity").count(("info",)) == 100
    assert peer.incidents("severity", "step")[0] == ("critical", 0)


def test_missing_zero_empty_and_unobserved_are_four_different_things(peer):
    peer.publish(0, {"missing": None, "zero": [0.0, -0.0], "empty": [], "unobserved": np.arange(2), "fine": [3.0]})
    report = peer.report()
    assert report["audit"]["missing_gradients"] == [{"root": "model", "key": "missing"}]
    assert report["audit"]["zero_gradients"] == [{"root": "model", "key": "zero"}]
    assert report["last_step"]["unobserved"] == ["unobserved"]
    assert peer.incidents("kind", "where") == [("monitoring_gap", "unobserved")]


def test_a_step_with_nothing_observed_has_no_norm(peer):
    peer.publish(0, {"w": np.arange(2)})
    assert peer.report()["statistics"]["total_updates"] == 0


def test_a_shape_that_changes_is_a_tensor_conflict(peer):
    peer.publish(0, {"w": [1.0]})
    peer.publish(1, {"w": None})
    assert peer.report()["audit"]["tensor_conflicts"] == []
    peer.publish(2, {"w": np.ones(2)})
    assert [(c["kind"], c["values"]) for c in peer.report()["audit"]["tensor_conflicts"]] == [
        ("dtype", ["float32", "float64"]),
        ("shape", ["[1]", "[2]"]),
    ]


def test_routine_skips_do_not_keep_a_page_alive_or_hide_the_next(peer):
    play(peer, "b" + ("g" * 14 + "s") * 4 + "b", loss_scale=1024.0)
    assert peer.incidents("severity", "step", "last_step") == [
        ("critical", 0, 0),
        ("info", 30, 60),
        ("critical", 61, 61),
    ]


def test_each_cause_of_a_gap_is_told_and_an_unread_step_is_not_called_clean(peer):
    peer.sequence += 3
    peer.publish(41003, {"w": np.arange(2)})
    peer.publish(41004, {"w": np.arange(2), "b": [nan]})
    assert peer.incidents("kind", "step") == [
        ("monitoring_gap", 41000),
        ("monitoring_gap", 41003),
        ("non_finite", 41004),
    ]
    assert "no clean step before it" in peer.incidents("message")[2][0]
