"""Narrow constants, and products of narrow floats and of bytes."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import jitkern as jk
from support import guarded, isa_level, run

NARROW = ["bfloat16", "float16", "int8"]


@pytest.fixture(params=["avx512", "avx512_core", "avx2_vnni", "avx2"])
def extension(request):
    """Run with and without the dot-product instructions."""
    with isa_level(request.param):
        yield request.param


@pytest.mark.parametrize("storage", NARROW)
@pytest.mark.parametrize("shape", [(1, 70, 131), (15, 100, 2101), (20, 3, 65)])
def test_linear_stays_within_the_stated_error(extension, rng, storage, shape):
    m, n, k = shape
    x, bias = guarded(rng.standard_normal((m, k), "float32")), rng.standard_normal(n, "float32")
    weight = jk.constant(rng.standard_normal((n, k)), dtype=storage)
    w = np.asarray(weight, np.float64)
    result = run(jk.linear, x, weight, bias)
    rounding = {"bfloat16": abs(x) * 2.0**-8, "float16": 0, "int8": abs(x).max(1, keepdims=True) / 254}[
        storage
    ]
    assert result.dtype == np.float32
    assert (abs(result - (x @ w.T + bias)) <= (rounding + abs(x) * 1e-6) @ abs(w.T)).all()


@pytest.mark.parametrize("storage", NARROW)
def test_exact_numbers_give_exact_products_through_views(extension, rng, storage):
    x, w = rng.integers(-127, 128, (9, 35)).astype("float32"), rng.integers(-127, 128, (40, 35))
    x[:, :2], w[:, 0] = (127, -127), 127
    w = w * 2.0 ** rng.integers(-2, 3, (40, 1))
    weight = jk.constant(w, dtype=storage)
    np.testing.assert_array_equal(jk.linear(x, weight), x @ w.T)
    np.testing.assert_array_equal(jk.jit(lambda x, w: x @ w[7:27].T)(x, weight), x @ w[7:27].T)
    along_k = rng.standard_normal((5, 40), "float32")
    np.testing.assert_allclose(jk.matmul(along_k, weight), along_k @ w, atol=0.02 * abs(along_k @ w).max())


@pytest.mark.parametrize("storage", NARROW)
def test_special_values_stay_in_their_row(level, storage):
    x = np.ones((4, 33), "float32")
    x[1, 32], x[2], x[3, 0] = np.nan, 0, np.inf
    result = jk.linear(x, jk.constant(np.ones((24, 33)), dtype=storage))
    np.testing.assert_allclose(result[:3], np.broadcast_to([[33], [np.nan], [0]], (3, 24)), rtol=1e-6)
    assert not np.isfinite(result[3]).any()


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_results_keep_the_dtype_of_the_activations(level, dtype):
    weight, bias = jk.constant(np.eye(16), dtype="int8"), jk.constant(np.ones(16), dtype="bfloat16")
    result = jk.linear(np.full((2, 16), 2, dtype), weight, bias)
    assert result.dtype == dtype
    np.testing.assert_allclose(result, 3, rtol=1e-6)


def test_bfloat16_rounds_as_ml_dtypes_does(rng):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    x = (
        np.append(rng.integers(2**32, size=5000), [0x3F808000, 0x3F818000, 0x7F800001])
        .astype("uint32")
        .view("float32")
    )
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(jk.constant(x, dtype="bfloat16"), x.astype(bfloat16).astype("float32"))
    assert np.asarray(jk.constant(1 + 2.0**-8 + 2.0**-40, dtype="bfloat16")) == 1 + 2.0**-7


@pytest.mark.parametrize("storage", NARROW)
def test_constants_pickle_as_stored_and_serve_as_any_input(level, rng, storage):
    w = rng.standard_normal((64, 100), "float32")
    weight = jk.constant(w, dtype=storage)
    data = pickle.dumps(weight)
    assert len(data) < 0.55 * w.nbytes
    np.testing.assert_array_equal(jk.negative(pickle.loads(data)), -np.asarray(weight))
    np.testing.assert_allclose(weight, w, atol=0.02)


def test_bfloat16_constants_need_no_ml_dtypes():
    script = """import sys; sys.modules["ml_dtypes"] = None
