"""Softmax and the normalizations against their formulas in float64."""

import numpy as np
import pytest

import jitkern as jk
from jitkern.graph.explain import lowered_call
from jitkern.reference.normalization import normalize, softmax
from support import assert_gradient, channels_last, guarded, implementations, run

DTYPES = pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 3e-6), ("float64", 1e-13), ("float16", 2e-3)]
)


def images(rng, shape, dtype, last):
    x = rng.standard_normal(shape).astype(dtype)
    return guarded(channels_last(x) if last else x)


@DTYPES
@pytest.mark.parametrize("log", [False, True])
def test_softmax(level, rng, dtype, tolerance, log):
    function = jk.log_softmax if log else jk.softmax
    for shape, axis in (((277, 3), 1), ((18, 19), -1), ((5, 300), 1), ((3, 8201), 1), ((2, 21, 40), 1)):
        x = guarded((3 * rng.standard_normal(shape) + 500).astype(dtype))
        assert len(implementations(function, x, axis)) == 1
        np.testing.assert_allclose(
            run(function, x, axis), softmax(x, axis, log), rtol=tolerance, atol=tolerance / 9
        )


def test_softmax_special_values_and_shapes(level):
    x = np.array([[0, -np.inf], [np.nan, 1], [np.inf, 1], [-np.inf, -np.inf]], "float32")
    np.testing.assert_array_equal(jk.softmax(x), [[1, 0], *[[np.nan] * 2] * 3])
    assert jk.softmax(np.array(3.0)) == 1
    assert jk.softmax(np.zeros((2, 0))).shape == (2, 0)
    assert jk.softmax([[1], [2]]).tolist() == [[1], [1]]


@pytest.mark.parametrize("shape", [(300, 10), (7, 500), (600_000,)])
def test_softmax_in_place(native, rng, shape):
    x = rng.standard_normal(shape).astype("float32")
    expected = softmax(x)
    np.testing.assert_allclose(jk.softmax(x, out=x), expected, rtol=2e-6)


@DTYPES
@pytest.mark.parametrize("width", [3, 19, 300])
def test_layer_and_rms_norm(level, rng, dtype, tolerance, width):
    x, weight, bias = (guarded(rng.standard_normal(s).astype(dtype)) for s in ((2, 131, width), width, width))
    assert len(implementations(jk.layer_norm, x, weight, bias)) == 1
    results = run(jk.layer_norm, x, weight, bias, return_stats=True)
    for result, expected in zip(results, normalize(x, weight, bias, 1e-5, (2,)), strict=True):
        np.testing.assert_allclose(result, expected.squeeze(), rtol=tolerance, atol=tolerance)
    expected = normalize(x, weight, None, 0.1, (2,), centered=False)[0]
    np.testing.assert_allclose(run(jk.rms_norm, x, weight, 0.1), expected, rtol=tolerance, atol=tolerance)


def test_large_means(level, rng):
    x = np.arange(40000, 40004, dtype="float32")
    np.testing.assert_allclose(jk.layer_norm(x), [-1.3416, -0.4472, 0.4472, 1.3416], atol=1e-4)
    x = (rng.standard_normal((3, 777)) + 1e6).astype("float32")
    np.testing.assert_allclose(jk.layer_norm(x), normalize(x, None, None, 1e-5, (1,))[0], atol=2e-6)


@DTYPES
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("shape", [(9, 6, 3, 5), (2, 18, 20, 19)])
def test_group_and_batch_norm(level, rng, dtype, tolerance, last, shape):
    x = images(rng, shape, dtype, last)
    w, b = rng.standard_normal((2, shape[1])).astype(dtype)
    close = {"rtol": tolerance, "atol": tolerance}
    y, mean, var = run(jk.batch_norm, x, None, None, w, b, return_stats=True)
    expected = normalize(x, w[:, None, None], b[:, None, None], 1e-5, (0, 2, 3))
    for result, wanted in zip((y, mean, var), expected, strict=True):
        np.testing.assert_allclose(result, wanted.squeeze(), **close)
    np.testing.assert_allclose(run(jk.batch_norm, x, mean, var, w, b), expected[0], **close)
    for groups in (1, 3):
        grouped = run(jk.group_norm, x, groups, w, b)
        unit = normalize(x.reshape(shape[0], groups, -1), None, None, 1e-5, (2,))[0].reshape(shape)
        np.testing.assert_allclose(grouped, unit * w[:, None, None] + b[:, None, None], **close)
    assert (y.strides, y.dtype) == (grouped.strides, grouped.dtype) == (x.strides, x.dtype)


