import dataclasses
import math
import re

import numpy as np
import pytest

import gradvitals
from curves import alerts, as_csv, audit, training, verdict
from gradvitals_collector.config import DEFAULTS, load
from gradvitals_protocol.incidents import Kind
from processes import ROOT, CollectorProcess
from wire import Peer, new_hub

SPIKY = as_csv(loss=training()[0] * np.where(np.arange(600) // 20 == 15, 1.5, 1))


@pytest.fixture
def config(tmp_path):
    def write(text):
        (path := tmp_path / "config.toml").write_text(text)
        return path

    return write


@pytest.mark.parametrize(
    ("text", "severities"),
    [
        ("", ["critical"]),
        ("\ufeff[loss_spike]\r\nseverity = 'warning'", ["warning"]),
        ("[loss_spike]\nrise = 1", []),
        ("[[silence]]\nkind = 'loss_*'\nrun = '*/log'", []),
        ("[[silence]]\nkind = 'loss_spike'\nrun = 'other'", ["critical"]),
    ],
)
def test_a_config_changes_a_threshold_or_a_severity_or_silences(tmp_path, config, text, severities):
    assert [severity for _, severity, _ in alerts(verdict(tmp_path, SPIKY, "--config", config(text)))] == severities


@pytest.mark.parametrize(
    ("kind", "expected"), [("exploding_gradients", [("loss_spike", "critical")]), ("loss_spike", [])]
)
def test_the_losss_settings_decide_whether_a_blow_up_pages(tmp_path, config, kind, expected):
    bump = np.where(np.arange(600) // 20 == 15, 10, 1)
    text, path = (
        as_csv(loss=training()[0] * bump, grad_norm=training()[1] * bump),
        config(f"[[silence]]\nkind = '{kind}'"),
    )
    assert alerts(verdict(tmp_path, text, "--config", path), "kind", "severity") == expected


def test_a_silenced_parameter_hides_no_other_and_a_silenced_nan_still_absorbs_its_symptoms(config):
    peer = Peer(new_hub(load(config("[[silence]]\nwhere = 'pooler.*'"))))
    for step in range(40):
        peer.publish(step, {"pooler.w": [math.nan], "head.w": [1.0], "idle.w": None})
    assert peer.incidents("kind") == []
    peer.publish(40, {"pooler.w": [1.0], "head.w": [math.nan], "idle.w": None})
    assert peer.incidents("kind", "where") == [("non_finite", "head.w")]


def test_the_collector_takes_the_same_file(tmp_path, config, run):
    with (
        CollectorProcess(tmp_path / "state", "--config", config("[non_finite]\nseverity = 'warning'")) as collector,
        gradvitals.Agent(run, endpoint=collector.endpoint) as agent,
    ):
        for step in range(3):
            agent.publish(step, {"w": np.array([math.nan])})
        assert [incident.severity for incident in agent.incidents(60)] == ["warning"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[loss_spikes]", "unknown section 'loss_spikes'; the nearest is 'loss_spike'"),
        ("[loss_spike]\nspread = 3", "unknown key 'spread' in [loss_spike]; the nearest is 'spreads'"),
        ("[loss_spike]\nseverity = 'warn'", "the nearest is 'warning'"),
        ("[loss_spike]\npoints = 11", "a whole number above 0 and at most 10, got 11"),
        ("[loss_spike]\nrise = nan", "got nan"),
        ("[loss_spike]\nrise = true", "got True"),
        ("loss_spike = 3", "must be a table"),
        ("[silence]\nkind = 'saturation'", "two pairs of brackets"),
        ("[[silence]]", "needs a kind, a run or a where"),
        ("[[silence]]\nkind = 'dead_unit'", "the nearest is 'dead_units'"),
        ("[[silence]]\nwhere = 3", "must be a string"),
        ("[loss_spike", "config.toml: Expected ']'"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(tmp_path, config, text, words):
    result = audit(tmp_path, SPIKY, "--config", config(text))
    assert (result.exit_code, words in result.stderr) == (2, True), result.stderr


def test_every_kind_has_a_section_and_the_manual_gives_the_defaults(config):
    [text] = re.findall(r"```toml\n(# The defaults.*?)```", (ROOT / "docs/alerts.md").read_text(), re.DOTALL)
    documented = load(config(text))
    for kind in Kind:
        defaults = {k: v for k, v in dataclasses.asdict(getattr(DEFAULTS, kind)).items() if k != "severity"}
        assert {name: getattr(getattr(documented, kind), name) for name in defaults} == pytest.approx(
            defaults, rel=1e-2
        )
        assert all(re.search(rf"\[{kind}\][^\[]*\n{name} =", text) for name in defaults)
