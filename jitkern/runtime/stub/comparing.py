"""The handlers that compare a call with an accepted one, and that compute sizes."""

from jitkern.runtime import cpython as py
from jitkern.runtime.stub.machine import COUNT, GATHERED, IP, NAMES, SAVED, SETTLED, Machine
from jitkern.runtime.workers import word
from jitkern.x86 import Label, Mem
from jitkern.x86.registers import eax, ecx, edx, r9, rax, rbp, rcx, rdi, rdx, rsi, xmm0

# The instruction that reads each kind of number, and its size in bytes.
TO_FLOAT64 = {
    "float64": ("MOVSD", 8),
    "float32": ("CVTSS2SD", 4),
    "int64": ("CVTSI2SD", 8),
    "int32": ("CVTSI2SD", 4),
    "bool": ("CVTSI2SD", 8),
}


class Comparing(Machine):
    """None of these has an effect, so any of them may give up."""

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
        asm.TEST(Mem(4, IP, 8 * 6), ecx)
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
        asm.ADD(IP, 16)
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

    def op_cell(self) -> None:
        """A closure's cell; a word that is not used; the slot for its contents."""
        self.asm.MOV(rax, self._at(1))
        self.asm.MOV(rax, word(rax, py.VALUE))
        self._found()

    def op_entry(self) -> None:
        """A dict; a key; the slot for its value."""
        self._look_up("PyDict_GetItem")
        self._found()

    def op_attribute(self) -> None:
        """An object; a name; the slot for that attribute, which must be stored and not computed."""
        asm, exists, stored = self.asm, Label(), Label()
        self._look_up("PyObject_GenericGetAttr")
        asm.TEST(rax, rax)
        asm.JNZ(exists)
        self._call("PyErr_Clear")
        asm.JMP(self._differs)
        asm.bind(exists)
        asm.CMP(word(rax), 1)  # its count of references
        asm.JNE(stored)
        self._release(rax)
        asm.JMP(self._differs)
        asm.bind(stored)
        self._store(3, rax)
        self._release(rax)
        self._next(4)

    def _look_up(self, function: str) -> None:
        self.asm.MOV(rdi, self._at(1))
        self.asm.MOV(rsi, self._at(2))
        self._call(function)

    def _found(self) -> None:
        self.asm.TEST(rax, rax)
        self.asm.JZ(self._differs)
        self._store(3, rax)
        self._next(4)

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
        """A number's address; its dtype's position in `TO_FLOAT64`; low; high; whether it is between."""
        asm, answered = self.asm, Label()
        self._operand(rax, 1)
        for position, (mnemonic, size) in enumerate(TO_FLOAT64.values()):
            other = Label()
            asm.CMP(self._at(3), position)
            asm.JNE(other)
            asm.emit(mnemonic, xmm0, Mem(size, rax))
            asm.bind(other)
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

    def _expect(self, value: Mem, position: int) -> None:
        self.asm.MOV(rcx, self._at(position))
        self.asm.CMP(value, rcx if value.size == 8 else ecx)
        self.asm.JNE(self._differs)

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
