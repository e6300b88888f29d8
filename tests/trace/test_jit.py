"""`jk.jit`: arguments and results, captures, updates in place, rewrites and errors."""

import copy
import gc
import pickle
import weakref
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitkern as jk
from jitkern.graph.explain import lowered_call
from support import implementations, run, steps

Pair = namedtuple("Pair", "left right")
CAPTURED = np.ones(3)


@jk.jit
def double(x):
    return x * 2


class Model:
    def __init__(self, weight):
        self.weight = jk.constant(weight)

    @jk.jit
    def __call__(self, x):
        return np.maximum(x @ self.weight.T, 0)


def test_formula_is_one_generated_loop(level, rng):
    def entropy(x):
        return -(x * np.log(x)).sum(1)

    x = rng.random((9, 21)) + 0.1
    assert_allclose(run(jk.jit(entropy), x), entropy(x), rtol=1e-13)
    assert level == "reference" or len(implementations(jk.jit(entropy), x)) == 1


def test_trees_and_specializations():
    traces = []

    @jk.jit(static_argnums=2)
    def function(tree, scale, count, mode=None):
        traces.append(mode)
        x = tree["pair"].left + tree["list"][0]
        return {"x": x * scale if mode else x, "rest": Pair([x[:count]], None)}

    x = np.arange(4.0)
    tree = {"pair": Pair(x, None), "list": [x + 1]}
    for scale in (2.0, 3.0):
        result = function(tree, scale, 2, mode="scaled")
        assert_array_equal(result["x"], (2 * x + 1) * scale)
    assert result["rest"].right is None and result["rest"].left[0].shape == (2,)
    assert function(tree, 2.0, count=3)["rest"].left[0].shape == (3,)
    assert traces == ["scaled", None]


def test_function_sees_an_array():
    def function(x):
        assert x.dtype == np.float32 and x.shape == (2, 3) and type(x.shape[0]) is int
        assert (x.ndim, x.size, len(x), np.ndim(x), np.result_type(x, 2.0)) == (2, 6, 2, 2, np.float32)
        assert not hasattr(x, "sort")
        return jk.linear(x, x, post=lambda y: np.tanh(y).astype(y.dtype))

    assert jk.jit(function)(np.ones((2, 3), np.float32)).dtype == np.float32


def test_list_of_traced_values_serves_as_an_array():
    def function(x, offsets, rows):
        return jk.seq_pool(x, offsets) + rows, x[[offsets[1], 0]], np.maximum(x, [x.max(), rows[0][0]])

    compiled, x = jk.jit(function), np.arange(10, dtype=np.float32).reshape(5, 2)
    for middle in range(1, 5):
        args = x, [0, middle, 5], [[1.5, 2], [middle, 4]]
        for result, expected in zip(compiled(*args), function(*args), strict=True):
            assert_array_equal(result, expected, strict=True)
    for params in ([x, x + 1], [np.ones(()), np.ones(())]):
        with pytest.raises(TypeError, match="np.stack for a list"):
            jk.jit(lambda params: jk.sgd(params, params, 0.1))(params)


def test_numbers_promote_as_in_numpy():
    def function(x, a):
        a += 1
        return x * (-a / 2), x * np.sqrt(a)

    x = np.ones(3, np.float32)
    for result, expected in zip(jk.jit(function)(x, 3.0), function(x, 3.0), strict=True):
        assert_array_equal(result, expected, strict=True)


def test_results_alias_nothing():
    function = jk.jit(lambda x: (x, x.T, (y := x + 1), y))
    x = np.ones((3, 3))
    arrays = [x, *function(x), *function(x), *function(x)]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])


def test_nested_jit_and_methods(rng):
    x, first, second = rng.normal(size=(3, 3, 3))
    models = [Model(first), Model(second)]
    for _ in range(2):
        assert_allclose(models[0](x), np.maximum(x @ first.T, 0))
        assert_allclose(jk.jit(lambda x: double(models[1](x)))(x), 2 * np.maximum(x @ second.T, 0))
    weight = weakref.ref(models[0].weight)
    models.clear()
    gc.collect()
    assert weight() is None


def test_dropped_function_frees_its_constants():
    weight = jk.constant(np.ones((20, 20)))
    function, watcher = jk.grad(lambda x, weight=weight: (x @ weight).sum()), weakref.ref(weight)
    function(np.ones((20, 20)))
    del function, weight
    assert watcher() is None


def test_pickling():
    assert pickle.loads(pickle.dumps(double)) is double
    assert pickle.loads(pickle.dumps(jk.grad(np.sum)))(np.zeros(2)).tolist() == [1, 1]
    assert pickle.loads(pickle.dumps(Model(np.eye(2))))(np.ones(2)).tolist() == [1, 1]
    cloudpickle = pytest.importorskip("cloudpickle")
    weight = jk.constant([1.0, 2.0])
    assert pickle.loads(cloudpickle.dumps(jk.jit(lambda x: x * weight)))(np.ones(2)).tolist() == [1, 2]


