"""The way into the stub, the search for a program, and the ways out."""

from collections.abc import Callable
from typing import Any

from jitkern.runtime import cpython as py
from jitkern.runtime.stub.comparing import Comparing
from jitkern.runtime.stub.machine import (
    ARGUMENTS,
    CALLABLE,
    COUNT,
    CURSOR,
    CURSOR_HOME,
    FRAME,
    FRAME_BYTES,
    IP,
    NAMES,
    OUTGOING,
    PROGRAM,
    RESULT_COUNT,
    RESULTS,
    SAVED,
    TRIES,
    ZERO,
    active_trace,
    tracing,
)
from jitkern.runtime.stub.running import Running
from jitkern.runtime.workers import enter, leave, word
from jitkern.x86 import Label, Mem, Reg
from jitkern.x86.registers import eax, esi, r12, r13, r14, r15, r15d, rax, rbp, rbx, rcx, rdi, rdx, rsi, rsp


class Stub(Comparing, Running):
    """The whole stub: its `code`, and where each of its `handlers` is in that."""

    def __init__(self, on_miss: Callable[..., Any], on_failure: Callable[..., Any]) -> None:
        super().__init__()
        asm, self._return = self.asm, Label()
        self._search()
        self._ways_out(on_miss, on_failure)
        self._subroutines()
        labels = {name[3:]: Label() for name in dir(Stub) if name.startswith("op_")}
        for name, label in labels.items():
            asm.align(16)
            asm.bind(label)
            getattr(self, f"op_{name}")()
        self.code = asm.finish()
        self.handlers = {name: asm.offset(label) for name, label in labels.items()}

    def _search(self) -> None:
        """Set up the frame, and try each program in turn unless a trace is under way on this thread."""
        asm, attempt, miss = self.asm, Label(), self._miss
        maybe_traced, not_traced = Label(), Label()
        enter(asm, FRAME_BYTES + OUTGOING)
        asm.LEA(rbp, Mem(0, rsp, OUTGOING))
        asm.BTR(rdx, 63)  # a flag of the vectorcall protocol
        asm.XOR(r15d, r15d)
        slots = {ZERO: r15, FRAME: rbp, CALLABLE: rdi, ARGUMENTS: rsi, COUNT: rdx, NAMES: rcx}
        for slot, value in slots.items():
            asm.MOV(word(rbp, slot), value)
        asm.MOV(rax, id(tracing))
        asm.CMP(word(rax, py.LENGTH), 0)
        asm.JNE(maybe_traced)
        asm.bind(not_traced)
        self._vectorcall_field(CURSOR_HOME, rdi)
        asm.MOV(CURSOR, word(CURSOR_HOME, 8))  # start at the last hit: loops meet their programs in order
        asm.MOV(rax, word(rdi, py.VALUE))
        asm.MOV(TRIES, word(rax, py.LENGTH))
        asm.bind(attempt)
        asm.DEC(TRIES)
        asm.JS(miss)
        asm.MOV(rax, word(rbp, CALLABLE))
        asm.MOV(rax, word(rax, py.VALUE))
        asm.CMP(CURSOR, word(rax, py.LENGTH))
        asm.CMOVAE(CURSOR, r15)
        asm.MOV(rax, Mem(8, rax, py.TUPLE_ITEMS, CURSOR, 8))
        asm.MOV(word(rbp, PROGRAM), rax)
        asm.MOV(IP, word(rax, py.TUPLE_ITEMS))
        asm.ADD(IP, py.BYTES_DATA)
        asm.JMP(word(IP))
        asm.bind(self._differs)
        asm.INC(CURSOR)
        asm.JMP(attempt)

        asm.bind(maybe_traced)
        asm.MOV(rdi, id(active_trace))
        asm.XOR(esi, esi)
        asm.LEA(rdx, Mem(0, rbp, SAVED))
        self._call("PyContextVar_Get")
        self._release(word(rbp, SAVED))  # the context still holds it
        asm.MOV(rax, id(None))
        asm.CMP(rax, word(rbp, SAVED))
        asm.JNE(miss)
        asm.MOV(rdi, word(rbp, CALLABLE))
        asm.JMP(not_traced)

    def _ways_out(self, on_miss: Callable[..., Any], on_failure: Callable[..., Any]) -> None:
        """Return to CPython, perhaps after handing the call to one of these functions."""
        asm, ask_python = self.asm, Label()
        asm.bind(self._raised)
        self._discard_results()
        asm.ADD(rsp, FRAME_BYTES)
        asm.XOR(eax, eax)
        asm.JMP(self._return)
        asm.bind(self._failed)
        self._discard_results()
        asm.MOV(rdi, id(on_failure))
        asm.JMP(ask_python)
        asm.bind(self._miss)
        asm.MOV(rdi, id(on_miss))
        asm.bind(ask_python)
        for register, slot in ((rsi, CALLABLE), (r13, ARGUMENTS), (r14, COUNT), (r15, NAMES)):
            asm.MOV(register, word(rbp, slot))
        asm.ADD(rsp, FRAME_BYTES)  # calls nest in a trace, and a frame for each would overflow the stack
        self._call("PyMethod_New")
        asm.TEST(rax, rax)
        asm.JZ(self._return)
        asm.MOV(rbx, rax)
        for register, value in ((rdi, rax), (rsi, r13), (rdx, r14), (rcx, r15)):
            asm.MOV(register, value)
        self._vectorcall_field(rax, rdi)
        asm.CALL(word(rax))
        self._release_keeping_result(rbx)
        asm.bind(self._return)
        leave(asm, OUTGOING)
        asm.RET()

    def _discard_results(self) -> None:
        asm, again, done = self.asm, Label(), Label()
        asm.CALL(self._clean_up)
        asm.bind(again)
        asm.DEC(RESULT_COUNT)
        asm.JS(done)
        self._release(Mem(8, rbp, RESULTS, RESULT_COUNT, 8))
        asm.JMP(again)
        asm.bind(done)
        self._release(word(rbp, PROGRAM))

    def _release_keeping_result(self, value: Reg | Mem) -> None:
        self.asm.MOV(r12, rax)
        self._release(value)
        self.asm.MOV(rax, r12)

    def _vectorcall_field(self, target: Reg, instance: Reg) -> None:
        self.asm.MOV(target, word(instance, py.TYPE))
        self.asm.MOV(target, word(target, py.VECTORCALL_OFFSET))
        self.asm.ADD(target, instance)
