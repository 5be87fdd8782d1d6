from math import nan

import pytest

from gradvitals_collector.keeper import LISTED_AFTER_END_S
from gradvitals_protocol.messages import Ending, Pulse
from wire import Peer, new_hub

ONE = {"w": [1.0]}


def running(ranks=4, steps=3, pause_s=1.0, path=None, **options):
    hub = new_hub(path=path)
    peers = [Peer(hub, "run", rank, ranks, **options) for rank in range(ranks)]
    for step in range(steps):
        for peer in peers:
            peer.publish(step, ONE, time_s=1 + step * pause_s)
    return peers


def wait(heard, until_s, *, idle_since_s=None, place=lambda rank: None):
    """Those that are `heard` pulse. They are busy, unless they have been idle since some time."""
    now_s, end_s = heard[0].now_s, float(until_s)
    while now_s < end_s:
        now_s = min(now_s + (1 if end_s - now_s < 70 else 20), end_s)
        for peer in heard:
            peer.now_s = now_s
            peer.send(Pulse(0.0 if idle_since_s is None else now_s - idle_since_s, place(peer.hello.rank)))
        heard[0].tick(now_s)
    return heard[0].incidents("kind", "severity", "rank")


def test_a_dead_rank_pages_once_and_the_stall_that_follows_does_not():
    *living, dead = running()
    dead.hub.disconnected(dead.address, 1.0)
    assert wait(living, 30, idle_since_s=0) == []
    assert wait(living, 4000, idle_since_s=0) == [("rank_silent", "critical", 3)]
    assert living[0].incidents("message")[0][0].startswith("run step 2: rank 3 (node-3) went away without a word")
    assert living[0].run.log.latest["rank_silent", "critical"].last_seen_s == 4000


def test_it_stays_one_incident_while_the_others_take_many_steps():
    *living, dead = running(whole=True)
    dead.hub.disconnected(dead.address, 0.0)
    for second in range(32, 50):
        wait(living, second)
        for step in range(30 * second, 30 * second + 30):
            for peer in living:
                peer.publish(step, ONE)
    assert [kind for (kind,) in living[0].incidents("kind")].count("rank_silent") == 1


def test_a_rank_that_came_back_between_steps_is_not_silent_again_after_a_restart(tmp_path):
    *living, _ = peers = running(path=(path := tmp_path / "state.db"))
    wait(living, 302)
    (hub := peers[0].hub).tend(302.0)
    peers[-1].now_s = 302.0
    wait(peers, 305)
    hub.tend(305.0)
    hub.keeper.store.close()
    run = new_hub(path=path, now_s=306.0).runs["run"]
    assert (run.ranks[3].is_silent, run.log.open) == (False, {})


def test_a_rank_that_is_connected_but_mute_gets_longer_and_recovers():
    *living, frozen = peers = running()
    assert wait(living, 299) == []
    assert wait(living, 302) == [("rank_silent", "critical", 3)]
    assert "frozen" in frozen.incidents("message")[0][0]
    frozen.now_s = 302.0
    wait(peers, 305)
    assert not frozen.run.log.open


def test_a_run_whose_every_rank_is_killed_pages_once_and_is_not_finished():
    peers = running()
    for peer in peers:
        peer.hub.disconnected(peer.address, 1.0)
    for now_s in range(100):
        peers[0].tick(float(now_s))
    assert peers[0].incidents("kind", "severity", "rank") == [("rank_silent", "critical", None)]
    assert (peers[0].report()["state"], peers[0].report()["ending"]) == ("stalled", "silent")
    assert peers[0].run.log.latest["rank_silent", "critical"].last_seen_s == 32


def test_the_rank_that_was_killed_is_named_and_not_its_peers_that_raised():
    *raising, killed = running()
    killed.hub.disconnected(killed.address, 0.5)
    for peer in raising:
        peer.close(Ending.CRASHED, "DistBackendError in all_reduce (c10d.py:9)")
    killed.tick(3.0)
    [(rank, message)] = killed.incidents("rank", "message")
    assert rank == 3
    assert "each of ranks 0 (node-0), 1 (node-1), 2 (node-2) ended on DistBackendError" in message


@pytest.mark.parametrize(
    ("endings", "severities", "state"),
    [
        (["clean", "clean"], [], "finished"),
        (["interrupted", "interrupted"], [], "finished"),
        (["crashed", "interrupted"], [("info",)], "finished"),
        (["clean", "crashed"], [("critical",)], "stalled"),
    ],
)
def test_how_a_run_ends(endings, severities, state):
    peers = running(2)
    for peer, ending in zip(peers, endings, strict=True):
        peer.close(Ending(ending))
    for now_s in (1.0, 100.0, 5000.0):
        peers[0].tick(now_s)
    assert (peers[0].incidents("severity"), peers[0].report()["state"]) == (severities, state)


def test_interactive_use_never_pages():
    [peer] = running(1, never_pages=True)
    assert wait([peer], 9000, idle_since_s=0) == []
    peer.tick(9999.0)
    assert peer.incidents("severity") == [("info",)]


