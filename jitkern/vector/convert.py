"""Conversions between the dtypes of registers, and to and from the narrow dtypes of memory."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jitkern.vector.dtypes import STORAGE, DType, register_name
from jitkern.vector.ir import KIND_BYTES, View, vector_kind

if TYPE_CHECKING:
    from jitkern.vector.builder import Builder
    from jitkern.vector.vec import Vec

_NAMES = {"float32": "ps", "float64": "pd", "int32": "dq", "int64": "qq"}
RANGES = {"int8": (-128, 127), "uint8": (0, 255), "int16": (-32768, 32767), "uint16": (0, 65535)}
_EXTENSIONS = {"int8": "vpmovsxbd", "int16": "vpmovsxwd", "float16": "vcvtph2ps"}
_EXTENSIONS |= {"uint8": "vpmovzxbd", "bool": "vpmovzxbd", "uint16": "vpmovzxwd", "bfloat16": "vpmovzxwd"}


def astype(x: Vec, dtype: DType) -> Vec:
    """Convert each lane as C does: floats are truncated to integers, and nothing saturates."""
    return _convert(x, register_name(dtype), truncate=True)


def round_to(x: Vec, dtype: DType) -> Vec:
    """Convert each lane to the nearest value of `dtype`, ties to even, without saturating."""
    return _convert(x, register_name(dtype), truncate=False)


def _convert(x: Vec, dtype: str, truncate: bool) -> Vec:
    b, to_float = x.b, dtype[0] == "f"
    b.lane_count(dtype, x.lanes)
    if dtype == x.dtype:
        return x.at(x.frozen())
    if not x.is_float and not to_float:
        return _resize(x, "vpmovsxdq", dtype) if dtype == "int64" else _low_halves(x)
    if not b.avx512 and x.dtype == "int64":
        # Two roundings would not give the nearest float32, unless the first keeps a trace of lost bits.
        exact = (abs(x).shift_right_logical(53) == 0).choose(x, _round_to_odd(x, 11))
        return _int64_to_float64(x if dtype == "float64" else exact).astype(dtype)
    if not b.avx512 and dtype == "int64":
        return _whole_to_int64((x.trunc() if truncate else x.round()).astype("float64"))
    prefix = "vcvtt" if truncate and not to_float else "vcvt"
    return _resize(x, f"{prefix}{_NAMES[x.dtype]}2{_NAMES[dtype]}", dtype)


def _resize(x: Vec, mnemonic: str, dtype: str) -> Vec:
    """Apply a conversion whose result may be wider or narrower than its source."""
    size = STORAGE[dtype][0]
    if size == x.itemsize:
        return x.apply(mnemonic, dtype=dtype)
    kind = vector_kind(size * x.lanes)
    view = x.b.emit(mnemonic, kind, x, memory=size > x.itemsize, memory_size=KIND_BYTES[kind] // 2)
    return x.at(view, dtype)


def _low_halves(x: Vec) -> Vec:
    if x.b.avx512:
        return _resize(x, "vpmovqd", "int32")
    low = View(x.view.virtual, "xmm")
    high = upper_half(x.b, x.view) if x.view.kind == "ymm" else low
    return x.at(x.b.emit("vshufps", "xmm", low, high, 0x88), "int32")


def upper_half(b: Builder, view: View) -> View:
    """Return the upper half of a 32-byte or 64-byte register."""
    if view.kind == "zmm":
        return b.emit("vextractf64x4", "ymm", view, 1)
    return b.emit("vextractf32x4" if b.avx512 else "vextractf128", "xmm", view, 1)


def _round_to_odd(x: Vec, bits: int) -> Vec:
    """Clear the low `bits` bits of integers, setting the next one if any of them was set."""
    low = (1 << bits) - 1
    return (x | ((x & low) + low)) & ~low


def _int64_to_float64(x: Vec) -> Vec:
    """Plant each half in the fraction of a float; their sum is the only rounding."""
    high = (x.shift_right_logical(32) ^ 2**31).as_float() | 2.0**84
    low = (x & (2**32 - 1)).as_float() | 2.0**52
    return (high - (2.0**84 + 2.0**63 + 2.0**52)) + low


def _whole_to_int64(x: Vec) -> Vec:
    high = (x * 2.0**-32).floor()
    low = x - high * 2.0**32
    return ((high + 1.5 * 2**52) << 32 | (low + 2.0**52) & (2**32 - 1)).as_int()


def saturate(x: Vec, storage: str) -> Vec:
    """Return the nearest values that an integer dtype holds (0 for NaN), in int32 or int64 lanes."""
    size, dtype = STORAGE[storage]
    low, high = RANGES.get(storage, (-(2 ** (8 * size - 1)), 2 ** (8 * size - 1) - 1))
    if not x.is_float:
        return (x if x.itemsize <= size else x.max(low).min(high)).astype(dtype)
    if low < 0:
        x = (x == x).choose(x, x.coerce(0))
    x = x.max(low)  # where `low` is 0, this is what turns NaN into 0
    if size < x.itemsize:
        return x.min(high).round_to(dtype)
    rounded = x.round_to(dtype)  # `high` itself is no float
    return (x >= high + 1).choose(rounded.coerce(high), rounded)


def unpack(b: Builder, packed: View, storage: str, lanes: int) -> Vec:
    """Return the vector for a register that holds elements as memory does."""
    size, dtype = STORAGE[storage]
    if size >= 4:
        return b.vec(packed, dtype, lanes)
    kind = vector_kind(4 * lanes)
    view = b.emit(_EXTENSIONS[storage], kind, packed, memory=True, memory_size=KIND_BYTES[kind] * size // 4)
    x = b.vec(view, dtype, lanes)
    if storage == "bool":
        return x.min(1)  # any byte but 0 is true
    return x << 16 if storage == "bfloat16" else x


def pack(x: Vec, storage: str) -> View:
    """Return a register whose low bytes are `x` as memory holds it, rounded to nearest even and saturated."""
    size, dtype = STORAGE[storage]
    if storage == "bool":
        return _narrow((x != 0).as_vec(4) & 1, "uint8")
    if dtype[0] == "i":
        if size < 4 and x.dtype == "int32":
            return _narrow(x.max(0) if storage[0] == "u" and x.b.avx512 else x, storage)
        whole = saturate(x, storage)
        return whole.view if size >= 4 else _narrow(whole, storage)
    if size >= 4:
        return x.view if x.dtype == dtype else x.astype(dtype).view
    single = x if x.dtype == "float32" else to_float32_for_narrowing(x, storage)
    if storage == "float16":
        return x.b.emit("vcvtps2ph", vector_kind(2 * x.lanes), single, 0)
    return _to_bfloat16(single)


def _to_bfloat16(x: Vec) -> View:
    b, bits, kind = x.b, x.as_int(), vector_kind(2 * x.lanes)
    if not (b.isa.bf16 and b.avx512):
        rounded = bits + 0x7FFF + (bits.shift_right_logical(16) & 1)
        return _narrow(x.is_nan().choose(bits | 0x400000, rounded).shift_right_logical(16), "uint16")
    # The instruction would flush subnormals, so they borrow an exponent of 1 on the way.
    subnormal = b.raw("vptestnmd", bits, bits.coerce(0x7F800000), like=b.mask([True] * x.lanes, "int32"))
    words = b.emit("vcvtneps2bf16", kind, subnormal.choose(bits | 0x800000, bits))
    borrowed = b.fetched(kind, b"\x80\x00" * (KIND_BYTES[kind] // 2))
    return b.emit("vpsubw", kind, words, words, borrowed, form="tied", mask=subnormal.view)


def to_float32_for_narrowing(x: Vec, storage: str) -> Vec:
    """Convert to float32 such that rounding on to a 16-bit `storage` gives what a single rounding would."""
    if storage == "float16" and not x.is_float:  # it overflows long before float32 rounds
        return x.astype("float32")
    if storage == "float16" and not x.b.avx512:
        # Of the low word, only whether it is 0 matters. This makes it 0 or +-2**30, which float32 keeps.
        words = x.bitcast("int32")
        trace = words.coerce(2**30).apply("vpsignd", words)
        return x.at(words.apply("vpblendd", trace, 0x55).view).astype("float32")
    if x.dtype == "int32" and x.lanes > x.b.lanes("float64"):
        return (abs(x).shift_right_logical(24) == 0).choose(x, _round_to_odd(x, 8)).astype("float32")
    if x.dtype == "int64":
        x = (abs(x).shift_right_logical(53) == 0).choose(x, _round_to_odd(x, 11))
    return _round_to_odd(x.astype("float64").as_int(), 39).as_float().astype("float32")


def _narrow(x: Vec, storage: str) -> View:
    """Pack int32 lanes, and saturate them. For unsigned dtypes on AVX-512, none may be negative."""
    b, size, signed = x.b, STORAGE[storage][0], storage[0] == "i"
    if b.avx512:
        mnemonic = ("vpmovsd" if signed else "vpmovusd") + ("b" if size == 1 else "w")
        return b.emit(mnemonic, vector_kind(size * x.lanes), x)
    low = View(x.view.virtual, "xmm")
    high = upper_half(b, x.view) if x.view.kind == "ymm" else low
    words = b.emit("vpackusdw" if storage == "uint16" else "vpackssdw", "xmm", low, high)
    return words if size == 2 else b.emit("vpacksswb" if signed else "vpackuswb", "xmm", words, words)
