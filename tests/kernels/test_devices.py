"""The device paths against the same float64 cases as the numba kernel."""

import importlib.metadata
import math
import os
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch

import gradvitals
from accelerator import DEVICES, using
from gradvitals_kernels import GradientVerifier, NonFiniteError, Summaries, UnsupportedArrayError, summarize
from gradvitals_kernels.activations import pick_values
from gradvitals_kernels.devices import clipping, ports, sampling, scans, staged
from gradvitals_kernels.later import wait_for
from gradvitals_kernels.spans import locate
from gradvitals_kernels.summary import summarize_spans
from processes import ROOT, run_script
from reference import DTYPES, assert_close, hard_array, twin
from training import loss_of, make_model, true_norm

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
SHARE = 4 if IS_INTERPRETED else 1  # the interpreter is slow


@pytest.fixture(autouse=True)
def working_interpreter(monkeypatch):
    """For the rehearsal of `make test-gpu`: Triton 3.6's interpreter cannot take a loop's bounds from NumPy 2.5."""
    if IS_INTERPRETED and importlib.metadata.version("triton").startswith("3.6."):
        from triton.runtime import interpreter

        def patch(tensor, scope, original=interpreter._patch_lang_tensor):
            original(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

        monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch)


@pytest.fixture(params=DEVICES)
def device(request):
    with using(request.param) as chosen:
        yield chosen
        assert not IS_INTERPRETED or None not in scans._fused.values()


def tensor_of(array):
    bits = torch.tensor(array.view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, str(array.dtype)))


def check(arrays, tensors=None):
    for summary, array in zip(summarize(tensors or map(tensor_of, arrays)), arrays, strict=True):
        assert_close(summary._asdict(), array)


