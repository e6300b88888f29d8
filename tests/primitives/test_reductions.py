"""Reductions against NumPy in float64."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, valid_tuple_axes

import jitkern as jk
from support import assert_gradient, guarded, run

ORACLES = {
    **{name: getattr(np, name) for name in ("sum", "prod", "mean", "max", "min", "var", "std")},
    "logsumexp": lambda x, **options: np.log(np.sum(np.exp(x), **options)),
    "norm": lambda x, **options: np.sqrt(np.sum(x * x, **options)),
}


@pytest.mark.parametrize("name", ORACLES)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-13), ("float16", 1e-3)])
def test_matches_numpy(level, rng, name, dtype, tolerance):
    x = guarded((1 + rng.standard_normal((9, 21, 5)) / 50).astype(dtype))
    for axis, keepdims in ((None, False), (1, True), ((0, -1), False)):
        result = run(getattr(jk, name), x, axis=axis, keepdims=keepdims)
        expected = ORACLES[name](x.astype(float), axis=axis, keepdims=keepdims)
        assert (result.shape, result.dtype) == (expected.shape, dtype)
        np.testing.assert_allclose(result, expected, rtol=tolerance)


@given(st.data())
def test_any_axes_of_any_shape(data):
    shape = data.draw(array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=12))
    axis = data.draw(valid_tuple_axes(len(shape)))
    x = np.random.default_rng(0).integers(-9, 9, shape).astype("float32")
    x = x.transpose(data.draw(st.permutations(range(x.ndim))))
    np.testing.assert_array_equal(run(jk.sum, x, axis), x.sum(axis), strict=True)


@pytest.mark.parametrize("shape", [(277, 3), (20, 10), (5, 19), (3, 300)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_extremes_with_ties_and_special_values(native, rng, shape, dtype):
    x = rng.integers(-3, 3, shape).astype(dtype)
    x[0], x[1, -2:], x[2, 1] = -np.inf, np.nan, np.inf
    for name in ("max", "argmax", "argmin"):
        for axis in (0, 1, None):
            np.testing.assert_array_equal(
                run(getattr(jk, name), guarded(x), axis), getattr(np, name)(x, axis)
            )


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int32", "int64", "uint64"])
def test_integers_follow_numpy(native, rng, dtype):
    x = rng.integers(0, 256, (6, 40)).astype(dtype)
    for name in ("sum", "max", "argmin", "mean"):
        np.testing.assert_array_equal(getattr(jk, name)(x, 1), getattr(np, name)(x, 1), strict=True)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "uint16"])
def test_extremes_of_small_integers_at_every_position(native, rng, dtype):
    x = rng.integers(-(2**15), 2**15, 600).astype(dtype)
    low, high = x.min(), x.max()
    for name, peak, others in (("max", high, x[x < high]), ("min", low, x[x > low])):
        rows = np.tile(np.resize(others, 600), (601, 1))
        np.fill_diagonal(rows, peak)
        np.testing.assert_array_equal(run(getattr(jk, name), guarded(rows), 1), getattr(np, name)(rows, 1))
        for width in (70, 600):
            columns = guarded(rows[300:, -width:].copy())
            np.testing.assert_array_equal(run(getattr(jk, name), columns, 0), getattr(np, name)(columns, 0))


@pytest.mark.parametrize("width", [2, 3, 7])
def test_few_spaced_columns(native, rng, width):
    x = guarded(rng.integers(-9, 9, (37, 5, 2 * width - 1)).astype("float32"))[..., ::2]
    for name in ("sum", "max", "argmin"):
        np.testing.assert_array_equal(run(getattr(jk, name), x, 1), getattr(np, name)(x, 1))


def test_long_sums_stay_accurate(native):
    ones = np.broadcast_to(np.ones((1, 2), "float32"), (20_000_000, 2))
    np.testing.assert_array_equal(jk.mean(ones, axis=0), [1, 1])
    lines = np.broadcast_to(np.full((1, 70, 64), 0.1, "float32"), (4000, 70, 64))
    np.testing.assert_allclose(jk.mean(lines, (0, 2)), 0.1, rtol=2e-6)
    for shape, axis in (((2_000_000,), 0), ((1_000_000, 2), 0), ((20_000, 100), 0), ((70, 30_000), 1)):
        np.testing.assert_allclose(jk.mean(np.full(shape, 0.1, "float32"), axis), 0.1, rtol=1e-6)


def test_logsumexp_at_extremes(level):
    x = np.array([[1000, 1000], [-np.inf, -np.inf], [np.inf, 0], [np.nan, 0]], "float32")
    np.testing.assert_allclose(run(jk.logsumexp, x, 1), [1000 + np.log(2), -np.inf, np.inf, np.nan])


@pytest.mark.parametrize("p", [0, 1, np.int8(3), np.array(0.5), -1.5, np.inf, -np.inf])
def test_norm_orders(native, rng, p):
    x = rng.standard_normal((4, 30))
    np.testing.assert_allclose(run(jk.norm, x, p, 1), np.linalg.norm(x, p, 1), rtol=1e-13)


def test_empty_arrays(level):
    x = np.zeros((3, 0), "float32")
    assert [f(x, axis=1)[0] for f in (jk.sum, jk.prod, jk.logsumexp, jk.norm)] == [0, 1, -np.inf, 0]
    assert np.isnan(jk.mean(x))
    assert jk.max(x, 0).shape == (0,)
    with pytest.raises(ValueError, match=r"max needs at least one element.*\(3, 0\)"):
        jk.max(x, 1)


def test_bad_arguments():
    x = np.ones((2, 3))
    with pytest.raises(ValueError, match="axis 2 is out of bounds"):
        jk.sum(x, 2)
    with pytest.raises(ValueError, match="twice"):
        jk.sum(x, (1, -1))
    with pytest.raises(TypeError, match="axis must be an integer"):
        jk.argmax(x, (0, 1))
    with pytest.raises(ValueError, match="p must be a number"):
        jk.norm(x, np.nan)


@pytest.mark.parametrize("name", ORACLES)
def test_gradients(rng, name):
    assert_gradient(lambda x: getattr(jk, name)(x, axis=1), rng.standard_normal((3, 5)))


@pytest.mark.parametrize("width", [70, 1003])
def test_large_columns_prefetch_in_one_strip_or_several(native, rng, monkeypatch, width):
    monkeypatch.setattr("jitkern.generators.rows.launch.LARGE_BYTES", 0)
    x = guarded(rng.standard_normal((41, width)))
    np.testing.assert_allclose(run(jk.sum, x, 0), x.sum(0), atol=1e-13)
    np.testing.assert_allclose(run(jk.logsumexp, x, 0), np.log(np.exp(x).sum(0)), rtol=1e-13)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_extremes_of_long_rows_of_floats(native, rng, dtype):
    x = rng.integers(-99, 99, (64, 2501)).astype(dtype)
    x[0], x[1], x[2] = -np.inf, np.sort(x[1]), np.sort(x[2])[::-1]
    x[3:9] = np.sort(x[3:9]) * (np.finfo(dtype).max / 100)
    x[3:9, ::3] *= -1  # rising, and their sums overflow both ways
    for value in (np.nan, np.inf, -np.inf, np.nan, np.inf):
        x[rng.integers(6, 64, 30), rng.integers(2501, size=30)] = value
    for name in ("max", "min", "argmax", "argmin"):
        for axis in (0, 1):
            np.testing.assert_array_equal(run(getattr(jk, name), x, axis), getattr(np, name)(x, axis))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "uint16", "int16"])
def test_first_extreme_in_long_rows_of_small_integers(native, rng, dtype):
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    noise = rng.integers(low, high + 1, (3, 9001))
    spikes = np.full((40, 9001), (low + high) // 2)
    for value in (low, high, low, high):
        spikes[range(40), rng.integers(9001, size=40)] = value
    ramps = np.sort(noise)
    x = np.vstack([noise, spikes, ramps, ramps[:, ::-1], [[low] * 9001, [high] * 9001]]).astype(dtype)
    for axis in (1, None):
        np.testing.assert_array_equal(jk.argmax(x, axis), x.argmax(axis))
        np.testing.assert_array_equal(jk.argmin(x, axis), x.argmin(axis))


@pytest.mark.parametrize("width", [8, 15, 130, 700])
@pytest.mark.parametrize("dtype", ["bool", "int16", "float64"])
def test_searches_end_at_every_position(native, dtype, width):
    def searches(x):
        return (x > 0).argmax(1), (x == 0).argmin(1), (x != 0).any(1), (x < 1).all(1)

    for hits in (np.eye(width + 1, width), np.triu(np.ones((width + 1, width)))):
        x = guarded(hits.astype(dtype))
        for which, expected in enumerate(searches(x)):
            np.testing.assert_array_equal(run(jk.jit(lambda x, i=which: searches(x)[i]), x), expected)


@pytest.mark.parametrize("dtype", ["uint32", "uint64"])
def test_extremes_of_wide_unsigned_integers(native, rng, dtype):
    x = rng.integers(0, np.iinfo(dtype).max, (5, 70), dtype, endpoint=True)
    x[0], x[1, 3], x[2, 9] = np.iinfo(dtype).max, 0, np.iinfo(dtype).max // 2 + 1
    for name, axis in (("max", 1), ("min", 1), ("argmax", 0), ("argmin", None)):
        np.testing.assert_array_equal(
            run(getattr(jk, name), x, axis), getattr(np, name)(x, axis), strict=True
        )
