"""Dot products of the narrow numbers packed in 32-bit lanes."""

from __future__ import annotations

from jitkern.vector.vec import Vec, fma


def _check(total: Vec, dtype: str, x: Vec, y: Vec) -> None:
    if total.dtype != dtype or any(each.itemsize != 4 or each.lanes != total.lanes for each in (x, y)):
        raise TypeError(
            f"need a {dtype} total and two vectors of as many 32-bit lanes, not {total}, {x}, {y}"
        )


def _bfloat16_halves(x: Vec) -> tuple[Vec, Vec]:
    key = ("bfloat16 halves", x.lanes)
    return x.b.derived(x, key, lambda: ((x << 16).as_float(), (x & 0xFFFF0000).as_float()))


def dot_bfloat16(total: Vec, x: Vec, y: Vec) -> Vec:
    """Add to each float32 lane the products of the two bfloat16 numbers in that lane of `x` and `y`.

    Where the processor has the instruction, subnormals count as zero.
    """
    _check(total, "float32", x, y)
    if total.b.isa.bf16:
        return total.apply("vdpbf16ps", x, y, form="tied", commutes=True)
    (x_even, x_odd), (y_even, y_odd) = _bfloat16_halves(x), _bfloat16_halves(y)
    return fma(x_even, y_even, fma(x_odd, y_odd, total))


def _bytes_as_words(x: Vec, signed: bool) -> tuple[Vec, Vec]:
    """Return the even bytes, and the odd ones, widened to 16 bits."""

    def shifted(mnemonic: str, value: Vec) -> Vec:
        return value.at(x.b.emit(mnemonic, x.view.kind, value, 8), "int32")

    def widen() -> tuple[Vec, Vec]:
        if signed:
            return shifted("vpsraw", shifted("vpsllw", x)), shifted("vpsraw", x)
        return x.as_int() & 0x00FF00FF, shifted("vpsrlw", x)

    return x.b.derived(x, ("words", signed, x.lanes), widen)


def dot_bytes(total: Vec, unsigned: Vec, signed: Vec) -> Vec:
    """Add to each int32 lane the exact products of the four uint8 and four int8 numbers in that lane."""
    _check(total, "int32", unsigned, signed)
    if total.b.isa.vnni:
        return total.apply("vpdpbusd", unsigned, signed, form="tied")
    for x, y in zip(_bytes_as_words(unsigned, False), _bytes_as_words(signed, True), strict=True):
        total = dot_words(total, x, y)
    return total


def dot_words(total: Vec, x: Vec, y: Vec) -> Vec:
    """Add to each int32 lane the products of the two int16 numbers in that lane of `x` and `y`."""
    _check(total, "int32", x, y)
    return total + total.at(total.b.emit("vpmaddwd", total.view.kind, x, y, memory=True, commutes=True))
