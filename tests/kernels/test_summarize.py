import math
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from gradvitals_kernels import Summaries, UnsupportedArrayError, summarize
from gradvitals_kernels.packing import PackedReader, pack
from gradvitals_kernels.spans import CODE, LENGTH, locate
from reference import DTYPES, assert_close, hard_array


def check(array, values=None):
    assert_close(summarize([array])[0]._asdict(), array if values is None else values)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("seed", range(5))
def test_hard_arrays_agree_with_float64(dtype, seed):
    random = np.random.default_rng(seed)
    arrays = [hard_array(random, dtype) for _ in range(60)]
    for summary, array in zip(summarize(arrays), arrays, strict=True):
        assert_close(summary._asdict(), array)


@pytest.mark.parametrize(
    ("dtype", "size"), [("f4", 1e20), ("f4", 1e-30), ("f4", 1e-45), ("f8", 1e300), ("f8", 1e-300), ("bfloat16", 1e37)]
)
def test_extremes_neither_overflow_nor_vanish(dtype, size):
    array = (np.tile([3.0, -4.0], 5000) * size).astype(dtype)
    assert 0 < summarize([array])[0].norm < math.inf
    check(array)


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
def test_every_16_bit_pattern_is_read_right(dtype):
    patterns = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        truth = patterns.astype(np.float64)
    found = summarize(list(np.repeat(patterns, 129).reshape(-1, 129)))
    assert [s.mean for s in found] == pytest.approx(np.where(np.isfinite(truth), truth, np.nan), abs=0, nan_ok=True)
    assert [s.nan_count for s in found] == (129 * np.isnan(truth)).tolist()


def test_a_small_value_survives_large_ones_that_cancel():
    array = np.zeros(1024, "bfloat16")
    array[[0, 16, 256]] = 2.0**40, 1, -(2.0**40)
    assert summarize([array])[0].mean == 1 / 1024


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_lone_nan_is_found_at_every_position(dtype):
    arrays = np.where(np.eye(300), np.nan, 1).astype(dtype)
    assert {(s.nan_count, s.mean, s.std, s.abs_max) for s in summarize(list(arrays))} == {(1, 1, 0, 1)}


@pytest.mark.parametrize("seed", range(20))
def test_summaries_merge_to_the_summary_of_the_whole(seed):
    random = np.random.default_rng(seed)
    array = hard_array(random)
    parts = np.split(array, np.sort(random.integers(array.size + 1, size=5)))
    assert_close(summarize(parts).total()._asdict(), array)


@pytest.mark.parametrize("seed", range(10))
def test_a_packed_buffer_reads_the_same_in_chunks_of_any_size(seed):
    random = np.random.default_rng(seed)
    arrays = [hard_array(random) for _ in range(8)]
    spans = locate([*arrays, None])
    data, size = pack(spans, 2**30).data, 8 * int(random.choice([37, 4096, 2**17]))
    reader = PackedReader(spans.rows[:, LENGTH], spans.rows[:, CODE].astype(np.int8))
    for start in range(0, len(data), size):
        reader.feed(bytes(data[start : start + size]))
    assert reader.remaining_bytes == 0
    for summary, array in zip(reader.summaries, arrays, strict=False):
        assert_close(summary._asdict(), array)


def test_packing_pads_with_zeros_and_keeps_to_its_limit():
    spans = locate([np.ones(1, np.float16), np.ones(1, np.float32)])
    assert bytes(pack(spans, 16).data) == b"\x00\x3c" + bytes(6) + b"\x00\x00\x80\x3f" + bytes(4)
    assert pack(spans, 15) is None


DENSE = {
    "fortran": np.asfortranarray,
    "permuted": lambda a: a.transpose(1, 2, 0),
    "reversed": lambda a: a[::-1, :, ::-1],
    "read-only": lambda a: np.frombuffer(a.tobytes(), a.dtype),
    "unaligned": lambda a: np.frombuffer(b"x" + a.tobytes(), a.dtype, offset=1),
}


