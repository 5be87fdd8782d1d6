import subprocess
from math import isnan, nan

import numpy as np
from prometheus_client import generate_latest

from gradvitals_collector.metrics import Snapshot
from processes import ROOT, program, samples
from wire import Peer, new_hub

AWKWARD = 'run "1" \\ {é}'


def scrape(peer):
    return generate_latest(Snapshot(peer.hub)).decode()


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


def test_every_metric_is_documented():
    page = (ROOT / "docs/collector.md").read_text()
    names = [line.split()[2] for line in scrape(eventful_run()).splitlines() if line.startswith("# TYPE")]
    assert [name for name in names if f"`{name.removeprefix('gradvitals_')}" not in page] == []
