"""Maps on uint32 and uint64, which vectors hold only as their signed twins."""

from functools import cache

from jitkern.generators.formula import Operation
from jitkern.generators.rows.statements import Statement
from jitkern.runtime.views import FLOATS, ITEMSIZES, View
from jitkern.vector import Mask, Vec

_TWINS = {"uint32": "int32", "uint64": "int64"}
# The names of the operations whose bits do not depend on signs, and of those that need only the order.
_SAME_BITS = {"copy", "where", "add", "subtract", "multiply", "multiply_add", "negative", "square"}
_SAME_BITS |= {"equal", "not_equal", "bitwise_and", "bitwise_or", "bitwise_xor", "invert"}
_SAME_BITS |= {"logical_and", "logical_or", "logical_xor", "logical_not"}
_ORDERED = {"less", "less_equal", "greater", "greater_equal"}
_ORDERED |= {"minimum", "maximum", "fmin", "fmax", "clip below", "clip above"}


def as_signed(
    operation: Operation, dtypes: tuple[str, ...], inputs: tuple[View, ...], output: View
) -> Statement | None:
    """Return a statement on the twins that gives the bits of a map on uint32 or uint64, if there is one."""
    involved = {*dtypes, *(view.dtype for view in inputs)}
    if not involved.intersection(_TWINS) or involved.intersection(FLOATS):
        return None
    is_mixed = len(set(dtypes) - {"bool"}) > 1 or output.dtype not in (dtypes[-1], "bool")
    widens = any(x.dtype == "uint32" and ITEMSIZES[to] > 4 for x, to in zip(inputs, dtypes, strict=True))
    if operation.name in _ORDERED and dtypes[-1] in _TWINS:
        operation = _in_unsigned_order(operation)
    elif operation.name not in _SAME_BITS:
        return None
    if is_mixed or widens:
        return None
    statement = Statement(operation, tuple(_TWINS.get(dtype, dtype) for dtype in dtypes), inputs, output)
    return statement.moved(lambda view: view._replace(dtype=_TWINS.get(view.dtype, view.dtype)))


@cache
def _in_unsigned_order(operation: Operation) -> Operation:
    """With their top bits flipped, signed integers are in the order of the unsigned ones."""

    def flipped(x: Vec) -> Vec:
        return x ^ (1 << (8 * x.itemsize - 1))

    def on_twins(x: Vec, y: Vec) -> Vec | Mask:
        assert operation.vector is not None
        result = operation.vector(flipped(x), flipped(y))
        return result if isinstance(result, Mask) else flipped(result)

    return Operation(f"unsigned {operation.name}", operation.reference, on_twins, cost=operation.cost + 3)
