"""Lines up the ranks' layouts, once, so that each step's rows can be merged and compared as whole arrays."""

import functools
import weakref
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from gradvitals_kernels import ranks
from gradvitals_kernels.formats import INFS, NANS, Integers, Table
from gradvitals_protocol.messages import PLAIN, Layout, Placement

Mask = npt.NDArray[np.bool_]


class Kinds(NamedTuple):
    placements: list[Placement]  # the distinct ones of a layout
    numbers: npt.NDArray[np.int32]  # each parameter's place among them


_kinds: weakref.WeakKeyDictionary[Layout, Kinds] = weakref.WeakKeyDictionary()


def kinds_of(layout: Layout) -> Kinds:
    if (kinds := _kinds.get(layout)) is None:
        placements, numbers = layout.kinds_of_placement()
        kinds = _kinds[layout] = Kinds(placements, np.array(numbers, np.int32))
    return kinds


class Alignment:
    """A row is one rank's entry for one name, and rows run rank after rank. A piece is one shard of one name.

    Thousands of ranks share a few lists of names, so only those are walked in Python.
    """

    def __init__(self, layouts: Mapping[int, Layout]) -> None:
        self.layouts = layouts
        numbers: dict[str, int] = {}
        lists = {id(layout.names): layout.names for layout in layouts.values()}
        self._numbers = {
            key: np.array([numbers.setdefault(name, len(numbers)) for name in names], np.int64)
            for key, names in lists.items()
        }
        self.names = list(numbers)
        self.name = np.concatenate([np.zeros(0, np.int64), *(self.numbers_of(one) for one in layouts.values())])
        self._starts = np.cumsum([0, *(len(layout.names) for layout in layouts.values())])
        self.first_row = dict(zip(layouts, self._starts.tolist(), strict=False))

        places = [place for layout in layouts.values() for place in kinds_of(layout).placements]
        self.is_plain = len(layouts) == 1 and set(places) <= {PLAIN}
        self.is_whole = all(layout.whole for layout in layouts.values())
        kind = self._kind_of_rows()
        shard, shards, terms = np.array([(p.shard, p.shards, p.terms) for p in places], np.int32).reshape(-1, 3).T
        self.piece = _numbered(self.name, shard[kind])  # in the order of the names
        self.name_of_piece = np.zeros(self.piece.max(initial=-1) + 1, np.int64)
        self.name_of_piece[self.piece] = self.name
        self.first_piece = np.searchsorted(self.name_of_piece, np.arange(len(self.names) + 1))
        self.terms = {row: places[kind[row]] for row in np.flatnonzero((terms > 1)[kind]).tolist()}
        self.split_by_hand = self.any_by_name((shards == 0)[kind])
        self.shards = np.zeros(len(self.names), np.int32)
        np.maximum.at(self.shards, self.name, shards[kind])
        self.lacks_a_shard = np.diff(self.first_piece) < self.shards
        self._compare_forms()

    def numbers_of(self, layout: Layout) -> Integers:
        """The place in `names` of each of a layout's names."""
        return self._numbers[id(layout.names)]

    def ranks_of(self, rows: Integers) -> Integers:
        return np.array(list(self.layouts), np.int64)[np.searchsorted(self._starts, rows, "right") - 1]

    @functools.cached_property
    def promise(self) -> Integers:
        """Rows that a framework has undertaken to keep equal share a number. Any other row has -1."""
        places = (place for layout in self.layouts.values() for place in kinds_of(layout).placements)
        group = np.array([-1 if place.group is None else place.group for place in places])[self._kind_of_rows()]
        return np.where(group < 0, -1, _numbered(self.piece, np.maximum(group, 0)))

    def any_by_name(self, rows: Mask | Integers) -> Mask:
        found = np.zeros(len(self.names), bool)
        found[self.name[rows]] = True
        return found

    def _kind_of_rows(self) -> npt.NDArray[np.int32]:
        kinds, first = [np.zeros(0, np.int32)], 0
        for placements, numbers in map(kinds_of, self.layouts.values()):
            kinds.append(numbers + first)
            first += len(placements)
        return np.concatenate(kinds)

    def _compare_forms(self) -> None:
        self.has_conflicting_forms, self.is_matrix = np.zeros((2, len(self.names)), bool)
        shapes: dict[int, str] = {}
        dtypes: dict[int, str] = {}
        for layout in {form_of(layout): layout for layout in self.layouts.values()}.values():
            numbers = self.numbers_of(layout).tolist()
            for i, shape, dtype, place in zip(numbers, layout.shapes, layout.dtypes, layout.placements, strict=True):
                self.is_matrix[i] |= "," in (shape or "")
                for seen, form in ((shapes, shape if place.shards else None), (dtypes, dtype)):
                    if form is not None and seen.setdefault(i, form) != form:
                        self.has_conflicting_forms[i] = True


def form_of(layout: Layout) -> tuple[object, ...]:
    """Equal for two layouts only if they have the same names, shapes and dtypes, and split the same ones by hand."""
    placements, numbers = kinds_of(layout)
    by_hand = [not place.shards for place in placements]
    return id(layout.names), id(layout.shapes), id(layout.dtypes), any(by_hand) and np.array(by_hand)[numbers].tobytes()


def _numbered(first: Integers, second: "npt.NDArray[np.integer]") -> Integers:
    """Each pair's place among the distinct ones, in order."""
    keys = first * (int(second.max(initial=0)) + 1) + second
    if (end := int(keys.max(initial=0)) + 1) > 4 * len(keys):
        return np.unique(keys, return_inverse=True)[1]
    is_used = np.zeros(end, bool)  # a sort of a million rows would hold everything up
    is_used[keys] = True
    return np.take(np.cumsum(is_used) - 1, keys)


def has_non_finite(table: Table) -> Mask:
    return table[:, NANS] + table[:, INFS] > 0


def compare_replicas(table: Table, sets: Integers, count: int) -> tuple[Integers, Mask]:
    """The row that speaks for each set, or -1, and the rows that differ from theirs. A non-finite row speaks first."""
    speakers, differing = np.full(count, -1), np.zeros(len(table), bool)
    ranks.compare_replicas(table, sets, speakers, differing)
    return speakers, differing
