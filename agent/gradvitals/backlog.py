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
        self._is_finishing = False

    def is_needed(self) -> bool:
        """Whether a step that ends now must wait its turn."""
        return bool(self._steps and not self.finish_ready()) or not later.collect()

    def add(self, finish: Callable[[], None]) -> bool:
        """False if it is full. `finish` must not raise."""
        if len(self._steps) >= _MOST_STEPS:
            return False
        self._steps.append(Later(finish))
        return True

    def finish_ready(self) -> bool:
        """Returns whether none is left."""
        later.collect()
        with self._lock:
            if self._is_finishing:  # a signal's handler, in the middle of a step
                return False
            self._is_finishing = True
            try:
                while self._steps and self._steps[0].is_ready():
                    try:
                        self._steps[0].get()
                    finally:
                        self._steps.popleft()  # only now, or a newer step could pass it
            finally:
                self._is_finishing = False
            return not self._steps

    def give_up(self) -> int:
        """Returns how many steps were left."""
        with self._lock:
            count, self._steps = len(self._steps), deque(list(self._steps)[: self._is_finishing])
            return count
