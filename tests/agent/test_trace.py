import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from gradvitals import Trace
from training import loss_of, make_model

MASKED = torch.tensor([True, True])


class Reciprocal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient / context.saved_tensors[0]


class AddsToItsBuffer(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x

    @staticmethod
    def backward(context, gradient):
        [buffer] = context.input_grad_buffers
        if buffer is None:
            return 2 * gradient
        buffer.add_(gradient, alpha=2)
        return None


class Scale(torch.autograd.Function):
    """Only the gradient is scaled."""

    @staticmethod
    def forward(context, factor, x):
        context.factor = factor
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return None, gradient * context.factor


class ReadsOnce(Reciprocal):
    clear_saved_tensors_on_access = True


def hooked(x):
    (y := x * 2).register_hook(lambda gradient: gradient * math.nan)
    return y.exp()


CASES = {
    "sqrt": (lambda x: x.sqrt(), "backward", "SqrtBackward0", {"result": [0, 1]}),
    "unselected log": (lambda x: torch.where(x > 0, x.log(), 0), "backward", "LogBackward0", {"self": [0, 1]}),
    "acos": (lambda x: x.view(2, 1).T.acos(), "backward", "AcosBackward0", {"self": [[0, 1]]}),
    "custom": (Reciprocal.apply, "backward", "ReciprocalBackward", {"tensors0": [0, 1]}),
    "through a custom one": (lambda x: AddsToItsBuffer.apply(x).sqrt(), "backward", "SqrtBackward0", None),
    "custom, first of two": (lambda x: Reciprocal.apply(x) + Scale.apply(2, x), "backward", "ReciprocalBackward", None),
    "custom, last of two": (lambda x: Scale.apply(2, x) + Reciprocal.apply(x), "backward", "ReciprocalBackward", None),
    "custom with a number": (lambda x: Scale.apply(math.inf, x), "backward", "ScaleBackward", None),
    "hook": (hooked, "backward", "MulBackward0", None),
    "checkpoint": (lambda x: checkpoint(torch.sqrt, x, use_reentrant=False), "backward", "SqrtBackward0", {}),
    "masked row": (lambda x: x.masked_fill(MASKED, -math.inf).softmax(0) ** 2, "forward", "SoftmaxBackward0", None),
    "entropy": (lambda x: torch.where(x > 0, x * x.log().view(2), 0), "forward", "LogBackward0", {"self": [0, 1]}),
    "bad data": (lambda x: (x * torch.tensor([1, math.nan])).tanh(), "forward", "MulBackward0", None),
    "infinite data": (lambda x: ((x + 1) * torch.tensor([1, math.inf])).tanh(), "forward", "MulBackward0", None),
    "beside a mask": (
        lambda x: x.masked_fill(x == 0, -math.inf).log_softmax(0)[1] + (x - 2).sqrt().exp(),
        "forward",
        "SqrtBackward0",
        None,
    ),
    "last operation": (lambda x: (x - 2).log(), "forward", "LogBackward0", {"self": [-2, -1]}),
}


@pytest.mark.parametrize(("function", "phase", "operation", "saved"), CASES.values(), ids=CASES)
def test_the_first_bad_operation_is_named_with_what_it_saved(function, phase, operation, saved):
    culprit = Trace(function(torch.tensor([0.0, 1.0], requires_grad=True)).sum()).try_backward().culprit
    assert (culprit.phase, culprit.operation) == (phase, operation)
    assert operation in str(culprit)
    assert saved in (None, {name: value.tolist() for name, value in culprit.saved.items()})


@pytest.mark.parametrize("first", [1.0, math.nan])
@pytest.mark.parametrize("function", [AddsToItsBuffer, ReadsOnce])
def test_a_custom_function_has_the_gradients_that_it_has_untraced(function, first):
    def gradient(backward):
        x = torch.tensor([first, 2.0], requires_grad=True)
        y = x.exp()
        backward(function.apply(y).sum() + y.sin().sum())
        return x.grad.numpy().tobytes()

    assert gradient(lambda loss: Trace(loss).try_backward()) == gradient(lambda loss: loss.backward())


def test_a_backward_that_starts_from_an_edge_is_traced_as_in_a_pipelines_stage(model, optimizer, watch):
    monitor = watch(model, optimizer, trace=True)
    output = (model(torch.ones(8)) * 0).sqrt()
    torch.autograd.backward([torch.autograd.graph.get_gradient_edge(output)], [torch.ones(1)])
    optimizer.step()
    assert "SqrtBackward0" in monitor.incidents()[0].message


def test_a_bad_value_that_reaches_no_parameter_is_nobodys_fault():
    x = torch.tensor([0.0, 1.0], requires_grad=True)
    harmless = x.masked_fill(torch.tensor([True, False]), 0).sqrt().sum()
    assert Trace(harmless).try_backward().culprit is None
    both = x.acos().sum() + x.masked_fill(torch.tensor([True, False]), 0).sqrt().sum()
    assert Trace(both).try_backward().culprit.operation == "AcosBackward0"


def test_gradients_are_those_of_a_plain_backward_and_unreachable_parameters_are_listed():
    def gradients(backward):
        model = torch.nn.ModuleDict({"used": make_model(), "idle": torch.nn.Linear(1, 1)})
        model["idle"].bias.requires_grad_(False)
        return backward(loss_of(model["used"]), model), [p.grad.tolist() for p in model["used"].parameters()]

    report, traced = gradients(lambda loss, model: Trace(loss, model).try_backward())
    assert (report.culprit, report.unreachable) == (None, ["idle.weight"])
    assert traced == gradients(lambda loss, model: loss.backward())[1]


def test_parameters_inside_a_reentrant_checkpoint_are_reachable():
    model = make_model()
    loss = checkpoint(model, torch.randn(2, 8, requires_grad=True), use_reentrant=True).sum()
    assert Trace(loss, model).try_backward().unreachable == []


def test_saved_values_come_in_the_order_of_forward_and_go_with_backward():
    x = torch.tensor([4.0], requires_grad=True)
    trace = Trace(x.sqrt().log().sum())
    assert {key: value.item() for key, value in trace.saved_values().items()} == {
        "0.SqrtBackward0.result": 2,
        "1.LogBackward0.self": 2,
    }
    trace.try_backward()
    assert trace.saved_values() == {}


def test_a_graph_deeper_than_the_recursion_limit_is_walked():
    y = (x := torch.zeros((), requires_grad=True)).sqrt()
    for _ in range(5000):
        y = y + 1
    assert Trace(y, {"x": x}).try_backward().culprit.operation == "SqrtBackward0"


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((1.0,), TypeError, "got a float"),
        ((torch.ones(()),), ValueError, "no graph"),
        ((torch.ones((), requires_grad=True), [1]), TypeError, "got a list"),
    ],
)
def test_a_wrong_argument_raises(arguments, error, words):
    with pytest.raises(error, match=words):
        Trace(*arguments)
