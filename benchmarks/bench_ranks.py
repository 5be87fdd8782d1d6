"""Times `attach` with rank blame, on two ranks of one thread each. `loops` has the method."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel

import gradvitals
from harness import against, gradients, interleave, print_header, print_row
from loops import LARGE, NoUpdate, added, collector, model_of, turn


class Given(torch.autograd.Function):
    """Hands each parameter a gradient that is ready, with no arithmetic."""

    @staticmethod
    def forward(context, grads, *parameters):
        context.grads = grads
        return torch.ones(())

    @staticmethod
    def backward(context, _):
        return None, *(grad.detach() for grad in context.grads)


class Model(torch.nn.Module):
    def __init__(self, grads: list[torch.Tensor]) -> None:
        super().__init__()
        self.grads, self.layers = grads, model_of(grads)

    def forward(self, _: object = None) -> torch.Tensor:
        return Given.apply(self.grads, *self.layers.parameters())


def measure(name: str, setup: str, micro_batches: int = 1) -> None:
    """Every rank has the same gradients, so DDP can leave out its all-reduce, and the noise of it."""
    grads = gradients(LARGE[name], torch.float32)
    model = Model(grads)
    model = DistributedDataParallel(model, gradient_as_bucket_view="bucket views" in setup)
    model.register_comm_hook(None, noop_hook)
    optimizer = NoUpdate(model.parameters(), {})

    def step(client: object) -> None:
        for left in reversed(range(micro_batches)):
            for parameter in optimizer.param_groups[0]["params"]:  # adding to them would only add noise
                parameter.grad = None
            with model.no_sync() if left else contextlib.nullcontext():
                model(None).backward()
        optimizer.step()

    steps = 10 if name == "GPT-2 124M" else 40
    paused = int(os.environ["BENCH_COLLECTOR"])  # the ranks hold every core
    contenders = {
        "bare": turn(step, steps),
        "ours": turn(step, steps, lambda: gradvitals.attach(model, optimizer), paused),
        "norm": turn(lambda client: torch._foreach_norm(grads), steps),
    }
    seconds = interleave(contenders, rounds=5 if name == "GPT-2 124M" or micro_batches > 1 else 11)
    cost = added(seconds, "ours")
    if dist.get_rank() == 0:
        ratio = against(cost / statistics.median(seconds["norm"]), "x", at_most=2.5)
        print_row(name, setup, micro_batches, f"{cost * 1e3:.2f} ms", ratio)


def rank_main() -> None:
    dist.init_process_group("gloo", os.environ["BENCH_STORE"], rank=int(os.environ["RANK"]), world_size=2)
    if dist.get_rank() == 0:
        print_header("attach, on each of 2 ranks", "model", "set-up", "micro-batches", "added", "/ `_foreach_norm`")
    for name in ("GPT-2 124M", "10M model", "10M in 2,000 tensors"):
        measure(name, "DDP")
        if name != "10M in 2,000 tensors":
            measure(name, "DDP, `no_sync`", 16)
        measure(name, "DDP, bucket views")
    dist.destroy_process_group()


def main() -> None:
    with collector() as (endpoint, process), tempfile.TemporaryDirectory() as folder:
        shared = {"GRADVITALS_ENDPOINT": endpoint, "BENCH_STORE": f"file://{folder}/store", "WORLD_SIZE": "2"}
        shared |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "BENCH_COLLECTOR": str(process)}
        ranks = [subprocess.Popen([sys.executable, __file__], env=os.environ | shared | {"RANK": r}) for r in "01"]
        sys.exit(max(abs(rank.wait()) for rank in ranks))


if __name__ == "__main__":
    rank_main() if "BENCH_STORE" in os.environ else main()
