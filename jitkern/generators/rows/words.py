"""Simple maps and extremes of bools and small integers, with several elements in each 32-bit lane."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from jitkern.generators.formula import Formula, Input, Literal, Term
from jitkern.generators.rows.operands import STILL, UNIT, Operand
from jitkern.generators.rows.phases import Phase
from jitkern.vector import Builder, Int, Vec, halves, permute, where
from jitkern.vector.convert import unpack

_SIZES = {"bool": 1, "uint8": 1, "int8": 1, "uint16": 2, "int16": 2}


class _Type(NamedTuple):
    """Arithmetic on vectors whose lanes are full of one dtype."""

    b: Builder
    dtype: str
    size: int  # in bytes; beside 16-bit integers, bools are as wide

    def full(self, value: int | Vec) -> Vec:
        """Return the low bits of a number, or of each lane, in every element."""
        low, ones = (0xFF, 0x01010101) if self.size == 1 else (0xFFFF, 0x00010001)
        if isinstance(value, int):
            return self.b.full((value & low) * ones, "int32")
        return self.b.derived(value, low, lambda: (value & low) * ones)

    def do(self, name: str, *operands: Vec) -> Vec:
        """Emit the instruction for "add", "sub", "min", "max" or the signed, saturating "subs"."""
        sign = "" if name in ("add", "sub", "subs") else "s" if self.dtype[0] == "i" else "u"
        return self.b.raw(f"vp{name}{sign}{'bw'[self.size - 1]}", *operands, like=operands[0])

    def truth(self, x: Vec) -> Vec:
        """Return 1 for each element that is not 0."""
        return self._replace(dtype="bool").do("min", x, self.full(1))

    def multiply(self, x: Vec, y: Vec) -> Vec:
        """Return the low bits of each product. Bytes have no instruction, so even and odd ones take turns."""
        even = self.b.raw("vpmullw", x, y, like=x)
        if self.size == 2:
            return even
        odd = self.b.raw("vpmullw", x.shift_right_logical(8) & 0x00FF00FF, y & 0xFF00FF00, like=x)
        return (even & 0x00FF00FF) | odd

    def floor_divide(self, x: Vec, y: Vec) -> Vec:
        """Return x // y, for one divisor in all elements. Signs are handled as in `math.signed_quotient`."""
        b, spare = self.b, 32 - 8 * self.size
        if self.dtype[0] == "u":
            return self._quotient(x, b.derived(y, self.dtype, lambda: y.shift_right_logical(spare)))
        sign, least = b.derived(y, "sign", lambda: (y >> 31, (y != 0).as_vec(4)))
        flipped = x ^ sign
        negative = self.do("max", self.do("min", self.do("subs", flipped, sign), self.full(0)), least)
        magnitude = b.derived(y, self.dtype, lambda: abs(y >> spare))
        return self._quotient(self.do("sub", flipped, sign) ^ negative, magnitude) ^ negative

    def _quotient(self, x: Vec, divisor: Vec) -> Vec:
        """Divide unsigned elements by the number that each lane holds, through its inverse."""
        b, words = self.b, _Type(self.b, "uint16", 2)
        inverse = words.full(
            b.derived(divisor, "inverse", lambda: (65535 / divisor.astype("float32")).astype("int32"))
        )
        if self.size == 1:  # for bytes, one more makes up for what the inverse lacks
            halves = x & 0x00FF00FF, x.shift_right_logical(8) & 0x00FF00FF
            even, odd = (b.raw("vpmulhuw", half + 0x00010001, inverse, like=x) for half in halves)
            return even | odd << 8
        estimate = b.raw("vpmulhuw", x, inverse, like=x)  # too low by at most 1
        rest = words.do("sub", x, words.multiply(estimate, words.full(divisor)))
        limit = words.full(b.derived(divisor, "limit", lambda: divisor - 1))
        return words.do("add", estimate, words.truth(b.raw("vpsubusw", rest, limit, like=x)))

    def sign(self, x: Vec) -> Vec:
        """Return -1, 0 or 1."""
        return self.do("min", self.do("max", x, self.full(-1)) if self.dtype[0] == "i" else x, self.full(1))


# By the names of the operations, each as a function of its last operand's `_Type` and the operands.
_BY_NAMES: dict[str, Callable[..., Vec]] = {
    "add": lambda t, x, y: t.do("add", x, y),
    "subtract": lambda t, x, y: t.do("sub", x, y),
    "multiply": _Type.multiply,
    "short floor_divide": _Type.floor_divide,
    "square": lambda t, x: t.multiply(x, x),
    "sign": _Type.sign,
    "negative": lambda t, x: t.do("sub", t.full(0), x),
    "abs": lambda t, x: t.do("max", x, t.do("sub", t.full(0), x)) if t.dtype[0] == "i" else x,
    "minimum,fmin,clip above": lambda t, x, y: t.do("min", x, y),
    "maximum,fmax,clip below": lambda t, x, y: t.do("max", x, y),
    "bitwise_and,logical_and": lambda t, x, y: x & y,
    "bitwise_or,logical_or": lambda t, x, y: x | y,
    "bitwise_xor,logical_xor": lambda t, x, y: x ^ y,
    "invert,logical_not": lambda t, x: x ^ t.full(1 if t.dtype == "bool" else -1),
    "not_equal": lambda t, x, y: t.truth(x ^ y),
    "equal": lambda t, x, y: t.truth(x ^ y) ^ t.full(1),
    "less": lambda t, x, y: t.truth(t.do("max", x, y) ^ x),
    "greater": lambda t, x, y: t.truth(t.do("max", x, y) ^ y),
    "less_equal": lambda t, x, y: t.truth(t.do("max", x, y) ^ y) ^ t.full(1),
    "greater_equal": lambda t, x, y: t.truth(t.do("max", x, y) ^ x) ^ t.full(1),
    "where": lambda t, chosen, x, y: y ^ ((x ^ y) & t.do("sub", t.full(0), chosen)),
    "copy": lambda t, x: x,
}
_OPERATIONS = {name: function for names, function in _BY_NAMES.items() for name in names.split(",")}


