"""Makes public element-wise functions, with the dtypes that NumPy would give them."""

import sys
from collections.abc import Callable
from functools import cache
from math import inf
from typing import Any, ClassVar

import numpy as np

from jitkern.generators.formula import Operation
from jitkern.graph.basic import map_elements, promote
from jitkern.graph.checks import choice, in_range
from jitkern.graph.function import public
from jitkern.graph.primitive import Primitive
from jitkern.graph.tensor import Tensor, is_past_64_bits, number
from jitkern.runtime.views import FLOATS, HALF_FLOATS

Elementwise = Callable[..., Tensor]

# What `define` has made, by name. `Eltwise` and `Binary` offer these as kernel objects.
UNARY: dict[str, Elementwise] = {}
BINARY: dict[str, Elementwise] = {}


class OneOf(Primitive):
    """The base of attributes whose field `function` names one of several `functions`."""

    functions: ClassVar[dict[str, Elementwise]]
    function: str

    def __post_init__(self) -> None:
        choice("function", self.function, list(self.functions))
        super().__post_init__()

    def call(self, *tensors: Any, **named: Any) -> Any:
        return self.functions[self.function](*tensors, **named)


class IntegerRangeError(OverflowError, ValueError):
    """A Python integer does not fit the dtype of the array beside it."""


def define(
    reference: Callable[..., Any],
    vector: Callable[..., Any],
    derivative: Callable[..., Any] | None,
    summary: str,
    *,
    name: str = "",
    cost: int = 1,
    record: Callable[..., Tensor] | None = None,
) -> Elementwise:
    """Return the public function of an operation, named after its `reference` by default.

    It takes `x`, and also `y` if the reference is a ufunc of two. The derivative of a function of `x` alone
    returns one gradient, not a tuple. `record` chooses the dtypes, which by default are NumPy's; where those
    are integers, `vector` must take them too.
    """
    is_binary = getattr(reference, "nin", 1) == 2
    gradients = derivative if is_binary or derivative is None else lambda *tensors: (derivative(*tensors),)
    operation = Operation(name or reference.__name__, reference, vector, gradients, cost, integers=True)
    recorder = record or like_numpy

    def unary(x: Tensor) -> Tensor:
        return recorder(operation, x)

    def binary(x: Tensor, y: Tensor) -> Tensor:
        return recorder(operation, x, y)

    body, table = (binary, BINARY) if is_binary else (unary, UNARY)
    body.__name__ = body.__qualname__ = operation.name
    body.__doc__ = summary
    body.__module__ = sys._getframe(1).f_globals["__name__"]  # where pickle will look for the function
    table[operation.name] = public()(body)
    return table[operation.name]


def like_numpy(operation: Operation, *operands: Tensor, ufunc: np.ufunc | None = None) -> Tensor:
    """Record an operation with the dtypes of `ufunc`, which by default is its reference, or else `np.exp`."""
    if ufunc is None:
        ufunc = operation.reference if isinstance(operation.reference, np.ufunc) else np.exp
    dtype, result = _signature(ufunc, promote(*operands))
    check_integers(dtype, *operands)
    return map_elements(operation, *operands, dtypes=[dtype] * len(operands), result=result)


def compare(operation: Operation, x: Tensor, y: Tensor) -> Tensor:
    """Record a comparison. Integers compare exactly, also where no dtype holds them both."""
    x, y = _beside(x, y), _beside(y, x)
    common = promote(x, y)
    dtypes = (common, common)
    are_integers = x.dtype not in FLOATS and y.dtype not in FLOATS
    if common == "bool":
        dtypes = ("uint8", "uint8")
    elif common in HALF_FLOATS:  # a number compares as the narrow dtype would hold it
        x, y = x.astype(common), y.astype(common)
    elif are_integers and (common in FLOATS or not (fits(x, common) and fits(y, common))):
        dtypes = (_widest(x), _widest(y))
    return map_elements(operation, x, y, dtypes=dtypes, result="bool")


def _beside(x: Tensor, other: Tensor) -> Tensor:
    """Take an integer past 64 bits as infinite beside other integers, which could round to the same float."""
    value = x.view.buffer.number
    if x.weak and is_past_64_bits(value) and other.dtype not in FLOATS:
        return number(inf if x.within(0, inf) else -inf)
    return x


def fits(tensor: Tensor, dtype: str) -> bool:
    """Tell whether a tensor is anything but a Python integer that an integer `dtype` cannot hold."""
    if not tensor.weak or tensor.dtype not in ("int64", "uint64") or dtype in (*FLOATS, tensor.dtype, "bool"):
        return True
    return tensor.within(np.iinfo(dtype).min, np.iinfo(dtype).max) is not False


def check_integers(dtype: str, *operands: Tensor) -> None:
    """Refuse a Python integer that would wrap around in `dtype`."""
    for operand in operands:
        if not fits(operand, dtype):
            limits = np.iinfo(dtype)
            try:
                in_range(f"a Python integer beside {dtype}", operand, limits.min, limits.max)
            except ValueError as error:
                raise IntegerRangeError(*error.args) from None


def _widest(tensor: Tensor) -> str:
    return "uint64" if tensor.dtype == "uint64" else "int64"


@cache
def _signature(ufunc: np.ufunc, common: str) -> tuple[str, str]:
    """Return the dtypes in which a ufunc takes operands of a common dtype, and gives its result."""
    stand_in = "float16" if common == "bfloat16" else common
    try:
        first, *_, result = ufunc.resolve_dtypes((np.dtype(stand_in),) * ufunc.nin + (None,))
    except TypeError:
        raise TypeError(f"{ufunc.__name__} does not take operands of dtype {common}") from None
    names = {stand_in: common}
    return names.get(first.name, first.name), names.get(result.name, result.name)