import numpy as np, jitkern as jk
w = jk.constant(np.ones((24, 5)), dtype="bfloat16")
assert (jk.linear(np.ones((3, 5), "float32"), w) == 5).all() and (jk.negative(w) == -1).all()"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_unsupported_dtype_is_refused():
    with pytest.raises(ValueError, match=r"dtype must be one of .* not 'int16'"):
        jk.constant(np.ones(3), dtype="int16")


@pytest.mark.parametrize(
    ("dtype", "wrap", "order", "k"),
    [
        ("uint8", np.asarray, "C", 2051),
        ("int8", jk.constant, "C", 2051),
        ("uint8", np.asarray, "F", 2051),
        ("int8", np.asarray, "F", 2052),
    ],
)
def test_bytes_multiply_exactly(extension, rng, dtype, wrap, order, k):
    a = guarded(rng.integers(256, size=(2, 11, k)).astype(dtype))
    b = guarded(rng.integers(256, size=(k, 37)).astype("int8", order=order))
    result = run(jk.matmul, a, wrap(b))
    assert result.dtype == np.int32
    np.testing.assert_array_equal(result, a.astype("int64") @ b.astype("int64"))


@pytest.mark.parametrize(("dtype", "rows"), [("uint8", 1), ("int8", 2), ("uint8", 3)])
def test_few_rows_of_bytes_read_a_plain_matrix_in_place(extension, rng, dtype, rows):
    a = guarded(rng.integers(256, size=(rows, 515)).astype(dtype))
    b = guarded(rng.integers(256, size=(515, 37)).astype("int8"))
    assert "int32 by int8 product" in str(jk.explain(jk.matmul, a, b))
    np.testing.assert_array_equal(run(jk.matmul, a, b), a.astype("int64") @ b)
    np.testing.assert_array_equal(run(jk.quantized_matmul, a, b, a_zero_point=3), (a - 3.0) @ b)


@pytest.mark.parametrize(
    ("dtype", "m", "n", "k"), [("uint8", 1, 301, 204), ("int8", 3, 150, 1028), ("uint8", 70, 3, 132)]
)
def test_thin_products_of_bytes_are_dot_products(extension, rng, dtype, m, n, k):
    a = guarded(rng.integers(256, size=(m, k)).astype(dtype))
    b = guarded(rng.integers(256, size=(n, k)).astype("int8")).T
    assert "in dot products" in str(jk.explain(jk.matmul, a, b))
    np.testing.assert_array_equal(run(jk.matmul, a, b), a.astype("int64") @ b)


def test_bytes_do_not_saturate(extension):
    assert jk.matmul(np.full(64, 255, "uint8"), np.full(64, 127, "int8")) == 2_072_640


def test_bfloat16_is_summed_in_float32(extension):
    ones = np.ones((40, 1025), pytest.importorskip("ml_dtypes").bfloat16)
    result = jk.matmul(ones, ones.T)
    assert result.dtype == ones.dtype
    assert (result == 1024).all()


def test_scales_and_zero_points(level, rng):
    a, b = rng.integers(256, size=(9, 50), dtype="uint8"), rng.integers(-128, 128, (50, 21), dtype="int8")
    scales, zeros = rng.random(21, "float32"), rng.integers(-5, 5, 21)
    result = jk.quantized_matmul(a, jk.constant(b), 0.5, scales, 100, zeros)
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, 0.5 * (a - 100.0) @ ((b - zeros) * scales), rtol=1e-6)
    with pytest.raises(TypeError, match="a_zero_point must be an integer"):
        jk.quantized_matmul(a, b, a_zero_point=0.5)


@pytest.mark.parametrize("storage", NARROW)
def test_a_narrow_constant_may_be_the_left_operand(native, rng, storage):
    weight, x = jk.constant(rng.standard_normal((40, 50)), dtype=storage), rng.standard_normal(50, "float32")
    np.testing.assert_allclose(run(jk.matmul, weight, x), np.asarray(weight) @ x, atol=0.2)
