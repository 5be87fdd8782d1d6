"""Activations and weights: the figures are right, and watching forward changes nothing."""

import copy
import functools
import io
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import gradvitals
from jobs import named
from training import loss_of, make_model, train, weight_bytes
from wire import told


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_each_modules_figures_agree_with_float64(watch, outcome, dtype):
    torch.manual_seed(0)
    functions = {"tanh": nn.Tanh(), "sigmoid": nn.Sigmoid(), "softmax": nn.Softmax(dim=1), "relu": nn.ReLU()}
    model = nn.ModuleDict({"up": nn.Linear(8, 40)} | functions).to(dtype)
    nn.init.constant_(model["up"].bias[:10], -100)
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    monitor = watch(model, optimizer)
    for _ in range(21):
        outputs = {"up": model["up"](8 * torch.randn(7, 9, 8, dtype=dtype))}
        outputs |= {name: function(outputs["up"]) for name, function in functions.items()}
        optimizer.zero_grad()
        sum(output.mean() for output in outputs.values()).backward()
        optimizer.step()
    found = outcome(monitor)["activations"]
    values = {name: output.detach().double() for name, output in outputs.items()}
    pinned = {
        "tanh": values["tanh"].abs() > 0.99,
        "sigmoid": (values["sigmoid"] - 0.5).abs() > 0.495,
        "softmax": values["softmax"].amax(dim=1) > 0.99,
    }
    for name, x in values.items():
        expected = {
            "step": 20,
            "function": name if name in functions else None,
            "abs_max": x.abs().max().item(),
            "rms": x.square().mean().sqrt().item(),
            "non_finite_count": 0,
            "float16_headroom": 65504 / x.abs().max().item() if dtype is torch.float16 else None,
            "pinned_share": pinned[name].double().mean().item() if name in pinned else None,
            "dead_share": 0.25 if name == "relu" else None,
        }
        assert found[name] == {k: pytest.approx(v, rel=1e-6) if type(v) is float else v for k, v in expected.items()}


def test_a_pinned_last_layer_is_in_the_audit_and_alerts_nobody(watch, outcome):
    model = named(linear=nn.Linear(8, 8), out=nn.Sigmoid())
    nn.init.normal_(model.linear.weight, std=20)
    monitor = watch(model, optimizer := torch.optim.SGD(model.parameters(), 0.01))
    train(model, optimizer, 40)
    assert monitor.audit().saturating_activations == [gradvitals.ParamIdentity("model", "out")]
    assert outcome(monitor)["incidents"] == []


def test_the_update_ratio_is_exact_for_small_tensors_and_near_for_large_ones(watch, outcome):
    model = make_model(width=200)
    monitor = watch(model, optimizer := torch.optim.AdamW(model.parameters()))
    train(model, optimizer, 10)
    before = copy.deepcopy(model).double()
    train(model, optimizer, 1)
    found = outcome(monitor)["update_ratios"]
    for (name, new), old in zip(model.named_parameters(), before.parameters(), strict=True):
        ratio = ((new - old).norm() / old.norm()).item()
        assert found[name] == pytest.approx(ratio, rel=1e-6 if new.numel() <= 1024 else 0.25)


def test_every_parameter_has_its_turn(watch, outcome):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(40)))
    monitor = watch(model, optimizer := torch.optim.SGD(model.parameters(), 0.01))
    train(model, optimizer, 31)
    assert outcome(monitor)["update_ratios"].keys() == dict(model.named_parameters()).keys()


def test_a_nan_in_an_evaluation_is_not_the_origin_of_a_later_one(model, optimizer, watch, outcome):
    monitor = watch(model, optimizer)
    train(model, optimizer, 2)
    model(torch.full((2, 8), math.nan))  # in training mode, and with no consequence
    train(model, optimizer, 1)
    with torch.no_grad():
        model.eval()(torch.full((2, 8), math.nan))
    loss_of(model.train()).backward(torch.tensor(math.nan))
    optimizer.step()
    assert told(outcome(monitor), "step", "phase") == [(3, "backward")]


