"""Structured control flow: loops, branches and early exits."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, cast

from jitkern.vector.ir import STACK, Address, Instruction, Scope, Target, View
from jitkern.vector.program import Program
from jitkern.vector.scalar import Condition, Int, IntLike, Settled, known, select
from jitkern.x86 import Isa

if TYPE_CHECKING:
    from jitkern.vector.builder import Builder

_CALLERS_MXCSR, _FLUSHING_MXCSR = Address(4, STACK, 8), Address(4, STACK, 12)
_FLUSH_RESULTS, _FLUSH_INPUTS = 0x8000, 0x40  # bits of MXCSR


class Control(Program):
    """The part of `Builder` that decides which instructions run."""

    def __init__(self, isa: Isa) -> None:
        super().__init__(isa)
        self._builder = cast("Builder", self)
        self._exits: dict[int, Target] = {}  # by status
        self._loops: list[tuple[Target, bool]] = []  # each open loop's end, and `_flushing` at its start
        self._flushing = False
        self._sets_mxcsr = False
        self._end_of_if: Instruction | None = None

    def condition(self, condition: Condition | bool) -> Condition:
        """Return a Condition for either kind of truth."""
        return condition if isinstance(condition, Condition) else Settled(self._builder, bool(condition))

    def _bind(self, target: Target) -> None:
        self.append(Instruction("", "label", target=target))

    @contextmanager
    def _nested(self) -> Iterator[None]:
        outer, self.scope = self.scope, Scope()
        yield
        self.scope.open = False
        self.scope = outer

    @contextmanager
    def if_(self, condition: Condition | bool, *, rare: bool = False) -> Iterator[None]:
        """Run the body if the condition holds. Loops keep no registers for a `rare` body."""
        skip, rare_outside = Target(), self.rare
        (~self.condition(condition)).jump(skip)
        self.rare |= rare
        with self._nested():
            yield
        self.rare = rare_outside
        self._bind(skip)
        self._end_of_if = self.code[-1]

    @contextmanager
    def else_(self) -> Iterator[None]:
        """Run the body if the `if_` just before did not run its own."""
        if self.code[-1] is not self._end_of_if:
            raise ValueError("b.else_ must come straight after the body of a b.if_")
        done = Target()
        self.code.insert(-1, Instruction("jmp", "jump", target=done))
        with self._nested():
            yield
        self._bind(done)

    def switch(self, value: Int, cases: Iterable[int]) -> Iterator[int]:
        """Generate the body of a Python `for` once per case; the kernel runs the one equal to `value`."""
        done = Target()
        for case in cases:
            with self.if_(value == case):
                yield case
                self.condition(True).jump(done)
        self._bind(done)

    @contextmanager
    def _repeat(
        self, enter: Callable[[], Condition | bool], again: Callable[[], Condition | bool]
    ) -> Iterator[None]:
        top, done = Target(), Target()
        self.append(Instruction("", "loop"))
        with self._nested():
            (~self.condition(enter())).jump(done)
        self._bind(top)
        self._loops.append((done, self._flushing))
        with self._nested():
            yield
            self.condition(again()).jump(top)
        self._loops.pop()
        self.append(Instruction("", "end loop", target=top))
        self._bind(done)

    @contextmanager
    def loop(self, start: IntLike, stop: IntLike | None = None, step: IntLike = 1) -> Iterator[Int]:
        """Count as `range` does; a step that is an Int must be positive.

        Afterwards the counter holds the first value that did not run.
        """
        if stop is None:
            start, stop = 0, start
        first, last, stride = known(start), known(stop), known(step)
        if stride == 0:
            raise ValueError("the step of a loop must not be 0")
        counter, limit = self._builder.var(self._builder.int(start)), stop
        rising = stride is None or stride > 0

        def within() -> Condition:
            return counter < limit if rising else counter > limit

        def enter() -> Condition | bool:
            if first is None or last is None:
                return within()
            return first < last if rising else first > last

        def again() -> Condition:
            counter.set(counter + step)
            return within()

        with self._repeat(enter, again):
            yield counter

    @contextmanager
    def while_(self, condition: Callable[[], Condition | bool]) -> Iterator[None]:
        """Repeat the body while `condition()` holds. It is generated before the loop and at its end."""
        with self._repeat(condition, condition):
            yield

    @contextmanager
    def forever(self) -> Iterator[None]:
        """Repeat the body until it leaves by `break_if` or an exit."""
        with self.while_(lambda: True):
            yield

    def _leave(self, condition: Condition | bool, target: Target, flushing_there: bool) -> None:
        if self._flushing == flushing_there:
            self.condition(condition).jump(target)
            return
        with self.if_(condition):
            self.effect("vldmxcsr", _CALLERS_MXCSR)
            self.condition(True).jump(target)

    def break_if(self, condition: Condition | bool) -> None:
        """Leave the innermost loop if the condition holds."""
        if not self._loops:
            raise ValueError("b.break_if is outside any loop")
        self._leave(condition, *self._loops[-1])

    def fail_if(self, condition: Condition | bool, status: int = 1) -> None:
        """Return `status` from the kernel if the condition holds."""
        self._leave(condition, self._exits.setdefault(status, Target(leaves=True)), False)

    def return_if(self, condition: Condition | bool) -> None:
        """Return 0 from the kernel if the condition holds."""
        self.fail_if(condition, 0)

    @contextmanager
    def flush_to_zero(self, *, inputs: bool = True, when: Condition | bool = True) -> Iterator[None]:
        """Treat subnormal results, and `inputs` too, as zero in the body, `when` a condition holds.

        Every way out restores the mode. Inside another such body, this changes nothing.
        """
        if self._flushing:
            yield
            return
        self.effect("vstmxcsr", _CALLERS_MXCSR)
        bits = select(self.condition(when), _FLUSH_RESULTS | (_FLUSH_INPUTS if inputs else 0), 0)
        mode = Int(self._builder, self.emit("mov", "r64", _CALLERS_MXCSR, writes="r32")) | bits
        self.effect("mov", _FLUSHING_MXCSR, View(mode.view.virtual, "r32"))
        self.effect("vldmxcsr", _FLUSHING_MXCSR)
        self._flushing = self._sets_mxcsr = True
        yield
        self._flushing = False
        self.effect("vldmxcsr", _CALLERS_MXCSR)
