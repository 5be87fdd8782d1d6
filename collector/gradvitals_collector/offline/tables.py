"""Reads a log that is a table: CSV, TSV, or with semicolons."""

import csv
import itertools
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from gradvitals_collector.offline import columns
from gradvitals_collector.offline.columns import ROLES, Chosen, Row
from gradvitals_collector.offline.source import BadInputError, Source

_MOST_TITLE_LINES = 50
_ROWS_TO_TRUST = 10  # a column that is filled in the first so many rows is meant to be in all
_FIGURE_IN_TEXT = re.compile(r"[\s:=]['\"]?[-+]?(\d+\.\d|nan\b|inf\b)", re.IGNORECASE)


class Header(NamedTuple):
    lines_before: int
    delimiter: str
    names: list[str]


def find_header(head: str, chosen: Chosen) -> Header | None:
    """The first line that has a name for the loss or the norm, and under it a row of as many cells, some numbers."""
    lines = head.split("\n")
    for number, line in enumerate(lines[:_MOST_TITLE_LINES]):
        if len(line) > csv.field_size_limit() or _FIGURE_IN_TEXT.search(line) or line.lstrip().startswith(("{", "[")):
            continue
        delimiter = max(",;\t", key=lambda mark: len(_cells(line, mark)))
        names, below = _cells(line, delimiter), next((one for one in lines[number + 1 :] if one.strip(",;\t ")), "")
        given = {name.lower() for name in chosen.values() if name}
        named = any(re.search("loss|norm|step", name, re.IGNORECASE) or name.lower() in given for name in names)
        is_title = sum(map(bool, names)) < 2 and (len(names) > 1 or delimiter in below or " " in line.strip())
        if named and not is_title and re.search(r"(?i)(^|[,;\t])[\s\"]*[-+]?(\.?\d|nan|inf)|^$", below[:1000]):
            return Header(number, delimiter, names)
    return None


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def read_table(source: Source, header: Header, chosen: Chosen) -> Iterator[Row]:
    found = {role: columns.find(role, header.names, chosen) for role in ROLES}
    columns.check_found(found, chosen, header.names)
    width, skipped = len(header.names), header.lines_before + 1
    places = [width if name is None else header.names.index(name) for name in found.values()]
    lines, blanks = _Lines(itertools.islice(source.lines(), skipped, None)), _Blanks(source)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True)
    at_step, at_loss, at_norm, at_rate = places
    try:
        for cells in reader:
            line = skipped + reader.line_num
            if len(cells) != width:
                if lines.is_torn and len(cells) < width:
                    source.note_torn(line)
                    return
                if any(cells[width:]):
                    raise BadInputError(f"it has {len(cells)} cells, and the header has {width}", line)
                cells = (cells + [""] * width)[:width]
            cells.append("")
            try:
                step, loss, norm, rate = cells[at_step], cells[at_loss], cells[at_norm], cells[at_rate]
                row: Row = (
                    line,
                    int(step) if step else None,
                    float(loss) if loss else None,
                    float(norm) if norm else None,
                    float(rate) if rate else None,
                )
            except ValueError:
                if cells[0].startswith("#") or (cells[width - 1].strip() == header.names[-1] != ""):
                    continue  # the header again, after a restart, or a comment
                try:
                    row = _read_slowly([cells[place] for place in places], line, header.delimiter)
                except BadInputError:
                    if not lines.is_torn:
                        raise
                    source.note_torn(line)
                    return
            if lines.is_torn and width - 1 in places and not cells[width - 1]:
                source.note_torn(line)
                return
            yield blanks.fill(row, cells)
    except csv.Error as error:
        raise BadInputError(f"it is not valid CSV: {error}", skipped + reader.line_num) from None


def _read_slowly(cells: list[str], line: int, delimiter: str) -> Row:
    if delimiter != ",":
        with suppress(ValueError):  # decimal commas, and nothing else unusual
            loss, norm, rate = [float(cell.replace(",", ".")) if cell else None for cell in cells[1:]]
            return line, int(cells[0]) if cells[0] else None, loss, norm, rate
    pairs = zip(cells, ROLES, strict=True)
    step, loss, norm, rate = (columns.number(cell, role, line, decimal_comma=delimiter != ",") for cell, role in pairs)
    return line, step, loss, norm, rate


class _Lines:
    def __init__(self, lines: Iterator[str]) -> None:
        self._lines, self.is_torn = lines, False

    def __iter__(self) -> Iterator[str]:
        for line in self._lines:
            self.is_torn = line[-1] != "\n"
            yield line


class _Blanks:
    """pandas writes NaN as an empty cell. So do loggers for a figure that is not due, and for a row of evaluation."""

    def __init__(self, source: Source) -> None:
        self._source, self._rows, self._is_noted = source, 0, False
        self._always = [True, True]  # the loss and the norm
        self._of_training: set[int] = set()  # the cells that such rows fill

    def fill(self, row: Row, cells: list[str]) -> Row:
        line, step, loss, norm, rate = row
        if self._rows < _ROWS_TO_TRUST:
            if loss is not None or norm is not None:
                self._rows += 1
                self._always = [was and now is not None for was, now in zip(self._always, (loss, norm), strict=True)]
                self._of_training.update(i for i, cell in enumerate(cells) if cell.strip())
            return row
        lacks_loss, lacks_norm = loss is None and self._always[0], norm is None and self._always[1]
        if not (lacks_loss or lacks_norm) or not (filled := {i for i, cell in enumerate(cells) if cell.strip()}):
            return row
        if not filled <= self._of_training:
            return row
        if not self._is_noted:
            self._is_noted = True
            self._source.notes.append(
                f"an empty loss or norm in a row of training is read as NaN, first on line {line}"
            )
        return line, step, math.nan if lacks_loss else loss, math.nan if lacks_norm else norm, rate
