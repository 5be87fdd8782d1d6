"""Scores the detectors beside published rules on labelled runs: score_rules.py FOLDER.

FOLDER holds CSV files of `step,loss,grad_norm`, and an index.json that lists each one's `file` and `onsets`. An alarm
is a warning or worse. A failure is caught if one opens from 10 points before its onset to 50 after (`within_points`).
"""

import dataclasses
import itertools
import json
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gradvitals_collector.config import DEFAULTS, Config
from gradvitals_collector.offline.source import Source
from gradvitals_collector.offline.verdict import verdict_on

Rule = Callable[[Path, np.ndarray], list[int]]  # gives the points at which it raises something
WORKLOADS = {"ResNet": "resnet", "speech": "speech", "translation": "wmt", "graphs": "ogbg"}


def ours(config: Config) -> Rule:
    def rule(path: Path, table: np.ndarray) -> list[int]:
        with path.open() as file:
            incidents = verdict_on(Source(file), path.name, config, {}, {})["incidents"]
        return np.searchsorted(table[:, 0], [one["step"] for one in incidents if one["severity"] != "info"]).tolist()

    return rule


def on_norms(flags: Callable[[np.ndarray], np.ndarray]) -> Rule:
    return lambda path, table: np.flatnonzero(flags(table[:, 2])).tolist()


def six_sigma(norms: np.ndarray) -> np.ndarray:
    windows = sliding_window_view(norms[:-1], 128)
    return np.concatenate([np.zeros(128, bool), norms[128:] > windows.mean(axis=1) + 6 * windows.std(axis=1)])


def z_clip(norms: np.ndarray) -> np.ndarray:
    flags, mean, variance = np.zeros(len(norms), bool), norms[:25].mean(), norms[:25].var()
    for i in np.flatnonzero(np.isfinite(norms[25:])) + 25:
        z = (norms[i] - mean) / (variance**0.5 + 1e-6)
        flags[i] = z > 2.5
        clipped = mean + 2.5**2 / z * variance**0.5 if flags[i] else norms[i]
        mean = 0.97 * mean + 0.03 * clipped
        variance = 0.97 * variance + 0.03 * (clipped - mean) ** 2
    return flags


PUBLISHED = {
    "A norm above 100": on_norms(lambda norms: norms > 100),
    "Megatron-LM: 10 times the largest of the first 100 norms": on_norms(lambda norms: norms > 10 * norms[:100].max()),
    "OLMo-core: 6 sigma over 128 norms": on_norms(six_sigma),
    "ZClip: z above 2.5": on_norms(z_clip),
}


def score(rule: Rule, runs: list[tuple[dict, Path, np.ndarray]], *, joins: int = 0) -> Counter[str]:
    """Flags up to `joins` points apart count as one alarm."""
    counts: Counter[str] = Counter()
    for run, path, table in runs:
        raised = np.array(sorted(rule(path, table)), int)
        if not run["onsets"]:
            counts.update(points=len(table), alarms=int((np.diff(raised, prepend=-1000) >= joins).sum()))
        for at in np.searchsorted(table[:, 0], run["onsets"]):
            counts.update(
                failures=1, caught=int(((raised >= at - 10) & (raised <= at + run.get("within_points", 50))).any())
            )
    return counts


def show(title: str, counts: Counter[str]) -> None:
    caught = f"{counts['caught']} of {counts['failures']} ({counts['caught'] / max(counts['failures'], 1):.0%})"
    print(f"| {title} | {1e4 * counts['alarms'] / counts['points']:.2f} | {caught} |")


def workload_of(run: dict) -> str:
    return next((name for name, word in WORKLOADS.items() if word in run["file"]), "other")


def left_out(runs: list[tuple[dict, Path, np.ndarray]]) -> Counter[str]:
    """Each workload is scored with the thresholds that do best on the others; the stricter wins a tie."""
    groups = {
        name: list(group)
        for name, group in itertools.groupby(sorted(runs, key=lambda r: workload_of(r[0])), lambda r: workload_of(r[0]))
    }
    scores = []
    for spreads, rise, points in itertools.product((12.0, 9.0, 6.0, 4.0), (0.4, 0.2, 0.1, 0.05), (6, 5, 4)):
        config = dataclasses.replace(DEFAULTS, loss_spike=type(DEFAULTS.loss_spike)(None, spreads, points, rise))
        scores.append({name: score(ours(config), group) for name, group in groups.items()})
    total: Counter[str] = Counter()
    for name in groups:
        elsewhere = [sum((counts for other, counts in one.items() if other != name), Counter()) for one in scores]
        best = min(range(len(scores)), key=lambda i: (elsewhere[i]["alarms"], -elsewhere[i]["caught"]))
        total += scores[best][name]
    return total


def main(folder: Path) -> None:
    index = json.loads((folder / "index.json").read_text())
    runs = [(run, folder / run["file"], np.genfromtxt(folder / run["file"], delimiter=",")[1:]) for run in index]
    print("| rule | false alarms per 10,000 healthy points | failures caught |\n| --- | --- | --- |")
    with np.errstate(all="ignore"):
        for title, rule in PUBLISHED.items():
            show(title, score(rule, runs, joins=51))
    show("gradvitals", score(ours(DEFAULTS), runs))
    show("gradvitals, with `loss_spike` tuned without the workload that it is scored on", left_out(runs))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
