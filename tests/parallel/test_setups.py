"""Four ranks under torchrun, with gloo on loopback. One launch trains every case, since starting is the slow part."""

import json
import re
import socket
import statistics

import pytest

from cases import BLAMED, CLIPPED_BY_HAND, HEALTHY, MISSING_HOOKS, ON_A_DEVICE, OWN_CLIP
from processes import ROOT, torchrun

pytestmark = pytest.mark.timeout(600)
GUILTY = 2
NAMED = f"rank {GUILTY} ({socket.gethostname()})"


@pytest.fixture(scope="module")
def truths(collector, tmp_path_factory):
    folder = tmp_path_factory.mktemp("truths")
    torchrun(4, ROOT / "tests/parallel/job.py", folder, GRADVITALS_ENDPOINT=collector.endpoint)
    return json.loads((folder / "truths.json").read_text())


def told(report):
    """A compiled model's activations are unobserved, and only its run may say so."""
    excused = "DdpCompiled" in report["run"]
    return [one for one in report["incidents"] if not (excused and "they run under torch.compile" in one["message"])]


@pytest.fixture
def incidents(truths, collector):
    def read(run, *fields):
        return [tuple(incident[field] for field in fields) for incident in told(collector.report(run))]

    return read


def assert_exact(report, truth):
    assert told(report) == []
    assert report["statistics"]["norm_history"] == pytest.approx(truth["norms"], rel=1e-6)
    norms = {name: figures["norm"] for name, figures in report["parameters"].items()}
    assert norms == pytest.approx(truth["parameters"], rel=1e-6)
    assert report["statistics"]["clip_count"] == truth["clips"]
    assert not report["last_step"]["incomplete"]


@pytest.mark.parametrize("setup", [*HEALTHY, *(f"far-{name}" for name in ON_A_DEVICE)])
def test_a_healthy_run_has_exact_figures_and_no_incident(truths, collector, setup):
    report, truth = collector.report(setup), truths[setup]
    assert_exact(report, truth)
    assert report["last_step"]["loss"] == pytest.approx(truth["loss"], rel=1e-6)
    assert report["last_step"]["applied_norm"] == pytest.approx(0.1 if truth["clips"] else truth["norms"][-1], rel=1e-5)
    missing = [identity["key"] for identity in report["audit"]["missing_gradients"]]
    assert missing == (["idle.bias", "idle.weight"] if setup == "DdpUnused" else [])
    assert report["audit"]["is_clean"] == (not missing)
    assert collector.metrics(setup)["edited_steps_total"] == 0


@pytest.mark.parametrize("setup", HEALTHY)
def test_weights_are_bit_identical_and_no_collective_is_added(truths, setup):
    assert truths[setup]["unchanged"]
    assert truths[setup]["trace"][1] > 0


@pytest.mark.parametrize("setup", [*OWN_CLIP, "far-Fsdp2"])
def test_the_monitors_clip_returns_and_applies_the_global_norm(truths, collector, setup):
    truth = truths[f"clip-{setup}"]
    assert_exact(collector.report(f"clip-{setup}"), truth)
    assert truth["returned"] == pytest.approx(truth["norms"], rel=1e-6)
    assert truth["applied"] == pytest.approx([0.1] * 6, rel=1e-5)


def test_the_monitors_clip_makes_as_many_collectives_as_torchs(truths):
    assert truths["clip-collectives"] == {"Ddp": [0, 0], "Fsdp2": [1, 1], "Hsdp": [1, 1]}


def test_the_monitors_clip_takes_empty_shards_and_refuses_fsdp1_also_once_closed(truths):
    assert truths["far-empty-shards"][0] == pytest.approx(truths["far-empty-shards"][1])
    assert ["only FSDP1 can clip" in refusal for refusal in truths["clip-Fsdp1"]] == [True, True]


def test_shards_are_clipped_at_one_adaptive_threshold(truths):
    norms, applied = truths["adaptive"]["norms"], truths["adaptive"]["applied"]
    assert applied[:20] == norms[:20]
    assert applied[22] == pytest.approx(2 * statistics.median(norms[:22]), rel=1e-5)


def test_the_manuals_table_lists_the_set_ups_that_are_tested():
    rows = [line.split("|") for line in (ROOT / "docs/parallel.md").read_text().splitlines() if "| yes |" in line]
    named = {name: row[3].strip() == "yes" for row in rows for name in re.findall(r"`(\w+)`", row[5])}
    assert named == {name: name in BLAMED for name in HEALTHY}


def test_shards_cut_by_hand_add_up_beside_ddp(truths, collector):
    assert_exact(collector.report("experts"), truths["experts"])


def test_a_part_that_is_reduced_by_hand_beside_ddp_is_read_after_that(truths, collector):
    assert_exact(collector.report("partly-by-hand"), truths["partly-by-hand"])


@pytest.mark.parametrize("setup", CLIPPED_BY_HAND)
def test_a_reduction_that_ends_late_is_still_read_before_a_clip_by_hand(truths, collector, setup):
    assert_exact(collector.report(f"by-hand-{setup}"), truths[f"by-hand-{setup}"])


def test_another_models_backward_is_not_taken_for_that_of_a_ddp_that_the_loop_finalizes(truths, collector):
    assert_exact(collector.report("beside-another"), truths["beside-another"])
    assert collector.report("beside-another")["last_step"]["loss"] == pytest.approx(truths["beside-another"]["loss"])


