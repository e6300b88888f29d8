import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import jitkern as jk
from jitkern.graph.arguments import map_tree
from jitkern.reference import movement
from jitkern.runtime.views import numpy_dtype
from support import assert_gradient, channels_last, guarded, run, steps, threads

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
STEPS = jk.constant(np.arange(6, dtype=np.int8).reshape(2, 3))
sizes = st.sampled_from([0, 1, 2, 3, 5, 8, 17, 33])
dtypes = st.sampled_from(["float32", "float64", "float16", "uint8"])


def counting(shape, dtype="float32", last=False, start=1):
    x = ((np.arange(np.prod(shape, dtype=int)) + start) % 251).reshape(shape).astype(dtype)
    return guarded(channels_last(x) if last else x)


def assert_same(result, expected):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert_array_equal(result.astype(np.longdouble), expected.astype(np.longdouble))


@given(st.lists(sizes, max_size=4), st.randoms(), dtypes, st.sampled_from("CF"))
def test_reorder_permutes(level, shape, random, dtype, order):
    x = counting(shape, dtype).transpose(random.sample(range(len(shape)), len(shape)))
    result = run(jk.reorder, x, order=order)
    assert_same(result, x)
    assert result.flags[f"{order}_CONTIGUOUS"]


def test_a_permutation_is_one_transposing_kernel(native):
    x = counting((2, 20, 6, 7))
    assert np.moveaxis(run(jk.reorder, x, order="channels_last"), 1, -1).flags.c_contiguous
    assert str(jk.explain(jk.reorder, x, order="channels_last")).count("Transpose") == 1


def test_swapped_pixels_and_narrow_elements_move_as_runs_of_bytes(native):
    for x in (
        counting((40, 50, 4)).swapaxes(0, 1),
        counting((1001,), "uint8"),
        counting((5, 301), "float16")[::-2, 1:],
    ):
        assert "Splice" in str(jk.explain(jk.reorder, x))
        assert_same(run(jk.reorder, x), x)


def test_reorder_in_place(level):
    x = counting((20, 20))
    expected = x.T.copy()
    assert jk.reorder(x.T, out=x) is x
    assert_same(x, expected)


@pytest.mark.parametrize(
    ("values", "source", "target", "expected"),
    [
        ([np.inf, 3e9, -3e9, np.nan, 0.5, 1.5, -2.5], "float32", "int8", [127, 127, -128, 0, 0, 2, -2]),
        ([np.inf, -1, np.nan, 254.5], "float64", "uint8", [255, 0, 0, 254]),
        ([3e9, -3e9, np.nan, 2.5], "float32", "int32", [2**31 - 1, -(2**31), 0, 2]),
        ([1e19, -1e19, np.nan, 3.5], "float64", "int64", [2**63 - 1, -(2**63), 0, 4]),
        ([300, -300, 2**40], "int64", "int8", [127, -128, 127]),
        ([300, -300, 70000], "int32", "uint16", [300, 0, 65535]),
        ([200, 3], "uint8", "int8", [127, 3]),
        ([-5, 3], "int8", "uint8", [0, 3]),
        ([1 + 2**-11 + 2**-40, 1e5, 6e-8, np.nan], "float64", "float16", [1 + 2**-10, np.inf, 6e-8, np.nan]),
        (
            [1 + 2**-8 + 2**-40, 1 + 2**-8, 2**-133, -np.inf],
            "float64",
            "bfloat16",
            [1 + 2**-7, 1, 2**-133, -np.inf],
        ),
        ([0.0, -0.5, np.nan], "float32", "bool", [False, True, True]),
    ],
)
def test_conversion_rounds_once_and_saturates(level, values, source, target, expected):
    if target == "bfloat16":
        pytest.importorskip("ml_dtypes")
    x, expected = (
        np.tile(np.array(values, source), (19, 1)),
        np.tile(np.array(expected, numpy_dtype(target)), (19, 1)),
    )
    assert_same(run(jk.reorder, x, dtype=target), expected)
    assert_same(run(jk.reorder, x.T, dtype=target), expected.T)


