"""The way off a device: one non-blocking copy into pinned memory, and an event that says when it has ended.

The private torch APIs that the device code needs are all here.
"""

import ctypes
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.accelerator import current_stream, device_index

from gradvitals_kernels import later
from gradvitals_kernels.devices.pieces import run_of
from gradvitals_kernels.interrupts import reraise_if_signalled
from gradvitals_kernels.later import DeviceError, Later

_NORMS_AT_ONCE = 100
_RELAXED = 2  # cudaStreamCaptureModeRelaxed
_SMALLEST_BUFFER_BYTES = 2**12
# None is ever freed: torch would record an event, in a forked child or on a stream that is in a graph's capture.
_buffers: list[Tensor] = []
_idle_buffers: defaultdict[int, list[tuple[Tensor, npt.NDArray[np.uint8]]]] = defaultdict(list)


def copy_each(places: tuple[Tensor, ...], sources: list[Tensor]) -> None:
    torch._foreach_copy_(places, sources)


def multiply_each(tensors: list[Tensor], factor: Tensor | float) -> None:
    torch._foreach_mul_(tensors, factor)


def is_capturing() -> bool:
    """Whether this thread's work is being recorded into a CUDA graph, and not run."""
    return torch.cuda._initialized and torch.cuda.is_current_stream_capturing()


@contextmanager
def unnoticed() -> Iterator[None]:
    """Hides our operations from autograd, autocast and any mode, such as that of selective checkpointing."""
    if is_capturing():
        raise DeviceError("it is being captured in a CUDA graph")
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield


@functools.cache
def widest_dtype(device: torch.device) -> torch.dtype:
    has_float64 = torch.xpu.get_device_properties(device).has_fp64 if device.type == "xpu" else device.type != "mps"
    return torch.float64 if has_float64 else torch.float32


def by_device_and_dtype(tensors: list[Tensor]) -> dict[tuple[torch.device, torch.dtype], list[Tensor]]:
    groups = defaultdict(list)
    for tensor in tensors:
        groups[tensor.device, tensor.dtype].append(tensor)
    return groups


def norm_of_each(tensors: list[Tensor], order: float, dtype: torch.dtype) -> list[Tensor]:
    """In batches, since torch gives each tensor of a call the scratch space that the largest needs."""
    batches = itertools.batched(tensors, _NORMS_AT_ONCE)
    return [norm for batch in batches for norm in torch._foreach_norm(batch, order, dtype)]


def wide_norms(tensors: list[Tensor]) -> list[list[Tensor]]:
    """In one pass, in groups. torch would take a mixed list one by one, each with a float64 copy."""
    groups = by_device_and_dtype(tensors).items()
    return [norm_of_each(group, 2, widest_dtype(device)) for (device, _), group in groups]


def on(device: torch.device) -> Any:
    """Makes it the current device: a CUDA call from a thread that has none would take memory on the first one."""
    return device_index(device.index) if device.type == "cuda" else nullcontext()


def upload(array: npt.NDArray[Any], device: torch.device) -> Tensor:
    return _pinned(array.nbytes).copy_(torch.from_numpy(array.view(np.uint8).ravel())).to(device, non_blocking=True)


def send(tensor: Tensor) -> Later[npt.NDArray[Any]]:
    """The values as they are at this point of the current stream. Call it under `unnoticed`."""
    parcel = _Parcel(tensor)
    later.expect(parcel.try_to_collect)
    return Later(parcel.open)


def send_floats(tensor: Tensor) -> Later[npt.NDArray[Any]]:
    """As `send`, for any real dtype; NumPy has no bfloat16."""
    return send(tensor if tensor.dtype is torch.float32 else tensor.to(widest_dtype(tensor.device)))


def send_number(tensor: Tensor) -> later.Soon[float]:
    with unnoticed():
        return later.when_known(lambda values: float(values.item()), send_floats(tensor))


class Basket:
    """Single numbers that are made at many moments, and sent together. Each is read on the stream that made it."""

    def __init__(self) -> None:
        self._by_stream: defaultdict[Any, dict[int, Tensor]] = defaultdict(dict)
        self._count = 0

    def add(self, numbers: Sequence[Tensor]) -> int:
        """All are on one device. Returns the place of the first."""
        first, self._count = self._count, self._count + len(numbers)
        self._by_stream[current_stream(numbers[0].device)].update(enumerate(numbers, first))
        return first

    def send(self) -> later.Soon[list[float]]:
        """In the order that they were added."""
        places: list[int] = []
        parts = []
        for stream, numbers in self._by_stream.items():
            with on(stream.device), stream, unnoticed():
                places += numbers
                parts.append(send_floats(torch.stack(list(numbers.values()))))
        return later.when_known(lambda *got: np.concatenate([[], *got])[np.argsort(places)].tolist(), *parts)


class _Parcel:
    def __init__(self, tensor: Tensor) -> None:
        self._device, self._shape, self._size = tensor.device, tensor.shape, tensor.nbytes
        self._dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
        self._values: npt.NDArray[Any] | None = None
        self._problem = ""
        self._buffer = _take_buffer(self._size)
        self._buffer[0][: self._size].copy_(
            run_of(tensor.contiguous(), 0, tensor.numel()).view(torch.uint8), non_blocking=True
        )
        self._event: Any = current_stream(self._device).record_event()

    def try_to_collect(self) -> bool:
        if (event := self._event) is not None:
            try:
                with on(self._device), _beside_any_capture(self._device):
                    if not event.query():
                        return False
                    self._event = event = None  # which frees it, on the right device
                self._values = self._buffer[1][: self._size].view(self._dtype).reshape(self._shape).copy()
                _idle_buffers[len(self._buffer[1])].append(self._buffer)
            except RuntimeError as error:  # the job meets the device's fault too, at its own next call
                reraise_if_signalled(error)
                self._event, self._problem = None, later.cause_of(error)
        return True

    def open(self) -> npt.NDArray[Any]:
        if self._values is None:
            raise DeviceError(f"{self._device} failed: {self._problem}")
        return self._values


def _pinned(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=not torch.backends.mps.is_available())


def _take_buffer(size: int) -> tuple[Tensor, npt.NDArray[np.uint8]]:
    size = max(1 << (size - 1).bit_length(), _SMALLEST_BUFFER_BYTES)
    if not _idle_buffers[size]:
        later.collect()
    try:
        return _idle_buffers[size].pop()
    except IndexError:
        with torch.inference_mode(False):  # or it could be written only in that mode
            _buffers.append(buffer := _pinned(size))
        return buffer, buffer.numpy()


@contextmanager
def _beside_any_capture(device: torch.device) -> Iterator[None]:
    """By default, to query an event on any thread ruins the CUDA graph that another thread is capturing."""
    if device.type != "cuda":
        yield
        return
    exchange, mode = _capture_mode_exchange(), ctypes.c_int(_RELAXED)
    exchange(ctypes.byref(mode))
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))


@functools.cache
def _capture_mode_exchange() -> Any:
    if torch.version.hip:
        return ctypes.PyDLL(torch._C.__file__).hipThreadExchangeStreamCaptureMode
    return ctypes.PyDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