@pytest.mark.parametrize("arrange", DENSE.values(), ids=DENSE)
def test_a_dense_array_in_any_order_is_not_copied(arrange):
    array = arrange(np.random.default_rng(0).standard_normal((50, 100, 200), np.float32))
    check(array)
    tracemalloc.start()
    summarize([array])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < array.nbytes / 20


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_a_dense_tensor_in_any_order_is_not_copied(dtype):
    base = torch.randn(4, 5, 6, 7, generator=torch.Generator().manual_seed(0)).to(dtype)
    for tensor in (
        base,
        base.permute(3, 1, 0, 2),
        base.to(memory_format=torch.channels_last),
        torch.nn.Parameter(base),
    ):
        assert locate([tensor]).rows[0, 0] == tensor.data_ptr()
        check(tensor, base.double().numpy().astype(str(dtype).removeprefix("torch.")))


def test_views_with_gaps_or_repeats_and_odd_arrays():
    base = np.random.default_rng(0).standard_normal((30, 40))
    for array in (base[::2, 3:9], np.broadcast_to(base[0], (5, 40)), base.astype(">f4"), np.array(2.5), np.float32(2)):
        check(array)
    tensor = torch.tensor(base)
    for view in (tensor[::2, 3:9], tensor[0].expand(5, 40), tensor[:0], tensor[0, 0]):
        check(view, view.numpy())
    check(torch.complex(tensor, tensor).conj().imag, -base)


def test_complex_and_sparse_gradients_keep_their_true_norm():
    assert summarize([np.array([3 + 4j]), torch.tensor([3 + 4j]).conj()]).total().norm == pytest.approx(50**0.5)
    sparse = torch.sparse_coo_tensor([[1, 1, 4]], [[1.0, 2], [3, 4], [5, 0]], (1000, 2), check_invariants=True)
    check(sparse, sparse.to_dense().numpy())
    assert not sparse.is_coalesced()


def test_anything_with_dlpack_is_read():
    class Foreign:
        values = np.array([3.0, 4.0], np.float32)
        __dlpack__, __dlpack_device__ = staticmethod(values.__dlpack__), staticmethod(values.__dlpack_device__)

    assert summarize([Foreign()])[0].norm == 5


def test_a_tensor_can_still_be_resized_afterwards():
    tensor = torch.ones(4, 4).t()
    summarize([tensor])
    tensor.untyped_storage().resize_(0)
    with pytest.raises(UnsupportedArrayError, match="freed"):
        summarize([tensor])


def test_a_view_into_freed_storage_is_refused():
    view = torch.ones(64)[16:]
    summarize([view])
    view.untyped_storage().resize_(0)
    with pytest.raises(UnsupportedArrayError, match="freed"):
        summarize([view])


@pytest.mark.parametrize(
    ("bad", "cause"),
    [(np.arange(3), "int64"), (None, "None"), ("text", "dtype"), (torch.ones(1, device="meta"), "meta")],
)
def test_an_unsupported_array_is_named(bad, cause):
    with pytest.raises(UnsupportedArrayError, match=f"array 1: .*{cause}"):
        summarize([np.ones(1), bad])


def test_one_bare_array_is_refused_and_no_arrays_are_not():
    with pytest.raises(UnsupportedArrayError, match="list of arrays"):
        summarize(np.ones((2, 2)))
    assert summarize([]).total().norm == 0


def test_results_do_not_depend_on_threads_and_torch_keeps_its_count():
    tensors = [torch.randn(size) for size in (3_000_000, 10, 700_000)]
    before, tables = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            tables += [summarize(tensors).table, summarize([t.numpy() for t in tensors]).table]
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    with ThreadPoolExecutor(4) as pool:
        tables += pool.map(lambda _: summarize(tensors).table, range(8))
    assert len({table.tobytes() for table in tables}) == 1


def test_a_forked_child_can_scan():
    tensor = torch.ones(4_000_000)
    assert summarize([tensor, tensor.numpy()])[0].norm == 2000
    if (child := os.fork()) == 0:
        os._exit(0 if summarize([tensor])[0].norm == 2000 else 1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("row", [[1, 0, 0, -1, 0, 0, 0, 0], [1, math.nan, 0, 0, 0, 0, 0, 0], [1, 0, 0, 0, 0, 1, 1, 0]])
def test_an_impossible_table_is_refused(row):
    with pytest.raises(ValueError, match="no array has"):
        Summaries.from_bytes(np.array(row, np.float64).tobytes())