def test_narrow_inputs_are_not_widened_in_memory(native):
    x = np.ones((8, 3, 20, 20), "float16")
    assert lowered_call(jk.batch_norm, x).plan.arena_bytes < x.nbytes / 4


def test_statistics_of_infinite_rows(level):
    y, mean, var = jk.layer_norm(np.float32([[1, 2, np.inf], [np.inf, 0, -np.inf]]), return_stats=True)
    np.testing.assert_array_equal(mean, [np.inf, np.nan])
    assert np.isnan(y).all() and np.isnan(var).all()


def test_wider_parameters_widen_the_result(level):
    x, mean = np.full((2, 3), 1000, "float32"), np.full(3, 1000 - 1e-9)
    assert jk.layer_norm(x, mean).dtype == jk.group_norm(x, 1, None, mean).dtype == "float64"
    np.testing.assert_allclose(jk.batch_norm(x, mean, np.ones(3), eps=0), x - mean, rtol=1e-14)


def test_bad_arguments():
    x = np.ones((2, 6, 4), "float32")
    with pytest.raises(ValueError, match=r"weight must have shape \(4,\), not \(6,\)"):
        jk.layer_norm(x, np.ones(6))
    with pytest.raises(ValueError, match="groups must divide the 6 channels"):
        jk.group_norm(x, 4)
    with pytest.raises(ValueError, match="var is None"):
        jk.batch_norm(x, np.ones(6))
    with pytest.raises(ValueError, match=r"eps must be between 0 and inf, not -1"):
        jk.rms_norm(x, eps=-1.0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, b: jk.softmax(x + b, 1) * w,
        lambda x, w, b: jk.log_softmax(x * w + b),
        jk.layer_norm,
        lambda x, w, b: jk.add(*jk.layer_norm(x * w + b, return_stats=True)[1:]),
        lambda x, w, b: jk.rms_norm(x, w) + b,
        lambda x, w, b: jk.add(*jk.rms_norm(x * w + b, return_stats=True)[1:]),
        lambda x, w, b: jk.group_norm(x, 2, w, b),
        lambda x, w, b: jk.batch_norm(x, None, None, w, b),
        lambda x, w, b: jk.batch_norm(x, b, w * w + 1, w, b),
    ],
)
def test_gradients(rng, function):
    assert_gradient(function, rng.standard_normal((8, 4, 4)), *rng.standard_normal((2, 4)))


@pytest.mark.parametrize(
    "attrs",
    [
        jk.Softmax(axis=0),
        jk.LayerNorm(24),
        jk.GroupNorm(6, 2),
        jk.BatchNorm(5),
        jk.Reduction("logsumexp", axis=1),
    ],
)
def test_candidates_agree(rng, attrs):
    arguments = [rng.random(x.shape, "float32") for x in attrs.example()]
    *generated, reference = jk.candidates(attrs)
    assert reference.name == "reference"
    for kernel in generated:
        np.testing.assert_allclose(kernel(*arguments), reference(*arguments), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("last", [False, True])
def test_statistics_of_a_batch_whose_first_image_differs(native, rng, last):
    x = images(rng, (8, 3, 20, 20), "float32", last)
    x[0] += 1000
    expected = normalize(x, None, None, 1e-5, (0, 2, 3))
    for result, wanted in zip(run(jk.batch_norm, x, return_stats=True), expected, strict=True):
        np.testing.assert_allclose(result, wanted.squeeze(), rtol=5e-6)
