"""Promises that the public functions and kernel objects share, in the spellings that users try."""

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
