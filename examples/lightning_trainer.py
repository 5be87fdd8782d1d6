"""Trains a small network with Lightning. A NaN at step 25 stops the run, and the checkpoint from step 20 is kept.

python examples/lightning_trainer.py
"""

import os
import tempfile

import lightning.pytorch as pl
import torch

from gradvitals.integrations.lightning import GradvitalsCallback


class Regression(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.GELU(), torch.nn.Linear(32, 1))

    def training_step(self, batch, batch_idx):
        return (self.net(batch) - batch[:, :1]).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-2)


data = torch.randn(50 * 16, 8)
data[25 * 16, 3] = torch.nan

with tempfile.TemporaryDirectory() as folder:
    callbacks = [
        GradvitalsCallback(stop_on={"non_finite"}),
        pl.callbacks.ModelCheckpoint(folder, every_n_train_steps=10),
    ]
    trainer = pl.Trainer(max_epochs=1, devices=1, logger=False, callbacks=callbacks)
    trainer.fit(Regression(), torch.utils.data.DataLoader(data, batch_size=16))
    print("kept:", *os.listdir(folder))
