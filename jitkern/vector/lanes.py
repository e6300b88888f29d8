"""Moving data between lanes: permutations, transposes and reductions."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np

from jitkern.runtime.sizes import next_power_of_two
from jitkern.vector.convert import upper_half
from jitkern.vector.dtypes import INTEGER, STORAGE, DType, register_name
from jitkern.vector.ir import KIND_BYTES, View, vector_kind
from jitkern.vector.vec import Vec, maximum, minimum, where

Combine = Callable[[Vec, Vec], Vec]
_REDUCTIONS: dict[str, Combine] = {"sum": operator.add, "prod": operator.mul, "max": maximum, "min": minimum}
_BLOCK = 16  # shuffles within blocks of so many bytes, and of whole blocks, are the cheap ones


def _immediate(fields: Sequence[int], bits: int) -> int:
    return sum(field << bits * place for place, field in enumerate(fields))


@lru_cache(maxsize=1024)
def _cheap_shuffle(
    words: tuple[int, ...], avx512: bool
) -> tuple[str, tuple[int, ...], tuple[int, ...]] | None:
    """Find one instruction that needs no index vector: its mnemonic, sources (0 or 1) and immediate.

    `words` picks 4-byte words from two registers, numbered on from the first into the second.
    """
    count = len(words)
    sources = [word // count for word in words[:4]]
    first = [word % count for word in words[:4]]
    if max(first) < 4 and all(word == words[place % 4] + place // 4 * 4 for place, word in enumerate(words)):
        if len(set(sources)) == 1:
            return "vpermilps", (sources[0],), (_immediate(first, 2),)
        if sources[0] == sources[1] and sources[2] == sources[3]:
            return "vshufps", (sources[0], sources[2]), (_immediate(first, 2),)
        if sources[:2] == sources[2:] and first in ([0, 0, 1, 1], [2, 2, 3, 3]):
            return "vunpckhps" if first[0] else "vunpcklps", (sources[0], sources[1]), ()
    if count > 4 and all(word == words[place & -4] // 4 * 4 + place % 4 for place, word in enumerate(words)):
        blocks = [word // 4 for word in words[::4]]
        if not avx512:
            return "vperm2f128", (0, 1), (_immediate(blocks, 4),)
        half, per_source = len(blocks) // 2, count // 4
        owners = [block // per_source for block in blocks]
        if len(set(owners[:half])) == len(set(owners[half:])) == 1:
            choice = _immediate([block % per_source for block in blocks], half)
            return "vshuff32x4", (owners[0], owners[-1]), (choice,)
    return None


def _shuffle_words(x: Vec, y: Vec, words: tuple[int, ...]) -> View:
    b, kind, count = x.b, x.view.kind, len(words)
    if words == tuple(range(count)):
        return x.frozen()
    cheap = _cheap_shuffle(words, b.avx512)
    if cheap is not None:
        mnemonic, sources, immediate = cheap
        return b.emit(mnemonic, kind, *[(x, y)[source] for source in sources], *immediate, memory=True)
    if max(words) < count:
        return b.emit("vpermps", kind, b.vector(words, "int32"), x, memory=True)
    if b.avx512 and all(word % count == place for place, word in enumerate(words)):
        return b.emit("vblendmps", kind, x, y, mask=b.mask([word >= count for word in words], "int32").view)
    if b.avx512:
        return b.emit("vpermt2ps", kind, x, b.vector(words, "int32"), y, form="tied", memory=True)
    from_y = [word >= count for word in words]
    of_x = tuple(place if from_y[place] else word for place, word in enumerate(words))
    of_y = tuple(word - count if from_y[place] else place for place, word in enumerate(words))
    moved = _shuffle_words(x, x, of_x), _shuffle_words(y, y, of_y)
    return b.emit("vblendps", kind, *moved, _immediate(from_y, 1), memory=True)


@lru_cache(maxsize=1024)
def _as_words(indices: tuple[int, ...], lanes: int, limit: int, width: int, count: int) -> tuple[int, ...]:
    """Restate indices of lanes of `width` 4-byte words as those of words, in two registers of `count`."""
    if len(indices) != lanes or min(indices) < 0 or max(indices) >= limit:
        raise ValueError(f"indices must be {lanes} numbers from 0 to {limit - 1}, not {list(indices)}")
    starts = [index // lanes * count + index % lanes * width for index in map(int, indices)]
    return (*(start + part for start in starts for part in range(width)), *range(lanes * width, count))


def _permute_static(x: Vec, y: Vec, indices: Sequence[int], limit: int) -> Vec:
    words = _as_words(tuple(indices), x.lanes, limit, x.itemsize // 4, KIND_BYTES[x.view.kind] // 4)
    return x.at(_shuffle_words(x, y, words))


def _as_indices(indices: Vec, itemsize: int, lanes: int) -> Vec:
    if indices.is_float or indices.lanes != lanes:
        raise TypeError(f"indices must be {lanes} integers, not {indices}")
    return indices.astype(INTEGER[itemsize])


def _word_indices(indices: Vec) -> Vec:
    """Return the indices of the two 4-byte words of each 8-byte lane."""
    doubled = (indices << 1).bitcast("int32")
    pairs = permute(doubled, [word & -2 for word in range(doubled.lanes)])
    return pairs | indices.b.vector([0, 1] * indices.lanes, "int32")


def permute(x: Vec, indices: Sequence[int] | Vec) -> Vec:
    """Return the vector whose lane i is `x[indices[i]]`. Run-time indices wrap."""
    if not isinstance(indices, Vec):
        return _permute_static(x, x, indices, x.lanes)
    b, kind, order = x.b, x.view.kind, _as_indices(indices, x.itemsize, x.lanes)
    if x.lanes * x.itemsize < _BLOCK:
        order = order & (x.lanes - 1)
    if x.itemsize == 8:
        if b.avx512 and kind != "xmm":
            return x.at(b.emit("vpermpd", kind, order, x, memory=True))
        order = b.derived(order, ("word indices", x.lanes), partial(_word_indices, order))
    if kind == "xmm":
        return x.at(b.emit("vpermilps", kind, x, order, memory=True))
    return x.at(b.emit("vpermps", kind, order, x, memory=True))


def permute2(x: Vec, y: Vec, indices: Sequence[int] | Vec) -> Vec:
    """Return the vector whose lane i is `(*x, *y)[indices[i]]`. Run-time indices wrap."""
    y = x.coerce(y)
    if not isinstance(indices, Vec):
        return _permute_static(x, y, indices, 2 * x.lanes)
    order = _as_indices(indices, x.itemsize, x.lanes)
    if x.b.avx512 and x.lanes * x.itemsize >= _BLOCK:
        mnemonic = "vpermi2ps" if x.itemsize == 4 else "vpermi2pd"
        return x.at(x.b.emit(mnemonic, x.view.kind, order, x, y, form="tied", memory=True))
    return where(order & x.lanes == 0, permute(x, order), permute(y, order))


def lookup(values: Sequence[float], indices: Vec, dtype: DType) -> Vec:
    """Return `values[indices[i]]` in lane i. Indices wrap at the length, rounded up to a power of two."""
    b, lanes, name = indices.b, indices.lanes, register_name(dtype)
    length = next_power_of_two(len(values))
    table = [*values, *[0] * (length - len(values))]
    if length > 4 * b.lanes(name):
        return b.gather(b.table(np.array(table, name)), indices & (length - 1), name)
    order = _as_indices(indices, STORAGE[name][0], lanes)
    if lanes < (wide := min(length, b.lanes(name))):  # a wider register holds more of the table
        widened = order.at(View(order.view.virtual, vector_kind(wide * order.itemsize)), lanes=wide)
        return lookup(table, widened, name).low(lanes)
    if length <= lanes:
        return permute(b.vector(table * (lanes // length), name), order)
    low, high = table[: length // 2], table[length // 2 :]
    if length == 2 * lanes:
        return permute2(b.vector(low, name), b.vector(high, name), order)
    return where(order & length // 2 == 0, lookup(low, order, name), lookup(high, order, name))


def _zip(x: Vec, y: Vec, span: int) -> tuple[Vec, Vec]:
    """Interleave the first halves, and the second halves, of each run of `span` lanes."""
    low = [lane // span * span + lane % span // 2 + lane % 2 * x.lanes for lane in range(x.lanes)]
    return permute2(x, y, low), permute2(x, y, [index + span // 2 for index in low])


def _unzip(x: Vec, y: Vec, span: int, unit: int = 1) -> tuple[Vec, Vec]:
    """In each run of `span` lanes, collect the even groups of `unit` lanes from `x` then `y`; and the odd."""
    run = [lane for lane in range(span) if lane // unit % 2 == 0]
    even = [
        start + source + lane for start in range(0, x.lanes, span) for source in (0, x.lanes) for lane in run
    ]
    return permute2(x, y, even), permute2(x, y, [index + unit for index in even])


def _pick(vectors: Sequence[Vec], owners: list[int]) -> Vec:
    """Return the vector whose lane i is lane i of `vectors[owners[i]]`."""
    picked = vectors[owners[0]]
    for owner in sorted(set(owners) - {owners[0]}):
        indices = [lane + picked.lanes * (each == owner) for lane, each in enumerate(owners)]
        picked = permute2(picked, vectors[owner], indices)
    return picked


def interleave(*vectors: Vec) -> list[Vec]:
    """Return x0 y0 ... x1 y1 ... for vectors x, y, ..., as that many vectors."""
    count, lanes = len(vectors), vectors[0].lanes
    if count == 1 or lanes == 1:
        return [each.low(lanes) for each in vectors]
    if count % 2:  # every lane of a vector goes to a different lane of the results: move it there, then pick
        inverse = pow(count, -1, lanes)
        moved = [
            permute(x, [(lane - k) * inverse % lanes for lane in range(lanes)]) for k, x in enumerate(vectors)
        ]
        return [_pick(moved, [(k * lanes + lane) % count for lane in range(lanes)]) for k in range(count)]
    results: list[Vec] = []
    for x, y in zip(interleave(*vectors[::2]), interleave(*vectors[1::2]), strict=True):
        results += _zip(x, y, lanes) if _one_step(x) else _unzip(*_zip(x, y, lanes // 2), lanes, lanes // 2)
    return results


def deinterleave(*vectors: Vec) -> list[Vec]:
    """Undo `interleave`: with n vectors, result k holds elements k, k + n, k + 2n, ... of their lanes."""
    count, lanes = len(vectors), vectors[0].lanes
    if count == 1 or lanes == 1:
        return interleave(*vectors)
    results = list(vectors)
    if count % 2:
        for k in range(count):
            places = range(k, count * lanes, count)
            owners = [place // lanes for place in sorted(places, key=lambda place: place % lanes)]
            results[k] = permute(_pick(vectors, owners), [place % lanes for place in places])
        return results
    pairs = [
        _unzip(x, y, lanes) if _one_step(x) else _unzip(*_unzip(x, y, lanes, lanes // 2), lanes // 2)
        for x, y in zip(vectors[::2], vectors[1::2], strict=True)
    ]
    results[::2], results[1::2] = (deinterleave(*half) for half in zip(*pairs, strict=True))
    return results


def _one_step(x: Vec) -> bool:
    """Tell whether one instruction can move lanes anywhere between two such vectors."""
    return x.b.avx512 or x.view.kind == "xmm"


def transpose(rows: Sequence[Vec]) -> list[Vec]:
    """Return the columns of a square of vectors."""
    lanes = rows[0].lanes
    if len(rows) != lanes:
        raise ValueError(f"rows must be {lanes} vectors, not {len(rows)}")
    side = min(lanes, _BLOCK // rows[0].itemsize)
    squares = []
    for start in range(0, lanes, side):  # transpose the small square in every block
        group = list(rows[start : start + side])
        for _ in range(side.bit_length() - 1):
            group = [each for i in range(side // 2) for each in _zip(group[i], group[i + side // 2], side)]
        squares.append(group)
    columns = list(rows)
    for column in range(side):  # then transpose the blocks
        group = [square[column] for square in squares]
        for _ in range(len(squares).bit_length() - 1):
            pairs = [_unzip(x, y, lanes, side) for x, y in zip(group[::2], group[1::2], strict=True)]
            group = [even for even, _ in pairs] + [odd for _, odd in pairs]
        columns[column::side] = group
    return columns


def _combiner(op: str | Combine) -> Combine:
    if isinstance(op, str) and op not in _REDUCTIONS:
        raise ValueError(f"op must be one of {', '.join(_REDUCTIONS)} or a function, not {op!r}")
    return _REDUCTIONS[op] if isinstance(op, str) else op


def reduce(x: Vec, op: str | Combine) -> Vec:
    """Return the "sum", "prod", "max" or "min" of the lanes, or that of a function, in every lane."""
    combine, x = _combiner(op), x.low(x.lanes)
    for level in reversed(range(x.lanes.bit_length() - 1)):
        x = combine(x, permute(x, [lane ^ 1 << level for lane in range(x.lanes)]))
    return x


def reduce_each(vectors: Sequence[Vec], op: str | Combine) -> Vec:
    """Return the vector whose lane i is the reduction of `vectors[i]`. Further lanes are unspecified."""
    combine, lanes, level = _combiner(op), vectors[0].lanes, list(vectors)
    if len(vectors) > lanes:
        raise ValueError(f"vectors must be at most {lanes}, not {len(vectors)}")
    side = min(lanes, _BLOCK // vectors[0].itemsize)
    for step in range(lanes.bit_length() - 1):
        span, unit = (side, 1) if 2**step < side else (lanes, side)
        pairs = zip(level[::2], [*level[1::2], level[-1]], strict=False)
        level = [combine(*_unzip(x, y, span, unit)) for x, y in pairs]
    return level[0].low(lanes)


def pack_pair(mnemonic: str, low: Vec, high: Vec) -> Vec:
    """Narrow two vectors into one, by an instruction that takes 8 bytes from each in turn."""
    packed = low.b.raw(mnemonic, low, high, like=low).bitcast("int64")
    return permute(packed, [*range(0, packed.lanes, 2), *range(1, packed.lanes, 2)]).bitcast("int32")


def pack_four(vectors: Sequence[Vec], storage: str) -> list[Vec]:
    """Saturate four vectors of eight int32 (or 16, for bytes), into vectors laid out as memory is."""
    b, pairs = vectors[0].b, (vectors[:2], vectors[2:])
    if STORAGE[storage][0] == 2:
        return [pack_pair("vpackssdw" if storage == "int16" else "vpackusdw", *pair) for pair in pairs]
    words = [b.raw("vpackssdw", *pair, like=pair[0]) for pair in pairs]
    packed = b.raw("vpacksswb" if storage == "int8" else "vpackuswb", *words, like=words[0])
    return [permute(packed, [lane for which in range(4) for lane in range(which, packed.lanes, 4)])]


def halves(x: Vec) -> tuple[Vec, Vec]:
    """Return the first half of the lanes, and the second."""
    half = x.lanes // 2
    if x.view.kind == "xmm":
        return x.low(half), permute(x, [lane ^ half for lane in range(x.lanes)]).low(half)
    return x.low(half), x.at(upper_half(x.b, x.view), lanes=half)


def join(low: Vec, high: Vec) -> Vec:
    """Return the lanes of two vectors as one of twice the width."""
    b, high, lanes = low.b, low.coerce(high), low.b.lane_count(low.dtype, 2 * low.lanes)
    size = lanes * low.itemsize
    kind = vector_kind(size)
    if kind == "xmm":
        return low.at(b.emit("vunpcklps" if size == 8 else "vunpcklpd", kind, low, high), lanes=lanes)
    mnemonic = "vinsertf64x4" if kind == "zmm" else "vinsertf32x4" if b.avx512 else "vinsertf128"
    return low.at(b.emit(mnemonic, kind, View(low.view.virtual, kind), high, 1, memory=True), lanes=lanes)
