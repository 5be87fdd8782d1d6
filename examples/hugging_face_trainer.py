"""Trains a tiny Llama with `Trainer`. A NaN at step 25 stops the run, and the checkpoint from step 20 is kept.

python examples/hugging_face_trainer.py
"""

import os
import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

from gradvitals.integrations.transformers import GradvitalsCallback


class Fault(TrainerCallback):
    def on_step_begin(self, args, state, control, model, **kwargs):
        if state.global_step == 25:
            model.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan


sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes))
counting = (torch.arange(16) + torch.randint(64, (400, 1))) % 64

with tempfile.TemporaryDirectory() as folder:
    Trainer(
        model,
        TrainingArguments(folder, max_steps=50, save_steps=10, save_total_limit=1, learning_rate=1e-2, report_to=[]),
        train_dataset=[{"input_ids": row, "labels": row} for row in counting],
        callbacks=[GradvitalsCallback(stop_on={"non_finite"}), Fault()],
    ).train()
    print("kept:", *os.listdir(folder))
