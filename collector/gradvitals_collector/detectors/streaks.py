"""How long each of a set of names has been in a bad state."""

from collections.abc import Iterable


class Streaks:
    def __init__(self, hold_steps: int) -> None:
        self._hold_steps = hold_steps
        self._since: dict[str, int] = {}

    def update(self, bad: Iterable[str], step: int) -> dict[str, int]:
        """Those that have been bad at every update for long enough, in the order given, with their first steps."""
        self._since = {name: min(self._since.get(name, step), step) for name in bad}
        return {name: since for name, since in self._since.items() if step - since >= self._hold_steps}
