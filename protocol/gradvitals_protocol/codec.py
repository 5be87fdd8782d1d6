"""A frame is the msgpack array `[VERSION, [[tag, record], ...]]`, and a record is the array of its fields.

Decoding checks every field against its annotation, so the rest of the code can trust the types.
"""

import dataclasses
import functools
import operator
import types
import typing
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from typing import Any

import msgpack

from gradvitals_protocol.limits import CHUNK_BYTES, MAX_FRAME_VALUES, MAX_PARAMETERS
from gradvitals_protocol.messages import MESSAGES, Message

VERSION = 1
_TAGS = {kind: tag for tag, kind in enumerate(MESSAGES)}


class ProtocolError(ValueError):
    """A frame or a message breaks the protocol."""


class VersionError(ProtocolError):
    pass


def encode(messages: Iterable[Message]) -> bytes:
    tagged = [(_TAGS[type(message)], message) for message in messages]
    frame: bytes = msgpack.packb((VERSION, tagged), default=_fields_of)
    return frame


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
    match content:
        case [int(version), list(tagged)] if version == VERSION:
            yield from map(_decode_message, tagged)
        case [int(version), *_] if version != VERSION:
            yield VersionError(f"the peer speaks protocol version {version}, and this side {VERSION}")
        case _:
            yield ProtocolError("not a gradvitals frame")


def _value_counter() -> Callable[[list[Any]], list[Any]]:
    count = 0

    def add(values: list[Any]) -> list[Any]:
        nonlocal count
        if (count := count + len(values) + 1) > MAX_FRAME_VALUES:
            raise ValueError(f"it holds over {MAX_FRAME_VALUES:,} values")
        return values

    return add


def _decode_message(item: object) -> Message | ProtocolError:
    match item:
        case [int(tag), fields] if 0 <= tag < len(MESSAGES):
            try:
                return typing.cast(Message, _record_reader(MESSAGES[tag])(fields))
            except (TypeError, ValueError) as error:
                return ProtocolError(f"bad {MESSAGES[tag].__name__}: {error}")
    return ProtocolError("a message with no known tag")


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

    def read(values: Any) -> Any:
        if type(values) is not list:
            raise TypeError(f"a {kind.__name__} is not an array")
        del values[len(fields) :]  # added by a newer peer
        if not all(map(operator.contains, allowed, map(type, values))):
            wrong = next(i for i, value in enumerate(values) if type(value) not in allowed[i])
            raise TypeError(f"{fields[wrong].name} cannot be of type {type(values[wrong]).__name__}")
        for position, build in builders:
            if position < len(values):
                values[position] = build(values[position])
        if fields and fields[0].kw_only:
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
        allowed, build = _check(typing.get_args(annotation)[0])

        def read_list(values: list[Any]) -> list[Any]:
            if not set(map(type, values)).issubset(allowed):
                raise TypeError(f"a list holds something other than {allowed[0].__name__}")
            return list(map(build, values)) if build else values

        return (list,), read_list
    if isinstance(annotation, types.UnionType):  # always `X | None`
        allowed, build = _check(typing.get_args(annotation)[0])
        return (*allowed, types.NoneType), build and (lambda value: None if value is None else build(value))
    return (annotation,), None
