"""Finds the function of tensors that stands for a NumPy function or ufunc."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from jitkern.graph.arguments import lift
from jitkern.trace import arithmetic, contractions, shapes
from jitkern.trace.errors import unsupported
from jitkern.trace.library import jk

FUNCTIONS = {
    name: getattr(module, name) for module in (arithmetic, contractions, shapes) for name in module.__all__
}
FUNCTIONS |= {f"linalg.{name}": FUNCTIONS.pop(name) for name in ("norm", "vector_norm")}

_REDUCTIONS = {
    "add": "sum",
    "multiply": "prod",
    "maximum": "max",
    "minimum": "min",
    "logical_and": "all",
    "logical_or": "any",
}
_SPECIAL = {"expit": "sigmoid", "log_expit": "log_sigmoid"}  # SciPy's names
_signature = cache(inspect.signature)


def call(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call the NumPy function of this name on tensors."""
    if name not in FUNCTIONS:
        raise unsupported(f"np.{name}")
    signature = _signature(FUNCTIONS[name])
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise unsupported(f"this form of np.{name}", str(error)) from None
    if "a" in bound.arguments:
        bound.arguments["a"] = lift(f"the operand of np.{name}", bound.arguments["a"])
    return FUNCTIONS[name](*bound.args, **bound.kwargs)


def for_ufunc(ufunc: np.ufunc, method: str) -> Callable[..., Any]:
    """Return the function of tensors for a ufunc, or for one of its methods."""
    name = _SPECIAL.get(ufunc.__name__, ufunc.__name__)
    if method == "reduce" and name in _REDUCTIONS:
        return partial(call, _REDUCTIONS[name], axis=0)
    if method == "outer":
        return partial(_outer, for_ufunc(ufunc, "__call__"))
    if method != "__call__":
        raise unsupported(f"np.{name}.{method}")
    return partial(_call_ufunc, name) if name in jk.__all__ else partial(call, name)


def _call_ufunc(name: str, *operands: Any, dtype: Any = None, **options: Any) -> Any:
    if options:
        raise unsupported(f"np.{name} with {', '.join(options)}=")
    tensors = [lift(f"an operand of {name}", operand) for operand in operands]
    return getattr(jk, name)(*(x if dtype is None else shapes.astype(x, dtype, copy=False) for x in tensors))


def _outer(function: Callable[..., Any], a: Any, b: Any, **options: Any) -> Any:
    a, b = lift("a", a), lift("b", b)
    return function(a.reshape((*a.shape, *[1] * b.ndim)), b, **options)
