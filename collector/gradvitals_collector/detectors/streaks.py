"""How long each of a set of names has been in a bad state."""

from collections.abc import Iterable


class Streaks:
    def __init__(self) -> None:
        self._since: dict[str, int] = {}

    def update(self, bad: Iterable[str], step: int, hold_steps: int) -> dict[str, int]:
        """Those that have been bad at every update for long enough, in the order given, with their first steps."""
        self._since = {name: min(self._since.get(name, step), step) for name in bad}
        return {name: since for name, since in self._since.items() if step - since >= hold_steps}
