"""matmul, gemm and linear against NumPy in float64."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jitkern as jk
from support import guarded, isa_level, run

# Each reaches another path: tails, few rows, dot products, swapped operands, several blocks and groups.
SHAPES = [
    (1, 1, 1), (3, 3, 3), (23, 23, 23), (13, 70, 600), (1, 300, 100), (37, 1, 50), (50, 3, 70),
    (5, 41, 130), (1, 1, 777), (131, 290, 530), (30, 17, 1), (2, 3, 40_000),
]  # fmt: skip


def assert_product(result, a, b, extra=0.0):
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    expected = a @ b + extra
    bound = 8 * np.finfo(result.dtype).eps * (abs(a) @ abs(b) + abs(extra))
    assert result.shape == expected.shape
    assert (abs(result - expected) <= bound).all()


def normal(rng, shape, dtype="float32", order="C"):
    return guarded(rng.standard_normal(shape).astype(dtype, order=order))


@pytest.mark.parametrize("orders", ["CC", "CF", "FC"])
@pytest.mark.parametrize("shape", SHAPES)
def test_shapes_and_orders(native, rng, shape, orders):
    m, n, k = shape
    dtype = "float64" if (SHAPES.index(shape) + orders.find("F") + len(native) // 2) % 2 else "float32"
    a, b = normal(rng, (m, k), dtype, orders[0]), normal(rng, (k, n), dtype, orders[1])
    assert_product(jk.matmul(a, b, out=guarded(np.empty((m, n), dtype))), a, b)
