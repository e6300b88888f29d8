"""Every element-wise function against a wider oracle, from one table."""

import itertools
import pickle
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import jitkern as jk
from jitkern.reference import eltwise as reference
from support import assert_gradient, guarded, isa_level, run

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


class Row(NamedTuple):
    name: str
    ulps: float  # 0.5 is correctly rounded
    smooth: tuple[float, float] | None = (-3, 3)  # where the gradient is checked
    floor: float = 0  # below this magnitude, the bound stays that of this magnitude
    oracle: Any = None  # by default, the function of that name in the reference or in NumPy
    arguments: tuple = ()


def rows(names, *fields, **named):
    return [Row(name, *fields, **named) for name in names.split()]


UNARY = [
    *rows("abs negative square reciprocal relu", 0.5),
    *rows("sign round rint floor ceil trunc", 0),
    *rows("isnan isinf isfinite signbit logical_not", 0, None),
    Row("elu", 4),
    *rows("log log2 log10 log1p rsqrt arccosh", 4, (1.1, 9)),
    *rows("tan arcsin arccos arctanh", 4, (-0.9, 0.9)),
    Row("sqrt", 0.5, (0.1, 9)),
    # In float32, 8 ULP is within a relative 1e-6, and within 1e-7 below 0.1.
    *rows("gelu mish", 8, floor=0.125),
    Row("gelu", 8, floor=0.125, oracle=lambda x, _: reference.gelu_tanh(x), arguments=("tanh",)),
    Row("relu", 0.5, oracle=reference.leaky_relu, arguments=(0.375,)),
    Row("elu", 4, arguments=(1.75,)),
    Row("clip", 0, arguments=(-1.5, 2.0)),
    *(Row("power", 4, (0.1, 3), arguments=(y,)) for y in (0, 1, 2, 3, 4, -1, -2, -0.5, 2.5)),
    Row("power", 0.5, (0.1, 3), oracle=lambda x, _: np.sqrt(x), arguments=(0.5,)),
]
# Any other function gets the usual bound.
UNARY += [Row(name, 4) for name in jk.Eltwise.functions if name not in ["invert", *(r.name for r in UNARY)]]
BINARY = [
    *rows("add subtract multiply divide remainder", 0.5),
    *rows("maximum minimum fmax fmin copysign", 0),
    *rows("equal not_equal less less_equal greater greater_equal", 0, None),
    *rows("logical_and logical_or logical_xor", 0, None),
    *rows("hypot arctan2 floor_divide", 4),
    Row("power", 4, (0.1, 3)),
    Row("logaddexp", 4, floor=1),
]
EITHER_ZERO = {"relu", "maximum", "minimum", "fmax", "fmin"}  # NumPy leaves the sign of a tie open
INTEGERS = ["bool", "int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"]


def label(row):
    return "-".join(map(str, (row.name, *row.arguments)))


def specials(dtype):
    info = np.finfo(dtype)
    values = np.array(
        [0, info.smallest_subnormal, info.tiny, 1e-8, 0.5, 1, 2, 3, 18, 89, info.max, np.inf], dtype
    )
    return np.concatenate([values, -values, np.array([np.nan], dtype)])


def sample(rng, dtype, count=700):
    """Random bit patterns, and values at every scale up to where exp underflows."""
    patterns = np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)
    widths = 1, 4, 20, -1.1 * np.log(np.finfo(dtype).smallest_subnormal)
    return np.concatenate([patterns, *(rng.uniform(-w, w, count).astype(dtype) for w in widths)])


