"""Trains a small network with DeepSpeed, on GPUs or the CPU. The two marked lines are all that monitoring takes.

torchrun --nproc-per-node 2 examples/train_deepspeed.py --stage 3 --nan-at 20
"""

import argparse

import deepspeed
import torch
from torch import nn

import gradvitals  # line 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--stage", type=int, choices=range(4), default=2)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--nan-at", type=int, metavar="STEP", help="from this step on, rank 1's data has a NaN")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        deepspeed.ops.__compatible_ops__ = {}  # or it compiles an op that only inference uses, for minutes

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1))
    config = {
        "train_micro_batch_size_per_gpu": 32,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": options.stage, "reduce_bucket_size": 2**16},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters(), 1e-2), config=config)
    torch.manual_seed(engine.global_rank)

    with gradvitals.attach(engine):  # line 2
        while (step := engine.global_steps) < options.steps:
            inputs = torch.randn(32, 8, device=engine.device)
            if engine.global_rank == 1 and options.nan_at is not None and step >= options.nan_at:
                inputs[0, 0] = torch.nan
            loss = (engine(inputs) - inputs[:, :1].sin()).square().mean()
            engine.backward(loss)
            engine.step()
            if engine.global_rank == 0 and engine.global_steps > step:
                print(f"step {step:3}  loss {loss.item():.3f}  gradient norm {engine.get_global_grad_norm():.3f}")


if __name__ == "__main__":
    main()
