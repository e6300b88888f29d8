"""The handlers that allocate results and run a plan."""

import numpy as np

from jitkern.runtime import blocks, workers
from jitkern.runtime import cpython as py
from jitkern.runtime.libc import address_of
from jitkern.runtime.stub.machine import (
    ALIGN_FROM,
    ARENA,
    CURSOR,
    CURSOR_HOME,
    FRAME_BYTES,
    GATHERED,
    HELD,
    HITS,
    IP,
    MAX_SPARE_ARENA,
    OUTGOING,
    PROGRAM,
    RESULT_COUNT,
    RESULTS,
    SPARE_ARENA,
    THREAD_STATE,
    Machine,
    shared,
)
from jitkern.runtime.views import ALIGNMENT, address, numpy_dtype
from jitkern.runtime.workers import leave, word
from jitkern.x86 import Label, Mem, Reg
from jitkern.x86.registers import (
    eax,
    edx,
    esi,
    r8,
    r8d,
    r9,
    r9d,
    r11,
    r12,
    r15d,
    rax,
    rbp,
    rcx,
    rdi,
    rdx,
    rsi,
    rsp,
)


class Running(Machine):
    """These come after a call has been accepted."""

    def __init__(self) -> None:
        super().__init__()
        self._new_bytes, self._clean_up = Label(), Label()

    def op_commit(self) -> None:
        """Accept the call. The program is kept alive, since another thread may now drop it."""
        asm = self.asm
        asm.MOV(word(CURSOR_HOME, 8), CURSOR)
        asm.MOV(rax, word(rbp, PROGRAM))
        asm.INC(word(rax))
        for slot in (ARENA, THREAD_STATE, HELD):
            asm.MOV(word(rbp, slot), 0)
        asm.MOV(rax, address(shared))
        asm.INC(word(rax, HITS))
        self._next(1)

    def op_keep(self) -> None:
        """Where an object is; two slots, which keep it until `clean_up` and link to those kept before it."""
        self._object(rax)
        self._retain(rax)
        self._store(3, rax)
        self.asm.MOV(rax, word(rbp, HELD))
        self.asm.MOV(Mem(8, rbp, 8, r9), rax)
        self.asm.MOV(word(rbp, HELD), r9)
        self._next(4)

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
            self._check_result()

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
        self._check_result()
        self._push_result()  # for now, so that it is freed if the next allocation fails
        self._aligned_data(r9, rax)
        new_array(data=True)
        asm.DEC(RESULT_COUNT)
        asm.MOV(rcx, Mem(8, rbp, RESULTS, RESULT_COUNT, 8))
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
        self._check_result()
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
        asm.ADD(IP, self._at(5))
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

    def op_call_python(self) -> None:
        """Gathered: a callback's arguments; then a function of their address and count, and that count."""
        asm = self.asm
        self._gather()
        self._take_gil()
        asm.MOV(rdi, self._at(2))
        asm.LEA(rsi, Mem(0, asm.constant(b"nn\0")))  # the format of two sizes
        asm.LEA(rdx, Mem(0, rbp, GATHERED))
        asm.MOV(rcx, self._at(3))
        self._call_variadic("PyObject_CallFunction")
        self._check_result()
        self._release(rax)
        self._next(4)

    def _take_gil(self) -> None:
        asm, has_gil = self.asm, Label()
        asm.MOV(rdi, word(rbp, THREAD_STATE))
        asm.TEST(rdi, rdi)
        asm.JZ(has_gil)
        self._call("PyEval_RestoreThread")
        asm.MOV(word(rbp, THREAD_STATE), 0)
        asm.bind(has_gil)

    def _call_variadic(self, function: str, instruction: str = "CALL") -> None:
        self.asm.MOV(r11, address_of(function))
        self.asm.XOR(eax, eax)  # no argument is a float
        self.asm.emit(instruction, r11)

    def op_clean_up(self) -> None:
        """End the part that may run without the GIL."""
        self.asm.CALL(self._clean_up)
        self.asm.MOV(word(rbp, ARENA), 0)
        self._next(1)

    def op_pack(self) -> None:
        """Replace the results by one tuple of them."""
        asm, again, done = self.asm, Label(), Label()
        asm.MOV(rdi, RESULT_COUNT)
        self._call("PyTuple_New")
        self._check_result()
        asm.bind(again)
        asm.DEC(RESULT_COUNT)
        asm.JS(done)
        asm.MOV(rcx, Mem(8, rbp, RESULTS, RESULT_COUNT, 8))
        asm.MOV(Mem(8, rax, py.TUPLE_ITEMS, RESULT_COUNT, 8), rcx)
        asm.JMP(again)
        asm.bind(done)
        asm.XOR(r15d, r15d)
        self._push_result()
        self._next(1)

    def op_arrange(self) -> None:
        """A Python function, which makes the result of that tuple."""
        asm = self.asm
        asm.MOV(rdi, self._at(1))
        asm.MOV(rsi, word(rbp, RESULTS))
        asm.XOR(edx, edx)  # ends the arguments
        self._call_variadic("PyObject_CallFunctionObjArgs")
        asm.MOV(rdi, word(rbp, RESULTS))
        asm.MOV(word(rbp, RESULTS), rax)
        self._call("Py_DecRef")
        self._next(2)

    def op_return(self) -> None:
        """Return the one result."""
        self._release(word(rbp, PROGRAM))
        self.asm.MOV(rax, word(rbp, RESULTS))
        leave(self.asm, FRAME_BYTES + OUTGOING)
        self.asm.RET()

    def _subroutines(self) -> None:
        asm, huge, drop, done = self.asm, Label(), Label(), Label()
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
        self._call_variadic("PyObject_CallFunction", "JMP")

        asm.bind(self._clean_up)  # takes the GIL back, and leaves the arena for the next call
        asm.PUSH(rax)
        self._take_gil()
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
        self._release_held()
        asm.POP(rax)
        asm.RET()

    def _release_held(self) -> None:
        asm, again, done = self.asm, Label(), Label()
        asm.bind(again)
        asm.MOV(rax, word(rbp, HELD))
        asm.TEST(rax, rax)
        asm.JZ(done)
        asm.MOV(rcx, Mem(8, rbp, 8, rax))
        asm.MOV(word(rbp, HELD), rcx)
        self._release(Mem(8, rbp, 0, rax))
        asm.JMP(again)
        asm.bind(done)

    def _retain(self, value: Reg) -> None:
        """Add a reference, unless the object is immortal (then the count's low half is negative)."""
        asm, done = self.asm, Label()
        asm.CMP(Mem(4, value), 0)
        asm.JS(done)
        asm.INC(word(value))
        asm.bind(done)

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

    def _push_result(self) -> None:
        self.asm.MOV(Mem(8, rbp, RESULTS, RESULT_COUNT, 8), rax)
        self.asm.INC(RESULT_COUNT)

    def _check_result(self) -> None:
        self.asm.TEST(rax, rax)
        self.asm.JZ(self._raised)
