"""Which parameters `attach` reports, and under what names."""

import math

import pytest
import torch

from training import loss_of, make_model, train, true_norm


def test_odd_parameters_are_each_reported_for_what_they_are(watch, outcome):
    model = torch.nn.ModuleDict(
        {name: torch.nn.Linear(4, 4, bias=False) for name in ("tied", "twin", "frozen", "unused")}
    )
    model.update({"sparse": torch.nn.Embedding(100, 4, sparse=True), "lazy": torch.nn.LazyLinear(4, bias=False)})
    model.twin.weight = model.tied.weight
    model.frozen.requires_grad_(False)
    outsider = torch.nn.Parameter(torch.tensor(2.0 + 1j))
    optimizer = torch.optim.SGD([*model.parameters(), outsider], 0.01)
    monitor = watch(model, optimizer)
    hidden = model.lazy(model.frozen(model.twin(model.tied(model.sparse(torch.tensor([1, 1, 7]))))))
    (hidden.sum() + outsider.abs()).backward()
    optimizer.step()
    report = outcome(monitor, [math.hypot(true_norm(model), 1)])
    assert list(report["parameters"]) == ["tied.weight", "sparse.weight", "lazy.weight", "param_groups.0.5"]
    assert report["audit"]["missing_gradients"] == [{"root": "model", "key": "unused.weight"}]
    assert report["audit"]["tensor_conflicts"] == report["incidents"] == []


def test_replaced_and_unfrozen_parameters_are_followed(model, optimizer, watch, outcome):
    model[0].requires_grad_(False)
    monitor = watch(model, optimizer)
    norms = train(model, optimizer, 3)
    model[0].requires_grad_(True)
    model[2] = torch.nn.Linear(16, 16)
    optimizer.add_param_group({"params": model[2].parameters()})
    outcome(monitor, norms + train(model, optimizer, 3))


def test_gradients_that_cannot_be_read_open_a_gap(watch, outcome, caplog):
    model = torch.nn.Linear(2, 2, device="meta")
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    monitor = watch(model, optimizer)
    model(torch.ones(2, device="meta")).sum().backward()
    optimizer.step()
    [incident] = outcome(monitor, [])["incidents"]
    assert incident["kind"] == "monitoring_gap"
    assert "starting with weight: it is on meta, which has no memory to read" in incident["message"]
    assert caplog.text.count("cannot read the gradient") == 1


def test_empty_and_complex_layers_are_read(watch, outcome):
    model = torch.nn.Linear(3, 2, dtype=torch.complex64)
    model.empty = torch.nn.Parameter(torch.zeros(0, 4))
    optimizer = torch.optim.Adam(model.parameters())
    monitor = watch(model, optimizer)
    (model(torch.randn(5, 3, dtype=torch.complex64)).abs().sum() + model.empty.sum()).backward()
    optimizer.step()
    assert outcome(monitor, [true_norm(model)])["audit"]["is_clean"]


@pytest.mark.parametrize("how", ["to_empty", "assign", "swap"])
def test_a_model_made_on_meta_is_followed_to_its_real_parameters(watch, outcome, how, monkeypatch):
    with torch.device("meta"):
        model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    monitor = watch(model, optimizer)
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", how == "swap")
    if how != "assign":
        model.to_empty(device="cpu")
    model.load_state_dict(make_model().state_dict(), assign=how == "assign")
    optimizer.param_groups[0]["params"] = list(model.parameters())
    report = outcome(monitor, train(model, optimizer, 3))
    assert (list(report["parameters"]), report["incidents"]) == (list(model.state_dict()), [])


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"include": "2.*"}, ["2.weight", "2.bias"]),
        ({"exclude": ["*.bias", "0.*"]}, ["2.weight", "4.weight"]),
        ({"include": ["0.*", "4.*"], "exclude": "*.weight"}, ["0.bias", "4.bias"]),
    ],
)
def test_globs_choose_the_parameters(model, optimizer, watch, outcome, options, names):
    monitor = watch(model, optimizer, **options)
    loss_of(model).backward()
    norm = math.hypot(*(model.get_parameter(name).grad.double().norm() for name in names))
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step()
    assert list(outcome(monitor, [norm])["parameters"]) == names


def test_master_weights_count_once_under_the_models_names(model, watch, outcome):
    masters = [p.detach().clone().requires_grad_() for p in model.parameters()]
    optimizer = torch.optim.SGD(masters, 0.01)
    monitor, norms = watch(model.bfloat16(), optimizer), []
    for _ in range(3):
        model.zero_grad()
        model(torch.randn(4, 8).bfloat16()).sum().backward()
        norms.append(true_norm(model))
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad = parameter.grad.float()
        torch.nn.utils.clip_grad_norm_(masters, 0.1)
        optimizer.step()
    assert list(outcome(monitor, norms)["parameters"]) == list(model.state_dict())


def test_a_scaler_leaves_out_what_no_optimizer_unscales(model, watch, outcome):
    optimizer, scaler = torch.optim.SGD(model[4].parameters(), 0.01), torch.amp.GradScaler("cpu", init_scale=1e7)
    monitor, norms = watch(model, optimizer), []
    for _ in range(15):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            scaler.scale(loss_of(model)).backward()
        norms.append(true_norm(model[4], scaler.get_scale()))
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert math.isfinite(norms[-1])
    assert not math.isfinite(true_norm(model))
    report = outcome(monitor, list(filter(math.isfinite, norms)))
    assert {incident["severity"] for incident in report["incidents"]} == {"info"}


def test_gradients_that_a_framework_takes_away_are_unobserved_not_zero(model, optimizer, watch, outcome):
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda parameter: setattr(parameter, "grad", None))
    monitor = watch(model, optimizer)
    train(model, optimizer, 3)
    report = outcome(monitor, [])
    assert (report["last_step"]["norm"], report["audit"]["missing_gradients"]) == (None, [])
    assert ["keeps gradients elsewhere" in incident["message"] for incident in report["incidents"]] == [True]


@pytest.mark.parametrize(("is_optimized", "steps"), [(True, 1), (False, 8)])
def test_a_new_parameter_among_many_modules_is_met(watch, outcome, is_optimized, steps):
    model = torch.nn.Sequential(torch.nn.Linear(8, 1), *(torch.nn.Identity() for _ in range(3000)))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    monitor = watch(model, optimizer, activations=False)
    model[1234] = torch.nn.Linear(1, 1, bias=False)
    if is_optimized:
        optimizer.add_param_group({"params": model[1234].parameters()})
    for _ in range(steps):
        model.zero_grad()
        model(torch.randn(8)).sum().backward()
        optimizer.step()
    assert "1234.weight" in outcome(monitor)["parameters"]
