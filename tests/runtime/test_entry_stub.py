"""The entry stub serves exactly the calls that Python would have accepted in the same way."""

import gc
import sys
import threading
import weakref
from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest

import jitkern as jk
from jitkern.graph.explain import lowered_call
from jitkern.graph.function import public
from jitkern.runtime import cpython
from support import python_calls

pytestmark = pytest.mark.usefixtures("native")


def warm(function, *args, **kwargs):
    """Return the result of a call that the stub served."""
    function(*args, **kwargs)
    with python_calls() as calls:
        result = function(*args, **kwargs)
    assert not calls
    return result


def test_layouts_are_known():
    assert cpython.layouts_are_known()


@pytest.mark.parametrize("size", [0, 1, 7, 1023, 1024, 50_000])
def test_results_are_new_writable_arrays(size):
    x = np.arange(size, dtype=np.float32)
    first, second = warm(jk.add, x, 1.5), warm(jk.add, x, 2)
    np.testing.assert_array_equal(first, x + 1.5)
    np.testing.assert_array_equal(second, x + 2)
    assert first.flags.writeable and first.flags.c_contiguous and first.dtype == np.float32
    assert first.nbytes < 4096 or first.ctypes.data % 64 == 0


def test_a_result_keeps_its_inputs_order(rng):
    for shape in ((2, 3, 4), (20, 30, 40)):
        x = rng.standard_normal(shape).transpose(1, 2, 0)
        result = warm(jk.negative, x)
        assert result.strides == x.strides
        np.testing.assert_array_equal(result, -x)


def test_other_arrays_of_the_same_shape_are_told_apart(rng):
    x = rng.standard_normal(12).astype(np.float32)
    records = np.zeros(12, [("flag", "u1"), ("value", "f4")])
    records["value"] = x
    misaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1)
    warm(jk.square, x)
    variants = (
        x[::-1],
        records["value"],
        x.astype(">f4"),
        x.view(np.int32) // 2**20,
        misaligned,
        x.astype("f8"),
    )
    for variant in variants * 2:
        np.testing.assert_array_equal(jk.square(variant), np.square(variant))
    with pytest.raises(TypeError, match="masked"):
        jk.square(np.ma.array(x))


def test_an_unpickled_dtype_stays_on_the_stub():
    x = np.ones(5, np.dtype("f4", copy=True))
    assert warm(jk.add, x, x).tolist() == [2] * 5


def test_out_is_checked_on_every_call():
    x, out = np.arange(6.0), np.zeros(6)
    assert warm(jk.add, x, 1.0, out=out) is out
    out.flags.writeable = False
    with pytest.raises(ValueError, match="out is written"):
        jk.add(x, 1.0, out=out)
    with pytest.raises(ValueError, match=r"out must have shape \(6,\)"):
        jk.add(x, 1.0, out=np.zeros(5))
    with pytest.raises(TypeError, match="int64"):
        jk.add(x, 1.0, out=np.zeros(6, np.int64))
    with pytest.raises(ValueError, match="must not overlap"):
        jk.add(x, 1.0, out=np.lib.stride_tricks.as_strided(np.zeros(6), (6,), (0,)))


@pytest.mark.parametrize("size", [9, 1000])
def test_overlap_is_seen_after_a_call_without_it(size):
    warm(jk.add, np.zeros(size - 1), 1, out=np.zeros(size - 1))
    for source, target in ((np.s_[:-1], np.s_[1:]), (np.s_[1:], np.s_[:-1]), (np.s_[1:], np.s_[1:])) * 2:
        ours, expected = np.arange(size, dtype=float), np.arange(size, dtype=float)
        jk.add(ours[source], 1, out=ours[target])
        np.add(expected[source], 1, out=expected[target])
        np.testing.assert_array_equal(ours, expected)


def test_overlapping_calls_stay_on_the_stub_and_only_they_copy():
    square_into = jk.jit(lambda x, y: jk.square(x, out=y))
    for size in (40, 50, 60, 41, 55):  # the last three share a plan
        x = np.arange(float(size))
        with python_calls() as calls:
            square_into(x[:-1], x[1:])
        assert x.tolist() == [0, *(np.arange(size - 1) ** 2)] and (size in (40, 50, 60) or not calls)
    steps = [len(lowered_call(square_into, x[:9], y).plan.steps) for y in (x[1:10], x[10:19])]
    assert steps == [2, 1]


def test_other_kinds_of_input_reach_the_stub_once_converted():
    x = np.arange(4.0)
    total = jk.jit(lambda values: {"sum": [values["x"] + 1], "name": "total"})
    for function, value in (
        (jk.square, x.astype(">f8")),
        (jk.square, [0.0, 1, 2]),
        (total, OrderedDict(x=x)),
    ):
        first = function(value)
        with python_calls() as calls:
            np.testing.assert_equal(function(value), first)
        assert not calls


