"""Running totals under `jit`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitkern as jk
from support import assert_gradient, guarded, implementations, threads

UFUNCS = [np.add, np.multiply, np.maximum, np.minimum]
SHAPES = [(21, 3), (10, 13), (2, 6, 8), (3, 37), (7, 2060), (1, 1), (0, 4)]


def along_every_axis(ufunc):
    return lambda x: [ufunc.accumulate(y, axis) for y in (x, x.T[::-1]) for axis in range(x.ndim)]


@pytest.mark.parametrize("ufunc", UFUNCS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_floats(level, rng, ufunc, dtype):
    function = along_every_axis(ufunc)
    compiled = jk.jit(function)
    for shape in SHAPES:
        x = rng.uniform(0.9, 1.1, shape).astype(dtype)
        x.flat[40::97], x.flat[70::301] = np.inf, np.nan
        for ours, exact in zip(compiled(guarded(x)), function(x.astype("float64")), strict=True):
            assert_allclose(ours, exact.astype(dtype), 2e-7 if dtype == "float32" else 1e-13, strict=True)
    assert level == "reference" or "reference" not in implementations(compiled, np.ones((9, 9), dtype))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "int32", "uint32", "int64", "uint64"])
def test_integers_are_exact_and_wrap(native, rng, dtype):
    def function(x):
        return [ufunc.accumulate(y, axis) for ufunc in UFUNCS for y, axis in ((x, 0), (x, 1), (x[:, :2], 1))]

    x = rng.integers(-(2**63), 2**63, (11, 19)) | 1
    x = guarded(x > 0 if dtype == "bool" else x.astype(dtype))
    for ours, theirs in zip(jk.jit(function)(x), function(x), strict=True):
        assert_array_equal(ours, theirs, strict=True)


def test_sums_do_not_stall_and_products_stay_zero(native):
    assert jk.jit(np.cumsum)(np.r_[2**24, np.ones(100)].astype("float32"))[-1] == 2**24 + 100
    assert jk.jit(np.cumsum)(np.ones(4000, "float16"))[-1] == 4000
    assert not jk.jit(np.cumprod)(np.r_[0, np.full(30, 1e200)]).any()
    assert np.signbit(jk.jit(np.cumsum)(np.full(20, -0.0))).all()


def test_threads_give_the_same_bits(native, rng):
    x, function = rng.normal(size=(300, 515)), along_every_axis(np.add)
    with threads(1):
        expected = jk.jit(function)(x)
    with threads(2):
        for ours, theirs in zip(jk.jit(function)(x), expected, strict=True):
            assert_array_equal(ours, theirs)


@pytest.mark.parametrize("ufunc", UFUNCS)
def test_gradient(rng, ufunc):
    x = rng.normal(size=(2, 11))
    x[0, 4] = 0
    assert_gradient(lambda x: ufunc.accumulate(x, 1) + ufunc.accumulate(x, 0) + ufunc.accumulate(x[:1]), x)


@pytest.mark.parametrize("ufunc", [np.add, np.multiply, np.maximum])
def test_gradient_after_updates_of_the_terms_and_the_totals(ufunc):
    def updating(x):
        terms = x * 1
        totals = ufunc.accumulate(terms)
        terms[1], totals[0] = 0, 0
        return totals.sum()

    x = np.array([1.0, 3, 2, 5])
    assert jk.grad(updating)(x).tolist() == jk.grad(lambda x: ufunc.accumulate(x)[1:].sum())(x).tolist()
