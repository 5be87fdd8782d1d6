"""Times what the whole agent adds to a step, with a real collector on the same machine. Linux only.

Contenders take turns in one process, and each turn attaches anew. The agent's cost is the extra wall time of the loop
over the bare loop of the same round, plus the CPU time of the sender's and ZeroMQ's threads.
"""

import json
import logging
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from gradvitals_protocol.incidents import Incident
from harness import MODELS, Shapes, transformer

LARGE: dict[str, Shapes] = {
    "GPT-2 124M": MODELS["GPT-2 124M"],
    "10M model": transformer(320, 6, 8000, 256),
    "10M in 2,000 tensors": [(100, 100), (100,)] * 1000,
    "5M model": MODELS["5M model"],
    "2,000 small": MODELS["2,000 small"],
}
logging.getLogger("gradvitals").setLevel(logging.ERROR)  # these loops do not really train
WARM_UP_STEPS = 18  # past the first steps, which are read twice


@contextmanager
def collector() -> Iterator[tuple[str, int]]:
    """Its endpoint and its process id."""
    addresses = ["--listen", "tcp://127.0.0.1:0", "--http", "127.0.0.1:0"]
    with tempfile.TemporaryDirectory() as state:
        command = [sys.executable, "-m", "gradvitals_collector", "collect", *addresses, "--state", state]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            try:
                while not (address := Path(state, "address.json")).exists() and process.poll() is None:
                    time.sleep(0.05)
                yield json.loads(address.read_text())["endpoint"], process.pid
            finally:
                process.kill()


def turn(
    step: Callable[..., object],
    steps: int,
    start: Callable[[], object] | None = None,
    paused: int | None = None,
    warm_up_steps: int = WARM_UP_STEPS,
) -> Callable[[], float]:
    """Seconds a step. A paused collector reads its backlog after the timing, and so takes no core from the loop."""

    def contender() -> float:
        client = start() if start else None
        for _ in range(warm_up_steps if client else 2):
            step(client)
        if client:
            client.audit()
        _meet_other_ranks()
        if paused:
            os.kill(paused, signal.SIGSTOP)
        cpu_s, began = background_cpu_s(), time.perf_counter()
        for _ in range(steps):
            step(client)
        wall_s = time.perf_counter() - began
        _meet_other_ranks()
        if paused:
            os.kill(paused, signal.SIGCONT)
        if client and (incidents := [one for one in client.incidents() if not _is_expected(one)]):
            raise RuntimeError(f"the run was not healthy and whole: {incidents}")
        seconds = wall_s + background_cpu_s() - cpu_s
        if client:
            client.close()
        return seconds / steps

    return contender


def _is_expected(incident: Incident) -> bool:
    """These loops reuse their gradients and learn nothing, and some call no module."""
    return incident.kind in ("stale_gradients", "no_progress") or (
        incident.kind == "monitoring_gap" and "no module's call has been seen" in incident.message
    )


def _meet_other_ranks() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.barrier()


def background_cpu_s() -> float:
    senders = {str(thread.native_id) for thread in threading.enumerate() if thread.name == "gradvitals-sender"}
    tasks = Path("/proc/self/task").iterdir() if senders else ()
    ours = [task for task in tasks if task.name in senders or (task / "comm").read_text().startswith("ZMQ")]
    return sum(int((task / "schedstat").read_text().split()[0]) for task in ours) / 1e9


def added(seconds: dict[str, list[float]], name: str) -> float:
    return statistics.median(np.subtract(seconds[name], seconds["bare"]))


class NoUpdate(torch.optim.Optimizer):
    def step(self, closure: None = None) -> None:
        """Moves a value of every 16th tensor, or the agent would look into why the weights are stuck."""
        for parameter in self.param_groups[0]["params"][::16]:
            parameter.detach().view(-1)[:1].neg_()


def model_of(tensors: list[torch.Tensor]) -> torch.nn.ModuleList:
    model = torch.nn.ModuleList(torch.nn.Module() for _ in tensors[::2])
    for i, tensor in enumerate(tensors):
        model[i // 2].register_parameter("bias" if i % 2 else "weight", torch.nn.Parameter(tensor.clone()))
    return model
