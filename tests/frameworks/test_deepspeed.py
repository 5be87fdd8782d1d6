"""Two ranks of real DeepSpeed under torchrun. One launch trains every case, since starting is the slow part."""

import json
import math

import pytest

from deepspeed_cases import GUILTY, HEALTHY, LIMIT, LONG, ON_DEVICE, SPOILED
from processes import ROOT, torchrun

pytestmark = pytest.mark.timeout(600)
NAMES = ["up.weight", "up.bias", "body.first.weight", "body.first.bias", "body.second.bias", "head.weight", "head.bias"]


@pytest.fixture(scope="module")
def truths(collector, tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    job = ROOT / "tests/frameworks/deepspeed_job.py"
    result = torchrun(
        2, "-m", "gradvitals.run", job, folder, GRADVITALS_ENDPOINT=collector.endpoint, DS_ACCELERATOR="cpu"
    )
    return json.loads((folder / "truths.json").read_text()) | {"log": result.stderr}


@pytest.fixture
def incidents(truths, collector):
    def read(run, *fields):
        return [tuple(incident[field] for field in fields) for incident in collector.report(run)["incidents"]]

    return read


def assert_exact(report, steps, rounding=1e-6):
    """`rounding` is that of DeepSpeed's own sums in 16 bits, which the float64 reference does not have."""
    assert report["incidents"] == []
    assert not report["last_step"]["incomplete"]
    assert report["statistics"]["norm_history"] == pytest.approx([step["norm"] for step in steps], rel=rounding)
    norms = {name: figures["norm"] for name, figures in report["parameters"].items()}
    assert norms == pytest.approx(steps[-1]["parameters"], rel=10 * rounding)
    assert report["last_step"]["loss"] == pytest.approx(steps[-1]["loss"], rel=1e-6)


def rounding_of(name):
    return 1e-2 if "16" in name or "autocast" in name else 1e-6


@pytest.mark.parametrize("name", HEALTHY)
def test_each_parameter_agrees_with_float64(truths, collector, name):
    assert_exact(collector.report(name), truths[name]["steps"], rounding_of(name))
    assert collector.metrics(name)["edited_steps_total"] == 0


# With that wrapper DeepSpeed never scales the loss, and divides its norm by the scale all the same.
@pytest.mark.parametrize("name", [name for name in HEALTHY if name != "0-fp16-fused"])
def test_the_norm_is_the_engines_own(truths, collector, name):
    reported = [step["reported"] for step in truths[name]["steps"]]
    assert collector.report(name)["statistics"]["norm_history"] == pytest.approx(reported, rel=1e-6)


@pytest.mark.parametrize("name", HEALTHY)
def test_clipping_is_what_the_inner_optimizer_was_given(truths, collector, name):
    report, steps = collector.report(name), truths[name]["steps"]
    shrunk = sum(step["applied"] < 0.98 * step["norm"] for step in steps)
    assert report["statistics"]["clip_count"] == shrunk
    # A clip's factor is not claimed for gradients in 16 bits.
    if "16" in name and "in-fp32" not in name and steps[-1]["applied"] < 0.98 * steps[-1]["norm"]:
        assert report["last_step"]["applied_norm"] is None
    else:
        assert report["last_step"]["applied_norm"] == pytest.approx(steps[-1]["applied"], rel=1e-5)


@pytest.mark.parametrize("name", HEALTHY)
def test_weights_are_bit_identical_and_no_collective_is_added(truths, name):
    assert truths[name]["unchanged"]
    assert truths[name]["collectives"] > 0


@pytest.mark.parametrize("name", [name for name in HEALTHY if "idle" in name])
def test_an_unused_parameter_has_the_zeros_that_deepspeed_gives_it(truths, collector, name):
    audit = collector.report(name)["audit"]
    assert [identity["key"] for identity in audit["zero_gradients"]] == ["idle.bias", "idle.weight"]
    assert audit["missing_gradients"] == []


@pytest.mark.parametrize("name", LONG)
def test_a_long_healthy_run_is_clean(truths, collector, name):
    report = collector.report(f"long-{name}")
    assert_exact(report, truths[f"long-{name}"]["steps"], rounding_of(name))
    assert report["audit"]["is_clean"]
    assert list(report["parameters"]) == NAMES


@pytest.mark.parametrize(("name", "is_applied"), SPOILED.items())
def test_a_nan_has_its_step_and_rank_and_pages_if_it_was_applied(truths, incidents, name, is_applied):
    assert truths[f"nan-{name}"]["steps"][3]["skipped"] != is_applied
    found = incidents(f"nan-{name}", "kind", "severity", "step", "rank", "phase")
    assert found == [("non_finite", "critical" if is_applied else "info", 3, GUILTY, "backward")]


def test_a_nan_that_is_skipped_again_and_again_pages(incidents):
    assert ("non_finite", "critical", 3, GUILTY) in incidents("nan-for-good", "kind", "severity", "step", "rank")


@pytest.mark.parametrize("run", ["nan-in-forward", "stopped"])
def test_a_nan_in_forward_names_the_module_even_if_the_job_stops_there(incidents, run):
    found = incidents(run, "kind", "step", "rank", "phase", "where")
    assert [one for one in found if one[0] == "non_finite"] == [("non_finite", 3, GUILTY, "forward", "up")]


@pytest.mark.parametrize("stage", range(4))
def test_a_rank_that_is_far_from_its_peer_is_a_suspect(incidents, stage):
    assert ("suspect_rank", GUILTY) in incidents(f"loud-{stage}", "kind", "rank")


@pytest.mark.parametrize("run", ["scaled-2", "scaled-3"])
def test_a_changing_loss_scale_is_undone_and_its_skips_page_nobody(truths, collector, incidents, run):
    steps, report = truths[run]["steps"], collector.report(run)
    taken = [step for step in steps if not step["skipped"]]
    scales = [step["scale"] for step in steps]
    assert 0 < len(taken) < len(steps)
    assert scales != sorted(scales, reverse=True)  # it has risen too
    assert report["statistics"]["norm_history"] == pytest.approx([step["norm"] for step in taken], rel=1e-2)
    assert report["last_step"]["loss"] == pytest.approx(steps[-1]["loss"], rel=1e-6)
    metrics = collector.metrics(run)
    assert (metrics["skipped_steps_total"], metrics["loss_scale"]) == (len(steps) - len(taken), scales[-1])
    assert set(incidents(run, "severity")) <= {("info",)}


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(("run", "reason"), [("left-out", "no attached optimizer"), ("at-rest", "learning rate is 0")])
def test_weights_that_do_not_move_are_found(truths, collector, incidents, run, reason, stage):
    [(*found, message)] = incidents(run := f"{run}-{stage}", "kind", "where", "message")
    assert found == ["not_optimized", "head"]
    assert reason in message
    reported = [step["reported"] for step in truths[run]["steps"]]
    assert collector.report(run)["statistics"]["norm_history"] == pytest.approx(reported, rel=1e-6)


def test_exclude_leaves_parameters_out_of_the_norm(truths, collector):
    kept = [norm for name, norm in truths["chosen"]["steps"][-1]["parameters"].items() if "body" not in name]
    assert collector.report("chosen")["last_step"]["norm"] == pytest.approx(math.hypot(*kept), rel=1e-6)


@pytest.mark.parametrize(("run", "last"), [("resumed", 7), ("renumbered", 102)])
def test_steps_go_on_from_a_checkpoint_unless_the_user_numbers_them(truths, collector, run, last):
    assert_exact(report := collector.report(run), truths[run]["steps"])
    assert report["step"] == last


def test_a_clip_by_hand_marks_the_step(truths, collector):
    assert collector.metrics("by-hand")["edited_steps_total"] == 3
    assert max(collector.report("by-hand")["statistics"]["norm_history"]) < LIMIT


def test_two_engines_keep_their_own_figures(truths, collector):
    for run in ("two", "two-other"):
        assert_exact(collector.report(run), truths["two"][run])


def test_the_engine_and_optimizer_that_accelerate_prepares(truths, collector):
    assert_exact(collector.report("accelerated"), truths["accelerated"]["steps"])


@pytest.mark.parametrize(
    ("case", "place", "run", "last", "rounding"),
    [
        ("unedited-flat", 0, "unedited-flat", 2, 1e-2),
        ("unedited-resumed", 0, "unedited-resumed-2", 7, 1e-6),
        ("unedited-around", 0, "unedited-around-3", 2, 1e-6),
        ("unedited-pair", 0, "unedited-pair-4", 2, 1e-6),
        ("unedited-pair", 1, "unedited-pair-5", 2, 1e-2),
    ],
)
def test_with_no_edit_each_engine_is_found(truths, collector, case, place, run, last, rounding):
    assert_exact(report := collector.report(run), truths[case][place], rounding)
    assert (report["step"], list(report["parameters"])) == (last, NAMES)


def test_with_no_edit_an_engine_that_cannot_be_read_is_one_line_on_each_rank(truths, collector):
    assert truths["log"].count("training goes on unwatched: DeepSpeed with torch_autocast in float16") == 2
    assert len(truths["unedited-refused"][0]) == 3
    assert "unedited-refused" not in collector.get("/api/runs")


@pytest.mark.parametrize(
    ("run", "first", "last"),
    [("trainer-2", 0, 3), ("trainer-3", 0, 3), ("trainer-resumed", 2, 5), ("unedited-trainer-6", 0, 3)],
)
def test_under_trainer_the_figures_are_those_of_its_log(truths, collector, reported, run, first, last):
    logs = truths[run.removesuffix("-6")]
    report = reported(logs["grad_norm"][first:], run)
    assert (report["step"], report["incidents"]) == (last, [])
    assert report["last_step"]["loss"] == pytest.approx(logs["loss"][-1], rel=1e-5)


def test_under_trainer_an_applied_nan_ends_the_run_and_keeps_the_good_checkpoint(truths, incidents):
    assert (len(truths["trainer-stopped"]["loss"]), truths["trainer-stopped"]["checkpoints"]) == (4, [2])
    assert incidents("trainer-stopped", "kind", "severity", "step", "rank") == [("non_finite", "critical", 3, GUILTY)]


@pytest.mark.parametrize("run", ["lightning-2", "lightning-3"])
def test_under_lightning_the_norm_is_the_engines_own(truths, reported, run):
    report = reported(truths[run], run)
    assert (report["step"], report["incidents"]) == (5, [])


@pytest.mark.parametrize("stage", [2, 3])
def test_a_model_that_zero_takes_over_after_attach_is_a_gap(collector, incidents, stage):
    [(kind, message)] = incidents(f"too-early-{stage}", "kind", "message")
    assert (kind, "Attach to the engine" in message) == ("monitoring_gap", True)
    assert collector.report(f"too-early-{stage}")["statistics"]["norm_history"] == []


@pytest.mark.parametrize("name", ON_DEVICE)
def test_on_a_device_the_figures_are_the_same_and_nothing_waits(truths, collector, name):
    truth, report = truths[f"device-{name}"], collector.report(f"device-{name}")
    assert truth["waits"] == []
    assert_exact(report, truth["steps"], rounding_of(name))
    assert report["statistics"]["clip_count"] == sum(step["reported"] > LIMIT for step in truth["steps"]) > 0


def test_a_step_that_goes_around_the_agent_has_no_figures(collector, incidents):
    assert incidents("bypassed", "kind") == [("monitoring_gap",)]
    assert collector.report("bypassed")["last_step"]["norm"] is None


def test_a_note_goes_with_the_step(truths, collector):
    last = collector.report("noted")["last_step"]
    assert (last["loss"], last["batch"], last["learning_rate"]) == (1.5, "seventh", 2e-2)


def test_the_example_pages_for_its_nan(incidents):
    assert ("non_finite", "critical", 4, 1) in incidents("example", "kind", "severity", "step", "rank")


def test_closing_undoes_everything_and_an_open_monitor_keeps_no_engine(truths):
    assert truths["closed"] == {"was_changed": True, "is_restored": True}
    assert truths["freed"]


@pytest.mark.parametrize(
    ("case", "words"),
    {
        "module": "pass the engine",
        "inner": "pass the engine",
        "foreign": "not this DeepSpeed engine's",
        "inference": "with no torch optimizer is not supported",
        "autocast": "with torch_autocast in float16 is not supported",
        "muon": "with Muon under ZeRO is not supported",
        "old": "DeepSpeed 0.17.2 is not supported",
        "nvme": "with NVMe offload is not supported",
        "private": "it has no DeepSpeedZeroOptimizer_Stage3.averaged_gradients",
        "unknown": "with a CustomOptimizer is not supported",
        "experts": "with a mixture of experts is not supported",
        "tensor": "with tensor or sequence parallelism is not supported",
        "pipeline": "with a PipelineEngine is not supported",
    }.items(),
)
def test_what_cannot_be_read_is_refused_in_one_line(truths, case, words):
    message = (truths["refusals"] | {"pipeline": truths["pipeline"]})[case]
    assert words in message
    assert "\n" not in message
