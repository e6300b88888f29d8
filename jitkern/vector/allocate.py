"""Register allocation in one pass over the code.

When registers run out, the value that is needed latest goes to memory. Each loop starts by choosing
which outside values it keeps in registers, so spills land outside inner loops. The first path to a
label fixes where values are at it, and later paths move theirs to match.
"""

from __future__ import annotations

from bisect import bisect_left

from jitkern.vector.ir import (
    ARGUMENTS,
    GENERAL,
    MASK,
    VECTOR,
    Address,
    Instruction,
    Operand,
    Target,
    View,
    Virtual,
)
from jitkern.vector.liveness import Loop, analyse
from jitkern.vector.registers import REGISTERS, Line, Registers, Snapshot
from jitkern.x86 import Label, Masked, Mem, Reg
from jitkern.x86 import Operand as MachineOperand

_RAX, _RCX, _RDX, _RSI = 0, 1, 2, 6
_LOOP_ALIGNMENT = 32
_FAR = 1 << 30  # farther than any use in the current loop


class Allocator:
    """Writes machine instructions to `registers.lines`, and rarely taken paths to `detours`."""

    def __init__(self, code: list[Instruction], registers: Registers) -> None:
        self.code, self.registers = code, registers
        self.loops = analyse(code)
        self.detours: list[Line] = []
        self.states: dict[Target, Snapshot] = {}
        self.position = 0
        self.reachable = True

    def run(self, parameters: dict[Virtual, int]) -> None:
        """Allocate all the code, given the registers that parameters arrive in."""
        registers = self.registers
        for virtual, index in parameters.items():
            if virtual.reads:
                registers.assign(virtual, index)
                registers.dirty.add(virtual)
        for instruction in self.code:
            self.position = instruction.position
            form, target, loop = instruction.form, instruction.target, self.loops[self.position]
            if form == "loop" and loop is not None:
                for bank in (GENERAL, VECTOR, MASK):
                    self._enter_loop(loop, bank)
            elif form == "end loop":
                self._release_dead(list(registers.places))
            elif form == "divide":
                self._divide(instruction)
            elif form == "string":
                self._copy_bytes(instruction)
            elif target is None:
                self._operation(instruction)
            elif form == "label":
                self._label(target)
            else:
                self._jump(instruction.mnemonic, target)

    def _enter_loop(self, loop: Loop, bank: int) -> None:
        """Fill the registers that the loop's own values leave with the outside values it uses most."""
        registers, weights = self.registers, loop.weights
        wanted = [each for each in weights if each.bank == bank]
        held = [each for each in registers.places if each.bank == bank]
        if not wanted and not held:
            return
        room = len(registers.orders[bank]) - loop.pressure(bank)
        # A variable in memory costs a load and a store; a constant is a free memory operand.
        wanted.sort(
            key=lambda each: -weights[each] * (16 if each.mutable else 2 if each.origin is None else 1)
        )
        if len(wanted) > room:
            room -= 1  # for the operands that must pass through a register
        idle = [each for each in held if each not in weights and each.origin is None]
        idle.sort(key=self._next_use)
        kept = (wanted + idle)[: max(room, 0)]
        for virtual in held:
            if virtual not in kept:
                registers.evict(virtual)
            elif room <= 0 or (not loop.innermost and not virtual.mutable and len(kept) == room):
                registers.save(virtual)  # once, rather than on each trip on which an inner loop evicts it
        for virtual in kept:
            self._require(virtual, kept)

    def _label(self, target: Target) -> None:
        registers = self.registers
        if target not in self.states:
            self.states[target] = registers.snapshot(target.position)
        elif self.reachable:
            registers.lines += registers.transition(self.states[target], target.position)
        registers.restore(self.states[target])
        if target.aligned:
            registers.lines.append(("align", (_LOOP_ALIGNMENT,)))
        registers.lines.append(("bind", (target.label,)))
        self.reachable = True

    def _jump(self, mnemonic: str, target: Target) -> None:
        registers, label = self.registers, target.label
        if target in self.states:
            moves = registers.transition(self.states[target], target.position)
            if mnemonic == "jmp" or target.position < self.position:
                registers.lines += moves
                if target.position < self.position:  # what outlives a loop is live at its top too
                    registers.restore(self.states[target])
            elif moves:
                label = Label()
                self.detours += [("bind", (label,)), *moves, ("jmp", (target.label,))]
        elif not target.leaves:
            self.states[target] = registers.snapshot(target.position)
        registers.lines.append((mnemonic, (label,)))
        self.reachable = self.reachable and mnemonic != "jmp"

    def _next_use(self, virtual: Virtual) -> int:
        """Return how far ahead a value is next read."""
        reads, loop = virtual.reads, self.loops[self.position]
        following = bisect_left(reads, self.position)
        upcoming = reads[following] if following < len(reads) else _FAR
        if loop is None or upcoming <= loop.end:
            return upcoming - self.position
        first = bisect_left(reads, loop.start)
        if first < following:  # on the next trip
            return loop.end - self.position + reads[first] - loop.start
        return _FAR + upcoming

    def _take(self, bank: int, locked: list[Virtual]) -> int:
        """Return an empty register, evicting a value that is not `locked` if need be."""
        registers = self.registers
        index = registers.free(bank)
        if index is None:
            candidates = [each for each in registers.holders[bank].values() if each and each not in locked]
            victim = max(
                candidates, key=lambda each: self._next_use(each) * (1 if each in registers.dirty else 4)
            )
            index = registers.places[victim]
            registers.evict(victim)
        return index

    def _require(self, virtual: Virtual, locked: list[Virtual]) -> int:
        """Return the register of a value, loading it if it is in none."""
        index = self.registers.places.get(virtual)
        if index is None:
            index = self._take(virtual.bank, locked)
            self.registers.fill(index, virtual)
            self.registers.assign(virtual, index)
        return index

    def _register(self, view: View, locked: list[Virtual]) -> Reg:
        return REGISTERS[view.kind][self._require(view.virtual, locked)]

    def _release_dead(self, virtuals: list[Virtual]) -> None:
        for virtual in virtuals:
            if virtual.end <= self.position:
                self.registers.release(virtual)

    def _operation(self, instruction: Instruction) -> None:
        registers, result, inputs = self.registers, instruction.result, instruction.inputs
        mnemonic, sources = instruction.mnemonic, instruction.sources
        if instruction.commutes:
            mnemonic, sources = self._arrange(instruction)
        tied = instruction.form in ("tied", "fma", "copy")
        operands = []
        for place in range(tied, len(sources)):
            operands.append(self._operand(instruction, sources[place], place == instruction.memory))
        mask = self._register(instruction.mask, inputs) if instruction.mask else None
        if result is not None:
            index = self._tie(result.virtual, sources[0], inputs) if tied else None
            self._release_dead(inputs)
            if index is None:
                index = registers.places.get(result.virtual)
            if index is None:
                index = self._take(result.virtual.bank, inputs)
            self._written(result.virtual, index)
            operands.insert(0, REGISTERS[result.kind][index])
        else:
            self._release_dead(inputs)
        if mask is not None:
            assert isinstance(operands[0], Reg | Mem)
            operands[0] = Masked(operands[0], mask, instruction.zero)
        if mnemonic:
            registers.lines.append((mnemonic, tuple(operands)))

    def _written(self, virtual: Virtual, index: int) -> None:
        self.registers.assign(virtual, index)
        self.registers.dirty.add(virtual)
        if virtual.end <= self.position:
            self.registers.release(virtual)

    def _arrange(self, instruction: Instruction) -> tuple[str, list[Operand]]:
        """Order the sources so that the one overwritten is cheap to lose, and one in memory comes last."""
        mnemonic, sources, result = instruction.mnemonic, instruction.sources, instruction.result
        assert result is not None
        places = self.registers.places

        def absent(source: Operand) -> bool:
            return not isinstance(source, View) or source.virtual not in places

        def cost_of_tying(source: Operand) -> int:
            if not isinstance(source, View):
                return 4
            if source.virtual is result.virtual:
                return 0
            return 2 if absent(source) else 1 if source.virtual.end <= self.position else 3

        *rest, x, y = sources
        if instruction.form == "tied" and not rest:
            return mnemonic, [y, x] if cost_of_tying(y) < cost_of_tying(x) else sources
        if instruction.form == "fma":
            addend = rest[0]
            factor, other = (y, x) if cost_of_tying(y) < cost_of_tying(x) else (x, y)
            if cost_of_tying(factor) < cost_of_tying(addend):
                if isinstance(addend, View) and absent(other):
                    return mnemonic.format(132), [factor, addend, other]
                return mnemonic.format(213), [factor, other, addend]
            mnemonic = mnemonic.format(231)
        return mnemonic, [*rest, y, x] if absent(x) and not absent(y) else sources

    def _operand(self, instruction: Instruction, source: Operand, may_be_memory: bool) -> MachineOperand:
        inputs = instruction.inputs
        if isinstance(source, View):
            if may_be_memory and source.virtual not in self.registers.places:
                memory = self.registers.in_memory(source, instruction.memory_size, instruction.element)
                if memory is not None and inputs.count(source.virtual) == 1:
                    return memory
            return self._register(source, inputs)
        if isinstance(source, Address):
            size, base, disp, scaled, scale, broadcast = source
            if isinstance(base, View):
                base = self._register(base, inputs)
            return Mem(size, base, disp, self._register(scaled, inputs) if scaled else None, scale, broadcast)
        return source

    def _tie(self, result: Virtual, source: Operand, inputs: list[Virtual]) -> int:
        """Return a register that holds the first source and may be overwritten."""
        assert isinstance(source, View)
        registers, first = self.registers, source.virtual
        if first is result:
            return self._require(first, inputs)
        if result in registers.places and result not in inputs:
            index = registers.places[result]
        elif first in registers.places and first.end <= self.position:
            return registers.places[first]
        else:
            index = self._take(result.bank, inputs)
        registers.fill(index, first)
        return index

    def _vacate(self, *indices: int) -> None:
        for index in indices:
            if holder := self.registers.holders[GENERAL][index]:
                self.registers.evict(holder)

    def _copy_bytes(self, instruction: Instruction) -> None:
        """The target goes by way of rax, which keeps the address of the arguments meanwhile."""
        self._vacate(_RAX, _RSI, _RCX)
        for index, virtual in zip((_RAX, _RSI, _RCX), instruction.inputs, strict=True):
            self.registers.fill(index, virtual)
        swap = "xchg", (Reg("r64", _RAX), ARGUMENTS)
        self.registers.lines += [swap, ("rep movsb", ()), swap]
        self._release_dead(instruction.inputs)

    def _divide(self, instruction: Instruction) -> None:
        registers = self.registers
        dividend, divisor = instruction.sources
        assert isinstance(dividend, View) and isinstance(divisor, View) and instruction.result is not None
        self._vacate(_RAX, _RDX)
        registers.fill(_RAX, dividend.virtual)
        place = registers.places.get(divisor.virtual)
        operand = registers.in_memory(divisor) if place is None else Reg("r64", place)
        assert operand is not None
        registers.lines += [("cqo", ()), ("idiv", (operand,))]
        self._release_dead(instruction.inputs)
        self._written(instruction.result.virtual, _RAX)
