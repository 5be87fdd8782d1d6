"""What `gradvitals demo` runs: a small NumPy network learns two spirals, until pruning meets a careless penalty.

The group-lasso penalty's gradient is w / |w| for each hidden unit. Pruning sets a unit's weights to zero, and that
becomes 0 / 0, while the loss stays finite.
"""

import sys
import time

import click
import numpy as np
import numpy.typing as npt

from gradvitals.agent import Agent
from gradvitals_protocol.incidents import Kind, Severity

Array = npt.NDArray[np.float32]
_LAYERS = {"input": (2, 64), "hidden": (64, 64), "output": (64, 1)}
_STEPS, _PRUNING_STEP, _BATCH = 340, 300, 512
_RATE, _MOMENTUM, _PENALTY = 0.1, 0.9, 1e-4


def _spirals(random: np.random.Generator) -> tuple[Array, Array]:
    labels, radius = random.integers(0, 2, _BATCH), random.uniform(0.3, 3, _BATCH)
    angle = 2.5 * radius + np.pi * labels + random.normal(0, 0.2, _BATCH)
    points = radius[:, None] * np.column_stack([np.cos(angle), np.sin(angle)])
    return points.astype(np.float32), labels[:, None].astype(np.float32)


def _evaluate(weights: dict[str, Array], points: Array, labels: Array) -> tuple[float, float, dict[str, Array]]:
    """The loss, the accuracy and the gradients."""
    inputs = [points]
    for layer in _LAYERS:
        logits = inputs[-1] @ weights[f"{layer}.weight"] + weights[f"{layer}.bias"]
        inputs.append(np.tanh(logits))
    unit_norms = np.linalg.norm(weights["hidden.weight"], axis=0)
    loss = np.mean(np.logaddexp(0, logits) - labels * logits) + _PENALTY * unit_norms.sum()

    gradients: dict[str, Array] = {}
    error = (1 / (1 + np.exp(-logits)) - labels) / len(points)
    for layer, below in reversed(list(zip(_LAYERS, inputs, strict=False))):
        gradients |= {f"{layer}.weight": below.T @ error, f"{layer}.bias": error.sum(axis=0)}
        error = error @ weights[f"{layer}.weight"].T * (1 - below**2)
    gradients["hidden.weight"] += _PENALTY * weights["hidden.weight"] / unit_norms
    return float(loss), float(np.mean((logits > 0) == labels)), gradients


def _train(agent: Agent, fault: str) -> None:
    random = np.random.default_rng(0)
    weights: dict[str, Array] = {}
    for layer, (fan_in, fan_out) in _LAYERS.items():
        weights[f"{layer}.weight"] = random.normal(0, fan_in**-0.5, (fan_in, fan_out)).astype(np.float32)
        weights[f"{layer}.bias"] = random.normal(0, 0.5, fan_out).astype(np.float32)
    velocity = {name: np.zeros_like(weight) for name, weight in weights.items()}
    scale = 1024.0 if fault == Kind.LOSS_SCALE_COLLAPSE else None  # a loss scaler skips bad updates and halves this

    for step in range(_STEPS):
        if step == _PRUNING_STEP and fault != "none":
            weakest = np.linalg.norm(weights["hidden.weight"], axis=0).argmin()
            weights["hidden.weight"][:, weakest] = 0
            click.echo(f"step {step:4}  pruning the weakest hidden unit")
        loss, accuracy, gradients = _evaluate(weights, *_spirals(random))
        skipped = scale is not None and not all(np.isfinite(gradient).all() for gradient in gradients.values())
        scaled = {name: gradient * (scale or 1) for name, gradient in gradients.items()}
        agent.publish(step, scaled, loss=loss, skipped=skipped, loss_scale=scale)
        if skipped and scale:
            scale /= 2
        for name in [] if skipped else weights:
            velocity[name] = _MOMENTUM * velocity[name] + gradients[name]
            weights[name] -= _RATE * velocity[name]
        if step % 25 == 0 or step == _STEPS - 1:
            click.echo(f"step {step:4}  loss {loss:6.4f}  accuracy {accuracy:4.0%}  {'#' * round(30 * accuracy)}")


def main(fault: str, endpoint: str | None = None) -> int:
    """Returns 0 if the collector's verdict is the one that the fault calls for."""
    click.echo("Training a small network on two spirals. The first run compiles the kernels, for a few seconds.")
    with Agent(f"demo-{time.strftime('%H%M%S')}", 0, 1, endpoint=endpoint) as agent, np.errstate(all="ignore"):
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
    return int([incident.kind for incident in alerts] != ([] if fault == "none" else [fault]))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
