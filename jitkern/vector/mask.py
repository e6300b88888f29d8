"""One truth value per lane: a mask register on AVX-512, a vector of all-ones lanes on AVX2."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jitkern.vector.dtypes import INTEGER
from jitkern.vector.ir import View
from jitkern.vector.scalar import Condition, Int, Test
from jitkern.vector.value import Value

if TYPE_CHECKING:
    from jitkern.vector.builder import Builder
    from jitkern.vector.vec import Vec


class Mask(Value):
    """A choice of lanes. It serves vectors of any dtype that have as many lanes.

    A mask register has no bits past the last lane. A vector shorter than its register may.
    """

    def __init__(self, b: Builder, view: View, itemsize: int, lanes: int) -> None:
        self.b, self.view, self.itemsize, self.lanes = b, view, itemsize, lanes

    def coerce(self, other: Mask | bool) -> Mask:
        """Return `other` as a mask for this element width."""
        if not isinstance(other, Mask):
            return self.b.mask([bool(other)] * self.lanes, INTEGER[self.itemsize])
        return other.matching(self.itemsize, self.lanes)

    def matching(self, itemsize: int, lanes: int) -> Mask:
        """Return this mask for vectors of `lanes` elements of `itemsize` bytes."""
        if lanes != self.lanes:
            raise TypeError(f"a mask of {self.lanes} lanes cannot serve {lanes}")
        if self.b.avx512 or itemsize == self.itemsize:
            return Mask(self.b, self.view, itemsize, lanes)
        view = self.b.derived(self, (self.itemsize, itemsize, lanes), lambda: self.as_vec(itemsize).view)
        return Mask(self.b, view, itemsize, lanes)

    def as_vec(self, itemsize: int) -> Vec:
        """Return integers of `itemsize` bytes: -1 in the chosen lanes, and 0 in the others."""
        b, dtype = self.b, INTEGER[itemsize]
        if b.avx512:
            return self.choose(b.full(-1, dtype, self.lanes), b.zeros(dtype, self.lanes))
        return b.vec(self.view, INTEGER[self.itemsize], self.lanes).astype(dtype)

    def trimmed(self) -> Mask:
        """Clear what lies past the last lane of a vector that is shorter than its register."""
        return self & True if self.lanes * self.itemsize < 16 else self

    def _logic(self, name: str, other: Mask | bool) -> Mask:
        b, y = self.b, self.coerce(other)
        if b.avx512:
            view = b.emit(f"k{name}w", "k", self, y)
        else:
            view = b.emit(f"v{name}ps", self.view.kind, self, y, memory=True, commutes=True)
        return Mask(b, view, self.itemsize, self.lanes)

    def __and__(self, other: Mask | bool) -> Mask:
        return self._logic("and", other)

    def __or__(self, other: Mask | bool) -> Mask:
        return self._logic("or", other)

    def __xor__(self, other: Mask | bool) -> Mask:
        return self._logic("xor", other)

    def __invert__(self) -> Mask:
        return self ^ True

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def choose(self, x: Vec, y: Vec) -> Vec:
        """Return `x` in the chosen lanes and `y` in the others."""
        b, kind, mask = self.b, x.view.kind, self.matching(x.itemsize, x.lanes)
        suffix = "ps" if x.itemsize == 4 else "pd"
        if b.avx512:
            if _is_zero(y):
                return x.apply("vmovu" + suffix, form="blend", mask=mask.view, zero=True, memory=False)
            return y.apply("vblendm" + suffix, x, form="blend", mask=mask.view)
        if _is_zero(y):
            return x.apply("vandps", mask.view, commutes=True)
        if _is_zero(x):
            return x.at(b.emit("vandnps", kind, mask, y, memory=True))
        view = b.emit("vblendv" + suffix, kind, y, x, mask)
        b.code[-1].memory = 1
        return x.at(view)

    def bits(self) -> Int:
        """Return an integer whose bit i tells whether lane i is chosen."""
        if self.b.avx512:
            return Int(self.b, self.b.emit("kmovw", "r64", self, writes="r32"))
        mnemonic = "vmovmskps" if self.itemsize == 4 else "vmovmskpd"
        return Int(self.b, self.b.emit(mnemonic, "r64", self.trimmed(), writes="r32"))

    def any(self) -> Condition:
        """Test whether some lane is chosen."""
        if self.b.avx512:
            view = self.frozen()
            return Test(self.b, "kortestw", view, view, "ne")
        return self.bits() != 0

    def all(self) -> Condition:
        """Test whether every lane is chosen."""
        return self.bits() == (1 << self.lanes) - 1


def _is_zero(x: Vec) -> bool:
    origin = x.view.virtual.origin
    return isinstance(origin, bytes) and not any(origin)