def test_wide_unsigned_integers_saturate_too():
    assert list(jk.reorder(np.array([-1.0, 1e30, 7.5]), dtype="uint64")) == [0, 2**64 - 1, 8]
    assert list(jk.reorder(np.array([2**64 - 1, 5], "uint64"), dtype="int64")) == [2**63 - 1, 5]


@pytest.mark.parametrize("target", ["int8", "uint8"])
def test_quantizing_by_channel_and_back(level, rng, target):
    x, scale = (
        rng.standard_normal((3, 5, 21), "float32") * 9,
        rng.uniform(0.05, 0.2, (5, 1)).astype("float32"),
    )
    quantized = run(jk.reorder, x, dtype=target, scale=scale, zero_point=3, order="channels_last")
    assert_same(
        quantized, (np.rint(x / scale) + 3).clip(np.iinfo(target).min, np.iinfo(target).max).astype(target)
    )
    assert_same(
        run(jk.reorder, quantized, scale=scale, zero_point=3), (quantized.astype("float32") - 3) * scale
    )


def test_pixels_to_planes(level):
    pixels = counting((2, 5, 9, 3), "uint8").transpose(0, 3, 1, 2)
    for scale in (0.5, 0.25):
        assert_same(run(jk.reorder, pixels, scale=scale), pixels.astype("float32") * scale)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "uint64"])
def test_short_runs_of_every_length(native, dtype):
    for width in (1, 2, 3, 7, 16, 23, 70, 300):
        x = counting((19, 3, width), dtype)
        assert_same(run(jk.reorder, x.swapaxes(0, 1)), x.swapaxes(0, 1))
        assert_same(run(jk.concat, [x, x[::-1, :, :1], x], 2), np.concatenate([x, x[::-1, :, :1], x], 2))
        widths = [(0, 0), (1, 0), (width, 1)]
        assert_same(run(jk.pad, x, widths, 201), np.pad(x, widths, constant_values=201))


def test_a_concatenation_larger_than_the_caches(native):
    x = guarded(np.arange(1500 * 1101, dtype=np.int32).reshape(1500, 1101))
    assert (jk.concat([x, x[:, :3], x[::-1]], 1) == np.concatenate([x, x[:, :3], x[::-1]], 1)).all()


@pytest.mark.parametrize(("count", "width", "dtype"), [(9, 67, "uint8"), (200, 17, "f4"), (170, 9001, "f8")])
def test_many_arrays_are_joined_by_one_kernel(level, count, width, dtype):
    arrays = [guarded(counting((1 + i % 3, width), dtype, start=i), i % 2) for i in range(count)]
    expected = np.concatenate(arrays)
    with threads(3):
        assert_same(run(jk.concat, arrays, out=guarded(np.zeros_like(expected))), expected)
        assert_same(run(jk.concat, [x.T for x in arrays], 1), expected.T)
        assert len(steps(jk.concat, arrays)) == 1


def test_copy_and_broadcast(level):
    x = counting((2, 3, 4, 5), last=True)
    assert run(jk.copy, x).strides == x.strides
    for shape in [(), (1,), (7,), (5, 1), (3, 1, 7)]:
        result = run(jk.broadcast_to, counting(shape), (3, 5, 7))
        assert_same(result, np.broadcast_to(counting(shape), (3, 5, 7)))
        assert result.flags.c_contiguous


@given(
    st.lists(sizes, min_size=2, max_size=3),
    st.lists(sizes, min_size=1, max_size=4),
    st.integers(-2, 1),
    dtypes,
    st.booleans(),
)
def test_concat(level, shape, lengths, axis, dtype, last):
    axis %= len(shape)
    arrays = [counting((*shape[:axis], n, *shape[axis + 1 :]), dtype, last, n) for n in lengths]
    assert_same(run(jk.concat, arrays, axis), np.concatenate(arrays, axis))


def test_concat_promotes_flattens_and_keeps_the_order(level):
    arrays = [counting((2, 1, 9)), counting((2, 4, 9), "float64", last=True), counting((2, 3, 9))[::-1]]
    result = run(jk.concat, arrays, -2)
    assert_same(result, np.concatenate(arrays, 1))
    assert result.strides[1] == 8
    assert_same(run(jk.concat, arrays, None), np.concatenate(arrays, None))
    many = [counting((3, 1 + i % 3), start=i) for i in range(100)]
    assert_same(run(jk.concat, many, 1), np.concatenate(many, 1))


