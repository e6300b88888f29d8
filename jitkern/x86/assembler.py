"""Collects instructions, labels and constants, and lays them out as position-independent code."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from jitkern.x86 import peachpy_adapter
from jitkern.x86.encoder import encoder_for
from jitkern.x86.isa import Isa
from jitkern.x86.operands import Label, Masked, Mem, Operand, Reg

MAX_ALIGNMENT = 64  # what code memory guarantees for the first byte
_RIP = Label("rip")
# Stands in for a label's distance. No prefix, opcode and ModRM bytes spell it, so a search finds the field.
_PLACEHOLDER = 0x7B7B7B7B
_PLACEHOLDER_BYTES = _PLACEHOLDER.to_bytes(4, "little")
_TRAP = b"\xcc"


class _Branch(NamedTuple):
    name: str
    target: Label


class _Reference(NamedTuple):
    """A RIP-relative operand, which starts `field` bytes before its instruction's `end` in a block."""

    block: int
    end: int
    field: int
    memory: Mem


class Assembler:
    """Assembles code for `isa`. `asm.VADDPS(a, b, c)` is short for `asm.emit("VADDPS", a, b, c)`.

    Operands are in Intel order. An instruction that is invalid, or that `isa` lacks, is a ValueError.
    """

    def __init__(self, isa: Isa) -> None:
        self.isa = isa
        self._encoder = encoder_for(isa)
        self._memo = self._encoder.memo
        # Blocks of finished bytes. Between each two is a gap: a branch, or an alignment to pad to.
        self._block = bytearray()
        self._blocks = [self._block]
        self._gaps: list[_Branch | int] = []
        self._labels: dict[Label, tuple[int, int]] = {}  # a block, and an offset in it
        self._references: list[_Reference] = []
        self._constants: dict[tuple[bytes, int], Label] = {}
        self._offsets: dict[Label, int] = {}

    def __getattr__(self, name: str) -> Callable[..., None]:
        if not name.isupper():
            raise AttributeError(f"'Assembler' object has no attribute {name!r}")
        return partial(self.emit, name.replace("_", " "))  # as in REP_MOVSB

    def emit(self, name: str, *operands: Operand) -> None:
        """Append one instruction."""
        code = self._memo.get((name, operands))
        if code is not None:
            self._block += code
            return
        for position, operand in enumerate(operands):
            if type(operand) is Masked:
                operand = operand.operand
            if type(operand) is Mem and type(operand.base) is Label:
                return self._emit_reference(name, operands, position, operand)
            if type(operand) is Label:
                return self._emit_branch(name, operands, operand)
        self._block += self._encoder.encode(name, operands)

    def lock(self) -> None:
        """Make the next instruction atomic."""
        self._block += b"\xf0"

    def bind(self, label: Label) -> None:
        """Put `label` at the next instruction."""
        if label in self._labels:
            raise ValueError(f"{label} is already bound")
        self._labels[label] = len(self._gaps), len(self._block)

    def align(self, alignment: int) -> None:
        """Pad with NOPs up to a multiple of `alignment` bytes."""
        _check_alignment(alignment)
        self._add_gap(alignment)

    def constant(self, data: bytes, align: int | None = None) -> Label:
        """Return the label of `data`, which is placed once, after the code.

        By default it is aligned to its size, rounded up to a power of two and at most 64.
        """
        if align is None:
            align = min(1 << (len(data) - 1).bit_length(), MAX_ALIGNMENT)
        _check_alignment(align)
        return self._constants.setdefault((bytes(data), align), Label("constant"))

    def finish(self) -> bytes:
        """Return the code, followed by its constants."""
        starts = self._lay_out()
        self._offsets = {label: starts[block] + offset for label, (block, offset) in self._labels.items()}
        code = bytearray(self._blocks[0])
        for gap, block, start in zip(self._gaps, self._blocks[1:], starts[1:], strict=True):
            code += self._fill(gap, start - len(code), start) + block
        if self._constants:
            code += _TRAP  # marks the end of the code in listings
        for (data, align), label in sorted(self._constants.items(), key=lambda item: -item[0][1]):
            code += _TRAP * (-len(code) % align)
            self._offsets[label] = len(code)
            code += data
        for block_index, offset, field, memory in self._references:
            assert isinstance(memory.base, Label)
            end = starts[block_index] + offset
            distance = self.offset(memory.base) + int(memory.disp) - end
            code[end - field : end - field + 4] = distance.to_bytes(4, "little", signed=True)
        return bytes(code)

    def offset(self, label: Label) -> int:
        """Return where `label` is in the finished code."""
        if label not in self._offsets:
            raise ValueError(f"{label} is not bound, or the code is not finished")
        return self._offsets[label]

    def _add_gap(self, gap: _Branch | int) -> None:
        self._gaps.append(gap)
        self._block = bytearray()
        self._blocks.append(self._block)

    def _emit_branch(self, name: str, operands: tuple[Operand, ...], target: Label) -> None:
        if len(operands) != 1 or not name.startswith(("J", "CALL")):
            raise ValueError(f"{name} cannot take a label; its contents are Mem(size, label)")
        self._add_gap(_Branch(name, target))

    def _emit_reference(self, name: str, operands: tuple[Operand, ...], position: int, memory: Mem) -> None:
        """Encode with a placeholder for the label, so that all labels share one memo entry."""
        stand_in: Operand = _stand_in(memory.size, memory.index, memory.broadcast)
        if type(masked := operands[position]) is Masked:
            stand_in = masked._replace(operand=stand_in)  # type: ignore[arg-type]
        operands = (*operands[:position], stand_in, *operands[position + 1 :])
        code = self._memo.get((name, operands)) or self._encoder.encode(name, operands)
        self._block += code
        field = len(code) - code.index(_PLACEHOLDER_BYTES)
        self._references.append(_Reference(len(self._gaps), len(self._block), field, memory))

    def _lay_out(self) -> list[int]:
        """Return each block's offset. Branches start short, and grow until all reach their targets."""
        branches = {index: gap for index, gap in enumerate(self._gaps) if isinstance(gap, _Branch)}
        for branch in branches.values():
            if branch.target not in self._labels:
                raise ValueError(f"{branch.name} goes to {branch.target}, which is not bound")
        sizes = {index: len(peachpy_adapter.branch(branch.name, 0)) for index, branch in branches.items()}
        while True:
            starts = [0]
            for index, gap in enumerate(self._gaps):
                end = starts[-1] + len(self._blocks[index])
                starts.append(end + (sizes[index] if isinstance(gap, _Branch) else -end % gap))
            too_far = []
            for index, (name, target) in branches.items():
                block, offset = self._labels[target]
                if not -128 <= starts[block] + offset - starts[index + 1] < 128:
                    too_far.append(index)
                    sizes[index] = len(peachpy_adapter.branch(name, _PLACEHOLDER))
            if not too_far:
                return starts
            for index in too_far:
                del branches[index]

    def _fill(self, gap: _Branch | int, size: int, end: int) -> bytes:
        """Return the `size` bytes of a gap that ends at offset `end`."""
        if not isinstance(gap, _Branch):
            return peachpy_adapter.nops(size)
        # The distance is a branch's last field: one byte in the two-byte form, else four.
        example, width = (0, 1) if size < 5 else (_PLACEHOLDER, 4)
        distance = self._offsets[gap.target] - end
        opcode = peachpy_adapter.branch(gap.name, example)[:-width]
        return opcode + distance.to_bytes(width, "little", signed=True)


@cache
def _stand_in(size: int, index: Reg | None, broadcast: int) -> Mem:
    return Mem(size, _RIP, _PLACEHOLDER, index, broadcast=broadcast)


def _check_alignment(alignment: int) -> None:
    if alignment not in (1, 2, 4, 8, 16, 32, MAX_ALIGNMENT):
        raise ValueError(f"an alignment must be a power of two up to {MAX_ALIGNMENT}, not {alignment!r}")
