"""Reads a log that is JSON: one object a line, an array of objects, or Hugging Face's trainer_state.json."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from gradvitals_collector.offline import columns
from gradvitals_collector.offline.blanks import BLANK, OF_OTHER_ROWS
from gradvitals_collector.offline.columns import ROLES, Chosen, Row
from gradvitals_collector.offline.source import MAX_LINE_CHARACTERS, BadInputError, Source

Records = Iterator[tuple[int, dict[str, Any]]]  # each with its line
ARRAY_START = re.compile(r'\A\s*\[(?=\s*\{\s*")|"log_history"\s*:\s*\[')
_BETWEEN = re.compile(r"[\s,]*")
_MOST_NAMES = 10_000
_decode = json.JSONDecoder().raw_decode


def json_lines(source: Source) -> Records:
    for line, text in enumerate(source.lines(), 1):
        if not (stripped := text.strip()):
            continue
        try:
            record, end = _decode(stripped)
            problem = None if type(record) is dict and end == len(stripped) else "it is not one JSON object"
        except (ValueError, RecursionError) as error:
            problem = f"it is not valid JSON: {getattr(error, 'msg', 'it is too large or too deep')}"
        if problem is None:
            yield line, record
        elif text.endswith("\n") or line == 1:
            raise BadInputError(problem, line)
        else:
            source.note_torn(line)


def array_items(source: Source, start: int) -> Records:
    """Holds one block of the file at a time."""
    blocks = source.blocks()
    text, at, counted, line = next(blocks), start, 0, 1
    while True:
        at = _BETWEEN.match(text, at).end()  # type: ignore[union-attr]  # it matches nothing too
        line, counted = line + text.count("\n", counted, at), at
        if text.startswith("]", at):
            return
        try:
            record, at = _decode(text, at)
        except (ValueError, RecursionError) as error:
            is_cut = isinstance(error, json.JSONDecodeError) and len(text) - at < MAX_LINE_CHARACTERS
            if is_cut and (more := next(blocks, "")):
                text, at, counted = text[at:] + more, 0, 0
                continue
            if is_cut and not re.search(r"\}\s*(,\s*\{|\])", text[at:]):
                source.note_torn(line)
                return
            raise BadInputError(f"it is not valid JSON: {getattr(error, 'msg', 'it is too deep')}", line) from None
        if type(record) is not dict:
            raise BadInputError("an entry of the log is not an object", line)
        yield line, record


def read_records(records: Records, chosen: Chosen) -> Iterator[Row]:
    """A name that only one record has is a setting, or a summary such as Trainer's closing `train_loss`."""
    sample = list(itertools.islice(records, columns.SAMPLE_ROWS))
    is_nested = any(dict in map(type, record.values()) for _, record in sample)
    counts = Counter(name for _, record in sample for name in _flattened(record))
    names = dict.fromkeys(name for name, count in counts.items() if count > 1 or len(sample) < 3)
    found = {role: columns.find(role, names, chosen) for role in ROLES}
    keys: list[Any] = list(found.values())
    split = columns.find_split(names)
    names |= dict.fromkeys(counts)
    for line, record in itertools.chain(sample, records):
        if is_nested:
            record = _flattened(record)
        if None in keys and not record.keys() <= names.keys() and len(names) < _MOST_NAMES:
            names |= dict.fromkeys(record)
            found = {role: name or columns.find(role, record, chosen) for role, name in found.items()}
            keys = list(found.values())
        if split and columns.is_evaluation(record.get(split)):
            continue
        step, loss, norm, rate = figures = list(map(record.get, keys))
        if not (type(step) is int and 0 <= step < 2**53 and {type(loss), type(norm), type(rate)} <= _READY):
            step, loss, norm, rate = (columns.number(x, role, line) for x, role in zip(figures, ROLES, strict=True))
        lacks_loss, lacks_norm = loss is None and keys[1] in record, norm is None and keys[2] in record
        if (lacks_loss or lacks_norm) and not (loss is norm is None and _is_of_another_kind(record)):
            loss, norm = BLANK if lacks_loss else loss, BLANK if lacks_norm else norm
        yield line, step, loss, norm, rate
    columns.check_found(found, chosen, names)


def _is_of_another_kind(record: dict[str, Any]) -> bool:
    return any(value is not None and OF_OTHER_ROWS.search(name) for name, value in record.items())


_READY = {float, type(None)}


def _flattened(record: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in record.items():
        flat |= {f"{key}/{inner}": one for inner, one in value.items()} if type(value) is dict else {key: value}
    return flat
