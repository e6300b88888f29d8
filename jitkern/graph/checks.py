"""Checks of arguments that many functions share."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from jitkern.runtime.sizes import Dim
from jitkern.runtime.views import ITEMSIZES

if TYPE_CHECKING:
    from jitkern.graph.tensor import Tensor


def integer(name: str, value: Any, low: int | None = None) -> int:
    """Return an argument that must be an integer, of at least `low`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        advice = ": name the argument that it comes from in static_argnums" if hasattr(value, "weak") else ""
        raise TypeError(f"{name} must be an integer, not {value!r}{advice}")
    if low is not None and value < low:
        raise ValueError(f"{name} must be at least {low}, not {value}")
    return operator.index(value)


def choice(name: str, value: Any, choices: Sequence[str]) -> str:
    """Return an argument that must be one of some strings."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return str(value)


def flag(name: str, value: Any) -> bool:
    """Return an argument that must be true or false."""
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def axis_index(name: str, value: Any, ndim: int) -> int:
    """Return an axis, counted from the front."""
    axis = integer(name, value)
    if not -ndim <= axis < ndim:
        raise np.exceptions.AxisError(axis, ndim, None if name == "axis" else name)
    return axis % ndim


def dtype_argument(name: str, value: Any) -> str:
    """Return the name of a supported dtype that is given in any of NumPy's ways."""
    try:
        result = value if isinstance(value, str) and value in ITEMSIZES else np.dtype(value).name
    except TypeError:
        result = ""
    if result not in ITEMSIZES:
        raise TypeError(f"{name} must be a float, integer or bool dtype, not {value!r}")
    return result


class Check(partial[Any]):
    """In the annotation of a `Primitive`'s field: a function from its name and value to what is stored."""


Count = Annotated[int, Check(integer, low=0)]
Positive = Annotated[int, Check(integer, low=1)]
Flag = Annotated[bool, Check(flag)]


def has_ndim(name: str, tensor: Tensor, *allowed: int) -> None:
    """Require one of some numbers of axes."""
    if tensor.ndim not in allowed:
        raise ValueError(f"{name} must have {' or '.join(map(str, allowed))} axes, not shape {tensor.shape}")


def has_shape(name: str, tensor: Tensor | None, shape: Sequence[Dim]) -> None:
    """Require a shape of a tensor, if it is given."""
    if tensor is not None and tensor.shape != tuple(shape):
        raise ValueError(f"{name} must have shape {tuple(shape)}, not {tensor.shape}")


def has_channels(name: str, tensor: Tensor) -> None:
    """Require a batch axis and a channel axis."""
    if tensor.ndim < 2:
        raise ValueError(f"{name} must have the axes (N, C, ...), not shape {tensor.shape}")


def broadcasts_to(shape: Sequence[Dim], target: Sequence[Dim]) -> bool:
    """Tell whether a shape broadcasts to another and leaves that as it is."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size == 1 or size == wanted for size, wanted in pairs)


def in_range(name: str, tensor: Tensor, low: float, high: float = float("inf")) -> None:
    """Require a single number in [low, high]. One that the plan computes, or an array holds, passes."""
    has_ndim(name, tensor, 0)
    if tensor.within(low, high) is False:
        raise ValueError(f"{name} must be between {low:g} and {high:g}, not {tensor.value_now}")
