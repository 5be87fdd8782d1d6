"""Times what the whole agent adds to a step, with a real collector on the same machine. Linux only.

Each contender trains in its own process, since `attach` wraps parts of torch, and the processes take turns. The cost
is the extra wall time of the loop, plus the CPU time of the sender's and ZeroMQ's threads.
"""

import logging
import multiprocessing
import statistics
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

import gradvitals
from harness import DTYPES, MODELS, Shapes, against, gradients, interleave, print_header, print_row, transformer

LARGE: dict[str, Shapes] = {
    "GPT-2 124M": MODELS["GPT-2 124M"],
    "10M model": transformer(320, 6, 8000, 256),
    "10M in 2,000 tensors": [(100, 100), (100,)] * 1000,
    "5M model": MODELS["5M model"],
    "2,000 small": MODELS["2,000 small"],
}
Loop = tuple[Callable[[], object], object]  # one step, and the monitor or agent if there is one


class NoUpdate(torch.optim.Optimizer):
    def step(self, closure: None = None) -> None:
        pass


def large_loop(contender: str, name: str, dtype: str) -> Loop:
    """A real backward and update would bury the difference in their noise, so these two do next to nothing."""
    grads = gradients(LARGE[name], DTYPES[dtype])
    if contender == "norm":
        return lambda: torch._foreach_norm(grads), None
    model = torch.nn.ModuleList(torch.nn.Module() for _ in grads[::2])
    for i, grad in enumerate(grads):
        parameter = torch.nn.Parameter(torch.empty_like(grad))
        parameter.grad = grad
        model[i // 2].register_parameter("bias" if i % 2 else "weight", parameter)
    optimizer = NoUpdate(model.parameters(), {})

    def step() -> None:
        (parameter.sum() * 1e-6).backward()
        optimizer.step()

    return step, gradvitals.attach(model, optimizer) if contender == "ours" else None


def tiny_loop(contender: str) -> Loop:
    """Real training, with clipping, of a 2,762-parameter network."""
    layers = [torch.nn.Linear(20, 40), torch.nn.ReLU(), torch.nn.Linear(40, 40), torch.nn.ReLU()]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(40, 7))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    inputs, labels = torch.randn(16, 20), torch.randint(7, (16,))

    def step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return step, gradvitals.attach(model, optimizer, payload=contender) if contender != "bare" else None


def publish_loop(contender: str, size_bytes: int) -> Loop:
    arrays = {f"layer{i}": np.ones(size_bytes // 32, np.float32).cumsum() % 7 - 3 for i in range(8)}
    agent, steps = gradvitals.Agent(payload=contender), iter(range(10**9))
    return lambda: agent.publish(next(steps), arrays, loss=0.5), agent


def background_cpu_s() -> float:
    senders = {str(thread.native_id) for thread in threading.enumerate() if thread.name == "gradvitals-sender"}
    tasks = Path("/proc/self/task").iterdir()
    ours = [task for task in tasks if task.name in senders or (task / "comm").read_text().startswith("ZMQ")]
    return sum(int((task / "schedstat").read_text().split()[0]) for task in ours) / 1e9


def work(pipe, make: Callable[..., Loop], arguments: tuple, steps: int) -> None:
    logging.getLogger("gradvitals").setLevel(logging.WARNING)
    step, client = make(*arguments)
    for _ in range(70):  # past the early steps that are read twice
        step()
    if client:
        client.audit()
    pipe.send(None)
    while pipe.recv():
        cpu_s, start = background_cpu_s(), time.perf_counter()
        for _ in range(steps):
            step()
        wall_s = time.perf_counter() - start
        if client and (client.audit().has_unknown_evidence() or client.incidents()):
            raise RuntimeError(f"the collector did not get every step: {client.incidents()}")
        seconds = wall_s + background_cpu_s() - cpu_s
        time.sleep(0.02)  # lets torch's spinning threads go to sleep
        pipe.send(seconds / steps)


def race(make: Callable[..., Loop], names: list[str], *arguments: object, steps: int, rounds: int) -> dict[str, float]:
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, []
    for name in names:
        pipes[name], far_end = context.Pipe()
        processes.append(context.Process(target=work, args=(far_end, make, (name, *arguments), steps)))
        processes[-1].start()
        far_end.close()
    for pipe in pipes.values():
        pipe.recv()
    seconds = interleave({name: lambda p=pipe: p.send(True) or p.recv() for name, pipe in pipes.items()}, rounds)
    for pipe, process in zip(pipes.values(), processes, strict=True):
        pipe.send(False)
        process.join()
    return {name: statistics.median(values) for name, values in seconds.items()}


def large_models() -> None:
    print_header("attach", "model", "dtype", "added to a step", "/ `_foreach_norm`")
    for name, shapes in LARGE.items():
        size = sum(map(np.prod, shapes))
        for dtype in DTYPES:
            seconds = race(large_loop, ["bare", "ours", "norm"], name, dtype, steps=10 if size > 1e8 else 60, rounds=15)
            added = seconds["ours"] - seconds["bare"]
            ratio = against(added / seconds["norm"], "x", at_most=1.25 if size >= 1e7 else None)
            print_row(name, dtype, f"{added * 1e3:.2f} ms", ratio)


def tiny_model() -> None:
    seconds = race(tiny_loop, ["bare", "auto", "raw", "summary"], steps=500, rounds=25)
    print_header(f"attach, on a tiny model whose step takes {seconds['bare'] * 1e6:.0f} µs", "payload", "added")
    for payload in ("auto", "raw", "summary"):
        added = (seconds[payload] - seconds["bare"]) * 1e6
        print_row(payload, against(added, " µs", at_most=150 if payload == "auto" else None))


def payloads() -> None:
    print_header("Agent.publish, 8 arrays", "gradients", "raw", "summary")
    for kib in (4, 16, 64, 256, 1024, 4096):
        seconds = race(publish_loop, ["raw", "summary"], kib * 1024, steps=min(500, 2**15 // kib), rounds=15)
        print_row(f"{kib:,} KiB", *(f"{seconds[payload] * 1e6:.0f} µs" for payload in ("raw", "summary")))


if __name__ == "__main__":
    tiny_model()
    payloads()
    large_models()
