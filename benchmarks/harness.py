"""What the benchmarks share: the shapes, and timing that interleaves the contenders."""

import contextlib
import platform
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

Shapes = list[tuple[int, ...]]


def transformer(width: int, layers: int, vocabulary: int, context: int) -> Shapes:
    norm = [(width,), (width,)]
    attention = [(width, 3 * width), (3 * width,), (width, width), (width,)]
    mlp = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    return [(vocabulary, width), (context, width), *(norm + attention + norm + mlp) * layers, *norm]


MODELS: dict[str, Shapes] = {
    "GPT-2 124M": transformer(768, 12, 50257, 1024),
    "5M model": transformer(256, 4, 7000, 256),
    "2,000 small": [(32, 32), (32,), (64, 64), (64,)] * 500,
}
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def gradients(shapes: Shapes, dtype: torch.dtype) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(shape, generator=generator) * 1e-3).to(dtype) for shape in shapes]


def timed(work: Callable[[], object]) -> Callable[[], float]:
    def contender() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return contender


@contextlib.contextmanager
def stopwatch(*methods: tuple[type, str]):
    """Adds up the seconds spent in the methods and in any function that they return, with its own timing."""
    spent, originals = [0.0], {method: getattr(*method) for method in methods}

    def timing(original):
        def method(*arguments):
            began = time.perf_counter()
            result = original(*arguments)
            spent[0] += time.perf_counter() - began
            return timing(result) if callable(result) else result

        return method

    for method, original in originals.items():
        setattr(*method, timing(original))
    try:
        yield spent
    finally:
        for method, original in originals.items():
            setattr(*method, original)


def interleave(contenders: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each contender's own timings, one a round, in a shuffled order. A first round warms up and is left out."""
    order, shuffler = list(contenders), random.Random(0)
    seconds: dict[str, list[float]] = {name: [] for name in order}
    for _ in range(rounds + 1):
        shuffler.shuffle(order)
        for name in order:
            seconds[name].append(contenders[name]())
    return {name: values[1:] for name, values in seconds.items()}


def medians(contenders: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    return {name: statistics.median(values) for name, values in interleave(contenders, rounds).items()}


def against(value: float, unit: str, *, at_most: float | None = None, at_least: float | None = None) -> str:
    missed = (at_most is not None and value > at_most) or (at_least is not None and value < at_least)
    return f"{value:.{0 if abs(value) >= 10 else 2 if abs(value) >= 0.01 else 4}f}{unit}{' MISSED' if missed else ''}"


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(title: str, *cells: str) -> None:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine())
    print(f"\n{title} ({cpu}, {torch.get_num_threads()} threads, torch {torch.__version__})\n")
    print_row(*cells)
    print_row(*["---"] * len(cells))