def assert_within(row, got, *operands):
    oracle = row.oracle or getattr(reference, row.name, None) or getattr(np, row.name)
    wide = np.float64 if operands[0].dtype == np.float32 else np.longdouble
    exact = oracle(*(x.astype(wide) for x in operands), *row.arguments)
    if exact.dtype == bool:
        np.testing.assert_array_equal(got, exact, strict=True)
        return
    assert got.dtype == operands[0].dtype
    rounded = exact.astype(got.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    unit = np.spacing(np.clip(np.abs(rounded), row.floor, np.finfo(got.dtype).max * 0.99))
    wrong = finite & ~(np.abs(got - exact) <= row.ulps * unit.astype(wide))
    if row.name not in EITHER_ZERO:
        wrong |= (got == 0) & (exact == 0) & (np.signbit(got) != np.signbit(exact))
    assert not wrong.any(), [x[wrong][:5] for x in (*operands, got, rounded)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("row", UNARY, ids=label)
def test_unary(native, rng, row, dtype):
    x = guarded(np.concatenate([specials(dtype), sample(rng, dtype)]))
    function = getattr(jk, row.name)
    got = run(function, x, *row.arguments)
    assert_within(row, got, x)
    order = rng.permutation(len(x))  # neither a lane nor its neighbours may matter
    np.testing.assert_array_equal(function(x[order], *row.arguments), got[order])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("row", BINARY, ids=label)
def test_binary(native, rng, row, dtype):
    grids = np.meshgrid(specials(dtype), specials(dtype))
    x, y = (guarded(np.concatenate([grid.ravel(), sample(rng, dtype)])) for grid in grids)
    assert_within(row, run(getattr(jk, row.name), x, y), x, y)


def test_the_reference_serves_every_function(rng):
    x, y = rng.uniform(-3, 3, (2, 50))
    with isa_level("reference"):
        for table, operands in ((UNARY, [x]), (BINARY, [x, y])):
            for row in table:
                assert_within(row, getattr(jk, row.name)(*operands, *row.arguments), *operands)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_power_keeps_its_bound_at_huge_exponents(native, rng, dtype):
    x = rng.uniform(0.6, 1.5, 4000).astype(dtype)
    y = (rng.uniform(-1, 1, 4000) * np.log(np.finfo(dtype).smallest_subnormal) / np.log(x)).astype(dtype)
    assert_within(Row("power", 4), run(jk.power, x, y), x, y)


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_arguments_next_to_multiples_of_half_pi(native, name):
    multiples = np.concatenate([np.arange(1, 10_000), np.arange(10_000, 700_000, 37)]) * (np.pi / 2)
    closest = {"float32": 16367173 * 2.0**72, "float64": 6381956970095103 * 2.0**797}
    for dtype, hardest in closest.items():
        x = np.concatenate([multiples, [hardest, 2 * hardest]]).astype(dtype)
        assert_within(Row(name, 4), run(getattr(jk, name), x), x)


def test_rsqrt_of_float64_at_the_ends_of_float32(native):
    x = np.outer(2.0 ** np.array([-127, -126, -125, 126, 127, 128]), [1 - 1e-12, 1, 1 + 1e-12]).ravel()
    assert_within(Row("rsqrt", 4), run(jk.rsqrt, x), x)


def test_values_that_other_libraries_got_wrong(level):
    f32 = np.float32
    np.testing.assert_allclose(jk.sigmoid(f32([-18, 20])), [1.523e-8, 1], rtol=1e-4)
    np.testing.assert_array_equal(jk.tanh(f32([1e-8, 20, -np.inf])), f32([1e-8, 1, -1]))
    np.testing.assert_array_equal(jk.exp(f32([89, np.nan, 0])), [np.inf, np.nan, 1])
    np.testing.assert_array_equal(jk.gelu(f32([np.inf, -np.inf, 5e30])), f32([np.inf, 0, 5e30]))
    np.testing.assert_array_equal(jk.relu(f32([np.nan, -np.inf])), [np.nan, 0])
    for dtype in (f32, np.float64):
        np.testing.assert_array_equal(jk.erf(dtype([9, -np.inf])), [1, -1])
    x = np.arange(40.0)
    jk.add(x[:-1], 1, out=x[1:])
    np.testing.assert_array_equal(x, np.arange(40.0))


@pytest.mark.parametrize("row", [row for row in UNARY if row.smooth], ids=label)
def test_unary_gradient(rng, row):
    assert_gradient(lambda x: getattr(jk, row.name)(x, *row.arguments), rng.uniform(*row.smooth, 16))


@pytest.mark.parametrize("row", [row for row in BINARY if row.smooth], ids=label)
def test_binary_gradient(rng, row):
    assert_gradient(getattr(jk, row.name), rng.uniform(*row.smooth, (2, 8)), rng.uniform(*row.smooth, 8))


def test_gradients_of_parameters(rng):
    x, y, channels = rng.standard_normal((2, 3, 4)), rng.standard_normal(4), rng.standard_normal(3)
    assert_gradient(jk.prelu, x, channels)
    assert_gradient(jk.elu, x, y)
    assert_gradient(lambda x, low: jk.clip(x, low, 1.5), x, y)
    assert_gradient(lambda x, y: jk.where(jk.less(x, 0), x, y), x, y)
    assert_gradient(lambda x, y, scales: jk.weighted_sum([x, y, x], scales), x, y, channels)


def assert_like_numpy(ours, theirs, *operands):
    try:
        wanted = np.asarray(theirs(*operands))
    except (TypeError, ValueError, OverflowError) as error:
        with pytest.raises(TypeError if isinstance(error, TypeError) else ValueError):
            ours(*operands)
        return
    got = ours(*operands)
    if wanted.dtype.kind == "f":
        np.testing.assert_allclose(got, wanted, rtol=4 * np.finfo(wanted.dtype).eps, strict=True)
    else:
        np.testing.assert_array_equal(got, wanted, strict=True)


def extremes(dtype):
    """Values that wrap around to both ends of an integer dtype."""
    return np.array([0, 1, 2, 5, 127, 128, -1, 2**31 - 1, 2**31, 2**63 - 1, -(2**63)]).astype(dtype)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_and_bools_give_what_numpy_gives(dtype):
    x = extremes(dtype)
    for name in ("abs", "negative", "square", "sign", "sqrt", "invert", "logical_not", "isinf", "round"):
        assert_like_numpy(getattr(jk, name), getattr(np, name), x)
    for name in ("add", "subtract", "multiply", "divide", "maximum", "less", "bitwise_xor", "power"):
        assert_like_numpy(getattr(jk, name), getattr(np, name), x, x[::-1].copy())
    for name, number in itertools.product(("add", "greater_equal", "power"), (0, 3, 7, -1, 300)):
        assert_like_numpy(getattr(jk, name), getattr(np, name), x, number)
    assert_like_numpy(jk.where, np.where, x, x, x[::-1].copy())
    assert_like_numpy(jk.clip, np.clip, x, 1, 100)
    np.testing.assert_array_equal(jk.relu(x), np.where(x > 0, x, x.dtype.type(0)), strict=True)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64"])
def test_integer_division_is_generated_and_exact(native, rng, dtype):
    bits = 8 * np.dtype(dtype).itemsize
    drawn = np.frombuffer(rng.bytes(8 * bits), dtype) >> rng.integers(0, bits, 64).astype(dtype)
    x, y = np.meshgrid(*[np.concatenate([extremes(dtype), drawn])] * 2)
    for name in ("floor_divide", "remainder", "fmax"):
        np.testing.assert_array_equal(run(getattr(jk, name), x, y), getattr(np, name)(x, y), strict=True)
    np.testing.assert_array_equal(run(jk.power, x, 13), x**13, strict=True)
    np.testing.assert_array_equal(run(jk.power, x, y & 127), x ** (y & 127), strict=True)
    np.testing.assert_array_equal(run(jk.reciprocal, x), np.reciprocal(x), strict=True)


@pytest.mark.parametrize("dtype", [*INTEGERS[1:], "uint16"])
def test_division_by_one_number(native, rng, dtype):
    bits = 8 * np.dtype(dtype).itemsize
    drawn = np.frombuffer(rng.bytes(48 * bits), dtype) >> rng.integers(0, bits // 2, 384).astype(dtype)
    divisors = np.concatenate([extremes(dtype), drawn[:40] >> (np.arange(40) % bits).astype(dtype)])
    for name in ("floor_divide", "remainder"):
        run(getattr(jk, name), drawn, divisors[0])
        for y in divisors:
            multiples = drawn // y * y
            x = np.concatenate([extremes(dtype), drawn, multiples, multiples - 1])
            np.testing.assert_array_equal(getattr(jk, name)(x, y), getattr(np, name)(x, y), strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_small_whole_results_are_exact(native, dtype):
    x = np.arange(-250, 250, dtype=dtype)
    np.testing.assert_array_equal(jk.cbrt(x * x * x), x)
    np.testing.assert_array_equal(jk.hypot(3 * x, 4 * x), abs(5 * x))
    base, exponent = np.meshgrid(np.arange(-12, 13, dtype="float32"), np.arange(7, dtype="float32"))
    np.testing.assert_array_equal(jk.power(base, exponent), base.astype(int) ** exponent.astype(int))


@given(
    st.sampled_from(["add", "divide", "minimum", "equal"]),
    hnp.mutually_broadcastable_shapes(num_shapes=2, min_side=0),
    st.data(),
)
def test_broadcasting_and_promotion(name, shapes, data):
    dtypes = st.sampled_from([*INTEGERS, "float16", "float32", "float64"])
    x, y = (data.draw(hnp.arrays(dtypes, shape)) for shape in shapes.input_shapes)
    assert_like_numpy(getattr(jk, name), getattr(np, name), x, y)
    assert_like_numpy(getattr(jk, name), getattr(np, name), x, 2.5)


def test_comparisons_across_dtypes(level):
    assert jk.equal(np.float16([0.1]), 0.1).all()
    assert jk.less(np.int64([2**63 - 1, -1]), np.uint64([2**63, 0])).all()


def test_where_prelu_and_weighted_sum(level, rng):
    x, y = rng.standard_normal((2, 2, 3, 21), np.float32)
    weight = np.float32([0.5, -2, 0])
    np.testing.assert_array_equal(run(jk.where, x > y, x, 0.0), np.where(x > y, x, 0.0), strict=True)
    np.testing.assert_array_equal(run(jk.prelu, x, weight), np.where(x > 0, x, x * weight[:, None]))
    np.testing.assert_array_equal(run(jk.prelu, x, weight[:1]), np.where(x > 0, x, x / 2))
    np.testing.assert_array_equal(run(jk.clip, x, None, y), np.minimum(x, y))
    for scales in ([2, -0.5], np.array([2, -0.5])):
        np.testing.assert_array_equal(run(jk.weighted_sum, [x, y], scales), 2 * x - y / 2, strict=True)


def test_bad_arguments():
    x = np.ones((2, 3))
    for call, error, message in (
        (partial(jk.gelu, x, "fast"), ValueError, "approximate.*'fast'"),
        (partial(jk.prelu, x, np.ones(2)), ValueError, r"weight.*\(2,\)"),
        (partial(jk.weighted_sum, [x, x], [1.0]), ValueError, "2 and 1"),
        (partial(jk.weighted_sum, [x], 1.0), TypeError, "scales"),
        (partial(jk.add, x, np.ones(2)), ValueError, r"\(2, 3\) and \(2,\)"),
        (partial(jk.add, np.int8([1]), 300), ValueError, "int8.*300"),
        (partial(jk.power, np.int8([2, 3]), np.int8([1, -4])), ValueError, "y holds -4"),
        (partial(jk.invert, x), TypeError, "float64"),
        (partial(jk.Eltwise, "cube"), ValueError, "'cube'"),
    ):
        with pytest.raises(error, match=message):
            call()


def test_functions_pickle_and_describe_themselves():
    for function in (jk.exp, jk.abs, jk.less, jk.relu):
        assert pickle.loads(pickle.dumps(function)) is function
        assert function.__doc__


def test_kernels():
    x = np.float32([[-2, 1, 3]])
    for attrs, operands, wanted in (
        (jk.Eltwise("relu"), [x], [0, 1, 3]),
        (jk.Binary("multiply"), [x, x], [4, 1, 9]),
        (jk.Prelu(), [x, np.float32([0.5])], [-1, 1, 3]),
        (jk.WeightedSum(2), [[x, x], [1.0, 2.0]], [-6, 3, 9]),
    ):
        for kernel in jk.candidates(attrs):
            np.testing.assert_array_equal(kernel(*operands), [wanted])


@pytest.mark.parametrize("dtypes", ["ff", "dd", "fd", "qq"])
def test_each_bool_lands_in_its_place(native, rng, dtypes):
    x, y = (guarded(rng.integers(-9, 9, 333).astype(dtype)) for dtype in dtypes)
    assert run(jk.less, x, y).tobytes() == (x < y).tobytes()


@pytest.mark.parametrize("dtype", ["uint32", "uint64"])
def test_wide_unsigned_maps_are_generated(native, rng, dtype):
    x, y = np.frombuffer(rng.bytes(592), dtype).reshape(2, -1)
    for name, other in itertools.product(("multiply", "less", "maximum"), (y, np.iinfo(dtype).max - 5)):
        wanted = getattr(np, name)(x, other)
        np.testing.assert_array_equal(run(getattr(jk, name), x, other), wanted, strict=True)
    chosen = x > y, x, y.astype("int32")
    np.testing.assert_array_equal(run(jk.where, *chosen), np.where(*chosen), strict=True)
    casts = lambda x: (x.astype("float32"), x.astype("uint64"), x / 3, x.sum(keepdims=True))  # noqa: E731
    others = lambda x: (abs(x), np.sign(x), np.isfinite(x), x.astype("uint64") * x.astype("uint32"))  # noqa: E731
    for result, wanted in zip(
        run(jk.jit(casts), x) + run(jk.jit(others), x), casts(x) + others(x), strict=True
    ):
        np.testing.assert_array_equal(result, wanted, strict=True)


@pytest.mark.parametrize("dtype", ["uint8", "uint32", "int32", "int64"])
def test_python_integers_past_int64_do_not_wrap(dtype):
    x = np.array([1, 5, 9], dtype)
    for huge in (2**63, 2**63 + 5, 2**64 - 1):
        assert jk.less(x, huge).all()
        assert not jk.equal(huge, x).any()
        with pytest.raises(OverflowError, match=f"beside {dtype}"):
            jk.add(x, huge)


def test_python_integers_past_64_bits_compare_exactly():
    for x, huge in ((np.uint64([2**64 - 1]), 2**64), (np.int64([-(2**63)]), -(2**63) - 1)) * 2:
        for name in ("equal", "less", "greater_equal"):
            function, expected = getattr(jk, name), getattr(np, name)
            assert function(x, huge) == jk.jit(expected)(x, huge) == expected(x, huge)
            assert function(huge, x) == expected(huge, x)
        assert jk.multiply(np.ones(1), huge) == float(huge) and jk.equal(np.float64([huge]), huge)
