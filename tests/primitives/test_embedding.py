from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jitkern as jk
from support import guarded, python_calls, run

MODES = ("sum", "mean", "sqrt", "max")


def oracle(table, indices, offsets, mode, weights=None, padding_idx=None):
    rows = table[indices].astype(np.float64) * (1 if weights is None else weights[:, None])
    result = np.zeros((len(offsets) - 1, table.shape[1]))
    for bag, (start, stop) in enumerate(pairwise(offsets)):
        kept = rows[start:stop][indices[start:stop] != padding_idx]
        if len(kept):
            power = {"mean": 1, "sqrt": 0.5}.get(mode, 0)
            result[bag] = kept.max(0) if mode == "max" else kept.sum(0) / len(kept) ** power
    return result


def assert_close(actual, expected):
    tolerance = {8: 1e-12, 4: 5e-5, 2: 1e-2}[actual.itemsize]
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=tolerance, atol=tolerance)


@given(
    lengths=st.lists(st.sampled_from([0, 1, 2, 7, 30, 300, 1100]), max_size=4),
    width=st.sampled_from([0, 1, 3, 16, 21, 70, 400]),
    mode=st.sampled_from(MODES),
    dtype=st.sampled_from(["float32", "float64", "float16"]),
    index_dtype=st.sampled_from(["int32", "int64"]),
    weighted=st.booleans(),
    padding_idx=st.sampled_from([None, 0, 4]),
    layout=st.sampled_from([guarded, lambda x: guarded(x, False), np.asfortranarray, lambda x: x[::-1]]),
)
def test_drawn_bags(level, lengths, width, mode, dtype, index_dtype, weighted, padding_idx, layout):
    rng = np.random.default_rng(0)
    table, offsets = layout(rng.standard_normal((5, width)).astype(dtype)), np.cumsum([0, *lengths])
    indices = guarded(rng.integers(5, size=offsets[-1]).astype(index_dtype))
    weights = guarded(rng.random(len(indices)).astype(dtype)) if weighted and mode != "max" else None
    arguments = table, indices, offsets, mode, weights, padding_idx
    assert_close(run(jk.embedding_bag, *arguments), oracle(*arguments))
    np.testing.assert_array_equal(run(jk.embedding, table, indices), table[indices], strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
@pytest.mark.parametrize(
    ("mode", "width", "longest"), [("sum", 13, 3), ("mean", 3, 8), ("sqrt", 8, 11), ("max", 14, 8)]
)
def test_very_many_short_bags(native, rng, mode, width, longest, dtype):
    lengths, copies = [*rng.integers(longest, size=300), 0, 150, 1], 110
    offsets, all_offsets = np.cumsum([0, *lengths]), np.cumsum([0, *lengths * copies])
    table, indices = rng.standard_normal((50, width)).astype(dtype), rng.integers(50, size=offsets[-1])
    table[:2, 0] = np.nan, np.inf
    weights = None if mode == "max" else rng.random(len(indices)).astype(dtype)
    all_indices = guarded(np.tile(indices, copies))
    all_weights = None if weights is None else guarded(np.tile(weights, copies))
    y = run(jk.embedding_bag, guarded(table), all_indices, all_offsets, mode, all_weights)
    assert_close(y, np.tile(oracle(table, indices, offsets, mode, weights), (copies, 1)))
    y = run(jk.seq_pool, guarded(table[all_indices]), all_offsets, mode)
    assert_close(y, np.tile(oracle(table, indices, offsets, mode), (copies, 1)))


@pytest.mark.parametrize("mode", MODES)
def test_bags_without_offsets_from_a_prefetched_table(level, rng, mode):
    table, indices = rng.random((9000, 50), np.float32), guarded(rng.integers(9000, size=(6, 500)))
    flat = indices.ravel()
    assert_close(
        run(jk.embedding_bag, table, indices, mode=mode), oracle(table, flat, range(0, 3001, 500), mode)
    )
    assert_close(run(jk.embedding_bag, table, flat, mode=mode), oracle(table, flat, [0, 3000], mode)[0])


@pytest.mark.parametrize("dtype", ["int8", "bool", "int16", "uint32", "int64", "float32"])
def test_lookups_keep_every_bit(native, rng, dtype):
    table = rng.integers(2 if dtype == "bool" else 256, size=(7, 40), dtype=np.uint8).view(dtype)
    for indices in (np.array(6), rng.integers(7, size=(2, 3, 4))):
        result = run(jk.embedding, guarded(table), indices)
        assert (result.shape, result.tobytes()) == (table[indices].shape, table[indices].tobytes())


@pytest.mark.parametrize("storage", ["bfloat16", "float16", "int8"])
@pytest.mark.parametrize(("width", "mode"), [(5, "max"), (41, "mean"), (128, "sum")])
def test_narrow_constants_are_read_as_stored(level, rng, storage, width, mode):
    table = jk.constant(rng.standard_normal((30, width)) * rng.random((30, 1)), dtype=storage)
    indices, offsets, rounded = rng.integers(30, size=20), [0, 3, 3, 20], np.asarray(table)
    weights = rng.random(20, np.float32) if mode == "sum" else None
    result = run(jk.embedding_bag, table, indices, offsets, mode, weights)
    assert result.dtype == np.float32
    assert_close(result, oracle(rounded, indices, offsets, mode, weights))
    np.testing.assert_array_equal(run(jk.embedding, table, indices), rounded[indices], strict=True)


@pytest.mark.parametrize(("width", "mode"), [(32, "sum"), (64, "max"), (448, "mean")])
def test_where_a_table_starts_in_a_cache_line_changes_no_bit(native, rng, width, mode):
    table, indices = rng.standard_normal((9, width), np.float32), rng.integers(9, size=300)
    offsets, results = [0, 7, 7, 300], set()
    for spare in (0, 1, 4, 15):
        moved = guarded(np.append(table, np.full(spare, np.nan, np.float32)))[: table.size].reshape(9, width)
        out = guarded(np.empty((3, width), np.float32))
        assert_close(
            jk.embedding_bag(moved, indices, offsets, mode, out=out), oracle(table, indices, offsets, mode)
        )
        results.add(out.tobytes())
    assert len(results) == 1


def test_every_candidate(rng):
    table, indices = rng.random((9, 20)), np.array([1, 8, 3, 3])
    for kernel in jk.candidates(jk.EmbeddingBag(20, "mean", "float64", padding_idx=8)):
        assert_close(kernel(table, indices, [0, 2, 4]), table[[1, 3]])
    for kernel in jk.candidates(jk.Embedding(20, "float64")):
        assert_close(kernel(table, indices), table[indices])


def test_new_lengths_stay_on_the_entry_stub(native, rng):
    table = rng.random((50, 24), np.float32)

    def stream(lengths):
        for length in lengths:
            indices, offsets = (
                rng.integers(50, size=length),
                np.linspace(0, length, 10 + length % 37, dtype=int),
            )
            assert_close(jk.embedding_bag(table, indices, offsets), oracle(table, indices, offsets, "sum"))

    stream(range(70, 90))
    with python_calls() as calls:
        stream(range(90, 170))
    assert not calls


def test_empty_bags_give_zeros(level):
    table = np.full((3, 2), -1.0)
    np.testing.assert_array_equal(jk.embedding_bag(table, [], [0, 0, 0], "max"), np.zeros((2, 2)))
    np.testing.assert_array_equal(jk.embedding_bag(table, np.zeros((2, 0), int)), np.zeros((2, 2)))
    np.testing.assert_array_equal(
        jk.embedding_bag(table, [0, 1, 2, 2], [0, 2, 2, 4], "mean")[:, 0], [-1, 0, -1]
    )
    np.testing.assert_array_equal(jk.embedding_bag(table, [[2, 2]], mode="max", padding_idx=-1), [[0, 0]])


def test_a_read_only_mapped_table_past_4_gib(native, tmp_path):
    shape, path = (2**25 + 3, 65), tmp_path / "sparse"
    np.memmap(path, np.float32, "w+", shape=shape)[-1] = np.arange(65)
    table, indices = np.memmap(path, np.float32, "r", shape=shape), np.int32([0, shape[0] - 1])
    np.testing.assert_array_equal(run(jk.embedding_bag, table, indices), np.arange(65))
    np.testing.assert_array_equal(run(jk.embedding, table, indices)[1], np.arange(65))
    path.unlink()


@pytest.mark.parametrize("function", [jk.embedding, jk.embedding_bag])
@pytest.mark.parametrize(
    ("bad", "dtype"), [(10, "int32"), (-1, "int32"), (2**32, "int64"), (-(2**63), "int64")]
)
def test_a_bad_index_is_named_and_changes_nothing(level, function, bad, dtype):
    table, indices = np.ones((10, 3)), np.zeros((37, 1), dtype)
    out = function(table, indices)
    function(table, indices, out=out)
    for position in (0, 20, 36):
        out[...], indices[...], indices[position] = 7, 0, bad
        with pytest.raises(IndexError, match=f"indices holds {bad},"):
            function(table, indices, out=out)
        assert (out == 7).all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"offsets": [0, 2, 0]}, ValueError, "offsets must never fall"),
        ({"indices": [0.0, 1.0]}, TypeError, "indices must be integers"),
        ({"indices": [[0, 1]], "offsets": [0, 2]}, ValueError, "indices must have 1 axes"),
        ({"weights": [1.0]}, ValueError, "weights must have shape"),
        ({"weights": [1.0, 2.0], "mode": "max"}, ValueError, "weights cannot"),
        ({"padding_idx": 4}, IndexError, "padding_idx is 4"),
        ({"table": jk.constant(np.ones((4, 3))), "indices": jk.constant([9])}, IndexError, "holds 9"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        jk.embedding_bag(**{"table": np.ones((4, 3)), "indices": [0, 1]} | options)


@pytest.mark.parametrize("dtype", ["uint32", "uint64"])
@pytest.mark.parametrize("wrap", [np.asarray, jk.constant])
def test_unsigned_indices_run_as_generated_code(native, rng, dtype, wrap):
    table, indices = rng.standard_normal((9, 5)), rng.integers(9, size=40).astype(dtype)
    result = run(jk.embedding_bag, table, wrap(indices), np.array([0, 40], dtype))
    np.testing.assert_allclose(result[0], table[indices].sum(0))
    computed = jk.jit(lambda table, x: jk.embedding(table, x.astype(dtype)))
    np.testing.assert_array_equal(computed(table, indices.astype("int64")), table[indices])
    with pytest.raises(IndexError, match="4294967295"):
        jk.embedding(table, np.array([2**32 - 1], dtype))


def test_long_rows_are_copied_whole(native, rng):
    table, indices = guarded(rng.random((5, 1031), np.float32)), [4, 0, 4]
    for view in (table, table[::-1, 1:], table[:, ::-1]):
        np.testing.assert_array_equal(run(jk.embedding, view, indices), view[indices])


@pytest.mark.parametrize("dtype", ["int16", "uint32"])
def test_weights_of_an_integer_table_have_a_gradient(level, dtype):
    table = np.arange(6).reshape(3, 2).astype(dtype)
    gradient = jk.grad(lambda weights, table: jk.embedding_bag(table, [2, 0], weights=weights).sum())
    assert gradient(np.ones(2), table).tolist() == [9, 1]
