"""One table: each interface that users call, beside its peers. Give words to run only some parts. Linux only."""

import functools
import itertools
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import urllib.request
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch.utilities import grad_norm
from torch.utils.tensorboard import SummaryWriter
from transformers.debug_utils import DebugUnderflowOverflow

import bench_audit
import callbacks
import gradvitals
from gradvitals import GradientVerifier as Verifier
from gradvitals.stream import Stream
from harness import against, interleave, medians, print_header, print_row, stopwatch, timed
from loops import WARM_UP_STEPS, NoUpdate, added, background_cpu_s, collector, turn
from workloads import WORKLOADS

COMMAND = [sys.executable, "-m", "gradvitals_collector"]


def row(interface: str, given: str, seconds: float, peer: str, peer_seconds: float, limit: float | None = None) -> None:
    ratio = against(seconds / peer_seconds, "x", at_most=limit)
    print_row(interface, given, duration(seconds), peer, duration(peer_seconds), ratio, f"{limit}x" if limit else "")


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def gradients(endpoint: str, name: str) -> None:
    """On one real backward's gradients, in loops that do next to nothing else. `loops` has the method."""
    model, loss = WORKLOADS[name]()
    loss().backward()
    named = {key: p.grad for key, p in model.named_parameters() if p.grad is not None}
    trained, grads = [p for p in model.parameters() if p.requires_grad], list(named.values())
    optimizer, numbers, size = NoUpdate(trained, {}), itertools.count(), sum(grad.nbytes for grad in grads)
    steps, limit = 200 if size < 1e5 else 5, [torch.nn.utils.get_total_norm(grads).item()]

    def step(clip: Callable[[object], object] = lambda monitor: None) -> Callable[[object], None]:
        return lambda monitor: ((trained[-1].sum() * 1e-9).backward(), clip(monitor), optimizer.step())

    def lower() -> float:
        limit[0] *= 0.9995 if size < 1e5 else 0.99
        return limit[0]

    def attach() -> object:
        return gradvitals.attach(model, optimizer, endpoint=endpoint)

    def publishing(payload: str) -> Callable[[], float]:
        start = functools.partial(gradvitals.Agent, endpoint=endpoint, payload=payload, outbox_bytes=2**33)
        return turn(lambda agent: agent.publish(next(numbers), named), steps, start, warm_up_steps=1)

    contenders = {
        "bare": turn(step(), steps),
        "attach": turn(step(), steps, attach),
        "no clip": turn(step(lambda monitor: monitor.clip_grad_norm_(1e9)), steps, attach),
        "clip": turn(step(lambda monitor: monitor.clip_grad_norm_(lower())), steps, attach),
        "torch": turn(step(lambda monitor: torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9)), steps),
        "summary": publishing("summary"),
        "raw": publishing("raw"),
        "`_foreach_norm`": turn(lambda _: torch._foreach_norm(grads), steps),
        "Lightning's `grad_norm`": turn(lambda _: grad_norm(model, 2), steps),
    }
    with tempfile.TemporaryDirectory() as folder, SummaryWriter(folder) as writer:
        histograms = timed(lambda: [writer.add_histogram(key, grad) for key, grad in named.items()])
        contenders["TensorBoard histograms"] = functools.cache(histograms) if size > 1e7 else histograms  # seconds each
        seconds = interleave(contenders, rounds=5)
    middle = {key: statistics.median(values) for key, values in seconds.items()}
    for peer in list(contenders)[-3:]:
        row("`attach`, gradients alone", name, added(seconds, "attach"), peer, middle[peer])
    for case, label, target in (("no clip", "not clipping", 0.6), ("clip", "clipping", 1.1)):
        row(
            f"`attach` and its clip, {label}",
            name,
            added(seconds, case),
            "torch's clip",
            added(seconds, "torch"),
            target,
        )
    for payload in ("summary", "raw"):
        row(f"`publish`, {payload}", name, middle[payload], "`_foreach_norm`", middle["`_foreach_norm`"])


