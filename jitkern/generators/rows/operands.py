"""How a kernel finds and moves its operands."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count as counter
from typing import NamedTuple, TypeAlias

from jitkern.generators.formula import convert
from jitkern.generators.rows.phases import Port
from jitkern.vector import Builder, Int, IntLike, Mask, Vec, deinterleave, halves, join, permute
from jitkern.vector.dtypes import STORAGE

STILL, UNIT, STRIDED = 0, 1, None
SHORT_STEPS = range(-1, 5)  # strides that are part of the code, where vectors run along them
Pointers: TypeAlias = list[Int]
_BITS = {1: "uint8", 2: "uint16", 4: "uint32", 8: "int64"}


class Operand(NamedTuple):
    """What the code knows of a view. The lengths of its `STRIDED` steps are arguments."""

    dtype: str
    steps: tuple[int | None, ...]  # in elements, along each axis of the nest
    cache: bool = False  # whether it is scratch memory, which each tile of rows uses from its start


class Operands:
    """Reads the arguments: the length of each axis, then each operand's address and strides in bytes.

    A cache's address is an offset into the scratch memory.
    """

    def __init__(self, b: Builder, operands: Sequence[Operand], lanes: int) -> None:
        self.b, self.operands, self.lanes = b, operands, lanes
        arguments = map(b.arg, counter())
        self.sizes = [next(arguments) for _ in operands[0].steps]
        self.bases: Pointers = []
        self._strides: list[list[IntLike]] = []
        for dtype, steps, cache in operands:
            self.bases.append(b.scratch + next(arguments) if cache else next(arguments))
            size = STORAGE[dtype][0]
            self._strides.append([next(arguments) if step is None else step * size for step in steps])

    def moves(self, port: Port, axis: int) -> bool:
        """Tell whether a port's elements differ along an axis."""
        return self.operands[port.place].steps[axis] != STILL

    def moved(self, pointers: Pointers, axis: int, index: IntLike, caches: bool = True) -> Pointers:
        """Return the pointers `index` steps further along an axis."""
        return [
            pointer
            if operand.steps[axis] == STILL or (operand.cache and not caches)
            else pointer + self.b.int(index) * strides[axis]
            for pointer, operand, strides in zip(pointers, self.operands, self._strides, strict=True)
        ]

    def load(
        self, port: Port, pointers: Pointers, axis: int, offset: int = 0, count: IntLike | None = None
    ) -> Vec:
        """Return a vector of consecutive positions of `axis`, starting `offset` past the pointers."""
        b, (storage, steps, _) = self.b, self.operands[port.place]
        stride = self._strides[port.place][axis]
        address = pointers[port.place] + b.int(stride) * offset
        if steps[axis] == STILL:
            return b.broadcast(address, storage, port.dtype, lanes=self.lanes)
        if steps[axis] != UNIT:
            if count is None or isinstance(count, int):
                return self._gathered(address, stride, steps[axis], storage, port.dtype, count or self.lanes)
            staged = self._staging()
            self._copy(staged, STORAGE[storage][0], address, stride, storage, count)
            address = staged
        return b.load(address, storage, port.dtype, lanes=self.lanes, count=count)

    def store(
        self,
        port: Port,
        pointers: Pointers,
        axis: int,
        value: Vec | Mask,
        offset: int = 0,
        count: IntLike | None = None,
        stream: bool = False,
    ) -> None:
        """Write what `load` would read."""
        storage, steps, _ = self.operands[port.place]
        stride = self._strides[port.place][axis]
        address = pointers[port.place] + self.b.int(stride) * offset
        if steps[axis] not in (STILL, UNIT):
            staged = self._staging()
            self._write(staged, value, storage, None, False)
            self._copy(address, stride, staged, STORAGE[storage][0], storage, count)
        else:
            self._write(address, value, storage, count, stream)

    def vector(self, value: Vec | Mask | float, dtype: str) -> Vec:
        """Return a formula's result as a vector of `dtype`; a mask becomes ones and zeros."""
        result = convert(self.b, value, dtype, self.lanes)
        assert isinstance(result, Vec)
        return result

    def _write(self, address: Int, x: Vec | Mask, storage: str, count: IntLike | None, stream: bool) -> None:
        b = self.b
        if isinstance(x, Mask):
            x = self.vector(x, "int32")
            storage = "int8" if storage == "bool" else storage
        if x.lanes <= b.lanes(storage):
            b.store(address, x, storage, count=count, stream=stream)
            return
        for start, half in zip((0, x.lanes // 2), halves(x), strict=True):  # the positions of an argmax
            b.store(address + start * 8, half, storage, count=None if count is None else b.int(count) - start)

    def _gathered(
        self, address: Int, stride: IntLike, step: int | None, storage: str, dtype: str, count: int
    ) -> Vec:
        """Load `count` spaced elements, in ways that beat the processor's own gather."""
        b, lanes, size = self.b, self.lanes, STORAGE[storage][0]
        if step == -1:
            backwards = b.load(address - (count - 1) * size, storage, dtype, lanes=lanes, count=count)
            return permute(backwards, [(count - 1 - lane) % lanes for lane in range(lanes)])
        if step is not None:
            reach = (count - 1) * step + 1  # the last gap may be unreadable
            starts = range(0, step * lanes, lanes)
            dense = [b.load(address + i * size, storage, dtype, lanes=lanes, count=reach - i) for i in starts]
            return deinterleave(*dense)[0]
        parts = [b.zeros(dtype, 1)] * lanes
        for lane in range(count):
            parts[lane], address = b.load(address, storage, dtype, lanes=1), address + stride
        while len(parts) > 1:
            parts = [join(*pair) for pair in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    def _staging(self) -> Int:
        return self.b.derived(None, "staging", lambda: self.b.buffer(64))

    def _copy(
        self, target: Int, step: IntLike, source: Int, stride: IntLike, storage: str, count: IntLike | None
    ) -> None:
        """Move up to one vector's elements singly."""
        b, bits = self.b, _BITS[STORAGE[storage][0]]
        if count is None:
            for _ in range(self.lanes):
                b.store_int(target, b.load_int(source, bits), bits)
                target, source = target + step, source + stride
            return
        with b.loop(count) as lane:
            b.store_int(target + lane * step, b.load_int(source + lane * stride, bits), bits)
