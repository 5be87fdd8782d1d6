"""Merges what the ranks read only on some steps, and keeps the latest of it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gradvitals_collector.config import Config
from gradvitals_collector.merge import MergedStep
from gradvitals_kernels.activations import Activation
from gradvitals_kernels.formats import FLOAT16_LIMIT

_MASK_VALUE = 65_000.0  # from here up, it is float16's largest value written on purpose


def nears_float16_limit(abs_max: float, headroom: float) -> bool:
    return FLOAT16_LIMIT / headroom < abs_max < _MASK_VALUE


@dataclass(frozen=True, slots=True)
class Output:
    """One module's, over the ranks."""

    function: str | None
    figures: Activation
    feeds_a_layer: bool  # a module with parameters runs after it
    config: Config

    @property
    def headroom(self) -> float | None:
        """How many times its largest value could grow before float16 overflows."""
        return FLOAT16_LIMIT / self.figures.abs_max if self.figures.is_float16 and self.figures.abs_max > 0 else None

    @property
    def is_pinned(self) -> bool:
        return self.figures.pinned_share >= self.config.saturation.share

    @property
    def nears_limit(self) -> bool:
        return bool(self.figures.is_float16) and nears_float16_limit(
            self.figures.abs_max, self.config.saturation.headroom
        )

    @property
    def is_dead(self) -> bool:
        return self.figures.dead_share >= self.config.dead_units.share


class Samples:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.step: int | None = None  # of `outputs`
        self.outputs: dict[str, Output] = {}  # in the order that they ran
        self.is_new = False  # they came with the last step
        self.update_ratios: dict[str, float] = {}
        self.epsilon: float | None = None

    def observe(self, step: MergedStep) -> None:
        self.is_new = False
        if not (sampled := [(part, part.sample) for part in step.parts.values() if part.sample is not None]):
            return
        self.epsilon = sampled[0][1].epsilon
        norms: dict[str, list[tuple[float, float]]] = {}
        for part, sample in sampled:
            for position, *pair in zip(sample.updated, sample.update_norms, sample.weight_norms, strict=True):
                norms.setdefault(part.layout.names[position], []).append((pair[0], pair[1]))
        for name, pairs in norms.items():
            moved, size = (math.hypot(*column) for column in zip(*pairs, strict=True))
            self.update_ratios[name] = moved / size if size else math.inf
        if len(self.update_ratios) > len(step.names):
            self.update_ratios = {name: self.update_ratios[name] for name in step.names if name in self.update_ratios}
        if outputs := dict(_merge_outputs(step, self._config)):
            self.step, self.outputs, self.is_new = step.facts.step, outputs, True

    @property
    def saturating(self) -> list[str]:
        return sorted(name for name, output in self.outputs.items() if output.is_pinned or output.nears_limit)


def _merge_outputs(step: MergedStep, config: Config) -> Iterator[tuple[str, Output]]:
    """The dead share is the smallest of the ranks', since a unit that fires on any batch is alive."""
    names: list[str] = []
    about: dict[str, tuple[str | None, bool]] = {}
    tables = []
    for part in step.parts.values():
        if part.sample is not None and part.activations is not None and (outline := part.layout.outline):
            last_layer = max(outline.users, default=-1)
            names += (outline.modules[i] for i in part.sample.modules)
            tables.append(part.activations)
            for i in sorted(part.sample.modules):
                follows = i < last_layer or (last_layer < 0 and i < len(outline.modules) - 1)
                about.setdefault(outline.modules[i], (outline.functions[i], follows))
    if not names:
        return
    numbers = {name: i for i, name in enumerate(about)}
    groups = np.array([numbers[name] for name in names])
    order = np.argsort(groups, kind="stable")
    starts = np.searchsorted(groups[order], np.arange(len(about)))
    size, rms, abs_max, non_finite, pinned, dead, is_float16 = np.concatenate(tables)[order].T
    with np.errstate(all="ignore"):
        sizes, bad = np.add.reduceat(size, starts), np.add.reduceat(non_finite, starts)
        norms = np.hypot.reduceat(np.nan_to_num(rms) * np.sqrt(size - non_finite), starts)
        peaks, shares = np.fmax.reduceat(abs_max, starts), np.add.reduceat(pinned * size, starts) / sizes
        columns = sizes, norms / np.sqrt(sizes - bad), peaks, bad, shares
    rows = np.column_stack([*columns, np.minimum.reduceat(dead, starts), np.maximum.reduceat(is_float16, starts)])
    for (name, (function, follows)), row in zip(about.items(), rows.tolist(), strict=True):
        yield name, Output(function, Activation(*row), follows, config)
