"""Vectors, and the lowering of what each lane does on its own."""

from __future__ import annotations

import math
from operator import eq, ge, gt, le, lt, ne
from typing import TYPE_CHECKING, Any, SupportsFloat, Union

from jitkern.vector import convert, exponents
from jitkern.vector.dtypes import FLOAT, INTEGER, STORAGE, DType, register_name
from jitkern.vector.ir import Operand, View, vector_kind
from jitkern.vector.mask import Mask
from jitkern.vector.scalar import Int
from jitkern.vector.value import Ordered, Relation, Value, reflected

if TYPE_CHECKING:
    from jitkern.vector.builder import Builder

VecLike = Union["Vec", Int, SupportsFloat]

_SUFFIXES = {"float32": "ps", "float64": "pd", "int32": "d", "int64": "q"}
_FLOAT_PREDICATES: dict[Relation, int] = {eq: 0, lt: 17, le: 18, ne: 4, ge: 29, gt: 30}
_INTEGER_PREDICATES: dict[Relation, int] = {eq: 0, lt: 1, le: 2, ne: 4, ge: 5, gt: 6}
_OPPOSITES: dict[Relation, Relation] = {ne: eq, le: gt, ge: lt}


class Vec(Ordered[Mask]):
    """`lanes` numbers of one `dtype`. A Python number may stand for any operand."""

    def __init__(self, b: Builder, view: View, dtype: str, lanes: int) -> None:
        self.b, self.view, self.dtype, self.lanes = b, view, dtype, lanes
        self.itemsize = STORAGE[dtype][0]
        self.is_float = dtype[0] == "f"
        self.suffix = _SUFFIXES[dtype]  # of mnemonics

    def __repr__(self) -> str:
        return f"Vec({self.dtype} x {self.lanes})"

    def at(self, view: View, dtype: str = "", lanes: int = 0) -> Vec:
        """Return a vector that lives in another register, by default of this dtype and lane count."""
        return Vec(self.b, view, dtype or self.dtype, lanes or self.lanes)

    def coerce(self, other: VecLike) -> Vec:
        """Return `other` as a vector of this dtype and lane count."""
        if not isinstance(other, Vec):
            return self.b.full(other, self.dtype, self.lanes)
        if other.dtype != self.dtype or other.lanes != self.lanes:
            raise TypeError(f"operands must agree in dtype and lanes, not {self} and {other}")
        return other

    def apply(
        self, mnemonic: str, *others: Vec | Operand, dtype: str = "", memory: bool = True, **details: Any
    ) -> Vec:
        """Return the result of a lane-wise instruction whose last vector source may be in memory."""
        view = self.b.emit(
            mnemonic, self.view.kind, self, *others, memory=memory, element=self.itemsize, **details
        )
        return Vec(self.b, view, dtype or self.dtype, self.lanes)

    def _arithmetic(self, name: str, other: VecLike, commutes: bool = False) -> Vec:
        prefix = "v" if self.is_float else "vp"
        return self.apply(prefix + name + self.suffix, self.coerce(other), commutes=commutes)

    def float_suffix(self, operation: str) -> str:
        """Return the suffix for an operation that only floats have."""
        if not self.is_float:
            raise TypeError(f"{operation} needs a float vector, not {self}")
        return self.suffix

    @property
    def _emulated(self) -> bool:
        """AVX2 lacks most int64 instructions."""
        return self.dtype == "int64" and not self.b.avx512

    def __add__(self, other: VecLike) -> Vec:
        return self._arithmetic("add", other, commutes=True)

    def __sub__(self, other: VecLike) -> Vec:
        return self._arithmetic("sub", other)

    def __mul__(self, other: VecLike) -> Vec:
        if not self._emulated:
            return self._arithmetic("mul" if self.is_float else "mull", other, commutes=True)
        y = self.coerce(other)
        cross = self.shift_right_logical(32).apply("vpmuludq", y)
        cross = cross + y.shift_right_logical(32).apply("vpmuludq", self)
        return self.apply("vpmuludq", y) + (cross << 32)

    def __truediv__(self, other: VecLike) -> Vec:
        return self.apply("vdiv" + self.float_suffix("/"), self.coerce(other))

    def __neg__(self) -> Vec:
        return self ^ -0.0 if self.is_float else 0 - self

    def __abs__(self) -> Vec:
        if self.is_float:
            return self & ((1 << 8 * self.itemsize - 1) - 1)
        return self.max(-self) if self._emulated else self.apply("vpabs" + self.suffix)

    def min(self, other: VecLike) -> Vec:
        """Return the smaller in each lane, and `other` where either is NaN."""
        if self._emulated:
            return where(self > other, other, self)
        return self._arithmetic("min" if self.is_float else "mins", other, commutes=not self.is_float)

    def max(self, other: VecLike) -> Vec:
        """Return the larger in each lane, and `other` where either is NaN."""
        if self._emulated:
            return where(self > other, self, other)
        return self._arithmetic("max" if self.is_float else "maxs", other, commutes=not self.is_float)

    def sqrt(self) -> Vec:
        """Return the correctly rounded square root."""
        return self.apply("vsqrt" + self.float_suffix("sqrt"))

    def _round(self, mode: int) -> Vec:
        name = "vrndscale" if self.b.avx512 else "vround"
        return self.apply(name + self.float_suffix("rounding"), mode | 8)  # 8: raise no exception

    def round(self) -> Vec:
        """Round to the nearest whole number, ties to even."""
        return self._round(0)

    def floor(self) -> Vec:
        """Round down."""
        return self._round(1)

    def ceil(self) -> Vec:
        """Round up."""
        return self._round(2)

    def trunc(self) -> Vec:
        """Round towards zero."""
        return self._round(3)

    def reciprocal_estimate(self) -> Vec:
        """Return 1 / x to `b.estimate_bits(dtype)` bits."""
        if self.b.avx512:
            return self.apply("vrcp14" + self.float_suffix("an estimate"))
        return self.apply("vrcpps") if self.dtype == "float32" else 1.0 / self

    def rsqrt_estimate(self) -> Vec:
        """Return 1 / sqrt(x) to `b.estimate_bits(dtype)` bits."""
        if self.b.avx512:
            return self.apply("vrsqrt14" + self.float_suffix("an estimate"))
        return self.apply("vrsqrtps") if self.dtype == "float32" else 1.0 / self.sqrt()

    scalef, exponent, mantissa = exponents.scalef, exponents.exponent, exponents.mantissa
    astype, round_to = convert.astype, convert.round_to

    def _bits(self, other: VecLike) -> Vec:
        """Coerce the operand of a bit operation, where a Python int is a bit pattern."""
        if isinstance(other, int):
            return self.b.full(other, INTEGER[self.itemsize], self.lanes)
        if isinstance(other, Vec) and other.dtype == INTEGER[self.itemsize] and other.lanes == self.lanes:
            return other
        return self.coerce(other)

    def _logic(self, name: str) -> str:
        if self.is_float:
            return "v" + name + self.suffix
        return "vp" + name + (self.suffix if self.b.avx512 else "")

    def __and__(self, other: VecLike) -> Vec:
        return self.apply(self._logic("and"), self._bits(other), commutes=True)

    def __or__(self, other: VecLike) -> Vec:
        return self.apply(self._logic("or"), self._bits(other), commutes=True)

    def __xor__(self, other: VecLike) -> Vec:
        return self.apply(self._logic("xor"), self._bits(other), commutes=True)

    def __invert__(self) -> Vec:
        return self ^ -1

    def and_not(self, other: VecLike) -> Vec:
        """Return `self & ~other`."""
        return self._bits(other).apply(self._logic("andn"), self, dtype=self.dtype)

    def _shift(self, name: str, count: Vec | Int | int) -> Vec:
        suffix = _SUFFIXES[INTEGER[self.itemsize]]
        if isinstance(count, Vec | Int):
            return self.apply(f"{name}v{suffix}", self.as_int().coerce(count))
        return self.at(self.b.emit(name + suffix, self.view.kind, self, int(count), element=self.itemsize))

    def __lshift__(self, count: Vec | Int | int) -> Vec:
        return self._shift("vpsll", count)

    def __rshift__(self, count: Vec | Int | int) -> Vec:
        if self.itemsize == 4 or self.b.avx512:
            return self._shift("vpsra", count)
        sign = (self.as_int() < 0).as_vec(8)
        return (self ^ sign).shift_right_logical(count) ^ sign

    __radd__, __rmul__, __rand__, __ror__, __rxor__ = __add__, __mul__, __and__, __or__, __xor__
    __rsub__, __rtruediv__, __rlshift__ = reflected(__sub__), reflected(__truediv__), reflected(__lshift__)

    def shift_right_logical(self, count: Vec | Int | int) -> Vec:
        """Shift right, bringing in zeros."""
        return self._shift("vpsrl", count)

    def bitcast(self, dtype: DType) -> Vec:
        """Return the same bytes as lanes of another dtype."""
        name = register_name(dtype)
        lanes = self.lanes * self.itemsize // STORAGE[name][0]
        if not lanes:
            raise TypeError(f"{self} is too short to hold one {name}")
        return self.at(self.frozen(), name, lanes)

    def as_int(self) -> Vec:
        """Return the same bits as integers of the same size."""
        return self.bitcast(INTEGER[self.itemsize])

    def as_float(self) -> Vec:
        """Return the same bits as floats of the same size."""
        return self.bitcast(FLOAT[self.itemsize])

    def low(self, lanes: int) -> Vec:
        """Return the first `lanes` lanes."""
        if lanes > self.lanes:
            raise ValueError(f"lanes must be at most {self.lanes}, not {lanes}")
        lanes = self.b.lane_count(self.dtype, lanes)
        return self.at(View(self.frozen().virtual, vector_kind(lanes * self.itemsize)), lanes=lanes)

    def to_int(self) -> Int:
        """Return lane 0; a float is truncated."""
        first = self.low(1)
        if self.is_float:
            mnemonic = "vcvttss2si" if self.itemsize == 4 else "vcvttsd2si"
            return Int(self.b, self.b.emit(mnemonic, "r64", first))
        return Int(self.b, self.b.emit("vmovq", "r64", first.astype("int64")))

    def compare(self, relation: Relation, other: VecLike) -> Mask:
        b, y = self.b, self.coerce(other)
        if self.is_float or b.avx512:
            mnemonic = ("vcmp" if self.is_float else "vpcmp") + self.suffix
            predicate = (_FLOAT_PREDICATES if self.is_float else _INTEGER_PREDICATES)[relation]
            kind = "k" if b.avx512 else self.view.kind
            view = b.emit(mnemonic, kind, self, y, predicate, memory=True, element=self.itemsize)
            mask = Mask(b, view, self.itemsize, self.lanes)
            return mask.trimmed() if b.avx512 else mask
        if relation in _OPPOSITES:
            return ~self.compare(_OPPOSITES[relation], y)
        left, right = (y, self) if relation is lt else (self, y)
        flags = left.apply(("vpcmpeq" if relation is eq else "vpcmpgt") + self.suffix, right)
        return Mask(b, flags.view, self.itemsize, self.lanes)

    def is_nan(self) -> Mask:
        """Return the lanes that hold NaN."""
        return self != self


