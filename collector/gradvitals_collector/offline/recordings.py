"""Replays what `gradvitals export` wrote, through the live run's detectors."""

import base64
import dataclasses
import json
import re
import types
import typing
from enum import Enum
from typing import Any

import numpy as np

from gradvitals_collector.alignment import Mask
from gradvitals_collector.detectors.base import Finding
from gradvitals_collector.figures import States
from gradvitals_collector.frozen import DamagedError
from gradvitals_collector.gather import Gatherer
from gradvitals_collector.offline.source import BadInputError, Source, shown
from gradvitals_collector.recorder import Recorded
from gradvitals_collector.recording import FORMAT, VERSION
from gradvitals_collector.run import Run
from gradvitals_kernels import Summaries
from gradvitals_kernels.activations import Activation
from gradvitals_kernels.formats import COLUMNS, Table
from gradvitals_protocol.incidents import Incident
from gradvitals_protocol.text import check_run_name, counted, printable

_MOST_CHARACTERS = 2**28  # in a line: a step of the largest model that the limits allow
_MARK = re.compile(rf'"format"\s*:\s*"{FORMAT}"')
_ARRAYS = {Mask: (bool, ()), States: (np.int8, ()), Table: (float, (len(Activation._fields),))}


def is_recording(head: str) -> bool:
    return bool(_MARK.search(head))


class Replay:
    """`recorded` is what the collector said of the whole run, of which only stretches can be replayed."""

    def __init__(self, source: Source, make_run: typing.Callable[[str], Run]) -> None:
        self._source, self._make_run = source, make_run
        self._next = self._attempt = -1
        self._layout: dict[str, Any] = {}
        lines = ((n, line) for n, line in enumerate(source.lines(_MOST_CHARACTERS), 1) if line.strip())
        is_whole = False
        for index, (number, line) in enumerate(lines):
            try:
                if is_whole:
                    raise ValueError("it goes on after the recording's end")
                is_whole = self._take(json.loads(line), is_first=not index)
            except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError, DamagedError) as error:
                if index and not line.endswith("\n") and isinstance(error, json.JSONDecodeError):
                    source.note_torn(number)
                    break
                problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
                raise BadInputError(f"this is no line of a recording: {problem}", number) from None
        if not is_whole:
            source.notes.append("the recording is cut short")
        total, replayed = self.recorded["steps"], self.run.counts["steps"]
        if replayed < total:
            source.notes.append(
                f"it holds {replayed:,} of the run's {counted(total, 'step')}: the latest, and those around incidents"
            )

    def _take(self, line: Any, *, is_first: bool) -> bool:
        if is_first:
            if _read(int, line["version"]) > VERSION:
                raise BadInputError(f"it has format version {line['version']}, and this release reads up to {VERSION}")
            self.recorded: dict[str, Any] = line["report"]
            self.recorded["steps"], self.run = (
                _read(int, self.recorded["steps"]),
                self._make_run(check_run_name(self.recorded["run"])),
            )
            self.incidents = [(_read(Incident, one), one["histogram"]) for one in self.recorded["incidents"]]
            return False
        if "end" in line:
            self._report(_read(list[Finding], line["earlier"]))
            return True
        figures = dict(line["figures"])
        self._layout |= {key: figures[key] for key in ("names", "is_matrix") if key in figures}
        self._apply(_read(Recorded, line | {"figures": self._layout | figures}))
        return False

    def _apply(self, step: Recorded) -> None:
        run, figures, outputs = self.run, step.figures, step.outputs
        masks = figures.is_matrix, figures.unobserved, figures.unknown
        columns: tuple[Any, ...] = figures.names, figures.states, figures.summaries, *masks
        of_outputs: tuple[Any, ...] = (
            (outputs.names, outputs.functions, outputs.feeds_a_layer, outputs.table) if outputs else ()
        )
        if len(set(map(len, columns))) > 1 or len(set(map(len, of_outputs))) > 1:
            raise ValueError("its lists differ in length")
        self._report(step.earlier)
        run.log.report_timed((), 0, 0.0)
        if (step.position, step.attempt) != (self._next, self._attempt):
            if step.baselines is None:  # the steps before it went down with the collector
                return
            if step.attempt != self._attempt:
                run.begin_attempt(Gatherer(1))
            run.resume(step.baselines)
        if run.last is not None and figures.names == run.last.names:
            figures.names = run.last.names
        run.apply(figures, 0.0, replayed=step)
        run.recorder.unstored.clear()
        self._next, self._attempt = step.position + 1, step.attempt

    def _report(self, findings: list[Finding]) -> None:
        for finding in findings:
            self.run.log.report(finding, finding.step, 0.0)


def _read(kind: Any, value: Any) -> Any:
    """Builds what the annotation names from JSON, or raises."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind in _ARRAYS or kind is Summaries:
        dtype, row = _ARRAYS.get(kind, (float, (COLUMNS,)))
        array = np.array(_read(list, value), dtype).reshape(len(value), *row)
        return Summaries.from_bytes(array.tobytes()) if kind is Summaries else array
    if origin is types.UnionType:
        return value if type(value) in arguments and type(value) not in (str, float) else _read(arguments[0], value)
    if origin in (list, tuple):
        return origin(_read(arguments[0], item) for item in _read(list, value))
    if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"):
        fields = kind.__annotations__.items()
        return kind(**{name: _read(one, value[name]) for name, one in fields if name in _read(dict, value)})
    if kind is float and (type(value) in (int, float) or value in ("NaN", "Infinity", "-Infinity")):
        return float(value)
    if kind is bytes or issubclass(kind, Enum):
        return base64.b64decode(value, validate=True) if kind is bytes else kind(value)
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, got {shown(value)}")
    return printable(value) if kind is str else value
