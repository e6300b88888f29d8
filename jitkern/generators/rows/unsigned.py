"""Maps on uint32 and uint64, which vectors hold only as their signed twins."""

from functools import cache
from typing import Any

from jitkern.generators.formula import Operation, convert
from jitkern.generators.rows.statements import Statement
from jitkern.runtime.views import FLOATS, HALF_FLOATS, ITEMSIZES, View
from jitkern.vector import Mask, Vec, fma, where

_TWINS = {"uint32": "int32", "uint64": "int64"}
# The names of the operations whose bits do not depend on signs, and of those that need only the order.
_SAME_BITS = {"copy", "where", "add", "subtract", "multiply", "multiply_add", "negative", "square"}
_SAME_BITS |= {"equal", "not_equal", "bitwise_and", "bitwise_or", "bitwise_xor", "invert"}
_SAME_BITS |= {"logical_and", "logical_or", "logical_xor", "logical_not"}
_SAME_BITS |= {"unsigned floor_divide", "unsigned remainder", "left_shift", "unsigned right_shift"}
_ORDERED = {"less", "less_equal", "greater", "greater_equal"}
_ORDERED |= {"minimum", "maximum", "fmin", "fmax", "clip below", "clip above"}


def as_signed(
    operation: Operation, dtypes: tuple[str, ...], inputs: tuple[View, ...], output: View
) -> Statement | None:
    """Return a statement on the twins that gives the bits of a map on uint32 or uint64, if there is one."""
    sources = tuple(view.dtype for view in inputs)
    if not {*dtypes, *sources}.intersection(_TWINS) or operation.vector is None or not operation.integers:
        return None
    is_mixed = len(set(dtypes) - {"bool"}) > 1 or output.dtype not in (dtypes[-1], "bool")
    widens = any(source == "uint32" and ITEMSIZES[to] > 4 for source, to in zip(sources, dtypes, strict=True))
    is_plain = not (is_mixed or {*dtypes, *sources}.intersection(FLOATS))
    has_same_bits = is_plain and operation.name in _SAME_BITS
    if is_plain and not widens and operation.name in _ORDERED and dtypes[-1] in _TWINS:
        operation = _in_unsigned_order(operation)
    elif widens or not has_same_bits:
        if ("uint64" in dtypes and not has_same_bits) or output.dtype in HALF_FLOATS:
            return None
        wide = tuple("int64" if dtype in _TWINS else dtype for dtype in dtypes)
        operation = _on_values(operation, sources, wide)
        dtypes = tuple("int64" if source in _TWINS else to for source, to in zip(sources, wide, strict=True))
        dtypes = ("int32",) if (sources, wide) == (("uint32",), ("float32",)) else dtypes  # twice the lanes
    statement = Statement(operation, tuple(_TWINS.get(dtype, dtype) for dtype in dtypes), inputs, output)
    return statement.moved(lambda view: view._replace(dtype=_TWINS.get(view.dtype, view.dtype)))


@cache
def _on_values(operation: Operation, sources: tuple[str, ...], dtypes: tuple[str, ...]) -> Operation:
    """Convert unsigned operands, which arrive as signed, to `dtypes`: floats, or int64 if it holds them."""

    def value(x: Vec, source: str, dtype: str) -> Vec | Mask:
        if source == "uint64" and dtype in FLOATS:  # the half keeps a trace of its lost bit, for rounding
            return where(x < 0, (x.shift_right_logical(1) | x & 1).astype(dtype) * 2, x.astype(dtype))
        if source == "uint32" and x.dtype == "int32":  # both halves convert exactly
            return fma(x.shift_right_logical(16).astype(dtype), 2.0**16, (x & 0xFFFF).astype(dtype))
        return convert(x.b, x & (2**32 - 1) if source == "uint32" else x, dtype, x.lanes)

    def on_twins(*operands: Vec) -> Any:
        assert operation.vector is not None
        return operation.vector(*map(value, operands, sources, dtypes))

    return Operation(f"unsigned {operation.name}", operation.reference, on_twins, cost=operation.cost + 3)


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
