"""The rows generator and fusion, on drawn programs, layouts and sizes."""

import itertools

import numpy as np
import pytest

import jitkern as jk
from jitkern.graph.basic import assign, copy, reduce
from jitkern.graph.explain import lowered_call
from jitkern.graph.function import Function
from jitkern.reference.normalization import normalize, softmax
from support import guarded, implementations, run, threads


def laid_out(rng, array):
    """Return the same values with drawn strides."""
    kind = rng.integers(7)
    if kind == 4 and array.ndim:
        step = rng.integers(2, 6)
        spaced = np.repeat(array, step, -1)[..., : (array.shape[-1] - 1) * step + 1]
        return guarded(np.ascontiguousarray(spaced))[..., ::step]
    if kind == 0:
        return np.asfortranarray(array)
    if kind == 1 and array.ndim:
        return np.flip(np.flip(array, -1).copy(), -1)
    if kind == 2 and array.ndim:
        return np.concatenate([array, array], -1)[..., : array.shape[-1]]
    return guarded(array, at_end=kind != 3)


def drawn_shape(rng):
    return tuple(int(rng.choice([1, 2, 3, 5, 8, 10, 16, 19, 33, 70])) for _ in range(rng.integers(1, 4)))


@pytest.mark.parametrize("seed", range(4))
def test_broadcast_maps(native, seed):
    rng = np.random.default_rng(seed)
    function = Function(lambda x, y, z: jk.where(x > y, x * y - z, z + 2))
    for _ in range(12):
        shape = drawn_shape(rng)
        shapes = [shape] + [[size if rng.random() < 0.6 else 1 for size in shape] for _ in range(2)]
        dtypes = rng.choice(["float32", "float32", "float32", "float64", "int16"], 3)
        x, y, z = (
            laid_out(rng, rng.integers(-9, 9, s).astype(t)) for s, t in zip(shapes, dtypes, strict=True)
        )
        result, expected = run(function, x, y, z), np.where(x > y, x * y - z, z + 2)
        np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("seed", range(4))
def test_several_passes_over_any_axes(native, seed):
    def program(x, w, axes, fold, exp):
        e = exp(x - fold("max", x, axes))
        total = fold("sum", e * w, axes)
        return e / total + w, total

    rng = np.random.default_rng(seed)
    for _ in range(8):
        shape = drawn_shape(rng)
        axes = tuple(axis for axis in range(len(shape)) if rng.random() < 0.5) or (len(shape) - 1,)
        dtype = rng.choice(["float32", "float64"])
        x = laid_out(rng, rng.standard_normal(shape).astype(dtype))
        w = laid_out(rng, rng.random([size if rng.random() < 0.6 else 1 for size in shape]).astype(dtype) + 1)
        results = run(Function(lambda x, w: program(x, w, axes, reduce, jk.exp)), x, w)  # noqa: B023
        in_numpy = lambda name, x, axes: getattr(np, name)(x, axes, keepdims=True)  # noqa: E731
        for result, expected in zip(
            results, program(x.astype(float), w, axes, in_numpy, np.exp), strict=True
        ):
            np.testing.assert_allclose(result, expected, rtol=2e-6 if dtype == "float32" else 1e-14)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((600_001,), (0,)),
        ((3, 40_000), (1,)),
        ((9000, 3), (0,)),
        ((2, 2200, 70), (1,)),
        ((700, 2, 900), (0, 2)),
        ((640, 70), (0,)),
        ((70, 1024), (0,)),
    ],
)
def test_long_reductions_run_in_blocks(native, rng, shape, axes):
    x = rng.integers(-4, 9, shape).astype("float32")
    w = rng.integers(1, 4, shape[-1]).astype("float32")
    np.testing.assert_array_equal(run(jk.sum, x, axes), x.sum(axes))
    result = run(Function(lambda x, w: reduce("min", x * w - reduce("max", x, axes), axes) + x), x, w)
    expected = (x * w - x.max(axes, keepdims=True)).min(axes, keepdims=True) + x
    np.testing.assert_array_equal(result, expected)