def test_a_step_on_the_reference_leaves_the_rest_of_a_plan_on_the_stub():
    @dataclass(frozen=True)
    class Inverse(jk.Kind):
        def example(self):
            return (np.ones(3),)

        def reference(self, x):
            if not x.all():
                raise ZeroDivisionError
            return 1 / x

    inverse = jk.kernel(Inverse())
    function = jk.jit(lambda x: inverse(np.exp(x) - 1) * 2)
    for size in (40_000, 50_000, 60_000, 41_000, 55_000):  # long enough to release the GIL
        x = np.linspace(1, 2, size)
        with python_calls() as calls:
            np.testing.assert_allclose(function(x), 2 / np.expm1(x), rtol=1e-14)
        assert size in (40_000, 50_000, 60_000) or not calls
    before = sys.getrefcount(x)
    x[-1] = 0
    with python_calls() as calls, pytest.raises(ZeroDivisionError):
        function(x)
    assert not calls and sys.getrefcount(x) == before


def test_a_reference_may_keep_its_arrays_and_call_kernels():
    seen, depth = [], [0]

    @dataclass(frozen=True)
    class Nested(jk.Kind):
        def example(self):
            return (np.ones(3),)

        def reference(self, x):
            seen.append(x)
            return function(x) if x[0] < depth[0] else x

    nested = jk.kernel(Nested())
    function = jk.jit(lambda x: nested(x + 1))
    for first in range(3):
        function(np.full(3, float(first)))
    assert [x[0] for x in seen] == [1, 2, 3]
    depth[0] = 5
    assert function(np.zeros(3)).tolist() == [5] * 3
    depth[0] = np.inf
    with pytest.raises(RecursionError):
        function(np.zeros(3))


def test_a_traceback_holds_no_array_on_freed_memory(monkeypatch):
    def interrupt(x, *args, **options):
        raise KeyboardInterrupt

    x, reference = np.ones((4, 2)), jk.candidates(jk.CrfDecode(2, "float64"))[-1]
    warm(reference, x, x[:2])
    monkeypatch.setattr("jitkern.reference.crf.crf_decode", interrupt)
    with pytest.raises(KeyboardInterrupt) as raised:
        reference(x, x[:2])
    assert not raised.traceback[-1].locals


def test_a_plan_for_one_array_twice_is_not_used_for_two():
    x, y = np.arange(4.0), np.ones(4)
    warm(jk.multiply, x, x)
    assert jk.multiply(x, y).tolist() == x.tolist()


def test_numbers_are_read_on_every_call():
    x = np.ones(3, np.float32)
    for kind, dtype in ((float, "f4"), (int, "f4"), (np.float32, "f4"), (np.float64, "f8"), (bool, "f4")):
        warm(jk.multiply, x, kind(0))
        result = jk.multiply(x, kind(1))
        assert result.dtype == dtype and result.tolist() == [1, 1, 1]
    assert jk.multiply(x, 2**70)[0] == 2.0**70


def test_a_number_out_of_range_is_refused_on_a_warm_call():
    param, grad, m, v = np.ones((4, 5))
    warm(jk.adam, param, grad, m, v, step=1)
    before = param.copy()
    with pytest.raises(ValueError, match="step"):
        jk.adam(param, grad, m, v, step=0)
    np.testing.assert_array_equal(param, before)


def test_static_arguments_are_compared_with_their_types():
    x = np.ones((2, 3, 4))
    assert warm(jk.sum, x, axis=(0, 1)).shape == (4,)
    assert warm(jk.sum, x, axis=(0, 2)).shape == (3,)
    assert warm(jk.sum, x, **{"".join(["ax", "is"]): np.int64(1)}).shape == (2, 4)
    with pytest.raises(TypeError):
        jk.sum(x, axis=(0.0, 1.0))


def test_new_lengths_stay_on_the_stub(rng):
    rows = rng.standard_normal((5000, 8)).astype(np.float32)
    with python_calls() as calls:
        for height in range(1, 5001, 3):
            offsets = np.linspace(0, height, 2 + height % 7).astype(np.int64)
            pooled = jk.seq_pool(rows[:height], offsets)
            np.testing.assert_allclose(pooled.sum(0), rows[:height].sum(0, np.float64), atol=1e-3)
    assert len(calls) < 40


def test_a_general_plan_still_checks_shapes():
    for size in range(10, 20):
        jk.add(np.ones(size), np.ones(size))
    with pytest.raises(ValueError, match=r"\(20,\) and \(21,\)"):
        jk.add(np.ones(20), np.ones(21))


