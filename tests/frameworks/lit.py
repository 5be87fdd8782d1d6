"""Tiny Lightning modules. As a script, it is a job of two ranks for `python -m gradvitals.run`."""

import json
import math
import os
import sys
from pathlib import Path

import lightning.pytorch as pl
import torch
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import grad_norm

from gradvitals.integrations.lightning import GradvitalsCallback
from training import make_model

DATA = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))


class Regression:
    """`norms` has Lightning's own figure for each optimizer step."""

    def __init__(self, bad_step=None, bad_rank=0):
        super().__init__()
        self.net, self.bad, self.norms = make_model(), (bad_step, bad_rank), []

    def loss(self, batch):
        loss = (self.net(batch) - 3 * batch[:, :1]).square().mean()
        return loss * (math.nan if (self.global_step, self.global_rank) == self.bad else 1)

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("progress", float(self.global_step))

    def on_before_optimizer_step(self, optimizer):
        self.norms.append(grad_norm(self, 2)["grad_2.0_norm_total"].item())

    def configure_optimizers(self):
        return torch.optim.AdamW(
            self.parameters(),
        )

    def on_train_end(self):
        path = Path(self.trainer.default_root_dir, f"{type(self).__name__}-{self.global_rank}.json")
        path.write_text(json.dumps({"norms": self.norms, "steps": self.global_step}))


class Automatic(Regression, pl.LightningModule):
    pass


class Manual(Regression, pl.LightningModule):
    """Two optimizers that take turns."""

    def __init__(self, *args):
        super().__init__(*args)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            self.zero_grad()
            self.toggle_optimizer(optimizer)
            self.manual_backward(self.loss(batch))
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [torch.optim.AdamW(part.parameters()) for part in (self.net[:2], self.net[2:])]


class Tunable(Automatic):
    """Its search for a learning rate ends in NaN."""

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)

    def train_dataloader(self):
        return loader()


SEARCH = {"max_lr": 1e12, "early_stop_threshold": None, "update_attr": False}


class Fails(Automatic):
    def on_train_epoch_end(self):
        raise MemoryError


def fit(folder, model, *callbacks, package=pl, resume=None, validate=False, tune=False, **arguments):
    """An epoch has 8 batches in one process."""
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    usual = {"max_steps": 6, "accelerator": "cpu", "limit_val_batches": int(validate), "default_root_dir": folder}
    usual["enable_checkpointing"] = any(isinstance(one, package.callbacks.Checkpoint) for one in callbacks)
    trainer = package.Trainer(callbacks=list(callbacks), **quiet | usual | arguments)
    if tune:
        Tuner(trainer).lr_find(model, num_training=20, **SEARCH)
    trainer.fit(model, loader(), loader(), ckpt_path=resume)
    return trainer


def loader():
    return torch.utils.data.DataLoader(DATA, batch_size=8)


def fit_on_two_ranks(folder, model, *callbacks, strategy):
    accumulating = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1} if model.automatic_optimization else {}
    return fit(folder, model, *callbacks, devices=2, strategy=strategy, **accumulating)


def main(folder, strategy):
    fit_on_two_ranks(folder, Automatic(), strategy=strategy)
    if strategy == "ddp":  # its processes serve again, where spawning new ones is slow
        callback = GradvitalsCallback(os.environ["GRADVITALS_RUN"] + "-manual", stop_on={"non_finite"})
        fit_on_two_ranks(folder, Manual(2, 1), callback, strategy="ddp_find_unused_parameters_true")
    else:  # this process has trained nothing so far
        os.environ["GRADVITALS_RUN"] += "-tuned"
        fit(folder, Tunable(), tune=True)
        fit(folder, Fails(), GradvitalsCallback(os.environ["GRADVITALS_RUN"] + "-crashed"))


if __name__ == "__main__":
    main(*sys.argv[1:])
