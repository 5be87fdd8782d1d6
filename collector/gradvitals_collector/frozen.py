"""State as checksummed msgpack, with everything under its name. Thawing builds only the classes listed here.

A record is rebuilt from its fields. Any other object is written as its attributes, less those in its `UNSTORED`, and
is restored into a new one. So a new field, attribute or detector starts from its default, and a detector needs no code
to be stored. Renaming or removing one changes the stored format: see `store.MIGRATIONS`.
"""

import dataclasses
import functools
import zlib
from collections import Counter, deque
from collections.abc import Callable
from enum import Enum
from typing import Any

import msgpack
import numpy as np

from gradvitals_collector.detectors.base import Finding
from gradvitals_collector.figures import Cause, Figures
from gradvitals_collector.histograms import Distribution
from gradvitals_collector.incident_log import Entry
from gradvitals_collector.intake import RankStep
from gradvitals_collector.recorder import Recorded
from gradvitals_collector.samples import Outputs
from gradvitals_kernels import Summaries, TensorSummary
from gradvitals_protocol import audit, incidents
from gradvitals_protocol import messages as m

_TYPE = None  # the key of a map that names its type. No dictionary of ours has that key
_RECORDS: tuple[Any, ...] = (
    *(Cause, Distribution, Entry, Figures, Finding, Outputs, RankStep, Recorded, Summaries, TensorSummary),
    *(audit.GradientConflict, audit.GradientState, audit.IdentityMismatch, audit.ParamIdentity),
    *(incidents.Incident, incidents.Kind, incidents.Severity),
    *(m.Clue, m.Ending, m.Facts, m.Hello, m.Layout, m.Origin, m.Outline, m.Placement, m.Sample),
)


class DamagedError(Exception):
    """What was stored cannot be read back."""


class _Attributes(dict[str, Any]):
    pass


_BUILDERS: dict[str, Callable[..., Any]] = {kind.__name__: kind for kind in _RECORDS} | {
    "object": _Attributes,
    "tuple": lambda items: tuple(items),
    "set": lambda items: set(items),
    "Counter": lambda items: Counter(items),
    "deque": lambda items, maxlen: deque(items, maxlen),
    "ndarray": lambda dtype, shape, data: np.frombuffer(bytearray(data), dtype).reshape(shape),
}


def freeze(value: object) -> bytes:
    data: bytes = msgpack.packb(value, default=lambda one: _writer(one.__class__)(one), strict_types=True)
    return zlib.crc32(data).to_bytes(4, "little") + data


def thaw(data: bytes) -> Any:
    if not isinstance(data, bytes) or zlib.crc32(body := memoryview(data)[4:]) != int.from_bytes(data[:4], "little"):
        raise DamagedError("a record does not match its checksum")
    try:
        return msgpack.unpackb(body, object_hook=_build, strict_map_key=False)
    except (ValueError, TypeError, LookupError, msgpack.UnpackException) as error:
        raise DamagedError(f"a record cannot be read ({error!r})") from None


def restore(target: object, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        if name not in vars(target):
            raise DamagedError(f"a {type(target).__name__} has no {name!r}")
        if isinstance(value, _Attributes):
            restore(getattr(target, name), value)
        else:
            setattr(target, name, value)


def _build(fields: dict[Any, Any]) -> Any:
    return _BUILDERS[fields.pop(_TYPE)](**fields) if _TYPE in fields else fields


@functools.cache
def _writer(kind: Any) -> Callable[[Any], Any]:
    name = kind.__name__
    if kind in _RECORDS and issubclass(kind, Enum):
        return lambda member: {_TYPE: name, "value": member.value}
    if kind in _RECORDS:
        is_dataclass = dataclasses.is_dataclass(kind)
        names = (
            [one.name for one in dataclasses.fields(kind)] if is_dataclass else getattr(kind, "_fields", kind.__slots__)
        )
        return lambda record: {_TYPE: name} | {one: getattr(record, one) for one in names}
    if kind in (tuple, set):
        return lambda items: {_TYPE: name, "items": list(items)}
    if kind is Counter:
        return lambda counts: {_TYPE: name, "items": dict(counts)}
    if kind is deque:
        return lambda items: {_TYPE: name, "items": list(items), "maxlen": items.maxlen}
    if kind is np.ndarray:
        return lambda array: {
            _TYPE: name,
            "dtype": array.dtype.str,
            "shape": list(array.shape),
            "data": array.tobytes(),
        }
    if issubclass(kind, np.generic):
        return lambda number: number.item()
    if dataclasses.is_dataclass(kind) or issubclass(kind, Enum | tuple | int):
        raise TypeError(f"cannot store a {name}: list it in frozen._RECORDS")
    unstored = getattr(kind, "UNSTORED", ())
    return lambda one: {_TYPE: "object"} | {key: value for key, value in vars(one).items() if key not in unstored}
