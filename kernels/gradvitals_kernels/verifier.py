"""Checks on one gradient. An index is flat, in row-major order, whatever the order in memory."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from gradvitals_kernels.arrays import as_numpy, is_torch_tensor
from gradvitals_kernels.pool import run_on_own_pool
from gradvitals_kernels.spans import plain_span
from gradvitals_kernels.summary import TensorSummary, load_kernels, summarize

Test = Callable[[npt.NDArray[np.float64]], Any]
_SEARCH_ELEMENTS = 2**16
_PIECE = 2**19  # elements, for one thread at a time


class GradientError(ValueError):
    """A gradient failed a check. `index` and `value` give the offending element, where there is one."""

    def __init__(self, message: str, index: int | None = None, value: float | None = None) -> None:
        super().__init__(message)
        self.index = index
        self.value = value


class ShapeMismatchError(GradientError):
    pass


class NonFiniteError(GradientError):
    pass


class OutlierError(GradientError):
    pass


class GradientVerifier:
    """Each method takes a NumPy array, a torch tensor, a list of numbers, or anything with DLPack."""

    @staticmethod
    def verify_shape(gradient: Any, expected_shape: Sequence[int]) -> None:
        """A flat buffer passes on its element count, and a shaped array on its shape."""
        if gradient is None:
            raise ShapeMismatchError(f"expected shape {tuple(expected_shape)}, got None")
        shape = tuple(gradient.shape if hasattr(gradient, "shape") else as_numpy(gradient).shape)
        expected = tuple(expected_shape)
        if any(size < 0 for size in expected):
            raise ValueError(f"expected_shape cannot have a negative size, got {expected}")
        if shape not in (expected, (math.prod(expected),)):
            raise ShapeMismatchError(f"expected shape {expected}, got {shape}")

    @staticmethod
    def verify_finite(gradient: Any) -> None:
        _finite_summary(gradient)

    @staticmethod
    def detect_outliers(gradient: Any, std_threshold: float) -> None:
        """Raises for the first element strictly more than `std_threshold` population deviations from the mean."""
        if not std_threshold >= 0:
            raise ValueError(f"std_threshold must be 0 or more, got {std_threshold!r}")
        summary = _finite_summary(gradient)
        # The margin keeps rounding in the mean and std from flagging an element that lies exactly on the threshold.
        std_threshold = float(std_threshold)
        limit = std_threshold * summary.std * (1 + 1e-12) + 2 * math.ulp(summary.mean)
        if summary.std == 0 or summary.abs_max + abs(summary.mean) <= limit:
            return
        if found := _first(gradient, lambda values: np.abs(values - summary.mean) > limit):
            index, value = found
            deviations = abs(value - summary.mean) / summary.std
            raise OutlierError(
                f"element {index} is {value:g}, {deviations:.3g} deviations from the mean (limit {std_threshold:g})",
                index,
                value,
            )

    @staticmethod
    def l2_norm(gradient: Any) -> float:
        return _summary(gradient).norm

    @staticmethod
    def clip_by_norm(gradient: Any, max_norm: float) -> float:
        """Scales the gradient in place if its norm is strictly above `max_norm`. Returns the norm from before."""
        if not max_norm >= 0:
            raise ValueError(f"max_norm must be 0 or more, got {max_norm!r}")
        summary, max_norm = _finite_summary(gradient), float(max_norm)
        if summary.norm > max_norm:
            factor = max_norm / summary.norm
            if max_norm > 0 and factor < 1e-30:  # too small for float32, or even for float64: go in two halves
                relative_norm = math.sqrt(summary.size) * math.hypot(
                    summary.mean / summary.abs_max, summary.std / summary.abs_max
                )
                factor = math.sqrt(max_norm / relative_norm) / math.sqrt(summary.abs_max)
                _scale(gradient, factor)
            _scale(gradient, factor)
        return summary.norm


def _summary(gradient: Any) -> TensorSummary:
    if (span := plain_span(gradient)) and span[1] <= _PIECE:
        return TensorSummary.from_row(load_kernels().scan_one(*span).tolist())
    return summarize([np.asarray(gradient, np.float64) if isinstance(gradient, list | tuple) else gradient])[0]


def _finite_summary(gradient: Any) -> TensorSummary:
    summary = _summary(gradient)
    if not summary.is_finite:
        index, value = _first(gradient, lambda values: ~np.isfinite(values)) or (None, None)
        counts = f"{summary.nan_count} NaN and {summary.inf_count} Inf in all"
        raise NonFiniteError(f"element {index} is {value} ({counts})", index, value)
    return summary


def _first(gradient: Any, test: Test) -> tuple[int, float] | None:
    if is_torch_tensor(gradient):
        torch = sys.modules["torch"]
        gradient = gradient.detach().cpu()
        if gradient.layout is not torch.strided:
            return _first_of_sparse(gradient.detach().to_sparse_coo().coalesce(), test)
        gradient = gradient.detach().resolve_conj().resolve_neg()
        gradient = torch.view_as_real(gradient) if gradient.is_complex() else gradient
        gradient = gradient.float() if gradient.element_size() <= 2 else gradient  # NumPy has no bfloat16 of its own
    array = as_numpy(gradient)
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], axis=-1)
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    for start in range(0, array.size, _SEARCH_ELEMENTS):
        with np.errstate(all="ignore"):
            values = flat[start : start + _SEARCH_ELEMENTS].astype(np.float64)
            hits = test(values)
        if hits.any():
            return start + int(hits.argmax()), float(values[hits.argmax()])
    return None


def _first_of_sparse(tensor: Any, test: Test) -> tuple[int, float] | None:
    outer = tensor.shape[: tensor.sparse_dim()]
    places = np.ravel_multi_index(tuple(as_numpy(tensor.indices())), outer)  # of the stored blocks, rising
    block = math.prod(tensor.shape[len(outer) :]) * (2 if tensor.is_complex() else 1)
    hits = []
    if found := _first(tensor.values(), test):
        hits.append((int(places[found[0] // block]) * block + found[0] % block, found[1]))
    if len(places) < math.prod(outer) and test(np.zeros(1)).any():
        hits.append((int(np.count_nonzero(places == np.arange(len(places)))) * block, 0.0))
    return min(hits, default=None)


def _scale(gradient: Any, factor: float) -> None:
    if is_torch_tensor(gradient):
        with sys.modules["torch"].no_grad():  # a detached sparse tensor would take new values of its own
            gradient.mul_(factor)
    elif isinstance(gradient, list):
        for position, item in enumerate(gradient):
            if isinstance(item, int | float | complex | np.number):
                gradient[position] = np.multiply(item, factor).item()
            else:
                _scale(item, factor)
    elif not (array := as_numpy(gradient)).flags.writeable or not np.may_share_memory(array, as_numpy(gradient)):
        raise TypeError(f"cannot clip a {type(gradient).__name__} in place: it is read-only, or has no buffer")
    elif array.size <= _PIECE or not array.flags.forc:
        _multiply(array, factor)
    else:
        values, starts = array.ravel("K"), iter(range(0, array.size, _PIECE))

        def work() -> None:
            for start in starts:
                _multiply(values[start : start + _PIECE], factor)

        run_on_own_pool(work, array.size // _PIECE)


def _multiply(array: npt.NDArray[Any], factor: float) -> None:
    # In its own precision, a 16-bit array would round the factor, or flush it to zero.
    np.multiply(array, factor, out=array, dtype=np.float32 if array.itemsize == 2 else None, casting="unsafe")
