import gzip
import json
import math
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import story
from curves import alerts, audit, verdict
from gradvitals import Agent
from gradvitals_collector.cli import main
from gradvitals_collector.history import MOST_BUCKETS
from gradvitals_collector.recording import VERSION, recording_of
from gradvitals_protocol.messages import Ending
from processes import eventually, get
from wire import Peer, new_hub, pair

FIELDS = "kind", "severity", "step", "where", "rank", "phase", "message"


def recording(peer):
    return "".join(recording_of(peer.run, peer.hub.keeper.store, 0.0, nullcontext()))


def steps_in(text):
    return {line["figures"]["facts"]["step"]: line["figures"] for line in map(json.loads, text.splitlines()[1:-1])}


@pytest.fixture(scope="module")
def told():
    """The story, then a long quiet, then a crash."""
    story.tell(peers := pair(sharded=["shard.weight"]), range(1000))
    peers[0].close()
    peers[1].close(Ending.CRASHED, "OSError")
    return peers[0], recording(peers[0])


def test_each_incident_keeps_its_steps_in_full_and_the_quiet_ones_go(told):
    steps = steps_in(told[1])
    assert all(step in steps for _, _, first in story.INCIDENTS for step in range(first - 20, first + 45))
    assert (999 in steps, 700 in steps) == (True, False)
    facts = steps[150]["facts"]
    assert (facts["loss"], facts["learning_rate"], facts["batch"]) == (story.loss_at(150), 0.1, "b150")
    assert steps[150]["summaries"][1][3] == pytest.approx(np.linalg.norm(story.gradients_at(150, 0)["layer1.weight"]))


def test_a_replay_gives_the_live_verdict(told, tmp_path):
    live, replayed = told[0].report(), verdict(tmp_path, told[1])
    assert [kind for kind, *_ in alerts(live)] == [*(kind for kind, *_ in story.INCIDENTS), "rank_silent"]
    assert alerts(replayed, *FIELDS) == alerts(live, *FIELDS)
    assert (replayed["run"], replayed["audit"], replayed["statistics"]) == ("run", live["audit"], live["statistics"])
    assert audit(tmp_path, told[1]).exit_code == 1


def test_a_replay_follows_another_config(told, tmp_path):
    (config := tmp_path / "config.toml").write_text(
        "[loss_spike]\nrise = 9\n[missing_gradients]\nsteps = 90\n[non_finite]\nseverity = 'warning'\n"
        "[[silence]]\nkind = 'rank_silent'"
    )
    assert alerts(verdict(tmp_path, told[1], "--config", config)) == [
        ("exploding_gradients", "warning", 150),
        ("non_finite", "warning", 420),
    ]


def test_a_replay_has_a_nan_whose_step_never_merged(tmp_path):
    first, _ = pair()
    first.publish(7, {"w": [math.nan]})
    assert alerts(verdict(tmp_path, recording(first))) == [("non_finite", "critical", 7)]


def test_a_replay_follows_a_shape_that_is_seen_late(tmp_path):
    peer = Peer(new_hub())
    for step in range(70):
        peer.publish(step, {"a": np.ones((2, 2)), "b": np.full((2, 2), float(step < 20)) if step else None})
    assert alerts(verdict(tmp_path, recording(peer))) == alerts(peer.report()) == [("zero_gradients", "warning", 20)]


def test_a_restart_of_the_collector_costs_an_incident_none_of_the_steps_before_it(tmp_path):
    peer = Peer(new_hub(path=tmp_path / "state.db"))
    for step in range(204):
        if step == 202:
            peer.hub.keeper.flush(0.0)
            peer.move_to(new_hub(path=tmp_path / "state.db"))
        peer.publish(step, {"w": [math.nan if step == 203 else 1.0]})
    assert list(steps_in(recording(peer))) == list(range(150, 204))


def test_a_replay_starts_afresh_with_each_attempt(tmp_path):
    hub = new_hub()
    for attempt in range(2):
        peer = Peer(hub)
        for step in range(30):
            peer.publish(step, {"w": [math.nan if step >= 20 + attempt else 1.0]})
    assert alerts(verdict(tmp_path, recording(peer))) == [("non_finite", "critical", step) for step in (20, 21)]


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_recording_of_each_format_version_replays(tmp_path, version):
    text = gzip.decompress((Path(__file__).parent / f"stored/recording-{version}.jsonl.gz").read_bytes())
    assert alerts(verdict(tmp_path, text)) == story.INCIDENTS[:2]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"version": 1', '"version": 9', "format version 9"),
        ('"attempt": 1', '"attempt": "one"', "line 2: this is no line of a recording: expected int, got 'one'"),
        ('"baselines": "', '"baselines": "AAAA', "does not match its checksum"),
        ('"states": [', '"states": [1, ', "its lists differ in length"),
        ("{", "# a note\n{", "line 1: this is no line of a recording"),
        ('"facts":', '"fictions":', "line 2"),
    ],
)
def test_a_bad_recording_is_refused_with_its_cause(told, tmp_path, old, new, words):
    result = audit(tmp_path, told[1].replace(old, new, 1))
    assert (result.exit_code, words in result.stderr) == (2, True), result.stderr


