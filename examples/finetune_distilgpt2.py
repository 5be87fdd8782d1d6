"""Fine-tunes distilgpt2 on Python's own help texts. The two marked lines are all that monitoring takes.

python examples/finetune_distilgpt2.py --nan-at 12
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import gradvitals  # line 1

MODEL = "distilbert/distilgpt2"
VICTIM = "transformer.h.3.mlp.c_fc.weight"
BATCH, LENGTH = 2, 64


def poison(gradient: torch.Tensor) -> torch.Tensor:
    gradient = gradient.clone()
    gradient[0, 0] = torch.nan
    return gradient


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--nan-at", type=int, metavar="STEP", help=f"put one NaN in the gradient of {VICTIM}")
    options = parser.parse_args()

    torch.manual_seed(0)
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)("\n".join(topics.values()), verbose=False).input_ids)
    model = AutoModelForCausalLM.from_pretrained(MODEL).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    gradvitals.attach(model, optimizer)  # line 2

    for step in range(options.steps):
        if step == options.nan_at:
            model.get_parameter(VICTIM).register_hook(poison)
        starts = torch.randint(len(tokens) - LENGTH, (BATCH, 1))
        batch = tokens[starts + torch.arange(LENGTH)]
        loss = model(batch, labels=batch).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step:3}  loss {loss.item():.3f}  gradient norm {norm.item():.3f}", flush=True)


if __name__ == "__main__":
    main()
