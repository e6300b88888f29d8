"""Element-wise functions of several operands, which broadcast.

A derivative takes the gradient `g` of the result `z`, then the operands.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from math import inf
from typing import Any

import numpy as np

from jitkern import vector
from jitkern.generators.formula import Operation
from jitkern.generators.taps.checks import InRange
from jitkern.graph.basic import computed_as, map_elements, promote, reduce
from jitkern.graph.checks import integer
from jitkern.graph.function import public
from jitkern.graph.primitive import Implementation, Primitive, implements
from jitkern.graph.tensor import Tensor, number, record
from jitkern.primitives import logic
from jitkern.primitives.shared.define import BINARY, OneOf, check_integers, define, fits, like_numpy
from jitkern.runtime.callback import Callback
from jitkern.runtime.plan import Plan
from jitkern.runtime.views import FLOATS, INTEGERS, Array
from jitkern.vector import Mask, Vec, math


def _or_for_bools(operation: Operation, x: Tensor, y: Tensor) -> Tensor:
    return logic.logical_or(x, y) if promote(x, y) == "bool" else like_numpy(operation, x, y)


def _and_for_bools(operation: Operation, x: Tensor, y: Tensor) -> Tensor:
    return logic.logical_and(x, y) if promote(x, y) == "bool" else like_numpy(operation, x, y)


add = define(np.add, operator.add, lambda g, z, x, y: (g, g), "Return x + y.", record=_or_for_bools)
subtract = define(np.subtract, operator.sub, lambda g, z, x, y: (g, -g), "Return x - y.")
multiply = define(
    np.multiply, operator.mul, lambda g, z, x, y: (g * y, g * x), "Return x * y.", record=_and_for_bools
)
divide = define(
    np.divide, operator.truediv, lambda g, z, x, y: (g / y, -(g / y) * z), "Return x / y.", cost=6
)


def _choose(condition: Mask, x: Any, y: Any) -> Vec | Mask:
    return (condition & x) | (~condition & y) if isinstance(x, Mask) else vector.where(condition, x, y)


def _where_derivative(g: Tensor, z: Tensor, condition: Tensor, x: Tensor, y: Tensor) -> tuple[Any, ...]:
    return None, where(condition, g, 0.0), where(condition, 0.0, g)


_WHERE = Operation("where", np.where, _choose, _where_derivative, integers=True)


@public()
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Return `x` where the condition is true, and `y` elsewhere."""
    dtype = promote(x, y)
    check_integers(dtype, x, y)
    return map_elements(_WHERE, condition, x, y, dtypes=("bool", dtype, dtype))


