"""Keeps one peer's message from taking other runs down, whatever it sets off."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from gradvitals_collector.live import RefusedError
from gradvitals_protocol.codec import ProtocolError
from gradvitals_protocol.limits import MAX_NAME_BYTES
from gradvitals_protocol.text import printable

_MOST_COMPLAINTS = 100
_log = logging.getLogger(__name__)


class Rejections:
    def __init__(self) -> None:
        self.count = 0
        self._complaints: set[str] = set()

    def add(self, error: Exception) -> None:
        """Counts a bad message, and logs each kind of complaint once."""
        self.count += 1
        text = printable(str(error)[:MAX_NAME_BYTES])
        kind = "".join(c for c in text if not c.isdigit())
        if kind not in self._complaints and len(self._complaints) < _MOST_COMPLAINTS:
            self._complaints.add(kind)
            expected = isinstance(error, ProtocolError | RefusedError)
            _log.warning("rejected a message: %s (repeats are only counted)", text, exc_info=not expected)

    @contextmanager
    def isolated(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.add(error)