def test_many_threads(rng):
    def function(x):
        return np.tanh(x @ x.T).sum(0)

    compiled, inputs = jk.jit(function), [rng.normal(size=(5 + i % 3, 7)) for i in range(60)]
    with ThreadPoolExecutor(6) as pool:
        for x, result in zip(inputs, pool.map(compiled, inputs), strict=True):
            assert_allclose(result, function(x), atol=1e-13)


def test_arrays_that_the_function_creates():
    def function(x):
        return (x + np.arange(3)) @ np.eye(3)[::-1] * np.tril(np.ones((3, 3))) + np.zeros(3, x.dtype)

    assert_array_equal(jk.jit(function)(np.ones(3)), function(np.ones(3)))

    def outer(x):
        weights = np.arange(3) / np.sqrt(4.0)
        return jk.grad(lambda y: (y * weights).sum())(x) * np.float32(2)

    assert_array_equal(jk.jit(outer)(np.ones(3)), [0, 1, 2])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * CAPTURED,
        lambda x: CAPTURED[::-1] * x,
        lambda x: x * (CAPTURED * 2),
        lambda x: jk.add(x, CAPTURED),
        lambda x: x / CAPTURED.sum(),
        lambda x: x / float(CAPTURED.sum()),
        lambda x: x * CAPTURED.tolist()[0],
        lambda x: jk.grad(lambda y: (y * CAPTURED).sum())(x),
        lambda x: x + np.random.default_rng().normal(size=3),
        lambda x: CAPTURED,
    ],
)
def test_captured_array_is_refused(function):
    with pytest.raises(
        TypeError, match=r"as an argument, or wrap it in jk\.constant|draw the numbers outside"
    ):
        jk.jit(function)(np.ones(3))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, n: x if x.sum() > 0 else -x, "cannot branch"),
        (lambda x, n: [x for _ in range(n)], "static_argnums"),
        (lambda x, n: x.reshape(n, -1), "static_argnums"),
        (lambda x, n: x[: x.argmax()], "integer arguments"),
        (lambda x, n: float(x[0]), "Python float"),
        (lambda x, n: np.asarray(x), "plain array"),
        (lambda x, n: round(x[0]), "use np.round"),
        (lambda x, n: f"{x[0]:.2f}", "print it outside"),
        (lambda x, n: np.sort(x), r"np\.sort"),
        (lambda x, n: np.fft.fft(x), r"np\.fft\.fft"),
        (lambda x, n: x.tolist(), r"ndarray\.tolist"),
        (lambda x, n: np.subtract.accumulate(x), r"np\.subtract\.accumulate"),
        (lambda x, n: np.exp(x, where=x > 0), "where= and no out="),
        (lambda x, n: np.where(x > 0), "depend on the data"),
        (lambda x, n: x[x > 0], "mask"),
        (lambda x, n: np.add(x, 1, out=np.zeros(4)), "updating a plain array"),
    ],
)
def test_errors_name_the_call_and_the_line(function, message):
    with pytest.raises(TypeError, match=message) as caught:
        jk.jit(function)(np.ones(4), 2)
    assert f"{__file__}, line {function.__code__.co_firstlineno}" in str(caught.value)


def test_escaped_value_is_refused():
    escaped = []
    jk.jit(escaped.append)(np.ones(3))
    for use in (lambda x: x + escaped[0], jk.jit(lambda x: x + escaped[0]), lambda x: jk.exp(escaped[0])):
        with pytest.raises(TypeError, match="outside the call that traced it"):
            use(np.ones(3))


def test_long_formula_compiles_and_an_endless_one_is_refused(monkeypatch):
    def series(x, terms):
        return sum(x * float(k) for k in range(terms))

    assert_allclose(jk.jit(series, 1)(np.ones(20), 200), 199 * 100)
    with pytest.raises(ValueError, match="calls more than 10000 operations"):
        jk.jit(series, 1)(np.ones(20), 10**9)
    monkeypatch.setattr("jitkern.graph.tensor.MAX_NODES", 500)
    with pytest.raises(ValueError, match="too long to compile"):
        jk.jit(series, 1)(np.ones(20), 10**9)


def test_updates_in_place_follow_numpy(level, rng):
    def function(x, count):
        y = x * 2
        same, view, first = y, y[1:], y[0, 0]
        y += 1
        view *= y[:-1]
        y[0, 0], y[1, 1] = y[1, 1], first
        y[y > 2] = 0
        x[:, ::2] -= same[:, :2]
        total = kept = x.sum()
        total += 1
        unclipped = jk.clip(x)
        unclipped[0] = 7
        np.exp(x[0], out=x[1])
        count += 1
        return same, view, total, kept, count

    x = rng.normal(size=(3, 4))
    ours = x.copy()
    for result, expected in zip(jk.jit(function)(ours, 1), function(x, 1), strict=True):
        assert_allclose(result, expected, rtol=1e-13)
    assert_allclose(ours, x, rtol=1e-13)


