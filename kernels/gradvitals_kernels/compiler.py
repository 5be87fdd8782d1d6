"""Compiles kernels with numba, and caches them where a folder is writable."""

import hashlib
from collections.abc import Callable
from importlib.resources import files
from typing import Any

import numba

# numba checks only a kernel's own file for changes. A digest of the files that kernels draw on goes into each
# kernel's name, and so into the name of its cache file.
_SOURCES = b"".join((files(__package__) / name).read_bytes() for name in ("formats.py", "simd.py", "scan.py"))
_DIGEST = hashlib.sha256(_SOURCES).hexdigest()[:12]


def kernel[F: Callable[..., Any]](signature: str) -> Callable[[F], F]:
    """Compiles at once, so that no later call waits. Never `parallel=True`: it changes torch's thread count."""
    return lambda function: _compile(function, numba.njit, signature, nogil=True)


def c_function(signature: str) -> Callable[[Callable[..., Any]], Any]:
    """As `kernel`, for code that is called by its `address`."""
    return lambda function: _compile(function, numba.cfunc, signature)


def _compile(function: Callable[..., Any], decorator: Any, signature: str, **options: bool) -> Any:
    function.__qualname__ += f"_{_DIGEST}"
    try:
        return decorator(signature, cache=True, error_model="numpy", **options)(function)
    except (RuntimeError, OSError):  # no cache folder is writable, or its disk is full
        return decorator(signature, error_model="numpy", **options)(function)
