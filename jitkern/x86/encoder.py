"""Turns one instruction into bytes, quickly: instructions, forms and operands are each memoized."""

import operator
from bisect import bisect_right
from collections.abc import Hashable
from functools import cache, lru_cache
from typing import Any

from jitkern.x86 import forms, peachpy_adapter
from jitkern.x86.fields import fields_of
from jitkern.x86.isa import Isa
from jitkern.x86.operands import REGISTER_BYTES, VECTOR_KINDS, Label, Masked, Mem, Operand, Reg, unmasked
from jitkern.x86.registers import k0, rsp

_MEMO_ENTRIES = 1 << 15
# The values at which an immediate may start to need another encoding.
_EDGES_OF_WIDTHS = {
    edge for bits in (8, 16, 32, 64) for edge in (-(2 ** (bits - 1)), 2 ** (bits - 1), 2**bits - 128, 2**bits)
}
_IMMEDIATE_EDGES = sorted({0, 1, 2, 3, 4, 16, 2**64 - 2**31, *_EDGES_OF_WIDTHS})


class Encoder:
    """Encodes instructions for one target. `memo` maps (name, operands) to those seen lately."""

    def __init__(self, isa: Isa) -> None:
        self.isa = isa
        self.memo: dict[tuple[str, tuple[Operand, ...]], bytes] = {}
        self._forms: dict[tuple[Hashable, ...], peachpy_adapter.Encoding] = {}

    def encode(self, name: str, operands: tuple[Operand, ...]) -> bytes:
        """Encode an instruction and remember it. A label as a base stands for RIP itself."""
        try:
            form: list[Hashable] = [name]
            fields = []
            for operand in operands:
                operand_class, operand_fields = _prepare(operand)
                form.append(operand_class)
                fields.append(operand_fields)
            encoding = self._forms.get(tuple(form))
            if encoding is None:
                plain = [_plain(operand) for operand in operands]
                encoding = self._forms[tuple(form)] = forms.choose(self.isa, name, plain)
            if "GATHER" in name or "SCATTER" in name:
                _check_gather_or_scatter(operands)
        except ValueError as error:
            raise ValueError(f"cannot encode {name} {', '.join(map(repr, operands))}: {error}") from None
        if len(self.memo) >= _MEMO_ENTRIES:
            self.memo.clear()
        code = self.memo[name, operands] = bytes(encoding(fields))
        return code


@cache
def encoder_for(isa: Isa) -> Encoder:
    """Return the encoder that all assemblers for `isa` share."""
    return Encoder(isa)


def _plain(operand: Any) -> Operand:
    """Turn NumPy's integers into Python's."""
    if isinstance(operand, (int, Mem, Reg, Masked)):
        return operand
    if not hasattr(operand, "__index__"):
        raise TypeError(f"an operand must be a Reg, Mem, Masked or integer, not {operand!r}")
    return operator.index(operand)


@lru_cache(maxsize=1 << 13)
def _prepare(operand: Operand) -> tuple[Hashable, Any]:
    """Check an operand, and return its class and its bit fields."""
    operand = _plain(operand)
    return _classify(operand), fields_of(operand)


def _classify(operand: Operand) -> Hashable:
    """Return all that the choice of an encoding may depend on."""
    if isinstance(operand, Mem):
        return _classify_memory(operand)
    if isinstance(operand, Reg):
        return _classify_register(operand)
    if isinstance(operand, Masked):
        return _classify_masked(operand)
    if not (isinstance(operand, int) and -(2**63) <= operand < 2**64):
        raise ValueError("the immediate must fit in 64 bits")
    return bisect_right(_IMMEDIATE_EDGES, operand)


@cache
def _classify_register(register: Reg) -> str:
    kind, index = register
    count = 32 if kind in VECTOR_KINDS else 8 if kind == "k" else 16
    if kind not in REGISTER_BYTES or index not in range(count):
        raise ValueError(f"there is no register {register}")
    if kind in ("xmm", "ymm") and index >= 16:
        return f"{kind} that needs EVEX"
    if (index == 0 and kind not in ("ymm", "zmm", "k")) or register == ("r8", 1):
        return f"{kind} number {index}"  # the accumulator, cl and xmm0 have forms of their own
    return kind


def _classify_memory(memory: Mem) -> Hashable:
    size, base, disp, index, scale, broadcast = memory
    if not -(2**31) <= operator.index(disp) < 2**31:
        raise ValueError("the displacement must fit in 32 signed bits")
    return size, broadcast, _classify_address(base, index, scale)


@cache
def _classify_address(base: Reg | Label | None, index: Reg | None, scale: int) -> str:
    if isinstance(base, Label):
        if index is not None:
            raise ValueError("an address based on a label cannot have an index")
    elif base is not None and not (isinstance(base, Reg) and _classify_register(base).startswith("r64")):
        raise ValueError("the base must be a 64-bit register or a label")
    if index is None:
        return "scalar"
    if not isinstance(index, Reg) or index.kind not in ("r64", *VECTOR_KINDS) or index == rsp:
        raise ValueError("the index must be a vector register, or a 64-bit register other than rsp")
    if scale not in (1, 2, 4, 8):
        raise ValueError("the scale must be 1, 2, 4 or 8")
    index_class = _classify_register(index)
    return "scalar" if index.kind == "r64" else index_class


def _classify_masked(masked: Masked) -> Hashable:
    operand, mask, zero = masked
    if not isinstance(mask, Reg) or _classify_register(mask) != "k":
        raise ValueError("the mask must be a k register")
    if not (isinstance(operand, Mem) or (isinstance(operand, Reg) and operand.kind in ("k", *VECTOR_KINDS))):
        raise ValueError("only vector registers, k registers and memory can be masked")
    if zero and (mask == k0 or isinstance(operand, Mem)):
        raise ValueError("zeroing needs a register destination and a mask other than k0")
    return "zeroed" if zero else "merged", _classify(operand)


def _check_gather_or_scatter(operands: tuple[Operand, ...]) -> None:
    """Refuse the operands on which the CPU would fault."""
    first = operands[0]
    if len(operands) < 3 and not (isinstance(first, Masked) and first.mask != k0):
        raise ValueError("it needs a mask other than k0")
    bare = [unmasked(operand) for operand in operands]
    if isinstance(bare[0], Reg):
        registers = [operand.index if isinstance(operand, Mem) else operand for operand in bare]
        if len({register.index for register in registers if isinstance(register, Reg)}) < len(registers):
            raise ValueError("a gather's destination, index and mask must be different registers")
