"""NumPy's functions on traced arrays, one by one and in random graphs, against NumPy itself."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jitkern as jk
from jitkern.graph.explain import lowered_call
from jitkern.trace.numpy_api.functions import FUNCTIONS
from support import assert_gradient, guarded, implementations

# x is (3, 4, 5), m is (5, 4), v is (5,), and i is [[2, -1], [0, 1]].
EXPRESSIONS = """
+x; -x; abs(x); x % 0.7; x // 0.7; 2**x; x == x[0]; ~(x > 0) | (x < -1); np.float32(2) * x; i * 2 + 1; x @ m
v @ m; x.mT; x.T; np.dot(x, m); np.dot(m, x); np.dot(v, 2); np.inner(x, v); np.outer(v, m); m.T.dot(v)
np.tensordot(x, m, ([1, 2], [1, 0])); np.tensordot(x, m.T); np.vecdot(x, v); np.subtract.outer(v, m)
np.einsum("abc,cb->a", x, m); np.einsum("...c,cd,c", x, m, v); np.einsum("abc,abc->ba", x, x)
np.einsum("ba", m); np.einsum("abc,adc->abd", x, x); np.einsum("a,b->ab", v, v); np.einsum("abc->b", x)
x.sum(); x.sum((0, 2), keepdims=True); x.mean(-1, np.float32); np.prod(x, 0); x.max(1); np.amin(x)
np.min(x, 0); np.amax(x, 2); x.argmax(1); np.argmin(x); x.var(1, ddof=1); x.std(); np.ptp(x, 1)
np.maximum.reduce(x); (x > 1).any(0); np.all(x > -1, axis=2); np.count_nonzero(x > 0)
np.average(x, 2, v * v); np.linalg.norm(x); np.linalg.norm(x, 1, -1); np.nansum(np.log(x), 0)
np.nanmean(np.log(x)); np.nan_to_num(np.log(x * (x < 1))); np.where(x > 0, x, v); x.clip(0)
np.clip(x, -1, v); x.round(1); np.around(x * 99, -1); np.fabs(x); x.conj(); np.isclose(x, x[0])
np.diff(x, 2, 1); np.radians(x); np.degrees(x); np.deg2rad(x); np.rad2deg(x); np.conjugate(x)
np.absolute(i); np.positive(i); np.exp(v, dtype=np.float32); x.astype(np.result_type(i, 1)); np.round(i)
x.reshape(6, -1); x.T.reshape((-1, 2)); np.reshape(x, (6, 10), order="F"); x.ravel(); x.T.flatten()
x.copy(); x.transpose(1, 0, 2); x.swapaxes(0, -1); np.moveaxis(x, [0, 1], [2, 0]); np.matrix_transpose(x)
np.flip(x, 1); np.expand_dims(v, (0, 2)); x[:1, :, :1].squeeze(); np.atleast_1d(v[0]); np.atleast_2d(v)
np.broadcast_to(v, (2, 5)); np.broadcast_arrays(x, v); np.zeros_like(i); np.ones_like(x, int)
np.full_like(v, v[1], shape=(2, 2)); np.empty_like(v) * 0 > 1; np.copyto(y := x.copy(), v) or y
np.stack(list(x), -1); np.stack([v[0], 2.0]); np.concatenate([m, m], None); np.vstack([v, m.T])
np.hstack([v, v]); np.column_stack([v, m]); np.unstack(x, axis=1); np.split(x, 2, 1); np.split(v, [1, 3])
np.array_split(v, 3); np.roll(x, (1, -7), (0, 2)); np.roll(m, 3); x.repeat(2, 1); np.repeat(m, 2)
np.tile(m, (2, 1, 3)); np.pad(m, (1, 2), constant_values=3); np.tril(x); np.triu(m, 1); x[1]
x[-1, ::-2, None, 1:4]; x[..., 2]; x[5:]; x[1, 2, 3]; x[i]; x[:, i]; x[i, :, i[0]]; x[1, :, i]; x[:, 1, i]
x[[0, 2], ..., None]; x[i[0, 0]]; m[np.arange(2), i[0]]; np.take(x, i, 2); m.take([7, 0])
np.take_along_axis(m[:2], i, 1)
np.roll(x.T, (1, 2, 3, 1), (0, 1, 2, 0)); np.pad(x.T, (1, 6), "symmetric"); np.pad(v, 0, "edge")
np.take(x, i, 1); np.take(x, i[0, 0], -1); np.take(x, [], 1); np.take(x.T, i, 1); np.take(m, [0, 1] * 3, 1)
np.take_along_axis(m[:1], i, 1); np.take_along_axis(m, i[:1], 1); x[i.astype(np.int8), ::2]; m.T[:, i.T]
x.cumsum(-1); np.cumsum(x > 0); np.cumsum(i, 1, np.float32); np.any(x[:0]); np.all(x[:0], 0)
v[:1].cumsum(); v[:0].cumsum()
np.nanmax(np.log(x), 0); np.nanmin(np.log(x)); np.nanmax(i); np.linalg.vector_norm(x, ord=1, axis=(0, 1))
np.polyval([1, -2, 0.5], x); np.polyval(v, m); np.flipud(m); np.fliplr(x); np.append(v, 1); divmod(x, 0.3)
np.diagonal(m); x.diagonal(1, 2, 0); m.diagonal(-2); m.diagonal(9); np.trace(x); x.real
np.rot90(x, 3); np.atleast_3d(m); np.repeat(v, [0, 2, 1, 1, 3]); np.meshgrid(v, i); np.diag(v, -1); np.diag(m)
np.meshgrid(v, v, m, indexing="ij"); np.pad(m, 2, "edge"); np.pad(v, (7, 0), "reflect"); np.gradient(v, 0.5)
np.pad(x, ((0, 0), (1, 2), (3, 0)), "wrap"); np.gradient(x); np.select([x > 1, x > 0], [v, -x], 2)
np.fill_diagonal(y := m.copy(), 7) or y; np.cumprod(m, 0); np.maximum.accumulate(x, 1); np.logaddexp.reduce(x)
np.bincount(i.ravel() + 1, minlength=4); np.bincount(i[1], v[:2], 3); np.cross(x[..., :3], v[2:]); np.cov(m)
np.cov(m, rowvar=False, ddof=0); np.cov(v); np.einsum("ii", m[1:]); np.einsum("aba,bc->ca", x[..., :3], m.T)
np.convolve(v, m[0]); np.convolve(m[0], v, "same"); np.convolve(i[0], i[1]); np.correlate(v, v[:2])
np.correlate(m[0], v, "same"); np.correlate(v, m[0], "same"); np.correlate(v[:2], v, "full"); x[:, i[0, 0]]
i << 2; i >> 1; 1 << i + 1; np.bitwise_count(i); np.fmod(x, v); np.fmod(i * 7, -4); np.divmod(x, v)
np.float_power(i, -2.0); np.heaviside(i, 0.5); np.sinc(i); np.sinc(x); np.real(v); np.fix(x)
np.isclose(np.log(x), np.log(x), equal_nan=True); np.diff(x, prepend=0); np.diff(m, 2, 0, m[:1], m)
np.trapezoid(x, v); np.trapezoid(x, dx=2, axis=0); np.trapezoid(m, m * m, axis=0); np.vdot(m, m.T)
np.kron(m, v); np.kron(i, x); np.cov(v, v * v, bias=True); np.corrcoef(m, rowvar=False); np.corrcoef(v)
np.dstack([m, m]); np.hsplit(m, 2); np.hsplit(v, [1]); np.vsplit(x, 3); np.unravel_index(x.argmax(), x.shape)
np.take(v, i * 7, mode="wrap"); v.take(i * 7, mode="clip"); np.put_along_axis(y := m[:2] + 0, i, 7, 1) or y
np.subtract.at(y := m.copy(), i, m[0]) or y; np.divide(1, x, out=x * 2, where=v > 0); x.sum(0, where=x > 0)
x.prod(where=v > 0, initial=2); x.max(1, where=x < 0, initial=-9); v[:0].min(initial=3); i.max(initial=7.5)
x.mean((0, 2), where=x > -1); x.var(where=v > -1, ddof=1); np.std(x, 2, where=x > -2); i.sum(where=i > 0)
np.any(x > 1, 0, where=v > 0); np.all(x > 0, where=x > 1); np.add.reduce(x, where=x > 0); np.nanvar(i)
np.nanprod(np.log(x), 0); np.nancumsum(np.log(v)); np.nanvar(np.log(x), 1, ddof=2); np.nanstd(np.log(x))
np.lib.stride_tricks.sliding_window_view(x * 2, (2, 3), (0, -1)).std((3, 4)); np.modf(x); np.allclose(x, x)
np.put_along_axis(y := x + 0, i[:1, :1, None] + np.arange(2), m[:4, :2], 2) or y
np.heaviside(i.astype(np.int8), 0.5); np.heaviside(i > 0, 1); x.max(where=True); np.nansum(x, where=True)
np.matvec(x, v); np.vecmat(v, m)
"""


@pytest.mark.filterwarnings("ignore:All-NaN slice", "ignore:Degrees of freedom")
@pytest.mark.parametrize("line", EXPRESSIONS.strip().splitlines())
def test_function_matches_numpy(line, rng):
    if not hasattr(np, "unstack"):  # it came in NumPy 2.1
        line = line.replace("np.unstack(x, axis=1); ", "")
    if "matvec" in line and not hasattr(np, "matvec"):
        pytest.skip("it came in NumPy 2.2")
    function = eval(f"lambda x, m, v, i: [{line.replace(';', ',')}]", {"np": np})
    args = (
        rng.normal(size=(3, 4, 5)),
        rng.normal(size=(5, 4)),
        rng.normal(size=5),
        np.array([[2, -1], [0, 1]]),
    )
    with np.errstate(all="ignore"):
        expected = function(*args)
    for text, ours, theirs in zip(line.split(";"), jk.jit(function)(*args), expected, strict=True):
        for a, b in zip(ours, theirs, strict=True) if isinstance(ours, list | tuple) else [(ours, theirs)]:
            tolerance = 1e-6 if np.asarray(b).dtype == np.float32 else 1e-12
            assert_allclose(a, b, tolerance, tolerance, err_msg=text, strict=True)


def test_every_function_is_covered():
    assert [name for name in FUNCTIONS if f".{name}(" not in EXPRESSIONS] == []


def test_einsum_avoids_a_needless_outer_product(rng):
    a, b, c = rng.normal(size=(3, 30, 30))
    function = jk.jit(lambda a, b, c: np.einsum("ij,kl,jk->il", a, b, c))
    assert_allclose(function(a, b, c), a @ c @ b, atol=1e-11)
    assert lowered_call(function, a, b, c).plan.arena_bytes < 10 * a.nbytes


def test_gradient_of_sliding_windows(rng):
    view = np.lib.stride_tricks.sliding_window_view
    function = jk.jit(lambda x: np.sin(view(x[1:], (2, 3))[::2]).sum(-1))
    assert_gradient(function, rng.normal(size=(5, 4)))


@pytest.mark.parametrize("view", [np.lib.stride_tricks.sliding_window_view, np.broadcast_to])
def test_a_view_that_repeats_elements_is_read_only(view):
    def function(x):
        view(x + 1, (2, 3))[0] += 1

    with pytest.raises(ValueError, match="read-only"):
        jk.jit(function)(np.ones((2, 3)))


def test_unselected_elements_stay_out_of_the_gradient():
    def loss(x, y):
        return np.divide(1, x, out=np.zeros_like(x), where=x != 0).sum() + np.nanvar(y)

    grads = jk.grad(loss, (0, 1))(np.array([0.0, 2.0]), np.array([np.nan, 1, 3]))
    assert [grad.tolist() for grad in grads] == [[0, -0.25], [0, -1, 1]]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_bit_operations(native, rng, dtype):
    def function(x, counts):
        y = x.copy()
        y >>= 3
        return (
            x << counts,
            x >> counts,
            y,
            np.bitwise_count(x),
            jk.constant(np.arange(70, dtype=dtype)) >> counts,
        )

    x = np.frombuffer(rng.bytes(70 * np.dtype(dtype).itemsize), dtype).copy()
    x[9], counts = np.iinfo(dtype).min, np.arange(-3, 67).astype(dtype)
    for ours, theirs in zip(jk.jit(function)(x, counts), function(x, counts), strict=True):
        assert_array_equal(ours, theirs, strict=True)
    assert "reference" not in implementations(jk.jit(lambda x: x << x >> x), x)


@pytest.mark.parametrize("key", [3, (0, 0, 0), (..., ...), 1.5, np.s_[:, [4]], np.s_[[-4]], np.s_[[0], [9]]])
def test_bad_index(key):
    with pytest.raises(IndexError):
        jk.jit(lambda x: x[key])(np.ones((3, 4)))


@pytest.mark.parametrize("dtype", ["float64", "float32", "int32", "uint8", "float16"])
def test_updates_through_index_arrays(level, rng, dtype):
    def function(x, i, number, read=lambda view: view):
        x[i] = read(x[::-1][:3])
        x[:, number] = 7
        x[i, :, i[::-1]] += 1
        x.T[1:20:3, [[3], [0]], i] = i
        np.add.at(x, i, x[1])
        np.add.at(x[:, ::-1], (slice(1, 3), i, 0), 2)
        x[i[:0]] = 0

    compiled, i = jk.jit(function), np.array([2, -3, 0])
    for number in (1, -2):
        theirs = rng.integers(20, size=(5, 4, 21)).astype(dtype)
        ours = guarded(theirs.copy())
        compiled(ours, i, number)
        function(theirs, i, number, np.copy)  # NumPy 2.0.0 overlooks that overlap
        assert_array_equal(ours, theirs)
    with pytest.raises(IndexError, match="4"):
        compiled(ours, i, 4)
    assert_array_equal(ours, theirs)
    assert level == "reference" or "reference" not in implementations(compiled, ours, i, 0)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "float16", "float32", "uint32", "float64"])
@pytest.mark.parametrize("width", [1, 3, 16, 70, 1100])
def test_rows_and_columns_by_index(level, rng, dtype, width):
    def function(x, rows, columns):
        taken = x[rows], x[:, columns], x[::-1, ::2][rows], x[rows, columns], x[rows[:, None], columns[:3]]
        x[rows] = taken[0][::-1]
        x[rows[:2]] = 1
        x[:, columns[2:]] = taken[3][2:]
        np.add.at(x, rows, taken[0])
        np.add.at(x, rows, taken[3][:, None])
        return (*taken, x)

    x, rows, columns = rng.integers(100, size=(9, width)), *rng.integers([-9, -width], [9, width], (11, 2)).T
    args = x.astype(dtype), rows.astype("int8"), columns
    for ours, theirs in zip(jk.jit(function)(*map(guarded, args)), function(*args), strict=True):
        assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("width", [2, 100])
def test_a_large_table_is_prefetched_within_the_indices(native, rng, width):
    x, i = np.zeros((10**6 // width, width)), guarded(rng.permutation(5000)[:99] - 5000)
    assert jk.jit(lambda x, i: np.add.at(x, i, 1) or x[None][:, i])(x, i).all() and x.sum() == 99 * width


@pytest.mark.parametrize("width", [1, 40])
def test_a_wrong_index_is_named_on_a_warm_call(level, width):
    x, out, take = np.ones((5, width)), np.zeros((9, width)), jk.jit(lambda x, i: x[i])
    into = jk.jit(lambda x, i, out: np.take(x, i, 0, out=out))
    gradient = jk.grad(lambda x, i: x[i].sum())
    for function in (take, gradient, lambda x, i: into(x, i, out)):
        function(x * 0, np.arange(-5, 4))
        for wrong in (5, -6, -(2**63)):
            with pytest.raises(IndexError, match=f"holds {wrong},"):
                function(x, np.array([0] * 8 + [wrong]))
    assert not out.any()


@pytest.mark.parametrize("axis", [0, 1])
def test_gradients_where_an_array_broadcasts_against_its_indices(level, rng, axis):
    def both(x, values):
        indices, y = np.array([[0, 1, 3], [1, 1, -1], [3, 0, 2]]), x.copy()
        np.put_along_axis(y, indices, values, axis)
        return np.take_along_axis(x, indices, axis) + y.sum()

    assert_gradient(both, np.expand_dims(rng.normal(size=4), 1 - axis), rng.normal(size=(3, 3)))


def test_a_fill_that_its_dtype_cannot_hold_is_refused():
    with pytest.raises(OverflowError, match="132"):
        jk.jit(lambda x: np.full_like(x, 132, dtype=np.int8))(np.ones(2))


def test_indices_may_change_after_their_use():
    def total(x, i):
        first = x[i].sum()
        i += 1
        return first + 2 * x[i].sum()

    def permuted(x):
        x[x] = np.arange(5)
        return x

    assert_array_equal(jk.grad(lambda x, i: total(x, i.copy()))(np.ones(3), np.array([0, 1])), [1, 3, 2])
    assert_array_equal(jk.jit(permuted)(np.array([1, 2, 3, 4, 0])), [4, 0, 1, 2, 3])


@pytest.mark.parametrize(
    "update", ["x[i] = 1", "x[:, i] = x[0]", "x[i[:, None], i] = 1", "np.add.at(x.T, i, 1)"]
)
def test_an_update_through_indices_repeats_nothing_in_memory(native, update):
    x, i = np.zeros((500, 500), np.float32), np.arange(500)
    function = jk.jit(lambda x, i: exec(update, {"np": np, "x": x, "i": i}))
    assert lowered_call(function, x, i).plan.arena_bytes < x.nbytes / 20


def test_a_run_time_number_picks_a_view(rng):
    def function(x, n, m):
        y = x * 2
        row, other, element = y[n], y[:, m], y[n, m, 0]
        x[n][m][1:] = 5
        x[m] += 1
        row *= 3
        y += 1
        np.negative(other[::-1], out=other)
        jk.linear(x[n, 0], x[n, 1:], out=y[m, 0, :2], post=lambda z: z * 2)
        return row, other, element, y

    compiled = jk.jit(function)
    for numbers in ((1, 2), (0, -3), (2, 2)):
        theirs = rng.integers(9, size=(3, 3, 4)).astype(float)
        ours = theirs.copy()
        for a, b in zip(
            (*compiled(ours, *numbers), ours), (*function(theirs, *numbers), theirs), strict=True
        ):
            assert_array_equal(a, b)


def test_a_diagonal_is_a_view():
    def function(x):
        diagonal = x[:, 1:].diagonal()
        x += 1
        return diagonal

    assert_array_equal(jk.jit(function)(np.zeros((3, 3))), [1, 1])


def updated(a, b):
    a = a.copy()
    a[..., ::2] += b.max()
    a *= 0.5
    return a


def combined(operation):
    """Return the operation, with its second operand reduced if the two do not broadcast."""

    def step(a, b):
        fits = all(1 in (m, n) or m == n for m, n in zip(a.shape[::-1], b.shape[::-1], strict=False))
        return operation(a, b if fits else b.mean())

    return step


# Each is continuous and keeps values near unit size, so that rounding errors stay small.
STEPS = [
    *map(combined, [np.add, np.subtract, np.maximum, lambda a, b: np.tanh(a) * b]),
    combined(lambda a, b: np.where(a > b, a - b, 0)),
    combined(lambda a, b: a / (1 + b * b)),
    lambda a, b: np.exp(-abs(a)),
    lambda a, b: a - a.mean(-1, keepdims=True),
    lambda a, b: a.max(0, keepdims=True),
    lambda a, b: np.atleast_1d(a.mean(0)),
    lambda a, b: a.std(-1, keepdims=True),
    lambda a, b: a.T,
    lambda a, b: a[::-1],
    lambda a, b: a[..., a.shape[-1] // 2 :],
    lambda a, b: a.reshape(-1, a.shape[0]),
    lambda a, b: np.concatenate([a, -a], -1),
    lambda a, b: np.stack([a, a * a]) if a.ndim < 4 else a[0],
    lambda a, b: np.tanh(a @ np.atleast_2d(a).mT / a.shape[-1]) if a.size < 400 else a,
    updated,
]


@settings(max_examples=25)
@given(
    shape=st.lists(st.sampled_from([1, 2, 3, 5, 8, 17, 35]), min_size=1, max_size=3),
    program=st.lists(
        st.tuples(st.sampled_from(STEPS), st.integers(1, 3), st.integers(0, 99)), min_size=3, max_size=14
    ),
    dtype=st.sampled_from(["float32", "float64"]),
)
def test_random_graph_matches_numpy(native, shape, program, dtype):
    def function(*inputs):
        values = list(inputs)
        for step, recent, other in program:
            values.append(step(values[-recent], values[other % len(values)]))
        return values[-1], values[-2], values[len(values) // 2]

    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=size).astype(dtype) for size in (shape[-1:], shape[::-1], shape)]
    inputs[1] = inputs[1].T
    tolerance = 1e-4 if dtype == "float32" else 1e-12
    expected = function(*(x.astype("float64") for x in inputs))
    for ours, theirs in zip(jk.jit(function)(*inputs), expected, strict=True):
        assert ours.dtype == dtype and ours.shape == theirs.shape
        assert_allclose(ours, theirs, tolerance, tolerance)
