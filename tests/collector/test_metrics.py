import re
import subprocess
from math import inf, isnan, nan
from pathlib import Path

import numpy as np
import pytest
from prometheus_client import generate_latest

from gradvitals_collector.layers import group_names
from gradvitals_collector.metrics import Snapshot
from gradvitals_protocol.messages import Evidence, Outline, Sample
from processes import program, samples
from wire import Peer, new_hub, pair

AWKWARD = 'run "1" \\ {é}'


def scrape(peer):
    return generate_latest(Snapshot(peer.hub, peer.now_s)).decode()


def eventful_run():
    peer = Peer(new_hub(), AWKWARD, now_s=1700000000.5)
    peer.publish(0, {"w": [6.0, 8.0], "b": None}, loss_scale=2.0, scaled=True, clipped=True)
    peer.publish(1, {"w": [nan, 1.0], "b": None}, loss=0.5, loss_scale=2.0, forward_finite=True)
    return peer


def test_a_scrape_shows_the_statistics_the_audit_and_the_incident():
    found = samples(scrape(eventful_run()), AWKWARD)
    assert isnan(found["gradient_norm"])
    expected = {
        "step": 1,
        "steps_total": 2,
        "loss": 0.5,
        "gradient_norm_average": 5,
        "clipped_steps_total": 1,
        "first_non_finite_step": 1,
        ("audit_findings", "missing_gradients"): 1,
        ("audit_findings", "zero_gradients"): 0,
        ("audit_findings", "first_non_finite_step"): 1,
        ("incidents_total", "monitoring_gap", "warning"): 0,
        ("incident_last_seen_timestamp_seconds", "non_finite", "critical"): 1700000000.5,
        ("incident_step", "non_finite", "backward", "0", "critical", "w"): 1,
    }
    assert {key: found[key] for key in expected} == expected


def test_what_is_unknown_has_no_sample():
    peer = Peer(new_hub())
    peer.publish(0, {"w": np.arange(2)})
    assert (
        not {"gradient_norm", "gradient_norm_average", "loss", "first_non_finite_step"}
        & samples(scrape(peer), "run").keys()
    )


def test_promtool_accepts_the_scrape():
    result = subprocess.run(
        [program("promtool"), "check", "metrics"], input=scrape(eventful_run()), text=True, capture_output=True
    )
    assert (result.returncode, result.stderr) == (0, "")


def test_the_names_types_and_labels_are_those_of_the_golden_scrape():
    """Dashboards and rules depend on each. Add lines to the file freely, but take none away."""
    peer = Peer(new_hub())
    layout, step = peer.messages(0, {"w": [1.0]}, Evidence([1.0]), loss=1.0, loss_scale=1.0, learning_rate=0.1)
    layout.outline = Outline(["m"], ["relu"], [0])
    step.sample = Sample([0], np.array([1, 1, 1, 0, 0, 0, 1.0]).tobytes(), None, [0], [1.0], [1.0])
    peer.send(layout, step)
    first = scrape(peer)
    peer.publish(1, {"w": [nan]})
    lines = (first + scrape(peer)).splitlines()
    shapes = {re.sub(r'="(?:[^"\\]|\\.)*"| \S+$', "", line) for line in lines if not line.startswith("#")}
    found = sorted(
        shapes | {line for line in lines if line.startswith("# TYPE")}, key=lambda line: line.removeprefix("# TYPE ")
    )
    assert found == (Path(__file__).parent / "golden-scrape.txt").read_text().splitlines()


def test_a_spike_between_scrapes_shows_in_the_peaks_until_they_pass():
    peer = Peer(new_hub())

    def at(now_s, value):
        peer.now_s = now_s
        peer.publish(int(now_s), {"h.0.w": [3 * value], "h.0.b": [4 * value], "head.w": [12.0]}, loss=value)
        found = samples(scrape(peer), "run")
        return (
            found["loss_max"],
            found["layer_gradient_norm_max", "h.0", "00"],
            found["layer_gradient_norm", "h.0", "00"],
        )

    at(0.0, 1.0), at(29.0, 7.0)
    assert at(149.0, 1.0) == (7, 35, 5)
    assert samples(scrape(peer), "run")["gradient_norm_max"] == 37
    assert at(151.0, 1.0) == (1, 5, 5)
    at(152.0, nan)
    assert at(153.0, 1.0) == (inf, inf, 5)


def test_a_layer_that_is_short_of_a_shard_has_no_sample():
    first, _ = pair(sharded=["a.w"], whole=True)
    first.publish(0, {"a.w": [1.0], "a.b": [1.0], "b.w": [2.0]})
    first.tick(11.0)
    assert [key[1] for key in samples(scrape(first), "run") if key[0] == "layer_gradient_norm"] == ["b"]


def test_a_layer_is_the_deepest_numbered_block_that_fits_or_else_a_module():
    assert group_names(["stage1.0.weight", "head.weight", "head.bias", "w"]) == (
        ["stage1.0", "head", "w"],
        [0, 1, 1, 2],
    )
    assert group_names([f"0.encoder.{i}.fc.w" for i in range(12)])[0] == [f"0.encoder.{i}" for i in range(12)]
    experts = [f"layers.{i}.experts.{j}.w" for i in range(9) for j in range(8)]
    assert group_names(experts)[0] == [f"layers.{i}" for i in range(9)]


def test_series_are_capped_and_the_worst_are_among_them():
    hub, gradients = new_hub(), {f"h.{i}.w": [1.0 + 9 * (i == 777)] for i in range(1000)}
    peers = [Peer(hub, "run", rank, 100) for rank in range(100)]
    messages = peers[0].messages(0, gradients)
    for peer in peers:
        messages[1].evidence = Evidence([9.0 if peer.hello.rank == 71 else 1.0])
        peer.send(*messages)
    found = samples(scrape(peer), "run")
    assert len(found) < 500
    assert found["layer_gradient_norm", "h.768 to h.783", "48"] == pytest.approx(115**0.5)
    assert (found["parameter_gradient_norm", "h.777.w"], found["rank_gradient_norm", "node-71", "71"]) == (10, 9)


def test_an_alerts_labels_stay_as_they_were_first_told():
    first, second = pair(whole=True)

    def alerts():
        return [key for key in samples(scrape(first), "run") if key[0] == "alert_timestamp_seconds"]

    first.publish(0, {"w": [nan]}, Evidence([1.0]))
    assert alerts() == []
    first.tick(2.0)
    told = alerts()
    second.publish(0, {"w": [nan]}, Evidence([nan]))
    assert (first.incidents("rank"), alerts(), len(told)) == ([(1,)], told, 1)
    assert "Not every rank has reported yet" in str(told)
