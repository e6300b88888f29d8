"""The pieces that a program is made of: instructions, slots and operands."""

from __future__ import annotations

from collections.abc import Sequence

from jitkern.runtime.plan import Plan
from jitkern.runtime.program.interface import Interface
from jitkern.runtime.sizes import Dim, Size, now
from jitkern.runtime.stub import machine
from jitkern.runtime.views import Buffer
from jitkern.runtime.workers import JOB_BYTES

Operand = tuple[int, int]  # a slot of the frame, plus a constant

_MAX_GATHERED = (machine.RESULTS - machine.GATHERED) // 8
MAX_ARGUMENTS = _MAX_GATHERED - JOB_BYTES // 8  # of a kernel that the stub launches, on any number of threads


class BeyondStub(Exception):
    """The plan can only be run from Python."""


def constant(value: int) -> Operand:
    """Return the operand that is always this value."""
    return (machine.ZERO, value)


def address_of(slot: Operand) -> Operand:
    """Return the operand that points to a slot."""
    return (machine.FRAME, slot[0])


class Table:
    """The words of one program, and the slots of the frame that it uses."""

    def __init__(self, plan: Plan, interface: Interface, handlers: dict[str, int]) -> None:
        self._plan, self._interface, self._handlers = plan, interface, handlers
        self._words: list[int] = []
        self._objects: list[object] = []
        self._free_slot = machine.SLOTS
        self._sizes: dict[int, Operand] = {}  # by id()
        self._addresses: dict[Buffer, Operand] = {}
        self._places: list[Operand] = []  # where each operand's object is
        self._pending: list[tuple[Operand, Dim]] = []  # words that must equal sizes still to be read
        self._symbols: list[Operand] = []  # the run-time sizes that the arrays give
        self._numbers: set[Buffer] = set()
        self._arena = machine.ZERO

    def _emit(self, handler: str, *operands: int | Operand) -> None:
        self._words.append(self._handlers[handler])
        for operand in operands:
            self._words += operand if isinstance(operand, tuple) else (operand,)

    def _gather(self, handler: str, operands: Sequence[Operand], *after: int) -> None:
        if len(operands) > _MAX_GATHERED:
            raise BeyondStub("a kernel has too many arguments")
        self._emit(handler, len(operands), *operands, *after)

    def _slot(self, count: int = 1) -> int:
        self._free_slot += 8 * count
        if self._free_slot > machine.FRAME_BYTES:
            raise BeyondStub("it has too many operands")
        return self._free_slot - 8 * count

    def _result_of(self, handler: str, *operands: int | Operand) -> Operand:
        slot = self._slot()
        self._emit(handler, *operands, slot)
        return (slot, 0)

    def _copy(self, operand: Operand) -> Operand:
        """Return a new slot that starts with an operand's value."""
        return self._result_of("add", operand, constant(0))

    def _keep(self, value: object) -> int:
        self._objects.append(value)
        return id(value)

    def _size(self, size: Dim) -> Operand:
        """Return the operand for a size, computing it here if that has not been done."""
        if not isinstance(size, Size) or (size.pinned and not size.operands):
            return constant(int(now(size)))
        if id(size) not in self._sizes:
            if not size.operands:
                raise AssertionError("the counter of a repeat was compared, or used outside it")
            left, right = map(self._size, size.operands)
            if left[0] == right[0] == machine.ZERO:
                self._sizes[id(size)] = constant(size.value)
            elif size.operation == "add":
                self._sizes[id(size)] = self._sum(left, right)
            else:
                self._sizes[id(size)] = self._result_of(size.operation, left, right)
            self._objects.append(size)
        return self._sizes[id(size)]

    def _sum(self, left: Operand, right: Operand) -> Operand:
        if machine.ZERO in (left[0], right[0]):
            return (left[0] + right[0], left[1] + right[1])
        return self._result_of("add", left, right)
