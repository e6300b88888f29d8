import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jitkern as jk
from jitkern.runtime import host
from support import guarded, implementations

TOLERANCE = {"float16": 2e-3, "float32": 1e-6, "float64": 1e-13}
METHODS = ["sgd", "adam", "adamw", "amsgrad"]
OPTIONS = {"lr": 0.1, "beta1": 0.8, "beta2": 0.99, "eps": 1e-3}


def state(rng, method, shape, dtype):
    """The parameter, and as many moments as the method keeps."""
    count = {"sgd": 1, "amsgrad": 4}.get(method, 3)
    return [rng.uniform(0.1, 1, shape).astype(dtype) for _ in range(count)]


def take_step(method, tables, grad, rows=None, step=3):
    if method == "sgd":
        function, args, named = jk.sgd, (tables[0], grad, 0.1), {}
    else:
        function, args = jk.adamw if method == "adamw" else jk.adam, (tables[0], grad, *tables[1:3])
        named = OPTIONS | {"step": step, "v_max": tables[3] if method == "amsgrad" else None}
    names = implementations(function, *args, rows=rows, **named)
    assert {name.split(":")[-1] for name in names} <= {host.isa().name}
    assert function(*args, rows=rows, **named) is None


def by_the_book(method, tables, grad, rows=None, step=3):
    """The papers' formulas, in float64."""
    tables, grad = [table.astype(float) for table in tables], grad.astype(float)
    chosen = ... if rows is None else np.unique(rows)
    if rows is not None:
        grad = np.reshape([grad[rows == row].sum(axis=0) for row in chosen], tables[0][chosen].shape)
    if method == "sgd":
        tables[0][chosen] -= 0.1 * grad
        return tables
    tables[1][chosen] = m = 0.8 * tables[1][chosen] + 0.2 * grad
    tables[2][chosen] = v = 0.99 * tables[2][chosen] + 0.01 * grad**2
    if method == "amsgrad":
        tables[3][chosen] = v = np.maximum(tables[3][chosen], v)
    tables[0][chosen] *= 1 - 0.1 * 0.01 * (method == "adamw")
    tables[0][chosen] -= 0.1 * m / (1 - 0.8**step) / (np.sqrt(v / (1 - 0.99**step)) + 1e-3)
    return tables


