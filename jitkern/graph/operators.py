"""Python's operators on tensors and on constants. They forward to functions of the layers above."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jitkern import lazy

if TYPE_CHECKING:
    from jitkern.graph.tensor import Tensor


def _forward(name: str, module: str = "jitkern", swap: bool = False) -> Callable[..., Tensor]:
    def method(*operands: Any) -> Tensor:
        result: Tensor = getattr(lazy.load(module), name)(*(operands[::-1] if swap else operands))
        return result

    return method


class Operators:
    """The part of `Tensor` that makes formulas read as in NumPy."""

    __add__, __radd__ = _forward("add"), _forward("add", swap=True)
    __sub__, __rsub__ = _forward("subtract"), _forward("subtract", swap=True)
    __mul__, __rmul__ = _forward("multiply"), _forward("multiply", swap=True)
    __truediv__, __rtruediv__ = _forward("divide"), _forward("divide", swap=True)
    __pow__, __rpow__ = _forward("power"), _forward("power", swap=True)
    __matmul__, __rmatmul__ = _forward("matmul"), _forward("matmul", swap=True)
    __lt__, __le__ = _forward("less"), _forward("less_equal")
    __gt__, __ge__ = _forward("greater"), _forward("greater_equal")
    __neg__, __abs__ = _forward("negative"), _forward("abs")

    def astype(self, dtype: str) -> Tensor:
        """Return the elements as another dtype; the tensor itself if it has that one."""
        return _forward("cast", "jitkern.graph.basic")(self, dtype)

    def dense(self, order: Sequence[int] | None = None) -> Tensor:
        """Return the elements without gaps in `order`, C order by default; a copy only if they are not."""
        return _forward("dense", "jitkern.graph.basic")(self, order)

    def __bool__(self) -> bool:
        raise TypeError("cannot branch on a traced value: use jk.where, or name it in static_argnums")


def _as_array(constant: Any) -> Any:
    return lazy.load("jitkern.trace.array").from_constant(constant)


def _on_array(name: str) -> Callable[..., Any]:
    return lambda constant, *operands: getattr(_as_array(constant), name)(*operands)


class ActsAsArray:
    """Gives a constant the operators and methods of an array: a traced one in a trace, else a plain copy."""

    __add__, __radd__ = _on_array("__add__"), _on_array("__radd__")
    __sub__, __rsub__ = _on_array("__sub__"), _on_array("__rsub__")
    __mul__, __rmul__ = _on_array("__mul__"), _on_array("__rmul__")
    __truediv__, __rtruediv__ = _on_array("__truediv__"), _on_array("__rtruediv__")
    __floordiv__, __rfloordiv__ = _on_array("__floordiv__"), _on_array("__rfloordiv__")
    __mod__, __rmod__ = _on_array("__mod__"), _on_array("__rmod__")
    __pow__, __rpow__ = _on_array("__pow__"), _on_array("__rpow__")
    __matmul__, __rmatmul__ = _on_array("__matmul__"), _on_array("__rmatmul__")
    __and__, __or__, __xor__ = _on_array("__and__"), _on_array("__or__"), _on_array("__xor__")
    __lshift__, __rshift__ = _on_array("__lshift__"), _on_array("__rshift__")
    __lt__, __le__ = _on_array("__lt__"), _on_array("__le__")
    __gt__, __ge__ = _on_array("__gt__"), _on_array("__ge__")
    __eq__, __ne__, __hash__ = _on_array("__eq__"), _on_array("__ne__"), object.__hash__
    __neg__, __abs__, __invert__ = _on_array("__neg__"), _on_array("__abs__"), _on_array("__invert__")
    __getitem__, __iter__, __len__ = _on_array("__getitem__"), _on_array("__iter__"), _on_array("__len__")

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a constant has no attribute {name!r}")
        return getattr(_as_array(self), name)
