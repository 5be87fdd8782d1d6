import json
import math
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import TrainerCallback

from gradvitals.integrations.transformers import GradvitalsCallback
from hugging_face import Poison, checkpoints, language_model, logged, make_trainer
from processes import torchrun
from training import weight_bytes
from wire import told

SETUPS = {
    "plain": {},
    "accumulation that does not divide an epoch": {"gradient_accumulation_steps": 3},
    "checkpointing": {"activation_checkpointing": True, "gradient_accumulation_steps": 2},
    "reentrant": {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}},
    "no clipping": {"max_grad_norm": 0.0, "optim": "adamw_torch"},
    "bfloat16": {"bf16": True},
    "evaluation": {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True},
}


@pytest.mark.parametrize("setup", SETUPS)
def test_it_reports_the_trainers_own_figures_and_changes_no_weight(tmp_path, options, reported, collector, run, setup):
    (bare := make_trainer(tmp_path, **SETUPS[setup])).train()
    callback = GradvitalsCallback(**options, stop_on={"non_finite"})
    (trainer := make_trainer(tmp_path, callback, **SETUPS[setup])).train()
    report = reported(logged(trainer, "grad_norm"))
    assert (report["step"], report["state"], report["incidents"]) == (5, "finished", [])
    assert list(report["parameters"]) == [name for name, _ in trainer.model.named_parameters()]
    assert collector.metrics(run)["loss"] == pytest.approx(logged(trainer, "loss")[-1], rel=1e-5)
    assert weight_bytes(trainer.model) == weight_bytes(bare.model)
    callback.monitor.assert_healthy()


def test_under_peft_only_the_adapters_count(tmp_path, options, reported):
    model = get_peft_model(language_model(), LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    trainer = make_trainer(tmp_path, GradvitalsCallback(**options), model=model, activation_checkpointing=True)
    trainer.train()
    report = reported(logged(trainer, "grad_norm"))
    assert list(report["parameters"]) == [name for name, _ in model.named_parameters() if "lora_" in name]
    assert report["incidents"] == []


def test_it_sees_the_nan_loss_that_the_trainers_log_hides(tmp_path, options, reported, collector, run):
    (trainer := make_trainer(tmp_path, GradvitalsCallback(**options), Poison(3))).train()
    assert all(map(math.isfinite, logged(trainer, "loss")))
    assert math.isnan(collector.metrics(run)["loss"])
    assert told(reported(), "kind", "step", "phase") == [("non_finite", 3, "forward")]
    assert trainer.state.global_step == 6  # with no `stop_on`


class SavesAlways(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_save = True


EVALUATING = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss", "learning_rate": 1e-2}


@pytest.mark.parametrize(
    ("arguments", "others", "bad_step", "kept"),
    [
        ({"save_strategy": "steps", "save_steps": 2}, [], 3, 2),
        ({"save_strategy": "steps", "save_steps": 4, "max_steps": 6}, [], 5, 4),
        ({"save_strategy": "epoch"}, [], 10, 8),
        ({"save_strategy": "best", **EVALUATING}, [], 1, 1),
        ({}, [SavesAlways], 3, 3),
    ],
)
def test_a_nan_ends_the_run_and_keeps_the_good_checkpoint(
    tmp_path, options, verdicts, arguments, others, bad_step, kept
):
    callback = GradvitalsCallback(**options, stop_on={"non_finite"})
    arguments = {"max_steps": 20, "save_total_limit": 1} | arguments
    trainer = make_trainer(tmp_path, callback, Poison(bad_step), *others, **arguments)
    assert trainer.train().global_step == bad_step + 1 or verdicts == "late"
    assert checkpoints(tmp_path) == [kept]
    assert callback.monitor.should_stop()


def test_the_best_model_is_loaded_after_a_stop(tmp_path, options):
    callback = GradvitalsCallback(**options, stop_on={"non_finite"})
    saving = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1, "load_best_model_at_end": True}
    (trainer := make_trainer(tmp_path, callback, Poison(3), **saving, **EVALUATING)).train()
    assert (trainer.state.global_step, checkpoints(tmp_path)) == (4, [trainer.state.best_global_step])
    assert all(parameter.isfinite().all() for parameter in trainer.model.parameters())


def test_a_resumed_run_counts_on_and_is_not_stopped_for_its_past(tmp_path, options, reported):
    seen = []
    callback = GradvitalsCallback(**options, stop_on={"non_finite"}, on_incident=seen.append)
    make_trainer(tmp_path, callback, Poison(3), save_strategy="steps", save_steps=2).train()
    (trainer := make_trainer(tmp_path, callback)).train(resume_from_checkpoint=True)
    report = reported()
    assert (report["step"], trainer.state.global_step, [incident.step for incident in seen]) == (5, 6, [3])
    assert report["statistics"]["norm_history"][-4:] == pytest.approx(logged(trainer, "grad_norm")[2:], rel=1e-5)
    callback.monitor.assert_healthy()


def test_training_again_after_an_exception_is_watched_once(tmp_path, options, reported):
    class FailsOnce(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            trainer.remove_callback(self)
            raise MemoryError

    backward = torch.autograd.backward
    trainer = make_trainer(tmp_path, GradvitalsCallback(**options), FailsOnce())
    with pytest.raises(MemoryError):
        trainer.train()
    trainer.train()
    report = reported()
    assert (report["statistics"]["total_updates"], report["incidents"]) == (7, [])
    assert torch.autograd.backward is backward


def test_the_options_are_attachs(tmp_path, options, reported):
    make_trainer(tmp_path, GradvitalsCallback(**options, include="lm_head.*", step=100), max_steps=2).train()
    assert (reported()["step"], list(reported()["parameters"])) == (101, ["lm_head.weight"])
    with pytest.raises(TypeError, match="GradvitalsCallback has no option 'stop'; it takes run, step, "):
        GradvitalsCallback(stop=True)
    with pytest.raises(ValueError, match="unknown kind 'nan'"):
        GradvitalsCallback(stop_on={"nan"})


def test_two_ranks_with_no_edit_and_then_with_the_callback(tmp_path, collector, run, reported):
    environment = {"GRADVITALS_ENDPOINT": collector.endpoint, "GRADVITALS_RUN": run}
    result = torchrun(2, "-m", "gradvitals.run", Path(__file__).with_name("hugging_face.py"), tmp_path, **environment)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    for name, key, last_step in ((run, "accelerate", 2), (f"{run}-2", "trainer", 1), (f"{run}-3", "resumed", 3)):
        report = reported(first[key], name)
        assert (report["step"], report["state"], report["incidents"]) == (last_step, "finished", [])
    assert reported(name=f"{run}-healthy")["last_step"]["loss"] == pytest.approx(first["loss"], rel=1e-5)
    assert first["asked_alone"] is False
    assert (first["stopped"], second["stopped"], checkpoints(tmp_path / "stopped")) == (3, 3, [2])
    assert told(reported(name=f"{run}-stopped"), "kind", "step", "rank") == [("non_finite", 2, 1)]
    assert f"{run}-4" not in collector.get("/api/runs")
    assert result.stderr.count("is to stop") == result.stderr.count("since other ranks may not have it") == 1
