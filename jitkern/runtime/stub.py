"""The entry stub: one piece of machine code that CPython calls in place of a function's `__call__`.

It tries the function's programs in turn. A program is a table of words: instructions, each the address of a
handler below and then its operands. Those before `commit` compare the arguments with an accepted call's, and
any difference moves on to the next program, and at last to Python. Those after it allocate the results and
run the plan. An operand is two words, (slot, constant), and means a word of the frame plus the constant.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from jitkern.runtime import cpython as py
from jitkern.runtime import blocks, workers
from jitkern.runtime.libc import address_of
from jitkern.runtime.views import ALIGNMENT, address, numpy_dtype
from jitkern.runtime.workers import enter, leave, word
from jitkern.x86 import REFERENCE, Assembler, Label, Mem, Reg
from jitkern.x86.registers import (
    eax,
    ecx,
    edx,
    esi,
    r8,
    r8d,
    r9,
    r9d,
    r11,
    r12,
    r13,
    r14,
    r15,
    r15d,
    rax,
    rbp,
    rbx,
    rcx,
    rdi,
    rdx,
    rsi,
    rsp,
    xmm0,
)

# The frame, at rbp: fixed slots, the operands being gathered, the results so far, and the program's slots.
(ZERO, FRAME, CALLABLE, ARGUMENTS, COUNT, NAMES, PROGRAM, ARENA, THREAD_STATE, SAVED) = range(0, 80, 8)
GATHERED, RESULTS, SLOTS, FRAME_BYTES = 128, 128 + 8 * 512, 128 + 8 * 1024, 32 << 10
_OUTGOING = 16  # for a call's arguments past the sixth

ALIGN_FROM = 4096  # a smaller result gains less from alignment than the second allocation costs
RELEASE_GIL_FROM = 10_000  # nanoseconds
SETTLED = 2048  # calls with the same sizes, after which a plan of their own has paid for itself
MAX_SPARE_ARENA = 128 << 20

# Words that all calls share, under the GIL: the count of hits, and an arena that nobody is using.
HITS, SPARE_ARENA = 0, 8
shared = np.zeros(2, np.int64)
tracing: list[int] = []  # the threads that are tracing. While there is one, every call goes to Python.

_IP, _TRIES, _CURSOR, _CURSOR_HOME, _RESULT_COUNT = rbx, r12, r13, r14, r15


class Stub:
    """Generates the stub. Each `op_` method is a handler, whose docstring lists its operands."""

    def __init__(self, on_miss: Callable[..., Any], on_failure: Callable[..., Any]) -> None:
        self.asm = asm = Assembler(REFERENCE)
        self._differs, self._failed, self._no_memory, self._return = (Label() for _ in range(4))
        self._miss, self._new_bytes, self._clean_up = Label(), Label(), Label()
        self._search(on_miss, on_failure)
        self._subroutines()
        labels = {name[3:]: Label() for name in vars(Stub) if name.startswith("op_")}
        for name, label in labels.items():
            asm.align(16)
            asm.bind(label)
            getattr(self, f"op_{name}")()
        self.code = asm.finish()
        self.handlers = {name: asm.offset(label) for name, label in labels.items()}

    # Finding a program, and the ways out

    def _search(self, on_miss: Callable[..., Any], on_failure: Callable[..., Any]) -> None:
        asm, attempt, miss, ask_python = self.asm, Label(), self._miss, Label()
        enter(asm, FRAME_BYTES + _OUTGOING)
        asm.LEA(rbp, Mem(0, rsp, _OUTGOING))
        asm.BTR(rdx, 63)  # a flag of the vectorcall protocol
        asm.XOR(r15d, r15d)
        for slot, value in {
            ZERO: r15,
            FRAME: rbp,
            CALLABLE: rdi,
            ARGUMENTS: rsi,
            COUNT: rdx,
            NAMES: rcx,
        }.items():
            asm.MOV(word(rbp, slot), value)
        asm.MOV(rax, id(tracing))
        asm.CMP(word(rax, py.LENGTH), 0)
        asm.JNE(miss)
        self._vectorcall_field(_CURSOR_HOME, rdi)
        asm.MOV(_CURSOR, word(_CURSOR_HOME, 8))  # start at the last hit: loops meet their programs in order
        asm.MOV(rax, word(rdi, py.VALUE))
        asm.MOV(_TRIES, word(rax, py.LENGTH))
        asm.bind(attempt)
        asm.DEC(_TRIES)
        asm.JS(miss)
        asm.MOV(rax, word(rbp, CALLABLE))
        asm.MOV(rax, word(rax, py.VALUE))
        asm.CMP(_CURSOR, word(rax, py.LENGTH))
        asm.CMOVAE(_CURSOR, r15)
        asm.MOV(rax, Mem(8, rax, py.TUPLE_ITEMS, _CURSOR, 8))
        asm.MOV(word(rbp, PROGRAM), rax)
        asm.MOV(_IP, word(rax, py.TUPLE_ITEMS))
        asm.ADD(_IP, py.BYTES_DATA)
        asm.JMP(word(_IP))
        asm.bind(self._differs)
        asm.INC(_CURSOR)
        asm.JMP(attempt)

        asm.bind(self._no_memory)
        self._discard_results()
        asm.XOR(eax, eax)
        asm.JMP(self._return)
        asm.bind(self._failed)
        self._discard_results()
        asm.MOV(rdi, id(on_failure))
        asm.JMP(ask_python)
        asm.bind(miss)
        asm.MOV(rdi, id(on_miss))
        asm.bind(ask_python)
        asm.MOV(rsi, word(rbp, CALLABLE))
        self._call("PyMethod_New")
        asm.TEST(rax, rax)
        asm.JZ(self._return)
        asm.MOV(rbx, rax)
        asm.MOV(rdi, rax)
        for register, slot in ((rsi, ARGUMENTS), (rdx, COUNT), (rcx, NAMES)):
            asm.MOV(register, word(rbp, slot))
        self._vectorcall_field(rax, rdi)
        asm.CALL(word(rax))
        self._release_keeping_result(rbx)
        asm.bind(self._return)
        leave(asm, FRAME_BYTES + _OUTGOING)
        asm.RET()

    def _discard_results(self) -> None:
        asm, again, done = self.asm, Label(), Label()
        asm.CALL(self._clean_up)
        asm.bind(again)
        asm.DEC(_RESULT_COUNT)
        asm.JS(done)
        self._release(Mem(8, rbp, RESULTS, _RESULT_COUNT, 8))
        asm.JMP(again)
        asm.bind(done)
        self._release(word(rbp, PROGRAM))

    def _subroutines(self) -> None:
        asm, huge, has_gil, drop, done = self.asm, Label(), Label(), Label(), Label()
        asm.bind(self._new_bytes)  # returns an array of rax bytes, and room to align them
        asm.ADD(rax, ALIGNMENT)
        asm.CMP(rax, blocks.SMALLEST)
        asm.JGE(huge)
        asm.PUSH(rax)
        asm.MOV(rcx, rsp)
        asm.SUB(rsp, 16)
        asm.MOV(rsi, id(numpy_dtype("uint8")))
        asm.MOV(edx, 1)
        asm.XOR(r8d, r8d)
        self._new_array(data=False)
        asm.ADD(rsp, 24)
        asm.RET()
        asm.bind(huge)
        asm.MOV(rdi, id(blocks.take))
        asm.LEA(rsi, Mem(0, asm.constant(b"n\0")))  # the format of one size
        asm.MOV(rdx, rax)
        asm.MOV(r11, address_of("PyObject_CallFunction"))
        asm.XOR(eax, eax)
        asm.JMP(r11)

        asm.bind(self._clean_up)  # takes the GIL back, and leaves the arena for the next call
        asm.PUSH(rax)
        asm.MOV(rdi, word(rbp, THREAD_STATE))
        asm.TEST(rdi, rdi)
        asm.JZ(has_gil)
        self._call("PyEval_RestoreThread")
        asm.bind(has_gil)
        asm.MOV(rdi, word(rbp, ARENA))
        asm.TEST(rdi, rdi)
        asm.JZ(done)
        asm.MOV(rax, word(rdi, py.ARRAY_SHAPE))
        asm.CMP(word(rax), MAX_SPARE_ARENA)
        asm.JG(drop)
        self._swap_spare_arena(rdi)
        asm.bind(drop)
        self._call("Py_DecRef")
        asm.bind(done)
        asm.POP(rax)
        asm.RET()

    # Pieces of handlers

    def _next(self, words: int) -> None:
        self.asm.ADD(_IP, 8 * words)
        self.asm.JMP(word(_IP))

    def _at(self, position: int) -> Mem:
        return word(_IP, 8 * position)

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

    def _expect(self, value: Mem, position: int) -> None:
        self.asm.MOV(rcx, self._at(position))
        self.asm.CMP(value, rcx if value.size == 8 else ecx)
        self.asm.JNE(self._differs)

    def _call(self, function: str | int) -> None:
        self.asm.MOV(rax, address_of(function) if isinstance(function, str) else function)
        self.asm.CALL(rax)

    def _retain(self, value: Reg) -> None:
        """Add a reference, unless the object is immortal (then the count's low half is negative)."""
        asm, done = self.asm, Label()
        asm.CMP(Mem(4, value), 0)
        asm.JS(done)
        asm.INC(word(value))
        asm.bind(done)

    def _release(self, value: Reg | Mem) -> None:
        self.asm.MOV(rdi, value)
        self._call("Py_DecRef")

    def _release_keeping_result(self, value: Reg | Mem) -> None:
        self.asm.MOV(r12, rax)
        self._release(value)
        self.asm.MOV(rax, r12)

    def _vectorcall_field(self, target: Reg, instance: Reg) -> None:
        self.asm.MOV(target, word(instance, py.TYPE))
        self.asm.MOV(target, word(target, py.VECTORCALL_OFFSET))
        self.asm.ADD(target, instance)

    def _swap_spare_arena(self, register: Reg) -> None:
        self.asm.MOV(rcx, address(shared))
        self.asm.MOV(rdx, word(rcx, SPARE_ARENA))
        self.asm.MOV(word(rcx, SPARE_ARENA), register)
        self.asm.MOV(register, rdx)

    def _aligned_data(self, target: Reg, array: Reg) -> None:
        self.asm.MOV(target, word(array, py.ARRAY_DATA))
        self.asm.ADD(target, ALIGNMENT - 1)
        self.asm.AND(target, -ALIGNMENT)

    def _new_array(self, data: bool) -> None:
        """Make an array of dtype rsi, rank edx, shape rcx and strides r8; on the memory at r9 if `data`."""
        self._retain(rsi)
        self.asm.MOV(rdi, id(np.ndarray))
        if not data:
            self.asm.XOR(r9d, r9d)
        self.asm.MOV(word(rsp), py.WRITABLE if data else 0)
        self.asm.MOV(word(rsp, 8), 0)
        self._call(py.new_array_function())

    def _gather(self) -> None:
        """Evaluate a count and that many operands into GATHERED, and stop at the last word of them."""
        asm, again = self.asm, Label()
        asm.MOV(rcx, self._at(1))
        asm.LEA(rdi, Mem(0, rbp, GATHERED))
        asm.bind(again)
        self._operand(rax, 2)
        asm.MOV(word(rdi), rax)
        asm.ADD(_IP, 16)
        asm.ADD(rdi, 8)
        asm.DEC(rcx)
        asm.JNZ(again)

    def _push_result(self) -> None:
        self.asm.MOV(Mem(8, rbp, RESULTS, _RESULT_COUNT, 8), rax)
        self.asm.INC(_RESULT_COUNT)

    def _check_allocation(self) -> None:
        self.asm.TEST(rax, rax)
        self.asm.JZ(self._no_memory)

    def _require(self, jump_unless: str) -> None:
        self._operand(rax, 1)
        self._operand(rcx, 3)
        self.asm.CMP(rax, rcx)
        self.asm.emit(jump_unless, self._differs)
        self._next(5)

    def _arithmetic(self, *instructions: str) -> None:
        self._operand(rax, 1)
        self._operand(rcx, 3)
        for instruction in instructions:
            self.asm.emit(instruction, rax, rcx)
        self._store(5, rax)
        self._next(6)

    # Comparing arguments

    def op_form(self) -> None:
        """The numbers of positional and keyword arguments."""
        asm, counted = self.asm, Label()
        self._expect(word(rbp, COUNT), 1)
        asm.MOV(rax, word(rbp, NAMES))
        asm.TEST(rax, rax)
        asm.JZ(counted)
        asm.MOV(rax, word(rax, py.LENGTH))
        asm.bind(counted)
        asm.CMP(rax, self._at(2))
        asm.JNE(self._differs)
        self._next(3)

    def op_array(self) -> None:
        """Where it is; type, rank, dtype, flags; the slot for its data; (offset, word) pairs of its shape and
        strides, ending in -1."""
        asm, again, done = self.asm, Label(), Label()
        self._object(rax)
        self._expect(word(rax, py.TYPE), 3)
        self._expect(Mem(4, rax, py.ARRAY_NDIM), 4)
        asm.MOV(rdx, word(rax, py.ARRAY_DTYPE))
        self._expect(word(rdx, py.DTYPE_IDENTITY), 5)
        asm.MOV(ecx, Mem(4, rax, py.ARRAY_FLAGS))
        asm.NOT(ecx)
        asm.TEST(Mem(4, _IP, 8 * 6), ecx)
        asm.JNZ(self._differs)
        asm.MOV(rdx, word(rax, py.ARRAY_DATA))
        self._store(7, rdx)
        asm.MOV(rax, word(rax, py.ARRAY_SHAPE))
        asm.MOV(Mem(8, rbp, 8, r9), rax)  # the slot after the data's
        asm.MOV(rdx, self._at(8))
        asm.TEST(rdx, rdx)
        asm.JS(done)
        asm.bind(again)
        self._expect(Mem(8, rax, 0, rdx), 9)
        asm.ADD(_IP, 16)
        asm.MOV(rdx, self._at(8))
        asm.TEST(rdx, rdx)
        asm.JNS(again)
        asm.bind(done)
        self._next(9)

    def op_instance(self) -> None:
        """Where it is; its exact type; the slot for the object."""
        self._object(rax)
        self._expect(word(rax, py.TYPE), 3)
        self._store(4, rax)
        self._next(5)

    def op_value(self) -> None:
        """Where it is; an object that it must equal, of a type whose comparison runs no Python code."""
        asm, equal = self.asm, Label()
        self._object(rdi)
        asm.MOV(rsi, self._at(3))
        asm.CMP(rdi, rsi)
        asm.JE(equal)
        asm.MOV(rax, word(rdi, py.TYPE))
        asm.CMP(rax, word(rsi, py.TYPE))
        asm.JNE(self._differs)
        asm.MOV(edx, 2)  # Py_EQ
        self._call("PyObject_RichCompareBool")
        asm.CMP(eax, 1)
        asm.JNE(self._differs)
        asm.bind(equal)
        self._next(4)

    def op_holds(self) -> None:
        """An address; an operand that must be the word there."""
        self._object(rax)
        self._operand(rcx, 3)
        self.asm.CMP(rax, rcx)
        self.asm.JNE(self._differs)
        self._next(5)

    def op_load(self) -> None:
        """An address; the slot for the word there."""
        self._object(rax)
        self._store(3, rax)
        self._next(4)

    def op_length(self) -> None:
        """An address; the least and the greatest word that may be there; the slot for it."""
        self._object(rax)
        for bound, jump in ((3, "JL"), (4, "JG")):
            self.asm.CMP(rax, self._at(bound))
            self.asm.emit(jump, self._differs)
        self._store(5, rax)
        self._next(6)

    def op_integer(self) -> None:
        """A Python int; the slot for its value."""
        self._operand(rdi, 1)
        self.asm.LEA(rsi, Mem(0, rbp, SAVED))
        self._call("PyLong_AsLongLongAndOverflow")
        self.asm.CMP(Mem(4, rbp, SAVED), 0)
        self.asm.JNE(self._differs)
        self._store(3, rax)
        self._next(4)

    def op_item(self) -> None:
        """A dict; the address of three words: its position, and where the next key and value go."""
        self._operand(rdi, 1)
        self._operand(rsi, 3)
        self.asm.LEA(rdx, Mem(0, rsi, 8))
        self.asm.LEA(rcx, Mem(0, rsi, 16))
        self._call("PyDict_Next")
        self._next(5)

    def op_within(self) -> None:
        """The address of a float64, or of an int64 if the next is 1; low; high; whether it is between."""
        asm, loaded, answered = self.asm, Label(), Label()
        self._operand(rax, 1)
        asm.MOVSD(xmm0, word(rax))
        asm.CMP(self._at(3), 0)
        asm.JE(loaded)
        asm.CVTSI2SD(xmm0, word(rax))
        asm.bind(loaded)
        asm.XOR(eax, eax)
        asm.UCOMISD(xmm0, self._at(4))
        asm.JB(answered)  # NaN too
        asm.UCOMISD(xmm0, self._at(5))
        asm.JA(answered)
        asm.INC(eax)
        asm.bind(answered)
        asm.CMP(rax, self._at(6))
        asm.JNE(self._differs)
        self._next(7)

    def op_apart(self) -> None:
        """The start and the end of two stretches of memory that must not meet."""
        asm, apart = self.asm, Label()
        for end, start, jump, target in ((3, 5, "JLE", apart), (7, 1, "JG", self._differs)):
            self._operand(rax, end)
            self._operand(rcx, start)
            asm.CMP(rax, rcx)
            asm.emit(jump, target)
        asm.bind(apart)
        self._next(9)

    # Facts about sizes take two operands. Arithmetic takes two, and the slot for the result.

    def op_equal(self) -> None:
        self._require("JNE")

    def op_unequal(self) -> None:
        self._require("JE")

    def op_at_most(self) -> None:
        self._require("JG")

    def op_less(self) -> None:
        self._require("JGE")

    def op_add(self) -> None:
        self._arithmetic("ADD")

    def op_subtract(self) -> None:
        self._arithmetic("SUB")

    def op_multiply(self) -> None:
        self._arithmetic("IMUL")

    def op_min(self) -> None:
        self._arithmetic("CMP", "CMOVG")

    def op_max(self) -> None:
        self._arithmetic("CMP", "CMOVL")

    def op_divide(self) -> None:
        asm = self.asm
        self._operand(rax, 1)
        self._operand(rcx, 3)
        asm.TEST(rcx, rcx)
        asm.JLE(self._differs)
        asm.CQO()
        asm.IDIV(rcx)
        asm.SAR(rdx, 63)  # round down, as Python does
        asm.ADD(rax, rdx)
        self._store(5, rax)
        self._next(6)

    # Running the plan

    def op_settle(self) -> None:
        """Gathered: the cost, and the run-time sizes; then the address of two words: a hash of the last
        call's sizes, and how long they have stayed. Once that is long, Python makes a plan just for them."""
        asm, again, changed = self.asm, Label(), Label()
        self._gather()
        asm.XOR(eax, eax)
        asm.LEA(rcx, Mem(0, rbp, GATHERED + 8))
        asm.bind(again)
        asm.IMUL(rax, rax, 1_000_003)
        asm.ADD(rax, word(rcx))
        asm.ADD(rcx, 8)
        asm.CMP(rcx, rdi)
        asm.JB(again)
        asm.MOV(rdx, self._at(2))
        asm.CMP(rax, word(rdx))
        asm.JNE(changed)
        asm.MOV(rax, word(rbp, GATHERED))
        asm.SHR(rax, 11)  # a call counts once, and once more for every 2 microseconds
        asm.INC(rax)
        asm.ADD(word(rdx, 8), rax)
        asm.CMP(word(rdx, 8), SETTLED)
        asm.JGE(self._miss)
        self._next(3)
        asm.bind(changed)
        asm.MOV(word(rdx), rax)
        asm.MOV(word(rdx, 8), 0)
        self._next(3)

    def op_commit(self) -> None:
        """Accept the call. The program is kept alive, since another thread may now drop it."""
        asm = self.asm
        asm.MOV(word(_CURSOR_HOME, 8), _CURSOR)
        asm.MOV(rax, word(rbp, PROGRAM))
        asm.INC(word(rax))
        asm.MOV(word(rbp, ARENA), 0)
        asm.MOV(word(rbp, THREAD_STATE), 0)
        asm.MOV(rax, address(shared))
        asm.INC(word(rax, HITS))
        self._next(1)

    def op_pass_back(self) -> None:
        """Where an object is, which becomes the next result."""
        self._object(rax)
        self._retain(rax)
        self._push_result()
        self._next(3)

    def op_allocate(self) -> None:
        """Gathered: bytes, dtype, rank, where the strides are (0 for C order), shape, strides; then the slot
        for its data. The array becomes the next result."""
        asm, large, done = self.asm, Label(), Label()

        def new_array(data: bool) -> None:
            for register, position in ((rsi, 1), (rdx, 2), (r8, 3)):
                asm.MOV(register, word(rbp, GATHERED + 8 * position))
            asm.LEA(rcx, Mem(0, rbp, GATHERED + 32))
            self._new_array(data)
            self._check_allocation()

        self._gather()
        asm.MOV(rax, word(rbp, GATHERED))
        asm.CMP(rax, ALIGN_FROM)
        asm.JGE(large)
        new_array(data=False)
        asm.bind(done)
        self._push_result()
        asm.MOV(rax, word(rax, py.ARRAY_DATA))
        self._store(2, rax)
        self._next(3)

        asm.bind(large)
        asm.CALL(self._new_bytes)
        self._check_allocation()
        self._push_result()  # for now, so that it is freed if the next allocation fails
        self._aligned_data(r9, rax)
        new_array(data=True)
        asm.DEC(_RESULT_COUNT)
        asm.MOV(rcx, Mem(8, rbp, RESULTS, _RESULT_COUNT, 8))
        asm.MOV(word(rax, py.ARRAY_BASE), rcx)
        asm.JMP(done)

    def op_arena(self) -> None:
        """The bytes that the temporaries need; the slot for their address."""
        asm, allocate, found = self.asm, Label(), Label()
        self._operand(r12, 1)
        asm.XOR(eax, eax)
        self._swap_spare_arena(rax)
        asm.TEST(rax, rax)
        asm.JZ(allocate)
        asm.MOV(rcx, word(rax, py.ARRAY_SHAPE))
        asm.LEA(rdx, Mem(0, r12, ALIGNMENT))
        asm.CMP(word(rcx), rdx)
        asm.JGE(found)
        self._release(rax)
        asm.bind(allocate)
        asm.MOV(rax, r12)
        asm.CALL(self._new_bytes)
        self._check_allocation()
        asm.bind(found)
        asm.MOV(word(rbp, ARENA), rax)
        self._aligned_data(rax, rax)
        self._store(3, rax)
        self._next(4)

    def op_release_gil(self) -> None:
        """Let other Python threads run."""
        self._call("PyEval_SaveThread")
        self.asm.MOV(word(rbp, THREAD_STATE), rax)
        self._next(1)

    def op_skip(self) -> None:
        """Two operands; how many bytes to jump if the first is not less than the second."""
        asm, stay = self.asm, Label()
        self._operand(rax, 1)
        self._operand(rcx, 3)
        asm.CMP(rax, rcx)
        asm.JL(stay)
        asm.ADD(_IP, self._at(5))
        asm.bind(stay)
        self._next(6)

    def op_launch(self) -> None:
        """Gathered: the work, the scratch and the kernel's arguments; then the kernel."""
        asm = self.asm
        self._gather()
        asm.LEA(rdi, Mem(0, rbp, GATHERED + 16))
        asm.XOR(esi, esi)
        asm.MOV(rdx, word(rbp, GATHERED))
        asm.MOV(rcx, word(rbp, GATHERED + 8))
        self._run_kernel(rdx, 3)

    def op_share(self) -> None:
        """Gathered: a job for the pool, and the kernel's arguments; then the pool's code and state."""
        asm = self.asm
        self._gather()
        asm.MOV(rdi, self._at(3))
        asm.LEA(rsi, Mem(0, rbp, GATHERED))
        self._run_kernel(word(rsi, workers.WORK), 4)

    def _run_kernel(self, work: Reg | Mem, words: int) -> None:
        asm, done = self.asm, Label()
        asm.CMP(work, 0)
        asm.JLE(done)
        asm.CALL(self._at(2))
        asm.TEST(rax, rax)
        asm.JNZ(self._failed)
        asm.bind(done)
        self._next(words)

    def op_clean_up(self) -> None:
        """End the part that may run without the GIL."""
        self.asm.CALL(self._clean_up)
        self.asm.MOV(word(rbp, ARENA), 0)
        self.asm.MOV(word(rbp, THREAD_STATE), 0)
        self._next(1)

    def op_pack(self) -> None:
        """Replace the results by one tuple of them."""
        asm, again, done = self.asm, Label(), Label()
        asm.MOV(rdi, _RESULT_COUNT)
        self._call("PyTuple_New")
        self._check_allocation()
        asm.bind(again)
        asm.DEC(_RESULT_COUNT)
        asm.JS(done)
        asm.MOV(rcx, Mem(8, rbp, RESULTS, _RESULT_COUNT, 8))
        asm.MOV(Mem(8, rax, py.TUPLE_ITEMS, _RESULT_COUNT, 8), rcx)
        asm.JMP(again)
        asm.bind(done)
        asm.XOR(r15d, r15d)
        self._push_result()
        self._next(1)

    def op_arrange(self) -> None:
        """A Python function, which is called with that tuple as its arguments and gives the result."""
        asm = self.asm
        asm.MOV(rdi, self._at(1))
        asm.MOV(rsi, word(rbp, RESULTS))
        self._call("PyObject_CallObject")
        asm.MOV(rdi, word(rbp, RESULTS))
        asm.MOV(word(rbp, RESULTS), rax)
        self._call("Py_DecRef")
        self._next(2)

    def op_return(self) -> None:
        """Return the one result."""
        self._release(word(rbp, PROGRAM))
        self.asm.MOV(rax, word(rbp, RESULTS))
        leave(self.asm, FRAME_BYTES + _OUTGOING)
        self.asm.RET()
