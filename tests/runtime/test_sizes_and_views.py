"""Run-time sizes, and the algebra of views."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jitkern.runtime.sizes import Sizes, ceil_div, larger, now
from jitkern.runtime.views import View


def test_arithmetic_relies_on_nothing():
    sizes = Sizes()
    rows = sizes.symbol(10)
    assert now(larger(ceil_div(rows * 3 - 1, 4) % 5, 2)) == 3
    assert rows + 1 is rows + 1 and rows * 1 is rows
    assert not sizes.facts


def test_questions_become_facts():
    sizes = Sizes()
    rows = sizes.symbol(10)
    assert rows > 4 and rows != 7 and len(range(rows)) == 10
    facts = [(relation, now(left), now(right)) for relation, left, right in sizes.facts.values()]
    assert facts == [("less", 4, 10), ("unequal", 10, 7), ("equal", 10, 10)]
    assert type(rows + 1) is int


@settings(max_examples=300)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.randoms())
def test_reshape_is_a_view_exactly_when_numpys_is(factors, random):
    memory = np.arange(np.prod([2 * size for size in factors]))
    steps = tuple(
        random.choice([slice(size), slice(None, None, 2), slice(None), slice(None, None, -1)])
        for size in factors
    )
    array = memory.reshape([2 * size for size in factors])[steps]
    array = array.transpose(random.sample(range(array.ndim), array.ndim))
    shape, rest = [], array.size
    while rest > 1:
        shape.append(random.choice([size for size in range(1, rest + 1) if rest % size == 0]))
        rest //= shape[-1]
    view, expected = View.of(array).reshape(shape), array.reshape(shape)
    assert (view is not None) == np.shares_memory(expected, memory)
    if view:
        assert view.same_layout(View.of(expected))


def test_bounds_answer_without_facts():
    sizes = Sizes()
    rows = sizes.symbol(10, 8, 63)
    assert rows != 1 and rows < 64 and rows >= 8 and larger(rows, 8) is rows and not sizes.facts
    assert type(rows * 3 // 1000) is int
    assert rows < 63 and rows > 8 and len(sizes.facts) == 2
