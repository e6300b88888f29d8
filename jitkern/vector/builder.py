"""The builder: a kernel's parameters, constants and variables."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Sequence
from typing import Any, overload

import numpy as np

from jitkern.runtime.sizes import round_up
from jitkern.vector import memory as access
from jitkern.vector.assemble import assemble
from jitkern.vector.control import Control
from jitkern.vector.dtypes import INTEGER, STORAGE, DType, encode, lane_size, register_name
from jitkern.vector.ir import (
    ARGUMENTS,
    FRAME_HEADER,
    KIND_BYTES,
    STACK,
    Argument,
    Operand,
    Table,
    View,
    vector_kind,
)
from jitkern.vector.mask import Mask
from jitkern.vector.scalar import Int, IntLike, known
from jitkern.vector.value import V, Value
from jitkern.vector.vec import Vec, VecLike
from jitkern.x86 import Isa

BUFFER_LIMIT = 64 * 1024  # kernels must run on threads with small stacks
_PARAMETER_REGISTERS = (6, 2, 1)  # rsi, rdx, rcx


class Builder(Control):
    """Records one kernel, `int64 kernel(const int64 *args, int64 begin, int64 end, void *scratch)`.

    `begin`, `end` and `scratch` are those parameters, and `arguments` is `args`.
    """

    def __init__(self, isa: Isa) -> None:
        super().__init__(isa)
        self.begin, self.end, self.scratch = (Int(self, self.new("r64")) for _ in range(3))
        self.arguments = self.derived(None, "args", lambda: Int(self, self.address_of(ARGUMENTS)))
        self._buffer_bytes = 0

    load, store, broadcast = access.load, access.store, access.broadcast
    load_int, store_int = access.load_int, access.store_int
    load_mask, store_mask, store_masks = access.load_mask, access.store_mask, access.store_masks
    gather, scatter, copy_bytes = access.gather, access.scatter, access.copy_bytes
    memory, prefetch, fence = access.memory, access.prefetch, access.fence

    def finish(self) -> bytes:
        """Return the machine code. The builder is spent afterwards."""
        if self.scope is not self.outermost or not self.scope.open:
            raise ValueError("b.finish must be called once, outside every loop and branch")
        self.scope.open = False
        virtuals = [each.view.virtual for each in (self.begin, self.end, self.scratch)]
        parameters = dict(zip(virtuals, _PARAMETER_REGISTERS, strict=True))
        stack_used = FRAME_HEADER + self._buffer_bytes if self._buffer_bytes or self._sets_mxcsr else 0
        return assemble(self.isa, self.code, parameters, self._exits, stack_used)

    def arg(self, position: int) -> Int:
        """Return `args[position]`."""
        return Int(self, self.fetched("r64", Argument(operator.index(position))))

    def args(self, count: int) -> list[Int]:
        """Return the first `count` of `args`."""
        return [self.arg(position) for position in range(count)]

    def lanes(self, dtype: DType) -> int:
        """Return the lanes in a full vector."""
        return self.isa.vector_bytes // lane_size(dtype)

    def lane_count(self, dtype: str, lanes: int | None) -> int:
        """Return `lanes`, checked, or by default those of a full vector."""
        most = self.lanes(dtype)
        if lanes is not None and (lanes not in (1, 2, 4, 8, 16) or lanes > most):
            raise ValueError(f"lanes must be a power of two, at most {most} for {dtype}, not {lanes}")
        return most if lanes is None else lanes

    def estimate_bits(self, dtype: DType) -> int:
        """Return the good bits of `reciprocal_estimate` and `rsqrt_estimate`."""
        if self.avx512:
            return 14
        return 11 if register_name(dtype) == "float32" else 51  # AVX2 divides in float64

    def vec(self, view: View, dtype: str, lanes: int) -> Vec:
        """Return the vector that lives in a register."""
        return Vec(self, view, dtype, lanes)

    def _constant(self, data: bytes, dtype: str, lanes: int) -> Vec:
        kind = vector_kind(len(data))
        return Vec(self, self.fetched(kind, data.ljust(KIND_BYTES[kind], b"\0")), dtype, lanes)

    def full(self, value: VecLike, dtype: DType, lanes: int | None = None) -> Vec:
        """Return a number, or an Int converted to `dtype`, in every lane."""
        name = register_name(dtype)
        lanes, size = self.lane_count(name, lanes), STORAGE[name][0]
        if not isinstance(value, Int):
            return self._constant(encode([value], name) * max(lanes, 16 // size), name, lanes)
        if name != INTEGER[size]:
            mnemonic = "vcvtsi2ss" if size == 4 else "vcvtsi2sd"
            first = self.emit(mnemonic, "xmm", self.zeros(name, 1), value)
        elif self.avx512:
            source = View(value.view.virtual, f"r{8 * size}")
            mnemonic = "vpbroadcastd" if size == 4 else "vpbroadcastq"
            return Vec(self, self.emit(mnemonic, vector_kind(size * lanes), source), name, lanes)
        else:
            first = self.emit("vmovq", "xmm", value)
        return self.spread(Vec(self, first, name, 1), lanes)

    def spread(self, x: Vec, lanes: int | None = None) -> Vec:
        """Return lane 0 of `x` in every one of `lanes` lanes."""
        lanes = self.lane_count(x.dtype, lanes)
        mnemonic = "vbroadcastss" if x.itemsize == 4 else "vpbroadcastq"
        first = View(x.view.virtual, "xmm")
        return x.at(self.emit(mnemonic, vector_kind(x.itemsize * lanes), first), lanes=lanes)

    def zeros(self, dtype: DType, lanes: int | None = None) -> Vec:
        """Return 0 in every lane."""
        return self.full(0, dtype, lanes)

    def vector(self, values: Sequence[float], dtype: DType) -> Vec:
        """Return a constant with one of `values` in each lane."""
        name = register_name(dtype)
        return self._constant(encode(list(values), name), name, self.lane_count(name, len(values)))

    def iota(self, dtype: DType, lanes: int | None = None) -> Vec:
        """Return 0, 1, 2, ..."""
        return self.vector(range(self.lane_count(register_name(dtype), lanes)), dtype)

    def mask(self, flags: Sequence[bool], dtype: DType) -> Mask:
        """Return a constant mask for vectors of `dtype`."""
        size = lane_size(dtype)
        if self.avx512:
            bits = sum(1 << lane for lane, flag in enumerate(flags) if flag)
            view = self.fetched("k", bits.to_bytes(2, "little"))
        else:
            view = self.vector([-1 if flag else 0 for flag in flags], INTEGER[size]).view
        return Mask(self, view, size, len(flags))

    def first(self, count: IntLike, dtype: DType, lanes: int | None = None) -> Mask:
        """Return the mask of the lanes below `count`, which may be any 32-bit number."""
        integer = INTEGER[lane_size(dtype)]
        width, number = self.lane_count(integer, lanes), known(count)
        if number is not None:
            return self.mask([lane < number for lane in range(width)], integer)
        limit = self.int(count)
        return self.derived(
            limit, (integer, width), lambda: self.full(limit, integer, width) > self.iota(integer, width)
        )

    def table(self, data: bytes | np.ndarray[Any, Any]) -> Int:
        """Return the address of constant bytes that are kept beside the code."""
        return Int(self, self.fetched("r64", Table(data if isinstance(data, bytes) else data.tobytes())))

    def buffer(self, size: int) -> Int:
        """Return the address of `size` bytes of stack, aligned to 64 and not initialised."""
        start = self._buffer_bytes
        if not 0 <= size <= BUFFER_LIMIT - start:
            raise ValueError(f"size must be 0 to {BUFFER_LIMIT - start} bytes, not {size}: use b.scratch")
        self._buffer_bytes += round_up(size, 64)
        return self.derived(None, start, lambda: Int(self, self.address_of(STACK, FRAME_HEADER + start)))

    @overload
    def var(self, initial: V) -> V: ...
    @overload
    def var(self, initial: builtins.int | np.integer[Any]) -> Int: ...
    def var(self, initial: Any) -> Value:
        """Return a variable that starts as `initial` and is assigned with `set`."""
        value = initial if isinstance(initial, Value) else self.int(initial)
        view = self.copy(value.view)
        view.virtual.mutable = True
        return value.at(view)

    @overload
    def raw(self, mnemonic: str, *operands: Value | Operand, like: V, tied: bool = False) -> V: ...
    @overload
    def raw(self, mnemonic: str, *operands: Value | Operand) -> None: ...
    def raw(
        self, mnemonic: str, *operands: Value | Operand, like: Value | None = None, tied: bool = False
    ) -> Value | None:
        """Emit one instruction on values, immediates and `b.memory` operands.

        With `like`, the instruction's first operand is a result of that type, and `operands` follow it;
        with `tied`, the result starts as a copy of the first of `operands`.
        """
        if like is None:
            self.effect(mnemonic, *operands)
            return None
        return like.at(self.emit(mnemonic, like.view.kind, *operands, form="tied" if tied else "plain"))

    def int(self, value: IntLike) -> Int:
        """Return an Int as it is, or the constant for a number."""
        if isinstance(value, Int):
            return value
        wrapped: builtins.int = (operator.index(value) + 2**63) % 2**64 - 2**63
        return Int(self, self.fetched("r64", wrapped))
