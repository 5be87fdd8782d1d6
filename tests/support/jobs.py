"""Small real models and the loop that trains them, for the zoo."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn


@dataclass
class Job:
    """`loss` takes the step's number. `step` stands in for the whole of a step, in a loop that is unusual."""

    model: nn.Module
    loss: Callable[[int], torch.Tensor] | None = None
    optimizer: object = None
    scaler: object = None
    step: Callable[[int], object] | None = None
    after_attach: Callable[[], object] = lambda: None

    def __post_init__(self):
        self.optimizer = self.optimizer or torch.optim.AdamW(trainable(self.model), 1e-3)
        self.scaler = self.scaler or torch.amp.GradScaler("cpu", enabled=False)
        self.step = self.step or self.usual_step

    def usual_step(self, number):
        self.optimizer.zero_grad()
        self.scaler.scale(self.loss(number)).backward()
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def train(self, steps):
        self.after_attach()
        for number in range(steps):
            self.step(number)


def warmed_up(job, steps):
    schedule, usual = torch.optim.lr_scheduler.LambdaLR(job.optimizer, lambda at: min(at / steps, 1)), job.step
    job.step = lambda number: (usual(number), schedule.step())
    return job


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def named(**modules):
    return nn.Sequential(OrderedDict(modules))


def mlp(activation=nn.GELU, width=32):
    def layer(inputs):
        return named(linear=nn.Linear(inputs, width), act=activation())

    return named(stem=layer(8), body=nn.Sequential(layer(width), layer(width)), head=nn.Linear(width, 1))


def regression(model, inputs=None):
    inputs = torch.randn(32, 8) if inputs is None else inputs
    return (model(inputs) - (2 * inputs[:, :1]).sin() - inputs[:, 1:2]).square().mean()


def tokens(batch=4, length=16, vocabulary=64):
    """Counting by a stride, which a small model can learn."""
    return (torch.randint(vocabulary, (batch, 1)) + torch.randint(1, 4, (batch, 1)) * torch.arange(length)) % vocabulary


def language_loss(model, **shape):
    batch = tokens(**shape)
    return model(input_ids=batch, labels=batch).loss


def gpt2(width=32, layers=3):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": width, "n_layer": layers, "n_head": 2, "n_positions": 256, "vocab_size": 64}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False))


class Lora(nn.Module):
    def __init__(self, base, inputs, outputs):
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(inputs, 4, bias=False), nn.Linear(4, outputs, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def with_lora(model):
    model.requires_grad_(False)
    for block in model.transformer.h:
        block.attn.c_attn = Lora(block.attn.c_attn, *block.attn.c_attn.weight.shape)
    return model