def test_changing_lengths_share_code(native, rng):
    function = Function(lambda x, w: jk.layer_norm(jk.softmax(x), w))
    misses = []
    for width in (*range(33, 41), *range(200, 212)):
        x, w = guarded(rng.standard_normal((width // 3, width))), guarded(rng.standard_normal(width))
        expected = normalize(softmax(x), w, None, 1e-5, (1,))[0]
        np.testing.assert_allclose(function(x, w), expected, rtol=1e-12, atol=1e-13)
        misses.append(jk.cache_info().misses)
    assert misses[-1] == misses[-8]


@pytest.mark.parametrize("width", [2, 3, 5, 6, 7, 10, 12, 13, 20])
def test_narrow_rows_share_vectors(native, rng, width):
    def program(x, row, column):
        y = x * column + row
        return y, y - jk.sum(y, 1, keepdims=True), jk.argmax(y, 1)

    dtype = "float64" if width % 3 == 0 else "float32"
    x, row, column = (guarded(rng.integers(-4, 5, s).astype(dtype)) for s in ((267, width), (267, 1), width))
    y = x * column + row
    np.testing.assert_array_equal(run(jk.add, x, row), x + row)
    expected = y, y - y.sum(1, keepdims=True), y.argmax(1)
    for result, wanted in zip(run(Function(program), x, row, column), expected, strict=True):
        np.testing.assert_array_equal(result, wanted)


@pytest.mark.parametrize("width", [3, 7])
def test_narrow_rows_with_gaps_are_updated_in_place(native, rng, width):
    table = guarded(rng.standard_normal((50, width + 1), "float32"))
    expected = np.column_stack([table[:, :width] * 2, table[:, width]])
    jk.multiply(table[:, :width], 2, out=table[:, :width])
    np.testing.assert_array_equal(table, expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("shape", "axis"), [((90, 29), 1), ((90, 203), 1), ((40, 90), 0), ((30, 150, 3), 1)])
def test_argmax_finds_the_first_of_ties_and_nans(native, rng, dtype, shape, axis):
    rare = 0.5 / shape[axis]
    values, shares = [-np.inf, 1, np.inf, np.nan], [1 - 5 * rare, 2 * rare, 2 * rare, rare]
    x = guarded(rng.choice(values, shape, p=shares).astype(dtype))
    np.testing.assert_array_equal(run(jk.argmax, x, axis), x.argmax(axis))


def test_bits_do_not_depend_on_earlier_calls(native, rng):
    seasoned = Function(lambda x: jk.softmax(x))
    for shape in ((9, 5), (300, 6), (40, 7), (500, 30), (11, 100), (30, 10), (400, 10), (3, 5000), (70, 3)):
        x = rng.standard_normal(shape, "float32")
        np.testing.assert_array_equal(seasoned(x), Function(lambda x: jk.softmax(x))(x))


def test_transposed_operands(native, rng):
    x, y = rng.standard_normal((2, 37, 37)).astype("float32")
    np.testing.assert_array_equal(run(Function(lambda x, y: x * y - y), x, y.T), x * y.T - y.T)
    expected = x + y.T
    np.testing.assert_array_equal(jk.add(x, y.T, out=x), expected)


def test_every_length_and_alignment(native, rng):
    memory = rng.standard_normal(400).astype("float32")
    for length in (*range(1, 20), 63, 64, 65, 127, 128, 129, 255, 300):
        x, out = guarded(memory[:length]), np.zeros(400, "float32")
        jk.add(x, x, out=out[length % 16 :][:length])
        np.testing.assert_array_equal(out, np.pad(x + x, (length % 16, 400 - length - length % 16)))
        np.testing.assert_array_equal(run(jk.less, x, 0).view("uint8"), x < 0)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float64"])
def test_long_runs_are_copied_as_bytes(native, rng, dtype):
    rows = guarded(rng.integers(0, 100, (20, 4100)).astype(dtype))
    for x in (rows, rows[:, 1:], np.broadcast_to(rows[-1], rows.shape)):
        np.testing.assert_array_equal(run(jk.copy, x), x, strict=True)


@pytest.mark.parametrize(
    "source", ["float64", "float32", "float16", "int64", "int32", "int8", "uint16", "bool"]
)
def test_casts_match_numpy(native, source):
    x = np.array([0, 1, 2.5, 3.75, 100.3, 127, 77.7] * 3).astype(source)
    targets = ["float64", "float32", "float16", "int64", "int32", "int8", "uint8", "bool"]
    results = run(Function(lambda x: [copy(x, target) for target in targets]), x)
    for result, target in zip(results, targets, strict=True):
        np.testing.assert_array_equal(result, x.astype(target), strict=True)


def test_narrow_values_round_and_wrap_within_a_chain(native, rng):
    x = rng.standard_normal(50) * 100
    result = run(Function(lambda x: x.astype("float16").astype("float64") - x), x)
    np.testing.assert_array_equal(result, x.astype("float16").astype("float64") - x)
    small = rng.integers(-128, 128, 50).astype("int8")
    np.testing.assert_array_equal(run(Function(lambda x: (x * x) > x), small), small * small > small)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "uint16", "int16"])
def test_small_elements_share_lanes(native, rng, dtype):
    names = "minimum maximum bitwise_and bitwise_or bitwise_xor logical_and logical_or logical_xor add"
    names += " multiply fmin fmax"
    names += " equal not_equal less less_equal greater greater_equal" + " subtract" * (dtype != "bool")
    x, y = (guarded(rng.choice(np.uint8([0, 0, 1, 2, 127, 128, 255]), 700).view(dtype)) for _ in range(2))

    def program(library, x, y, name):
        function = getattr(library, name)
        signs = abs(x) if dtype == "bool" else library.sign(x) + library.square(abs(x))
        return function(x, y), function(library.invert(library.where(y, x, y)), True), function(signs, y)

    for name in names.split():
        results = run(Function(lambda x, y: program(jk, x, y, name)), x, y)  # noqa: B023
        for result, expected in zip(results, program(np, x, y, name), strict=True):
            np.testing.assert_array_equal(result, expected, strict=True)
    for name, count in itertools.product(("left_shift", "right_shift"), np.array([0, 1, 7, 9, 40, -1])):
        pair = x, count.astype(dtype)
        np.testing.assert_array_equal(getattr(jk, name)(*pair), getattr(np, name)(*pair), strict=True)
    folds = lambda x, y: (x.min(), x.max(), (x < y).sum(), (x == 1).sum(), (x >= y).min())  # noqa: E731
    np.testing.assert_array_equal(run(jk.jit(folds), x, y), folds(x, y))
    column = y[:9, None]
    np.testing.assert_array_equal(run(jk.maximum, x, column), np.maximum(x, column), strict=True)


def test_chains_fuse_through_reshapes_and_reductions(native, rng):
    def program(x, scale):
        total = jk.sum(jk.exp(x * (scale + 1)).reshape([6, 4, 50]), axis=2)
        return x / jk.sqrt(total).reshape([24, 1])

    x = rng.standard_normal((24, 50))
    assert len(implementations(Function(program), x, 0.5)) == 2  # the number, and the loop
    expected = x / np.sqrt(np.exp(x * 1.5).sum(1, keepdims=True))
    np.testing.assert_allclose(run(Function(program), x, 0.5), expected, rtol=1e-14)


def test_reductions_of_one_array_share_a_loop(native, rng):
    x, program = rng.standard_normal((24, 50)), Function(lambda x: (jk.sum(x, 0), jk.max(x * x, 0)))
    assert len(implementations(program, x)) == 1
    np.testing.assert_allclose(run(program, x), [x.sum(0), (x * x).max(0)], rtol=1e-12)


def test_updates_in_place_keep_program_order(native, rng):
    def program(a, b):
        old = a * 2
        assign(a, a + b)
        shifted = a.narrow(0, 1, 39) + old.narrow(0, 0, 39)
        assign(b, a - reduce("max", a, [0]) + old)
        assign(a, b.narrow(0, 39, 40, -1))
        return shifted

    a, b = rng.integers(0, 99, (2, 40)).astype("float32")
    new_b = a + b - (a + b).max() + 2 * a
    expected = (a + b)[1:] + 2 * a[:-1]
    np.testing.assert_array_equal(Function(program)(a, b), expected)
    np.testing.assert_array_equal(b, new_b)
    np.testing.assert_array_equal(a, new_b[::-1])


def test_a_row_value_that_is_used_as_a_column_waits_for_all_rows(native, rng):
    x = rng.integers(0, 9, (20, 20)).astype("float32")
    np.testing.assert_array_equal(run(Function(lambda x: x - jk.sum(x, 1)), x), x - x.sum(1))


def test_maps_become_epilogues(native, rng):
    a, b, bias = (rng.standard_normal(shape) for shape in ((12, 9), (9, 20), (4, 5)))
    function = Function(lambda a, b, bias: jk.relu((a @ b).reshape([12, 4, 5]) + bias))
    assert lowered_call(function, a, b, bias).tasks[-1][0].epilogue
    np.testing.assert_allclose(run(function, a, b, bias), np.maximum((a @ b).reshape(12, 4, 5) + bias, 0))


def test_hundreds_of_terms(native, rng):
    def polynomial(x):
        total = x
        for power in range(200):
            total = total * x + power % 7
        return total

    x = rng.random(700)
    np.testing.assert_array_equal(run(Function(polynomial), x), polynomial(x))


@pytest.mark.parametrize(
    ("shape", "axis"), [((300_000,), 0), ((30_000, 7), 0), ((999, 301), 0), ((999, 301), 1)]
)
def test_bits_depend_on_neither_threads_nor_alignment(native, rng, shape, axis):
    x, results = rng.standard_normal(shape, "float32"), set()
    for count in (1, 2, 3):
        with threads(count):
            moved = np.concatenate([np.zeros(count, "float32"), x.ravel()])[count:].reshape(shape)
            results.add(jk.sum(moved, axis).tobytes() + jk.softmax(moved, axis).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(9, 301), (21, 128), (300, 3)])
