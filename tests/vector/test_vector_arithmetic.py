import operator

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from vector_harness import DTYPES, each_isa, elementwise, run, samples, widths

from jitkern import vector as v
from jitkern.runtime import host

pytestmark = [each_isa, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

SHARED = [operator.add, operator.sub, operator.mul, lambda x, y: 3 - abs(x) * -y]
ANY = [(f, f) for f in SHARED] + [(v.minimum, np.minimum), (v.maximum, np.maximum)]
ANY += [(lambda x, y: v.maximum(x, 2) + v.minimum(1, y), lambda x, y: np.maximum(x, 2) + np.minimum(1, y))]
ANY += [
    (lambda x, y, f=f: v.where(f(x, y), x + y, y), lambda x, y, f=f: np.where(f(x, y), x + y, y))
    for f in (operator.lt, operator.le, operator.eq, operator.ne, operator.ge, operator.gt)
]
ANY += [
    (
        lambda x, y: v.where(~(x < 0) & (y > 1) | (x > 9) ^ (y < 0), x, 0) + v.where(x > y, 0, y),
        lambda x, y: np.where(~(x < 0) & (y > 1) | (x > 9) ^ (y < 0), x, 0) + np.where(x > y, 0, y),
    )
]
FLOAT = [
    (lambda x, y: x / y, np.divide),
    (lambda x, y: x.sqrt(), lambda x, y: np.sqrt(x)),
    (lambda x, y: x.round() - y.floor(), lambda x, y: np.rint(x) - np.floor(y)),
    (lambda x, y: x.ceil() - y.trunc(), lambda x, y: np.ceil(x) - np.trunc(y)),
    (v.raw_max, lambda x, y: np.where(x > y, x, y)),
    (lambda x, y: abs(x) | y & -0.0, np.copysign),
]
INTEGER = [(f, f) for f in (operator.and_, operator.or_, operator.xor, lambda x, y: (~x >> 5) + (y << 3))]
INTEGER += [(f, f) for f in (lambda x, y: (x >> (y & 31)) ^ (x << (y & 15)),)]
INTEGER += [(lambda x, y: x.and_not(y), lambda x, y: x & ~y)]


@pytest.mark.parametrize("dtype", DTYPES)
def test_lane_wise_operations_match_numpy(isa, dtype):
    x, y = samples(dtype), samples(dtype, 1)
    y[:20] = x[:20]
    for lanes in widths(isa, dtype)[1:]:
        for ours, theirs in ANY + (FLOAT if "float" in dtype else INTEGER):
            assert_array_equal(elementwise(isa, ours, lanes, dtype, x, y), theirs(x, y))


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_fused_forms_and_estimates(isa, dtype):
    x, y, z = np.random.default_rng(0).integers(1, 99, (3, 64)).astype(dtype)
    for lanes in widths(isa, dtype):
        for function, expected in [
            (v.fma, x * y + z),
            (v.fms, x * y - z),
            (v.fnma, z - x * y),
            (v.fnms, -x * y - z),
        ]:
            assert_array_equal(elementwise(isa, function, lanes, dtype, x, y, z), expected)
        error = 2.0 ** -v.Builder(isa).estimate_bits(dtype)
        assert_allclose(elementwise(isa, v.Vec.reciprocal_estimate, lanes, dtype, x), 1 / x, error)
        assert_allclose(elementwise(isa, v.Vec.rsqrt_estimate, lanes, dtype, x), x**-0.5, error)


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_exponents(isa, dtype):
    lanes, reach, rng = widths(isa, dtype)[-1], np.finfo(dtype).maxexp, np.random.default_rng(0)
    x, n = samples(dtype, count=4096), rng.integers(-4 * reach, 4 * reach, 4096)
    assert_array_equal(elementwise(isa, v.Vec.scalef, lanes, dtype, x, n.astype(dtype)), np.ldexp(x, n))
    near_one, n = rng.uniform(1, 2, 4096).astype(dtype), n.clip(4 - 2 * reach, 2 * reach - 4)
    moderate = elementwise(
        isa, lambda x, n: x.scalef(n, moderate=True), lanes, dtype, near_one, n.astype(dtype)
    )
    assert_array_equal(moderate, np.ldexp(near_one, n))
    x[~np.isfinite(x) | (x == 0)] = 1
    fraction, exponent = np.frexp(x)
    assert_array_equal(elementwise(isa, v.Vec.exponent, lanes, dtype, x), exponent - 1)
    assert_array_equal(elementwise(isa, v.Vec.mantissa, lanes, dtype, x), 2 * abs(fraction))


@pytest.mark.parametrize("source", DTYPES)
@pytest.mark.parametrize("target", DTYPES)
def test_conversions_and_masks_across_widths(isa, source, target):
    x, y = samples(source), samples(target)
    if "float" in source and "int" in target:
        x[~(abs(x) < np.iinfo(target).max)] = 3.5
    elif source == "int64":
        x[0] = 2**60 + 2**36 + 1  # rounds wrongly by way of float64
    for lanes in widths(isa, source, target):
        assert_array_equal(elementwise(isa, lambda x: x.astype(target), lanes, target, x), x.astype(target))
        chosen = elementwise(isa, lambda x, y: v.where((x > 0) & (y > 0), y, 7), lanes, target, x, y)
        assert_array_equal(chosen, np.where((x > 0) & (y > 0), y, 7))


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_all_and_crossing_to_integers(isa, dtype):
    def body(b, out, n):
        x = b.full(n, dtype, lanes) + b.iota(dtype, lanes)
        b.store_int(out, v.select((x < 0).any(), 1, 0))
        b.store_int(out + 8, v.select((x < 0).all(), 1, 0))
        b.store_int(out + 16, (~(x < 0)).bits())
        b.store_int(out + 24, x.to_int())

    for lanes in widths(isa, dtype):
        for n in (-20, -1, 0):
            out, negative = np.zeros(4, np.int64), np.arange(lanes) + n < 0
            run(isa, body, out, n)
            assert list(out) == [negative.any(), negative.all(), (~negative << np.arange(lanes)).sum(), n]


def test_dot_products(isa):
    rng = np.random.default_rng(0)
    unsigned, signed = rng.integers(0, 256, (64, 4), np.uint8), rng.integers(-128, 128, (64, 4), np.int8)
    unsigned[0], signed[0] = 255, -128
    x, y = rng.integers(-99, 99, (2, 64, 2)).astype(np.float32)
    pairs = [(each.view(np.uint32) >> 16).astype(np.uint16).view(np.int32).ravel() for each in (x, y)]
    quads = [each.view(np.int32).ravel() for each in (unsigned, signed)]
    for variant in {isa, *(each for each in host.usable_isas() if each.name == isa.name)}:
        for lanes in widths(isa, "int32"):
            total = elementwise(variant, v.dot_bytes, lanes, "int32", np.ones(64, np.int32), *quads)
            assert_array_equal(total, 1 + (unsigned.astype(int) * signed).sum(1))
            total = elementwise(variant, v.dot_bfloat16, lanes, "float32", np.ones(64, np.float32), *pairs)
            assert_array_equal(total, 1 + (x * y).sum(1))


@pytest.mark.parametrize("dtype", DTYPES[::3])
def test_across_lanes(isa, dtype):
    def body(b, out, source, order):
        rows = [b.load(source + i * x[0].nbytes, dtype, lanes=lanes) for i in range(len(x))]
        first, second, picks = rows[0], rows[1], b.load(order, "int32", lanes=lanes)
        both, square = x[:2].ravel(), x[:lanes]
        cases = [
            (v.reduce(first, "sum"), x[0].sum()),
            (v.reduce(first, "max"), x[0].max()),
            (v.reduce_each(rows[:lanes], "sum"), square.sum(1)),
            (
                v.where(b.first(3, dtype, lanes), v.reduce_each(rows[: min(3, lanes)], "min"), 0),
                square.min(1) * (np.arange(lanes) < 3),
            ),
            (v.permute(first, picks), x[0][indices % lanes]),
            (v.permute(first, list(indices % lanes)), x[0][indices % lanes]),
            (v.permute2(first, second, picks), both[indices % (2 * lanes)]),
            (v.permute2(first, second, list(indices % (2 * lanes))), both[indices % (2 * lanes)]),
            *[(v.lookup(range(7, 7 + size), picks, dtype), 7 + indices % size) for size in (2, 8, 32, 128)],
            *zip(v.transpose(rows[:lanes]), square.T, strict=True),
        ]
        for k in (2, 3, 5, 12):
            cases += zip(v.interleave(*rows[:k]), x[:k].T.reshape(k, -1), strict=True)
            cases += zip(v.deinterleave(*rows[:k]), x[:k].reshape(-1, k).T, strict=True)
        if lanes > 1:
            cases.append((v.join(*v.halves(first)[::-1]), np.roll(x[0], lanes // 2)))
        for i, (ours, theirs) in enumerate(cases):
            b.store(out + i * x[0].nbytes, ours)
            expected[i] = theirs

    rng = np.random.default_rng(0)
    for lanes in widths(isa, dtype):
        x, indices = rng.integers(-999, 999, (16, lanes)).astype(dtype), rng.integers(0, 999, lanes, np.int32)
        out, expected = np.zeros((2, 80, lanes), dtype)
        run(isa, body, out, x, indices)
        assert_array_equal(out, expected)