@pytest.mark.parametrize("harmless", ["thrown away", "filled in"])
def test_a_harmless_nan_does_not_take_the_blame_for_a_later_one(watch, outcome, harmless):
    model = named(given=nn.Identity(), net=make_model())
    model.net.register_forward_pre_hook(lambda module, inputs: inputs[0].nan_to_num())
    monitor, bad = watch(model, optimizer := torch.optim.SGD(model.parameters(), 0.01)), torch.full((2, 8), math.nan)
    for factor in (1.0, 1.0, 1.0, 1.0, math.nan):
        optimizer.zero_grad()
        if harmless == "thrown away" and math.isnan(factor):
            model(bad)
        output = model(bad if harmless == "filled in" else torch.ones(2, 8))
        output.register_hook(lambda gradient, factor=factor: gradient * factor)
        output.sum().backward()
        optimizer.step()
    assert told(outcome(monitor), "step", "phase") == [(4, "backward")]


def test_a_model_that_is_compiled_after_attach_says_that_it_is_not_seen(model, optimizer, watch, outcome):
    monitor = watch(model, optimizer)
    train(torch.compile(model, backend="eager"), optimizer, 2)
    assert told(outcome(monitor), "kind", "severity") == [("monitoring_gap", "info")]


def test_masked_logits_do_not_take_the_blame(watch, outcome):
    class Mask(nn.Module):
        def forward(self, x):
            return x.masked_fill(torch.arange(8) == 0, -math.inf)

    model = named(first=nn.Linear(8, 8), mask=Mask(), soft=nn.Softmax(dim=1), last=nn.Linear(8, 1))
    monitor = watch(model, optimizer := torch.optim.SGD(model.parameters(), 0.01))
    train(model, optimizer, 3)
    nn.init.constant_(model.last.bias, math.nan)
    train(model, optimizer, 1)
    assert told(outcome(monitor), "phase", "where") == [("forward", "last")]


def test_a_nan_in_code_between_two_modules_is_put_between_them(watch, outcome):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 1)

        def forward(self, x):
            return self.down(self.up(x).sqrt())

    model = named(block=Block())
    monitor = watch(model, optimizer := torch.optim.SGD(model.parameters(), 0.01))
    train(model, optimizer, 1)
    [(where, message)] = told(outcome(monitor), "where", "message")
    assert where == "block"
    assert "in forward, between block.up and block.down" in message


def test_the_order_is_that_of_execution_not_of_definition(watch, outcome):
    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in "cab"} | {"shared": nn.Tanh(), "odd": nn.Identity()})
    monitor = watch(model, optimizer := torch.optim.SGD(model.parameters(), 0.01))
    x = model["odd"](model["b"](model["shared"](model["a"](torch.randn(4, 8)))))
    x.register_hook(lambda gradient: gradient * math.nan)
    model["c"](model["shared"](x)).sum().backward()
    optimizer.step()
    [(where, message)] = told(outcome(monitor), "where", "message")
    assert where == "odd"
    assert "in backward, between b and c" in message


def save_some(context, operation, *args, **kwargs):
    return CheckpointPolicy.PREFER_RECOMPUTE if "tanh" in str(operation) else CheckpointPolicy.MUST_SAVE


SELECTIVE = functools.partial(create_selective_checkpoint_contexts, save_some)
WAYS = {
    "selective checkpointing": lambda model, x: checkpoint(model, x, use_reentrant=False, context_fn=SELECTIVE),
    "checkpointing": lambda model, x: checkpoint(model, x, use_reentrant=False),
    "reentrant checkpointing": lambda model, x: checkpoint(model, x.requires_grad_(), use_reentrant=True),
    "vmap": lambda model, x: torch.vmap(model)(x),
    "double backward": lambda model, x: torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)[0],
    "fx": lambda model, x: torch.fx.symbolic_trace(model)(x),
    "export": lambda model, x: torch.export.export(model, (x,)).module()(x),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("trace", [False, True])
@pytest.mark.parametrize("forward", WAYS.values(), ids=WAYS)
def test_weights_are_bit_identical_however_forward_is_run(collector, run, forward, trace):
    def go(watched):
        model = make_model()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        monitor = watched and gradvitals.attach(model, optimizer, run, endpoint=collector.endpoint, trace=trace)
        for _ in range(2):
            optimizer.zero_grad()
            forward(model, torch.randn(4, 8)).square().sum().backward()
            optimizer.step()
        watched and monitor.close()
        return weight_bytes(model)

    assert go(True) == go(False)
    assert set(told(collector.report(run), "severity")) <= {("info",)}


