"""Reads a log that is a table: CSV, TSV, or with semicolons."""

import csv
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from gradvitals_collector.offline import columns
from gradvitals_collector.offline.blanks import BLANK, OF_OTHER_ROWS
from gradvitals_collector.offline.columns import ROLES, Chosen, Row
from gradvitals_collector.offline.source import BadInputError, Source

_MOST_TITLE_LINES = 50
_FIGURE_IN_TEXT = re.compile(r"[\s:=]['\"]?[-+]?(\d+\.\d|nan\b|inf\b)", re.IGNORECASE)


class Header(NamedTuple):
    lines_before: int
    delimiter: str
    names: list[str]


def find_header(head: str, chosen: Chosen) -> Header | None:
    """The first line that names a step, a loss or a norm, and has a number, or nothing, on the row under it."""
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


def long_form_records(source: Source, header: Header) -> Iterator[tuple[int, dict[str, str]]] | None:
    """For a table with a row for each figure, and its name in a column, as MLflow writes."""
    names = [name.lower() for name in header.names]
    key = next((name for name in ("key", "metric", "tag") if name in names), None)
    if key is None or "value" not in names or "step" not in names:
        return None
    lines = itertools.islice(enumerate(source.lines(), 1), header.lines_before + 1, None)
    rows = ((line, dict(zip(names, _cells(text[:10_000], header.delimiter), strict=False))) for line, text in lines)
    return ((line, {"step": row["step"], row[key]: row["value"]}) for line, row in rows if len(row) == len(set(names)))


def read_table(source: Source, header: Header, chosen: Chosen) -> Iterator[Row]:
    found = {role: columns.find(role, header.names, chosen) for role in ROLES}
    columns.check_found(found, chosen, header.names)
    width, skipped = len(header.names), header.lines_before + 1
    places = [width if name is None else header.names.index(name) for name in found.values()]
    others = [i for i, name in enumerate(header.names) if i not in places and OF_OTHER_ROWS.search(name)]
    at_split = width if (split := columns.find_split(header.names)) is None else header.names.index(split)
    lines = _Lines(itertools.islice(source.lines(), skipped, None))
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True)
    (at_step, at_loss, at_norm, at_rate), is_first = places, True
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
            if cells[at_split] and columns.is_evaluation(cells[at_split]):
                continue
            if is_first and (row[2] is not None or row[3] is not None):
                is_first, others = False, others + [i for i in range(width) if not cells[i] and i not in places]
            if row[2] is None or row[3] is None:
                is_blank = row[2] is row[3] is None
                if not is_blank or (any(cells) and not any(cells[i].strip() for i in others)):
                    figures = [
                        BLANK if x is None and at < width else x for x, at in zip(row[2:4], places[1:3], strict=True)
                    ]
                    row = line, row[1], figures[0], figures[1], row[4]
            yield row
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