def test_a_step_from_a_hook_of_backward_has_its_own_gradient_and_loss(truths, collector):
    report, truth = collector.report("step-in-backward"), truths["step-in-backward"]
    assert (told(report), truth["steps_in_hooks"] > 0) == ([], True)
    assert report["statistics"]["norm_history"] == pytest.approx(truth["norms"], rel=1e-6)
    assert report["last_step"]["loss"] == pytest.approx(truth["loss"], rel=1e-6)


@pytest.mark.parametrize("name", [*MISSING_HOOKS, "main_hook"])
def test_a_missing_hook_that_the_job_needs_opens_one_gap_and_no_figure_is_wrong(truths, collector, incidents, name):
    run = f"without-{name}"
    [(kind, severity, message)] = [one for one in incidents(run, "kind", "severity", "message") if one[1] != "info"]
    assert (kind, severity, f"{name}, so " in message) == ("monitoring_gap", "warning", True)
    expected = [] if name == "main_hook" else truths[run]["norms"]
    assert collector.report(run)["statistics"]["norm_history"] == pytest.approx(expected, rel=1e-6)


def test_missing_hooks_of_other_wrappers_change_nothing(truths, collector):
    assert_exact(collector.report("without-the-others"), truths["without-the-others"])


def test_ranks_that_run_out_of_data_stay_in_step(truths, collector, incidents):
    assert collector.report("joined")["statistics"]["norm_history"] == pytest.approx(
        truths["joined"]["norms"], rel=1e-6
    )
    assert set(incidents("joined", "severity")) == {("info",)}


@pytest.mark.parametrize("setup", ["Ddp", "Fsdp2", "Fsdp1", "TensorParallel"])
def test_a_nan_in_one_ranks_forward_names_the_rank_and_the_module(incidents, setup):
    assert incidents(f"forward-{setup}", "step", "rank", "phase", "where") == [(3, GUILTY, "forward", "up")]


@pytest.mark.parametrize(
    "setup", [*BLAMED, "with-a-teacher", *(f"far-{name}" for name in ON_A_DEVICE if name in BLAMED)]
)
def test_a_nan_is_traced_to_the_rank_whose_own_gradient_had_it(incidents, setup):
    [(*found, message)] = incidents(f"nan-{setup}", "kind", "severity", "step", "rank", "phase", "message")
    assert found == ["non_finite", "critical", 3, GUILTY, "backward"]
    assert f"{NAMED}. Its own gradient was bad before the reduction." in message


def test_an_overflow_in_the_reduction_is_blamed_on_no_rank(incidents):
    [(step, rank, message)] = incidents("compression", "step", "rank", "message")
    assert (step, rank) == (3, None)
    assert "arose in the reduction or after it" in message


def test_a_nan_put_in_after_the_reduction_is_found_where_it_lies(incidents):
    assert incidents("nan-after-reduction", "kind", "step", "where", "rank") == [("non_finite", 3, "up.bias", GUILTY)]


@pytest.mark.parametrize("setup", ["Ddp", "Fsdp2", "Fsdp1"])
def test_a_scaler_is_undone_and_its_skip_names_the_rank(truths, collector, incidents, setup):
    run = f"scaled-{setup}"
    assert collector.report(run)["statistics"]["norm_history"] == pytest.approx(truths[run]["norms"], rel=1e-6)
    assert incidents(run, "kind", "severity", "step", "rank") == [("non_finite", "info", 3, GUILTY)]
    assert collector.report(run)["statistics"]["clip_count"] == 5


def test_ranks_count_a_step_that_was_thrown_away_alike(collector, incidents):
    assert incidents("thrown-away", "kind", "severity", "step", "last_step") == [("non_finite", "info", 3, 3)]
    metrics = collector.metrics("thrown-away")
    assert (metrics["steps_total"], metrics["skipped_steps_total"], metrics["incomplete_steps_total"]) == (6, 1, 0)


@pytest.mark.parametrize("setup", ["DdpNoSync", "Fsdp2", "ByHand"])
def test_a_rank_that_is_far_from_its_peers_again_and_again_is_a_suspect(incidents, setup):
    [(*found, message)] = incidents(f"loud-{setup}", "kind", "severity", "step", "rank", "message")
    assert found == ["suspect_rank", "warning", 5, GUILTY]
    assert NAMED in message


@pytest.mark.parametrize(("run", "severity"), [("bypassed", "critical"), ("never-reduced", "warning")])
def test_gradients_that_are_not_synchronised_are_a_mismatch_and_have_no_norm(collector, incidents, run, severity):
    assert incidents(run, "kind", "severity", "step") == [("replica_mismatch", severity, 0)]
    report = collector.report(run)
    assert (report["last_step"]["norm"], len(report["audit"]["gradient_conflicts"])) == (None, 10)


def test_weights_that_drift_because_one_rank_clips_them_are_caught_though_the_gradients_agree(incidents):
    [(*found, message)] = incidents("drift", "kind", "severity", "where", "rank", "message")
    assert found == ["replica_mismatch", "critical", "down.bias", GUILTY]
    assert "the weights of 1 replicated parameter differ" in message


def test_ranks_with_different_models_are_told_apart(collector, incidents):
    assert incidents("odd-models", "kind", "where", "rank") == [
        ("tensor_conflict", "spare.weight", None),
        ("identity_mismatch", None, GUILTY),
    ]
    audit = collector.report("odd-models")["audit"]
    assert [mismatch["field"] for mismatch in audit["identity_mismatches"]] == ["model"]
    assert [conflict["values"] for conflict in audit["tensor_conflicts"]] == [["[3, 2]", "[4, 2]"]]