def check(method, tables, grad, rows=None, step=3):
    with np.errstate(all="ignore"):
        wanted = by_the_book(method, tables, grad, rows, step)
    take_step(method, tables, grad, rows, step)
    for table, values in zip(tables, wanted, strict=True):
        tolerance = TOLERANCE[table.dtype.name]
        np.testing.assert_allclose(table, values, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", list(TOLERANCE))
@pytest.mark.parametrize("method", METHODS)
def test_dense(level, rng, method, dtype):
    for shape in ((), (0,), (5, 31)):
        tables = [guarded(table) for table in state(rng, method, shape, dtype)]
        for step in (1, 2, 100_000):
            check(method, tables, guarded(rng.standard_normal(shape).astype(dtype)), step=step)


@pytest.mark.parametrize("dtype", list(TOLERANCE))
@pytest.mark.parametrize("method", METHODS)
def test_sparse(level, rng, method, dtype):
    for row_shape, index in (((), "int32"), ((10,), "int64"), ((3, 47), "int64"), ((64,), "int32")):
        tables = [guarded(table) for table in state(rng, method, (20, *row_shape), dtype)]
        for rows in ([], [19, 0, 7, 19, 19, 3, 0]):
            grad = rng.standard_normal((len(rows), *row_shape)).astype(dtype)
            check(method, tables, guarded(grad), guarded(np.array(rows, index)))


@given(st.lists(st.integers(0, 60), max_size=200), st.sampled_from([1, 64, 4096]))
def test_any_pattern_of_repeats(rows, spacing):
    rows, param = np.array(rows, int) * spacing, np.zeros(61 * spacing)
    jk.sgd(param, -np.arange(len(rows), dtype=float), 1.0, rows)
    np.testing.assert_array_equal(param, np.bincount(rows, np.arange(len(rows)), len(param)))


@pytest.mark.parametrize("method", ["sgd", "amsgrad"])
def test_strided_tables_and_special_gradients(native, rng, method):
    for view in (lambda x: x[::-2, 0], lambda x: x[:6, 0].T[::2], lambda x: x[:6, :, :5]):
        tables = [view(table) for table in state(rng, method, (12, 2, 12), "float32")]
        grad = rng.standard_normal(tables[0].shape, np.float32)
        grad.flat[:2] = np.nan, np.inf
        check(method, tables, grad)
        check(method, tables, grad[:3], np.array([4, 1, 4]))


def test_a_long_run_of_one_row_is_summed_accurately(native):
    param = np.zeros((2, 3), np.float32)
    jk.sgd(param, np.full((300_000, 3), 0.1, np.float32), 1.0, np.ones(300_000, int))
    np.testing.assert_allclose(param, [[0] * 3, [-30_000] * 3], rtol=1e-5)


def test_the_gradient_may_be_the_parameter(level):
    param = np.array([[1.0], [2.0], [4.0]])
    jk.sgd(param, param, 1.0, np.array([1, 2, 0]))
    np.testing.assert_array_equal(param, [[-3], [1], [2]])
    jk.sgd(param, param, 0.5)
    np.testing.assert_array_equal(param, [[-1.5], [0.5], [1]])


def test_a_failed_update_changes_nothing(level, rng):
    param, m, v = tables = state(rng, "adam", (10, 4), "float32")
    before, grad = np.copy(tables), np.ones((2, 4), np.float32)
    for _ in range(3):
        for bad in (10, -1):
            with pytest.raises(IndexError, match=str(bad)):
                jk.adam(param, grad, m, v, step=1, rows=np.array([0, bad]))
    for name, value in (("step", 0), ("step", np.array(0)), ("beta1", 1.0), ("lr", np.nan), ("eps", -1.0)):
        with pytest.raises(ValueError, match=name):
            jk.adam(param, before[0], m, v, **{"step": 1, name: value})
    with pytest.raises(ValueError, match="grad must have shape"):
        jk.sgd(param, grad, 0.1)
    with pytest.raises(ValueError, match="overlap"):
        jk.adam(param, before[0], m, m, step=1)
    np.testing.assert_array_equal(tables, before)


def test_the_parameter_must_be_a_writable_float_array(tmp_path):
    np.ones(4).tofile(tmp_path / "param")
    with pytest.raises(ValueError, match="param.*writable"):
        jk.sgd(np.memmap(tmp_path / "param", float, "r"), np.ones(4), 0.1)
    with pytest.raises(TypeError, match="param.*float"):
        jk.sgd(np.ones(4, int), np.ones(4), 0.1)


def test_new_numbers_and_row_counts_generate_no_code(native, rng):
    param, m, v = state(rng, "adam", (50, 8), "float32")
    for step in range(2, 30):
        if step == 10:
            misses = jk.cache_info().misses
        grad = np.ones((step, 8), np.float32)
        jk.adam(param, grad, m, v, step=step, lr=1 / step, beta1=1 - 1 / step, rows=np.arange(step))
    assert jk.cache_info().misses == misses


def test_kernels():
    for kernel in jk.candidates(jk.Sgd()):
        param = np.ones(3, np.float32)
        kernel(param, np.ones(3, np.float32), 0.25)
        np.testing.assert_array_equal(param, 0.75)
    for kernel in jk.candidates(jk.Adam()):
        param, m, v = np.zeros((3, 3), np.float32)
        kernel(param, np.ones(3, np.float32), m, v, step=1, lr=0.5)
        np.testing.assert_allclose(param, -0.5, rtol=1e-6)


@pytest.mark.parametrize("amsgrad", [False, True])
def test_against_pytorch(rng, amsgrad):
    torch = pytest.importorskip("torch")
    param, (m, v, v_max) = rng.standard_normal(50), np.zeros((3, 50))
    theirs = [torch.tensor(x) for x in (param, m, v, v_max)]
    for step in range(1, 20):
        grad = rng.standard_normal(50) / step
        jk.adamw(param, grad, m, v, step=step, v_max=v_max if amsgrad else None, **OPTIONS)
        lists = [theirs[0]], [torch.tensor(grad)], [theirs[1]], [theirs[2]], theirs[3:] if amsgrad else []
        steps = [torch.tensor(float(step))]
        torch._fused_adamw_(*lists, steps, weight_decay=0.01, amsgrad=amsgrad, maximize=False, **OPTIONS)
    np.testing.assert_allclose(param, theirs[0].numpy(), rtol=1e-12)
