"""A frame is the msgpack array `[VERSION, [[tag, record], ...]]`, and a record is the array of its fields.

Decoding checks every field against its annotation, so the rest of the code can trust the types.
"""

import dataclasses
import functools
import itertools
import operator
import types
import typing
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from typing import Any

import msgpack

from gradvitals_protocol.limits import CHUNK_BYTES, MAX_FRAME_VALUES, MAX_PARAMETERS
from gradvitals_protocol.messages import MESSAGES, Message, Urgent

VERSION = 1
_TAGS = {kind: tag for tag, kind in enumerate(MESSAGES)}
_URGENT_END = msgpack.packb((_TAGS[Urgent], ()))


class ProtocolError(ValueError):
    """A frame or a message breaks the protocol."""


class VersionError(ProtocolError):
    pass


def encode(messages: Iterable[Message]) -> bytes:
    tagged = [(_TAGS[type(message)], message) for message in messages]
    frame: bytes = msgpack.packb((VERSION, tagged), default=_fields_of)
    return frame


def seems_urgent(frame: bytes | memoryview) -> bool:
    return bool(frame[-len(_URGENT_END) :] == _URGENT_END)


def _fields_of(record: Any) -> tuple[Any, ...]:
    return _getter(record.__class__)(record)


def decode(frame: bytes | memoryview) -> Iterator[Message | ProtocolError]:
    """Yields an error in place of each malformed message, so that its neighbours are not lost with it."""
    hook = _value_counter() if len(frame) > 2 * CHUNK_BYTES else None
    try:
        content = msgpack.unpackb(frame, list_hook=hook, max_array_len=MAX_PARAMETERS, max_map_len=0, max_ext_len=0)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        yield ProtocolError(f"not a msgpack frame ({str(error) or type(error).__name__})")
        return
    version = content[0] if type(content) is list and content else None
    if type(version) is int and version != VERSION:
        yield VersionError(f"the peer speaks protocol version {version}, and this side {VERSION}")
    elif type(version) is int and len(content) == 2 and type(content[1]) is list:
        yield from map(_decode_message, content[1])
    else:
        yield ProtocolError("not a gradvitals frame")


def _value_counter() -> Callable[[list[Any]], list[Any]]:
    count = 0

    def add(values: list[Any]) -> list[Any]:
        nonlocal count
        if (count := count + len(values) + 1) > MAX_FRAME_VALUES:
            raise ValueError(f"it holds over {MAX_FRAME_VALUES:,} values")
        return values

    return add


def _decode_message(item: Any) -> Message | ProtocolError:
    if not (type(item) is list and len(item) == 2 and type(item[0]) is int and 0 <= item[0] < len(MESSAGES)):
        return ProtocolError("a message with no known tag")
    try:
        return _record_reader(MESSAGES[item[0]])(item[1])  # type: ignore[no-any-return]
    except (TypeError, ValueError) as error:
        return ProtocolError(f"bad {MESSAGES[item[0]].__name__}: {error}")


@functools.cache
def _getter(kind: Any) -> Callable[[Any], tuple[Any, ...]]:
    names = [field.name for field in dataclasses.fields(kind)]
    if len(names) > 1:
        return operator.attrgetter(*names)
    return lambda record: tuple(getattr(record, name) for name in names)


@functools.cache
def _record_reader(kind: Any) -> Callable[[Any], Any]:
    fields = dataclasses.fields(kind)
    checks = [_check(field.type) for field in fields]
    allowed = [decoded_types for decoded_types, _ in checks]
    builders = [(position, build) for position, (_, build) in enumerate(checks) if build]

    is_kw_only = bool(fields) and fields[0].kw_only

    @functools.lru_cache(maxsize=256)
    def plan(*given: type) -> list[tuple[int, Callable[[Any], Any]]]:
        """Checks the types, of which a stream uses few combinations. Returns the builders that they call for."""
        for field, own, one in zip(fields, allowed, given, strict=False):
            if one not in own:
                raise TypeError(f"{field.name} cannot be of type {one.__name__}")
        return [(at, build) for at, build in builders if at < len(given) and given[at] is not types.NoneType]

    def read(values: Any) -> Any:
        if type(values) is not list:
            raise TypeError(f"a {kind.__name__} is not an array")
        del values[len(fields) :]  # added by a newer peer
        for position, build in plan(*map(type, values)):
            values[position] = build(values[position])
        if is_kw_only:
            return kind(**{field.name: value for field, value in zip(fields, values, strict=False)})
        return kind(*values)

    return read


def _check(annotation: Any) -> tuple[tuple[type, ...], Callable[[Any], Any] | None]:
    """The types that msgpack may give for this annotation, and what builds the value from them, if anything must."""
    if dataclasses.is_dataclass(annotation):
        return (list,), _record_reader(typing.cast(Any, annotation))
    if isinstance(annotation, type) and issubclass(annotation, Enum):
        return (str,), annotation
    if typing.get_origin(annotation) is list:
        allowed, build = _check(item := typing.get_args(annotation)[0])
        is_frozen = dataclasses.is_dataclass(item) and item.__dataclass_params__.frozen  # type: ignore[union-attr]

        def read_list(values: list[Any]) -> list[Any]:
            if values and not set(map(type, values)).issubset(allowed):
                raise TypeError(f"a list holds something other than {allowed[0].__name__}")
            if is_frozen and build:  # a layout repeats a few placements many times
                return [
                    one for value, same in itertools.groupby(values) for one in [build(value.copy())] * len(list(same))
                ]
            return [value if value is None else build(value) for value in values] if build else values

        return (list,), read_list
    if isinstance(annotation, types.UnionType):  # always `X | None`
        allowed, build = _check(typing.get_args(annotation)[0])
        return (*allowed, types.NoneType), build
    return (annotation,), None
