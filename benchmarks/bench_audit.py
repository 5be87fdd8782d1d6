"""Times `gradvitals audit` on logs of a million points, and takes its peak memory beside that for 100,000."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

FORMS = {
    "CSV": ("step,loss,grad_norm,lr\n", "{0},{1},{2},0.001\n", ""),
    "CSV with decimal commas": ("step;loss;grad_norm\n", "{0};{3};{4}\n", ""),
    "JSON Lines": ("", '{{"step": {0}, "loss": {1}, "grad_norm": {2}, "lr": 0.001}}\n', ""),
    "trainer_state.json": (
        '{"log_history": [\n',
        '  {{\n   "grad_norm": {2},\n   "learning_rate": 0.001,\n   "loss": {1},\n   "step": {0}\n  }},\n',
        '  {"train_loss": 3.0}]}\n',
    ),
    "text": (
        "",
        "step {0}/1000000 | loss {1} (+0.31z)| norm {2} (-0.2z)| lr 6.00e-04 | 3598.49 ms | 144297 tok/s\n",
        "",
    ),
}


def write(path: Path, form: str, points: int) -> None:
    (head, row, tail), random = FORMS[form], np.random.default_rng(0)
    with path.open("w") as file:
        file.write(head)
        for step in range(points):
            loss, norm = (f"{x:.6f}" for x in (3 + 8 * 0.999**step + 0.05 * random.random(), 1 + random.random()))
            file.write(row.format(step, loss, norm, loss.replace(".", ","), norm.replace(".", ",")))
        file.write(tail)


def audit(path: Path, form: str, points: int) -> tuple[float, float]:
    """Seconds, and megabytes."""
    write(path, form, points)
    began = time.perf_counter()
    command = [sys.executable, "-m", "gradvitals_collector", "audit", "--json", path]
    process = subprocess.Popen(command, stdout=subprocess.PIPE)
    verdict = json.load(process.stdout)
    usage = os.wait4(process.pid, 0)[2]
    if verdict.get("points") != points:
        raise RuntimeError(f"the log was not read whole: {verdict}")
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def main() -> None:
    print("| form | a million points | peak memory, against 100,000 points |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        audit(Path(folder, "log"), "CSV", 100)  # compiles the kernels
        for form in FORMS:
            (_, small), (seconds, large) = (audit(Path(folder, "log"), form, points) for points in (10**5, 10**6))
            print(f"| {form} | {seconds:.1f} s{' MISSED' * (seconds >= 10)} | {large / small:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
