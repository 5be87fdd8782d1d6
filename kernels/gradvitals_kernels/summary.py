"""`summarize`, and the mergeable summaries that it returns."""

import functools
import importlib
import math
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from gradvitals_kernels.arrays import is_torch_tensor
from gradvitals_kernels.formats import (
    ABS_MAX,
    COLUMNS,
    COUNT,
    INFS,
    MEAN,
    NANS,
    NORM,
    STD,
    SUM_COLUMNS,
    ZEROS,
    Integers,
    Table,
)
from gradvitals_kernels.interrupts import reraise_if_signalled
from gradvitals_kernels.later import Soon, cause_of, wait_for, when_known
from gradvitals_kernels.pool import TORCH_GRAIN, run_on_own_pool, run_on_torch_team
from gradvitals_kernels.spans import LENGTH, Spans, UnsupportedArrayError, locate

KERNEL_VARIABLE = "GRADVITALS_DEVICE_KERNEL"
_BYTES_PER_THREAD = 2**20  # less is read before a helper has woken


@functools.cache
def load_kernels() -> ModuleType:
    """Compiles the kernels or loads them from the cache. Call it early to keep that wait out of the first scan."""
    from gradvitals_kernels import scan

    scan.standout(np.zeros((0, COLUMNS)))  # numba imports more on the first call that passes an array
    return scan


@functools.cache
def load_devices() -> Any:
    """The package that reads tensors on an accelerator. It imports torch."""
    importlib.import_module("gradvitals_kernels.devices.sampling")
    return importlib.import_module("gradvitals_kernels.devices")


@functools.cache
def load_jax_arrays() -> ModuleType:
    return importlib.import_module("gradvitals_kernels.jax_arrays")


def prepare_devices(tensors: Iterable[Any]) -> None:
    """Readies the Triton kernel, if it is asked for. That waits for the compiler, and for these tensors' devices."""
    if (name := os.environ.get(KERNEL_VARIABLE) or "portable") not in ("portable", "triton"):
        raise ValueError(f"{KERNEL_VARIABLE} must be 'portable' or 'triton', got {name!r}")
    if name == "triton" and "torch" in sys.modules:
        load_devices().scans.prepare_fused(tensors)


class TensorSummary(NamedTuple):
    """`mean`, `std` (population) and `abs_max` cover the finite values, and are NaN if there are only others."""

    size: int
    norm: float  # NaN if any value is NaN, else infinite if any value is
    mean: float
    std: float
    abs_max: float
    zero_count: int
    nan_count: int
    inf_count: int

    @classmethod
    def from_row(cls, row: Sequence[float]) -> "TensorSummary":
        size, nans, infs = int(row[COUNT]), int(row[NANS]), int(row[INFS])
        norm = math.nan if nans else math.inf if infs else row[NORM]
        moments = (math.nan,) * 3 if 0 < size == nans + infs else (row[MEAN], row[STD], row[ABS_MAX])
        return cls(size, norm, *moments, int(row[ZEROS]), nans, infs)

    @property
    def is_finite(self) -> bool:
        return not (self.nan_count or self.inf_count)


class Summaries:
    """A `TensorSummary` for each array, held as one table with the columns of `formats`."""

    __slots__ = ("table",)

    def __init__(self, table: Table) -> None:
        self.table = table

    @classmethod
    def from_bytes(cls, data: bytes) -> "Summaries":
        """The inverse of `table.tobytes()`, read-only. Checks its input, which may come from a peer."""
        table = np.frombuffer(data).reshape(-1, COLUMNS)
        if not load_kernels().is_plausible(table):
            raise ValueError("the table holds figures that no array has")
        return cls(table)

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> TensorSummary:
        return TensorSummary.from_row(self.table[index].tolist())

    def __iter__(self) -> Iterator[TensorSummary]:
        return map(TensorSummary.from_row, self.table.tolist())

    def __repr__(self) -> str:
        return f"Summaries({list(self)})"

    def total(self) -> TensorSummary:
        """The summary of all the arrays as one; its norm is the global norm."""
        return TensorSummary.from_row(_merged(self.table).tolist())

    def merge_by(self, groups: Integers, count: int) -> "Summaries":
        """`count` summaries, of which number i merges the rows whose entry in `groups` is i."""
        order = np.argsort(groups, kind="stable")
        bounds = np.searchsorted(groups[order], np.arange(count + 1))
        return Summaries(load_kernels().merge_groups(self.table[order], bounds))

    def divided_by(self, scale: float) -> "Summaries":
        """The summaries of the arrays divided by a positive number, such as a loss scale."""
        table = self.table.copy()
        table[:, [MEAN, STD, NORM, ABS_MAX]] /= scale
        return Summaries(table)


