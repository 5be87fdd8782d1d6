"""Times `attach` and `Agent.publish` in one process. `loops` has the method."""

import itertools
import math
import statistics
from collections.abc import Callable

import numpy as np
import torch

import gradvitals
from harness import DTYPES, against, gradients, interleave, print_header, print_row
from loops import LARGE, NoUpdate, added, collector, model_of, turn


def large_model(endpoint: str, name: str, dtype: str, micro_batches: int = 1) -> None:
    """A real backward and update would bury the difference in their noise, so these two do next to nothing."""
    grads = gradients(LARGE[name], DTYPES[dtype])
    model = model_of(grads)
    for parameter, grad in zip(model.parameters(), grads, strict=True):
        parameter.grad = grad
    optimizer = NoUpdate(model.parameters(), {})

    def step(client: object) -> None:
        for _ in range(micro_batches):
            (parameter.sum() * 1e-6).backward()
        optimizer.step()

    size = sum(map(math.prod, LARGE[name]))
    steps = 10 if size > 1e8 else 40
    contenders = {
        "bare": turn(step, steps),
        "ours": turn(step, steps, lambda: gradvitals.attach(model, optimizer, endpoint=endpoint)),
        "norm": turn(lambda client: torch._foreach_norm(grads), steps),
    }
    seconds = interleave(contenders, rounds=9)
    cost = added(seconds, "ours")
    ratio = against(cost / statistics.median(seconds["norm"]), "x", at_most=1.25 if size >= 1e7 else None)
    print_row(name, dtype, micro_batches, f"{cost * 1e3:.2f} ms", ratio)


def tiny_model(endpoint: str, process: int) -> None:
    """Real training, with clipping, of a 2,767-parameter network."""
    layers = [torch.nn.Linear(20, 40), torch.nn.ReLU(), torch.nn.Linear(40, 40), torch.nn.ReLU()]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(40, 7))
    optimizer = torch.optim.SGD(model.parameters(), 0.001)

    def step(client: object) -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(torch.randn(16, 20)), torch.randint(7, (16,))).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    options = {"the defaults": {}, "`activations=False`": {"activations": False}, '`payload="raw"`': {"payload": "raw"}}

    def attached(name: str) -> Callable[..., object]:
        return lambda: gradvitals.attach(model, optimizer, endpoint=endpoint, **options[name])

    cases = list(itertools.product(options, (True, False)))
    contenders = {str(case): turn(step, 200, attached(case[0]), process if case[1] else None) for case in cases}
    seconds = interleave(contenders | {"bare": turn(step, 200)}, rounds=41)
    title = f"attach, on a tiny model whose step takes {statistics.median(seconds['bare']) * 1e6:.0f} µs"
    print_header(title, "options", "added by the agent", "with the collector on the same cores")
    for name, chosen in options.items():
        costs = (added(seconds, str((name, paused))) * 1e6 for paused in (True, False))
        print_row(name, *(against(cost, " µs", at_most=None if chosen else 150) for cost in costs))


def payload_sizes(endpoint: str, kib: int) -> None:
    arrays = {f"layer{i}": np.random.default_rng(i).standard_normal(kib * 32, np.float32) for i in range(8)}
    numbers = itertools.count()
    contenders = {
        payload: turn(
            lambda agent: agent.publish(next(numbers), arrays, loss=0.5),
            min(500, 2**15 // kib),
            lambda payload=payload: gradvitals.Agent(payload=payload, endpoint=endpoint),
        )
        for payload in ("raw", "summary")
    }
    seconds = interleave(contenders, rounds=11)
    print_row(f"{kib:,} KiB", *(f"{statistics.median(values) * 1e6:.0f} µs" for values in seconds.values()))


def main() -> None:
    with collector() as (endpoint, process):
        tiny_model(endpoint, process)
        print_header("Agent.publish of 8 arrays", "gradients", "raw", "summary")
        for kib in (4, 16, 64, 256, 1024, 4096):
            payload_sizes(endpoint, kib)
        print_header("attach", "model", "dtype", "micro-batches", "added to a step", "/ `_foreach_norm`")
        for name, dtype in itertools.product(LARGE, DTYPES):
            large_model(endpoint, name, dtype)
            if dtype == "float32" and name in ("GPT-2 124M", "10M model"):
                large_model(endpoint, name, dtype, micro_batches=16)


if __name__ == "__main__":
    main()
