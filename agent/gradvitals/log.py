"""The training log, and the guard that keeps our errors out of the training loop."""

import functools
import logging
import sys
from collections import deque
from collections.abc import Callable

from gradvitals_kernels.interrupts import reraise_if_signalled
from gradvitals_protocol.text import printable

_MOST_TOPICS = 100

logger = logging.getLogger("gradvitals")
caught: deque[str] = deque(maxlen=16)  # what the guard has swallowed; the tests fail on any


class _FallbackHandler(logging.Handler):
    """Python's own last resort hides INFO, and so would hide the collector's address from most scripts."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(logger.handlers) == 1 and not logging.root.handlers:
            print(f"gradvitals: {self.format(record)}", file=sys.stderr, flush=True)


logger.addHandler(_FallbackHandler())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def say(level: int, text: str, *, traceback: bool = False) -> None:
    """A closed stream or a broken handler must not end the job."""
    try:
        logger.log(level, "%s", printable(text), exc_info=traceback)
    except Exception as error:
        reraise_if_signalled(error)


class Once:
    """Logs one warning for each topic."""

    def __init__(self) -> None:
        self._topics: set[object] = set()

    def pass_over(self, topic: object) -> None:
        self._topics.add(topic)

    def warn(self, topic: object, text: str, *, traceback: bool = False) -> None:
        if topic not in self._topics and len(self._topics) < _MOST_TOPICS:
            self._topics.add(topic)
            say(logging.WARNING, text, traceback=traceback)


_internal_errors = Once()


def swallow(function: Callable[..., object], error: Exception) -> None:
    reraise_if_signalled(error)
    name = function.__qualname__
    _internal_errors.warn((name, type(error)), f"internal error in {name}; training goes on", traceback=True)
    caught.append(repr(error))  # the error itself would keep its frames' gradients alive


def guarded[**P, R](function: Callable[P, R]) -> Callable[P, R | None]:
    @functools.wraps(function)
    def guard(*args: P.args, **kwargs: P.kwargs) -> R | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            swallow(function, error)
            return None

    return guard
