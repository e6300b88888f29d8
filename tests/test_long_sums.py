"""Long float32 sums keep their accuracy, and common strided inputs are not copied."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitkern as jk
from jitkern.graph.explain import lowered_call
from support import assert_gradient, threads

LONG = 300_000


def tenths(*shape):
    return np.full(shape, 0.1, np.float32)


@jk.jit
def table_gradient(table, indices, grad):
    return jk.vjp(lambda table: jk.embedding(table, indices), table)[1](grad)[0]


@pytest.mark.parametrize("width", [1, 19])
def test_embedding_gradient_of_repeated_rows(native, rng, width):
    indices = rng.choice(5, LONG, p=[0.9, 0.09, 0.009, 0, 0.001])
    found = []
    for count in (1, 3):
        with threads(count):
            found.append(table_gradient(tenths(5, width), indices, tenths(LONG, width)))
    assert_array_equal(*found)
    assert_allclose(found[0], np.bincount(indices)[:, None] * tenths(width), rtol=1e-5)


def test_sparse_update_of_a_repeated_row(native):
    table, grad = np.zeros((2, 3), np.float32), tenths(LONG, 3)
    grad[5, 2] = np.inf
    jk.sgd(table, -grad, 1.0, rows=np.zeros(LONG, int))
    assert_allclose(table[0], [LONG / 10, LONG / 10, np.inf], rtol=1e-6)


@pytest.mark.parametrize("queries", [1, 3, 40])
def test_attention_over_many_keys(native, rng, queries):
    assert_allclose(jk.attention(tenths(queries, 4), tenths(LONG, 4), tenths(LONG, 19)), 0.1, rtol=5e-6)
    q, k, v = (rng.standard_normal((count, 4)) for count in (queries, 40_000, 40_000))
    weights = np.exp(q @ k.T / 2)
    assert_allclose(jk.attention(q, k, v), weights @ v / weights.sum(1, keepdims=True), atol=1e-12)


@pytest.mark.parametrize(("queries", "keys"), [(1100, 70), (2, 33_000)])
def test_attention_gradient_of_long_sequences(level, rng, queries, keys):
    arrays = [rng.standard_normal(shape) for shape in ((2, queries, 3), (1, keys, 3), (1, keys, 5))]
    assert_gradient(lambda q, k, v: jk.attention(q, k, v, causal="bottom_right"), *arrays)


def test_attention_gradient_over_many_queries(native):
    grad = jk.grad(lambda q, k, v: (jk.attention(q, k, v) * 0.1).sum(), 2)
    assert_allclose(grad(tenths(LONG, 4), tenths(3, 4), tenths(3, 4)), LONG / 30, rtol=1e-5)


@pytest.mark.parametrize(("shape", "size"), [((1, 2, LONG), LONG - 9), ((1, 2, 50_000, 2), (49_990, 1))])
def test_pooling_over_huge_windows(native, shape, size):
    for x in (tenths(*shape), np.moveaxis(tenths(1, *shape[2:], 2), -1, 1)):
        assert_allclose(jk.avg_pool(x, size, stride=3), 0.1, rtol=5e-6)


@pytest.mark.parametrize("index", [np.s_[::2], np.s_[:, 1:4], np.s_[::-2, ::2]])
@pytest.mark.parametrize("spatial", [(9,), (6, 9), (4, 5, 6)])
def test_sliced_batches_are_not_copied(native, rng, index, spatial):
    x = rng.standard_normal((4, 5, *spatial))[index]
    for function, arguments in ((jk.max_pool, (2,)), (jk.avg_pool, (3,)), (jk.resample, (7, "linear"))):
        assert "copy" not in jk.explain(function, x, *arguments)
        assert_allclose(function(x, *arguments), function(x.copy(), *arguments), atol=1e-14)


def test_batch_first_rows_and_thin_products_are_not_copied(native, rng):
    pairs = [
        (rng.random((8, 50, 64)).swapaxes(0, 1), rng.random((32, 64)).T),
        (rng.random((20, 4000, 6)).swapaxes(1, 2), rng.random((20, 4, 4000)).swapaxes(1, 2)),
    ]
    for a, b in pairs:
        assert lowered_call(jk.matmul, a, b).plan.arena_bytes < a.nbytes / 2
        assert_allclose(jk.matmul(a, b), a @ b, rtol=1e-12)


def test_long_channels_last_signals_are_not_staged_whole(native, rng):
    x = rng.standard_normal((2, 3000, 35)).swapaxes(1, 2)
    for function, arguments in ((jk.max_pool, (3,)), (jk.avg_pool, (2,)), (jk.resample, (4000, "linear"))):
        assert lowered_call(function, x, *arguments).plan.arena_bytes < x.nbytes / 8
        assert_allclose(function(x, *arguments), function(x.copy(), *arguments), atol=1e-14)


def test_batch_first_rnn_keeps_only_its_gates(native, rng):
    x, weights = rng.random((8, 50, 256)).swapaxes(0, 1), [rng.random((32, n)) / n for n in (256, 32)]
    arguments = (*map(jk.constant, weights), rng.random(32))
    assert lowered_call(jk.rnn, x, *arguments).plan.arena_bytes < x.nbytes / 4
    assert_allclose(jk.rnn(x, *arguments)[0], jk.rnn(x.copy(), *arguments)[0], rtol=1e-12)
