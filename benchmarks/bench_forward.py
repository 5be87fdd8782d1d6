"""Times what watching forward and the weights adds to a real step, and `Trace` beside detect_anomaly."""

import statistics
import time
import warnings

import torch
from transformers import GPT2Config, GPT2LMHeadModel, logging

import gradvitals
from gradvitals.pytorch.forward import Forward
from gradvitals.pytorch.sampler import SAMPLE_EVERY_STEPS, Sampler
from harness import against, medians, print_header, print_row, stopwatch, timed
from loops import collector

SHAPES = {  # width, layers, vocabulary, batch and length
    "GPT-2 124M": (768, 12, 50257, 2, 128),
    "GPT-2 shape, 5M": (256, 4, 7000, 8, 128),
    "GPT-2 shape, 0.9M": (128, 4, 1000, 8, 128),
}


class Job:
    def __init__(self, width: int, layers: int, vocabulary: int, batch: int, length: int) -> None:
        sizes = {"n_embd": width, "n_layer": layers, "n_head": width // 64, "vocab_size": vocabulary}
        self.model = GPT2LMHeadModel(GPT2Config(**sizes, use_cache=False))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True)
        self.tokens = torch.randint(vocabulary, (batch, length))

    def step(self, backward=torch.Tensor.backward) -> None:
        self.optimizer.zero_grad()
        backward(self.model(self.tokens, labels=self.tokens).loss)
        self.optimizer.step()


def watching(endpoint: str, name: str) -> None:
    """Steps vary by more than 1%, so the time is taken inside the agent's calls, not as a difference."""
    job, shares, steps = Job(*SHAPES[name]), [], []
    with (
        stopwatch((Forward, "see"), (Forward, "end_pass"), (Sampler, "end_step")) as spent,
        gradvitals.attach(job.model, job.optimizer, endpoint=endpoint),
    ):
        job.step()
        for _ in range(3 if "124M" in name else 7):
            spent[0], began = 0.0, time.perf_counter()
            for _ in range(SAMPLE_EVERY_STEPS):
                job.step()
            steps.append((time.perf_counter() - began - spent[0]) / SAMPLE_EVERY_STEPS)
            shares.append(spent[0] / SAMPLE_EVERY_STEPS / steps[-1])
    print_row(
        name, f"{statistics.median(steps) * 1e3:.0f} ms", against(100 * statistics.median(shares), "%", at_most=1)
    )


def tracing(name: str) -> None:
    job = Job(*SHAPES[name])

    def with_anomaly_detection() -> None:
        with torch.autograd.detect_anomaly():
            job.step()

    contenders = {
        "bare": timed(job.step),
        "ours": timed(lambda: job.step(lambda loss: gradvitals.Trace(loss, job.model).try_backward())),
        "torch": timed(with_anomaly_detection),
    }
    seconds = medians(contenders, 9 if "124M" in name else 41)
    ours, theirs = (seconds[who] - seconds["bare"] for who in ("ours", "torch"))
    print_row(name, f"{ours * 1e3:.1f} ms", f"{theirs * 1e3:.1f} ms", against(ours / theirs, "x", at_most=0.5))


def main() -> None:
    logging.set_verbosity_error()
    warnings.filterwarnings("ignore", "Anomaly Detection")
    with collector() as (endpoint, _):
        print_header("Activations, the sentinel and weights", "model", "step", "added")
        for name in SHAPES:
            watching(endpoint, name)
    print_header("Added to a step", "model", "`Trace`", "`detect_anomaly`", "ratio")
    for name in SHAPES:
        tracing(name)


if __name__ == "__main__":
    main()