def _alike(*operands: VecLike) -> list[Vec]:
    """Return the operands as vectors like the first that is one."""
    for operand in operands:
        if isinstance(operand, Vec):
            return [operand.coerce(each) for each in operands]
    raise TypeError("at least one operand must be a Vec")


def _fused(name: str, x: VecLike, y: VecLike, z: VecLike) -> Vec:
    addend, left, right = _alike(z, x, y)
    if name == "vfmadd" and not addend.is_float:
        return left * right + addend
    return addend.apply(name + "{}" + addend.float_suffix(name), left, right, form="fma", commutes=True)


def fma(x: VecLike, y: VecLike, z: VecLike) -> Vec:
    """Return `x * y + z`, rounded once."""
    return _fused("vfmadd", x, y, z)


def fms(x: VecLike, y: VecLike, z: VecLike) -> Vec:
    """Return `x * y - z`, rounded once."""
    return _fused("vfmsub", x, y, z)


def fnma(x: VecLike, y: VecLike, z: VecLike) -> Vec:
    """Return `z - x * y`, rounded once."""
    return _fused("vfnmadd", x, y, z)


def fnms(x: VecLike, y: VecLike, z: VecLike) -> Vec:
    """Return `-x * y - z`, rounded once."""
    return _fused("vfnmsub", x, y, z)


