"""The gradients of seq_pool, embedding_bag and embedding."""

import numpy as np
import pytest

import jitkern as jk
from support import assert_gradient, run, threads

OFFSETS = np.array([0, 3, 3, 4, 12])
INDICES = np.array([1, 4, 1, 2, 0, 2, 5, 5, 3, 2, 1, 0])


@pytest.mark.parametrize(("mode", "width"), [("sum", 3), ("mean", 21), ("sqrt", 8), ("max", 75)])
def test_seq_pool(level, rng, mode, width):
    x, offsets = rng.standard_normal((12, width)), jk.constant(OFFSETS)
    assert_gradient(lambda x: jk.seq_pool(x, offsets, mode), x)
    assert_gradient(lambda x: jk.seq_pool(x, mode=mode), np.asfortranarray(x))


@pytest.mark.parametrize(
    ("mode", "padding_idx", "ragged"),
    [("sum", None, True), ("mean", 2, True), ("sqrt", 2, False), ("max", 2, True), ("max", None, False)],
)
def test_embedding_bag(level, rng, mode, padding_idx, ragged):
    indices = jk.constant(INDICES if ragged else INDICES.reshape(3, 4))
    offsets = jk.constant(OFFSETS) if ragged else None
    arguments = [rng.standard_normal((7, 11))] + [rng.random(indices.shape)] * (mode != "max")

    def pooled(table, weights=None):
        return jk.embedding_bag(table, indices, offsets, mode, weights, padding_idx)

    assert_gradient(pooled, *arguments)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_first_largest_row_gets_the_gradient(level, dtype):
    x = np.array([[1, 0, 0], [1, 2, np.nan], [0, 2, 5]], dtype)
    gradient = run(jk.grad(lambda x: jk.seq_pool(x, mode="max").sum()), x)
    np.testing.assert_array_equal(gradient, np.array([[1, 0, 0], [0, 1, 1], [0, 0, 0]], dtype), strict=True)


def test_dense_and_sparse_forms_agree_at_any_thread_count(native, rng):
    def loss(table, indices):
        return (jk.embedding(table, indices) ** 2).sum() + jk.embedding_bag(table, indices, mode="mean").sum()

    table, indices = rng.standard_normal((501, 37), np.float32), rng.integers(500, size=(80, 50))
    expected = np.bincount(indices.ravel(), minlength=501)[:, None] * (2.0 * table + 1 / 50)
    results = []
    for count in (1, 3):
        with threads(count):
            results.append(run(jk.grad(loss), table, indices))
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[0], expected, rtol=1e-5, atol=1e-5)
    rows, values = run(jk.grad(loss, sparse=True), table, indices)
    updated = np.zeros_like(table)
    jk.sgd(updated, -values, 1.0, rows=rows)
    np.testing.assert_allclose(updated, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("offsets", [None, OFFSETS])
def test_weighted_and_padded_bags_go_straight_to_the_table(native, rng, offsets):
    def loss(table, weights, offsets):
        return (jk.embedding_bag(table, indices, offsets, "mean", weights, padding_idx=2) ** 2).sum()

    indices = jk.constant(INDICES.reshape(3, 4) if offsets is None else INDICES)
    arguments = rng.standard_normal((7, 11)), rng.random(indices.shape), offsets
    assert "SpreadBags" not in str(jk.explain(jk.grad(loss), *arguments))
    rows, values = run(jk.grad(loss, sparse=True), *arguments)
    expected = np.zeros((7, 11))
    np.add.at(expected, rows, values)
    np.testing.assert_allclose(run(jk.grad(loss), *arguments), expected, atol=1e-12)
