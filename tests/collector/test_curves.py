"""The detectors of the loss and the norm, live and on a log, which must agree."""

import math

import numpy as np
import pytest

from curves import POINTS, alerts, as_csv, noise, training, verdict, wander
from gradvitals_collector.offline import spool
from wire import Peer, new_hub

STEPS = np.arange(POINTS)
SPIKE, EXPLOSION = ("loss_spike", "critical", 300), ("exploding_gradients", "warning", 300)


@pytest.fixture
def judge(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "_CHUNK_POINTS", 101)

    def both_ways(loss=None, norm=None, lr=None):
        columns = {
            name: values for name, values in {"loss": loss, "grad_norm": norm, "lr": lr}.items() if values is not None
        }
        found, peer = verdict(tmp_path, as_csv(**columns)), Peer(new_hub())
        for step in range(len(next(iter(columns.values())))):
            facts = {name: float(one[step]) for name, one in (("loss", loss), ("learning_rate", lr)) if one is not None}
            peer.publish(step, {"w": np.array([1.0 if norm is None else norm[step]])}, **facts)
        fields = "kind", "severity", "step", "last_step"
        assert alerts(found, *fields) == alerts(peer.report(), *fields)
        if norm is not None:
            for part in ("statistics", "summary"):
                for name, value in peer.report()[part].items():
                    assert found[part][name] == pytest.approx(value)
        return alerts(found)

    return both_ways


def during(first, end, factor):
    return np.where((first <= STEPS) & (end > STEPS), factor, 1.0)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("on_loss", "on_norm", "expected"),
    [
        (1, 1, []),
        (during(300, 302, 3), during(300, 302, 1000), []),
        (during(300, 310, 1.5), 1, [SPIKE]),
        (during(300, 600, 2), 1, [SPIKE]),
        (during(300, 320, 2) * during(325, 345, 2), 1, [SPIKE]),
        (during(300, 320, 2) * during(420, 440, 2), 1, [SPIKE, ("loss_spike", "critical", 420)]),
        (during(300, 500, 1.6) * during(450, 470, 2), 1, [SPIKE, ("loss_spike", "critical", 450)]),
        (during(40, 60, 2), 1, [("loss_spike", "critical", 40)]),
        (1, during(300, 600, 20), [EXPLOSION]),
        (during(315, 340, 2), during(300, 340, 20), [("exploding_gradients", "critical", 300)]),
        (during(300, 340, 2), during(315, 360, 20), [SPIKE]),
        (1, np.exp(STEPS / 200), []),
    ],
    ids=[
        *("healthy", "two bad points", "spike", "new level", "relapse", "second spike", "spike on a new level"),
        *("in the early fall", "norm", "escalation", "symptom", "drifting norm"),
    ],
)
def test_an_episode_is_one_incident_from_its_first_step(judge, seed, on_loss, on_norm, expected):
    loss, norm = training(seed)
    assert judge(loss * on_loss, norm * on_norm) == expected


def test_a_long_ramp_is_one_incident(judge):
    loss = training(points=1200)[0] + np.clip(np.arange(1200) - 400, 0, 600) / 60
    assert [incident[:2] for incident in judge(loss)] == [SPIKE[:2]]


def test_the_norm_alone_is_enough(judge):
    assert judge(norm=training()[1] * during(300, 320, 10)) == [EXPLOSION]


@pytest.mark.parametrize(("series", "kind"), [("loss", "loss_spike"), ("norm", "exploding_gradients")])
def test_a_ramp_does_not_carry_its_baseline_along(judge, series, kind):
    curves = dict(zip(("loss", "norm"), training(), strict=True))
    curves[series] = curves[series] * np.exp(np.maximum(STEPS - 300, 0) / (100 if series == "loss" else 20))
    [(found_kind, _, step)] = judge(**curves)
    assert (found_kind, 300 < step < 350) == (kind, True)


