"""Lengths and slice bounds that change from call to call."""

import json
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jitkern as jk

TABLE = jk.constant(np.arange(600, dtype=np.float32).reshape(100, 6))

SHARING = [
    lambda x: x * x.shape[-1] ** -0.5,
    lambda x: x.sum(0) / (x.shape[0] - 1),
    lambda x: x.shape[0] * x - x.size,
    lambda x: x.reshape(x.shape[0], 2, -1).swapaxes(0, 1).reshape(math.prod(x.shape)),
    lambda x: x[1:] - x[:-1],
    lambda x: x[-1] + x[x.shape[0] // 2],
    lambda x: x[::-2] * 2,
    lambda x: x + TABLE[: x.shape[0]],
    lambda x: x if 0 < x.shape[0] <= 512 and isinstance(x.shape[0], int) else -x,
    lambda x: np.broadcast_to(x[0], x.shape) + np.ones_like(x, shape=(x.shape[0], 1)),
    lambda x: x.astype(np.int32) * x.shape[0],
    lambda x: np.where(x > 0, x.shape[0], x),
]
PINNING = [
    lambda x: x / len(x),
    lambda x: x if type(x.shape[0]) is int else -x,
    lambda x: x + np.arange(x.shape[0], dtype=x.dtype)[:, None],
    lambda x: x * (np.ones(6, np.float32) * x.shape[0]),
    lambda x: x * np.where(np.arange(6) > 2, x.shape[0], np.float32(1)),
    lambda x: x * (np.float32(2) * x.shape[0]),
    lambda x: x * math.sqrt(x.shape[0]),
    lambda x: x * (x.shape[0] >> 1),
    lambda x: x * getattr(x.shape[0], "real", 0),
    lambda x: x * (x.shape[0] * 2**61 % 7),
    lambda x: x * sum(1 for _ in range(x.shape[0])),
    lambda x: x * int(f"{x.shape[0]:3d}") * json.loads(json.dumps(x.shape))[0],
    lambda x: x * {n: n % 5 for n in range(99)}[x.shape[0]],
]


def counting(function, traces):
    return lambda *args: traces.append(None) or function(*args)


@pytest.mark.parametrize("function", SHARING + PINNING)
def test_new_lengths_share_a_plan_unless_the_function_needs_an_int(native, rng, function):
    traces = []
    compiled = jk.jit(counting(function, traces))
    for rows in range(33, 49):
        x = 4 * rng.standard_normal((rows, 6), np.float32)
        assert_allclose(compiled(x), function(x), 1e-5, 1e-5, strict=True)
    assert len(traces) < 8 if function in SHARING else len(traces) > 16


def test_gradient_with_new_lengths(native, rng):
    def loss(w, x):
        y = np.tanh(x[1:, 1:] @ w).reshape(-1, 2, 2)
        return (y * y).sum() / x.shape[0]

    traces = []
    compiled, w = jk.value_and_grad(counting(loss, traces)), rng.normal(size=(5, 4))
    for rows in range(34, 49):
        x = rng.normal(size=(rows, 6))
        (value, grad), y = compiled(w, x), np.tanh(x[1:, 1:] @ w)
        assert_allclose(value, (y * y).sum() / rows)
        assert_allclose(grad, x[1:, 1:].T @ (2 * y * (1 - y * y)) / rows, atol=1e-13)
    assert len(traces) < 8


def test_decoding_with_a_growing_cache(native, rng):
    def step(cache, token, position):
        cache[:, position] = token
        seen = cache[:, : position + 1]
        return jk.attention(token[:, None], seen, seen)

    traces, (mine, theirs) = [], np.zeros((2, 4, 200, 16))
    compiled = jk.jit(counting(step, traces))
    for position, token in enumerate(rng.normal(size=(200, 4, 16))):
        assert_allclose(compiled(mine, token, position), step(theirs, token, position), atol=1e-13)
    assert len(traces) < 20


@pytest.mark.parametrize("kind", [int, np.int64, np.int32])
def test_slices_at_numbers_are_numpys(rng, kind):
    def function(x, start, stop):
        start, stop = np.maximum(start, -13), np.minimum(stop, 13) - 1
        return x[start:stop], x[stop:start:-2], x[abs(start) * 2 : -stop], x[start % 3 : stop // 2]

    compiled, x = jk.jit(function), np.arange(12.0)
    for bounds in rng.integers(-14, 15, (40, 2)):
        for mine, theirs in zip(*(f(x, *map(kind, bounds)) for f in (compiled, function)), strict=True):
            assert_allclose(mine, theirs, 0, strict=True)


def test_length_that_outlives_its_trace():
    kept = []
    first = jk.jit(lambda x: kept.append(x.shape[0]) or x + 1)
    for rows in range(10, 13):
        first(np.ones(rows))
    assert (kept, f"{kept[-1]:3d}") == ([10, 11, 12], " 12")
    assert jk.jit(lambda x: x[: kept[-1]] * kept[-1])(np.ones(20)).tolist() == [12] * 12


def test_error_with_new_lengths_costs_no_later_plans(native):
    traces = []
    compiled = jk.jit(counting(lambda x, y: x + y, traces))
    for rows in range(10, 30):
        assert compiled(np.ones(rows), np.ones(rows)).sum() == 2 * rows
        if rows == 12:
            with pytest.raises(ValueError, match="broadcast"):
                compiled(np.ones(rows), np.ones(rows + 1))
    assert len(traces) < 8


def test_slice_whose_length_a_kernel_builds_in(rng):
    compiled, x = jk.jit(lambda x, n: x[:n] @ x[:n].T), rng.standard_normal((70, 17), np.float32)
    for n in (9, 42, 59, *range(2, 64)):
        assert_allclose(compiled(x, n), x[:n] @ x[:n].T, 1e-5, 1e-5, strict=True)


def test_each_step_towards_a_bound_is_followed_once():
    def function(x, n):
        for _ in range(64):  # 3**64 paths lead back to the argument
            n = n + n - n
        return x[:n]

    assert jk.jit(function)(np.arange(5), 2).tolist() == [0, 1]


def test_bound_that_was_updated_is_refused():
    def function(x, n):
        stop = np.copy(n)
        stop[...] = x.argmax()
        return x[:stop]

    with pytest.raises(TypeError, match="cannot slice at"):
        jk.jit(function)(np.arange(5), 2)