def test_results_that_stream_past_the_caches(native, rng, monkeypatch, dtype, shape):
    monkeypatch.setattr("jitkern.generators.rows.launch.LARGE_BYTES", 0)
    x = rng.standard_normal(shape).astype(dtype)
    bodies = (jk.abs, abs(x)), (jk.softmax, softmax(x)), (lambda x: x + x.narrow(0, 0, 1), x + x[0])
    for body, expected in bodies:
        function = Function(lambda x, body=body: body(x))
        for at_end in (True, False):
            out = guarded(np.zeros_like(x), at_end)
            function(guarded(x, at_end), out=out)
            np.testing.assert_allclose(out, expected, rtol=2e-6)


@pytest.mark.parametrize("width", [40, 203, 600])
def test_staggered_passes_with_any_count_of_rows(native, rng, width):
    def program(x, column):
        powers = jk.exp(x - reduce("max", x * column, [1]))
        total = reduce("sum", powers, [1])
        assign(x, powers / total + column)
        return jk.log(total)

    function = Function(program)
    for rows in (2, 5, 17, 18, 35):
        x, column = guarded(rng.standard_normal((rows, width))), guarded(rng.random((rows, 1)))
        powers = np.exp(x - (x * column).max(1, keepdims=True))
        np.testing.assert_allclose(function(x, column), np.log(powers.sum(1, keepdims=True)), rtol=1e-13)
        np.testing.assert_allclose(x, powers / powers.sum(1, keepdims=True) + column, rtol=1e-13)


