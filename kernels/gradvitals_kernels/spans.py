"""Finds where arrays lie in memory, so that one compiled call can read them all."""

import ctypes
import functools
import struct
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradvitals_kernels.arrays import (
    LARGEST_OFFSET,
    flatten_array,
    flatten_tensor,
    has_memory,
    is_on_jax_devices,
    is_torch_tensor,
)
from gradvitals_kernels.formats import FORMATS, Integers
from gradvitals_kernels.interrupts import reraise_if_signalled

ADDRESS, LENGTH, CODE = range(3)
ABSENT, UNREADABLE = -1, -2  # in place of a format's code

_NAMES = [form.name for form in FORMATS]
_codes: dict[object, int] = {}  # of the NumPy and torch dtypes met so far
# NumPy's C ABI puts the data pointer right after the object header. `.ctypes.data` takes six times as long.
_DATA_POINTER_OFFSET = object.__basicsize__
_pointer_at = ctypes.c_int64.from_address


class UnsupportedArrayError(TypeError):
    """Something that is not a floating-point array that the kernels can reach."""


@dataclass(slots=True)
class Spans:
    """One dense run of memory for each array. Valid while the arrays are left alone."""

    rows: Integers  # ADDRESS, LENGTH (in elements) and CODE
    cells: list[int]  # the same numbers in one list, which is quicker to slice; those on a device too
    owners: Sequence[object]  # of each run of memory, to keep it alive
    absent: list[int]  # the positions that held None
    implicit_zeros: dict[int, int]  # of sparse arrays, by position
    errors: dict[int, str]  # why an array is UNREADABLE, by position
    remote: dict[int, Any]  # the dense tensors that are on a device, by position. In `rows` their length is 0
    jax: dict[int, Any]  # likewise
    remote_rows: Integers = field(init=False)  # those tensors' own, if there are any
    squares: list[Any] = field(default_factory=list)  # that their scan leaves on the devices, or None for each part
    is_rough: bool = False  # that scan has counted any large tensor with a non-finite value as wholly so

    @property
    def is_remote(self) -> bool:
        return bool(self.remote or self.jax)

    def give_up_on_devices(self, reason: str) -> None:
        for position in (*self.remote, *self.jax):
            self.errors[position], self.cells[3 * position + CODE] = reason, UNREADABLE
            self.implicit_zeros.pop(position, None)


def locate(arrays: Iterable[Any]) -> Spans:
    """Copies only arrays that are not dense. None is ABSENT, and nothing raises for a bad array."""
    owners = list(arrays)
    cells: list[int] = []
    spans = Spans(np.empty((len(owners), 3), np.int64), cells, owners, [], {}, {}, {}, {})
    torch: Any = sys.modules.get("torch")
    tensor_type, parameter_type = (torch.Tensor, torch.nn.Parameter) if torch else (None, None)
    for position, array in enumerate(owners):
        kind = type(array)
        try:
            if (
                (kind is tensor_type or kind is parameter_type)
                and (code := _codes.get(array.dtype)) is not None
                and (array.is_contiguous() or array.is_contiguous(memory_format=torch.channels_last))
                and not array.is_neg()
                and ((address := array.data_ptr()) > LARGEST_OFFSET or has_memory(array))
            ):
                cells += address, array.numel(), code
                if not array.is_cpu and cells[-2]:
                    spans.remote[position] = array
                continue
        except RuntimeError as error:  # a layout with no strides; asking each tensor for its layout takes longer
            reraise_if_signalled(error)
        if array is None:
            cells += 0, 0, ABSENT
            spans.absent.append(position)
        elif plain := plain_span(array):
            cells += plain
        else:
            try:
                owners[position], span, zeros = _locate_unusual(array)
            except Exception as error:  # a foreign array can raise anything
                reraise_if_signalled(error)
                spans.errors[position], span, zeros = str(error) or type(error).__name__, (0, 0, UNREADABLE), 0
            cells += span
            if zeros:
                spans.implicit_zeros[position] = zeros
            if span[LENGTH] and not getattr(owners[position], "is_cpu", True):
                spans.remote[position] = owners[position]
            elif span[CODE] >= 0 and is_on_jax_devices(owners[position]):
                spans.jax[position] = owners[position]
    _packer(len(cells)).pack_into(spans.rows, 0, *cells)  # 3x quicker than np.array
    if spans.remote or spans.jax:
        spans.remote_rows = spans.rows[list(spans.remote)]
        spans.rows[[*spans.remote, *spans.jax], LENGTH] = 0
    return spans


def plain_span(array: object) -> tuple[int, int, int] | None:
    """Of a dense NumPy array in a format that has been met before."""
    if type(array) is np.ndarray and (code := _codes.get(array.dtype)) is not None and array.flags.forc:
        return _pointer_at(id(array) + _DATA_POINTER_OFFSET).value, array.size, code
    return None


@functools.lru_cache(maxsize=16)
def _packer(cells: int) -> struct.Struct:
    return struct.Struct(f"{cells}q")


def _locate_unusual(array: Any) -> tuple[Any, tuple[int, int, int], int]:
    """The owner of the memory, the span, and the count of implicit zeros."""
    if is_torch_tensor(array):
        values, zeros = flatten_tensor(array)
        address, length = values.data_ptr(), values.numel()
    elif is_on_jax_devices(array):
        return array, (0, array.size, _code_of(np.empty(0, array.dtype).real.dtype)), 0
    else:
        values, zeros = flatten_array(array), 0
        address, length = values.ctypes.data, values.size
    return values, (address, length, _code_of(values.dtype)), zeros


def _code_of(dtype: object) -> int:
    if dtype not in _codes:
        name = str(dtype).removeprefix("torch.")
        if name not in _NAMES:
            raise TypeError(f"its dtype is {name}, not one of {', '.join(_NAMES)}")
        _codes[dtype] = _NAMES.index(name)
    return _codes[dtype]
