"""`jk.grad`, `jk.value_and_grad` and `jk.vjp`. Each kind's own gradient is tested beside that kind."""

from collections import deque

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitkern as jk
from jitkern.graph.explain import lowered_call
from support import assert_gradient, run


def filled(x, v):
    y = np.zeros_like(x)
    earlier = y[1:]
    y[1:] = x[:-1] ** 2
    y.T[0] += x[:, 2]
    y[2] = v
    return earlier * x[1:]


def scattered(x, v):
    y = x * 2
    y[[0, 2, 0]] = x * v
    y[1:, [1, 1]] += v[:2]
    np.add.at(y, ([1, 1, 0], [3, 3, 2]), v[1:] ** 2)
    np.fill_diagonal(y, v[:3])
    return y


def accumulated(x, v):
    y = np.exp(x)
    y *= v
    y += y[::-1]
    return y


@pytest.mark.parametrize(
    "function",
    [
        lambda x, v: x * v + v.sum() / (2 + np.sin(x[:, :1])),
        lambda x, v: x.T.reshape(2, 6)[::-1, 1::2] * v[1:],
        lambda x, v: np.broadcast_to(v, (2, 3, 4))[1, :2] * x[None].transpose(1, 2, 0)[1:, :, 0],
        lambda x, v: sum(np.tanh(row * v) for row in x) + x.max(0),
        lambda x, v: np.stack(np.split(x, 2, 1)).std(1) @ v[:2],
        lambda x, v: x[[0, 2, 2]] * v[[-1]] + x[np.arange(3), [1, 1, 3]][:, None],
        lambda x, v: np.einsum("ab,cb,b->ca", x, x, v),
        lambda x, v: np.tile(x, 2) * v.repeat(2),
        lambda x, v: np.pad(x, 2, "reflect").diagonal(1)[:4] * np.convolve(v, x[0], "same").cumprod(),
        scattered,
        filled,
        accumulated,
    ],
)
def test_against_finite_differences(function, rng):
    assert_gradient(function, rng.normal(size=(3, 4)), rng.normal(size=4))


def test_network_in_another_memory_order(rng):
    def network(x, w):
        first = np.tanh(jk.conv(x, w, padding=1))
        second = jk.batch_norm(jk.conv(first, w, padding=1)) + first
        return jk.max_pool(jk.conv(second, w), 2).reshape(2, -1) * first[:, 0, :1, 0]

    assert_gradient(network, rng.normal(size=(2, 3, 6, 6)), rng.normal(size=(3, 3, 3, 3)) / 4)


def test_trees_dtypes_and_orders(level, rng):
    def loss(params, x, scale):
        return ((x @ params["w"] + params["rest"][0]) * scale).sum(), {"x": x * 2}

    w, x = np.asfortranarray(rng.normal(size=(4, 3)), "float32"), rng.normal(size=(5, 4))
    params = {"w": w, "rest": [np.zeros(3, "float16"), np.ones(2), None]}
    (value, aux), (grads, slope) = run(jk.value_and_grad(loss, (0, 2), has_aux=True), params, x, 2.0)
    assert_allclose([value, slope], [2 * (x @ w).sum(), (x @ w).sum()])
    assert_array_equal(aux["x"], x * 2)
    assert_allclose(grads["w"], np.tile(2 * x.sum(0), (3, 1)).T.astype("float32"), 1e-6, strict=True)
    assert grads["w"].flags.f_contiguous and grads["rest"][2] is None
    assert_array_equal(grads["rest"][0], np.full(3, 10, "float16"), strict=True)
    assert_array_equal(grads["rest"][1], [0, 0])


def test_one_array_as_two_arguments():
    x = np.array([1.0, 2.0])
    assert_array_equal(jk.grad(lambda a, b: (a * b * b).sum(), (0, 1))(x, x), [x * x, 2 * x * x])
    assert_array_equal(jk.jit(lambda a: jk.grad(lambda b: (a * b).sum())(a))(x), x)


def test_gradients_are_separate_arrays():
    def function(x):
        first, second = jk.grad(lambda a, b: np.exp(a + b).sum(), (0, 1))(x, x)
        first[0] = 5
        return first, second

    assert_array_equal(jk.jit(function)(np.zeros(2)), [[5, 1], [1, 1]])


def test_stop_gradient():
    assert jk.grad(lambda x: x * jk.stop_gradient(x))(3.0) == 3


def test_vjp_keeps_its_arguments_and_takes_trees():
    x = np.array([1.0, 2.0])
    result, pull_back = jk.vjp(lambda x, n: {"a": x * x, "b": x.sum() * n}, x, 3)
    x[:] = 0
    grad, none = pull_back({"b": 1.0, "a": np.ones(2)})
    assert result["b"] == 9 and grad.tolist() == [5, 7] and none is None
    with pytest.raises(ValueError, match=r"shape \(2,\), not \(3,\)"):
        pull_back({"a": np.ones(3), "b": 1.0})
    with pytest.raises(ValueError, match="nested"):
        pull_back(np.ones(2))


