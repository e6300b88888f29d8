"""Recording instructions."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from itertools import chain, pairwise, repeat, zip_longest
from typing import Any

from jitkern.vector.ir import BANKS, Address, Form, Instruction, Operand, Origin, Scope, View, Virtual
from jitkern.vector.value import T, Value
from jitkern.x86 import Isa, Reg


def _steps(run: list[Instruction], scope: Scope) -> list[list[Instruction]]:
    """Cut code where other work may come between: after each vector result that is made in `scope` itself."""
    steps: list[list[Instruction]] = [[]]
    for each in run:
        steps[-1].append(each)
        if each.result is not None and each.result.kind != "r64" and each.scope is scope:
            steps.append([])
    return steps


class Program:
    """A growing list of instructions for one ISA."""

    def __init__(self, isa: Isa) -> None:
        self.isa = isa
        self.avx512 = isa.vector_bytes == 64
        self.outermost = self.scope = Scope()
        self.entry = Instruction("", "copy", followers=[])  # never live; its followers run first
        self.code = [self.entry]
        self.rare = False
        self._fetched: dict[tuple[str, type, Origin], View] = {}
        self._derived: dict[tuple[Virtual | None, Hashable], Any] = {}

    def new(self, kind: str) -> View:
        """Return a fresh register of the current scope."""
        return View(Virtual(kind, BANKS[kind], self.scope), kind)

    def fetched(self, kind: str, origin: Origin) -> View:
        """Return the register that stands for a constant or an argument."""
        key = (kind, type(origin), origin)
        view = self._fetched.get(key)
        if view is None:
            view = self._fetched[key] = View(Virtual(kind, BANKS[kind], self.outermost, origin), kind)
        return view

    def append(self, instruction: Instruction) -> None:
        """Add an instruction, whose operands must all be in scope."""
        instruction.rare, instruction.scope = self.rare, self.scope
        instruction.find_inputs()
        for virtual in instruction.inputs:
            virtual.scope.check()
        if instruction.result is not None:
            instruction.result.virtual.writers.append(instruction)
        self.code.append(instruction)

    def emit(
        self,
        mnemonic: str,
        kind: str,
        *sources: Value | Operand,
        form: Form = "plain",
        writes: str = "",
        memory: bool = False,
        **details: Any,
    ) -> View:
        """Add an instruction whose result is a new register of `kind`.

        It may name only the part `writes` of that register. With `memory`, its last source that is no
        immediate may be in memory. `details` are further fields of `Instruction`.
        """
        result = self.new(kind)
        operands = [source.view if isinstance(source, Value) else source for source in sources]
        named = View(result.virtual, writes) if writes else result
        instruction = Instruction(mnemonic, form, named, operands, **details)
        if memory:
            instruction.memory = len(operands) - (2 if isinstance(operands[-1], int) else 1)
        self.append(instruction)
        return result

    def effect(self, mnemonic: str, *sources: Value | Operand, form: Form = "plain", **details: Any) -> None:
        """Add an instruction with no result, such as a store or a comparison. It is never removed."""
        operands = [source.view if isinstance(source, Value) else source for source in sources]
        self.append(Instruction(mnemonic, form, None, operands, **details))

    def copy(self, source: View) -> View:
        """Return a new register that holds the same as `source`."""
        return self.emit("", source.kind, source, form="copy")

    def address_of(self, base: View | Reg, disp: int = 0, added: View | None = None) -> View:
        """Return a register that holds `base + disp + added`."""
        result = self.new("r64")
        self.append(Instruction("lea", "plain", result, [Address(0, base, disp, added)]))
        return result

    def alternate(self, starts: Sequence[int]) -> None:
        """Deal out the independent runs that end `code` and begin at `starts`, a step from each in turn.

        A processor looks only so far ahead, and one long dependent chain would fill all that it sees.
        """
        bounds = pairwise([*starts, len(self.code)])
        runs = [_steps(self.code[start:stop], self.scope) for start, stop in bounds]
        # Each run starts a little after the last, so that they do not all need the most registers at once.
        lag = 5 * len(runs[0]) // self.isa.registers
        staggered = [chain(repeat((), lag * place), run) for place, run in enumerate(runs)]
        del self.code[starts[0] :]
        for turn in zip_longest(*staggered, fillvalue=()):
            self.code += chain(*turn)

    def derived(self, source: Value | None, key: Hashable, make: Callable[[], T]) -> T:
        """Return `make()`, a function of `source` alone, computed once and as early as `source` is."""
        virtual = None if source is None else source.view.virtual
        if virtual is not None and virtual.mutable:
            return make()
        if (virtual, key) not in self._derived:
            anchor = virtual.writers[0] if virtual is not None and virtual.writers else self.entry
            anchor.followers = anchor.followers or []
            resumed = self.code, self.scope
            self.code, self.scope = anchor.followers, self.outermost if virtual is None else virtual.scope
            try:
                self._derived[virtual, key] = make()
            finally:
                self.code, self.scope = resumed
        found: T = self._derived[virtual, key]
        return found
