"""Merges what the ranks read only on some steps, and keeps the latest of it."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gradvitals_collector.alignment import Mask
from gradvitals_collector.config import Config
from gradvitals_collector.intake import RankStep
from gradvitals_collector.merge import MergedStep
from gradvitals_kernels.activations import Activation
from gradvitals_kernels.formats import FLOAT16_LIMIT, Integers, Table
from gradvitals_protocol.messages import Outline

_AT_ONCE = 128  # ranks, whose tables then stay in the cache
_MASK_VALUE = 65_000.0  # from here up, it is float16's largest value written on purpose


def nears_float16_limit(abs_max: Table, headroom: float) -> Mask:
    return (FLOAT16_LIMIT / headroom < abs_max) & (abs_max < _MASK_VALUE)


class Output(NamedTuple):
    """One module's, over the ranks."""

    function: str | None
    figures: Activation
    headroom: float | None


@dataclass(slots=True)
class Outputs:
    """The modules of one sample, in the order that they ran."""

    names: list[str] = field(default_factory=list)
    functions: list[str | None] = field(default_factory=list)
    feeds_a_layer: Mask = field(default_factory=lambda: np.zeros(0, bool))  # a module with parameters runs after it
    table: Table = field(default_factory=lambda: np.zeros((0, len(Activation._fields))))

    def __getitem__(self, name: str) -> Output:
        return dict(self.items())[name]

    def items(self) -> Iterator[tuple[str, Output]]:
        rooms = [None if math.isnan(room) else room for room in self.headrooms().tolist()]
        outputs = map(Output, self.functions, map(Activation._make, self.table.tolist()), rooms)
        return zip(self.names, outputs, strict=True)

    def column(self, name: str) -> Table:
        return self.table[:, Activation._fields.index(name)]

    def headrooms(self) -> Table:
        """How many times each one's largest value could grow before float16 overflows, or NaN."""
        peaks = self.column("abs_max") * self.column("is_float16")
        return FLOAT16_LIMIT / np.where(peaks > 0, peaks, np.nan)

    def named(self, mask: Mask) -> list[str]:
        return [self.names[row] for row in mask.nonzero()[0].tolist()]


class Samples:
    UNSTORED = ("_config", "saturating", "near_limit", "pinned", "dead")

    def __init__(self, config: Config) -> None:
        self._config = config
        self.update_ratios: dict[str, float] = {}
        self.epsilon: float | None = None
        self.take(Outputs(), None)
        self.is_new = False  # the outputs came with the last step

    def take(self, outputs: Outputs, step: int | None) -> None:
        self.step, self.outputs, self.is_new = step, outputs, True
        self.judge()

    def judge(self) -> None:
        config, outputs, column = self._config.saturation, self.outputs, self.outputs.column
        is_pinned = column("pinned_share") >= config.share
        near = nears_float16_limit(column("abs_max") * column("is_float16"), config.headroom)
        self.saturating = sorted(outputs.named(is_pinned | near))
        self.near_limit = outputs.named(near) if self.saturating else []
        self.pinned = outputs.named(is_pinned & outputs.feeds_a_layer) if self.saturating else []
        self.dead = outputs.named(column("dead_share") >= self._config.dead_units.share)

    def observe(self, step: MergedStep) -> None:
        if not (sampled := [part for part in step.parts.values() if part.sample is not None]):
            return
        self.epsilon = sampled[0].sample.epsilon  # type: ignore[union-attr]
        if updated := [(part.layout, *part.updates) for part in sampled if part.updates is not None]:
            numbers = np.concatenate([step.alignment.numbers_of(layout)[places] for layout, places, _ in updated])
            numbers, starts, order = _grouped(numbers)
            norms = np.hypot.reduceat(np.concatenate([table for *_, table in updated])[order], starts)
            for number, (moved, size) in zip(numbers.tolist(), norms.tolist(), strict=True):
                self.update_ratios[step.names[number]] = moved / size if size else math.inf
        if len(self.update_ratios) > len(step.names):
            self.update_ratios = {name: self.update_ratios[name] for name in step.names if name in self.update_ratios}
        if measured := [part for part in sampled if part.activations is not None]:
            self.take(_merge_outputs(measured), step.facts.step)


def _grouped(numbers: Integers) -> tuple[Integers, Integers, Integers]:
    """The distinct numbers, where each starts once they are sorted, and the order that sorts them."""
    order = numbers.argsort(kind="stable")
    ordered = numbers[order]
    starts = np.concatenate([[True], ordered[1:] != ordered[:-1]]).nonzero()[0]
    return ordered[starts], starts, order


@functools.lru_cache(maxsize=64)
def _describe(outline: Outline, modules: bytes) -> tuple[Outputs, Integers]:
    """Those modules in their order, with no figures, and the rows that put a sample's table in that order."""
    numbers = np.frombuffer(modules, np.int64)
    numbers, starts, order = _grouped(numbers)
    last_layer = max(outline.users, default=-1)
    follows = numbers < (last_layer if last_layer >= 0 else len(outline.modules) - 1)
    listed = numbers.tolist()
    return Outputs([outline.modules[i] for i in listed], [outline.functions[i] for i in listed], follows), order[starts]


def _merge_outputs(parts: list[RankStep]) -> Outputs:
    """The dead share is the smallest of the ranks', since a unit that fires on any batch is alive."""
    alike: dict[tuple[Outline, bytes], list[Table]] = {}
    for part in parts:
        assert part.activations is not None
        assert part.layout.outline is not None
        alike.setdefault((part.layout.outline, part.activations[0]), []).append(part.activations[1])
    if len(parts) == 1:
        [(key, [table])] = alike.items()
        about, rows = _describe(*key)
        return Outputs(about.names, about.functions, about.feeds_a_layer, table[rows])

    first: dict[str, tuple[int, str | None, bool]] = {}
    groups, tables = [], []
    for key, own_tables in alike.items():
        about, rows = _describe(*key)
        described = zip(about.names, about.functions, about.feeds_a_layer.tolist(), strict=True)
        groups.append([first.setdefault(name, (len(first), *rest))[0] for name, *rest in described])  # type: ignore[arg-type]
        tables += [_combine(np.stack(batch))[rows] for batch in itertools.batched(own_tables, _AT_ONCE)]
        groups += groups[-1:] * (len(tables) - len(groups))
    if len(tables) > 1:
        stacked = np.tile(np.array(Activation(0, 0, math.nan, 0, 0, math.inf, 0)), (len(tables), len(first), 1))
        for layer, group, table in zip(stacked, groups, tables, strict=True):
            layer[group] = table
        tables = [_combine(stacked)]
    _, functions, follows = zip(*first.values(), strict=True)
    return Outputs(list(first), list(functions), np.array(follows), tables[0])


def _combine(stacked: Table) -> Table:
    """Along the first axis."""
    size, rms, abs_max, non_finite, pinned, dead, is_float16 = stacked.transpose(2, 0, 1)
    with np.errstate(all="ignore"):
        sizes, bad, scale = size.sum(0), non_finite.sum(0), np.fmax(np.fmax.reduce(rms), 1e-300)
        squares = np.nansum((rms / scale) ** 2 * (size - non_finite), 0)
        columns = sizes, scale * np.sqrt(squares / (sizes - bad)), np.fmax.reduce(abs_max), bad
        return np.column_stack([*columns, (pinned * size).sum(0) / sizes, dead.min(0), is_float16.max(0)])
