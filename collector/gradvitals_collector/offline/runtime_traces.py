"""Reads and checks a runtime trace in the format of the candle-graph crate, as one JSON document or as JSON Lines."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gradvitals_collector.offline.records import json_lines
from gradvitals_collector.offline.source import BadInputError, Source, shown
from gradvitals_protocol.audit import GradientState

MAX_DOCUMENT_CHARACTERS = 2**28
_SCHEMAS = [f"candle-graph/runtime/{version}" for version in (1, 2, 3)]
_LISTS = {
    "tensor": "tensors",
    "operation": "operations",
    "gradient": "gradients",
    "value": "values",
    "edge_timing": "edge_timings",
}
_MARK = re.compile(
    r'"schema"\s*:\s*"candle-graph|"entrypoint"\s*:|"kind"\s*:\s*"(?:meta|tensor|operation|gradient|value|edge_timing)"'
)
Record = dict[str, Any]


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**64


_TYPES: dict[str, Callable[[Any], bool]] = {
    "a string": lambda value: type(value) is str,
    "a whole number": _is_count,
    "a number": lambda value: type(value) is float or (type(value) is int and abs(value) < 2**1023),
    "true or false": lambda value: type(value) is bool,
    "a list of strings": lambda value: type(value) is list and all(type(one) is str for one in value),
    "a list of whole numbers": lambda value: type(value) is list and all(map(_is_count, value)),
}
# For each kind of record and each type, its fields. Those with a question mark may be absent or null.
_FIELDS = {
    "meta": {
        "a string": "entrypoint profile analysis_id? build_id? phase?",
        "a list of strings": "cargo_features? cfg?",
    },
    "tensor": {
        "a string": "event_id static_id? source? dtype device storage_id?",
        "a whole number": "step?",
        "a list of whole numbers": "shape",
        "true or false": "contiguous requires_grad",
    },
    "operation": {
        "a string": "event_id op static_id? source? output?",
        "a whole number": "step? duration_ns?",
        "a list of strings": "inputs?",
    },
    "gradient": {"a string": "event_id root key state", "a whole number": "step?", "a number": "norm?"},
    "value": {
        "a string": "event_id static_id? source?",
        "a whole number": "step? nonfinite_count? saturated_count?",
        "a number": "min max abs_max",
    },
    "edge_timing": {"a string": "event_id from_static_id to_static_id", "a whole number": "duration_ns step?"},
}
_CHECKS = {
    kind: [(name.rstrip("?"), name.endswith("?"), wanted) for wanted, names in types.items() for name in names.split()]
    for kind, types in _FIELDS.items()
}
_NORM_FITS: dict[str, Callable[[float], bool]] = {
    GradientState.MISSING: lambda norm: False,
    GradientState.ZERO: lambda norm: norm == 0,
    GradientState.PRESENT: lambda norm: 0 < norm < math.inf,
    GradientState.NON_FINITE: lambda norm: not math.isfinite(norm),
}


@dataclass
class RuntimeTrace:
    """Operations and timings are checked, and not kept."""

    run: Record | None = None
    tensors: list[Record] = field(default_factory=list)
    gradients: list[Record] = field(default_factory=list)
    values: list[Record] = field(default_factory=list)
    ids: set[str] = field(default_factory=set)

    def add(self, kind: str, record: Any, line: int | None) -> None:
        if type(record) is not dict:
            raise BadInputError(f"a {kind} record is {shown(record)}, not an object", line)
        title = f"the {kind} record {shown(record['event_id'])}" if "event_id" in record else f"a {kind} record"
        for name, optional, wanted in _CHECKS[kind]:
            if (value := record.get(name)) is None and not optional:
                raise BadInputError(f"{title} has no {name}", line)
            if value is not None and not _TYPES[wanted](value):
                raise BadInputError(f"in {title}, {name} must be {wanted}, got {shown(value)}", line)
        if kind == "meta":
            if self.run is not None:
                raise BadInputError("it is a second meta record", line)
            self.run = record
            return
        if not (event_id := record["event_id"]) or event_id in self.ids:
            raise BadInputError(
                f"duplicate event_id {shown(event_id)}" if event_id else f"a {kind} record has an empty event_id", line
            )
        self.ids.add(event_id)
        if kind == "gradient":
            state, norm = record["state"], record.get("norm")
            if state not in _NORM_FITS:
                raise BadInputError(f"{title} has the state {shown(state)}, not one of {', '.join(_NORM_FITS)}", line)
            if norm is not None and not _NORM_FITS[state](norm):
                why = "a norm cannot be negative" if norm < 0 else f"that contradicts its state, {state}"
                raise BadInputError(f"{title} has the norm {norm}, and {why}", line)
        if kind in ("tensor", "gradient", "value"):
            getattr(self, _LISTS[kind]).append(record)


def is_runtime_trace(head: str) -> bool:
    """A training log may use one of these keys too, but has a loss as well."""
    return _MARK.search(head) is not None and ("candle-graph" in head or not re.search(r'(?i)loss[^"]*"\s*:', head))


def read_runtime_trace(source: Source) -> RuntimeTrace:
    trace = RuntimeTrace()
    if not re.match(r'\s*\{[^\[{\n]*"kind"\s*:|\s*\{.*"kind".*\}[ \t]*\n\s*\{', source.head):
        _read_document(source, trace)
        return trace
    for line, record in json_lines(source):
        if type(kind := record.get("kind")) is not str or kind not in _CHECKS:
            raise BadInputError(f"its kind is {shown(kind)}, not one of {', '.join(_CHECKS)}", line)
        if kind == "meta":
            _check_schema(record, line)
        trace.add(kind, record, line)
    if trace.run is None:
        raise BadInputError("the runtime trace has no meta record")
    return trace


def _read_document(source: Source, trace: RuntimeTrace) -> None:
    blocks, size = [], 0
    for block in source.blocks():
        blocks.append(block)
        if (size := size + len(block)) > MAX_DOCUMENT_CHARACTERS:
            raise BadInputError("a runtime trace in one document is limited to 256 MiB. Write it as JSON Lines")
    try:
        document = json.loads("".join(blocks))
    except (ValueError, RecursionError) as error:
        problem = getattr(error, "msg", "it is too large or too deep")
        raise BadInputError(f"it is not valid JSON: {problem}", getattr(error, "lineno", None)) from None
    if type(document) is not dict:
        raise BadInputError("a runtime trace is one JSON object, or JSON Lines")
    _check_schema(document, None)
    if "run" not in document and "kind" not in document:
        raise BadInputError("the runtime trace has no run")
    trace.add("meta", document.get("run", document), None)
    for kind, name in _LISTS.items():
        if type(items := document.get(name, [])) is not list:
            raise BadInputError(f"{name} must be a list, got {shown(items)}")
        for record in items:
            trace.add(kind, record, None)


def _check_schema(record: Record, line: int | None) -> None:
    if record.get("schema") not in _SCHEMAS:
        raise BadInputError(f"the schema is {shown(record.get('schema'))}, not one of {', '.join(_SCHEMAS)}", line)