def test_training_step_is_one_native_call(native, rng):
    def loss(w, x, y):
        return ((x @ w - y) ** 2).mean()

    @jk.jit
    def step(w, x, y, rate):
        value, grad = jk.value_and_grad(loss)(w, x, y)
        jk.sgd(w, grad, rate)
        return value

    w, x, y = rng.normal(size=(6, 2)), rng.normal(size=(9, 6)), rng.normal(size=(9, 2))
    expected = w.copy()
    for rate in (0.1, 0.2, 0.3):
        assert_allclose(step(w, x, y, rate), loss(expected, x, y))
        expected -= rate * 2 * x.T @ (x @ expected - y) / y.size
    assert_allclose(w, expected)
    assert len(step.programs) == 1


def test_sparse_gradient_reaches_the_optimizer(level, rng):
    def loss(table, ids):
        return (jk.embedding_bag(table, ids, mode="mean") ** 2).sum() + table[ids[0]].sum()

    @jk.jit
    def step(table, ids):
        grad = jk.grad(loss, sparse=True)(table, ids)
        assert grad.values.shape == (9, 4)
        jk.sgd(table, grad.values, 0.5, rows=grad.rows)

    table, ids = rng.normal(size=(50, 4)), np.array([[1, 7, 7], [3, 1, 49]])
    expected = table - 0.5 * jk.grad(loss)(table, ids)
    step(table, ids)
    assert_allclose(table, expected)
    assert jk.grad(lambda t, ids: loss(t, ids) + t.sum(), sparse=True)(table, ids).shape == table.shape


def overwritten(x):
    y = np.exp(x)
    y[0] = 0
    return y.sum()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x * 2, r"scalar loss, not shape \(3,\)"),
        (lambda x: (x.sum(), x), "has_aux"),
        (lambda x: x.argmax(), "int64, which has no gradient"),
        (lambda x: (x > 0).mean(), "no gradient"),
        (lambda x: jk.grad(lambda y: (y**3).sum())(x).sum(), "second derivatives"),
        (overwritten, "exp needs an array that was then overwritten"),
    ],
)
def test_errors(function, message):
    with pytest.raises(TypeError, match=message):
        jk.grad(function)(np.ones(3))


def test_bad_arguments():
    with pytest.raises(TypeError, match="x must hold floats"):
        jk.grad(lambda x: x.sum())(np.arange(3))
    with pytest.raises(TypeError, match="argument 1"):
        jk.grad(np.sum, 1)(np.ones(3))


def test_grad_alone_reads_captured_arrays_in_every_call(level):
    data, weight = np.ones((2, 3)), np.ones(3)
    gradient = jk.grad(lambda w: (data @ w).sum() * float(data[0, 0]))
    for value in (1.0, 2.0, 2.0, 3.0):
        data[...] = value
        assert gradient(weight).tolist() == [2 * value**2] * 3
    assert lowered_call(gradient, weight) is lowered_call(gradient, weight)
    with pytest.raises(TypeError, match="captured"):
        jk.jit(lambda w: gradient(w))(weight)


def test_grad_alone_sees_the_base_of_a_captured_view():
    view = np.ones(6)[:3]
    gradient = jk.grad(lambda w: w @ view.base[3:])
    for value in (1.0, 2.0, 3.0):
        view.base[3:] = value
        assert gradient(np.ones(3)).tolist() == [value] * 3


def test_grad_alone_follows_a_source_of_batches():
    data, rows, counter = np.eye(3), iter(range(3)), [0]

    def counted(w):
        counter[0] += 1
        return w @ data[counter[0] - 1]

    batches, recent = list(data), deque(maxlen=1)
    gradients = jk.grad(lambda w: w @ batch), jk.grad(lambda w: w @ recent[0])
    for batch in batches:
        recent.append(batch)
        assert_array_equal([gradient(np.ones(3)) for gradient in gradients], [batch] * 2)
    for gradient in (jk.grad(lambda w: w @ data[next(rows)]), jk.grad(counted)):
        assert_array_equal([gradient(np.ones(3)) for _ in range(3)], data)


def test_a_pull_back_sees_captures_as_the_forward_pass_did(level):
    pull_backs = [jk.vjp(lambda w: w * scale, 1.0)[1] for scale in (2.0, 3.0)]  # noqa: B023
    assert [pull_back(1.0)[0] for pull_back in pull_backs] == [2, 3]
    data = np.full((2, 3), 2.0)
    result, pull_back = jk.vjp(lambda w: data @ w, np.ones(3))
    data[...] = 7
    assert result.tolist() == [6, 6]
    assert pull_back(np.array([1, 2], np.float32))[0].tolist() == [6, 6, 6]
    with pytest.raises(ValueError, match="cotangent"):
        pull_back(np.ones(3))


def test_a_function_may_wrap_a_captured_array_itself(level):
    weight = np.ones((3, 2))
    assert jk.jit(lambda x: x @ jk.constant(weight))(np.ones(3)).tolist() == [3, 3]
    assert jk.jit(lambda x: jk.constant(weight.T) @ x)(np.ones(3)).tolist() == [3, 3]


def test_explain_names_the_propagation_kind(native):
    gradient = jk.grad(lambda table, indices: jk.embedding(table, indices).sum())
    assert "(backward_weights): jit:" in jk.explain(gradient, np.ones((4, 3)), np.array([1, 2]))
