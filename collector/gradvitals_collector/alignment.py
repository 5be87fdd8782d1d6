"""Lines up the ranks' layouts, once, so that each step's rows can be merged and compared as whole arrays."""

from collections.abc import Hashable, Iterable, Mapping

import numpy as np
import numpy.typing as npt

from gradvitals_kernels.formats import ABS_MAX, COUNT, INFS, MEAN, NANS, NORM, Integers, Table
from gradvitals_protocol.messages import PLAIN, Layout

Mask = npt.NDArray[np.bool_]
_REPLICA_TOLERANCE = 1e-6


class Alignment:
    """A row is one rank's entry for one name, and rows run rank after rank. A piece is one shard of one name."""

    def __init__(self, layouts: Mapping[int, Layout]) -> None:
        self.layouts = layouts
        names = [name for layout in layouts.values() for name in layout.names]
        places = [place for layout in layouts.values() for place in layout.placements]
        sizes = [len(layout.names) for layout in layouts.values()]
        self.is_plain = len(layouts) == 1 and set(places) <= {PLAIN}
        self.names = list(dict.fromkeys(names))
        self.first_row = dict(zip(layouts, np.cumsum([0, *sizes]).tolist(), strict=False))
        self.rank = np.repeat(list(layouts), sizes)
        self.name = _numbered(names)
        self.piece = _numbered(zip(names, (place.shard for place in places), strict=True))
        # Rows that a framework has undertaken to keep equal share a number. Any other row has one of its own.
        promises = (-1 - row if place.group is None else place.group for row, place in enumerate(places))
        self.promise = _numbered(zip(self.piece.tolist(), promises, strict=True))
        self.terms = {row: place for row, place in enumerate(places) if place.terms > 1}

        shards = np.array([place.shards for place in places], np.int64)
        self.split_by_hand = self.any_by_name(shards == 0)
        self.shards = np.zeros(len(self.names), np.int64)
        np.maximum.at(self.shards, self.name, shards)
        self.has_conflicting_forms = np.zeros(len(self.names), bool)
        shapes = [shape for layout in layouts.values() for shape in layout.shapes]
        self.is_matrix = self.any_by_name(np.array(["," in (shape or "") for shape in shapes], bool))
        dtypes = [dtype for layout in layouts.values() for dtype in layout.dtypes]
        for forms, comparable in ((shapes, shards > 0), (dtypes, np.ones(len(names), bool))):
            rows = np.flatnonzero(comparable & np.array([form is not None for form in forms], bool))
            self.has_conflicting_forms |= self.distinct_by_name(rows, _numbered(zip(names, forms, strict=True))) > 1

    def any_by_name(self, rows: Mask | Integers) -> Mask:
        return np.bincount(self.name[rows], minlength=len(self.names)) > 0

    def distinct_by_name(self, rows: Integers, numbers: Integers) -> Integers:
        """How many different `numbers` these rows of each name have. No two names may share a number."""
        firsts = rows[np.unique(numbers[rows], return_index=True)[1]]
        return np.bincount(self.name[firsts], minlength=len(self.names))


def _numbered(keys: Iterable[Hashable]) -> Integers:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)


def has_non_finite(table: Table) -> Mask:
    return table[:, NANS] + table[:, INFS] > 0


def compare_replicas(table: Table, sets: Integers) -> tuple[Integers, Mask]:
    """The row that speaks for each set, and the rows that differ from theirs. A non-finite row is first to speak."""
    ranked = np.argsort(~has_non_finite(table), kind="stable")
    spoken_for, firsts = np.unique(sets[ranked], return_index=True)
    speakers = ranked[firsts]
    return speakers, differ(table, table[speakers[np.searchsorted(spoken_for, sets)]])


def differ(these: Table, those: Table) -> Mask:
    counts, sizes = [COUNT, NANS, INFS], [MEAN, NORM, ABS_MAX]
    rms = those[:, NORM] / np.sqrt(np.maximum(those[:, COUNT], 1))
    allowed = _REPLICA_TOLERANCE * np.column_stack([rms, those[:, NORM], those[:, ABS_MAX]])
    with np.errstate(all="ignore"):
        far = np.abs(these[:, sizes] - those[:, sizes]) > allowed
    return np.asarray((these[:, counts] != those[:, counts]).any(axis=1) | far.any(axis=1))
