import json
import math
import os
import pickle
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import Callback, LearningRateFinder, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision

import gradvitals
from gradvitals.integrations.lightning import GradvitalsCallback
from lit import SEARCH, Automatic, Manual, Regression, Tunable, fit, fit_on_two_ranks, loader
from processes import ROOT, free_port
from training import weight_bytes
from wire import told

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Lightning's advice on loaders and folders

SETUPS = {
    "plain": {},
    "accumulation that does not divide an epoch": {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1},
    "clipping by value": {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
    "bfloat16": {"precision": "bf16-mixed"},
    "validation": {"validate": True, "val_check_interval": 2},
}


def saved(folder):
    """The step of each checkpoint, none of which may hold a NaN."""
    checkpoints = {path.stem: torch.load(path, weights_only=False) for path in Path(folder).glob("*.ckpt")}
    assert all(tensor.isfinite().all() for one in checkpoints.values() for tensor in one["state_dict"].values())
    return {name: checkpoint["global_step"] for name, checkpoint in checkpoints.items()}


@pytest.fixture
def stopping(options):
    return GradvitalsCallback(**options, stop_on={"non_finite"})


@pytest.mark.parametrize("setup", SETUPS)
def test_it_reports_lightnings_own_norms_and_changes_no_weight(tmp_path, stopping, reported, setup):
    fit(tmp_path, bare := Automatic(), **SETUPS[setup])
    fit(tmp_path, model := Automatic(), stopping, **SETUPS[setup])
    report = reported(model.norms)
    assert (report["step"], report["state"], report["incidents"]) == (5, "finished", [])
    assert list(report["parameters"]) == [name for name, _ in model.named_parameters()]
    assert weight_bytes(model) == weight_bytes(bare)
    stopping.monitor.assert_healthy()


def test_a_scalers_skips_are_counted_and_stop_nothing(tmp_path, stopping, reported):
    precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**17))
    fit(tmp_path, model := Automatic(), stopping, plugins=[precision], max_steps=12, gradient_clip_val=0.1)
    report = reported([norm for norm in model.norms if math.isfinite(norm)])
    assert (report["step"], told(report, "kind", "severity", "step")) == (11, [("non_finite", "info", 0)])


def test_manual_optimisation_reports_each_optimizer_and_resumes(tmp_path, stopping, reported, run):
    fit(tmp_path, first := Manual(), stopping, ModelCheckpoint(tmp_path, "end"), max_steps=16)
    fit(tmp_path, second := Manual(), stopping, max_steps=20, resume=tmp_path / "end.ckpt")
    for turn, name in enumerate((run, f"{run}.opt1")):
        report = reported((first.norms + second.norms)[turn::2], name)
        assert (report["step"], report["incidents"]) == (9, [])


@pytest.mark.parametrize("epoch", [0, 1])
def test_a_search_for_the_learning_rate_in_the_midst_of_training_is_left_out(tmp_path, stopping, reported, epoch):
    class Finder(LearningRateFinder):
        def on_fit_start(self, trainer, model):
            pass

        def on_train_epoch_start(self, trainer, model):
            if trainer.current_epoch == epoch:
                before = len(model.norms)
                self.lr_find(trainer, model)
                assert not math.isfinite(model.norms[-1])
                del model.norms[before:]

    trainer = fit(tmp_path, model := Tunable(), stopping, Finder(num_training_steps=20, **SEARCH), max_steps=12)
    report = reported(model.norms)
    assert (trainer.global_step, report["step"], report["incidents"]) == (12, 11, [])


@pytest.mark.parametrize(("first", "last"), [(None, 11), (100, 111)])
def test_optimizers_that_are_set_up_again_are_followed(tmp_path, options, reported, first, last):
    class Rebuilds(Callback):
        def on_train_epoch_end(self, trainer, model):
            trainer.strategy.setup_optimizers(trainer)

    fit(tmp_path, model := Automatic(), GradvitalsCallback(**options, step=first), Rebuilds(), max_steps=12)
    report = reported(model.norms)
    assert (report["step"], report["incidents"]) == (last, [])


def test_it_works_under_the_name_pytorch_lightning(tmp_path, stopping, reported):
    model = type("Model", (Regression, pytorch_lightning.LightningModule), {})(3)
    saver = pytorch_lightning.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1)
    trainer = fit(tmp_path, model, stopping, saver, package=pytorch_lightning)
    assert isinstance(stopping, pytorch_lightning.Callback)
    assert (trainer.global_step, saved(tmp_path), reported(model.norms[:3])["step"]) == (4, {"step=3": 3}, 3)


