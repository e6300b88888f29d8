"""Instruction operands. All are hashable, so that encodings can be memoized."""

from typing import NamedTuple, TypeAlias

REGISTER_BYTES = {"r8": 1, "r16": 2, "r32": 4, "r64": 8, "xmm": 16, "ymm": 32, "zmm": 64, "k": 8}
VECTOR_KINDS = ("xmm", "ymm", "zmm")


class Label:
    """A position in the code, fixed by `Assembler.bind`."""

    __slots__ = ("name",)

    def __init__(self, name: str = "") -> None:
        self.name = name

    def __repr__(self) -> str:
        return f"Label({self.name!r})"


class Reg(NamedTuple):
    """A register: its kind (a key of `REGISTER_BYTES`) and its hardware number."""

    kind: str
    index: int  # type: ignore[assignment]  # hides tuple.index

    @property
    def size(self) -> int:
        """The register's size in bytes."""
        return REGISTER_BYTES[self.kind]


class Mem(NamedTuple):
    """`size` bytes at `base + index * scale + disp`.

    The size is 0 for LEA and prefetches. With `broadcast`, a lane count, it is the size of the one
    element that is read. A label as the base is addressed from RIP; a vector index gathers or scatters.
    """

    size: int
    base: Reg | Label | None
    disp: int = 0
    index: Reg | None = None  # type: ignore[assignment]  # hides tuple.index
    scale: int = 1
    broadcast: int = 0


class Masked(NamedTuple):
    """A destination under a k register. Lanes that are off keep their value, or with `zero` are cleared."""

    operand: Reg | Mem
    mask: Reg
    zero: bool = False


Operand: TypeAlias = Reg | Mem | Masked | Label | int


def unmasked(operand: Operand) -> Operand:
    """Return an operand without its write mask."""
    return operand.operand if isinstance(operand, Masked) else operand
