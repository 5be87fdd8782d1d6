"""Steps whose figures are still on a device. Each is finished in its turn, by a later step or the sender."""

import threading
from collections import deque
from collections.abc import Callable

from gradvitals_kernels import later
from gradvitals_kernels.later import Later

_MOST_STEPS = 256  # a device's own queue holds fewer


class Backlog:
    def __init__(self) -> None:
        self._steps: deque[Later[None]] = deque()
        self._lock = threading.RLock()
        self._is_finishing = False  # a step that has left the queue

    def is_needed(self) -> bool:
        """Whether a step that ends now must wait its turn."""
        return bool((self._steps or self._is_finishing) and not self.finish_ready()) or not later.collect()

    def add(self, finish: Callable[[], None]) -> bool:
        """False if it is full. `finish` must not raise."""
        if len(self._steps) >= _MOST_STEPS:
            return False
        self._steps.append(Later(finish))
        return True

    def finish_ready(self) -> bool:
        """Returns whether none is left."""
        later.collect()
        if not self._lock.acquire(timeout=later.LOCK_PATIENCE_S):
            return False
        try:
            self._is_finishing = True
            while (steps := self._steps) and steps[0].is_ready():
                steps.popleft().get()
            return not steps
        finally:
            self._is_finishing = False
            self._lock.release()

    def give_up(self) -> int:
        """Returns how many steps were left."""
        steps, self._steps = self._steps, deque()
        return len(steps)