class TestFigures:
    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    def test_hard_arrays_agree_with_float64(self, device, dtype):
        random = np.random.default_rng(0)
        check([hard_array(random, dtype) for _ in range(200 // SHARE)])

    def test_formats_may_be_mixed(self, device):
        random = np.random.default_rng(1)
        check([hard_array(random) for _ in range(40 // SHARE)])

    def test_extremes_neither_overflow_nor_vanish(self, device):
        sizes = [("f4", 1e20), ("f4", 1e-30), ("f4", 1e-45), ("f8", 1e300), ("f8", 1e-300), ("bfloat16", 1e37)]
        check([(np.tile([3.0, -4.0], 5000) * size).astype(dtype) for dtype, size in sizes])

    @pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
    def test_every_16_bit_pattern_is_read_right(self, device, dtype):
        check(list(np.arange(2**16, dtype=np.uint16).view(dtype).reshape(64, -1)))

    @pytest.mark.parametrize("dtype", [DTYPES[0], DTYPES[3]], ids=str)
    def test_a_view_may_begin_and_end_anywhere_and_its_neighbours_are_not_read(self, device, dtype):
        random, arrays, views = np.random.default_rng(2), [], []
        for start in range(1, 9):
            for size in (1, 7, 2048, 2056 - start, 4099):
                whole = np.full(start + size + 9, np.nan, dtype)
                whole[start : start + size] = random.standard_normal(size)
                arrays.append(whole[start : start + size])
                views.append(tensor_of(whole)[start : start + size])
        check(arrays, views)

    def test_odd_tensors_keep_their_true_figures(self, device):
        base = torch.randn(4, 5, 6, 7)
        sparse = torch.sparse_coo_tensor([[1, 4, 1], [0, 2, 0]], torch.randn(3, 2), (9, 3, 2), check_invariants=True)
        crowded = torch.sparse_coo_tensor([[1, 1, 1, 1]], [1.0, 2, 3, 4], [2], check_invariants=True)
        tensors = [base.permute(3, 1, 0, 2), base[::2, 1:], base[0, 0].expand(3, 6, 7), base[:0], sparse, crowded]
        check([tensor.to_dense().cpu().numpy() for tensor in tensors], tensors)
        assert summarize([torch.tensor([3 + 4j]).conj()])[0].norm == pytest.approx(5)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
    @pytest.mark.parametrize("factor", [1, 0.3137, 0, math.nan])
    def test_a_rewrite_rounds_as_torch_does_and_keeps_to_its_tensors(self, device, dtype, factor):
        whole = torch.randn(9000).to(dtype)
        whole[[5, 6]] = torch.tensor([math.inf, math.nan], dtype=dtype)
        expected, parts = whole.clone(), [slice(1, 9), slice(16, 4200), slice(4203, 8999)]
        for part in parts:
            expected[part] = (expected[part].float() * factor).to(dtype)
        summarize([whole])
        clipping.multiply([whole[part] for part in parts], torch.tensor(factor, dtype=torch.float64))
        rounding = 0 if scans._fused or dtype is torch.float32 else 2 * torch.finfo(dtype).eps  # of the factor too
        torch.testing.assert_close(whole, expected, rtol=rounding, atol=rounding * 1e-4, equal_nan=True)

    def test_the_monitor_clips_from_them(self, device, collector, run):
        model = make_model()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with gradvitals.attach(model, optimizer, run, endpoint=collector.endpoint, activations=False) as monitor:
            loss_of(model).backward()
            assert (true_norm(model), 0.1) == pytest.approx(
                (monitor.clip_grad_norm_(0.1).item(), true_norm(model)), 1e-6
            )


def test_the_triton_kernel_gives_those_figures_in_the_interpreter():
    """The interpreter is chosen when Triton is imported, so it needs a process of its own."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"{__file__}::TestFigures"]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:]


def test_the_triton_kernel_builds_for_hopper_with_wide_loads_and_no_spills(tmp_path):
    script = """
        import itertools, re, subprocess, sys, triton
        from triton.backends.compiler import GPUTarget
        from gradvitals_kernels.devices import fused

        kernels = [(fused.sum_pieces, ["*fp64", "*fp64"]), (fused.multiply_pieces, ["*fp32"])]
        for (function, types), form in itertools.product(kernels, ("float32", "float16", "bfloat16")):
            signature = dict(zip(function.arg_names, ["*i64", *types, "constexpr"], strict=True))
            source = triton.compiler.ASTSource(function, signature, {"form": form})
            kernel = triton.compile(source, GPUTarget("cuda", 90, 32), fused.OPTIONS)
            assert "fma.rn.f64" in kernel.asm["ptx"] or function is fused.multiply_pieces
            assert "ld.global.v4.b32" in kernel.asm["ptx"]
            with open(path := f"{sys.argv[1]}/{form}.cubin", "wb") as file:
                file.write(kernel.asm["cubin"])
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
            print(*re.search(r"REG:(\\d+) STACK:(\\d+)", usage).groups())
    """
    environment = {"TRITON_CACHE_DIR": str(tmp_path), "TRITON_DEFAULT_FP_FUSION": "0"}  # the default from Triton 3.10
    for line in run_script(script, tmp_path, **environment).stdout.strip().split("\n"):
        registers, spilled_bytes = map(int, line.split())
        assert (registers <= 128, spilled_bytes) == (True, 0)


def test_a_tensor_larger_than_the_stage_is_read_in_batches(device):
    random = np.random.default_rng(0)
    check([random.standard_normal(size, np.float32) for size in (3_300_001, 65_537, 1_600_000, *[300] * 500)])


def test_the_staged_way_looks_at_no_value_and_small_tensors_share_its_operations():
    """A meta tensor has no values, so any operation that would wait for them raises."""

    class Count(torch.utils._python_dispatch.TorchDispatchMode):
        launches = largest_bytes = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.launches += not function.is_view
            if isinstance(result, torch.Tensor) and not function.is_view:
                self.largest_bytes = max(self.largest_bytes, result.nbytes)
            return result

    def count(*sizes):
        tensors = [torch.empty(size, device="meta") for size in sizes]
        with Count() as counted:
            staged.sums(tensors, np.array([[0, size, 0] for size in sizes]))
        return counted

    assert count(*[100] * 2000).launches == count(100).launches
    assert count(20_000_000).largest_bytes == 12 * 2**20


def test_large_tensors_of_a_step_are_read_without_the_stage(device):
    random, size = np.random.default_rng(0), 300_007
    normal = random.standard_normal(size) * (random.random(size) < 0.9)
    cases = [normal, normal * 1e20, normal * 1e-30, normal + 5, np.full(size, -0.3), normal * 0, normal[:99]]
    for dtype in (DTYPES[0], DTYPES[3]):
        arrays = [values.astype(dtype) for values in cases]
        spans = locate(map(tensor_of, arrays))
        for summary, array in zip(wait_for(summarize_spans(spans)), arrays, strict=True):
            expected = twin(array)
            assert summary.mean == pytest.approx(expected.pop("mean"), rel=1e-6, abs=1e-9 * expected["std"])
            assert_close({name: getattr(summary, name) for name in expected}, array)
        assert spans.is_rough != bool(scans._fused)


def test_such_a_tensor_with_a_nan_or_an_inf_says_which(device):
    tensors = [torch.ones(2**20) for _ in range(3)]
    tensors[0][5], tensors[1][5], tensors[0][6] = math.nan, -math.inf, math.inf
    found = wait_for(summarize_spans(locate(tensors)))
    assert [one.norm for one in found] == pytest.approx([math.nan, math.inf, 1024], nan_ok=True)
    assert Summaries.from_bytes(found.table.tobytes())[0].mean in (1, pytest.approx(math.nan, nan_ok=True))
    assert [(one.nan_count, one.inf_count) for one in summarize(tensors)] == [(1, 1), (0, 1), (0, 0)]


def test_a_forked_child_frees_nothing_that_is_on_its_way():
    with using("simulated"):
        ports.send(torch.ones(1))
        parcel = weakref.ref(ports.later._transit.copies[-1].__self__)
        if (child := os.fork()) == 0:
            os._exit(0 if parcel() is not None and ports.later.collect() else 1)
        assert os.waitpid(child, 0)[1] == 0


def test_a_device_without_float64_is_right_to_its_own_precision(monkeypatch):
    monkeypatch.setattr(ports, "widest_dtype", lambda device: torch.float32)
    arrays = [np.random.default_rng(0).standard_normal(3000, np.float32) * size for size in (1, 1e30, 1e-30)]
    with using("simulated"):
        found = summarize(map(tensor_of, arrays)).table
    assert found == pytest.approx(summarize(arrays).table, rel=1e-5, abs=0)


def test_host_and_device_tensors_mix_and_one_copy_leaves_the_device(device):
    tensors = [torch.full([10 * i], 1.0, dtype=dtype) for i in (1, 2, 3) for dtype in (torch.half, torch.float)]
    summarize(tensors)
    before = scans.ports.later._transit.sent
    found = summarize([np.ones(4), *tensors])
    assert [one.norm**2 for one in found] == pytest.approx([4, 10, 10, 20, 20, 30, 30])
    assert scans.ports.later._transit.sent == before + 1


def test_the_verifier_takes_a_tensor_on_a_device(device):
    gradient = torch.tensor([3e19, 4e19])
    assert GradientVerifier.clip_by_norm(gradient, 1.0) == pytest.approx(5e19)
    assert gradient.tolist() == pytest.approx([0.6, 0.8])
    with pytest.raises(NonFiniteError, match="element 1 is nan"):
        GradientVerifier.verify_finite(torch.tensor([1, math.nan]))


def test_the_same_values_are_picked_as_on_the_host(device):
    tensors = [torch.randn(size) for size in (5, 1024, 70_001)]
    expected = pick_values(locate([tensor.cpu().numpy() for tensor in tensors]), 16)
    assert (wait_for(pick_values(locate(tensors), 16)) == expected).all()


@pytest.mark.parametrize("shape", [(300, 128, 1), (40, 768, 1), (2000, 30, 1), (3, 64, 196), (2, 300, 49)], ids=str)
def test_the_sentinel_meets_every_row_and_every_unit(shape):
    outer, units, inner = shape
    walk = np.arange(0, math.prod(shape), sampling._walking_stride(math.prod(shape), units, inner))
    at_outer, at_unit, at_inner = np.unravel_index(walk, shape)
    assert len(walk) < math.prod(shape) / 20
    assert (len(set(zip(at_outer, at_inner, strict=True))), len(set(at_unit))) == (outer * inner, units)


def test_a_large_activation_keeps_its_one_outlier_and_its_one_nan(device):
    values = torch.randn(3_000_000)
    values[1_000_003] = 500
    summary = wait_for(sampling.summary(values))
    assert (summary.size, summary.abs_max, summary.std) == (3_000_000, 500, pytest.approx(1, abs=0.15))
    values[1_000_003] = math.nan
    assert wait_for(sampling.summary(values)).nan_count == 1


def test_a_kernel_that_is_wrong_or_absent_is_not_used(monkeypatch, caplog):
    from gradvitals_kernels.devices import fused

    def off_by_one(tensors, spans):
        sums = staged.sums(tensors, spans)
        sums.table[0, 0] += 1
        return sums

    monkeypatch.setenv("GRADVITALS_DEVICE_KERNEL", "triton")
    for stand_in, cause in (
        (off_by_one, "its figures for torch.float32 are wrong"),
        (lambda *_: __import__("no_triton"), "No module"),
    ):
        monkeypatch.setattr(fused, "sums", stand_in)
        with using("simulated"):
            assert summarize([torch.ones(9)])[0].mean == 1
        assert "torch operations stand in" in caplog.text
        assert cause in caplog.text


def test_an_unknown_kernel_is_refused(monkeypatch):
    monkeypatch.setenv("GRADVITALS_DEVICE_KERNEL", "fast")
    with using("simulated"), pytest.raises(ValueError, match="must be 'portable' or 'triton', got 'fast'"):
        summarize([torch.ones(1)])


def test_a_device_that_is_out_of_memory_is_named(monkeypatch):
    def no_room(tensors, spans):
        raise torch.OutOfMemoryError("CUDA out of memory.\nSee the documentation")

    monkeypatch.setattr(staged, "sums", no_room)
    with using("simulated"), pytest.raises(UnsupportedArrayError, match=r"array 0: CUDA out of memory\.$"):
        summarize([torch.ones(1)])
