"""A compiled function never gives a stale result: it sees a change to what it captured, or is refused."""

import gc
import logging
import random
import weakref
from collections import ChainMap, UserDict, UserList, deque, namedtuple
from functools import partial
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jitkern as jk

X, W, SCALE = np.ones(3), np.ones(3), 2.0
TABLE = {"array": W, "scale": 2.0}
PAIR = namedtuple("Pair", "array scale")(W, 2.0)
SHARED = [0]


def total():
    return float(W.sum())


def two():
    return 2


def first(w=W):
    return int(w[0])


class Base:
    __slots__ = ("slot",)
    shared = 2.0

    def peek(self):
        return int(self.raw[0])


class Layer(Base):
    def __init__(self):
        self.raw, self.slot, self.scales, self.me = np.ones(3), 2.0, [2.0], self
        self.weight = jk.constant(self.raw)

    def peek(self):
        return super().peek()

    @property
    def head(self):
        return int(self.raw[0])

    @jk.jit
    def __call__(self, x):
        for scale in self.scales:
            x = x * scale
        return x * self.weight * self.slot * self.shared / len(self.raw) * self.raw.shape[0]


LAYER = Layer()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * int(W[0]),
        lambda x: x if W[0] > 0 else -x,
        lambda x: x * total(),
        lambda x: x * first(),
        lambda x: x * len(W[W > 0]),
        lambda x: x * int(TABLE["array"][0]),
        lambda x: x * sum(int(np.sum(value)) for value in TABLE.values()),
        lambda x: x * int(PAIR.array[0]),
        lambda x: x * LAYER.peek(),
        lambda x: x * LAYER.head,
        lambda x: x * int((LAYER if x.ndim else PAIR).raw[0]),
        lambda x: x * int(getattr(LAYER, "RAW".lower())[0]),
        lambda x: x * int(SimpleNamespace(inner=LAYER).inner.raw[0]),
        lambda x: x * random.random(),
        lambda x, get=W.sum: x * int(get()),
        lambda x, layers=(LAYER,): x * int(layers[0].raw[0]),
        partial(lambda w, x: x * int(w[0]), W),
        jk.jit(lambda x: x * total()),
    ],
)
def test_reading_a_captured_array_is_refused(function):
    with pytest.raises(TypeError, match="pass (it|them) as an argument"):
        jk.jit(function)(X)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * float(W.shape[0]) + np.arange(len(W), dtype=W.dtype),
        lambda x: x if W is None else x * float(TABLE["scale"]) * PAIR.scale,
        lambda x: x * len(TABLE),
        (lambda table: lambda x: x * float(table["scale"]))(UserDict(TABLE)),
        lambda x: LAYER(x) + np.arange(LAYER.raw.size),
        lambda x: logging.getLogger("model").debug("traced") or x * np.pi,
    ],
)
def test_shapes_and_unrelated_arrays_are_accepted(function):
    assert_array_equal(jk.jit(function)(X), function(X))


def test_rebound_variables_are_seen(level, monkeypatch):
    shift, sized, options = 1, np.ones(2), SimpleNamespace(sign=1.0)

    def function(x):
        return (x * SCALE * TABLE["scale"] + shift + len(sized)) * options.sign

    def check():
        for _ in range(2):
            assert_array_equal(compiled(X), function(X))

    compiled = jk.jit(function)
    check()
    shift = 5
    check()
    sized = np.ones(4)
    check()
    options.sign = -1.0
    check()
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    check()
    monkeypatch.setitem(TABLE, "scale", jk.constant(X * 7))
    check()
    del options.sign
    with pytest.raises(AttributeError):
        compiled(X)


def test_rebound_attributes_are_seen(level, monkeypatch):
    layer = Layer()
    changes = [
        lambda: None,
        lambda: setattr(layer, "weight", jk.constant(X * 2)),
        lambda: setattr(layer, "slot", 4.0),
        lambda: layer.scales.append(2),
        lambda: layer.scales.__setitem__(0, 4.0),
        lambda: monkeypatch.setattr(Base, "shared", 4.0),
        lambda: setattr(layer, "shared", 8.0),
    ]
    for doublings, change in enumerate(changes):
        change()
        assert layer(X)[0] == layer(X)[0] == 8 * 2**doublings


