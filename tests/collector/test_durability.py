"""A hub on a real file, dropped without a word and made anew."""

import gzip
import json
import random
import sqlite3
from contextlib import closing
from math import nan
from pathlib import Path

import pytest
from prometheus_client import generate_latest

import story
from gradvitals_collector.keeper import LISTED_AFTER_END_S
from gradvitals_collector.metrics import Snapshot
from gradvitals_collector.report import report, to_json
from gradvitals_collector.store import MIGRATIONS, StoreError
from gradvitals_protocol.messages import Ack, Alert, Refusal
from processes import samples
from wire import Peer, new_hub, pair

ONE, DAY_S = {"w": [1.0]}, 86_400
STORED = Path(__file__).parent / "stored"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.db"


def crash(hub, now_s=0.0, **options):
    hub.keeper.store.close()
    return new_hub(path=hub.keeper.store.path, now_s=now_s, **options)


def everything(peer):
    return to_json([peer.report(), peer.run.history.to_list(), dict(sorted(peer.run.counts.items()))])


@pytest.fixture(scope="module")
def undisturbed():
    story.tell(peers := pair(sharded=["shard.weight"]))
    assert peers[0].incidents("kind", "severity", "step") == story.INCIDENTS
    return everything(peers[0])


@pytest.mark.parametrize("seed", range(4))
def test_crashes_at_any_moment_change_nothing(path, undisturbed, seed):
    dice, hub = random.Random(seed), new_hub(path=path)
    peers, sent, crashes = pair(hub, sharded=["shard.weight"]), [[], []], 0
    while any(len(own) < story.STEPS for own in sent):
        rank = dice.choice([r for r in (0, 1) if len(sent[r]) < min(story.STEPS, len(sent[1 - r]) + 30)])
        sent[rank].append(story.messages_at(peers[rank], len(sent[rank])))
        peers[rank].send(*sent[rank][-1])
        if dice.random() < 0.05:
            hub.tend(0.0)
        if dice.random() < 0.02:
            hub, crashes = crash(hub), crashes + 1
            for peer, own in dice.sample(list(zip(peers, sent, strict=True)), 2):
                stored = max(ack.sequence for ack in peer.got(Ack))
                peer.move_to(hub, [message for step in own[stored:] for message in step])
    assert crashes > 8
    assert everything(peers[0]) == undisturbed


def test_a_step_is_acknowledged_only_once_it_is_merged_and_stored(path):
    first, second = pair(new_hub(path=path))

    def acked():
        first.send()
        return first.got(Ack)[-1].sequence

    first.publish(0, ONE)
    first.hub.tend(0.0)
    assert acked() == 0
    second.publish(0, ONE)
    assert acked() == 0
    first.hub.tend(0.0)
    assert acked() == 1


def test_a_nan_is_stored_on_arrival_though_no_other_rank_ever_reports(path):
    first, _ = pair(new_hub(path=path))
    first.publish(3, {"w": [nan]})
    first.hub = crash(first.hub)
    assert first.incidents("kind", "severity", "step") == [("non_finite", "critical", 3)]
    assert first.report()["audit"]["first_non_finite_step"] == 3


def test_the_logs_hear_of_a_nan_once_with_its_rank_or_after_two_seconds_without():
    first, second = pair(whole=True)
    first.publish(0, {"w": [nan]})
    assert (first.incidents("rank"), first.got(Alert)) == ([(None,)], [])
    first.tick(2.0)
    second.publish(0, {"w": [nan]})
    first.tick(3.0)
    assert len(first.got(Alert)) == len(first.incidents("kind")) == 1


def test_the_steps_of_a_rank_that_has_left_wait_in_the_store_for_its_peer(path):
    first, second = pair(new_hub(path=path), sharded=["w"])
    first.publish(0, {"w": [3.0]})
    first.close()
    assert first.got(Ack)[-1].sequence == 1
    second.move_to(crash(first.hub), second.messages(0, {"w": [4.0]}))
    assert second.report()["statistics"]["norm_history"] == [5]


def test_ranks_get_time_to_come_back_before_a_step_goes_without_them(path):
    first, second = pair(new_hub(path=path))
    first.hub.tend(0.0)
    first.now_s = second.now_s = 1000.0
    first.move_to(crash(first.hub, 1000.0), first.messages(0, ONE))
    first.tick(1040.0)
    second.move_to(first.hub, second.messages(0, ONE))
    assert (first.run.counts["steps"], first.run.counts["incomplete"], first.incidents()) == (1, 0, [])


