"""Builds the layouts that name a stream's parameters, and keeps one for as long as it is true."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from gradvitals.settings import Settings
from gradvitals_protocol.messages import Layout
from gradvitals_protocol.text import clean_name

_SPARE_NAMES = 1000


def make_layout(keys: Sequence[Hashable], settings: Settings) -> Layout:
    """A layout with no shapes or dtypes yet."""
    names: dict[str, None] = {}
    for position, key in enumerate(keys):
        name = clean_name(str(key))
        names[clean_name(f"{position}:{name}") if name in names else name] = None  # as with the keys 1 and "1"
    return Layout(list(names), [None] * len(keys), [None] * len(keys), [settings.is_sharded(name) for name in names])


def with_forms(layout: Layout, arrays: Sequence[Any]) -> Layout:
    """The layout with these arrays' shapes and dtypes; the same object if it has them already. None changes nothing."""
    shapes, dtypes = list(layout.shapes), list(layout.dtypes)
    for position, array in enumerate(arrays):
        if (shape := getattr(array, "shape", None)) is not None and isinstance(shape, tuple):
            shapes[position] = str(list(shape))
            dtypes[position] = clean_name(str(getattr(array, "dtype", "unknown")).removeprefix("torch."))
    if shapes == layout.shapes and dtypes == layout.dtypes:
        return layout
    return Layout(layout.names, shapes, dtypes, layout.sharded, layout.whole)


class LayoutBook:
    """Lines up a mapping's values with a layout. Keys may come and go, and their names still travel only once."""

    def __init__(self, settings: Settings) -> None:
        self.layout = make_layout([], settings)
        self._settings = settings
        self._keys: list[Hashable] = []
        self._forms: list[Any] = []

    def arrange(self, gradients: Mapping[Any, Any]) -> tuple[list[Any], list[int]]:
        """The arrays in the layout's order, and the positions of the names that were not given."""
        if list(gradients) == self._keys:
            arrays, left_out = list(gradients.values()), []
        else:
            known = set(self._keys)
            if new := [key for key in gradients if key not in known]:
                crowded = len(known) + len(new) > len(gradients) + _SPARE_NAMES
                self._keys = list(gradients) if crowded else self._keys + new
                self.layout, self._forms = make_layout(self._keys, self._settings), []
            arrays = [gradients[key] if key in gradients else None for key in self._keys]  # noqa: SIM401
            left_out = [position for position, key in enumerate(self._keys) if key not in gradients]
        forms = [(getattr(array, "shape", None), getattr(array, "dtype", None)) for array in arrays]
        if forms != self._forms:
            self.layout, self._forms = with_forms(self.layout, arrays), forms
        return arrays, left_out