def _extreme_derivative(g: Tensor, z: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The operand that won takes the gradient, and a tie shares it."""
    share = where(logic.equal(x, y), g * 0.5, g)
    return where(logic.equal(x, z), share, 0.0), where(logic.equal(y, z), share, 0.0)


def _extreme(ufunc: np.ufunc, on_vectors: Callable[[Vec, Vec], Vec], summary: str) -> Callable[..., Tensor]:
    for_bools = _or_for_bools if ufunc in (np.maximum, np.fmax) else _and_for_bools
    return define(ufunc, on_vectors, _extreme_derivative, summary, cost=2, record=for_bools)


maximum = _extreme(np.maximum, vector.maximum, "Return the larger, or NaN if either is.")
minimum = _extreme(np.minimum, vector.minimum, "Return the smaller, or NaN if either is.")
fmax = _extreme(np.fmax, lambda x, y: vector.where(y == y, x.max(y), x), "Return the larger, ignoring NaN.")
fmin = _extreme(np.fmin, lambda x, y: vector.where(y == y, x.min(y), x), "Return the smaller, ignoring NaN.")
copysign = define(
    np.copysign,
    lambda x, y: abs(x) | (y & -0.0),
    lambda g, z, x, y: (where(logic.equal(x, z), g, -g), None),
    "Return the magnitude of x with the sign of y.",
    cost=3,
)
hypot = define(
    np.hypot, math.hypot, lambda g, z, x, y: (g * (x / z), g * (y / z)), "Return sqrt(x^2 + y^2).", cost=16
)


@cache
def _quick_division(kind: str, name: str) -> Operation:
    def function(x: Vec, y: Vec) -> Vec:
        return math.quick_division(kind, int(name == "remainder"), x, y)

    cost = {"short": 10, "signed": 20, "unsigned": 15}[kind]
    return Operation(f"{kind} {name}", getattr(np, name), function, cost=cost, integers=True)


def _by_dtype(operation: Operation, x: Tensor, y: Tensor) -> Tensor:
    """Integers have quicker ways, if they are short or the divisor is one number."""
    dtype = promote(x, y)
    if dtype in ("int8", "uint8", "int16", "uint16"):
        operation = _quick_division("short", operation.name)
    elif dtype in INTEGERS and y.ndim == 0:
        operation = _quick_division("unsigned" if dtype[0] == "u" else "signed", operation.name)
        y = y if y.weak else y.astype(dtype)  # here, or its inverse would be found anew for each vector
    return like_numpy(operation, x, y)


floor_divide = define(
    np.floor_divide,
    math.floor_divide,
    lambda g, z, x, y: (None, None),
    "Return x // y.",
    cost=30,
    record=_by_dtype,
)
remainder = define(
    np.remainder,
    math.remainder,
    lambda g, z, x, y: (g, -g * floor_divide(x, y)),
    "Return x % y, with the sign of y.",
    cost=25,
    record=_by_dtype,
)


def _arctan2_derivative(g: Tensor, z: Tensor, rise: Tensor, run: Tensor) -> tuple[Tensor, Tensor]:
    scale = g / (rise * rise + run * run)
    return scale * run, -scale * rise


arctan2 = define(
    np.arctan2, math.arctan2, _arctan2_derivative, "Return the angle whose tangent is x / y.", cost=30
)

# The derivatives below need these two, whose public forms are defined on top of this module.
_EXP = Operation("exp", np.exp, math.exp, cost=12)
_LOG = Operation("log", np.log, math.log, cost=16)

logaddexp = define(
    np.logaddexp,
    math.logaddexp,
    lambda g, z, x, y: (g * like_numpy(_EXP, x - z), g * like_numpy(_EXP, y - z)),
    "Return log(e^x + e^y).",
    cost=35,
)


def _power_derivative(g: Tensor, z: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """As in PyTorch, x^0 is flat in x and 0^y is flat in y."""
    known = _quick_exponent(y)
    if known is None:
        slope = where(logic.equal(y, 0), 0.0, y * power(x, y - 1))
    else:
        slope = known * power(x, known - 1)
    is_flat = logic.logical_and(logic.equal(x, 0), y >= 0)
    return g * slope, where(is_flat, 0.0, g * z * like_numpy(_LOG, x.astype(z.dtype)))


def _square(x: Vec) -> Vec:
    return x * x


_POWER = Operation("power", np.power, math.power, _power_derivative, cost=60)
_INTEGER_POWER = Operation("integer power", np.power, math.integer_power, cost=20, integers=True)
# exponent: the function of x, and its cost
_SHORTCUTS: dict[float, tuple[Callable[[Vec], Vec], int]] = {
    2: (_square, 1),
    3: (lambda x: x * x * x, 2),
    4: (lambda x: _square(x * x), 3),
    1: (lambda x: x, 1),
    0.5: (Vec.sqrt, 10),
    -0.5: (lambda x: vector.where(x == -inf, 0.0, math.rsqrt(x + 0.0)), 10),
    -1: (lambda x: 1.0 / x, 6),
    -2: (lambda x: _square(1.0 / x), 7),
}


@cache
def _shortcut(exponent: float) -> Operation:
    function, cost = _SHORTCUTS[exponent]
    reference = (lambda x, _: np.sqrt(x)) if exponent == 0.5 else np.power  # as NumPy's ** treats -inf and -0
    name = f"power {exponent}"
    return Operation(name, reference, lambda x, _: function(x), _power_derivative, cost, integers=True)


def _quick_exponent(y: Tensor) -> float | None:
    return next((exponent for exponent in _SHORTCUTS if y.within(exponent, exponent)), None)


_NEGATIVE_EXPONENT = "y is a negative integer, so x must be a float"


@dataclass(frozen=True)
class CheckExponent(Primitive):
    """Raises ValueError if the lowest exponent of an integer power, an int64, is negative."""

    def reference(self, *arrays: Array) -> None:
        if arrays[0].item() < 0:
            raise ValueError(f"{_NEGATIVE_EXPONENT}: y holds {arrays[0].item()}")


@implements(CheckExponent)
class GeneratedExponentCheck(Implementation[CheckExponent]):
    """Only a failure reaches the reference, which says what is wrong."""

    def lower(self, plan: Plan) -> None:
        code, explain = InRange("int64", "indices"), Callback(self.attrs.reference, self.inputs)
        plan.launch(code, [self.inputs[0], 0, 2**63 - 1], work=1, cost=0, on_error=explain)


@public()
def power(x: Tensor, y: Tensor) -> Tensor:
    """Return x^y. A number among 2, 3, 4, 0.5, -0.5, -1 and -2 as `y` takes a shorter way."""
    operation = _POWER
    if promote(x, y) not in FLOATS:
        if y.within(0, inf) is False:
            raise ValueError(_NEGATIVE_EXPONENT)
        if not y.within(0, inf) and y.dtype.startswith("int") and x.size != 0 and y.size != 0:
            lowest = reduce("min", y, range(y.ndim)) if y.ndim else y
            record(CheckExponent(), [lowest.astype("int64")], [])
        operation = _INTEGER_POWER
    known = _quick_exponent(y)
    return like_numpy(operation if known is None else _shortcut(known), x, y, ufunc=np.power)


def _pass_ties(g: Tensor, z: Tensor, x: Tensor, bound: Tensor) -> tuple[Tensor, Tensor]:
    is_inside = logic.equal(x, z)
    return where(is_inside, g, 0.0), where(is_inside, 0.0, g)


_AT_LEAST = Operation("clip below", np.maximum, vector.maximum, _pass_ties, cost=2, integers=True)
_AT_MOST = Operation("clip above", np.minimum, vector.minimum, _pass_ties, cost=2, integers=True)


@public()
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    """Return `x` held between `low` and `high`. None is no bound, and `high` wins if they cross."""
    if promote(x, low, high) == "bool":
        return minimum(maximum(x, False if low is None else low), True if high is None else high)
    dtype = promote(x, low, high)
    # An integer bound that lies outside the dtype, on its own side, bounds nothing.
    if low is not None and (fits(low, dtype) or low.within(0, inf)):
        x = like_numpy(_AT_LEAST, x.astype(dtype), low)
    if high is not None and (fits(high, dtype) or high.within(-inf, 0)):
        x = like_numpy(_AT_MOST, x.astype(dtype), high)
    return x


MULTIPLY_ADD = Operation(
    "multiply_add",
    lambda x, y, z: x * y + z,
    vector.fma,
    lambda g, _, x, y, z: (g * y, g * x, g),
    integers=True,
)


@public(sequences=("arrays", "scales"))
def weighted_sum(arrays: Sequence[Tensor] | Tensor, scales: Sequence[Tensor] | Tensor) -> Tensor:
    """Return scales[0] * arrays[0] + scales[1] * arrays[1] + ... in one pass.

    Float arrays keep their dtype.
    """
    terms, factors = _items("arrays", arrays), _items("scales", scales)
    if not terms or len(terms) != len(factors):
        raise ValueError(
            f"arrays and scales must have one length, above 0, not {len(terms)} and {len(factors)}"
        )
    dtype = promote(*terms) if promote(*terms) in FLOATS else promote(*terms, *factors)
    check_integers(dtype, *factors)
    wide = "int32" if dtype == "bool" else computed_as(dtype)
    total = number(-0.0 if wide in FLOATS else 0)
    for term, factor in zip(terms, factors, strict=True):
        total = map_elements(MULTIPLY_ADD, term, factor, total, dtypes=[wide] * 3)
    return total.astype(dtype)


def _items(name: str, sequence: Sequence[Tensor] | Tensor) -> Sequence[Tensor]:
    if not isinstance(sequence, Tensor):
        return sequence
    if not sequence.ndim:
        raise TypeError(f"{name} must be a sequence, not a single number")
    return [sequence.narrow(0, i, 1).reshape(sequence.shape[1:]) for i in range(sequence.shape[0])]


@dataclass(frozen=True)
class Binary(OneOf):
    """The attributes of a binary function, such as "add". Its kernel is called as `kernel(x, y)`."""

    functions = BINARY | {"power": power}
    function: str = "add"
    dtype: str = "float32"

    def example(self) -> tuple[Array, ...]:
        return self.example_array(1000), self.example_array(1000)


@dataclass(frozen=True)
class WeightedSum(Primitive):
    """The attributes of `weighted_sum`. Its kernel is called as `kernel(arrays, scales)`."""

    count: int = 2
    dtype: str = "float32"

    def __post_init__(self) -> None:
        integer("count", self.count, 1)
        super().__post_init__()

    def call(self, arrays: Sequence[Tensor], scales: Any) -> Any:
        if isinstance(arrays, list) and len(arrays) != self.count:
            raise ValueError(f"arrays must hold {self.count} arrays, not {len(arrays)}")
        return weighted_sum(arrays, scales)

    def example(self) -> tuple[list[Array], list[float]]:
        return [self.example_array(1000) for _ in range(self.count)], [0.5] * self.count