def exported(hub, now_s):
    found = samples(generate_latest(Snapshot(hub, now_s)).decode(), "run")
    return {value for key, value in found.items() if key[0].startswith(("alert_", "incident_last_seen"))}, len(
        [key for key in found if key[0] == "alert_timestamp_seconds"]
    )


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(("scraped_s", "expected"), [(5.0, ({9000}, 1)), (15.0, ({10}, 0)), (0.0, ({10}, 0))])
def test_an_incident_that_prometheus_has_missed_is_fresh_when_it_is_back(path, scraped_s, expected, restarts):
    peer = Peer(hub := new_hub(path=path), now_s=10.0)
    peer.publish(0, {"w": [nan]})
    peer.close()
    hub.keeper.scraped_s = scraped_s
    hub.tend(16.0 if scraped_s != 5 else 8000.0)
    assert exported(crash(hub, 9000.0) if restarts else hub, 9000.0) == expected


def test_an_incident_that_was_stored_but_not_yet_told_alerts_after_a_crash(path):
    first, _ = pair(new_hub(path=path))
    first.publish(0, {"w": [nan]})
    first.move_to(crash(first.hub, 50.0))
    first.tick(50.0)
    assert (exported(first.hub, 50.0), len(first.got(Alert))) == (({50}, 1), 1)


def test_an_open_incident_stays_fresh_through_a_pause():
    peer = Peer(new_hub())
    peer.publish(0, {"w": [nan]})
    peer.hub.keeper.scraped_s = 1999.0
    assert exported(peer.hub, 2000.0) == ({0, 2000}, 1)


def test_a_finished_run_leaves_the_metrics_then_the_store_and_can_be_resumed_between(path):
    old = Peer(hub := new_hub(path=path, days=2), now_s=1.0)
    old.publish(0, {"w": [nan]})
    old.close()
    expected = to_json(old.report())
    hub.tend(LISTED_AFTER_END_S)
    assert list(hub.runs) == ["run"]
    hub.tend(LISTED_AFTER_END_S + 2)
    hub = crash(hub, DAY_S, days=2)
    assert not hub.runs
    assert to_json(report(hub.keeper.read("run", DAY_S), DAY_S)) == expected
    new = Peer(hub, now_s=DAY_S)
    new.publish(1, ONE)
    new.close()
    assert (new.incidents("step"), new.report()["audit"]["is_clean"], new.run.counts["steps"]) == ([(0,)], True, 2)
    hub.tend(2.9 * DAY_S)
    assert hub.keeper.read("run", 3 * DAY_S)
    hub.tend(3.1 * DAY_S)
    assert hub.keeper.read("run", 3 * DAY_S) is None


def test_the_disk_is_bounded_by_old_runs_first_and_then_by_recordings(path):
    hub, wide = new_hub(path=path, gigabytes=0.004), {f"p{i}": [1.0] for i in range(60)}
    old = Peer(hub, "old")
    old.publish(0, wide)
    old.close()
    noisy = Peer(hub, "noisy", now_s=1000.0)
    for step in range(1700):
        noisy.publish(step, wide | ({"p0": [nan]} if step % 200 == 60 else {}))
        if step % 50 == 0:
            hub.tend(1000.0)
            assert hub.keeper.store.size_bytes() <= 4e6
    kept = hub.keeper.store.positions("noisy")
    assert (60 in kept, 260 in kept, 1660 in kept, len(noisy.incidents("kind"))) == (True, False, True, 9)
    assert hub.keeper.read("old", 1000.0) is None
    hub.keeper.store.close()
    assert path.stat().st_size <= 4.2e6


def test_a_run_that_cannot_be_stored_is_told_of_and_holds_up_no_other(path, caplog):
    hub = new_hub(path=path)
    spoiled, other = (Peer(hub, name) for name in ("spoiled", "other"))
    spoiled.run.counts["steps"] = 2**70
    other.publish(0, ONE)
    hub.tend(5.0)
    assert ("cannot store spoiled" in caplog.text, hub.keeper.last_error_s) == (True, 5.0)
    assert list(crash(hub).runs) == ["other"]


