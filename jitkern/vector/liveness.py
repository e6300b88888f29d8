"""Where loops lie in the code, where each value lives, and what each loop asks of the registers."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import accumulate

from jitkern.vector.ir import Instruction, Virtual

_MARKERS = ("label", "jump", "loop", "end loop")
_WRITE_NO_MEMORY = ("cmp", "test", "kortestw", "prefetcht0", "prefetcht1", "prefetcht2")
_TRIPS = 8  # how often a loop is assumed to run


@dataclass(eq=False, slots=True)
class Loop:
    """The positions of a loop's two markers, and its needs."""

    parent: Loop | None
    start: int
    end: int = -1
    innermost: bool = True
    own: list[Virtual] = field(default_factory=list)  # values made in it, or in loops in it
    weights: dict[Virtual, int] = field(default_factory=dict)  # how much it uses each outside value

    def extend(self, made: int, used: int) -> int:
        """Return how long a value must last for a use in this loop: every later trip needs it too."""
        loop: Loop | None = self
        while loop is not None and loop.start > made:
            used, loop = loop.end, loop.parent
        return used

    def pressure(self, bank: int) -> int:
        """Return the most registers of a bank that the loop's own values need at once."""
        changes = [0] * (self.end - self.start + 2)
        for virtual in self.own:
            if virtual.bank == bank:
                changes[virtual.start - self.start] += 1
                changes[(virtual.end if virtual.end > virtual.start else virtual.start + 1) - self.start] -= 1
        return max(accumulate(changes))


def number(code: list[Instruction]) -> list[Loop | None]:
    """Give instructions and labels their positions; return the innermost loop around each position."""
    loops: list[Loop | None] = []
    loop = None
    block = epoch = 0
    for position, instruction in enumerate(code):
        instruction.position, instruction.block, instruction.epoch = position, block, epoch
        form, target = instruction.form, instruction.target
        if instruction.result is None:
            block += form in _MARKERS
            epoch += instruction.mnemonic not in _WRITE_NO_MEMORY
            if form == "loop":
                if loop is not None:
                    loop.innermost = False
                loop = Loop(loop, position)
            elif form == "label" and target is not None:
                target.position = position
            elif form == "end loop" and loop is not None and target is not None:
                loop.end, target.aligned = position, loop.innermost
                loop = loop.parent
        loops.append(loop)
    return loops


def analyse(code: list[Instruction]) -> list[Loop | None]:
    """Fill in every value's lifetime and every loop's needs; return the loop around each position."""
    loops = number(code)
    for position, instruction in enumerate(code):
        loop = loops[position]
        touched = instruction.inputs
        for virtual in touched:
            virtual.reads.append(position)
        if instruction.result is not None:
            made = instruction.result.virtual
            if made.start < 0:
                made.start = position
                owner = None if instruction.rare else loop
                while owner is not None:
                    owner.own.append(made)
                    owner = owner.parent
            touched = [*touched, made]
        for virtual in touched:
            end, around, weight = position, loop, 1
            while around is not None and around.start > virtual.start:
                if not instruction.rare:
                    around.weights[virtual] = around.weights.get(virtual, 0) + weight
                end, around, weight = around.end, around.parent, weight * _TRIPS
            if end > virtual.end:
                virtual.end = end
    return loops