def training(endpoint: str, name: str) -> None:
    """Real forward and backward, which vary by more than any tool costs. So the time is taken inside its calls."""
    model, loss = WORKLOADS[name]()
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = NoUpdate(trained, {})

    def train(steps: int, loss: Callable[[], torch.Tensor] = loss) -> None:
        for _ in range(steps):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()

    def ours(steps: int, **options: bool) -> float:
        """Ten steps hold one sample."""
        with gradvitals.attach(model, optimizer, endpoint=endpoint, **options) as monitor:
            train(1)
            train(WARM_UP_STEPS + 2, lambda: trained[-1].sum())
            train(1)
            monitor.audit()
            spent, put, cpu_s = [], Stream._put, background_cpu_s()
            monitor._streams[0]._put = lambda entry, **rest: (
                spent.append(entry.facts.overhead_s),
                put(monitor._streams[0], entry, **rest),
            )
            train(steps)
            monitor.audit()
            return (sum(spent) + background_cpu_s() - cpu_s) / steps

    steps = 40 if name == "2K MLP" else 10
    costs = {"`attach`": ours(steps), "`attach(activations=False)`": ours(steps, activations=False)}
    costs["`attach(trace=True)`"] = ours(steps // 5, trace=True)
    with stopwatch((DebugUnderflowOverflow, "forward_hook")) as spent:
        DebugUnderflowOverflow(model)
        train(steps // 5)
    for interface, cost in costs.items():
        row(interface, name, cost, "`DebugUnderflowOverflow`", spent[0] / (steps // 5))


def verifier(size: int) -> None:
    array = np.random.default_rng(0).standard_normal(size, np.float32)
    limit, calls = [float(np.linalg.norm(array))], 1000 if size < 1e5 else 1

    def lower() -> float:
        limit[0] *= 0.9999 if size < 1e5 else 0.99
        return limit[0]

    def clip(max_norm: float) -> None:
        if not np.isfinite(norm := np.linalg.norm(array)) or norm > max_norm:
            np.multiply(array, max_norm / norm, out=array)

    pairs = {
        "verify_shape": (lambda: Verifier.verify_shape(array, (size,)), lambda: np.shape(array) == (size,)),
        "verify_finite": (lambda: Verifier.verify_finite(array), lambda: np.isfinite(array).all()),
        "detect_outliers": (
            lambda: Verifier.detect_outliers(array, 9),
            lambda: (abs(array - array.mean()) > 9 * array.std()).any(),
        ),
        "l2_norm": (lambda: Verifier.l2_norm(array), lambda: np.linalg.norm(array)),
        "clip_by_norm": (lambda: Verifier.clip_by_norm(array, lower()), lambda: clip(lower())),
    }
    for name, pair in pairs.items():
        contenders = {str(i): timed(lambda work=work: [work() for _ in range(calls)]) for i, work in enumerate(pair)}
        ours, plain = (seconds / calls for seconds in medians(contenders, rounds=15).values())
        row(
            f"`{name}`",
            f"{size:,} values",
            ours,
            "NumPy",
            plain,
            0.5 if calls == 1 and name != "verify_shape" else None,
        )


def process(*command: object, **environment: str) -> Callable[[], float]:
    return timed(lambda: subprocess.run(command, check=True, capture_output=True, env=os.environ | environment))


def starts(endpoint: str) -> None:
    def attach(**environment: str) -> float:
        script = f"""if 1:
            import time, torch
            optimizer = torch.optim.SGD((model := torch.nn.Linear(4, 4)).parameters())
            began = time.perf_counter()
            import gradvitals
            gradvitals.attach(model, optimizer, endpoint="{endpoint}")
            print(time.perf_counter() - began)"""
        return float(subprocess.check_output([sys.executable, "-c", script], env=os.environ | environment))

    cases = {
        ("`import gradvitals`", "a new process", 0.2): process(sys.executable, "-c", "import gradvitals"),
        ("`gradvitals --help`", "a new process", 0.3): process(*COMMAND, "--help"),
        ("the first `attach`", "a warm cache", 1.0): attach,
    }
    for (interface, given, aim), seconds in medians(cases, rounds=5).items():
        row(interface, given, seconds, "the aim", aim, 1)
    with tempfile.TemporaryDirectory() as empty:
        row("the first `attach`", "a cold cache", attach(NUMBA_CACHE_DIR=empty), "a warm cache", seconds)


def publish_a_spike(endpoint: str, tensors: int, steps: int) -> gradvitals.Agent:
    arrays = {f"block{i // 10}.w{i}": np.ones(16, np.float32) for i in range(tensors)}
    noise = np.random.default_rng(0).random(steps) / 9
    with gradvitals.Agent(endpoint=endpoint, payload="summary") as agent:
        for step in range(steps):
            agent.publish(step, arrays, loss=2 + 1 / (1 + step / 50) + noise[step] + 9 * (40 < steps - step < 80))
            if step % 1000 == 999:
                agent.audit()
    return agent


def operators(runs: int, tensors: int, steps: int) -> None:
    """On a collector of its own, beside the least that such a command or request can take."""
    given = f"{runs} runs" if runs > 1 else f"{tensors:,} tensors, {steps:,} steps"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with collector() as (endpoint, _):
        *_, agent = (publish_a_spike(endpoint, tensors, steps) for _ in range(runs))
        commands = {"`explain`": ("explain", agent.run, "--url", agent.url), "`status`": ("status", "--url", agent.url)}
        commands = {name: process(*COMMAND, *rest) for name, rest in (commands | {"`--help`": ("--help",)}).items()}
        paths = {"the run's page": f"api/status/{agent.run}", "the list of runs": "api/status", "a scrape": "metrics"}
        requests = {
            name: timed(lambda path=path: direct.open(f"{agent.url}/{path}").read())
            for name, path in (paths | {"`/healthz`": "healthz"}).items()
        }
        for cases, rounds in ((commands, 3), (requests, 21)):
            *others, floor = medians(cases, rounds).items()
            for name, seconds in others:
                row(name, given, seconds, *floor)


def audits(points: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        bench_audit.write(log := Path(folder, "log.csv"), "CSV", points)
        cases = {"`audit`": process(*COMMAND, "audit", log), "`--help`": process(*COMMAND, "--help")}
        (name, seconds), floor = medians(cases, rounds=3).items()
        row(name, f"a CSV log of {points:,} points", seconds, *floor)


def integrations(endpoint: str) -> None:
    for framework, model in itertools.product(callbacks.FRAMEWORKS, callbacks.MODELS):
        agent_s, callback_s = callbacks.costs(framework, model, {"endpoint": endpoint, "stop_on": "non_finite"})
        row(f"what the callback adds, {framework}", model, callback_s, "`attach` there", agent_s, 0.05)


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    print_header("Each interface", "interface", "input", "ours", "beside", "its time", "ratio", "target")
    with collector() as (endpoint, _):
        parts = {
            f"{part.__name__} {name}": (part, endpoint, name) for part in (gradients, training) for name in WORKLOADS
        }
        parts |= {"integrations": (integrations, endpoint), "starts": (starts, endpoint)}
        parts |= {f"verifier {size}": (verifier, size) for size in (1000, 50_000_000)}
        sizes = (1, 10, 200), (1, 10_000, 200), (1, 300, 20_000), (100, 10, 200)
        parts |= {f"operators {size}": (operators, *size) for size in sizes}
        parts |= {f"audits {points}": (audits, points) for points in (2000, 1_000_000)}
        for name, (part, *arguments) in parts.items():
            if all(word in name for word in sys.argv[1:]):
                part(*arguments)


if __name__ == "__main__":
    main()