def flip_a_section(path):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE sections SET data = substr(data, 1, 900) WHERE run = 'run' AND key = 'run'")


DAMAGE = {
    "not a database": lambda path: path.write_bytes(b"garbage" * 999),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:40_000]),
    "pages overwritten": lambda path: path.write_bytes(path.read_bytes()[:20_000].ljust(path.stat().st_size, b"\xa5")),
    "one record": flip_a_section,
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_store_is_kept_aside_and_told_of_and_watching_goes_on(path, damage, caplog):
    peer = Peer(new_hub(path=path))
    peer.publish(0, ONE)
    peer.hub.tend(0.0)
    peer.hub.keeper.store.close()
    damage(path)
    damaged, peer.hello.acked = path.read_bytes(), 1
    peer.move_to(new_hub(path=path, now_s=7.0), peer.messages(1, {"w": [nan]}))
    [aside] = path.parent.glob("damaged-*.db")
    assert aside.read_bytes() == damaged
    assert "the store is damaged: " in caplog.text
    assert (str(aside) in caplog.text, peer.hub.keeper.last_error_s) == (True, 7.0)
    peer.hub = crash(peer.hub)
    assert peer.incidents("kind", "severity") == [("monitoring_gap", "warning"), ("non_finite", "critical")]


def test_one_damaged_run_takes_no_other_with_it(path):
    hub = new_hub(path=path)
    peers = [Peer(hub, name) for name in ("run", "other")]
    for peer in peers:
        peer.publish(0, ONE)
    hub.tend(0.0)
    flip_a_section(path)
    hub = crash(hub)
    hub.tend(0.0)
    assert {name: run.counts["steps"] for name, run in crash(hub).runs.items()} == {"other": 1}


@pytest.mark.parametrize(
    ("change", "words"),
    [("PRAGMA user_version = 99", "format version 99"), ("PRAGMA application_id = 7", "another program's")],
)
def test_a_store_that_is_not_for_this_release_is_refused_untouched(path, change, words):
    new_hub(path=path).keeper.store.close()
    with closing(sqlite3.connect(path)) as database:
        database.execute(change)
    before = path.read_bytes()
    with pytest.raises(StoreError, match=words):
        new_hub(path=path)
    assert path.read_bytes() == before


def test_a_full_store_alerts_acknowledges_nothing_and_recovers(path, caplog):
    peer = Peer(hub := new_hub(path=path))
    peer.publish(0, ONE)
    hub.tend(0.0)
    hub.keeper.store._execute("PRAGMA max_page_count = 1")  # it stays at the present size
    for step in range(1, 200):
        peer.publish(step, {"w": [1.0 + step % 2]})
    for now_s in (1.0, 2.0, 3.0):
        hub.tend(now_s)
        peer.tick(now_s)
    [alert] = peer.got(Alert)
    assert "cannot write to its store: database or disk is full" in alert.incident.message
    assert caplog.text.count(f"cannot write to {path}") == 1
    assert not Peer(hub, "newcomer").got(Refusal)
    assert peer.got(Ack)[-1].sequence == 1
    hub.keeper.store._execute("PRAGMA max_page_count = 99999")
    hub.tend(4.0)
    peer.tick(6.0)
    assert (peer.got(Ack)[-1].sequence, peer.run.log.open) == (200, {})
    assert crash(hub).runs["run"].counts["steps"] == 200


@pytest.mark.parametrize("version", range(1, len(MIGRATIONS) + 1))
def test_a_store_of_each_format_version_opens_whole_and_goes_on(path, version):
    """Each was left mid-run by `stored/make.py`. If this fails, write a migration: never make the file again."""
    path.write_bytes(gzip.decompress((STORED / f"format-{version}.db.gz").read_bytes()))
    expected = json.loads((STORED / f"format-{version}.json").read_text())
    hub = new_hub(path=path)
    found = json.loads(to_json(report(hub.runs["run"], 0.0)))
    assert {key: found[key] for key in expected} == expected
    peers = pair(new_hub(), sharded=["shard.weight"])
    for peer in peers:
        peer.hello, peer.sequence = hub.runs["run"].ranks[peer.hello.rank].hello, expected["steps"]
        peer.move_to(hub)
    story.tell(peers, range(expected["steps"], story.STEPS))
    assert peers[0].incidents("kind", "severity", "step") == story.INCIDENTS
