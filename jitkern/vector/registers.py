"""Which value is in which machine register, and the moves, spills and reloads that change that."""

from __future__ import annotations

from typing import NamedTuple

from jitkern.vector.ir import ARGUMENTS, GENERAL, KIND_BYTES, MASK, STACK, Argument, Table, View, Virtual
from jitkern.x86 import Assembler, Isa, Mem, Operand, Reg

Line = tuple[str, tuple[Operand, ...]]  # or ("bind", (label,)), or ("align", (bytes,))

REGISTERS = {kind: [Reg(kind, index) for index in range(32)] for kind in KIND_BYTES}  # quicker than `Reg`
# The caller's registers come last, so that a small kernel saves none.
_GENERAL_ORDER = (0, 1, 2, 6, 8, 9, 10, 11, 3, 5, 12, 13, 14, 15)
_MOVES = ("mov", "vmovaps", "kmovw")  # by bank


class Snapshot(NamedTuple):
    """The state that every path to a label must arrive in."""

    places: dict[Virtual, int]
    dirty: set[Virtual]


class Registers:
    """The register file while code is written. A live value that is in no register is in memory."""

    def __init__(self, isa: Isa, assembler: Assembler, spill_offset: int) -> None:
        self.assembler = assembler
        self.avx512 = isa.vector_bytes == 64
        self.lines: list[Line] = []
        self.orders = (_GENERAL_ORDER, tuple(range(isa.registers)), tuple(range(1, 8)))
        self.holders: list[dict[int, Virtual | None]] = [dict.fromkeys(order) for order in self.orders]
        self.places: dict[Virtual, int] = {}
        self.dirty: set[Virtual] = set()  # in a register, and not in memory too
        self.used_general: set[int] = set()
        self.frame_size = spill_offset
        self._slot_size = isa.vector_bytes
        self._slots: dict[Virtual, int] = {}
        self._slot_ends: dict[int, int] = {}  # by offset: where its latest tenant dies

    def free(self, bank: int) -> int | None:
        """Return an empty register of a bank, if there is one."""
        for index, holder in self.holders[bank].items():
            if holder is None:
                return index
        return None

    def assign(self, virtual: Virtual, index: int) -> None:
        """Record that an empty register now holds a value, which leaves any other."""
        if virtual in self.places:
            self.release(virtual)
        self.places[virtual], self.holders[virtual.bank][index] = index, virtual
        if virtual.bank == GENERAL:
            self.used_general.add(index)

    def release(self, virtual: Virtual) -> None:
        """Forget a value's register, if it has one."""
        index = self.places.pop(virtual, None)
        if index is not None:
            self.holders[virtual.bank][index] = None
            self.dirty.discard(virtual)

    def save(self, virtual: Virtual) -> None:
        """Make sure that memory holds a value."""
        if virtual in self.dirty:
            self.lines.append(self._store(virtual))
            self.dirty.remove(virtual)

    def evict(self, virtual: Virtual) -> None:
        """Take a value out of its register, keeping it in memory."""
        self.save(virtual)
        self.release(virtual)

    def fill(self, index: int, virtual: Virtual) -> None:
        """Put a value in a register, from wherever it is, without recording that."""
        if virtual not in self.places:
            self.lines.append(self._load(virtual, index))
        elif self.places[virtual] != index:
            self.lines.append(self._move(virtual, index))

    def in_memory(self, view: View, size: int = 0, element: int = 0) -> Mem | None:
        """Return a memory operand of `size` bytes (by default, the view's) for a value in no register."""
        virtual, origin = view.virtual, view.virtual.origin
        size = size or KIND_BYTES[view.kind]
        if isinstance(origin, Table) or size > KIND_BYTES[virtual.kind]:
            return None
        if origin is None:
            return Mem(size, STACK, self._slot(virtual))
        if isinstance(origin, Argument):
            return Mem(size, ARGUMENTS, 8 * origin.position)
        data = origin.to_bytes(8, "little", signed=True) if isinstance(origin, int) else origin
        if self.avx512 and element and _repeats(data, element):
            return Mem(element, self.assembler.constant(data[:element]), broadcast=size // element)
        return Mem(size, self.assembler.constant(data))

    def _slot(self, virtual: Virtual) -> int:
        if virtual not in self._slots:
            vacant = (offset for offset, end in self._slot_ends.items() if end < virtual.start)
            offset = self._slots[virtual] = next(vacant, self.frame_size)
            self._slot_ends[offset] = virtual.end
            self.frame_size = max(self.frame_size, offset + self._slot_size)
        return self._slots[virtual]

    def _store(self, virtual: Virtual) -> Line:
        slot = Mem(KIND_BYTES[virtual.kind], STACK, self._slot(virtual))
        return _MOVES[virtual.bank], (slot, Reg(virtual.kind, self.places[virtual]))

    def _move(self, virtual: Virtual, index: int) -> Line:
        return _MOVES[virtual.bank], (Reg(virtual.kind, index), Reg(virtual.kind, self.places[virtual]))

    def _load(self, virtual: Virtual, index: int) -> Line:
        """Return a load that keeps the flags, since it may come between a comparison and its use."""
        register, origin = REGISTERS[virtual.kind][index], virtual.origin
        if isinstance(origin, int):
            return "mov", (Reg("r32", index) if 0 <= origin < 2**31 else register, origin)
        if isinstance(origin, Table):
            return "lea", (register, Mem(0, self.assembler.constant(origin.data)))
        if isinstance(origin, bytes) and virtual.bank != MASK:
            if not any(origin):
                return "vxorps", (Reg("xmm", index),) * 3
            if _repeats(origin, 4):
                return "vbroadcastss", (register, Mem(4, self.assembler.constant(origin[:4])))
            if _repeats(origin, 8):
                return "vpbroadcastq", (register, Mem(8, self.assembler.constant(origin[:8])))
            return "vmovups", (register, Mem(len(origin), self.assembler.constant(origin)))
        source = self.in_memory(View(virtual, virtual.kind))
        assert source is not None
        return _MOVES[virtual.bank], (register, source)

    def snapshot(self, position: int) -> Snapshot:
        """Return the present state as that of a label. Other paths to it may have set any variable."""
        places = {each: index for each, index in self.places.items() if each.end >= position}
        return Snapshot(places, {each for each in places if each.mutable or each in self.dirty})

    def restore(self, snapshot: Snapshot) -> None:
        """Take a label's state as the present one."""
        for virtual, index in self.places.items():
            self.holders[virtual.bank][index] = None
        self.places, self.dirty = dict(snapshot.places), set(snapshot.dirty)
        for virtual, index in self.places.items():
            self.holders[virtual.bank][index] = virtual

    def transition(self, goal: Snapshot, position: int) -> list[Line]:
        """Return the code that leads from the present state to that of the label at `position`."""
        places = self.places
        unsaved = [each for each in places if each in self.dirty and each not in goal.dirty]
        lines = [self._store(each) for each in unsaved if each.start < position <= each.end]
        loads = [each for each in goal.places if each not in places]
        moves = [each for each, index in goal.places.items() if places.get(each, index) != index]
        while moves:
            occupied = {(each.bank, places[each]) for each in moves}
            ready = [each for each in moves if (each.bank, goal.places[each]) not in occupied]
            lines += [self._move(each, goal.places[each]) for each in ready]
            if not ready:  # a cycle: one value goes round through memory
                ready = moves[:1]
                loads += ready
                lines += [self._store(each) for each in ready if each in self.dirty]
            moves = [each for each in moves if each not in ready]
        return lines + [self._load(each, goal.places[each]) for each in loads]


def _repeats(data: bytes, size: int) -> bool:
    return data == data[:size] * (len(data) // size)