def test_nothing_is_stored_on_the_model_and_its_fast_path_stays(watch):
    torch.manual_seed(0)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[3], [5]])

    def state():
        torch.save(model, saved := io.BytesIO())
        with torch.no_grad():
            return len(saved.getvalue()), model(x, src_key_padding_mask=padding).tolist()

    before = state()
    watch(model, torch.optim.SGD(model.parameters(), 0.1))
    assert state() == before


@pytest.mark.parametrize("hooked", [False, True])
def test_compiled_blocks_share_one_graph_and_are_seen_from_outside(collector, run, hooked):
    def go(watched):
        torch.compiler.reset()
        counter, blocks = CompileCounter(), [named(linear=nn.Linear(8, 8), act=nn.Tanh()) for _ in range(3)]
        for block in blocks * hooked:
            block.act.register_forward_hook(lambda *call: None)
        model = nn.Sequential(*(torch.compile(block, backend=counter, fullgraph=True) for block in blocks))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        monitor = watched and gradvitals.attach(model, optimizer, run, endpoint=collector.endpoint)
        train(model, optimizer, 12)
        nn.init.constant_(blocks[1].linear.bias, math.nan)
        train(model, optimizer, 1)
        watched and monitor.close()
        return counter.frame_count

    assert go(True) == go(False)
    report = collector.report(run)
    assert list(report["activations"]) == ["0", "1", "2", ""]
    assert told(report, "kind", "severity", "where") == [
        ("monitoring_gap", "info", None),
        ("non_finite", "critical", "1"),
    ]


def test_activations_can_be_turned_off(model, optimizer, watch, outcome):
    monitor = watch(model, optimizer, activations=False)
    train(model, optimizer, 11)
    report = outcome(monitor)
    assert (report["activations"], len(report["update_ratios"])) == ({}, 6)


@pytest.fixture
def agent(collector, run):
    with gradvitals.Agent(run, endpoint=collector.endpoint) as agent:
        yield agent


def test_published_activations_find_their_function_by_name_or_are_told_it(agent, outcome):
    ones = np.ones((64, 4), np.float32)
    activations = {"h.tanh1": ones, "gate": ("sigmoid", torch.zeros(4, 64).T), "leaky_relu": -ones, "out": ones}
    for step in range(21):
        agent.publish(step, {"out.weight": ones}, activations=activations)
    report = outcome(agent)
    assert [one["function"] for one in report["activations"].values()] == ["tanh", "sigmoid", None, None]
    assert [identity["key"] for identity in report["audit"]["saturating_activations"]] == ["gate", "h.tanh1"]
    assert told(report, "kind", "step", "where") == [("saturation", 0, "h.tanh1")]


def test_published_activations_show_where_forward_went_bad(agent, outcome):
    good, bad = np.ones((2, 2)), np.full((2, 2), math.nan)
    agent.publish(0, {"w": good}, activations={"mask": -good * math.inf, "a": good, "b": good, "c": good})
    agent.publish(1, {"w": bad}, activations={"mask": -good * math.inf, "a": good, "b": bad, "c": bad})
    [(phase, where, message)] = told(outcome(agent), "phase", "where", "message")
    assert (phase, where) == ("forward", "b")
    assert "between a and b" in message


@pytest.mark.parametrize(
    ("activations", "words"),
    [
        ([1.0], "got a list"),
        ({"a": np.arange(3)}, "int64"),
        ({"a": ("gelu", np.ones(3))}, "'gelu'"),
        ({"a": None}, "a:"),
    ],
)
def test_a_bad_activation_is_logged_once_and_the_step_goes_on(agent, outcome, caplog, activations, words):
    for step in range(2):
        agent.publish(step, {"w": np.ones(4)}, activations=activations)
    assert told(outcome(agent, [2, 2]), "kind", "severity") == [("monitoring_gap", "info")]
    assert sum(words in record.message for record in caplog.records) == 1
