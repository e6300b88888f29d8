from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jitkern as jk
from support import guarded, run, threads

MODES = ("sum", "mean", "sqrt", "max")


def oracle(x, offsets, mode):
    def pool(rows):
        if not len(rows):
            return np.zeros(x.shape[1])
        return (
            rows.max(0) if mode == "max" else rows.sum(0) / len(rows) ** {"mean": 1, "sqrt": 0.5}.get(mode, 0)
        )

    pooled = [pool(x[a:b].astype(np.float64)) for a, b in pairwise(offsets)]
    return np.reshape(pooled, (len(offsets) - 1, x.shape[1]))


def assert_close(actual, expected):
    tolerance = {8: 1e-12, 4: 2e-5, 2: 1e-2}[actual.itemsize]
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_width_stays_inside_its_array(native, rng, dtype):
    offsets = np.array([0, 1, 1, 4, 23, 70], np.int32)
    for width in (*range(1, 19), 31, 33, 50, 70, 400, 1000):
        mode = MODES[width % 4]
        x = rng.standard_normal((70, width)).astype(dtype) - 1
        for rows, at_end in ((x, True), (x, False), (np.asfortranarray(x), True)):
            y = run(jk.seq_pool, guarded(rows, at_end), guarded(offsets, at_end), mode)
            assert y.dtype == dtype
            assert_close(y, oracle(x, offsets, mode))


@given(
    lengths=st.lists(st.sampled_from([0, 1, 2, 7, 64, 65, 300, 2100]), max_size=4),
    width=st.sampled_from([1, 3, 8, 20, 64]),
    mode=st.sampled_from(MODES),
    dtype=st.sampled_from(["float32", "float64", "float16"]),
    layout=st.sampled_from([np.copy, np.asfortranarray, lambda x: x[::-1], lambda x: np.tile(x, 2)[:, ::2]]),
)
def test_drawn_batches(level, lengths, width, mode, dtype, layout):
    offsets = np.cumsum([0, *lengths])
    x = layout(np.random.default_rng(0).standard_normal((offsets[-1], width)).astype(dtype))
    assert_close(run(jk.seq_pool, x, offsets, mode), oracle(x, offsets, mode))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rows", [0, 1, 9, 30_001])
def test_one_sequence(level, rng, mode, rows):
    x = rng.random((rows, 7), np.float32)
    y = run(jk.seq_pool, x, mode=mode)
    assert y.shape == (7,)
    assert_close(y, oracle(x, [0, rows], mode)[0])


@pytest.mark.parametrize("offsets", [None, [0, 20_000_000, 20_000_000]])
def test_long_sums_are_as_good_as_pairwise(native, offsets):
    x = np.broadcast_to(np.float32([1, 0.1]), (20_000_000, 2))
    np.testing.assert_allclose(jk.seq_pool(x, offsets, "mean").ravel()[:2], [1, 0.1], rtol=1e-6)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("width", [3, 40])
def test_special_values(native, mode, width):
    for row in (0, 5, 22):
        x = np.ones((23, width), np.float32)
        x[row, :2], x[:, 2] = (np.nan, np.inf), -np.inf
        np.testing.assert_array_equal(run(jk.seq_pool, x, mode=mode)[:3], [np.nan, np.inf, -np.inf])


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_integers_give_numpys_result(mode):
    x = np.full((300, 2), 100, np.int8)
    np.testing.assert_array_equal(jk.seq_pool(x, mode=mode), getattr(x, mode)(0), strict=True)


@pytest.mark.parametrize(
    ("offsets", "error", "message"),
    [
        ([0, 2, 0], ValueError, r"offsets\[2\] is 0 after 2"),
        ([0, -(2**63), 4], ValueError, "never fall"),
        ([0, 5, 4], ValueError, "never fall"),
        ([1, 2, 4], ValueError, "start at 0, not 1"),
        ([0, 2, 3], ValueError, "end at 4.* not 3"),
        ([0], ValueError, "end at 4"),
        ([], ValueError, "one entry more"),
        ([0.0, 2.0, 4.0], TypeError, "offsets must be integers"),
    ],
)
def test_bad_offsets_change_nothing(level, offsets, error, message):
    out = np.full((max(len(offsets) - 1, 0), 3), 7.0)
    with pytest.raises(error, match=message):
        jk.seq_pool(np.ones((4, 3)), np.array(offsets), out=out)
    assert (out == 7).all()


def test_every_candidate_serves_every_height(rng):
    kernels = jk.candidates(jk.SeqPool(width=64, mode="mean", dtype="float32"))
    assert (kernels[0].name.split(":")[-1], kernels[-1].name) == (jk.isa(), "reference")
    for kernel in kernels:
        for rows in (1, 5, 300):
            x, y = rng.random((rows, 64), np.float32), np.empty(64, np.float32)
            assert kernel(x, out=y) is y
            assert_close(y, x.mean(0, np.float64))


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"mode must be one of .* not 'median'"):
        jk.seq_pool(np.ones((4, 3)), mode="median")
    with pytest.raises(ValueError, match="x must have 2 axes"):
        jk.seq_pool(np.ones(4))


def test_large_columns_prefetch_past_their_end(native, rng):
    x, offsets = guarded(rng.standard_normal((60_001, 5)).astype("float64", order="F")), [0, 7, 60_001]
    assert_close(run(jk.seq_pool, x, np.array(offsets), "mean"), oracle(x, offsets, "mean"))


@pytest.mark.parametrize("order", "CF")
def test_threads_share_the_columns_of_a_few_sequences(native, rng, order):
    x = np.asarray(rng.random((90, 2100 * 3), np.float32), order=order)
    for offsets in (None, [0, 7, 90]):
        with threads(1):
            expected = jk.seq_pool(x, offsets)
        with threads(3):
            np.testing.assert_array_equal(run(jk.seq_pool, x, offsets), expected)
            assert "on 3 thread" in str(jk.explain(jk.seq_pool, x, offsets))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "int32", "int64"])
@pytest.mark.parametrize(("width", "order"), [(3, "C"), (37, "C"), (5, "F")])
def test_integers_run_as_generated_code(native, rng, dtype, width, order):
    x, offsets = rng.integers(-(2**63), 0, (90, width)), [0, 7, 7, 90]
    x = guarded(np.asarray(x % 9 == 0 if dtype == "bool" else x.astype(dtype), order=order))
    for mode in ("sum", "max", "mean"):
        first, last = getattr(x[:7], mode)(0), getattr(x[7:], mode)(0)
        check = np.testing.assert_allclose if mode == "mean" else np.testing.assert_array_equal
        expected = np.stack([first, np.zeros_like(first), last])
        check(run(jk.seq_pool, x, offsets, mode), expected, strict=True)
        check(run(jk.embedding_bag, x, np.arange(90), offsets, mode), expected, strict=True)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_a_long_sequence_in_fortran_order(native, rng, dtype):
    x = guarded(rng.random((3, 70_000)).astype(dtype)).T
    total = x.sum(0, "float64")
    for mode, exact in (("mean", total / len(x)), ("sqrt", total / len(x) ** 0.5), ("max", x.max(0))):
        np.testing.assert_allclose(run(jk.seq_pool, x, mode=mode), exact, 9 * np.finfo(dtype).resolution)
