"""matmul, gemm and linear against NumPy in float64."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jitkern as jk
from jitkern.graph.explain import lowered_call
from jitkern.runtime import host
from support import assert_gradient, guarded, implementations, isa_level, run, steps

# Each reaches another path: tails, few rows, dot products, swapped operands, several blocks and groups.
SHAPES = [
    (1, 1, 1), (3, 3, 3), (23, 23, 23), (13, 70, 600), (1, 300, 100), (37, 1, 50), (50, 3, 70),
    (5, 41, 130), (1, 1, 777), (131, 290, 530), (30, 17, 1), (2, 3, 40_000), (70, 18, 200), (16, 70, 140),
    (9, 300, 600), (60, 65, 100), (100, 150, 7), (75, 15, 600), (611, 20, 33), (2, 500, 300), (24, 16, 512),
    (2, 99, 2), (1, 203, 1101), (301, 2, 131), (4, 403, 701), (3, 57, 1001),
]  # fmt: skip


def assert_product(result, a, b, extra=0.0):
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    expected = a @ b + extra
    bound = 8 * np.finfo(result.dtype).eps * (abs(a) @ abs(b) + abs(extra))
    assert result.shape == expected.shape
    assert (abs(result - expected) <= bound).all()


def normal(rng, shape, dtype="float32", order="C"):
    return guarded(rng.standard_normal(shape).astype(dtype, order=order))


@pytest.mark.parametrize("orders", ["CC", "CF", "FC"])
@pytest.mark.parametrize("shape", SHAPES)
def test_shapes_and_orders(native, rng, shape, orders):
    m, n, k = shape
    dtype = "float64" if (SHAPES.index(shape) + orders.find("F") + len(native) // 2) % 2 else "float32"
    a, b = normal(rng, (m, k), dtype, orders[0]), normal(rng, (k, n), dtype, orders[1])
    assert_product(run(jk.matmul, a, b, out=guarded(np.empty((m, n), dtype))), a, b)


@pytest.mark.parametrize("shape", [(1, 70, 40), (4, 300, 1100), (16, 200, 520), (45, 10, 128), (20, 67, 130)])
@pytest.mark.parametrize("wrap", [np.asarray, jk.constant])
def test_linear_is_one_step_with_its_epilogue(native, rng, shape, wrap):
    m, n, k = shape
    x, w, bias, residual = (normal(rng, each) for each in ((2, m, k), (n, k), (n,), (2, m, n)))
    arguments, options = (x, wrap(w), bias), {"residual": residual, "post": jk.tanh}
    expected = np.tanh(x.astype("float64") @ w.T + bias + residual)
    np.testing.assert_allclose(run(jk.linear, *arguments, **options), expected, atol=1e-4)
    if wrap is jk.constant:
        assert len(implementations(jk.linear, *arguments, **options)) == 1


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("n", "k"), [(3, 3), (1, 2), (2, 4), (1, 6), (7, 14), (4, 3), (7, 5)])
def test_short_rows_take_an_epilogue_and_keep_nan_to_themselves(native, rng, dtype, n, k):
    x, w, bias, residual = (normal(rng, each, dtype) for each in ((101, k), (n, k), (n,), (101, n)))
    x[50, 0] = np.nan
    for rows in (x, guarded(np.asfortranarray(x))):
        result = run(jk.linear, rows, w, bias, residual=residual)
        np.testing.assert_allclose(result, x @ w.T + bias + residual, atol=1e-5)


@pytest.mark.parametrize(
    "shapes", [((5, 37, 3), (5, 3, 2)), ((70, 3), (2, 3, 2)), ((2, 1, 45, 2), (3, 2, 1))]
)
def test_stacks_of_short_rows(native, rng, shapes):
    a, b = (normal(rng, shape) for shape in shapes)
    assert "short rows" in str(jk.explain(jk.matmul, a, b))
    assert_product(run(jk.matmul, a, b), a, b)
    assert_product(run(jk.matmul, b.mT, a.mT), b.mT, a.mT)
    assert_product(run(jk.gemm, a, b, b[0, 0]), a, b, b[0, 0])


@pytest.mark.parametrize(("k", "dtype"), [(2, "f4"), (3, "f8"), (7, "f4"), (12, "f8")])
def test_a_matrix_by_transposed_points(native, rng, k, dtype):
    a, points = (guarded(rng.integers(-9, 9, shape).astype(dtype)) for shape in ((9, k), (1003, k)))
    assert len(steps(jk.matmul, a, points.T)) == 1
    np.testing.assert_array_equal(run(jk.matmul, a, points.T), a @ points.T)


@pytest.mark.parametrize(("n", "k"), [(1, 1), (3, 1), (1, 2), (1, 64)])
def test_a_sum_of_negative_zeros_is_positive(native, n, k):
    a, b = np.zeros((5, 1, k), "float32"), np.full((5, k, n), -1, "float32")
    assert not np.signbit(run(jk.matmul, a, b)).any()


@pytest.mark.parametrize("dtype", ["int64", "int32", "uint64", "uint32", "int16", "uint8", "bool"])
def test_integers_wrap_as_in_numpy(native, rng, dtype):
    shapes = [(13, 70, 600), (1, 300, 100), (37, 1, 50), (101, 3, 3), (101, 2, 5), (2, 3, 9000), (1, 1, 40)]
    for m, n, k in shapes if dtype in ("int64", "int32") else shapes[:1]:
        a, b = (rng.integers(-(2**63), 2**63, shape) for shape in ((m, k), (k, n)))
        a, b = (guarded(x % 29 == 0 if dtype == "bool" else x.astype(dtype)) for x in (a, b))
        for right in (b, np.asfortranarray(b)):
            np.testing.assert_array_equal(run(jk.matmul, a, right), a @ b, strict=True)


@given(st.data())
def test_any_batches_and_strides(data):
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    m, n, k = (data.draw(st.integers(1, 40)) for _ in range(3))
    dtype = data.draw(st.sampled_from(["float16", "float32", "float64"]))

    def operand(*shape):
        batch = data.draw(st.sampled_from([(), (3,), (2, 1), (2, 3)]))
        x = guarded(
            rng.integers(-3, 4, (*batch, *shape)).astype(dtype, order=data.draw(st.sampled_from("CF")))
        )
        return data.draw(
            st.sampled_from([x, x[..., ::-1, :], x[..., ::-1], np.broadcast_to(x[..., :1, :], x.shape)])
        )

    a, b = operand(m, k), operand(k, n)
    with isa_level(data.draw(st.sampled_from(["avx2", jk.isa()]))):
        np.testing.assert_array_equal(run(jk.matmul, a, b), a @ b)


@pytest.mark.parametrize(
    ("shape", "order", "forms"),
    [
        ((300, 300, 300), "C", ["tiles"]),
        ((1000, 3, 500), "F", ["dot products"]),
        ((2, 1000, 500), "F", ["dot products"]),
        ((5000, 3, 3), "C", ["short rows"]),
        ((1, 5000, 3), "F", ["short rows"]),
    ],
)
def test_the_form_suits_the_shape(native, shape, order, forms):
    m, n, k = shape
    a, b = np.ones((m, k), "float32"), np.ones((k, n), "float32", order)
    assert [step.partition(" in ")[2] for step in steps(jk.matmul, a, b) if "product" in step] == forms


@pytest.mark.parametrize("shapes", [((3, 2100), (2100, 2100)), ((1100, 9, 30), (1100, 30, 40))])
def test_operands_that_are_fetched_ahead(native, rng, shapes):
    a, b = (guarded(rng.integers(-3, 4, shape, "int8").astype("float32")) for shape in shapes)
    np.testing.assert_array_equal(run(jk.matmul, a, b), a @ b)


@pytest.mark.parametrize(("n", "order"), [(3, "C"), (35, "C"), (35, "F")])
def test_a_large_float16_operand_is_not_copied(native, rng, n, order):
    a, b = normal(rng, (901, 301), "float16", order), normal(rng, (301, n))
    assert_product(run(jk.matmul, a, b), a, b)
    assert "float16[901, 301]] ->" not in str(jk.explain(jk.matmul, a, b))


@pytest.mark.parametrize(
    ("shape", "dtype", "order"),
    [((65, 100), "float32", "C"), ((211, 600), "float32", "F"), ((301, 70), "float64", "C")],
)
def test_a_matrix_by_its_transpose_is_symmetric(native, rng, shape, dtype, order):
    x, other = (normal(rng, shape, dtype, order) for _ in range(2))
    out = guarded(np.empty((len(x), len(x)), dtype))
    for y in (other, x, other, x):
        out[...] = np.nan
        assert_product(run(jk.matmul, x, y.T, out=out), x, y.T)
    np.testing.assert_array_equal(out, out.T)


def test_a_fortran_out_is_written_directly(native, rng):
    a, b, out = normal(rng, (50, 9)), normal(rng, (9, 40)), normal(rng, (50, 40), order="F")
    assert run(jk.matmul, a, b, out=out) is out
    assert_product(out, a, b)
    assert "copy" not in str(jk.explain(jk.matmul, a, b, out=out))


def test_float16_partial_sums_stay_in_float32(native):
    a, b = np.ones((400, 1030), "float16"), np.ones((1030, 20), "float16")
    b[:515], b[515:] = 1000, -1000
    assert not run(jk.matmul, a, b).any()


@pytest.mark.parametrize(
    "shapes",
    [
        ((5,), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 3, 5), (5,)),
        ((0, 4), (4, 3)),
        ((3, 0), (0, 2)),
        ((0, 2, 2), (2, 2)),
    ],
)
def test_vectors_and_empty_arrays(level, rng, shapes):
    a, b = (rng.standard_normal(shape) for shape in shapes)
    assert_product(jk.matmul(a, b), a, b)


@pytest.mark.parametrize(
    "dtypes",
    [("float32", "float64"), ("int64", "float32"), ("float64", "int8"), ("int32", "int32"), ("bool", "bool")],
)
def test_dtypes_promote_as_in_numpy(level, rng, dtypes):
    a, b = (rng.integers(3, size=(20, 20)).astype(dtype) for dtype in dtypes)
    for right in (b, jk.constant(np.asfortranarray(b))):
        np.testing.assert_array_equal(jk.matmul(a, right), a @ b, strict=True)


def test_special_values(level):
    a, b = np.ones((9, 20), "float32"), np.ones((20, 19), "float32")
    a[8, 19], a[3, 0], b[0, 18] = np.nan, np.inf, 0
    with np.errstate(invalid="ignore"):
        for right in (b, np.asfortranarray(b), jk.constant(b)):
            np.testing.assert_array_equal(jk.matmul(a, right), a @ b)


def test_a_long_sum_stays_accurate(native):
    x = np.full(3_000_000, 0.1, "float32")
    assert run(jk.matmul, x, x) == pytest.approx(x.size * float(x[0]) ** 2, rel=2e-6)


def test_out_may_be_an_input(native, rng):
    a = rng.standard_normal((30, 30))
    expected = a @ a
    np.testing.assert_allclose(jk.matmul(a, a, out=a), expected, atol=1e-12)


def test_gemm(level, rng):
    a, b, c = normal(rng, (9, 7)), normal(rng, (7, 20)), normal(rng, (9, 20))
    np.testing.assert_allclose(jk.gemm(a, b, c, 2, -0.5), 2 * a @ b - 0.5 * c, atol=1e-5)
    np.testing.assert_allclose(jk.gemm(a, b, c[0]), a @ b + c[0], atol=1e-5)
    assert_product(jk.gemm(a, b, c * np.nan, 1, 0.0), a, b)
    assert_product(jk.gemm(a, b), a, b)


@pytest.mark.parametrize("shape", [(200, 300, 600), (1, 1000, 700), (900, 1, 700), (4, 4, 70_000)])
@pytest.mark.parametrize("wrap", [np.asarray, jk.constant])
def test_threads_change_no_bit(rng, shape, wrap):
    m, n, k = shape
    a, b, before, results = normal(rng, (m, k)), normal(rng, (k, n)), jk.get_num_threads(), []
    try:
        for count in (1, 2, 7):
            jk.set_num_threads(count)
            results.append(jk.matmul(a, wrap(b)))
    finally:
        jk.set_num_threads(before)
    assert len({result.tobytes() for result in results}) == 1
    assert_product(results[0], a, b)


@pytest.mark.parametrize("wrap", [np.asarray, jk.constant])
def test_new_row_counts_generate_few_kernels(rng, wrap):
    x, b = normal(rng, (400, 50)), normal(rng, (50, 70))
    right, before = wrap(b), jk.cache_info().entries
    for m in range(1, 400):
        assert_product(jk.matmul(x[-m:], right), x[-m:], b)
    assert jk.cache_info().entries - before <= 16


def test_every_length_may_change_at_run_time(native, rng):
    for m, n, k in rng.integers(9, 64, (12, 3)):
        a, b = normal(rng, (m, k)), normal(rng, (k, n))
        assert_product(jk.matmul(a, b), a, b)
        assert_product(jk.matmul(b.T, a.T), b.T, a.T)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("m", "n"), [(1, 3), (2, 20), (7, 50), (20, 9)])
def test_run_time_lengths_change_no_bit(native, rng, m, n, order):
    general = jk.jit(lambda a, b: a @ b)
    for k in (33, 37, 42, 47):  # the last two share a plan that reads k at run time
        a, b = normal(rng, (m, k)), normal(rng, (k, n), order=order)
        result = general(a, b)
    np.testing.assert_array_equal(result, jk.jit(lambda a, b: a @ b)(a, b))


@pytest.mark.parametrize(
    "shapes", [((4, 5), (5, 3)), ((2, 4, 5), (5, 3)), ((4, 5), (2, 5, 3)), ((5,), (5, 3))]
)
def test_gradients(rng, shapes):
    assert_gradient(jk.matmul, *(rng.standard_normal(shape) for shape in shapes))


def test_the_gradient_of_linear_is_generated_code(native, rng):
    x, w, bias = (rng.standard_normal(shape) for shape in ((2, 9, 20), (11, 20), (11,)))
    assert_gradient(lambda x, w, bias: jk.linear(x, w, bias, post=jk.tanh), x, w, bias)
    run(jk.grad(lambda x, w: jk.linear(x, w).sum(), argnums=(0, 1)), x, w)


def test_every_candidate(rng):
    x, w = normal(rng, (10, 24)), normal(rng, (20, 24))
    for attrs, right in ((jk.MatMul(n=20, k=24), w.T), (jk.Linear(24, 20), w)):
        kernels = jk.candidates(attrs)
        assert [each.name for each in (kernels[0], kernels[-1])] == [f"jit:{jk.isa()}", "reference"]
        for kernel in kernels:
            assert_product(kernel(x, right), x, w.T)


@pytest.mark.parametrize(
    ("function", "shapes", "message"),
    [
        (jk.matmul, [(2, 3), (4, 5)], r"\(2, 3\).*\(4, 5\)"),
        (jk.matmul, [(2, 2, 2), (3, 2, 2)], r"\(2, 2, 2\).*\(3, 2, 2\)"),
        (jk.matmul, [(), (2,)], "must each have an axis"),
        (jk.gemm, [(2, 3), (3, 4), (3, 4)], r"c of shape \(3, 4\)"),
        (jk.linear, [(2, 3), (3, 4)], r"\(2, 3\).*\(3, 4\)"),
        (jk.linear, [(2, 3), (4, 3), (3,)], r"bias must have shape \(4,\)"),
    ],
)
def test_mismatched_shapes_are_shown(function, shapes, message):
    with pytest.raises(ValueError, match=message):
        function(*map(np.ones, shapes))


@pytest.mark.parametrize("stack", [(3, 4), (33, 4), (2, 3, 4)])
def test_a_few_scattered_rows_of_each_matrix(native, rng, stack):
    a, b = normal(rng, (*stack, 20))[..., 1:, :], normal(rng, (20, 35))
    assert_product(run(jk.matmul, a, b), a, b)


@pytest.mark.parametrize(
    ("rows", "order", "wrap"),
    [
        (1, "C", np.asarray),
        (7, "C", np.asarray),
        (4, "C", jk.constant),
        (301, "F", np.asarray),
        (301, "C", np.asarray),
    ],
)
def test_tiles_prefetch_a_distant_matrix(native, rng, monkeypatch, rows, order, wrap):
    monkeypatch.setattr(host, "cache_sizes", lambda: host.CacheSizes(4096, 16384, 65536))
    a, b = normal(rng, (rows, 131), order=order), normal(rng, (131, 320))
    assert_product(run(jk.matmul, a, wrap(b)), a, b)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_two_columns_are_multiplied_where_they_are(native, rng, dtype):
    for rows in (2, 37, 30_001):
        table = guarded(rng.integers(-5, 6, (3, rows, 2)).astype(dtype))
        for a, b in ((table[0, :, 0], table[0, :, 1]), (table[:, None, :, 0], table[0, ::-1, 1:])):
            assert (run(jk.matmul, a, b) == a @ b).all()
            assert lowered_call(jk.matmul, a, b).plan.arena_bytes < 10_000
