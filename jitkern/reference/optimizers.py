"""The optimizers' steps, in place. With `rows`, only those rows change."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Rule = Callable[..., Sequence[Array]]


def adam_factors(step: Any, lr: Any, beta1: Any, beta2: Any, eps: Any, weight_decay: Any) -> Array:
    """The numbers that `adam_rule` takes, with the bias corrections folded into the rate and epsilon."""
    correction = np.sqrt(1 - beta2**step)
    rate = lr * correction / (1 - beta1**step)
    return np.array([beta1, 1 - beta1, beta2, 1 - beta2, rate, eps * correction, 1 - lr * weight_decay])


def sgd_rule(factors: Sequence[Any], grad: Array, param: Array) -> tuple[Array]:
    """The new parameter. The one factor is the learning rate."""
    return (param - factors[0] * grad,)


def adam_rule(
    factors: Sequence[Any], grad: Array, param: Array, m: Array, v: Array, *v_max: Array
) -> tuple[Array, ...]:
    """The new parameter and moments."""
    beta1, rest1, beta2, rest2, rate, eps, kept = factors
    m, v = beta1 * m + rest1 * grad, beta2 * v + rest2 * grad * grad
    v_max = tuple(np.maximum(old, v) for old in v_max)
    return kept * param - rate * (m / (np.sqrt(v_max[0] if v_max else v) + eps)), m, v, *v_max


def update(
    rule: Rule, factors: Sequence[Any], grad: Array, tables: Sequence[Array], rows: Array | None
) -> None:
    """Apply a rule in float64. The gradients of a repeated row are summed first."""
    chosen: Any = ...
    grad = grad.astype(np.float64)
    if rows is not None:
        chosen, groups = np.unique(rows, return_inverse=True)
        grad, parts = np.zeros((len(chosen), *grad.shape[1:])), grad
        np.add.at(grad, groups, parts)
    new = rule(factors, grad, *(table[chosen].astype(np.float64) for table in tables))
    for table, values in zip(tables, new, strict=True):
        table[chosen] = values