def test_equal_values_and_side_effects_do_not_trace_again():
    scale, sized, traces = 2.0, np.ones(2), []
    compiled = jk.jit(lambda x: traces.append(1) or x * scale * sized.size)
    for x in (X, X[:2]) * 3:
        scale, sized = float("2"), np.zeros(2)
        assert compiled(x)[0] == 4
    assert len(traces) == 2


def test_watching_keeps_no_instance_alive():
    layer = Layer()
    layer(X)
    alive = weakref.ref(layer)
    del layer
    gc.collect()
    assert alive() is None


def test_new_code_of_a_helper_is_seen(monkeypatch):
    compiled = jk.jit(lambda x: x * two())
    assert compiled(X)[0] == compiled(X)[0] == 2
    monkeypatch.setattr(two, "__code__", (lambda: 3).__code__)
    assert compiled(X)[0] == 3


def test_functions_that_are_made_for_each_call_share_a_plan(native):
    class Model:
        scale, traces = 2.0, 0

        def scaled(self, y):
            Model.traces += 1
            return y * self.scale

    model = Model()
    for model.scale in (2.0, 2.0, 3.0, 3.0, 2.0):
        for post in (model.scaled, lambda y, model=model: model.scaled(y), partial(Model.scaled, model)):
            assert jk.linear(X, np.eye(3), post=post)[0] == model.scale
        if model.scale == 3:
            count = Model.traces
    assert Model.traces == count
    alive = weakref.ref(model)
    del model, post
    assert alive() is None


@pytest.mark.parametrize("holder", [lambda w: [w], lambda w: {0: w}, lambda w: SimpleNamespace(w=w)])
def test_a_function_made_for_each_call_keeps_no_weights_alive(holder):
    def use(model):
        def first():
            return model.w if isinstance(model, SimpleNamespace) else model[0]

        for _ in range(3):
            assert jk.linear(np.ones(2), np.ones((2, 2)), post=lambda y: y * first()).tolist() == [6, 6]

    weight = jk.constant(np.full(2, 3.0))
    use(holder(weight))
    weight = weakref.ref(weight)
    gc.collect()
    assert weight() is None


def test_a_container_that_a_function_reaches_in_two_ways_is_watched():
    def result(own):
        return jk.linear(np.ones(1), np.ones((1, 1)), post=lambda y: y * own[0] * SHARED[0]).item()

    SHARED[0] = 2
    assert result(SHARED) == 4
    SHARED[0] = 3
    assert result([2]) == 6


@pytest.mark.parametrize("kind", [UserDict, ChainMap, MappingProxyType, UserList, deque])
def test_other_containers_are_watched(kind):
    store = {0: 0} if kind is MappingProxyType else kind({0: 0})
    scales = kind(store) if kind is MappingProxyType else store

    def scaled(y):
        return y * scales[0]

    compiled, ones = scaled if kind is deque else jk.jit(scaled), np.ones((1, 1))
    for store[0] in (1, 2, 2, 3, 4):
        for _ in range(2):
            assert jk.linear(ones, ones, post=scaled) == compiled(ones) == store[0]


@pytest.mark.parametrize("kind", [set, deque])
def test_the_members_of_a_set_or_a_deque_are_watched(kind):
    model, x = SimpleNamespace(scales=kind([2.0])), np.ones((1, 1))
    scaled = lambda y: y * sum(model.scales)  # noqa: E731
    compiled = jk.jit(scaled)
    for expected in (2.0, 3.0, 5.0):
        for _ in range(3):
            assert compiled(x) == expected and jk.linear(x, x, post=scaled) == expected
        model.scales.clear()
        (model.scales.update if kind is set else model.scales.extend)([2 * expected - 1])


def test_equal_functions_in_one_call_keep_their_own_state():
    def counter():
        count = 0

        def scaled(x):
            nonlocal count
            count += 1
            return x * count

        return scaled

    both = jk.jit(lambda x, f, g: f(x) + 10 * g(x))
    assert [both(np.ones(1), counter(), counter()) for _ in range(3)] == [11] * 3
