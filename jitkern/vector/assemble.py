"""From recorded instructions to machine code, with the System V frame around them."""

from __future__ import annotations

from jitkern.vector.allocate import Allocator
from jitkern.vector.ir import FRAME_HEADER, STACK, Instruction, Target, Virtual
from jitkern.vector.registers import Line, Registers
from jitkern.vector.simplify import simplify
from jitkern.x86 import Assembler, Isa, Label, Mem, Reg

_CALLEE_SAVED = (3, 5, 12, 13, 14, 15)
_RAX, _EAX = Reg("r64", 0), Reg("r32", 0)
_PAGE = 4096


def assemble(
    isa: Isa,
    code: list[Instruction],
    parameters: dict[Virtual, int],
    exits: dict[int, Target],
    stack_used: int,
) -> bytes:
    """Return the kernel whose body is `code`, which itself uses `stack_used` bytes of the frame."""
    assembler = Assembler(isa)
    spill_offset = max(stack_used, FRAME_HEADER)
    registers = Registers(isa, assembler, spill_offset)
    allocator = Allocator(simplify(code, embedded_broadcast=registers.avx512), registers)
    allocator.run(parameters)
    frame_size = registers.frame_size if stack_used or registers.frame_size > spill_offset else 0
    saved = [Reg("r64", index) for index in _CALLEE_SAVED if index in registers.used_general]
    lines = _prologue(saved, frame_size) + registers.lines + _epilogue(saved, frame_size, exits)
    for mnemonic, operands in lines + allocator.detours:
        if mnemonic == "bind" and isinstance(operands[0], Label):
            assembler.bind(operands[0])
        elif mnemonic == "align" and isinstance(operands[0], int):
            assembler.align(operands[0])
        else:
            assembler.emit(mnemonic.upper(), *operands)
    return assembler.finish()


def _prologue(saved: list[Reg], frame_size: int) -> list[Line]:
    lines: list[Line] = [("push", (register,)) for register in saved]
    if frame_size:
        lines += [("mov", (_RAX, STACK)), ("and", (STACK, -64)), ("sub", (STACK, frame_size))]
        # Touching each page in turn cannot step over a stack's guard page. The last store is kept.
        offsets = [*range(frame_size - _PAGE, 0, -_PAGE), 0]
        lines += [("mov", (Mem(8, STACK, offset), _RAX)) for offset in offsets]
    return lines


def _epilogue(saved: list[Reg], frame_size: int, exits: dict[int, Target]) -> list[Line]:
    leave = Label()
    lines: list[Line] = [("bind", (exits[0].label,))] if 0 in exits else []
    lines += [("xor", (_EAX, _EAX)), ("bind", (leave,))]
    if frame_size:
        lines.append(("mov", (STACK, Mem(8, STACK))))
    lines += [("pop", (register,)) for register in reversed(saved)]
    lines += [("vzeroupper", ()), ("ret", ())]
    for status, target in exits.items():
        if status:
            lines += [("bind", (target.label,)), ("mov", (_RAX, status)), ("jmp", (leave,))]
    return lines
