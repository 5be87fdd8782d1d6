"""Seeded loss and norm curves, and `gradvitals audit` run on them."""

import json

import numpy as np
from click.testing import CliRunner

from gradvitals_collector.cli import main

POINTS = 600


def noise(seed=0, points=POINTS):
    return np.random.default_rng(seed).normal(size=points)


def wander(memory, seed=0, points=POINTS):
    values = noise(seed, points)
    for i in range(1, points):
        values[i] += memory * values[i - 1]
    return values / values.std()


def training(seed=0, points=POINTS):
    """A healthy loss and norm."""
    steps = np.arange(points)
    return 3 + 7 * np.exp(-steps / 60) + 0.05 * noise(seed, points), np.exp(0.2 * noise(seed + 1, points))


def as_csv(**columns):
    steps = columns.pop("step", range(len(next(iter(columns.values())))))
    rows = zip(steps, *columns.values(), strict=True)
    return "".join(f"{','.join(map(str, row))}\n" for row in [("step", *columns), *rows])


def audit(folder, text, *options, name="log"):
    (path := folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return CliRunner().invoke(main, ["audit", str(path), *map(str, options)], catch_exceptions=False)


def verdict(folder, text, *options):
    result = audit(folder, text, "--json", *options)
    assert result.exit_code < 2, result.stderr
    return json.loads(result.stdout, parse_constant=lambda name: 1 / 0)


def alerts(found, *fields):
    incidents = [incident for incident in found["incidents"] if incident["severity"] != "info"]
    return [tuple(incident[field] for field in fields or ("kind", "severity", "step")) for incident in incidents]
