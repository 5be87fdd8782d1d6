"""Brings any framework's host array to a form that the kernels can read, with no copy of a dense one."""

import sys
from typing import Any

import numpy as np
import numpy.typing as npt

LARGEST_OFFSET = 2**42  # of a view in its storage
_DLPACK_HOST_DEVICES = (1, 3, 11)  # the CPU, and memory pinned by CUDA or ROCm


def is_torch_tensor(array: object) -> bool:
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def has_memory(tensor: Any) -> bool:
    """A view of a storage that has been freed, as FSDP frees them, gives its offset for an address.

    There is no need to ask about an address above `LARGEST_OFFSET`.
    """
    return bool(tensor.data_ptr() > tensor.storage_offset() * tensor.element_size())


def as_numpy(array: Any) -> npt.NDArray[Any]:
    """Raises rather than wait for an accelerator."""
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
    if not tensor.is_cpu:
        raise TypeError(f"it is on {tensor.device}, not in host memory")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"a {type(tensor).__name__} does not hold its own values")
    values = tensor.detach()
    if values.layout is not torch.strided:
        values = values.to_sparse_coo().coalesce().values()  # adds up the entries that share an index, in a copy
    if values.numel() and not has_memory(values):
        raise TypeError("its storage has been freed")
    implicit_zeros = tensor.numel() - values.numel()
    values = values.resolve_conj().resolve_neg()
    if values.is_complex():
        values, implicit_zeros = torch.view_as_real(values), 2 * implicit_zeros
    elif values.is_floating_point() and values.element_size() == 1:
        values = values.float()
    return values.permute(sorted(range(values.ndim), key=values.stride, reverse=True)).contiguous(), implicit_zeros
