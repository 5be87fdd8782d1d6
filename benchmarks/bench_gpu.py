"""Times the device paths on a GPU, against their targets for an H100 or H200.

Each figure is the wall time of many calls in a row, so it shows the host's work or the device's, whichever is longer.
"""

import functools
import math
import os
import statistics
import sys
import time
from collections.abc import Callable

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import gradvitals
from gradvitals_kernels import later
from gradvitals_kernels.devices import fused, scans
from gradvitals_kernels.spans import locate
from harness import DTYPES, MODELS, against, interleave, medians, print_header, print_row, transformer
from loops import NoUpdate, added, collector, model_of

SHAPES = {
    "1B": transformer(2048, 18, 50257, 1024),
    "GPT-2 124M": MODELS["GPT-2 124M"],
    "2,000 small": MODELS["2,000 small"],
}
WAYS = {"triton": fused.sums, "portable": None}


def repeated(work: Callable[[], object], calls: int, start: Callable[[], object] | None = None) -> Callable[[], float]:
    def contender() -> float:
        client = start() if start else None
        for _ in range(18 if client else 2):  # past the first steps, which are read twice
            work()
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(calls):
            work()
        torch.cuda.synchronize()
        seconds = (time.perf_counter() - began) / calls
        later.collect()
        if client:
            client.close()
        return seconds

    return contender


def attach_with(kernel: str, endpoint: str, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> object:
    os.environ["GRADVITALS_DEVICE_KERNEL"] = kernel
    scans._fused.clear()
    return gradvitals.attach(model, optimizer, endpoint=endpoint)


def scan_and_agent(endpoint: str, name: str, dtype: str) -> None:
    grads = [torch.randn(shape, dtype=DTYPES[dtype]) * 1e-3 for shape in SHAPES[name]]
    source = torch.empty(sum(map(math.prod, SHAPES[name])), dtype=DTYPES[dtype])
    target, model = torch.empty_like(source), model_of(grads)
    for parameter, grad in zip(model.parameters(), grads, strict=True):
        parameter.grad = grad
    optimizer = NoUpdate(model.parameters(), {})

    def step() -> None:
        (parameter.sum() * 1e-6).backward()
        optimizer.step()

    contenders = {"norm": repeated(lambda: torch._foreach_norm(grads), 20), "bare": repeated(step, 20)}
    contenders["copy"] = repeated(lambda: target.copy_(source), 20)
    for kernel, way in WAYS.items():
        contenders[kernel] = repeated(lambda way=way: scans.scan(locate(grads), way), 20, scans._fused.clear)
        contenders[f"agent {kernel}"] = repeated(
            step, 20, functools.partial(attach_with, kernel, endpoint, model, optimizer)
        )
    seconds = interleave(contenders, rounds=5)
    norm, copy = (statistics.median(seconds[one]) for one in ("norm", "copy"))
    for kernel, way in WAYS.items():
        scans._fused.clear()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        later.wait_for(scans.scan(locate(grads), way))
        scan, is_target = statistics.median(seconds[kernel]), name == "1B"
        print_row(
            *(name, dtype, kernel, f"{scan * 1e3:.2f} ms"),
            against(scan / norm, "x", at_most=1.1 if is_target else None),
            against(100 * copy / 2 / scan, "%", at_least=85 if is_target else None),  # a copy moves each byte twice
            against(added(seconds, f"agent {kernel}") / norm, "x", at_most=1.25 if is_target else None),
            against((torch.cuda.max_memory_allocated() - before) / 1e6, " MB", at_most=16),
        )


def training(endpoint: str, config: GPT2Config, batch: int, micro_batches: int) -> None:
    model = GPT2LMHeadModel(config)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    tokens = torch.randint(config.vocab_size, (batch, config.n_positions))

    def step() -> None:
        optimizer.zero_grad()
        for _ in range(micro_batches):
            with torch.autocast(tokens.device.type, torch.bfloat16):
                loss = model(input_ids=tokens, labels=tokens).loss / micro_batches
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    contenders = {
        one: repeated(step, 10, functools.partial(attach_with, one, endpoint, model, optimizer)) for one in WAYS
    }
    seconds = medians(contenders | {"bare": repeated(step, 10)}, rounds=3)
    shares = (against(100 * (seconds[kernel] / seconds["bare"] - 1), "%", at_most=0.5) for kernel in WAYS)
    print_row(f"{micro_batches} x {batch} x {config.n_positions}", f"{seconds['bare'] * 1e3:.0f} ms", *shares)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA device, and a build of torch for it")
    with collector() as (endpoint, _), torch.device("cuda"):
        columns = "scan", "/ `_foreach_norm`", "of copy bandwidth", "whole agent / `_foreach_norm`", "device memory"
        print_header(f"On {torch.cuda.get_device_name()}", "tensors", "dtype", "kernel", *columns)
        for name in SHAPES:
            for dtype in DTYPES:
                scan_and_agent(endpoint, name, dtype)
        print_header("Added to a training step of GPT-2 124M, in bfloat16", "tokens", "step", *WAYS)
        for micro_batches in (1, 4):
            training(endpoint, GPT2Config(use_cache=False), 16, micro_batches)


if __name__ == "__main__":
    main()
