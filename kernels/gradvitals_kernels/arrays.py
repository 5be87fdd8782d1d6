"""Brings any framework's array to a form that the kernels can read, with no copy of a dense one."""

import math
import sys
from typing import Any

import numpy as np
import numpy.typing as npt

LARGEST_OFFSET = 2**42  # of a view in its storage
_WITHOUT_MEMORY = ("meta", "xla", "lazy")
_DLPACK_HOST_DEVICES = (1, 3, 11)  # the CPU, and memory pinned by CUDA or ROCm


def is_torch_tensor(array: object) -> bool:
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def is_on_jax_devices(array: Any) -> bool:
    """Rather than in one piece in host memory."""
    if (jax := sys.modules.get("jax")) is None or not isinstance(array, jax.Array) or _is_traced(array):
        return False
    return len(devices := array.sharding.device_set) > 1 or next(iter(devices)).platform != "cpu"


def _is_traced(array: object) -> bool:
    return "jax" in sys.modules and isinstance(array, sys.modules["jax"].core.Tracer)


def has_memory(tensor: Any) -> bool:
    """A view of a storage that has been freed, as FSDP frees them, gives its offset for an address.

    There is no need to ask about an address above `LARGEST_OFFSET`.
    """
    return bool(tensor.data_ptr() > tensor.storage_offset() * tensor.element_size())


def as_numpy(array: Any) -> npt.NDArray[Any]:
    """Raises rather than wait for an accelerator."""
    if _is_traced(array):
        raise TypeError("it is being traced. Call this outside `jit`")
    if hasattr(array, "__dlpack_device__") and not isinstance(array, np.ndarray):
        if array.__dlpack_device__()[0] not in _DLPACK_HOST_DEVICES:
            raise TypeError("it is not in host memory")
        # A tensor's `__array__` would leave its storage unable to resize for good.
        if is_torch_tensor(array) or not hasattr(array, "__array__"):
            return np.from_dlpack(array)
    return np.asarray(array)


def flatten_array(array: Any) -> npt.NDArray[Any]:
    """The values as one contiguous run, in memory order. A complex value counts as two."""
    array = as_numpy(array)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if not array.flags.forc:
        array = np.flip(array, tuple(axis for axis, stride in enumerate(array.strides) if stride < 0))
    values: npt.NDArray[Any] = array.ravel(order="K")
    return values.view(values.real.dtype) if values.dtype.kind == "c" else values


def flatten_tensor(tensor: Any) -> tuple[Any, int]:
    """As `flatten_array`, for a torch tensor; also returns how many zeros a sparse one leaves out."""
    torch = sys.modules["torch"]
    if tensor.device.type in _WITHOUT_MEMORY:
        raise TypeError(f"it is on {tensor.device}, which has no memory to read")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"a {type(tensor).__name__} does not hold its own values")
    values = tensor.detach()
    if values.layout is not torch.strided:
        values = values.to_sparse_coo()  # whose entries that share an index are then added up, in a copy
        values = values.coalesce().values() if values.is_cpu else _sums_by_index(values)
    if values.numel() and not has_memory(values):
        raise TypeError("its storage has been freed")
    implicit_zeros = tensor.numel() - values.numel()
    values = values.resolve_conj().resolve_neg()
    if values.is_complex():
        values, implicit_zeros = torch.view_as_real(values), 2 * implicit_zeros
    elif values.is_floating_point() and values.element_size() == 1:
        values = values.float()
    return values.permute(sorted(range(values.ndim), key=values.stride, reverse=True)).contiguous(), implicit_zeros


def _sums_by_index(sparse: Any) -> Any:
    """With zeros after them. `coalesce` would wait for the device, to learn how many there are."""
    indices, values, shape = sparse._indices(), sparse._values(), sparse.shape[: sparse.sparse_dim()]
    places, order = sum(index * math.prod(shape[i + 1 :]) for i, index in enumerate(indices)).sort()  # type: ignore[union-attr]
    rows = (places != places.roll(1)).cumsum(0)
    sums = values.new_zeros(min(len(values), math.prod(shape)), *values.shape[1:])
    return sums.index_add_(0, rows - rows[:1], values[order])
