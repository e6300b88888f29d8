"""The element-wise functions that NumPy lacks. At an infinity each returns its limit."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def _in_double(function: Callable[..., Any]) -> Callable[..., Array]:
    """Compute in float64 at least and round once, so that a formula of several steps stays accurate."""

    @wraps(function)
    def rounded_once(x: Array, *parameters: Any) -> Array:
        x = np.asarray(x)
        wide = x.astype(np.promote_types(x.dtype, np.float64))
        return np.asarray(function(wide, *parameters)).astype(x.dtype)

    return rounded_once


def _gated(x: Array, gate: Array) -> Array:
    """x * gate, where a closed gate wins over an infinite x."""
    return np.where(gate == 0, np.copysign(0, x), x * gate)


def _map_scalars(function: Callable[[float], float], x: Array) -> Array:
    return np.fromiter(map(function, x.flat), x.dtype, x.size).reshape(x.shape)


@_in_double
def rsqrt(x: Array) -> Any:
    """1 / sqrt(x)."""
    return 1 / np.sqrt(x)


@_in_double
def erf(x: Array) -> Any:
    """The error function."""
    return _map_scalars(math.erf, x)


@_in_double
def sigmoid(x: Array) -> Any:
    """1 / (1 + e^-x)."""
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


@_in_double
def silu(x: Array) -> Any:
    """x * sigmoid(x)."""
    root = np.exp(x / 2)  # Far below zero, e^x is subnormal sooner than x e^x is.
    return np.where(x < -50, _gated(x, root) * root, x * sigmoid(x))


@_in_double
def softplus(x: Array) -> Any:
    """log(1 + e^x)."""
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def log_sigmoid(x: Array) -> Array:
    """log(sigmoid(x))."""
    return -softplus(-x)


@_in_double
def mish(x: Array) -> Any:
    """x * tanh(softplus(x))."""
    return _gated(x, np.tanh(softplus(x)))


@_in_double
def gelu(x: Array) -> Any:
    """x times the normal distribution function."""
    return _gated(x, _map_scalars(math.erfc, -x * math.sqrt(0.5)) / 2)


@_in_double
def gelu_tanh(x: Array) -> Any:
    """The tanh form of gelu."""
    return _gated(x, sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


@_in_double
def elu(x: Array, alpha: Array | float = 1.0) -> Any:
    """x where it is positive, and alpha (e^x - 1) elsewhere."""
    return np.where(x > 0, x, alpha * np.expm1(x))


@_in_double
def hardsigmoid(x: Array) -> Any:
    """(x + 3) / 6, held between 0 and 1."""
    return np.clip(x + 3, 0, 6) / 6


@_in_double
def hardswish(x: Array) -> Any:
    """x * hardsigmoid(x)."""
    return _gated(x, hardsigmoid(x))


def relu(x: Array) -> Array:
    """x where it is not negative, and 0 elsewhere."""
    return np.maximum(x, np.zeros((), x.dtype))


def leaky_relu(x: Array, slope: Array) -> Array:
    """x where it is not negative, and slope * x elsewhere."""
    return np.where(x < 0, slope * x, x)
