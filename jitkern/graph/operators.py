"""Python's operators and NumPy's protocols on tensors. They forward to functions of the layers above."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jitkern.graph.tensor import Tensor


def _forward(name: str, module: str = "jitkern", swap: bool = False) -> Callable[..., Tensor]:
    def method(*operands: Any) -> Tensor:
        result: Tensor = getattr(import_module(module), name)(*(operands[::-1] if swap else operands))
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