@pytest.mark.parametrize("width", [7, 130, 333, 600])
def test_strips_of_columns_overlap_unless_in_place(native, rng, width):
    x = guarded(rng.standard_normal((90, width), "float32"))
    expected = softmax(x, 0)
    with threads(3):
        np.testing.assert_array_equal(run(jk.max, x, 0), x.max(0))
        np.testing.assert_allclose(run(jk.softmax, x, 0), expected, rtol=2e-6)
        np.testing.assert_allclose(jk.softmax(x, 0, out=x), expected, rtol=2e-6)


def test_the_quick_maximum_passes_over_nan(native, rng):
    x = np.where(rng.random((30, 200)) < 0.5, np.nan, rng.standard_normal((30, 200)))
    result = run(Function(lambda x: reduce("fmax", x, [1])), x)
    np.testing.assert_array_equal(result, np.nanmax(x, 1, keepdims=True))


@pytest.mark.parametrize("step", [2, 3, 4, 5])
def test_spaced_outputs_keep_their_gaps(native, rng, step):
    x = guarded(rng.standard_normal(63 * step + 1, "float32"))
    expected = np.where(np.arange(x.size) % step, x, -x)
    jk.negative(x[::step], out=x[::step])
    np.testing.assert_array_equal(x, expected)


def test_a_narrow_fastest_axis_is_reduced_last(native, rng):
    x, weight = (rng.integers(0, 99, shape).astype("float32") for shape in ((2, 70, 5, 3), (5, 1)))
    result = run(Function(lambda x, w: x - reduce("max", x * w, [1, 3])), x, weight)
    np.testing.assert_array_equal(result, x - (x * weight).max((1, 3), keepdims=True))


def test_a_product_that_is_summed_down_the_columns_is_not_stored(native, rng):
    x, weight = rng.standard_normal((200, 100)), rng.standard_normal(100)
    gradients = jk.jit(lambda x, weight, grad: jk.vjp(jk.layer_norm, x, weight)[1](grad))
    assert lowered_call(gradients, x, weight, x + 1).plan.arena_bytes < x.nbytes / 4
