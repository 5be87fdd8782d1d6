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

from gradvitals_protocol.limits import MAX_PARAMETERS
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
    try:
        content = msgpack.unpackb(frame, max_array_len=MAX_PARAMETERS, max_map_len=0, max_ext_len=0)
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


def _decode_message(item: object) -> Message | ProtocolError:
    match item:
        case [int(tag), fields] if 0 <= tag < len(MESSAGES):
            try:
                return typing.cast(Message, _reader(MESSAGES[tag])(fields))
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
def _reader(annotation: Any) -> Callable[[Any], Any]:
    """A function that checks a decoded value against the annotation, and builds it."""
    if dataclasses.is_dataclass(annotation):
        readers = [(field.name, _reader(typing.cast(Any, field.type))) for field in dataclasses.fields(annotation)]
        build, as_list = typing.cast(Any, annotation), _reader(list)
        return lambda values: build(
            **{name: read(v) for (name, read), v in zip(readers, as_list(values), strict=False)}
        )
    if typing.get_origin(annotation) is list:
        read_item, as_list = _reader(typing.get_args(annotation)[0]), _reader(list)
        return lambda values: list(map(read_item, as_list(values)))
    if isinstance(annotation, type) and issubclass(annotation, Enum):
        return annotation
    allowed = typing.get_args(annotation) if isinstance(annotation, types.UnionType) else (annotation,)

    def read(value: Any) -> Any:
        if type(value) not in allowed:
            raise TypeError(f"expected {allowed[0].__name__}, got {type(value).__name__}")
        return value

    return read