def test_a_recording_that_is_cut_short_says_so_and_one_saved_on_windows_reads_the_same(told, tmp_path):
    assert "the recording is cut short" in verdict(tmp_path, told[1][: len(told[1]) // 2])["notes"]
    assert verdict(tmp_path, "\ufeff" + told[1].replace("\n", "\r\n") + "\r\n") == verdict(tmp_path, told[1])


def test_the_history_covers_the_whole_run_and_keeps_its_extremes():
    peer, norms = Peer(new_hub()), np.random.default_rng(0).lognormal(size=2500)
    norms[[7, 1234, 2000]] = 1e-9, 1e6, math.nan
    for step, norm in enumerate(norms.tolist()):
        peer.publish(step, {"w": np.array([norm])}, loss=-norm, skipped=math.isnan(norm))
    buckets = peer.run.history.to_list()
    assert MOST_BUCKETS // 2 <= len(buckets) <= MOST_BUCKETS
    assert [one["first_step"] for one in buckets] == [0, *(one["last_step"] + 1 for one in buckets[:-1])]
    for one in buckets:
        own = norms[one["first_step"] : one["last_step"] + 1]
        expected = np.nanmin(own), np.nanmean(own), np.nanmax(own), -np.nanmax(own), np.isnan(own).sum()
        names = "norm_min", "norm_mean", "norm_max", "loss_min", "non_finite_steps"
        assert [one[name] for name in names] == pytest.approx(expected)
        assert one["norm_max_step"] == one["first_step"] + np.nanargmax(own)


def test_a_nan_and_a_blow_up_come_with_the_gradients_histogram(collector, run):
    bad = np.array([np.nan, np.inf, 0, -24, 3, 3.5, 0.25], np.float32) * 8
    with Agent(run, endpoint=collector.endpoint) as agent:
        for step in range(130):
            gradients = {"a": np.full(4, 1 + step % 2 / 9), "b": np.full(7, 300.0 if 50 <= step < 60 else 1.0)}
            agent.publish(step, gradients | ({"b": bad} if step == 129 else {}), loss_scale=8)
    blown, spoiled = (one["histogram"] for one in collector.report(run)["incidents"] if one["histogram"])
    assert (blown["parameter"], blown["step"], blown["bins"]) == ("b", 50, [[32, 64, 7]])
    assert spoiled == {
        **{"parameter": "b", "step": 129, "rank": 0, "size": 7, "zero_count": 1, "nan_count": 1, "inf_count": 1},
        **{"abs_max": 24, "bins": [[-32, -16, 1], [0.25, 0.5, 1], [2, 4, 2]]},
    }


def test_the_collector_asks_for_the_histogram_of_a_gradient_that_only_it_suspects(collector, run):
    with Agent(run, endpoint=collector.endpoint) as agent:
        for step in range(62):
            agent.publish(step, {"first": np.full((2, 2), 1e-12), "last": np.ones((2, 2))})
            if step == 60:
                assert [incident.kind for incident in agent.incidents(60)] == ["vanishing_gradients"]
    histogram = collector.report(run)["incidents"][0]["histogram"]
    assert (histogram["parameter"], histogram["bins"]) == ("first", [[2**-40, 2**-39, 4]])


def export(*arguments):
    return CliRunner().invoke(main, ["export", *map(str, arguments)], catch_exceptions=False)


def test_export_reads_a_live_collector_or_its_folder_and_names_what_is_wrong(collector, run, tmp_path):
    with Agent(name := f"{run}/é b", endpoint=collector.endpoint) as agent:
        agent.publish(5, {"w": np.array([np.nan])})
    assert export(name, "--url", collector.url, "-o", tmp_path / "out").exit_code == 0
    assert export(name, "--state", collector.state).stdout == (tmp_path / "out").read_text()
    assert alerts(verdict(tmp_path, (tmp_path / "out").read_text())) == [("non_finite", "critical", 5)]
    assert json.loads(get(f"{collector.url}/api/history/{run}%2F%C3%A9%20b"))[0]["non_finite_steps"] == 1
    for place in (("--url", collector.url), ("--state", collector.state)):
        result = export("absent", *place, "-o", tmp_path / "out")
        assert (result.exit_code, "has no run 'absent'" in result.stderr) == (1, True)
    assert (tmp_path / "out").stat().st_size
    assert "there is no store at" in export(name, "--state", tmp_path).stderr
    assert "cannot write" in export(name, "--state", collector.state, "-o", tmp_path / "no/file").stderr


def test_export_finds_what_an_embedded_collector_has_left(run, tmp_path):
    with Agent(run) as agent:
        agent.publish(5, {"w": np.array([np.nan])})
    eventually(lambda: (result := export(run)).exit_code == 0 and "/finished/" in result.stderr)
    assert alerts(verdict(tmp_path, export(run).stdout)) == [("non_finite", "critical", 5)]
