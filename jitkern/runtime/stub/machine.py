"""The stub's frame and registers, and the pieces that all handlers are made of."""

from contextvars import ContextVar
from typing import Any

import numpy as np

from jitkern.runtime.libc import address_of
from jitkern.runtime.workers import word
from jitkern.x86 import REFERENCE, Assembler, Label, Mem, Reg
from jitkern.x86.registers import r9, r12, r13, r14, r15, rax, rbp, rbx, rcx, rdi

# The frame, at rbp: fixed slots, the operands being gathered, the results so far, and the program's slots.
(ZERO, FRAME, CALLABLE, ARGUMENTS, COUNT, NAMES, PROGRAM, ARENA, THREAD_STATE, SAVED, HELD) = range(0, 88, 8)
GATHERED, RESULTS, SLOTS, FRAME_BYTES = 128, 128 + 8 * 512, 128 + 8 * 1024, 48 << 10
OUTGOING = 16  # for a call's arguments past the sixth

ALIGN_FROM = 4096  # a smaller result gains less from alignment than the second allocation costs
RELEASE_GIL_FROM = 10_000  # nanoseconds
SETTLED = 2048  # calls with the same sizes, after which a plan of their own has paid for itself
MAX_SPARE_ARENA = 128 << 20

# Words that all calls share, under the GIL: the count of hits, and an arena that nobody is using.
HITS, SPARE_ARENA = 0, 8
shared = np.zeros(2, np.int64)
# Calls inside a trace must reach Python. Looking up the variable takes a call, so the list says whether to.
active_trace: ContextVar[Any] = ContextVar("active_trace", default=None)
tracing: list[None] = []  # an entry for each trace under way, on any thread

IP, TRIES, CURSOR, CURSOR_HOME, RESULT_COUNT = rbx, r12, r13, r14, r15


class Machine:
    """Emits the stub. Each `op_` method of a subclass is a handler, whose docstring lists its operands."""

    def __init__(self) -> None:
        self.asm = Assembler(REFERENCE)
        self._differs, self._miss = Label(), Label()  # try the next program; go to Python
        self._failed, self._raised = Label(), Label()  # a kernel refused its data; an exception is set

    def _next(self, words: int) -> None:
        self.asm.ADD(IP, 8 * words)
        self.asm.JMP(word(IP))

    def _at(self, position: int) -> Mem:
        return word(IP, 8 * position)

    def _operand(self, register: Reg, position: int) -> None:
        self.asm.MOV(register, self._at(position))
        self.asm.MOV(register, Mem(8, rbp, 0, register))
        self.asm.ADD(register, self._at(position + 1))

    def _object(self, register: Reg) -> None:
        """Load the object to which the first operand points."""
        self._operand(register, 1)
        self.asm.MOV(register, word(register))

    def _store(self, position: int, value: Reg) -> None:
        self.asm.MOV(r9, self._at(position))
        self.asm.MOV(Mem(8, rbp, 0, r9), value)

    def _call(self, function: str | int) -> None:
        self.asm.MOV(rax, address_of(function) if isinstance(function, str) else function)
        self.asm.CALL(rax)

    def _release(self, value: Reg | Mem) -> None:
        self.asm.MOV(rdi, value)
        self._call("Py_DecRef")

    def _gather(self) -> None:
        """Evaluate a count and that many operands into GATHERED, and stop at the last word of them."""
        asm, again = self.asm, Label()
        asm.MOV(rcx, self._at(1))
        asm.LEA(rdi, Mem(0, rbp, GATHERED))
        asm.bind(again)
        self._operand(rax, 2)
        asm.MOV(word(rdi), rax)
        asm.ADD(IP, 16)
        asm.ADD(rdi, 8)
        asm.DEC(rcx)
        asm.JNZ(again)
