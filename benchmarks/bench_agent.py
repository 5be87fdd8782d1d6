"""Times what the whole agent adds to a step, with a real collector on the same machine. Linux only.

Contenders take turns in one process, and each turn attaches anew. The agent's cost is the extra wall time of the loop
over the bare loop of the same round, plus the CPU time of the sender's and ZeroMQ's threads.
"""

import itertools
import json
import math
import signal
import statistics
import subprocess
import sys
import tempfile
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
WARM_UP_STEPS = 20  # past the first steps, which are read twice


class Collector:
    def __init__(self, state: Path) -> None:
        addresses = ["--listen", "tcp://127.0.0.1:0", "--http", "127.0.0.1:0"]
        command = [sys.executable, "-m", "gradvitals_collector", "collect", *addresses, "--state", state]
        self.process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        while not (state / "address.json").exists() and self.process.poll() is None:
            time.sleep(0.05)
        self.endpoint = json.loads((state / "address.json").read_text())["endpoint"]

    def turn(
        self,
        step: Callable[..., object],
        steps: int,
        start: Callable[..., object] | None = None,
        *,
        paused: bool = False,
    ) -> Callable[[], float]:
        """Seconds a step. A paused collector reads its backlog after the timing, and so takes no core from the loop."""

        def contender() -> float:
            client = start(endpoint=self.endpoint) if start else None
            for _ in range(WARM_UP_STEPS):
                step(client)
            if client:
                client.audit()
            self.process.send_signal(signal.SIGSTOP if paused else signal.SIGCONT)
            cpu_s, began = background_cpu_s(), time.perf_counter()
            for _ in range(steps):
                step(client)
            wall_s = time.perf_counter() - began
            self.process.send_signal(signal.SIGCONT)
            if client and (incidents := client.incidents()):
                raise RuntimeError(f"the collector did not get every step: {incidents}")
            seconds = wall_s + background_cpu_s() - cpu_s
            if client:
                client.close()
            return seconds / steps

        return contender


def background_cpu_s() -> float:
    senders = {str(thread.native_id) for thread in threading.enumerate() if thread.name == "gradvitals-sender"}
    tasks = Path("/proc/self/task").iterdir() if senders else ()
    ours = [task for task in tasks if task.name in senders or (task / "comm").read_text().startswith("ZMQ")]
    return sum(int((task / "schedstat").read_text().split()[0]) for task in ours) / 1e9


def added(seconds: dict[str, list[float]], name: str) -> float:
    return statistics.median(np.subtract(seconds[name], seconds["bare"]))


class NoUpdate(torch.optim.Optimizer):
    def step(self, closure: None = None) -> None:
        pass


def large_model(collector: Collector, name: str, dtype: str) -> None:
    """A real backward and update would bury the difference in their noise, so these two do next to nothing."""
    grads = gradients(LARGE[name], DTYPES[dtype])
    model = torch.nn.ModuleList(torch.nn.Module() for _ in grads[::2])
    for i, grad in enumerate(grads):
        parameter = torch.nn.Parameter(torch.empty_like(grad))
        parameter.grad = grad
        model[i // 2].register_parameter("bias" if i % 2 else "weight", parameter)
    optimizer = NoUpdate(model.parameters(), {})

    def step(client: object) -> None:
        (parameter.sum() * 1e-6).backward()
        optimizer.step()

    size = sum(map(math.prod, LARGE[name]))
    steps = 10 if size > 1e8 else 40
    contenders = {
        "bare": collector.turn(step, steps),
        "ours": collector.turn(step, steps, lambda **where: gradvitals.attach(model, optimizer, **where)),
        "norm": collector.turn(lambda client: torch._foreach_norm(grads), steps),
    }
    seconds = interleave(contenders, rounds=9)
    ratio = added(seconds, "ours") / statistics.median(seconds["norm"])
    print_row(
        name,
        dtype,
        f"{added(seconds, 'ours') * 1e3:.2f} ms",
        against(ratio, "x", at_most=1.25 if size >= 1e7 else None),
    )


def tiny_model(collector: Collector) -> None:
    """Real training, with clipping, of a 2,767-parameter network."""
    layers = [torch.nn.Linear(20, 40), torch.nn.ReLU(), torch.nn.Linear(40, 40), torch.nn.ReLU()]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(40, 7))
    optimizer = torch.optim.SGD(model.parameters(), 0.001)

    def step(client: object) -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(torch.randn(16, 20)), torch.randint(7, (16,))).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    def attached(payload: str) -> Callable[..., object]:
        return lambda **where: gradvitals.attach(model, optimizer, payload=payload, **where)

    cases = list(itertools.product(("auto", "raw"), (True, False)))
    contenders = {str(case): collector.turn(step, 200, attached(case[0]), paused=case[1]) for case in cases}
    seconds = interleave(contenders | {"bare": collector.turn(step, 200)}, rounds=41)
    title = f"attach, on a tiny model whose step takes {statistics.median(seconds['bare']) * 1e6:.0f} µs"
    print_header(title, "payload", "added by the agent", "with the collector on the same cores")
    for payload in ("auto", "raw"):
        costs = (added(seconds, str((payload, paused))) * 1e6 for paused in (True, False))
        print_row(payload, *(against(cost, " µs", at_most=150 if payload == "auto" else None) for cost in costs))


def payload_sizes(collector: Collector, kib: int) -> None:
    arrays = {f"layer{i}": np.random.default_rng(i).standard_normal(kib * 32, np.float32) for i in range(8)}
    numbers = itertools.count()
    contenders = {
        payload: collector.turn(
            lambda agent: agent.publish(next(numbers), arrays, loss=0.5),
            min(500, 2**15 // kib),
            lambda payload=payload, **where: gradvitals.Agent(payload=payload, **where),
        )
        for payload in ("raw", "summary")
    }
    seconds = interleave(contenders, rounds=11)
    print_row(f"{kib:,} KiB", *(f"{statistics.median(values) * 1e6:.0f} µs" for values in seconds.values()))


def main() -> None:
    with tempfile.TemporaryDirectory() as state:
        collector = Collector(Path(state))
        try:
            tiny_model(collector)
            print_header("Agent.publish of 8 arrays", "gradients", "raw", "summary")
            for kib in (4, 16, 64, 256, 1024, 4096):
                payload_sizes(collector, kib)
            print_header("attach", "model", "dtype", "added to a step", "/ `_foreach_norm`")
            for name, dtype in itertools.product(LARGE, DTYPES):
                large_model(collector, name, dtype)
        finally:
            collector.process.kill()
            collector.process.wait()


if __name__ == "__main__":
    main()