def word_size(phase: Phase, operands: Sequence[Operand], axis: int) -> int:
    """Return the bytes of each element of a map that `evaluate_words` can do along an axis; or else 0."""
    if any(port.carried or port.fold or port.dtype != "int32" for port in phase.sources + phase.targets):
        return 0
    inputs = [operands[port.place] for port in phase.loads if operands[port.place].steps[axis] != STILL]
    arrays = inputs + [operands[port.place] for port in phase.stores]
    terms = [term for term in phase.formula.terms if isinstance(term, Term) and not _wraps(term)]
    dtypes = [*(x.dtype for x in arrays), *(dtype for term in terms for dtype in term.dtypes)]
    sizes = {_SIZES.get(dtype, 0) for dtype in dtypes if dtype != "bool"}
    if not sizes or any(x.dtype == "bool" for x in inputs):
        sizes.add(1)
    is_simple = all(term.operation.name in _OPERATIONS for term in terms)
    for term in (term for term in terms if term.operation.name == "short floor_divide"):
        divisor = phase.formula.terms[term.operands[1]]
        is_still = (
            isinstance(divisor, Input)
            and operands[phase.sources[divisor.position].place].steps[axis] == STILL
        )
        is_simple &= is_still or isinstance(divisor, Literal)
    return sizes.pop() if len(sizes) == 1 and is_simple and all(x.steps[axis] == UNIT for x in arrays) else 0


def sought_extreme(phase: Phase, operands: Sequence[Operand]) -> str:
    """Return "min" or "max" if a phase only seeks that, or its position, among adjacent small elements."""
    first, *terms = phase.formula.terms
    if first != Input(0) or len(phase.sources) != 1 or len(phase.targets) != 1:
        return ""
    (port,), (target,) = phase.sources, phase.targets
    if port.carried or port.place >= len(operands) or {port.dtype, target.dtype} != {"int32"}:
        return ""
    dtype = operands[port.place].dtype
    if dtype not in _SIZES or operands[port.place].steps[-1] != UNIT:
        return ""
    if not terms:
        return {"min": "min", "max": "max", "argmax": "max"}.get(target.fold, "")
    return "min" if target.fold == "argmax" and _inverts(phase.formula, dtype) else ""


def _inverts(formula: Formula, dtype: str) -> bool:
    """Tell whether a formula is `~x` in the dtype of its input, which reverses the order of all values."""
    terms = formula.terms[1:]
    names = [term.operation.name if isinstance(term, Term) else "" for term in terms]
    name = "logical_not" if dtype == "bool" and "logical_not" in names else "invert"
    if names not in ([name], [name, f"wrap to {dtype}"]):
        return False
    is_own_dtype = isinstance(terms[0], Term) and terms[0].dtypes == (dtype,)
    return is_own_dtype and formula.results == (len(terms),)


def extremes(b: Builder, fold: str, address: Int, dtype: str, count: int, lanes: int) -> Vec:
    """Fold `count` elements, which fill whole vectors, until `lanes` are left. Only those are widened."""
    kind = _Type(b, dtype, _SIZES[dtype])
    vectors = [b.load(address + i, "int32") for i in range(0, count * kind.size, b.isa.vector_bytes)]
    x = reduce(partial(kind.do, fold), vectors)
    while 4 * x.lanes > lanes * kind.size:
        x = kind.do(fold, *halves(x))
    return unpack(b, x.view, dtype, lanes)


def _wraps(term: Term) -> bool:
    return term.operation.name.startswith("wrap to")


def as_bytes(low: Vec, high: Vec) -> Vec:
    """Return two vectors of 16-bit bools as one of bytes."""
    packed = low.b.raw("vpackuswb", low, high, like=low).bitcast("int64")  # takes 8 from each in turn
    return permute(packed, [*range(0, packed.lanes, 2), *range(1, packed.lanes, 2)]).bitcast("int32")


def evaluate_words(
    b: Builder, formula: Formula, inputs: Sequence[Vec], dtypes: Sequence[str], size: int
) -> list[Vec]:
    """Emit a formula on vectors that hold `dtypes` as memory does. The dtype of a single number is ""."""
    values: list[Any] = []
    numbers: set[int] = set()  # the values that are not yet spread over the elements

    def operand(index: int, kind: _Type) -> Vec:
        x = values[index]
        if index in numbers and kind.dtype == "bool":
            x = where(x != 0, b.full(1, "int32"), 0) if isinstance(x, Vec) else bool(x)
        x = kind.full(x) if index in numbers else x
        return kind.truth(x) if kind.dtype == "bool" else x

    for term in formula.terms:
        if isinstance(term, Literal) or (isinstance(term, Input) and not dtypes[term.position]):
            numbers.add(len(values))
        if isinstance(term, Literal):
            values.append(term.value)
        elif isinstance(term, Input):
            x = inputs[term.position]
            values.append(_Type(b, "bool", size).truth(x) if dtypes[term.position] == "bool" else x)
        elif _wraps(term):
            values.append(values[term.operands[0]])
        else:
            kinds = [_Type(b, dtype, size) for dtype in term.dtypes]
            values.append(_OPERATIONS[term.operation.name](kinds[-1], *map(operand, term.operands, kinds)))
    return [operand(index, _Type(b, "uint8", size)) for index in formula.results]
