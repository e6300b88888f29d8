"""Inputs that have broken other libraries, on each ISA level, on the first call and on a warm one."""

import numpy as np
import pytest

import jitkern as jk
from fuzz_draw import BFLOAT16
from support import guarded, run

f32, inf, nan = np.float32, np.inf, np.nan


def ones(*shape, dtype=f32):
    return np.ones(shape, dtype)


def cold_and_warm(function, *args, **kwargs):
    """Return a call's result, which the first call and the entry stub must agree on."""
    return run(function, *args, **kwargs).astype(float)


# The function, its arguments, its keywords and the right result.
ROWS = {
    "large mean": (jk.layer_norm, [f32([0, 1, 2, 3]) + 40000], {}, [-1.34164, -0.44721, 0.44721, 1.34164]),
    "sigmoid": (jk.sigmoid, [f32([-18, 20])], {}, [1.523e-8, 1]),
    "tanh": (jk.tanh, [f32([1e-8])], {}, [1e-8]),
    "exp": (jk.exp, [f32([89, nan])], {}, [inf, nan]),
    "gelu": (jk.gelu, [f32([inf, -inf, 5e30])], {}, [inf, 0, 5e30]),
    "relu of NaN": (jk.relu, [f32([nan])], {}, [nan]),
    "max_pool of NaN": (jk.max_pool, [f32([[[nan, 1, 2, nan, 3, 4]]]), 2], {}, [[[nan, nan, 4]]]),
    "masked and NaN queries": (
        jk.attention,
        [f32([[[1], [nan], [1]]]), ones(1, 2, 1), ones(1, 2, 1), np.bool_([[0, 0], [1, 1], [1, 1]])],
        {},
        [[[0], [nan], [1]]],
    ),
    "ceil_mode": (jk.avg_pool, [f32([[[1, 2, 3, 4, 5]]]), 2], {"ceil_mode": True}, [[[1.5, 3.5, 5]]]),
    "padding larger than the image": (
        jk.conv,
        [ones(1, 1, 1, 1), ones(1, 1, 3, 3), f32([5])],
        {"padding": 4},
        [[np.pad(ones(3, 3), 2) + 5]],
    ),
    "no indices": (jk.embedding_bag, [ones(3, 1), np.int64([]), np.int64([0, 0])], {}, [[0]]),
    "an empty bag": (
        jk.embedding_bag,
        [ones(3, 1), np.int64([0, 1, 2, 0]), np.int64([0, 2, 2, 4])],
        {},
        [[2], [0], [2]],
    ),
    "bytes": (jk.matmul, [ones(1, 64, dtype="u1") * 255, ones(64, 1, dtype="i1") * 127], {}, [[2_072_640]]),
    "saturation": (jk.reorder, [f32([inf, 3e9])], {"dtype": "int8"}, [127, 127]),
}


@pytest.mark.parametrize("row", ROWS)
def test_known_result(level, row):
    function, args, kwargs, expected = ROWS[row]
    np.testing.assert_allclose(cold_and_warm(function, *args, **kwargs), expected, rtol=2e-5)
    assert f32(1e-40) * f32(1) != 0


def test_a_long_mean(level):
    assert cold_and_warm(jk.mean, ones(20_000_000, 2), axis=0).tolist() == [1, 1]


def test_bfloat16_is_summed_in_float32(level):
    x = ones(1024, 1024, dtype=BFLOAT16)
    assert (cold_and_warm(jk.matmul, x, x) == 1024).all()


def test_bad_offsets_and_indices(level):
    table, indices, offsets = ones(10, 4), np.int64([0, 1]), np.int64([0, 2, 2])
    for _ in range(2):
        with pytest.raises(ValueError, match="offsets"):
            jk.embedding_bag(table, indices, np.int64([0, 2, 0]))
        with pytest.raises(IndexError, match="10"):
            jk.embedding_bag(table, np.int64([0, 10]), offsets)
        assert jk.embedding_bag(table, indices, offsets)[:, 0].tolist() == [2, 0]


