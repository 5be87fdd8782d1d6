"""Adds to a layout the modules that have run, and which of them uses each parameter first."""

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from gradvitals_kernels.activations import Activation
from gradvitals_protocol.messages import Layout, Outline, Sample

Modules = Mapping[str, str | None]  # each one's function, in the order that they finish


class Outliner:
    """Keeps the same layout for as long as it is given the same objects, so that it is not sent again."""

    def __init__(self) -> None:
        self._given: tuple[Layout, Modules] | None = None
        self._outlined: Layout
        self._numbers: dict[str, int] = {}

    def outline(self, layout: Layout, modules: Modules, ties: Mapping[str, str]) -> Layout:
        """`ties` maps each further name of a parameter to the one in the layout."""
        if not modules:
            return layout
        if self._given is None or self._given[0] is not layout or self._given[1] is not modules:
            self._given, self._numbers = (layout, modules), {name: i for i, name in enumerate(modules)}
            outline = Outline(list(modules), list(modules.values()), self._users(layout.names, ties))
            self._outlined = replace(layout, outline=outline)
        return self._outlined

    def fill(self, sample: Sample, measured: Mapping[str, Activation]) -> None:
        """For the layout that `outline` last gave."""
        names = [name for name in measured if name in self._numbers]
        sample.modules = [self._numbers[name] for name in names]
        sample.activations = array("d", [figure for name in names for figure in measured[name]]).tobytes()

    def _users(self, names: Sequence[str], ties: Mapping[str, str]) -> list[int]:
        # A module that runs others may use its own parameters before them, between them or after them.
        holders = {holder for name in self._numbers for holder in _holders(name)}

        def user(name: str) -> Iterable[int]:
            module = next((holder for holder in _holders(name) if holder in self._numbers), None)
            return [] if module is None or module in holders else [self._numbers[module]]

        users = {name: [*user(name)] for name in names}
        for alias, name in ties.items():
            users.get(name, []).extend(user(alias))
        return [min(found, default=-1) for found in users.values()]


def _holders(name: str) -> Iterator[str]:
    """From the innermost to the model itself."""
    while name:
        yield (name := name.rpartition(".")[0])