def where(mask: Mask, x: VecLike, y: VecLike) -> Vec:
    """Return `x` in the lanes of `mask` and `y` in the others. Two numbers give floats."""
    if not isinstance(x, Vec) and not isinstance(y, Vec):
        x = mask.b.full(x, FLOAT[mask.itemsize], mask.lanes)
    return mask.choose(*_alike(x, y))


def raw_min(x: VecLike, y: VecLike) -> Vec:
    """Return the smaller in each lane, and `y` where either is NaN."""
    return Vec.min(*_alike(x, y))


def raw_max(x: VecLike, y: VecLike) -> Vec:
    """Return the larger in each lane, and `y` where either is NaN."""
    return Vec.max(*_alike(x, y))


def _propagating(x: VecLike, y: VecLike, largest: bool) -> Vec:
    first, second = _alike(y, x) if isinstance(x, Vec) else _alike(x, y)
    extreme = first.max(second) if largest else first.min(second)
    numbers = [each for each in (x, y) if not isinstance(each, Value)]
    if not first.is_float or (numbers and not math.isnan(numbers[0])):
        return extreme  # only `second` can be NaN, and the instruction passes that on
    return where(first == first, extreme, first)


def minimum(x: VecLike, y: VecLike) -> Vec:
    """Return the smaller in each lane, and NaN where either is."""
    return _propagating(x, y, largest=False)


def maximum(x: VecLike, y: VecLike) -> Vec:
    """Return the larger in each lane, and NaN where either is."""
    return _propagating(x, y, largest=True)
