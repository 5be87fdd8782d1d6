"""The kernels' float64 twin, and seeded arrays that are hard to get right."""

import math

import ml_dtypes
import numpy as np
import pytest

DTYPES = [np.dtype(dtype) for dtype in (np.float32, np.float64, np.float16, ml_dtypes.bfloat16)]
# Around each boundary of the kernel: a vector, a round of vectors, a piece, a chunk.
SIZES = [0, 1, 2, 15, 16, 17, 63, 64, 65, 127, 128, 129, 1000, 4097, 65535, 65536, 65537, 300_001]


def twin(array):
    with np.errstate(invalid="ignore"):
        values = np.asarray(array).astype(np.float64).ravel()
    finite = values[np.isfinite(values)]
    nans, infs = int(np.isnan(values).sum()), int(np.isinf(values).sum())
    figures = dict.fromkeys(("norm", "mean", "std", "abs_max"), math.nan if values.size else 0.0)
    if finite.size:
        abs_max = np.abs(finite).max()
        exponent = math.frexp(abs_max)[1]
        scaled = np.ldexp(finite, -exponent)  # exact, and keeps the squares in range
        centred = scaled - math.fsum(scaled) / finite.size
        moments = np.linalg.norm(scaled), math.fsum(scaled) / finite.size, centred.std()
        figures = dict(zip(figures, [*(math.ldexp(x, exponent) for x in moments), abs_max], strict=True))
    figures["norm"] = math.nan if nans else math.inf if infs else figures["norm"]
    return figures | {"size": values.size, "zero_count": int((values == 0).sum()), "nan_count": nans, "inf_count": infs}


def assert_close(found, array):
    """Every figure in `found` within 1e-6 of its own true value, however small that is."""
    expected = twin(array)
    for name, value in found.items():
        tolerance = 1e-6 if name in ("norm", "mean", "std") else 0
        # No sum in floating point gives a mean that cancels to nothing exactly; 16-bit sums start in float32.
        slack = (1e-9 if array.dtype.itemsize == 2 else 1e-15) * expected["abs_max"] if name == "mean" else 0
        slack = 0 if math.isnan(slack) else slack
        assert float(value) == pytest.approx(expected[name], rel=tolerance, abs=slack, nan_ok=True), name


def hard_array(random, dtype=None):
    dtype = dtype or DTYPES[random.integers(len(DTYPES))]
    size, info = random.choice(SIZES), ml_dtypes.finfo(dtype)
    lowest, highest = math.log10(float(info.smallest_subnormal)), math.log10(float(info.max)) - 3.5
    lowest = max(lowest, -300)  # a subnormal float64 figure has too few digits to compare
    values = random.standard_normal(size)
    match random.integers(7):
        case 0:  # a mean far above the spread
            values = 1 + values * float(info.eps) * 10 ** random.uniform(0.5, 6 if dtype.itemsize == 8 else 2) * (
                1e5 if dtype.itemsize == 8 else 1
            )
        case 1:  # constant
            values[:] = random.standard_normal()
        case 2:  # mostly zeros, of both signs
            values *= random.random(size) < 0.02
        case 3:  # magnitudes that differ wildly
            values *= 10 ** random.uniform(-12, 0, size)
        case 4:  # cancels
            values[size // 2 : size // 2 * 2] = -values[: size // 2]
    array = (values * 10 ** random.choice([0, -3, random.uniform(lowest, highest)])).astype(dtype)
    if size and random.random() < 0.3:
        places = random.integers(size, size=random.choice([1, 3, size]))
        array[places] = random.choice([np.nan, -np.nan, np.inf, -np.inf], len(places))
    return array
