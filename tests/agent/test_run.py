"""`python -m gradvitals.run`, on real scripts. tests/frameworks has torchrun, spawned workers and the trainers."""

import json
import os
import subprocess
import sys

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

from processes import ROOT, CollectorProcess
from training import make_model, train, weight_bytes
from wire import told

VIEW = """
import json, os, pickle, sys

class Mine: pass

main = sys.modules["__main__"]
print(json.dumps([
    sys.argv, sys.path, __name__, __file__, __spec__ and __spec__.name, __package__, main.Mine is Mine,
    type(pickle.loads(pickle.dumps(Mine()))).__name__, sorted(vars(main)), sys.stdout.write_through, __debug__,
    [name for name in ("torch", "numpy", "logging") if name in sys.modules], os.environ.get("SITE"), input(),
]))
exec(sys.argv[1])
"""


def python(*arguments, cwd=None, **environment):
    command = [sys.executable, *arguments]
    options = {"cwd": cwd, "env": os.environ | environment, "input": "typed\n"}
    return subprocess.run(command, **options, capture_output=True, text=True, timeout=150)


def with_path(folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


@pytest.mark.parametrize(
    ("options", "target", "ending", "status"),
    [
        ([], ["job/view.py"], "pass", 0),
        (["-u", "-O"], ["job/view.py"], "sys.exit(7)", 7),
        ([], ["-m", "job.view"], "sys.exit('a message')", 1),
        ([], ["job/view.py"], "1 / 0", 1),
        ([], ["job/view.py"], "sys.stdout.flush(); os.kill(os.getpid(), 15)", -15),
    ],
)
def test_the_script_sees_what_it_sees_under_plain_python(tmp_path, options, target, ending, status):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/view.py").write_text(VIEW)
    (tmp_path / "job/sitecustomize.py").write_text("import os; os.environ['SITE'] = 'ran'")
    arguments = *target, ending, "--help", "-m", ""
    place = {"cwd": tmp_path, "PYTHONPATH": with_path(tmp_path / "job"), "TMPDIR": str(tmp_path)}
    plain, ours = python(*options, *arguments, **place), python(*options, "-m", "gradvitals.run", *arguments, **place)
    assert json.loads(ours.stdout) == json.loads(plain.stdout)
    assert json.loads(ours.stdout)[-3:] == [[], "ran", "typed"]
    assert ours.returncode == plain.returncode == status
    added = ours.stderr.removeprefix(plain.stderr).splitlines()
    is_orderly = ending == "pass" or ending.startswith("sys.exit")
    assert [line.split(",")[0] for line in added] == ["gradvitals: nothing was watched"] * is_orderly
    assert status < 0 or not list(tmp_path.glob("gradvitals-run-*"))


@pytest.mark.parametrize("spelling", [["-um", "gradvitals.run"], ["-u", "-mgradvitals.run"]])
def test_the_interpreters_options_are_kept_however_they_are_spelled(tmp_path, spelling):
    (script := tmp_path / "script.py").write_text("import sys; print(sys.orig_argv[1:-1])")
    assert python(*spelling, script).stdout == "['-u']\n"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [([], "name the script"), (["nowhere.py"], "there is no script 'nowhere.py'"), (["--run", "a"], "unknown option")],
)
def test_a_wrong_command_gets_one_line(arguments, words):
    result = python("-m", "gradvitals.run", *arguments)
    [line] = result.stderr.splitlines()
    assert (result.returncode, words in line) == (2, True)


def test_help_shows_both_ways_to_launch():
    result = python("-m", "gradvitals.run", "--help")
    assert result.returncode == 0
    assert "torchrun [OPTION...] -m gradvitals.run SCRIPT" in result.stdout