@pytest.mark.parametrize(
    ("saving", "arguments", "kept"),
    [
        ({"every_n_train_steps": 1, "save_last": True}, {}, {"step=11": 11, "last": 11}),
        ({"every_n_train_steps": 4, "save_last": "link"}, {}, {"step=8": 8, "last": 8}),
        ({"train_time_interval": timedelta(0)}, {}, {"step=11": 11}),
        ({"save_last": True}, {"min_steps": 30, "min_epochs": 3}, {"step=8": 8, "last": 8}),
        ({"monitor": "progress", "mode": "max"}, {"validate": True, "val_check_interval": 2}, {"step=10": 10}),
        ({"every_n_train_steps": 100, "save_last": True}, {}, {}),
    ],
)
def test_a_nan_ends_the_run_and_keeps_the_good_checkpoint(tmp_path, stopping, verdicts, saving, arguments, kept):
    saver = ModelCheckpoint(tmp_path, "{step}", **saving)
    trainer = fit(tmp_path, Automatic(11), saver, stopping, max_steps=40, **arguments)
    assert saved(tmp_path) == kept
    assert trainer.global_step in ((12, 16) if verdicts == "late" else (12,))  # or at the end of the epoch
    assert not kept or Path(saver.best_model_path).exists()
    assert (saver.save_top_k, saver.save_last) == (1, saving.get("save_last"))
    assert trainer.min_steps == arguments.get("min_steps")


def test_a_nan_ends_manual_optimisation_too(tmp_path, stopping):
    trainer = fit(
        tmp_path, Manual(5), ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2), stopping, max_steps=20
    )
    assert (trainer.global_step, saved(tmp_path)) == (6, {"step=4": 4})


@pytest.mark.parametrize(("bad_step", "kept"), [(2, {}), (None, {"step=3": 3})])
def test_an_exception_saves_only_good_weights(tmp_path, stopping, bad_step, kept):
    class Fails(Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 3:
                raise MemoryError

    with pytest.raises(MemoryError):
        fit(
            tmp_path,
            Automatic(bad_step),
            Fails(),
            stopping,
            ModelCheckpoint(tmp_path, "{step}", save_on_exception=True),
        )
    assert saved(tmp_path) == kept


def test_a_stopped_trainer_resumes_and_saves_again(tmp_path, stopping, reported):
    trainer = fit(tmp_path, Automatic(10), stopping, ModelCheckpoint(tmp_path, "{step}"), max_steps=16)
    trainer.fit(Automatic(), loader(), ckpt_path=trainer.checkpoint_callback.best_model_path)
    assert (trainer.global_step, reported()["step"], saved(tmp_path)["step=16"]) == (16, 15, 16)
    stopping.monitor.assert_healthy()
    trainer.validate(Automatic(), loader(), verbose=False)
    assert pickle.loads(pickle.dumps(stopping)).monitor is None


def launch(collector, run, *arguments):
    paths = [str(ROOT / "tests/support"), str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    environment = {"GRADVITALS_ENDPOINT": collector.endpoint, "GRADVITALS_RUN": run, "MASTER_PORT": str(free_port())}
    environment |= {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }
    return subprocess.run([sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True)


def results_of(folder, model):
    return [json.loads((folder / f"{model}-{rank}.json").read_text()) for rank in range(2)]


def test_spawned_ranks_stop_together(tmp_path, stopping, reported, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1)
    fit_on_two_ranks(tmp_path, Automatic(3, 1), saver, stopping, strategy="ddp_spawn")
    first, second = results_of(tmp_path, "Automatic")
    assert (first["steps"], second["steps"], saved(tmp_path)) == (4, 4, {"step=3": 3})
    assert told(reported(first["norms"][:3]), "kind", "step", "rank") == [("non_finite", 3, 1)]


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_with_no_edit_the_ranks_that_lightning_starts_are_watched(tmp_path, collector, run, reported, strategy):
    result = launch(collector, run, "-m", "gradvitals.run", Path(__file__).with_name("lit.py"), tmp_path, strategy)
    assert result.returncode == (strategy == "ddp_spawn"), result.stderr
    assert "nothing was watched" not in result.stderr
    report = reported(results_of(tmp_path, "Automatic")[0]["norms"])
    assert (report["step"], report["state"], report["incidents"]) == (5, "finished", [])
    if strategy == "ddp":  # then it went on with the callback, in manual optimisation
        first, second = results_of(tmp_path, "Manual")
        assert (first["steps"], second["steps"]) == (4, 4)
        assert told(reported(first["norms"][:1], f"{run}-manual"), "kind", "step", "rank") == [("non_finite", 1, 1)]
        assert reported(first["norms"][1:2], f"{run}-manual.opt1")["step"] == 1
    else:  # then it searched for a learning rate, trained, and failed in another training
        norms = json.loads((tmp_path / "Tunable-0.json").read_text())["norms"]
        assert not math.isfinite(norms[-7])
        assert reported(norms[-6:], f"{run}-tuned")["incidents"] == []
        assert f"{run}-tuned.opt1" not in collector.get("/api/runs")
        [incident] = reported(name=f"{run}-tuned-crashed")["incidents"]
        assert (incident["kind"], incident["severity"]) == ("rank_silent", "critical")
        assert "MemoryError" in incident["message"]


def test_attach_takes_what_fabric_has_set_up(collector, run):
    from lightning import Fabric

    fabric, plain = Fabric(accelerator="cpu"), torch.nn.Linear(4, 1)
    model, optimizer = fabric.setup(plain, torch.optim.SGD(plain.parameters(), 0.1))
    with gradvitals.attach(model, optimizer, run, endpoint=collector.endpoint):
        fabric.backward(model(torch.ones(4)).sum())
        optimizer.step()
    assert {name: one["norm"] for name, one in collector.report(run)["parameters"].items()} == {"weight": 2, "bias": 1}
