"""What `gradvitals demo` runs: a small NumPy network learns two spirals, until a fault strikes.

By default, pruning meets a careless penalty. The group lasso's gradient is w / |w| for each hidden unit. Pruning
sets a unit's weights to zero, and that becomes 0 / 0, while the loss stays finite.
"""

import secrets
import sys
import time
from dataclasses import dataclass

import click
import numpy as np
import numpy.typing as npt

from gradvitals.agent import Agent
from gradvitals_protocol.incidents import Kind, Severity

Array = npt.NDArray[np.float32]
Arrays = dict[str, Array]
_LAYERS = {"input": (2, 64), "hidden": (64, 64), "output": (64, 1)}
_STEPS, _FAULT_STEP, _BATCH = 340, 300, 512
_MOMENTUM, _PENALTY = 0.9, 1e-4
_FROM_THE_START = Kind.NO_PROGRESS, Kind.SATURATION, Kind.DEAD_UNITS


def _spirals(random: np.random.Generator) -> tuple[Array, Array]:
    labels, radius = random.integers(0, 2, _BATCH), random.uniform(0.3, 3, _BATCH)
    angle = 2.5 * radius + np.pi * labels + random.normal(0, 0.2, _BATCH)
    points = radius[:, None] * np.column_stack([np.cos(angle), np.sin(angle)])
    return points.astype(np.float32), labels[:, None].astype(np.float32)


@dataclass
class _Recipe:
    """What the faults change."""

    rate: float = 0.1
    input_scale: float = 1.0
    wrong_labels: float = 0.0  # their share
    first_layer_gain: float | None = 1.0  # on its gradient; None detaches it
    is_relu: bool = False


def _evaluate(weights: Arrays, points: Array, labels: Array, recipe: _Recipe) -> tuple[float, float, Arrays, Arrays]:
    """The loss, the accuracy, the gradients and the activations."""
    inputs = [points]
    for layer in _LAYERS:
        logits = inputs[-1] @ weights[f"{layer}.weight"] + weights[f"{layer}.bias"]
        inputs.append(np.maximum(logits, 0) if recipe.is_relu else np.tanh(logits))
    unit_norms = np.linalg.norm(weights["hidden.weight"], axis=0)
    loss = np.mean(np.logaddexp(0, logits) - labels * logits) + _PENALTY * unit_norms.sum()

    gradients: Arrays = {}
    error = (1 / (1 + np.exp(-logits)) - labels) / len(points)
    for layer, below in reversed(list(zip(_LAYERS, inputs, strict=False))):
        gradients |= {f"{layer}.weight": below.T @ error, f"{layer}.bias": error.sum(axis=0)}
        error = error @ weights[f"{layer}.weight"].T * (below > 0 if recipe.is_relu else 1 - below**2)
    gradients["hidden.weight"] += _PENALTY * weights["hidden.weight"] / unit_norms
    function = "relu" if recipe.is_relu else "tanh"
    activations = {f"input.{function}": inputs[1], f"hidden.{function}": inputs[2], "output": logits}
    return float(loss), float(np.mean((logits > 0) == labels)), gradients, activations


def _strike(fault: str, weights: Arrays, recipe: _Recipe) -> str:
    match fault:
        case Kind.NON_FINITE | Kind.LOSS_SCALE_COLLAPSE:
            weights["hidden.weight"][:, np.linalg.norm(weights["hidden.weight"], axis=0).argmin()] = 0
            return "pruning the weakest hidden unit"
        case Kind.LOSS_SPIKE:
            recipe.wrong_labels, recipe.rate = 0.25, 0.01
            return "a new shard of the data has many more wrong labels"
        case Kind.EXPLODING_GRADIENTS:
            recipe.rate *= 50
            return "a typo in the schedule multiplies the learning rate by 50"
        case Kind.NO_PROGRESS:
            recipe.wrong_labels, recipe.rate = 0.5, 0.01
            return "the labels are shuffled apart from their inputs"
        case Kind.SATURATION:
            recipe.input_scale, recipe.rate = 100, 0.001
            return "the inputs are in centimetres, not metres"
        case Kind.DEAD_UNITS:
            weights["hidden.bias"] -= 20
            return "the hidden layer's biases start far below zero"
        case Kind.MISSING_GRADIENTS:
            recipe.first_layer_gain = None
            return "the first layer is detached"
        case Kind.ZERO_GRADIENTS:
            recipe.first_layer_gain = 0
            return "the first layer's gradient is masked out"
        case _:
            recipe.first_layer_gain = 1e-9
            return "the first layer's gradient is all but cut off"


