"""Finds the function of tensors that stands for a NumPy function or ufunc."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from jitkern.graph.arguments import lift
from jitkern.graph.tensor import Tensor
from jitkern.trace.errors import unsupported
from jitkern.trace.numpy_api import arithmetic, copies, indexing, jk, products, reductions, views

_ELSEWHERE = {"norm": "linalg.norm", "vector_norm": "linalg.vector_norm", "logsumexp": "logaddexp.reduce"}
FUNCTIONS = {
    _ELSEWHERE.get(name, name): function
    for module in (arithmetic, copies, products, reductions, views)
    for name, function in vars(module).items()
    if (name in vars(np) or name in _ELSEWHERE) and getattr(function, "__module__", "") == module.__name__
}
_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
_REDUCTIONS |= {"logical_and": "all", "logical_or": "any", "logaddexp": "logaddexp.reduce"}
_SPECIAL = {"expit": "sigmoid", "log_expit": "log_sigmoid"}  # SciPy's names
_signature = cache(inspect.signature)


def for_function(name: str) -> Callable[..., Any]:
    """Return the function of tensors for a name such as "linalg.norm"."""
    if name not in FUNCTIONS:
        raise unsupported(f"np.{name}")
    return partial(_call, name, FUNCTIONS[name])


def for_ufunc(ufunc: np.ufunc, method: str) -> Callable[..., Any]:
    """Return the function of tensors for a ufunc, or for one of its methods."""
    name = _SPECIAL.get(ufunc.__name__, ufunc.__name__)
    if method == "__call__":
        return partial(_call_ufunc, name) if name in jk.__all__ else for_function(name)
    if method == "outer":
        return partial(_outer, for_ufunc(ufunc, "__call__"))
    if method == "reduce" and name in _REDUCTIONS:
        return partial(for_function(_REDUCTIONS[name]), axis=0)
    if method == "accumulate" and name in ("add", "multiply", "maximum", "minimum"):
        return partial(_call, f"{name}.accumulate", reductions.accumulate, name, axis=0)
    if (name, method) == ("add", "at"):
        return indexing.add_at
    raise unsupported(f"np.{name}.{method}")


def _call(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function, with a tensor for each parameter that is annotated as one."""
    signature = _signature(function)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise unsupported(f"this form of np.{name}", str(error)) from None
    bound.apply_defaults()
    as_tensor = partial(lift, f"an operand of np.{name}")
    for parameter in (x for x in signature.parameters.values() if x.annotation is Tensor):
        value, is_many = bound.arguments[parameter.name], parameter.kind is parameter.VAR_POSITIONAL
        bound.arguments[parameter.name] = tuple(map(as_tensor, value)) if is_many else as_tensor(value)
    return function(*bound.args, **bound.kwargs)


def _call_ufunc(name: str, *operands: Any, dtype: Any = None, **options: Any) -> Any:
    if options:
        raise unsupported(f"np.{name} with {', '.join(options)}=")
    tensors = [lift(f"an operand of {name}", operand) for operand in operands]
    return getattr(jk, name)(*(x if dtype is None else copies.astype(x, dtype, copy=False) for x in tensors))


def _outer(function: Callable[..., Any], a: Any, b: Any, **options: Any) -> Any:
    a, b = lift("a", a), lift("b", b)
    return function(a.reshape((*a.shape, *[1] * b.ndim)), b, **options)
