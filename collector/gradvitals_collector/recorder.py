"""The flight recorder: the latest steps in full, and for good those around each incident.

Like a video, it has key steps, which carry the detectors' baselines. Every stretch that is kept begins with one, so a
replay needs no warm-up.
"""

from collections import deque
from dataclasses import dataclass, field

from gradvitals_collector.detectors.base import Finding
from gradvitals_collector.figures import Figures
from gradvitals_collector.samples import Outputs

KEY_EVERY_STEPS = 50  # so an incident has 50 to 100 steps before it, and 50 after
_MOST_ROWS_BETWEEN_KEYS = 250_000  # 16 MB, which shortens those for a model of over 5,000 parameters
_MOST_WINDOWS = 200
_MOST_LOOSE = 100


@dataclass(slots=True)
class Recorded:
    position: int  # the count of the run's steps before it
    attempt: int
    figures: Figures
    epsilon: float | None
    outputs: Outputs | None  # if they came with this step
    earlier: list[Finding]  # that came between steps
    findings: list[Finding] = field(default_factory=list)  # of the detectors that read the ranks
    baselines: bytes | None = None  # from before this step


class Recorder:
    UNSTORED = ("unstored", "_next_key")

    def __init__(self) -> None:
        self.position = 0
        self.windows: list[list[int]] = []  # first and last positions, in order
        self.loose: list[Finding] = []  # since the last step
        self.unstored: list[Recorded] = []
        self._keys: deque[int] = deque()
        self._spacing = KEY_EVERY_STEPS
        self._next_key = 0

    @property
    def needs_key(self) -> bool:
        return self.position >= self._next_key

    @property
    def stretches(self) -> list[list[int]]:
        """All that is kept: the windows, and the latest steps."""
        return [*self.windows, [self._keys[0] if self._keys else 0, self.position]]

    def begin_attempt(self) -> None:
        self._next_key = 0

    def add(self, step: Recorded) -> None:
        self.unstored.append(step)
        if step.baselines is not None:
            self._spacing = min(max(_MOST_ROWS_BETWEEN_KEYS // (len(step.figures.names) + 1), 3), KEY_EVERY_STEPS)
            self._keys.append(self.position)
            while len(self._keys) > 1 and self.position - self._keys[1] >= self._spacing:
                self._keys.popleft()
            self._next_key = self.position + self._spacing
            kept = [(first, last) for first, last in self.windows if last >= self.unstored[0].position]
            old = [one for one in self.unstored if one.position < self._keys[0]]
            self.unstored[: len(old)] = (
                [one for one in old if any(a <= one.position <= b for a, b in kept)] if kept else []
            )
        self.position += 1

    def add_loose(self, finding: Finding) -> None:
        self.loose = [*self.loose[: _MOST_LOOSE - 1], finding]

    def take_loose(self) -> list[Finding]:
        loose, self.loose = self.loose, []
        return loose

    def keep(self) -> None:
        """For an incident that has just opened."""
        first, last = self.stretches[-1][0], self.position + self._spacing
        if self.windows and first <= self.windows[-1][1] < self.windows[-1][0] + 20 * self._spacing:
            self.windows[-1][1] = last
        else:
            self.windows.append([first, last])
        if len(self.windows) > _MOST_WINDOWS:
            self.give_up_a_window()

    def give_up_a_window(self) -> None:
        """The oldest but one: the very first often explains the rest."""
        del self.windows[min(1, len(self.windows) - 1)]
