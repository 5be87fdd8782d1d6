"""Shares a scan between threads, within the host program's thread limit."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

_MAX_THREADS = 16  # memory bandwidth runs out before this
TORCH_GRAIN = 2**15  # torch runs an operation on more elements than this on its team of threads


def _new_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MAX_THREADS - 1, thread_name_prefix="gradvitals-scan")


def _after_fork() -> None:
    global _pool, _forked
    _pool, _forked = _new_pool(), True


_pool, _forked = _new_pool(), False
os.register_at_fork(after_in_child=_after_fork)


def thread_limit() -> int:
    """The fewer of the usable cores and torch's thread count, or OMP_NUM_THREADS where torch is not loaded."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    torch = sys.modules.get("torch")
    setting = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    host = torch.get_num_threads() if torch else int(setting) if setting.isdecimal() else cores
    return max(1, min(cores, host, _MAX_THREADS))


def run_on_own_pool(work: Callable[[], None], threads: int) -> None:
    """Runs `work` here and on helpers. Any one call must be able to do it all: a helper that is late is not awaited."""
    helpers = []
    with suppress(RuntimeError):  # the interpreter is exiting, or can start no more threads
        for _ in range(min(threads, thread_limit()) - 1):
            helpers.append(_pool.submit(work))
    work()
    for helper in helpers:
        if not helper.cancel():
            helper.result()


def run_on_torch_team(function_address: int, argument_address: int) -> bool:
    """Runs a C function on each of torch's OpenMP threads, as a torch operation would. False if that cannot be done.

    After an operation those threads spin for milliseconds, so helpers of our own would find no core free.
    """
    # An OpenMP team does not survive a fork. Asking torch for its count also applies that count to this thread.
    if _forked or sys.modules["torch"].get_num_threads() == 1 or (parallel := _torch_parallel()) is None:
        return False
    parallel(function_address, argument_address, 0, 0)
    return True


@functools.cache
def _torch_parallel() -> Any:
    torch = sys.modules["torch"]
    # Looking the symbol up through torch's own library finds the OpenMP runtime that torch is linked to.
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is None or not torch.backends.openmp.is_available():
        return None
    parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return parallel
