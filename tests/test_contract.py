"""Promises that the public functions and kernel objects share, in the spellings that users try."""

import tracemalloc

import numpy as np
import pytest

import jitkern as jk

X = np.arange(12, dtype=np.float32).reshape(3, 4)
IMAGE = X.reshape(1, 1, 3, 4)


@pytest.mark.parametrize(
    ("attrs", "function", "arguments", "options"),
    [
        (jk.MatMul(), jk.matmul, {"a": X, "b": X.T}, {}),
        (jk.Linear(4, 3), jk.linear, {"x": X, "weight": X, "bias": X[:, 0]}, {}),
        (jk.Conv(1, 1, [3, 4]), jk.conv, {"x": IMAGE, "weight": IMAGE}, {}),
        (jk.ConvTranspose(1, 1, [3, 4]), jk.conv_transpose, {"x": IMAGE, "weight": IMAGE}, {}),
        (jk.Reduction("sum", [0]), jk.sum, {"x": X}, {"axis": 0}),
        (jk.Concat(1), jk.concat, {"arrays": [X, X]}, {"axis": 1}),
        (jk.WeightedSum(2), jk.weighted_sum, {"arrays": (X, X), "scales": [1.0, 2.0]}, {}),
        (jk.Pad([[1, 0], [0, 2]]), jk.pad, {"x": X, "value": 5}, {"widths": [[1, 0], [0, 2]]}),
        (jk.Pool("avg", [2, 2], padding=[1, 0]), jk.avg_pool, {"x": IMAGE}, {"size": 2, "padding": (1, 0)}),
        (jk.Resample([2, 5]), jk.resample, {"x": IMAGE}, {"size": (2, 5)}),
        (jk.Resample(5), jk.resample, {"x": IMAGE}, {"size": 5}),
    ],
)
def test_a_kernel_takes_the_arguments_of_its_function(attrs, function, arguments, options):
    kernel, expected = jk.kernel(attrs), function(**arguments, **options)
    for result in (
        kernel(**arguments),
        kernel(*arguments.values()),
        jk.jit(lambda x: kernel(**x))(arguments),
    ):
        np.testing.assert_array_equal(result, expected, strict=True)
    with pytest.raises(TypeError, match=next(iter(arguments))):
        kernel()


def test_a_kernel_takes_the_options_that_its_attributes_leave_open():
    np.testing.assert_array_equal(jk.kernel(jk.Eltwise("gelu"))(X, approximate="tanh"), jk.gelu(X, "tanh"))
    _, mean, _ = jk.kernel(jk.LayerNorm(4))(X, return_stats=True)
    assert mean.ravel().tolist() == [1.5, 5.5, 9.5]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jk.add(X, y=X.T), r"x is \(3, 4\), y is \(4, 3\)"),
        (lambda: jk.clip(X, 0, X.T), r"x is \(3, 4\), high is \(4, 3\)"),
        (lambda: jk.weighted_sum([X, X.T], [1, 2]), r"arrays\[1\] is \(4, 3\)"),
        (lambda: jk.jit(lambda a: a * a.T)(X), r"\(3, 4\) and \(4, 3\)"),
        (lambda: jk.pad(X, 2**62), "too large"),
    ],
)
def test_errors_say_what_is_wrong(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_dtype_argument_selects_a_plan():
    convert = jk.jit(lambda x, dtype: x.astype(dtype))
    for dtype in (np.float64, np.dtype("int32"), np.dtype("int8"), int, "float16") * 2:
        np.testing.assert_array_equal(convert(X, dtype), X.astype(dtype), strict=True)


def test_numbers_that_a_function_derives_or_captures_generate_no_code(native):
    scaled = jk.jit(lambda x: x / len(x) + np.sqrt(len(x)))
    gradient = jk.grad(lambda x: (x * x).sum() / len(x))
    for count in range(100, 112):
        if count == 106:
            misses = jk.cache_info().misses
        x = np.full((count, 16), 2.0)
        np.testing.assert_allclose(scaled(x), 2 / count + count**0.5)
        np.testing.assert_allclose(gradient(x), 4 / count)
        np.testing.assert_array_equal(jk.linear(X, X, post=lambda y, count=count: y * count), X @ X.T * count)
    assert jk.cache_info().misses == misses


def test_bool_arguments_count_as_in_python():
    assert jk.jit(lambda a, b: (a + b, a - b, -a, a & b))(True, True) == (2, 0, -1, True)


def test_argnums_may_count_from_the_end():
    np.testing.assert_array_equal(jk.grad(lambda x, y: (x * y).sum(), argnums=-1)(X, X + 1), X)


LAYOUTS = {
    "cropped": lambda x: x[:, :, 1:, 3:],
    "cropped channels-last": lambda x: x.transpose(0, 3, 1, 2)[:, :, 1:, 3:],
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_flat_argmax_copies_nothing(native, rng, layout):
    x = layout(rng.integers(0, 999, (4, 30, 64, 64)).astype(np.float32))
    jk.cache_clear()  # drops spare memory, in which a copy would not show
    jk.explain(jk.argmax, x)
    tracemalloc.start()
    result = jk.argmax(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result == np.argmax(x) and peak < x.nbytes / 2


def test_flat_argmax_takes_the_first_nan_or_maximum(level):
    x = np.zeros((40, 30)).T
    for place, value in (((20, 3), 1), ((5, 39), 1), ((29, 0), np.nan), ((6, 7), np.nan)):
        x[place] = value
        assert jk.argmax(x) == np.argmax(x)
