import collections
import math
import pickle

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16

from gradvitals import GradientError, GradientVerifier, NonFiniteError, OutlierError, ShapeMismatchError

MAKERS = {
    "numpy": lambda v: np.array(v, np.float32),
    "torch": lambda v: torch.tensor(v, dtype=torch.float32),
    "list": list,
}
each_kind = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


def test_a_flat_buffer_passes_on_its_count_and_a_shaped_array_on_its_shape():
    GradientVerifier.verify_shape(np.zeros(6), (2, 3))
    GradientVerifier.verify_shape(torch.zeros(2, 3), [2, 3])
    GradientVerifier.verify_shape([1.0], ())
    for gradient in (np.zeros(5), np.zeros((3, 2)), np.zeros((6, 1))):
        with pytest.raises(ShapeMismatchError, match=r"expected shape \(2, 3\)"):
            GradientVerifier.verify_shape(gradient, (2, 3))


@each_kind
def test_the_first_non_finite_element_is_named(make):
    GradientVerifier.verify_finite(make([]))
    with pytest.raises(NonFiniteError, match="1 NaN and 1 Inf") as raised:
        GradientVerifier.verify_finite(make([1, -math.inf, math.nan]))
    error = pickle.loads(pickle.dumps(raised.value))
    assert isinstance(error, GradientError)
    assert (error.index, error.value) == (1, -math.inf)


@pytest.mark.parametrize("array", [np.zeros((300, 400), order="F"), torch.zeros(400, 300, dtype=torch.bfloat16).t()])
def test_an_index_is_row_major_whatever_the_memory_order(array):
    array[250, 7] = math.nan
    with pytest.raises(NonFiniteError) as raised:
        GradientVerifier.verify_finite(array)
    assert raised.value.index == 250 * 400 + 7


@each_kind
def test_an_outlier_is_strictly_beyond_the_population_deviation(make):
    values = make([0, 0, 0, 0, 5])  # mean 1 and deviation 2, so the last lies exactly 2 deviations out
    GradientVerifier.detect_outliers(values, 2.0)
    with pytest.raises(OutlierError) as raised:
        GradientVerifier.detect_outliers(values, 1.999)
    assert (raised.value.index, raised.value.value) == (4, 5)


@each_kind
def test_constant_and_empty_input_have_no_outliers_and_a_nan_is_an_error(make):
    GradientVerifier.detect_outliers(make([0.1] * 70_000), 0)
    GradientVerifier.detect_outliers(make([]), 3)
    with pytest.raises(NonFiniteError):
        GradientVerifier.detect_outliers(make([1, math.nan]), 3)


@each_kind
def test_clipping_survives_a_norm_whose_square_overflows_float32(make):
    gradient = make([3e19, 4e19])
    assert GradientVerifier.l2_norm(gradient) == pytest.approx(5e19)
    assert GradientVerifier.clip_by_norm(gradient, 1) == pytest.approx(5e19)
    assert list(map(float, gradient)) == pytest.approx([0.6, 0.8])


@pytest.mark.parametrize(
    ("dtype", "size", "limit"), [("f2", 1e4, 1e-3), (bfloat16, 1e37, 1), ("f4", 1e37, 1e-20), ("f8", 4e307, 1e-200)]
)
def test_clipping_survives_a_factor_too_small_for_the_dtype(dtype, size, limit):
    gradient = np.array([3 * size, 4 * size]).astype(dtype)
    GradientVerifier.clip_by_norm(gradient, limit)
    assert gradient.astype(float) == pytest.approx([0.6 * limit, 0.8 * limit], rel=1e-2, abs=0)


def test_clipping_writes_only_when_strictly_above_the_limit():
    gradient = np.array([3.0, 4.0])
    gradient.flags.writeable = False
    GradientVerifier.clip_by_norm(gradient, 5)
    with pytest.raises(TypeError, match="read-only"):
        GradientVerifier.clip_by_norm(gradient, 4.999)


def test_clipping_a_view_leaves_the_rest_alone():
    base = np.array([3.0, 9.0, 4.0, 9.0])
    GradientVerifier.clip_by_norm(base[::2], 0)
    assert base.tolist() == [0, 9, 0, 9]


def test_clipping_refuses_a_bad_limit_or_gradient_and_changes_nothing():
    gradient = np.array([10, math.inf])
    for limit in (-1, math.nan):
        with pytest.raises(ValueError, match="max_norm"):
            GradientVerifier.clip_by_norm(np.ones(2), limit)
    with pytest.raises(NonFiniteError):
        GradientVerifier.clip_by_norm(gradient, 1)
    assert gradient[0] == 10


def sparse_rows(rows, values, height):
    return torch.sparse_coo_tensor([rows], values, (height, 2), check_invariants=True)


def test_a_sparse_gradient_is_clipped_in_place_and_searched_without_being_made_dense():
    gradient = sparse_rows([0, 2**40], [[3.0, 0.0], [0.0, 4.0]], 2**41)
    assert GradientVerifier.clip_by_norm(gradient, 1) == 5
    assert GradientVerifier.l2_norm(gradient) == pytest.approx(1)
    with pytest.raises(NonFiniteError, match=f"element {2**41 + 1} is nan"):
        GradientVerifier.verify_finite(sparse_rows([2**40, 0], [[1.0, math.nan], [1.0, 1.0]], 2**41))
    with pytest.raises(OutlierError, match="element 6 is 0"):
        GradientVerifier.detect_outliers(sparse_rows([0, 1, 2, *range(4, 20)], torch.ones(19, 2), 20), 3)


def test_clipping_reaches_the_real_values_or_refuses():
    arrays = [np.array([3.0]), np.array([4.0])]
    GradientVerifier.clip_by_norm(list(arrays), 1)
    assert np.concatenate(arrays) == pytest.approx([0.6, 0.8])
    for unreachable in (collections.deque([3.0, 4.0]), np.float32(5)):
        with pytest.raises(TypeError, match="in place"):
            GradientVerifier.clip_by_norm(unreachable, 1)


def test_a_limit_in_low_precision_does_not_round_the_arithmetic():
    gradient = np.array([3e5, 4e5])
    GradientVerifier.clip_by_norm(gradient, np.float16(2**-10))
    assert gradient * 2**10 == pytest.approx([0.6, 0.8])
    for pair in np.random.default_rng(0).standard_normal((300, 2)):  # each lies exactly one deviation from its mean
        GradientVerifier.detect_outliers(pair, np.float32(1))
        GradientVerifier.detect_outliers(pair + 1e4, 1)


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_large_array_is_clipped_once_throughout(order):
    array = np.full((1500, 1001), 3, np.float32, order=order)
    assert GradientVerifier.clip_by_norm(array, array.size**0.5) == pytest.approx(3 * array.size**0.5)
    assert (array == 1).all()
