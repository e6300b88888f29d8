"""The flat intermediate form: x86 instructions on virtual registers, with labels and loop markers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from jitkern.x86 import Label, Reg

GENERAL, VECTOR, MASK = range(3)  # the register banks
BANKS = {"r64": GENERAL, "xmm": VECTOR, "ymm": VECTOR, "zmm": VECTOR, "k": MASK}
KIND_BYTES = {"r8": 1, "r16": 2, "r32": 4, "r64": 8, "xmm": 16, "ymm": 32, "zmm": 64, "k": 2}
ARGUMENTS, STACK = Reg("r64", 7), Reg("r64", 4)  # rdi and rsp are never allocated
FRAME_HEADER = 64  # the caller's stack pointer, then two MXCSR words; buffers and spills follow


def vector_kind(size: int) -> str:
    """Return the narrowest kind of vector register that holds `size` bytes."""
    return "xmm" if size <= 16 else "ymm" if size <= 32 else "zmm"


def fits_32_bits(number: int) -> bool:
    """Tell whether an instruction can carry `number` as an immediate or displacement."""
    return -(2**31) <= number < 2**31


class Argument(NamedTuple):
    """The origin of a value that is read from the kernel's `args`."""

    position: int


class Table(NamedTuple):
    """The origin of a pointer to constant bytes."""

    data: bytes


Origin = int | bytes | Argument | Table


@dataclass(eq=False, slots=True)
class Scope:
    """The body of a loop or branch. Values made in it cannot be used once it is closed."""

    open: bool = True

    def check(self) -> None:
        """Refuse the use of one of its values, if it is closed."""
        if not self.open:
            raise ValueError("a value is used after the loop or branch that made it: use b.var")


@dataclass(eq=False, slots=True)
class Virtual:
    """A virtual register. One with an `origin` has no writer: it is fetched wherever it is needed."""

    kind: str
    bank: int
    scope: Scope
    origin: Origin | None = None
    mutable: bool = False
    writers: list[Instruction] = field(default_factory=list)
    users: list[Instruction] = field(default_factory=list)
    # Filled by liveness analysis: the positions between which it lives, and those that read it.
    start: int = -1
    end: int = -1
    reads: list[int] = field(default_factory=list)


@dataclass(slots=True)
class View:
    """A virtual register as an operand of some width: all of it, or its low part."""

    virtual: Virtual
    kind: str


class Address(NamedTuple):
    """A memory operand of `size` bytes; with `broadcast`, one element for so many lanes."""

    size: int
    base: View | Reg
    disp: int = 0
    scaled: View | None = None
    scale: int = 1
    broadcast: int = 0


Operand = View | Address | int


# How an instruction's result and sources map to its machine operands. (An Enum is slow to read.)
Form = Literal[
    "plain",  # the result, then the sources
    "tied",  # the result overwrites the first source
    "copy",  # tied, and nothing more to do
    "fma",  # x * y + z, tied to whichever suits the allocator
    "load",  # plain, and may become a memory operand of its user
    "broadcast",  # likewise, as an embedded broadcast
    "blend",  # plain, and may become a write mask on the writer of its last source
    "divide",  # the truncated quotient, through rax and rdx
    "string",  # a copy of bytes, through rdi, rsi and rcx
    "label",
    "jump",
    "loop",
    "end loop",
]


@dataclass(eq=False, slots=True)
class Target:
    """Where a jump goes. Nothing is live at a target that `leaves` the kernel."""

    label: Label = field(default_factory=Label)
    leaves: bool = False
    aligned: bool = False
    position: int = -1


@dataclass(eq=False, slots=True)
class Instruction:
    """One machine instruction, or a marker of control flow."""

    mnemonic: str
    form: Form
    result: View | None = None
    sources: list[Operand] = field(default_factory=list)
    memory: int = -1  # which source may be in memory
    memory_size: int = 0  # how much of it is read then, if less than its view
    element: int = 0  # the lane size of an instruction that AVX-512 can mask and broadcast into
    commutes: bool = False  # the last two sources may be swapped
    mask: View | None = None
    zero: bool = False
    target: Target | None = None
    followers: list[Instruction] | None = None  # code added later, to run straight after this
    rare: bool = False  # seldom run
    scope: Scope | None = None
    inputs: list[Virtual] = field(default_factory=list)  # every virtual register that it reads
    position: int = -1
    block: int = 0  # equal where no label or jump lies between
    epoch: int = 0  # equal where no store lies between either
    live: bool = False

    def find_inputs(self) -> None:
        """Bring `inputs` up to date with the sources and the mask."""
        found = []
        for source in self.sources:
            if isinstance(source, View):
                found.append(source.virtual)
            elif isinstance(source, Address):
                if isinstance(source.base, View):
                    found.append(source.base.virtual)
                if source.scaled is not None:
                    found.append(source.scaled.virtual)
        if self.mask is not None:
            found.append(self.mask.virtual)
        self.inputs = found