@pytest.mark.parametrize("last", [False, True])
def test_channel_shuffle(level, last):
    for groups, members in [(1, 4), (2, 58), (3, 8), (8, 3), (17, 17), (2, 0)]:
        x = counting((2, groups * members, 3, 5), last=last)
        order = np.arange(groups * members).reshape(groups, members).T.ravel()
        result = run(jk.channel_shuffle, x, groups)
        assert_same(result, x[:, order])
        assert result.strides == x.strides or not members


@given(
    st.lists(st.tuples(sizes, st.integers(0, 3), st.integers(0, 20)), min_size=2, max_size=3),
    dtypes,
    st.booleans(),
)
def test_pad(level, axes, dtype, last):
    x, widths = counting([size for size, *_ in axes], dtype, last), [pair for _, *pair in axes]
    assert_same(run(jk.pad, x, widths, 7), np.pad(x, widths, constant_values=7))


def test_pad_takes_the_forms_that_numpy_does(level):
    x = counting((3, 4))
    for widths in (2, (1,), (1, 2), [(1, 2)], [[1], [2]], np.array([[0, 1], [2, 0]])):
        assert_same(run(jk.pad, x, widths, -np.inf), np.pad(x, widths, constant_values=-np.inf))
    assert_same(run(jk.pad, x[::-1, ::2], 1), np.pad(x[::-1, ::2], 1))


def test_blocked_layouts(level):
    for channels, block, last in itertools.product([0, 3, 16, 21], [4, 16], [False, True]):
        x = counting((2, channels, 5, 7), last=last)
        blocked = run(jk.to_blocked, x, block)
        assert_same(blocked, movement.to_blocked(x, block))
        assert channels == 0 or blocked[1, -1, 2, 3, (channels - 1) % block] == x[1, -1, 2, 3]
        assert_same(run(jk.from_blocked, guarded(blocked), channels), x)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x: jk.reorder(x, order="F"), [(3, 4, 5)]),
        (lambda s, z: jk.reorder(STEPS, dtype="float64", scale=s, zero_point=z), [(2, 1), (3,)]),
        (lambda x: jk.broadcast_to(jk.copy(x), (2, 3, 4)), [(3, 1)]),
        (lambda x, y: jk.concat([x, y, x], -1), [(3, 2), (3, 5)]),
        (lambda x: jk.channel_shuffle(x, 2), [(2, 6, 3)]),
        (lambda x, value: jk.pad(x, [(1, 0), (2, 3)], value), [(3, 4), ()]),
        (lambda x: jk.to_blocked(x, 4), [(2, 6, 3)]),
        (lambda x: jk.from_blocked(x, 6), [(2, 2, 3, 4)]),
    ],
)
def test_gradients(rng, function, shapes):
    assert_gradient(function, *(rng.uniform(1, 2, shape) for shape in shapes))


def test_attribute_classes_run_every_candidate():
    kinds = [
        jk.Reorder(target="int8", order="F"),
        jk.Concat(1),
        jk.ChannelShuffle(3),
        jk.Pad(((1, 0), (2, 2))),
    ]
    for attrs in (*kinds, jk.ToBlocked(8), jk.FromBlocked(20)):
        arrays = map_tree(lambda x: counting(x.shape), attrs.example())
        *generated, reference = jk.candidates(attrs)
        assert reference.name == "reference"
        assert generated or jk.isa() == "reference"
        for kernel in generated:
            assert_same(kernel(*arrays), reference(*arrays))


def test_new_lengths_stay_right(native):
    for rows in (40, 41, 50, 33, 1500, 3, 17, 2):
        x = counting((rows, 19))
        assert_same(jk.reorder(x.T), x.T)
        assert_same(jk.concat([x, x + 1], 1), np.concatenate([x, x + 1], 1))
        assert_same(jk.concat([x, x[1:]]), np.concatenate([x, x[1:]]))
        assert_same(jk.pad(x, 1), np.pad(x, 1))