def _train(agent: Agent, fault: str) -> None:
    random, recipe = (
        np.random.default_rng(0),
        _Recipe(is_relu=fault == Kind.DEAD_UNITS, wrong_labels=0.1 * (fault == Kind.LOSS_SPIKE)),
    )
    weights: Arrays = {}
    for layer, (fan_in, fan_out) in _LAYERS.items():
        weights[f"{layer}.weight"] = random.normal(0, fan_in**-0.5, (fan_in, fan_out)).astype(np.float32)
        weights[f"{layer}.bias"] = random.normal(0, 0.5, fan_out).astype(np.float32)
    velocity = {name: np.zeros_like(weight) for name, weight in weights.items()}
    scale = 1024.0 if fault == Kind.LOSS_SCALE_COLLAPSE else None  # a loss scaler skips bad updates and halves this

    for step in range(_STEPS):
        if fault != "none" and step == (0 if fault in _FROM_THE_START else _FAULT_STEP):
            click.echo(f"step {step:4}  {_strike(fault, weights, recipe)}")
        points, labels = _spirals(random)
        if recipe.wrong_labels:
            labels = np.where(random.random(labels.shape) < recipe.wrong_labels, 1 - labels, labels)
        loss, accuracy, gradients, activations = _evaluate(weights, points * recipe.input_scale, labels, recipe)
        for name in ("input.weight", "input.bias"):
            gradients[name] *= recipe.first_layer_gain or 0
        skipped = scale is not None and not all(np.isfinite(gradient).all() for gradient in gradients.values())
        scaled: dict[str, Array | None] = {name: gradients[name] * (scale or 1) for name in weights}
        if recipe.first_layer_gain is None:
            scaled |= {"input.weight": None, "input.bias": None}
        agent.publish(
            step,
            scaled,
            loss=loss,
            learning_rate=recipe.rate,
            skipped=skipped,
            loss_scale=scale,
            activations=activations,
        )
        if skipped and scale:
            scale /= 2
        for name in [] if skipped else weights:
            velocity[name] = _MOMENTUM * velocity[name] + gradients[name]
            weights[name] -= recipe.rate * velocity[name]
        if step % 25 == 0 or step == _STEPS - 1:
            click.echo(f"step {step:4}  loss {loss:6.4f}  accuracy {accuracy:4.0%}  {'#' * round(30 * accuracy)}")


def main(fault: str, endpoint: str | None = None) -> int:
    """Returns 0 if the collector's verdict is the one that the fault calls for."""
    click.echo("Training a small network on two spirals. The first run compiles the kernels, for a few seconds.")
    try:
        agent = Agent(f"demo-{time.strftime('%H%M%S')}-{secrets.token_hex(2)}", 0, 1, endpoint=endpoint)
    except (ValueError, OSError) as error:
        click.echo(f"Error: {error}", err=True)
        return 1
    with agent, np.errstate(all="ignore"):
        if agent.audit().has_unknown_evidence():
            click.echo(f"Error: no answer from the collector at {endpoint or 'its embedded address'}", err=True)
            return 1
        _train(agent, fault)
    alerts = [incident for incident in agent.incidents() if incident.severity != Severity.INFO]
    click.echo()
    for incident in alerts:
        click.secho(f"{incident.severity.upper()} {incident.kind}", fg="red", bold=True)
        click.echo(f"  {incident.message}")
    if not alerts:
        click.secho("No incidents: the run was healthy.", fg="green")
    kinds = [incident.kind for incident in alerts]
    if kinds == [Kind.EXPLODING_GRADIENTS, Kind.SATURATION]:  # the blow-up pins the tanh at its limits
        kinds.pop()
    return int(kinds != ([] if fault == "none" else [fault]))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