@pytest.mark.parametrize("index_is_updated", [False, True])
def test_failing_step_changes_nothing(level, index_is_updated):
    @jk.jit
    def step(table, product, indices):
        product[...] = table @ table
        jk.sgd(table, np.ones_like(table), 1.0)
        if index_is_updated:
            indices += 1
        return table[indices]

    table, product, indices = np.ones((3, 3)), np.zeros((3, 3)), np.array([0, 9, 1])[::-2]
    for _ in range(2):
        step(table, product, indices * 1 if index_is_updated else indices)
    indices[0] = 5
    for _ in range(2):
        with pytest.raises(IndexError, match=str(5 + index_is_updated)):
            step(table, product, indices)
        assert (table == -1).all() and (product == 0).all() and indices.tolist() == [5, 0]
    indices[0] = 1
    assert_array_equal(step(table, product, indices), np.full((2, 3), -2))
    assert indices.tolist() == [1 + index_is_updated, index_is_updated]


def test_bad_step_number_changes_nothing():
    @jk.jit
    def step(x, m, v, number):
        number -= 1
        x += 1
        jk.adam(x, x * 2, m, v, step=number)

    state = *np.zeros((3, 4)), np.array(1)
    with pytest.raises(ValueError, match="step"):
        step(*state)
    assert not state[0].any() and state[3] == 1


def test_repeated_and_dead_work_is_dropped(native, rng):
    def function(x):
        np.sin(x)
        before = np.exp(x @ x + 1) * np.exp(x @ x + 1)
        x[0] = 0
        return before + x @ x

    x = rng.normal(size=(20, 20)) / 10
    text = jk.explain(jk.jit(function), x)
    assert text.count("product in") == 2 and "sin" not in text
    assert_allclose(jk.jit(function)(x.copy()), function(x), rtol=1e-12)


def test_work_on_constants_is_done_once(native, rng):
    x, *parts = rng.normal(size=(3, 20, 20))
    first, second = map(jk.constant, parts)
    function = jk.jit(lambda x: x @ np.concatenate([first * 2, np.exp(second.T)], 1))
    assert_allclose(run(function, x), x @ np.hstack([parts[0] * 2, np.exp(parts[1].T)]), atol=1e-12)
    assert len(steps(function, x)) == 1
    (task,), (other,) = (lowered_call(function, rows).tasks for rows in (x, x[:15]))
    assert task[0].inputs[1].buffer.data is other[0].inputs[1].buffer.data is not None


def test_bad_constant_index_is_an_index_error():
    table = jk.constant(np.ones((3, 2)))
    with pytest.raises(IndexError, match="7"):
        jk.jit(lambda x: x + table[[7]])(np.ones(2))


@pytest.mark.parametrize("order", ["C", "channels_last"])
def test_network_folds_batch_norm_and_keeps_the_order(level, rng, order):
    weights = [jk.constant(rng.normal(size=(8, 8, 3, 3)) / 8) for _ in range(3)]
    statistics = [jk.constant(rng.random(8) + 0.5) for _ in range(4)]

    def network(x):
        first = jk.relu(jk.batch_norm(jk.conv(x, weights[0], padding=1), *statistics))
        second = jk.conv(first, weights[1], statistics[0], padding=1) / 2.0 + first
        return jk.conv(second, weights[2]), second, second.reshape(2, -1)

    x = jk.reorder(rng.normal(size=(2, 8, 6, 5)), order=order)
    for result, expected in zip(run(jk.jit(network), x), network(x), strict=True):
        assert_allclose(result, expected, atol=1e-12)
        assert result.strides == expected.strides
    assert "multiply_add" not in jk.explain(jk.jit(network), x)


@pytest.mark.parametrize(
    "source", ["a.T.copy()", "(a.T + a).copy()", "a + a", "a.T", "copy.copy(a.T).T.copy()"]
)
def test_reshape_is_a_view_where_numpys_is(source):
    make = eval(f"lambda a: {source}", {"copy": copy})

    def function(a):
        b = make(a)
        b.reshape(-1)[1] = 50
        return b

    assert_array_equal(jk.jit(function)(np.eye(3)), function(np.eye(3)))


@pytest.mark.parametrize("make", [lambda a: a.T + a, lambda a: a[:, [1, 0]], lambda a: jk.exp(a.T + a)])
def test_update_through_a_doubtful_reshape_is_refused(make):
    def through_view(a):
        b = make(a)
        b.reshape(-1)[::2] += 1
        return b

    def alone(a):
        b = make(a).reshape(-1)
        b += 1
        return b

    with pytest.raises(TypeError, match="view or a copy"):
        jk.jit(through_view)(np.eye(3))
    assert_array_equal(jk.jit(alone)(np.eye(3)), alone(np.eye(3)))


def test_powers_of_integer_arguments_are_pythons():
    def powers(s):
        return 2**-s, 2**s, s**-1, 2 ** (1 - s), 2 ** (s - 2), 2 ** (-2 + s)

    compiled = jk.jit(powers)
    for s in (3, 1, -2, 3, 4):
        for found, expected in zip(compiled(s), powers(s), strict=True):
            assert_allclose(found, np.array(expected), rtol=1e-15, strict=True)
