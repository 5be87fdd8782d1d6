"""A worker of multiprocessing imports the training script again, unless it is forked."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from wire import told

METHODS = ["forkserver", "spawn"]


@pytest.fixture
def launch(tmp_path, collector, run):
    def launch(source, *options, **modules):
        for name, text in (modules | {"train": source}).items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))
        environment = os.environ | {"GRADVITALS_ENDPOINT": collector.endpoint, "GRADVITALS_RUN": run}
        command = [sys.executable, *options, tmp_path / "train.py"]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=150)
        assert (result.returncode, "Traceback" in result.stderr) == (0, False), result.stderr
        assert "taken over" not in result.stderr
        return result

    return launch


MODEL = """
import math, multiprocessing, threading, torch
from torch.utils.data import DataLoader

model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)

def step(inputs):
    optimizer.zero_grad()
    model(inputs).sum().backward()
    optimizer.step()
"""
ATTACH = "import gradvitals\ngradvitals.attach(model, optimizer, on_incident=lambda one: print(one.kind))\n"


def test_a_data_loaders_workers_leave_the_run_to_the_trainer(launch, collector, run):
    loop = """
step(torch.ones(2))  # a trial step, which each worker repeats

def count_our_threads(batch):
    return sum(thread.name.startswith("gradvitals") for thread in threading.enumerate())

if __name__ == "__main__":
    for method in ("forkserver", "spawn"):
        loader = DataLoader(range(3), num_workers=1, collate_fn=count_our_threads, multiprocessing_context=method)
        for threads in loader:
            assert threads == 0
            step(torch.ones(2))
    step(torch.full([2], math.nan))
"""
    assert launch(MODEL + ATTACH + loop).stdout == "non_finite\n"
    assert told(collector.report(run), "kind", "step") == [("non_finite", 7)]
    assert collector.metrics(run)["steps_total"] == 8


def test_a_worker_that_trains_the_imported_model_is_watched(launch, collector, run):
    loop = """
def work():
    for value in (1.0, 1.0, math.nan):
        step(torch.full([2], value))

if __name__ == "__main__":
    monitor.close()
    (worker := multiprocessing.Process(target=work)).start()
    worker.join()
"""
    assert launch(MODEL + ATTACH.replace("gradvitals.attach", "monitor = gradvitals.attach") + loop).stdout == (
        "non_finite\n"
    )
    report = collector.report(run)
    assert (told(report, "kind", "step", "phase"), report["ending"]) == ([("non_finite", 2, "forward")], "clean")


def test_a_worker_that_stops_at_a_nan_before_its_first_step_reports_it(launch, collector, run):
    loop = """
import gradvitals
monitor = gradvitals.attach(model, optimizer)

def work():
    with monitor:
        model(torch.full([2], math.nan)).backward()

if __name__ == "__main__":
    monitor.close()
    (worker := multiprocessing.Process(target=work)).start()
    worker.join()
"""
    launch(MODEL + loop)
    assert told(collector.report(run), "kind", "step") == [("non_finite", 0)]


@pytest.mark.parametrize("method", METHODS)
def test_an_agent_in_a_module_that_a_task_imports_does_not_connect(launch, collector, run, method):
    shared = """
        import gradvitals, numpy as np
        agent = gradvitals.Agent()
        agent.publish(0, {"w": np.ones(1)})  # a trial step, which each worker repeats
        def task(): pass
    """
    source = f"""
        import multiprocessing, numpy as np
        if __name__ == "__main__":
            from shared import agent, task
            for step in (1, 2):
                with multiprocessing.get_context({method!r}).Pool(1) as pool:
                    pool.apply(task)
                agent.publish(step, {{"w": np.ones(1)}})
    """
    launch(source, shared=shared)
    assert (collector.metrics(run)["steps_total"], collector.report(run)["incidents"]) == (3, [])


def test_under_gradvitals_run_a_helper_from_an_earlier_fork_server_is_left_alone(launch, collector, run):
    loop = """
if __name__ == "__main__":
    for _ in DataLoader(range(3), num_workers=1):  # the fork server starts before anything is watched
        step(torch.ones(2))
    (helper := multiprocessing.Process(target=step, args=[torch.ones(2)])).start()
    helper.join()
    step(torch.ones(2))
"""
    assert launch(MODEL + loop, "-m", "gradvitals.run").stderr.count("trains a model of its own") == 1
    assert (collector.report(run)["step"], collector.metrics(run)["steps_total"]) == (3, 4)
    assert [one["run"] for one in json.loads(collector.get("/api/runs")) if run in one["run"]] == [run]


WORKER = """
import multiprocessing, signal, sys, numpy as np, gradvitals

def work(*rank):
    agent = gradvitals.Agent()
    agent.publish(0, {{"w": np.ones(1)}})
    {ending}

if __name__ == "__main__":
    {start}
"""
STARTS = {
    method: f"(worker := multiprocessing.get_context({method!r}).Process(target=work)).start(); worker.join()"
    for method in ("fork", *METHODS)
} | {"torch": "import torch; torch.multiprocessing.spawn(work, join=False).processes[0].join()"}


@pytest.mark.parametrize("start", STARTS)
def test_a_workers_exception_is_a_crash_with_its_cause(launch, collector, run, start):
    launch(WORKER.format(ending="sys.stderr = open('/dev/null', 'w'); raise MemoryError", start=STARTS[start]))
    report = collector.report(run)
    assert (report["ending"], told(report, "kind", "severity")) == ("crashed", [("rank_silent", "critical")])
    assert "ended on MemoryError in work (train.py:7)" in report["incidents"][0]["message"]


@pytest.mark.parametrize(
    ("start", "ending", "told_as"),
    [("torch", "signal.raise_signal(signal.SIGINT)", "interrupted"), ("forkserver", "sys.exit(0)", "clean")],
)
def test_a_worker_that_is_stopped_on_purpose_does_not_page(launch, collector, run, start, ending, told_as):
    launch(WORKER.format(ending=ending, start=STARTS[start]))
    assert (collector.report(run)["ending"], collector.report(run)["incidents"]) == (told_as, [])