def test_a_longer_out_may_not_run_into_itself():
    memory = np.zeros(400)
    rows = lambda width: np.lib.stride_tricks.as_strided(memory, (3, width), (8 * 20, 8))  # noqa: E731
    for width in range(10, 20):
        jk.exp(np.zeros((3, width)), out=rows(width))
    with pytest.raises(ValueError, match="must not overlap"):
        jk.exp(np.zeros((3, 21)), out=rows(21))


def test_bad_data_on_a_warm_call_raises_and_changes_nothing():
    table, out = np.ones((10, 4), np.float32), np.zeros((2, 4), np.float32)
    warm(jk.embedding, table, np.array([1, 2]), out=out)
    out[:] = 7
    with pytest.raises(IndexError, match="10"):
        jk.embedding(table, np.array([1, 10]), out=out)
    assert (out == 7).all()


def test_nested_arguments_and_results():
    pair = namedtuple("pair", "low high")
    split = public(sequences=["arrays"])(
        lambda arrays: {"both": pair(-arrays[0], [arrays[1] + 1]), "no": None}
    )
    arrays = [np.ones(2), np.zeros(3)]
    split(arrays)
    result = split(arrays)
    assert len(split.programs) == 1
    assert result["no"] is None and result["both"].low.tolist() == [-1, -1]
    assert result["both"].high[0].tolist() == [1, 1, 1]


def test_reference_counts_stay_flat():
    x, out, bad = np.ones(2000, np.float32), np.ones(2000, np.float32), np.array([5000])
    watched = (x, out, x.dtype, np.dtype("u1"), bad, jk.add)

    def calls():
        for _ in range(20_000):
            jk.add(x, x), jk.add(x, x, out=out), jk.var(x)
        for _ in range(20):
            with pytest.raises(IndexError):
                jk.embedding(x.reshape(-1, 2), bad)
        gc.collect()
        return [sys.getrefcount(value) for value in watched]

    assert calls() == calls()


def test_a_failed_allocation_leaves_the_library_usable():
    outer = lambda size: jk.add(np.broadcast_to(1.0, (size, 1)), np.broadcast_to(2.0, (1, size)))  # noqa: E731
    with pytest.raises(MemoryError):
        outer(2**24)
    with pytest.raises(MemoryError):
        outer(2**24)
    assert outer(2).tolist() == [[3, 3], [3, 3]]


def test_plans_do_not_keep_constants_alive():
    x = np.ones((2, 8), np.float32)
    for value in range(5):  # a new constant often gets the address of the last
        weight = jk.constant(np.full((3, 8), value, np.float32))
        assert warm(jk.linear, x, weight)[0, 0] == 8 * value
        alive = weakref.ref(weight)
        del weight
        assert alive() is None


def test_it_runs_on_a_small_stack():
    results = []
    x = np.ones((64, 64), np.float32)
    threading.stack_size(256 << 10)
    try:
        thread = threading.Thread(target=lambda: results.append(warm(jk.matmul, x, x)))
        thread.start()
    finally:
        threading.stack_size(0)
    thread.join()
    assert (results[0] == 64).all()


def test_python_serves_alone_where_layouts_differ(monkeypatch):
    monkeypatch.setattr(cpython, "layouts_are_known", lambda: False)
    x = np.arange(3.0)
    with python_calls() as calls:
        assert jk.add(x, 1).tolist() == jk.add(x, 1).tolist() == [1, 2, 3]
    assert len(calls) == 2 and "jit:" in jk.explain(jk.add, x, 1)


def test_a_large_results_memory_is_reused_only_when_nothing_refers_to_it():
    x = np.broadcast_to(np.float32(1), (9 << 20,))
    corner = jk.add(x, 1.0)[:2]
    addresses = {jk.add(x, value).ctypes.data for value in (2.0, 3.0, 4.0)}
    assert corner.tolist() == [2, 2] and len(addresses) == 1


def test_an_integer_past_int64():
    for value in (2**63, 2**63 + 1, 5, 2**63 + 2):
        assert jk.add(np.ones(2, np.uint64), value).tolist() == [value + 1] * 2


def test_a_length_that_stays_gets_a_plan_of_its_own():
    for size in range(10, 20):
        jk.square(np.ones(size))
    x = np.arange(21.0)
    with python_calls() as calls:
        assert all(jk.square(x)[20] == 400 for _ in range(5000))
    assert len(calls) == 1 and type(jk.square.programs[-1].interface.arguments[0].shape[0]) is int


def test_a_trace_sends_only_its_own_threads_calls_to_python():
    x, weight, seen = np.ones(3), jk.constant(np.ones(3)), []
    warm(jk.exp, x), warm(jk.exp, weight)

    @jk.jit
    def traced(y):
        other = threading.Thread(target=lambda: seen.append(warm(jk.exp, np.ones(3))))
        other.start()
        other.join()
        return y + jk.exp(weight)

    np.testing.assert_allclose(traced(x), 1 + seen[0])
