"""Callables that go straight to machine code when their arguments have been seen before."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

from jitkern.runtime import blocks, cpython, host
from jitkern.runtime.cache import map_code
from jitkern.runtime.diagnostics import log
from jitkern.runtime.libc import immortal
from jitkern.runtime.plan import Plan
from jitkern.runtime.program import BeyondStub, Interface, Program, Writer
from jitkern.runtime.stub import machine
from jitkern.runtime.stub.search import Stub

hits = machine.shared[machine.HITS // 8, ...]  # the calls that found their plan, in the stub or in Python


class Entry:
    """A callable with an inline cache. Calls that none of its `programs` accept reach `__call__`."""

    __slots__ = ("__dict__", "__weakref__", "programs")
    programs: tuple[Program, ...]  # the stub reads this slot; it is replaced whole, so it is never half made

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        kind: type = cls
        if cpython.is_plain_cpython() and not kind.__flags__ & cpython.HAS_VECTORCALL:
            kind = cpython.with_vectorcall(kind)
        entry: Entry = super().__new__(kind)
        entry.programs = ()
        return entry

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def raise_failure(self, /, *args: Any, **kwargs: Any) -> Any:
        """Raise the error that made a kernel refuse these arguments."""
        raise NotImplementedError

    def install(self, program: Program) -> None:
        """Let the stub serve calls with this program, and try it first on the next."""
        self.programs = (*(other for other in self.programs if other is not program), program)
        fields = (ctypes.c_int64 * 2).from_address(id(self) + type(self).__basicsize__ - 16)
        fields[:] = [_stub()[0], len(self.programs) - 1]  # the two words that `with_vectorcall` adds

    def has_settled(self) -> bool:
        """Tell whether the stub sent this call back because its run-time sizes have stopped changing."""
        settled = [program.streak for program in self.programs if program.streak[1] >= machine.SETTLED]
        for streak in settled:
            streak[1] = 0
        return bool(settled)

    def uninstall(self, program: Program | None) -> None:
        """Stop using a program. Calls that are running it finish."""
        self.programs = tuple(other for other in self.programs if other is not program)


def write_program(plan: Plan, interface: Interface, arrange: Callable[..., Any]) -> Program | None:
    """Return the program for a plan, or None if only Python can run it."""
    if not host.usable_isas() or not cpython.layouts_are_known():
        return None
    try:
        return Writer(plan, interface, _stub()[1]).write(arrange)
    except BeyondStub as reason:
        log.debug("a plan stays on the Python path: %s", reason)
        return None


def free_spare_memory() -> None:
    """Give back the memory that is kept for the next call."""
    blocks.recent.clear()
    index, words = machine.SPARE_ARENA // 8, machine.shared
    arena, words[index] = words[index], 0  # no call in between, so no other thread runs
    ctypes.pythonapi.Py_DecRef(ctypes.c_void_p(int(arena)))


def _on_miss(entry: Entry, /, *args: Any, **kwargs: Any) -> Any:
    return entry.__call__(*args, **kwargs)


def _on_failure(entry: Entry, /, *args: Any, **kwargs: Any) -> Any:
    return entry.raise_failure(*args, **kwargs)


@cache
def _stub() -> tuple[int, dict[str, int]]:
    """Return the address of the stub, and those of its handlers."""
    immortal((machine.shared, machine.tracing, machine.active_trace, blocks.take, _on_miss, _on_failure))
    generated = Stub(_on_miss, _on_failure)
    start = immortal(map_code("entry_stub", generated.code)).address
    return start, {name: start + offset for name, offset in generated.handlers.items()}
