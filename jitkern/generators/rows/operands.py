"""How a kernel finds, loads and stores its operands."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from jitkern.generators.formula import convert
from jitkern.generators.rows.phases import Port
from jitkern.generators.rows.statements import register_dtype
from jitkern.runtime.views import CACHE_LINE, ITEMSIZES
from jitkern.vector import Builder, Int, IntLike, Mask, Vec, deinterleave, halves, join, permute, permute2
from jitkern.vector.convert import RANGES
from jitkern.vector.lanes import pack_four

STILL, UNIT, STRIDED = 0, 1, None
SHORT_STEPS = range(-1, 5)  # strides that are part of the code, where vectors run along them
Pointers: TypeAlias = list[Int]
Known: TypeAlias = dict[Port, list[Vec]]  # values in registers: a span's vectors, or one for all of them
_BITS = {1: "uint8", 2: "uint16", 4: "uint32", 8: "int64"}


class Operand(NamedTuple):
    """What the code knows of a view. The lengths of its `STRIDED` steps are arguments."""

    dtype: str
    steps: tuple[int | None, ...]  # in elements, along each axis of the nest
    cache: bool = False  # whether it is scratch memory, whose address is an offset into that

    @property
    def itemsize(self) -> int:
        """The bytes in one element."""
        return ITEMSIZES[self.dtype]


class Span(NamedTuple):
    """Consecutive vectors along an axis. With a `tail`, the last has only so many lanes."""

    axis: int
    vectors: int = 1
    tail: IntLike | None = None
    stream: bool = False  # whether stores go past the caches; with a tail, whether the next ones do


class Operands:
    """Reads the arguments: the length of each axis, then each operand's address and strides in bytes."""

    def __init__(self, b: Builder, operands: Sequence[Operand], lanes: int, realign: bool, fill: int) -> None:
        self.b, self.operands, self.lanes = b, operands, lanes
        self._realign, self._fill = realign, fill  # the second is what lanes past a tail hold
        arguments = map(b.arg, itertools.count())
        self.sizes = [next(arguments) for _ in operands[0].steps]
        self.bases: Pointers = []
        self._strides: list[list[IntLike]] = []
        for each in operands:
            self.bases.append(b.scratch + next(arguments) if each.cache else next(arguments))
            self._strides.append([next(arguments) if s is None else s * each.itemsize for s in each.steps])

    def moved(self, pointers: Pointers, axis: int, index: IntLike, cached: IntLike | None = None) -> Pointers:
        """Return the pointers `index` steps further along an axis; or if they are to caches, `cached`."""
        return [
            pointer + self.b.int(cached if operand.cache and cached is not None else index) * strides[axis]
            for pointer, operand, strides in zip(pointers, self.operands, self._strides, strict=True)
        ]

    def read(self, port: Port, pointers: Pointers, span: Span, masks: bool = False) -> list[Any]:
        """Load the vectors of a span. If `masks`, bools may come as those."""
        b, operand, lanes = self.b, self.operands[port.place], self.lanes
        storage, step, stride = operand.dtype, operand.steps[span.axis], self._strides[port.place][span.axis]
        whole_lines = step == UNIT and operand.itemsize * lanes == CACHE_LINE and span.tail is None
        if self._realign and span.stream and whole_lines and span.vectors > 1:
            vectors = self._realigned(pointers[port.place], storage, span.vectors)
            return [x.astype(port.dtype) for x in vectors]

        def load(address: Int, count: IntLike | None) -> Vec | Mask:
            if step == STILL:
                return b.broadcast(address, storage, port.dtype, lanes=lanes)
            if step != UNIT and not isinstance(count, Int):
                return self._gathered(address, stride, step, operand, count or lanes).astype(port.dtype)
            if step in (2, 3, 4) and count is not None and (b.avx512 or operand.itemsize >= 4):
                return self._spaced_tail(address, step, operand, count).astype(port.dtype)
            if step != UNIT:
                self._copy(self._staging(), operand.itemsize, address, stride, operand.itemsize, count)
                address = self._staging()
            if masks and storage == "bool":
                return b.load_mask(address, port.dtype, lanes=lanes, count=count)
            return b.load(address, storage, port.dtype, lanes=lanes, count=count, fill=self._fill)

        return list(itertools.starmap(load, self._places(port, pointers, span)))

    def write(self, port: Port, pointers: Pointers, span: Span, values: Sequence[Vec | Mask]) -> None:
        """Store the vectors of a span."""
        operand, stride = self.operands[port.place], self._strides[port.place][span.axis]
        step = operand.steps[span.axis]
        is_dense = step in (STILL, UNIT)
        masks = [value for value in values if isinstance(value, Mask)]
        if masks and operand.dtype == "bool" and is_dense and span.tail is None:
            self.b.store_masks(pointers[port.place], masks)
            return
        packable = (8, 16) if operand.itemsize == 1 else (8,)
        whole = [x for x in values if isinstance(x, Vec) and x.dtype == "int32" and x.lanes in packable]
        if len(whole) == len(values) == 4 and is_dense and span.tail is None and operand.dtype in RANGES:
            for i, x in enumerate(pack_four(whole, operand.dtype)):
                self.b.store(pointers[port.place] + 32 * i, x)
            return
        # A cache line that is written partly past the caches, and partly through them, is very slow.
        stream = span.stream and span.vectors * self.lanes * operand.itemsize % CACHE_LINE == 0
        for (address, count), value in zip(self._places(port, pointers, span), values, strict=True):
            x = self.vector(value, port.dtype) if isinstance(value, Mask) else value
            can_mask = self.b.avx512 and count is None and x.lanes <= self.b.lanes(operand.dtype)
            if step in (2, 3, 4) and can_mask:
                self._store_spaced(address, x, operand, step)
            elif not is_dense:
                self._store(self._staging(), x, operand.dtype, None, False)
                self._copy(address, stride, self._staging(), operand.itemsize, operand.itemsize, count)
            elif span.stream and count is not None:
                self._store_at_end(address, x, operand, count)
            else:
                self._store(address, x, operand.dtype, count, stream)

    def vector(self, value: Vec | Mask | float, dtype: str) -> Vec:
        """Return a formula's result as a vector of `dtype`; a mask becomes ones and zeros."""
        result = convert(self.b, value, dtype, self.lanes)
        assert isinstance(result, Vec)
        return result

    def _places(self, port: Port, pointers: Pointers, span: Span) -> list[tuple[Int, IntLike | None]]:
        """Return the address of each vector of a span, and its count of lanes if it is not whole."""
        step = self.b.int(self._strides[port.place][span.axis]) * self.lanes
        counts = [*[None] * (span.vectors - 1), span.tail]
        return [(pointers[port.place] + step * i, count) for i, count in enumerate(counts)]

    def _store(self, address: Int, x: Vec, storage: str, count: IntLike | None, stream: bool) -> None:
        b = self.b
        if x.lanes <= b.lanes(storage):
            b.store(address, x, storage, count=count, stream=stream)
            return
        for start, half in zip((0, x.lanes // 2), halves(x), strict=True):  # the positions of an argmax
            b.store(address + start * 8, half, storage, count=None if count is None else b.int(count) - start)

    def _store_spaced(self, address: Int, x: Vec, operand: Operand, step: int) -> None:
        for start in range(0, step * x.lanes, x.lanes):
            places = range(start, start + x.lanes)
            spaced, mask = (
                permute(x, [i // step for i in places]),
                self.b.mask([i % step == 0 for i in places], x.dtype),
            )
            self.b.store(address + start * operand.itemsize, spaced, operand.dtype, mask=mask)

    def _store_at_end(self, address: Int, x: Vec, operand: Operand, count: IntLike) -> None:
        """Store from the last lanes. Even masked off, none may reach the streamed cache line that follows."""
        b, spare, integers = self.b, x.lanes - self.b.int(count), x.as_int().dtype
        x = permute(x, b.iota(integers, x.lanes) - b.full(spare, integers, x.lanes))
        b.store(address - spare * operand.itemsize, x, operand.dtype, mask=~b.first(spare, x.dtype, x.lanes))

    def _realigned(self, address: Int, dtype: str, vectors: int) -> list[Vec]:
        """Load vectors as whole cache lines. A load that straddles two can wait for unrelated stores."""
        b, size = self.b, ITEMSIZES[dtype]
        first, last = address & -CACHE_LINE, (address + (vectors * CACHE_LINE - 1)) & -CACHE_LINE
        lines = [b.load(first + i * CACHE_LINE, dtype) for i in range(vectors)] + [b.load(last, dtype)]
        indices = b.iota(f"int{8 * size}") + b.full((address - first) // size, f"int{8 * size}")
        return [permute2(low, high, indices) for low, high in itertools.pairwise(lines)]

    def _gathered(self, address: Int, stride: IntLike, step: int | None, operand: Operand, count: int) -> Vec:
        """Load `count` spaced elements, in ways that beat the processor's own gather."""
        b, lanes, storage, size = self.b, self.lanes, operand.dtype, operand.itemsize
        if step == -1:
            start = address - (count - 1) * size
            backwards = b.load(start, storage, lanes=lanes, count=count, fill=self._fill)
            return permute(backwards, [(count - 1 - lane) % lanes for lane in range(lanes)])
        if step is not None and count == lanes:
            # The gap after the last element may be unreadable and a masked load is slow, so stop short of it.
            starts = [*range(0, (step - 1) * lanes, lanes), (step - 1) * (lanes - 1)]
            *dense, end = (b.load(address + i * size, storage, lanes=lanes) for i in starts)
            return deinterleave(*dense, permute(end, [(lane + step - 1) % lanes for lane in range(lanes)]))[0]
        parts = [b.full(self._fill, register_dtype(storage), 1)] * lanes
        for lane in range(count):
            parts[lane], address = b.load(address, storage, lanes=1), address + stride
        while len(parts) > 1:
            parts = [join(*pair) for pair in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    def _spaced_tail(self, address: Int, step: int, operand: Operand, count: IntLike) -> Vec:
        """Load `count` elements a short step apart, under masks that end with the last of them."""
        b, lanes, storage, size = self.b, self.lanes, operand.dtype, operand.itemsize
        reach = (b.int(count) - 1) * step + 1
        dense = [
            b.load(address + i * size, storage, lanes=lanes, count=reach - i, fill=self._fill)
            for i in range(0, step * lanes, lanes)
        ]
        return deinterleave(*dense)[0]

    def _staging(self) -> Int:
        return self.b.derived(None, "staging", lambda: self.b.buffer(8 * self.lanes))  # of any dtype

    def _copy(
        self, target: Int, step: IntLike, source: Int, stride: IntLike, size: int, count: IntLike | None
    ) -> None:
        """Move up to one vector's elements singly."""
        b, bits = self.b, _BITS[size]
        if count is None:
            for _ in range(self.lanes):
                b.store_int(target, b.load_int(source, bits), bits)
                target, source = target + step, source + stride
            return
        with b.loop(count) as lane:
            b.store_int(target + lane * step, b.load_int(source + lane * stride, bits), bits)
