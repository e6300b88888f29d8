"""Finds the function of tensors that stands for a NumPy function or ufunc."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from jitkern.graph.arguments import lift
from jitkern.graph.basic import promote
from jitkern.graph.compile import store
from jitkern.graph.tensor import Tensor, empty
from jitkern.trace.errors import unknown_function, unsupported
from jitkern.trace.numpy_api import arithmetic, copies, indexing, jk, masked, products, reductions, views

_ELSEWHERE = {"norm": "linalg.norm", "vector_norm": "linalg.vector_norm", "logsumexp": "logaddexp.reduce"}
_ELSEWHERE |= {"sliding_window_view": "lib.stride_tricks.sliding_window_view"}
FUNCTIONS = {
    _ELSEWHERE.get(name, name): function
    for module in (arithmetic, copies, masked, products, reductions, views)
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
        raise unknown_function(f"np.{name}")
    return partial(_call, name, FUNCTIONS[name])


def for_ufunc(ufunc: np.ufunc, method: str) -> Callable[..., Any]:
    """Return the function of tensors for a ufunc, or for one of its methods."""
    name = _SPECIAL.get(ufunc.__name__, ufunc.__name__)
    if method == "__call__":
        if name not in jk.__all__ and name not in FUNCTIONS:
            raise unknown_function(f"np.{name}" if name in vars(np) else name)
        return partial(_call_ufunc, name)
    if method == "outer":
        return partial(_outer, for_ufunc(ufunc, "__call__"))
    if method == "reduce" and name in _REDUCTIONS:
        return partial(for_function(_REDUCTIONS[name]), axis=0)
    if method == "accumulate" and name in ("add", "multiply", "maximum", "minimum"):
        return partial(_call, f"{name}.accumulate", reductions.accumulate, name, axis=0)
    if (name, method) == ("add", "at"):
        return indexing.add_at
    if (name, method) == ("subtract", "at"):
        return _subtract_at
    raise unknown_function(f"np.{name}.{method}")


def _call(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function, with a tensor for each parameter that is annotated as one."""
    if kwargs.get("where") is True:
        del kwargs["where"]
    if "where" in kwargs or "initial" in kwargs:
        function = masked.SELECTIVE.get(name, function)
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


def _call_ufunc(
    name: str, *operands: Any, dtype: Any = None, where: Any = True, out: Any = None, **options: Any
) -> Any:
    """Return a ufunc's result, with the elements of `out` wherever `where` is false."""
    if options:
        raise unsupported(f"np.{name} with {', '.join(options)}=")
    tensors = [lift(f"an operand of {name}", operand) for operand in operands]
    tensors = [x if dtype is None else copies.astype(x, dtype, copy=False) for x in tensors]
    function = getattr(jk, name) if name in jk.__all__ else FUNCTIONS[name]
    if where is True:
        return function(*tensors)
    if out is None:
        raise unsupported(f"np.{name} with where= and no out=", "the other elements would be undefined")
    where = masked.selection(where, out)
    # Ones in place of the unselected operands keep their errors and infinities out of the gradient.
    result = function(*(x if x.weak else jk.where(where, x, True) for x in tensors))
    converted = store(result.broadcast_to(out.shape), empty(out.shape, out.dtype, out.view.order))
    return jk.where(where, converted, out)


def _subtract_at(x: Tensor, key: Any, value: Any) -> None:
    value = lift("the subtracted value", value)
    wide = promote(lift("x", x), value)  # a narrower value would wrap as it is negated
    indexing.add_at(x, key, -value.astype(wide))


def _outer(function: Callable[..., Any], a: Any, b: Any, **options: Any) -> Any:
    a, b = lift("a", a), lift("b", b)
    return function(a.reshape((*a.shape, *[1] * b.ndim)), b, **options)