def summarize(arrays: Iterable[Any]) -> Summaries:
    """Reads each array once, in place, for its norm, mean, std, abs max, and counts of zeros, NaN and Inf.

    Takes NumPy arrays, torch tensors and anything with DLPack. For one of torch or JAX on an accelerator, it waits.
    """
    if hasattr(arrays, "shape") or hasattr(arrays, "keys"):
        raise UnsupportedArrayError(f"summarize takes a list of arrays, not one {type(arrays).__name__}")
    spans = locate(arrays)
    if spans.remote:
        prepare_devices(spans.remote.values())
    summaries = summarize_spans(spans, exact=True)
    if spans.absent or spans.errors:
        position = min([*spans.absent, *spans.errors])
        raise UnsupportedArrayError(f"cannot read array {position}: {spans.errors.get(position, 'it is None')}")
    return wait_for(summaries)


def summarize_spans(spans: Spans, *, exact: bool = False) -> Soon[Summaries]:
    """An absent or unreadable array gets the row of an empty one. If a device fails, its arrays become unreadable."""
    remote = _scan_on_devices(spans, exact) if spans.is_remote else []  # first, so that they work while the host does
    table = _scan_on_host(spans)
    if not (remote or spans.implicit_zeros):
        return Summaries(table)
    return when_known(_completed, table, spans.implicit_zeros, *remote)


def norm_on_host(spans: Spans) -> float:
    """Of the arrays that are not on a device."""
    return Summaries(_scan_on_host(spans)).total().norm if spans.rows[:, LENGTH].any() else 0.0


def _scan_on_host(spans: Spans) -> Any:
    scan = load_kernels()
    table = scan.scan_alone(spans.rows, 2 * _BYTES_PER_THREAD)
    return _scan_on_threads(spans, scan) if table is None else table


def summaries_from_sums(owners: Integers, counts: Integers, size: int, *tables: Table) -> Summaries:
    """From the devices' sums for pieces of these lengths, each of which is part of the array that its owner numbers."""
    sums = np.concatenate([np.empty((0, SUM_COLUMNS)), *tables])
    return Summaries(load_kernels().finish_pieces(sums, counts)).merge_by(owners, size)


def _scan_on_devices(spans: Spans, exact: bool) -> list[Soon[Summaries]]:
    try:
        found = [load_devices().scans.scan(spans, exact=exact)] if spans.remote else []
        return [*found, load_jax_arrays().scan(spans.jax, len(spans.rows))] if spans.jax else found
    except Exception as error:  # such as running out of memory
        reraise_if_signalled(error)
        spans.give_up_on_devices(cause_of(error))
        return []


def _completed(table: Table, implicit_zeros: dict[int, int], *remote: Summaries) -> Summaries:
    for part in remote:
        table += part.table  # each row is empty in all but one
    for position, count in implicit_zeros.items():
        parts = np.zeros((2, COLUMNS))
        parts[0], parts[1, [COUNT, ZEROS]] = table[position], count
        table[position] = _merged(parts)
    return Summaries(table)


def _merged(rows: Table) -> Table:
    row: Table = load_kernels().merge_groups(rows, _bounds(len(rows)))[0]
    return row


@functools.lru_cache(maxsize=16)
def _bounds(rows: int) -> Integers:
    return np.array([0, rows], np.int64)


def _scan_on_threads(spans: Spans, scan: ModuleType) -> Any:
    bounds, job = np.empty(len(spans.rows) + 1, np.int64), np.empty(scan.JOB_FIELDS, np.int64)
    threads = scan.plan_pieces(spans.rows, bounds) // _BYTES_PER_THREAD
    pieces = np.empty((bounds[-1], COLUMNS))
    job_address = scan.describe_job(spans.rows, bounds, pieces, job)

    # The default keeps the memory alive, even if an interrupt takes the caller away from a busy helper.
    def work(_memory: object = (spans, bounds, pieces, job)) -> None:
        scan.scan_job.ctypes(job_address)

    if not (_suits_torch_team(spans) and run_on_torch_team(scan.scan_job.address, job_address)):
        run_on_own_pool(work, threads)
    return scan.merge_groups(pieces, bounds)


def _suits_torch_team(spans: Spans) -> bool:
    """Only where torch would use its team too: a team that we started would hang the program's forked children."""
    largest = int(spans.rows[:, LENGTH].argmax())
    return bool(spans.rows[largest, LENGTH] > TORCH_GRAIN) and is_torch_tensor(spans.owners[largest])
