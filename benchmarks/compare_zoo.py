"""Runs each fault of the zoo under gradvitals, `detect_anomaly` and `DebugUnderflowOverflow`."""

import contextlib
import io
import re
import sys
import warnings
from pathlib import Path

import torch
from transformers import logging
from transformers.debug_utils import DebugUnderflowOverflow

import gradvitals
from harness import print_header, print_row
from loops import collector

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from faults import FAULTS, Fault
from jobs import Job


def start(fault: Fault) -> tuple[Job, range]:
    torch.manual_seed(0)
    return fault.make(), range((fault.step or 0) + 50)


def first_error(job: Job, steps: range, kind: type[Exception]) -> tuple[int, str] | None:
    job.after_attach()
    for number in steps:
        try:
            job.step(number)
        except kind as error:
            return number, str(error)
    return None


def ours(fault: Fault, endpoint: str) -> str:
    job, steps = start(fault)
    with gradvitals.attach(job.model, job.optimizer, endpoint=endpoint) as monitor:
        job.train(len(steps))
    *_, incident = monitor.incidents()
    place = f" at `{incident.where}`" if incident.where else ""
    return f"`{incident.kind}`{f' in {incident.phase}' if incident.phase else ''}{place}, step {incident.step}"


def detect_anomaly(fault: Fault) -> str:
    with torch.autograd.detect_anomaly():
        found = first_error(*start(fault), RuntimeError)
    return "`{}`, step {}".format(found[1].split("'")[1], found[0]) if found else "nothing"


def debug_overflow(fault: Fault) -> str:
    job, steps = start(fault)
    DebugUnderflowOverflow(job.model)
    with contextlib.redirect_stdout(printed := io.StringIO()):
        found = first_error(job, steps, ValueError)
    modules = re.findall(r"^ {18}(\S*) \w+$", printed.getvalue(), re.MULTILINE)
    return f"{f'`{modules[-1]}`' if modules[-1] else 'the model'}, step {found[0]}" if found else "nothing"


def main() -> None:
    logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    logging.get_logger("gradvitals").disabled = True
    with collector() as (endpoint, _):
        print_header("The zoo", "fault", "gradvitals", "`detect_anomaly`", "`DebugUnderflowOverflow`")
        for fault in FAULTS.values():
            print_row(fault.title, ours(fault, endpoint), detect_anomaly(fault), debug_overflow(fault))


if __name__ == "__main__":
    main()
