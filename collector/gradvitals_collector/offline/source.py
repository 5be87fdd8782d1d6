"""A file that is being audited, and what can be wrong with it."""

import itertools
from collections.abc import Callable, Iterator
from typing import TextIO

MAX_LINE_CHARACTERS = 2**20
_BLOCK_CHARACTERS = 2**18


class BadInputError(Exception):
    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem if line is None else f"line {line}: {problem}")


def shown(value: object) -> str:
    return text if len(text := repr(value)) <= 60 else f"{text[:57]}..."


class Source:
    """Read once, so it may be a pipe. `on_read` is told each count of characters."""

    def __init__(self, file: TextIO, on_read: Callable[[int], None] = lambda count: None) -> None:
        self._file, self._on_read = file, on_read
        self.notes: list[str] = []  # what a person should know of how it was read
        self.head = self._read()
        if "\0" in self.head[:200]:
            raise BadInputError("it is not UTF-8 text. Unpack it, or save it again as UTF-8")
        if not self.head.strip():
            raise BadInputError("it is empty")

    def _read(self) -> str:
        self._on_read(len(block := self._file.read(_BLOCK_CHARACTERS)))
        return block

    def blocks(self) -> Iterator[str]:
        return itertools.chain([self.head], iter(self._read, ""))

    def lines(self, most_characters: int = MAX_LINE_CHARACTERS) -> Iterator[str]:
        """Each keeps its newline, so one without is the last, and may be torn."""
        rest, count = "", 0
        for block in self.blocks():
            *whole, rest = (rest + block).split("\n")
            count += len(whole)
            yield from [f"{line}\n" for line in whole]
            if len(rest) > most_characters:
                raise BadInputError(f"it is longer than the limit of {most_characters:,} characters", count + 1)
        if rest:
            yield rest

    def note_torn(self, line: int) -> None:
        self.notes.append(f"line {line} is cut short, and was left out")
