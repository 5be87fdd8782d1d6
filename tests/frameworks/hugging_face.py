"""A tiny language model under `Trainer`. As a script, it is a job for `torchrun -m gradvitals.run`."""

import json
import math
import os
import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

from gradvitals.integrations.transformers import GradvitalsCallback
from training import loss_of, make_model, train

TOKENS = torch.randint(32, (32, 8), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]


def language_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=32, use_cache=False, **sizes))


def make_trainer(folder, *callbacks, model=None, **arguments):
    """An epoch has 8 steps in one process."""
    usual = {"max_steps": 6, "per_device_train_batch_size": 4, "save_strategy": "no", "max_grad_norm": 0.1}
    quiet = {"logging_steps": 1, "report_to": [], "disable_tqdm": True, "use_cpu": True}
    arguments = TrainingArguments(str(folder), **usual | quiet | arguments)
    return Trainer(
        model or language_model(), arguments, train_dataset=DATA, eval_dataset=DATA[:4], callbacks=list(callbacks)
    )


def logged(trainer, name):
    return [line[name] for line in trainer.state.log_history if name in line]


def checkpoints(folder):
    return sorted(int(path.name.removeprefix("checkpoint-")) for path in Path(folder).glob("checkpoint-*"))


class Poison(TrainerCallback):
    """From the given step on, the logits are NaN in training."""

    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, model, **kwargs):
        if state.global_step == self.step:
            model.lm_head.register_forward_hook(lambda module, _, output: output * (math.nan if module.training else 1))


def accelerate_loop(accelerator, model, optimizer, steps):
    norms = []
    for _ in range(steps * accelerator.gradient_accumulation_steps):
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model))
            if accelerator.sync_gradients:
                norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.1).item())
            optimizer.step()
            optimizer.zero_grad()
    return norms


def main(folder):
    results, rank = {}, int(os.environ["RANK"])
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), make_model()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    torch.manual_seed(rank)
    results["accelerate"] = accelerate_loop(accelerator, model, optimizer, 3)

    if rank == 0:  # as a probe in an evaluation does
        train(probe := make_model(), torch.optim.SGD(probe.parameters(), 0.01), 2)

    trainer = make_trainer(folder / "first", max_steps=2, save_strategy="steps", gradient_accumulation_steps=2)
    trainer.train()
    results["trainer"] = logged(trainer, "grad_norm")

    trainer = make_trainer(folder / "first", max_steps=4, gradient_accumulation_steps=2)
    torch.distributed.barrier()
    trainer.train(resume_from_checkpoint=True)
    results["resumed"] = logged(trainer, "grad_norm")[2:]

    callback = GradvitalsCallback(os.environ["GRADVITALS_RUN"] + "-healthy", stop_on={"non_finite"})
    (trainer := make_trainer(folder / "first", callback, max_steps=2, gradient_accumulation_steps=2)).train()
    results["loss"] = logged(trainer, "loss")[-1]
    results["asked_alone"] = rank == 0 and callback.monitor.should_stop()

    callback = GradvitalsCallback(os.environ["GRADVITALS_RUN"] + "-stopped", stop_on={"non_finite"})
    saving = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    trainer = make_trainer(folder / "stopped", callback, Poison(2 if rank else None), **saving)
    results["stopped"] = trainer.train().global_step
    (folder / f"{rank}.json").write_text(json.dumps(results))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