QUIET = {
    "negative": lambda seed: -2 + 0.1 * noise(seed) + 3 * (during(300, 340, 2) - 1),
    "around zero": lambda seed: 0.02 * noise(seed) + (during(300, 340, 2) - 1),
    "near zero": lambda seed: 1e-3 * np.exp(0.1 * noise(seed)) * during(300, 340, 10),
    "converged": lambda seed: 2 * np.exp(-STEPS / 20) + 1e-4 * during(400, 440, 100),
    "a GAN's": lambda seed: np.exp(0.4 * wander(0.95, seed) + 0.1 * noise(seed + 9)),
    "heavy-tailed": lambda seed: np.exp(noise(seed)),
    "sorted by length": lambda seed: 2 + STEPS % 50 / 50 + 0.05 * noise(seed),
    "a flat fine-tune": lambda seed: 1.9 + 0.1 * noise(seed),
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("make", QUIET.values(), ids=QUIET)
def test_a_loss_that_says_little_wakes_nobody(judge, make, seed):
    assert judge(make(seed)) == []


@pytest.mark.parametrize(("restarts_to", "expected"), [(1e-3, []), (1e-2, [SPIKE])])
def test_a_planned_restart_of_the_rate_is_no_spike(judge, restarts_to, expected):
    rates = np.where(STEPS < 300, 1e-3, restarts_to) * (1.001 + np.cos(STEPS % 300 / 300 * np.pi)) / 2
    assert judge(training()[0] * during(300, 360, 1.5), lr=rates) == expected


@pytest.mark.parametrize(
    "loss", [10.8 + 0.05 * noise(), math.log(10) + 0.3 * 0.9**STEPS + 0.01 * noise()], ids=["high", "at chance"]
)
def test_a_run_that_never_learns_is_told_once(judge, loss):
    assert judge(loss) == [("no_progress", "warning", 0)]


@pytest.mark.parametrize(
    "loss",
    [
        2.3 + STEPS / 50,
        np.where(STEPS < 8, 10.5, 50),
        1 + 1.3 * np.abs(STEPS - 100) / 100 * np.where(STEPS < 100, 1, 0.25),
    ],
    ids=["from the start", "in the warm-up", "gains given back"],
)
def test_a_loss_that_rose_too_slowly_or_early_for_a_spike_is_told_once(judge, loss):
    assert len(judge(loss * (1 + 0.02 * noise()))) == 1


def test_a_resumed_run_or_a_warm_up_may_be_flat(judge, tmp_path):
    flat = 5 + 0.05 * noise()
    assert alerts(verdict(tmp_path, as_csv(step=STEPS + 50_000, loss=flat))) == []
    assert judge(flat, lr=1e-9 * (STEPS + 1)) == []


def test_one_small_layer_that_explodes_is_named():
    peer = Peer(new_hub())
    for step, jitter in enumerate(np.exp(0.1 * noise(points=100))):
        peer.publish(step, {"a.w": [jitter], "b.w": [0.01 * jitter * (100 if step >= 60 else 1)]})
    assert alerts(peer.report(), "kind", "step", "where") == [("exploding_gradients", 60, "b.w")]


@pytest.mark.parametrize(
    ("column", "steps", "expected"),
    [
        ("loss", [300, 302], []),
        ("loss", [300, 301], [300]),
        ("grad_norm", [300, 301, 302, 303], []),
        ("grad_norm", [300, 302, 304, 306, 308], [300]),
        ("grad_norm", range(97, 600), [97]),
    ],
)
def test_in_a_log_a_few_non_finite_points_are_a_scalers_skips(tmp_path, monkeypatch, column, steps, expected):
    monkeypatch.setattr(spool, "_CHUNK_POINTS", 100)
    columns = dict(zip(("loss", "grad_norm"), training(), strict=True))
    columns[column][list(steps)] = math.nan
    found = verdict(tmp_path, as_csv(**columns))
    assert alerts(found) == [("non_finite", "critical", step) for step in expected]
    assert [found["audit"]["first_non_finite_step"], len(found["incidents"])] == [*(expected or [None]), 1]
