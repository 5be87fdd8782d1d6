"""Builds the layouts that name a stream's parameters, and keeps one for as long as it is true."""

import functools
import operator
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gradvitals.settings import Settings
from gradvitals_protocol.limits import MAX_PARAMETERS
from gradvitals_protocol.messages import PLAIN, Layout, Placement
from gradvitals_protocol.text import clean_name

_SPARE_NAMES = 1000


def make_layout(keys: Sequence[Hashable], settings: Settings, split: Container[Hashable] = ()) -> Layout:
    """A layout with no shapes or dtypes yet. Each rank holds its own shard of the keys in `split`."""
    names: dict[str, None] = {}
    for position, key in enumerate(keys):
        name = clean_name(str(key))
        names[clean_name(f"{position}:{name}") if name in names else name] = None  # as with the keys 1 and "1"
    by_hand = split_by_hand(PLAIN, settings)
    placements = [
        by_hand if key in split or settings.is_sharded(name) else PLAIN for key, name in zip(keys, names, strict=True)
    ]
    return Layout(list(names), [None] * len(keys), [None] * len(keys), placements)


def split_by_hand(declared: Placement, settings: Settings) -> Placement:
    """Each rank holds its own shard, except for those that a framework keeps equal."""
    return replace(declared, shard=settings.rank if declared.group is None else declared.group, shards=0)


def with_forms(layout: Layout, forms: Sequence[tuple[Any, Any]]) -> Layout:
    """The layout with these shapes and dtypes; the same object if it has them already. None changes nothing."""
    shapes, dtypes = list(layout.shapes), list(layout.dtypes)
    for position, (shape, dtype) in enumerate(forms):
        if isinstance(shape, tuple):
            shapes[position] = str(list(shape))
            dtypes[position] = clean_name(str(dtype).removeprefix("torch."))
    if shapes == layout.shapes and dtypes == layout.dtypes:
        return layout
    return replace(layout, shapes=shapes, dtypes=dtypes)


def _forms_of(arrays: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    return ((getattr(array, "shape", None), getattr(array, "dtype", None)) for array in arrays)


class LayoutBook:
    """Lines up a mapping's values with a layout. Keys may come and go, and their names still travel only once."""

    def __init__(self, settings: Settings) -> None:
        self.layout = make_layout([], settings)
        self._settings = settings
        self._is_chosen = functools.lru_cache(MAX_PARAMETERS)(lambda key: settings.is_chosen(str(key)))
        self._keys: list[Hashable] = []
        self._forms: list[Any] = []
        self._split: frozenset[Hashable] = frozenset()

    def arrange(self, gradients: Mapping[Any, Any], split: frozenset[Hashable]) -> tuple[list[Any], list[int]]:
        """The arrays in the layout's order, and the positions of the names that were not given."""
        if self._settings.include or self._settings.exclude:
            gradients = {key: value for key, value in gradients.items() if self._is_chosen(key)}
        if split != self._split:
            self._split, self._keys = split, []
        if list(gradients) == self._keys:
            arrays, left_out = list(gradients.values()), []
        else:
            known = set(self._keys)
            if new := [key for key in gradients if key not in known]:
                crowded = len(known) + len(new) > len(gradients) + _SPARE_NAMES
                self._keys = list(gradients) if crowded else self._keys + new
                self.layout, self._forms = make_layout(self._keys, self._settings, split), []
            arrays = [gradients[key] if key in gradients else None for key in self._keys]
            left_out = [position for position, key in enumerate(self._keys) if key not in gradients]
        # One at a time: thousands of new tuples at each step would set off the garbage collector.
        if len(arrays) != len(self._forms) or not all(map(operator.eq, _forms_of(arrays), self._forms)):
            self._forms = list(_forms_of(arrays))
            self.layout = with_forms(self.layout, self._forms)
        return arrays, left_out
