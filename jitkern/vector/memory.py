"""Loads and stores, with conversion on the way and tails that touch nothing past their end."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jitkern.vector.convert import pack, unpack, upper_half
from jitkern.vector.dtypes import INTEGER, STORAGE, DType, dtype_name, register_name, storage_name
from jitkern.vector.ir import KIND_BYTES, Address, View, vector_kind
from jitkern.vector.lanes import halves, interleave, pack_four
from jitkern.vector.mask import Mask
from jitkern.vector.scalar import Int, IntLike, known
from jitkern.vector.value import Value
from jitkern.vector.vec import Vec, VecLike, where

if TYPE_CHECKING:
    from jitkern.vector.builder import Builder

_LETTERS = {1: "b", 2: "w", 4: "d", 8: "q"}
_PLAIN_MOVES = {4: "vmovss", 8: "vmovsd", 16: "vmovups", 32: "vmovups", 64: "vmovups"}
_MASKED_MOVES = {1: "vmovdqu8", 2: "vmovdqu16", 4: "vmovups", 8: "vmovupd"}
_INT_SIZES = {"int8": 1, "uint8": 1, "bool": 1, "int16": 2, "uint16": 2, "int32": 4, "uint32": 4, "int64": 8}


def memory(b: Builder, address: Int, size: int, offset: int = 0) -> Address:
    """Return the operand for `size` bytes at an address."""
    return Address(size, b.int(address).view, offset)


def _int_size(storage: DType) -> int:
    if dtype_name(storage) not in _INT_SIZES:
        raise TypeError(f"storage must be one of {', '.join(_INT_SIZES)}, not {storage}")
    return _INT_SIZES[dtype_name(storage)]


def load_int(b: Builder, address: Int, storage: DType = "int64") -> Int:
    """Read an integer of 1 to 8 bytes."""
    size, signed = _int_size(storage), dtype_name(storage)[0] == "i"
    source = memory(b, address, size)
    if size == 8:
        return Int(b, b.emit("mov", "r64", source, form="load"))
    if signed:
        return Int(b, b.emit("movsxd" if size == 4 else "movsx", "r64", source))
    return Int(b, b.emit("mov" if size == 4 else "movzx", "r64", source, writes="r32"))


def store_int(b: Builder, address: Int, value: IntLike, storage: DType = "int64") -> None:
    """Write the low 1 to 8 bytes of an integer."""
    size = _int_size(storage)
    b.effect("mov", memory(b, address, size), View(b.int(value).view.virtual, f"r{8 * size}"))


def prefetch(b: Builder, address: Int, level: int = 1) -> None:
    """Start fetching the line at an address into cache level 1, 2 or 3. No address faults."""
    b.effect(f"prefetcht{level - 1}", memory(b, address, 0))


def fence(b: Builder) -> None:
    """Make streaming stores visible to other threads."""
    b.effect("sfence")


def copy_bytes(b: Builder, target: Int, source: Int, count: IntLike) -> None:
    """Copy between ranges that do not overlap. It starts slowly, but need not fetch the target's lines."""
    b.effect("rep movsb", target, source, b.int(count), form="string")


def _resolve(b: Builder, storage: DType, dtype: DType | None, lanes: int | None) -> tuple[str, str, int]:
    """Return the storage, dtype and lane count of a load, with their defaults."""
    stored = storage_name(storage)
    natural = STORAGE[stored][1]
    wanted = natural if dtype is None else register_name(dtype)
    return stored, wanted, b.lane_count(natural if STORAGE[natural][0] == 8 else wanted, lanes)


def _limit(b: Builder, count: IntLike | None, mask: Mask | None, dtype: str, lanes: int) -> int | Mask:
    """Return the lanes that an access touches: so many from the first, or those of a mask."""
    if mask is not None:
        return mask if count is None else mask & b.first(count, dtype, lanes)
    if count is None:
        return lanes
    number = known(count)
    return b.first(count, dtype, lanes) if number is None else max(0, min(number, lanes))