# One process for all, since torch is slow to import. Each loop has a model of its own, and so a run of its own.
LOOPS = """
import json, math, os, pickle, subprocess, sys, time, torch
from training import loss_of, make_model, train, true_norm, weight_bytes

results, untouched = {}, (torch.nn.Module.__call__, torch.Tensor.backward)

def loop(function):
    os.environ["GRADVITALS_RUN"] = function.__name__
    results[function.__name__] = function()

def sgd(*models):
    return torch.optim.SGD([p for model in models for p in model.parameters()], 0.01)

@loop
def clipped():
    model = make_model()
    optimizer = sgd(model)
    teacher = make_model(1)
    teacher(torch.ones(8))
    torch.manual_seed(0)
    norms = train(model, optimizer, 3, lambda step: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01))
    results["weights"] = weight_bytes(model).hex()
    results["is_unwrapped"] = untouched == (torch.nn.Module.__call__, torch.Tensor.backward)
    return norms

@loop
def gan():
    global generator, critic
    generator, critic = torch.nn.Linear(4, 8), make_model()
    optimizers, norms = [sgd(generator), sgd(critic)], [[], []]
    for _ in range(3):
        for model, optimizer, own in zip((generator, critic), optimizers, norms):
            optimizer.zero_grad()
            critic(generator(torch.randn(16, 4))).square().mean().backward()
            own.append(true_norm(model))
            optimizer.step()
    return norms

@loop
def rebuilt():
    model = make_model()
    first = sgd(model)
    return train(model, first, 2) + train(model, torch.optim.Adam(model.parameters()), 3)

@loop
def closure():
    model, norms = make_model(), []
    optimizer = sgd(model)
    def evaluate():
        optimizer.zero_grad()
        loss_of(model).backward()
        norms.append(true_norm(model))
    for _ in range(2):
        optimizer.step(evaluate)
    return norms

@loop
def head():
    model = make_model()
    model[:4].requires_grad_(False)
    return train(model, sgd(model[4]), 2)

@loop
def tensors():
    image = torch.ones(4, requires_grad=True)
    optimizer = torch.optim.SGD([image], 0.1)
    image.sum().backward()
    torch.nn.utils.clip_grad_norm_([image], 0.1)
    optimizer.step()
    return [2.0]

@loop
def pickled():
    model = make_model()
    model, optimizer = pickle.loads(pickle.dumps((model, sgd(model))))
    return train(model, optimizer, 2)

@loop
def compiled():
    from torch._dynamo.testing import CompileCounter
    model, counter = make_model(), CompileCounter()
    fast = torch.compile(model, backend=counter, fullgraph=True)
    norms = train(fast, sgd(model), 3)
    results["compiles"] = counter.frame_count
    return norms

@loop
def poisoned():
    model = make_model()
    optimizer = sgd(model)
    model[2].weight.data[0, 0] = math.nan
    train(model, optimizer, 1)

@loop
def refused():
    os.environ["GRADVITALS_RUN"] = "x" * 10_000
    model = make_model()
    return train(model, sgd(model), 1)

@loop
def wrapped():
    class Lookahead(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, {})
            self.inner, self.param_groups, self.step = inner, inner.param_groups, inner.step
    model = make_model()
    return train(model, Lookahead(sgd(model)), 2)

@loop
def helped():
    class Data(list):
        def __getitems__(self, indices):
            torch.nn.Identity()(0)
            return [torch.nn.Module.__call__ is untouched[0]]
    model = make_model()
    optimizer = sgd(model)
    loader = torch.utils.data.DataLoader(Data([0]), num_workers=1, collate_fn=list, multiprocessing_context="fork")
    [[results["worker_is_unwrapped"]]] = loader
    norms = train(model, optimizer, 2)
    source = "import torch; x = torch.ones(1, requires_grad=True); o = torch.optim.SGD([x]); x.backward(); o.step()"
    subprocess.run([sys.executable, "-c", source], check=True)
    return norms + train(model, optimizer, 2)

@loop
def by_hand():
    import gradvitals
    global model
    model = make_model()
    optimizer = sgd(model)
    slow = lambda incident: (time.sleep(0.2), print("heard of", incident.kind, file=sys.stderr))
    gradvitals.attach(model, optimizer, "its own", on_incident=slow)
    norms = train(model, optimizer, 2)
    train(model, optimizer, 1, lambda step: model[0].bias.grad.fill_(math.inf))
    return norms

print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def loops(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loops")
    (folder / "loops.py").write_text(LOOPS)
    with CollectorProcess(folder / "collector") as collector:
        environment = {"GRADVITALS_ENDPOINT": collector.endpoint, "PYTHONPATH": with_path(ROOT / "tests/support")}
        result = python("-m", "gradvitals.run", folder / "loops.py", **environment)
        assert result.returncode == 0, result.stderr
        names = [one["run"] for one in json.loads(collector.get("/api/runs"))]
        yield json.loads(result.stdout), {name: collector.report(name) for name in names}, result.stderr


@pytest.mark.parametrize(
    ("run", "last_name"),
    [
        ("clipped", "4.bias"),
        ("rebuilt-3", "4.bias"),
        ("closure-4", "4.bias"),
        ("head-5", "4.bias"),
        ("tensors-6", "param_groups.0.0"),
        ("pickled-7", "4.bias"),
        ("compiled-8", "4.bias"),
        ("wrapped-11", "4.bias"),
        ("helped-12", "4.bias"),
    ],
)
def test_every_step_is_seen_from_the_first(loops, run, last_name):
    results, reports, _ = loops
    norms, report = results[run.split("-")[0]], reports[run]
    assert report["statistics"]["norm_history"] == pytest.approx(norms, rel=1e-6)
    assert (report["step"], list(report["parameters"])[-1], report["state"]) == (len(norms) - 1, last_name, "finished")
    assert told(report, "severity") == [("info",)] * run.startswith(("compiled", "tensors"))  # activations are unseen


def test_two_models_are_one_run_under_the_scripts_names_for_them(loops):
    results, reports, _ = loops
    for run, norms, name in zip(
        ("gan-2", "gan-2.opt1"), results["gan"], ("generator.bias", "critic.4.bias"), strict=True
    ):
        assert reports[run]["statistics"]["norm_history"] == pytest.approx(norms, rel=1e-6)
        assert list(reports[run]["parameters"])[-1] == name


def test_the_first_forward_is_watched(loops):
    assert told(loops[1]["poisoned-9"], "kind", "step", "phase", "where") == [("non_finite", 0, "forward", "2")]


def test_training_is_unchanged(loops):
    results, model = loops[0], make_model()
    torch.manual_seed(0)
    train(model, torch.optim.SGD(model.parameters(), 0.01), 3, lambda step: clip_grad_norm_(model.parameters(), 0.01))
    assert (results["weights"], results["is_unwrapped"], results["compiles"]) == (weight_bytes(model).hex(), True, 1)


def test_a_script_that_attaches_is_not_watched_twice(loops):
    results, reports, _ = loops
    assert reports["its own"]["statistics"]["norm_history"] == pytest.approx(results["by_hand"], rel=1e-6)
    assert not [run for run in reports if run.startswith("by_hand")]


def test_the_scripts_helpers_are_left_alone(loops):
    results, reports, log = loops
    assert [run for run in reports if run.startswith("helped")] == ["helped-12"]
    assert log.count("trains a model of its own, which goes unwatched") == 1
    assert results["worker_is_unwrapped"]


def test_an_exit_waits_for_on_incident(loops):
    assert loops[2].count("heard of non_finite") == 1


def test_a_wrong_setting_is_one_line_and_training_goes_on(loops):
    results, _, log = loops
    assert log.count("training goes on unwatched: run must") == len(results["refused"]) == 1
    assert "Traceback" not in log
    assert "nothing was watched" not in log