@pytest.mark.parametrize(
    ("error", "words", "call"),
    [
        (ValueError, "order", lambda x: jk.reorder(x, order="K")),
        (ValueError, "channels_last", lambda x: jk.reorder(x[0], order="channels_last")),
        (TypeError, "dtype", lambda x: jk.reorder(x, dtype=complex)),
        (TypeError, "float and an integer", lambda x: jk.reorder(x, scale=2.0)),
        (ValueError, "scale must be positive.* 0", lambda x: jk.reorder(x, dtype="int8", scale=0.0)),
        (ValueError, "scale has shape", lambda x: jk.reorder(x, dtype="int8", scale=x[None])),
        (ValueError, "broadcast", lambda x: jk.broadcast_to(x, (6,))),
        (ValueError, "shape must be at least 0", lambda x: jk.broadcast_to(x, (-1, 4, 6))),
        (ValueError, "nothing to concatenate", lambda x: jk.concat([])),
        (ValueError, r"arrays\[1\] has shape \(6, 4\)", lambda x: jk.concat([x, x.T])),
        (IndexError, "axis 2", lambda x: jk.concat([x, x], 2)),
        (ValueError, "groups must divide the 6", lambda x: jk.channel_shuffle(x, 4)),
        (ValueError, "widths must be at least 0", lambda x: jk.pad(x, -1)),
        (TypeError, "widths must be an integer", lambda x: jk.pad(x, 1.5)),
        (ValueError, "2 pairs", lambda x: jk.pad(x, (1, 2, 3))),
        (ValueError, "value .* 300", lambda x: jk.pad(x.astype("uint8"), 1, 300)),
        (ValueError, "block must be at least 1", lambda x: jk.to_blocked(x, 0)),
        (ValueError, "channels must reach", lambda x: jk.from_blocked(x[None], 25)),
    ],
)
def test_bad_arguments(error, words, call):
    with pytest.raises(error, match=words):
        call(counting((4, 6)))


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64"])
def test_a_few_columns_are_shuffled_in_registers(native, dtype):
    for rows, widths in ((32, (1, 1)), (45, (1, 1, 1)), (70, (1,) * 6), (33, (2, 1, 3))):
        arrays = [guarded(counting((rows, width), dtype, start=i)) for i, width in enumerate(widths)]
        expected = np.concatenate(arrays, 1)
        assert_same(run(jk.concat, arrays, 1, out=guarded(np.zeros_like(expected))), expected)
        assert_same(
            run(jk.pad, arrays[0], ((0, 0), (1, 1)), 7), np.pad(arrays[0], 1, constant_values=7)[1:-1]
        )
        assert max(widths) > 1 or "JoinColumns" in str(jk.explain(jk.concat, arrays, 1))


@pytest.mark.parametrize("width", [9, 2500])
def test_a_prefetched_transpose(native, rng, width):
    x = guarded(rng.integers(256, size=(7_000_000 // width, width), dtype="uint8"))
    assert (jk.reorder(jk.reorder(x.T).T) == x).all()


def test_a_quarter_turn_is_a_transpose(native):
    for turns in (1, 3):
        x = np.rot90(guarded(counting((37, 50))), turns)
        assert_same(run(jk.reorder, x), x)
        assert "Transpose" in str(jk.explain(jk.reorder, x))


@pytest.mark.parametrize("dtype", ["uint8", "float32", "float64"])
def test_short_axes_fold_into_their_neighbours(native, dtype):
    for shape in ((3, 23, 37), (37, 23, 3), (2, 9, 11, 4), (8, 5, 13), (4, 70, 600)):
        x = guarded(counting(shape, dtype)).T
        assert_same(run(jk.reorder, x, out=guarded(np.zeros(x.shape, dtype))), x)


def test_many_columns_are_joined_through_a_transpose(native):
    arrays = [counting((5, 9, 1 + (i == 3)), "float64" if i == 5 else "float32", start=i) for i in range(15)]
    assert_same(run(jk.concat, arrays, -1), np.concatenate(arrays, -1))
    assert "Transpose" in str(jk.explain(jk.concat, arrays, -1))
    assert jk.concat([np.zeros(0)] * 15).shape == (0,)