def test_a_death_that_follows_a_nan_is_the_same_page():
    first, second = running(2)
    second.publish(3, {"w": [nan]})
    second.close(Ending.CRASHED, "FloatingPointError")
    assert [one for one in wait([first], 100) if one[1] == "critical"] == [("non_finite", "critical", None)]


def test_a_hang_warns_then_pages_as_one_incident_and_names_the_odd_rank():
    peers = running()
    hang = {"idle_since_s": 0, "place": lambda rank: "get (queue.py:1)" if rank == 2 else "all_reduce (c10d.py:9)"}
    assert wait(peers, 590, **hang) == []
    assert wait(peers, 1790, **hang) == [("run_stalled", "warning", 2)]
    assert wait(peers, 1810, **hang) == [("run_stalled", "critical", 2)]
    assert "Now rank 2 (node-2): in get (queue.py:1); ranks 0" in peers[0].incidents("message")[0][0]
    assert peers[0].report()["state"] == "stalled"
    peers[0].publish(3, ONE)
    peers[0].tick(1812.0)
    assert not peers[0].run.log.open


def test_an_evaluation_is_no_stall_however_long_and_even_on_one_rank():
    evaluating, waiting = running(2)
    for now_s in range(100, 20_000, 100):
        waiting.now_s = now_s
        waiting.send(Pulse(float(now_s)))
        assert wait([evaluating], now_s) == []
    assert waiting.report()["state"] == "running"


def test_a_stall_is_judged_against_the_runs_own_pace():
    peers = running(1, pause_s=1000.0)
    assert wait(peers, 1990, idle_since_s=0) == []
    assert wait(peers, 2990, idle_since_s=0) == [("run_stalled", "warning", None)]
    assert wait(peers, 3010, idle_since_s=0) == [("run_stalled", "critical", None)]


def test_a_slow_start_and_a_last_ranks_upload_do_not_page():
    assert wait(running(1, steps=0), 9000, idle_since_s=0) == [("run_stalled", "warning", None)]
    first, second = running(2)
    second.close()
    assert [severity for _, severity, _ in wait([first], 9000, idle_since_s=0)] == ["warning"]


def test_the_collectors_own_absence_counts_against_nobody(tmp_path):
    stopped = running()
    stopped[0].hub.excuse(5000, 5000.0)
    stopped[0].tick(5001.0)
    assert stopped[0].incidents() == []

    *living, dead = running(path=tmp_path / "state.db")
    dead.hub.tend(0.0)
    hub = new_hub(path=tmp_path / "state.db", now_s=5000.0)
    hub.tick(5040.0)
    for peer in living:
        peer.now_s = 5040.0
        peer.move_to(hub)
    assert wait(living, 5070) == []
    assert wait(living, 5080) == [("rank_silent", "critical", 3)]


def test_a_run_that_ends_while_the_collector_is_away_may_have_finished(tmp_path):
    peers = running(path=tmp_path / "state.db")
    peers[0].hub.tend(0.0)
    peers[0].hub = new_hub(path=tmp_path / "state.db", now_s=100.0)
    peers[0].tick(180.0)
    [(severity, message)] = peers[0].incidents("severity", "message")
    assert (severity, "ended while the collector was away" in message) == ("warning", True)


def test_a_restart_of_the_collector_does_not_repeat_a_stall(tmp_path):
    [peer] = running(1, path=tmp_path / "state.db")
    wait([peer], 1900, idle_since_s=0)
    peer.hub.tend(1900.0)
    hub = new_hub(path=tmp_path / "state.db", now_s=1901.0)
    hub.tick(1901.0)
    peer.move_to(hub)
    assert wait([peer], 1910, idle_since_s=0) == [("run_stalled", "critical", None)]


@pytest.mark.parametrize(("gone_s", "blamed"), [(1.01, 1), (2.5, 0)])
def test_of_two_ranks_the_one_that_went_first_is_named(gone_s, blamed):
    raising, killed = running(2)
    raising.now_s = 1.0
    raising.close(Ending.CRASHED, "RuntimeError")
    raising.hub.disconnected(killed.address, gone_s)
    raising.tick(5.0)
    assert raising.incidents("rank") == [(blamed,)]


def test_a_death_that_a_quick_restart_covers_up_is_a_warning():
    [old] = running(1)
    old.hub.disconnected(old.address, 2.0)
    new = Peer(old.hub, now_s=9.0)
    assert new.incidents("kind", "severity", "rank") == [("rank_silent", "warning", 0)]


def test_a_run_that_was_archived_for_dead_comes_back_and_stays():
    [peer] = running(1)
    peer.tick(400.0)
    peer.hub.tend(now_s := 401.0 + LISTED_AFTER_END_S)
    assert not peer.hub.runs
    peer.now_s = now_s
    peer.connect()
    peer.hub.tend(now_s)
    peer.publish(3, ONE)
    assert (peer.report()["state"], peer.report()["step"]) == ("running", 3)
