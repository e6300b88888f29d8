"""Comparisons, tests of values, and operations on bools and bits. None of them has a gradient."""

from math import inf
from operator import and_, eq, ge, gt, le, lshift, lt, ne, or_, rshift, xor
from operator import invert as not_

import numpy as np

from jitkern.generators.formula import Operation
from jitkern.graph.basic import full, map_elements, promote
from jitkern.graph.tensor import Tensor
from jitkern.primitives.shared.define import compare, define, like_numpy
from jitkern.runtime.views import FLOATS
from jitkern.vector import Vec


def _on_bools(operation: Operation, *operands: Tensor) -> Tensor:
    # A number is narrowed beforehand, since as an int64 it would halve the lanes.
    operands = tuple(x if x.ndim else x.astype("bool") for x in operands)
    return map_elements(operation, *operands, dtypes=["bool"] * len(operands))


def _on_floats(operation: Operation, x: Tensor) -> Tensor:
    if x.dtype in FLOATS:
        return like_numpy(operation, x)
    return full(x.shape, operation.name == "isfinite", "bool", x.view.order)


_UNSIGNED_SHIFT = Operation("unsigned right_shift", np.right_shift, Vec.shift_right_logical, integers=True)


def _by_sign(operation: Operation, x: Tensor, y: Tensor) -> Tensor:
    return like_numpy(_UNSIGNED_SHIFT if promote(x, y).startswith("uint") else operation, x, y)


equal = define(np.equal, eq, None, "Return x == y.", record=compare)
not_equal = define(np.not_equal, ne, None, "Return x != y.", record=compare)
less = define(np.less, lt, None, "Return x < y.", record=compare)
less_equal = define(np.less_equal, le, None, "Return x <= y.", record=compare)
greater = define(np.greater, gt, None, "Return x > y.", record=compare)
greater_equal = define(np.greater_equal, ge, None, "Return x >= y.", record=compare)

logical_and = define(np.logical_and, and_, None, "Tell if both are true.", record=_on_bools)
logical_or = define(np.logical_or, or_, None, "Tell if either is true.", record=_on_bools)
logical_xor = define(np.logical_xor, xor, None, "Tell if just one is true.", record=_on_bools)
logical_not = define(np.logical_not, not_, None, "Tell if x is false.", record=_on_bools)

bitwise_and = define(np.bitwise_and, and_, None, "Return x & y, for bools and integers.")
bitwise_or = define(np.bitwise_or, or_, None, "Return x | y, for bools and integers.")
bitwise_xor = define(np.bitwise_xor, xor, None, "Return x ^ y, for bools and integers.")
invert = define(np.invert, not_, None, "Return ~x, for bools and integers.")
# Like NumPy, the instructions shift every bit out if a count is negative or past the width.
left_shift = define(np.left_shift, lshift, None, "Return x << y, for integers.")
right_shift = define(np.right_shift, rshift, None, "Return x >> y, for integers.", record=_by_sign)

isnan = define(np.isnan, lambda x: x.is_nan(), None, "Tell if x is NaN.", record=_on_floats)
isinf = define(np.isinf, lambda x: abs(x) == inf, None, "Tell if x is infinite.", record=_on_floats)
isfinite = define(np.isfinite, lambda x: abs(x) < inf, None, "Tell if x is finite.", record=_on_floats)
signbit = define(np.signbit, lambda x: x.as_int() < 0, None, "Tell if the sign bit is set, as it is in -0.")