def load(
    b: Builder,
    address: Int,
    storage: DType,
    dtype: DType | None = None,
    *,
    lanes: int | None = None,
    count: IntLike | None = None,
    mask: Mask | None = None,
    fill: VecLike = 0,
) -> Vec:
    """Read consecutive elements of `storage` and convert them to `dtype`.

    With `count` or `mask`, the memory of other lanes is not touched, and they hold `fill`.
    """
    stored, wanted, lanes = _resolve(b, storage, dtype, lanes)
    size, natural = STORAGE[stored]
    limit = _limit(b, count, mask, natural, lanes)
    x = unpack(b, _read(b, address, size, lanes, limit), stored, lanes).astype(wanted)
    zero_fill = not isinstance(fill, Value) and fill == 0 and math.copysign(1, fill) > 0
    if zero_fill or (isinstance(limit, int) and limit == lanes):
        return x
    return where(limit if isinstance(limit, Mask) else b.first(limit, wanted, lanes), x, fill)


def _pieces(size: int) -> list[tuple[int, int]]:
    """Split fewer than 16 bytes into (offset, size) pieces, the largest first."""
    return [(size & -2 * piece, piece) for piece in (8, 4, 2, 1) if size & piece]


def _read(b: Builder, address: Int, size: int, lanes: int, limit: int | Mask) -> View:
    """Read elements of `size` bytes side by side, with zeros for those outside `limit`."""
    kind = vector_kind(size * lanes)
    zeros = b.fetched(kind, bytes(KIND_BYTES[kind]))
    if isinstance(limit, int):
        total = size * limit
        if total in _PLAIN_MOVES:
            source = memory(b, address, total)
            return b.emit(_PLAIN_MOVES[total], kind, source, form="load", writes=vector_kind(total))
        if total == 0 or (size < 4 and not b.avx512):
            packed = zeros
            for offset, piece in _pieces(total):
                source = memory(b, address, piece, offset)
                packed = b.emit("vpinsr" + _LETTERS[piece], kind, packed, source, offset // piece)
            return packed
        limit = b.first(limit, INTEGER[max(size, 4)], lanes)
    whole = memory(b, address, KIND_BYTES[kind])
    if b.avx512:
        return b.emit(_MASKED_MOVES[size], kind, whole, mask=limit.matching(size, lanes).view, zero=True)
    if size >= 4:
        return b.emit("vmaskmovps", kind, limit.matching(size, lanes).trimmed(), whole)
    gathered, chosen = b.var(b.vec(zeros, "int32", 4)), limit.matching(limit.itemsize, lanes).bits()
    with b.if_(chosen == 2**lanes - 1):
        gathered.set(gathered.at(_read(b, address, size, lanes, lanes)))
    with b.else_():
        for lane in range(lanes):
            with b.if_(chosen.has_bit(lane)):
                source = memory(b, address, size, lane * size)
                gathered.set(gathered.at(b.emit("vpinsr" + _LETTERS[size], kind, gathered, source, lane)))
    return gathered.view


def store(
    b: Builder,
    address: Int,
    x: Vec,
    storage: DType | None = None,
    *,
    count: IntLike | None = None,
    mask: Mask | None = None,
    stream: bool = False,
) -> None:
    """Write consecutive elements of `storage`, rounding to nearest even and saturating.

    With `count` or `mask`, the memory of other lanes is not touched. `stream` sends whole vectors past
    the cache: the address must be a multiple of the bytes written, and `b.fence()` must follow.
    """
    stored = x.dtype if storage is None else storage_name(storage)
    size, natural = STORAGE[stored]
    limit = _limit(b, count, mask, natural, x.lanes)
    if stream and limit == x.lanes and size * x.lanes >= 16:
        b.effect("vmovntps", memory(b, address, size * x.lanes), pack(x, stored))
    else:
        _write(b, address, pack(x, stored), size, x.lanes, limit)


def _write(b: Builder, address: Int, packed: View, size: int, lanes: int, limit: int | Mask) -> None:
    """Write the elements within `limit`, of `size` bytes each."""
    if isinstance(limit, int):
        total = size * limit
        if total in _PLAIN_MOVES or total <= 2 or not b.avx512:  # AVX2's masked stores are slow
            _write_bytes(b, address, packed, total)
            return
        limit = b.first(limit, INTEGER[max(size, 4)], lanes)
    mask, whole = limit.matching(max(size, 4), lanes), memory(b, address, KIND_BYTES[packed.kind])
    if b.avx512:
        b.effect(_MASKED_MOVES[size], whole, packed, mask=mask.view)
    elif size >= 4:
        b.effect("vmaskmovps", whole, mask.trimmed(), packed)
    else:
        chosen = mask.bits()
        for lane in range(lanes):
            with b.if_(chosen.has_bit(lane)):
                b.effect("vpextr" + _LETTERS[size], memory(b, address, size, lane * size), packed, lane)


def _write_bytes(b: Builder, address: Int, packed: View, total: int) -> None:
    """Write the first `total` bytes of a register with plain moves."""
    if total in _PLAIN_MOVES:
        b.effect(_PLAIN_MOVES[total], memory(b, address, total), View(packed.virtual, vector_kind(total)))
    elif total > 16:
        _write_bytes(b, address, packed, 16)
        _write_bytes(b, address + 16, upper_half(b, packed), total - 16)
    else:
        for offset, piece in _pieces(total):
            if offset == 0 and piece >= 4:
                _write_bytes(b, address, packed, piece)
            else:
                target = memory(b, address, piece, offset)
                b.effect("vpextr" + _LETTERS[piece], target, View(packed.virtual, "xmm"), offset // piece)


def broadcast(
    b: Builder, address: Int, storage: DType, dtype: DType | None = None, *, lanes: int | None = None
) -> Vec:
    """Read one element of `storage` into every lane, converted to `dtype`."""
    stored = storage_name(storage)
    size, natural = STORAGE[stored]
    wanted = natural if dtype is None else register_name(dtype)
    lanes = b.lane_count(wanted, lanes)
    if size > STORAGE[wanted][0]:  # convert first, since so many wide lanes may not fit
        return b.spread(load(b, address, stored, wanted, lanes=1), lanes)
    mnemonic = "vbroadcastss" if size == 4 else "vpbroadcast" + _LETTERS[size]
    packed = b.emit(mnemonic, vector_kind(size * lanes), memory(b, address, size), form="broadcast")
    return unpack(b, packed, stored, lanes).astype(wanted)


def load_mask(
    b: Builder, address: Int, dtype: DType, *, lanes: int | None = None, count: IntLike | None = None
) -> Mask:
    """Read bools as a mask for vectors of `dtype`. Lanes past `count` are not chosen."""
    integer = INTEGER[STORAGE[register_name(dtype)][0]]
    if not b.avx512:
        return load(b, address, "uint8", integer, lanes=lanes, count=count) > 0
    lanes = b.lane_count(integer, lanes)
    packed = _read(b, address, 1, lanes, _limit(b, count, None, integer, lanes))
    ones = b.full(-1, "int32", 4)
    return Mask(b, b.emit("vptestmb", "k", ones, packed, memory=True), STORAGE[integer][0], lanes)


def store_mask(b: Builder, address: Int, mask: Mask, *, count: IntLike | None = None) -> None:
    """Write a mask as bools."""
    if b.avx512:
        packed = b.emit("vmovdqu8", "xmm", b.full(0x01010101, "int32", 4), mask=mask.view, zero=True)
    else:
        packed = pack(where(mask, b.full(1, "int32", mask.lanes), 0), "int8")
    _write(b, address, packed, 1, mask.lanes, _limit(b, count, None, "int32", mask.lanes))


def store_masks(b: Builder, address: Int, masks: Sequence[Mask]) -> None:
    """Write consecutive masks as bools. AVX2 packs four full ones at once."""
    if b.avx512 or len(masks) != 4 or masks[0].lanes < 4:
        for which, mask in enumerate(masks):
            store_mask(b, address + which * mask.lanes, mask)
        return
    wide = [mask.as_vec(32 // mask.lanes).bitcast("int32") for mask in masks]
    if masks[0].lanes == 8:
        (packed,) = pack_four(wide, "int8")
    else:  # packing works within each half of a register, so the halves must then be merged
        words = [b.raw("vpackssdw", *wide[i : i + 2], like=wide[0]) for i in (0, 2)]
        low, high = halves(b.raw("vpackssdw", *words, like=wide[0]))
        packed = b.raw("vpacksswb", *interleave(low, high), like=low)
    store(b, address, packed & 0x01010101)


def _indexed(b: Builder, base: Int, indices: Vec, size: int, scale: int | None) -> tuple[str, Address]:
    """Return the mnemonic's suffix and the memory operand of a gather or scatter."""
    scale = size if scale is None else scale
    if indices.is_float or size < 4 or scale not in (1, 2, 4, 8):
        raise TypeError(
            f"need integer indices, 4-byte or 8-byte items and a scale of 1, 2, 4 or 8, "
            f"not {indices}, {size} bytes and {scale}"
        )
    suffix = _LETTERS[indices.itemsize] + ("ps" if size == 4 else "pd")
    return suffix, Address(size, b.int(base).view, 0, indices.view, scale)


def gather(
    b: Builder,
    base: Int,
    indices: Vec,
    storage: DType,
    dtype: DType | None = None,
    *,
    scale: int | None = None,
    mask: Mask | None = None,
    fill: VecLike = 0,
) -> Vec:
    """Read lane i from `base + indices[i] * scale`; the scale is the item size by default."""
    stored, wanted, lanes = _resolve(b, storage, dtype, indices.lanes)
    size = STORAGE[stored][0]
    suffix, source = _indexed(b, base, indices, size, scale)
    chosen = b.first(lanes, stored, lanes) if mask is None else mask.matching(size, lanes).trimmed()
    # The instruction clears its mask, and its three vector registers must differ.
    spent, start = b.copy(chosen.view), b.copy(b.zeros(stored, lanes).view)
    if b.avx512:
        view = b.emit("vgather" + suffix, start.kind, start, source, form="tied", mask=spent)
    else:
        view = b.emit("vgather" + suffix, start.kind, start, source, spent, form="tied")
    x = b.vec(view, stored, lanes).astype(wanted)
    return x if mask is None else where(mask, x, fill)


def scatter(
    b: Builder, base: Int, indices: Vec, x: Vec, *, scale: int | None = None, mask: Mask | None = None
) -> None:
    """Write lane i to `base + indices[i] * scale`, from the lowest lane to the highest."""
    size, lanes = x.itemsize, x.lanes
    suffix, target = _indexed(b, base, indices, size, scale)
    chosen = (b.first(lanes, x.dtype, lanes) if mask is None else mask).matching(size, indices.lanes)
    if b.avx512:
        b.effect("vscatter" + suffix, target, x, mask=b.copy(chosen.view))
        return
    staged = b.derived(None, "scatter", lambda: b.buffer(64))
    store(b, staged, indices)
    store(b, staged + 32, x)
    bits = chosen.bits()
    for lane in range(lanes):
        with b.if_(mask is None or bits.has_bit(lane)):
            index = load_int(b, staged + lane * indices.itemsize, indices.dtype)
            value = load_int(b, staged + 32 + lane * size, INTEGER[size])
            store_int(b, base + index * target.scale, value, INTEGER[size])