def test_a_repeated_row_takes_one_step(level):
    for _ in range(2):
        param, m, v = np.zeros((3, 4, 1), f32)
        jk.adam(param, f32([[1], [3]]), m, v, step=1, lr=0.5, rows=np.int64([2, 2]))
        np.testing.assert_allclose(np.hstack([param, m, v])[2], [-0.5, 0.4, 0.016], rtol=1e-5)
        assert np.count_nonzero(param) == 1


def test_a_read_only_map_is_not_updated(level, tmp_path):
    for _ in range(2):
        jk.sgd(np.memmap(tmp_path / "param", f32, "w+", shape=4), ones(4), 0.5)
        with pytest.raises(ValueError, match="writable"):
            jk.sgd(np.memmap(tmp_path / "param", f32, "r"), ones(4), 0.5)


def test_other_layouts_after_a_plain_call(level):
    x = np.arange(12, dtype=f32).reshape(3, 4)
    field = np.zeros(x.shape, [("pad", "u1"), ("value", f32)])["value"]
    field[...] = x
    for function in (jk.square, jk.seq_pool, jk.softmax):
        for other in (x[::-1, ::-1].copy()[::-1, ::-1], field, x.astype(">f4")) * 2:
            np.testing.assert_allclose(function(x), function(other), rtol=1e-6)


def test_shifted_output(level):
    for _ in range(2):
        x = np.arange(100, dtype=f32) * 2
        jk.add(x[:-1], 1, out=np.empty(99, f32))
        jk.add(x[:-1], 1, out=x[1:])
        assert x.tolist() == [0, *range(1, 198, 2)]


def test_each_post_has_its_own_result(level):
    for post, expected in [(jk.relu, 0), (jk.elu, np.expm1(-1))] * 2:
        np.testing.assert_allclose(jk.conv(-ones(1, 1, 4), ones(1, 1, 1), post=post), expected, rtol=1e-6)


@pytest.mark.parametrize("at_end", [True, False])
def test_every_width_beside_an_unreadable_page(native, at_end):
    for width in range(1, 71):
        x, out = guarded(ones(width), at_end), guarded(ones(width), at_end)
        for _ in range(2):
            assert (jk.add(x, x, out=out) == 2).all() and jk.sum(x) == jk.matmul(x, x) == width


def test_past_two_to_the_31_elements(native):
    x = np.zeros(2**31 + 5, np.float16)  # pages that are only read take no memory
    x[-1] = 3
    assert cold_and_warm(jk.sum, x) == 3
    assert cold_and_warm(jk.embedding, x[:, None], np.int64([0, x.size - 1])).tolist() == [[0], [3]]


def test_a_silent_lstm_leaves_no_subnormal_state(native):
    x, state = np.zeros((200, 1, 16), f32), ones(1, 16)
    y, _, c = run(jk.lstm, x, ones(64, 16), ones(64, 16) * 0, c0=state)
    assert y[100].all() and not ((y != 0) & (abs(y) < np.finfo(f32).tiny)).any() and not c.any()


def test_a_result_too_large_to_count_is_refused():
    with pytest.raises(ValueError, match="too large"):
        jk.broadcast_to(1.0, (2**32, 2**32))


@pytest.mark.parametrize("out", [1.0, f32(1)])
def test_a_number_is_no_place_for_a_result(out):
    with pytest.raises(TypeError, match="out must be an array"):
        jk.exp(1.0, out=out)


@pytest.mark.parametrize("groups", [11, 19])
def test_groups_whose_padded_copy_is_as_wide_as_the_image(native, rng, groups):
    x = rng.integers(0, 256, (1, 2, 8, groups), np.uint8).transpose(0, 3, 1, 2)
    assert (run(jk.conv, x, ones(groups, 1, 1, 1, dtype="i1"), groups=groups) == x).all()


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("length", [100, 3000])
def test_an_infinite_weight_of_a_normalization(level, rng, last, length):
    x = rng.standard_normal((1, 2, length), f32)
    x = x.swapaxes(1, 2).copy().swapaxes(1, 2) if last else x
    y = cold_and_warm(jk.group_norm, x, 1, f32([inf, inf]))
    np.testing.assert_array_equal(y, (x - x.mean()) * inf)
