"""Settings of the collector's whole process, which thousands of peers need."""

import ctypes
import gc
import resource
from contextlib import suppress

_MOST_FILES = 2**20
_M_ARENA_MAX = -8


def raise_file_limit() -> int:
    """Each peer takes a file descriptor. At the limit libzmq spins, and nothing else can open a file."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard % 2**63, _MOST_FILES)), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def tune_memory() -> None:
    """Call it before ZeroMQ starts its threads."""
    gc.freeze()  # or each full collection would walk numba's half a million objects
    gc.set_threshold(20_000)
    with suppress(AttributeError):  # glibc would keep what a burst of frames took in a pool that only ZeroMQ can use
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
