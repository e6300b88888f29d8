"""The base of all code generators."""

import gc
from collections.abc import Callable
from typing import TypeVar

from jitkern.runtime import fork
from jitkern.runtime.cache import code_cache
from jitkern.runtime.code import Code
from jitkern.runtime.key import CodeKey
from jitkern.vector import Builder
from jitkern.x86 import Isa

Result = TypeVar("Result")


class JitCode:
    """Generates one kernel. Subclasses are frozen dataclasses whose fields are all that shapes the code."""

    def gen_code(self, b: Builder) -> None:
        """Write the kernel."""
        raise NotImplementedError(f"{type(self).__name__} must define gen_code")

    def build(self, isa: Isa) -> Code:
        """Return the machine code, from the cache if it is there."""

        def generate() -> bytes:
            b = Builder(isa)
            self.gen_code(b)
            return b.finish()

        return code_cache.get(CodeKey.of(type(self).__name__, self, isa), lambda: without_collector(generate))


_paused = False


def without_collector(work: Callable[[], Result]) -> Result:
    """Hold off the cyclic collector, whose passes over live IR take a third of the time to compile.

    This is no context manager, since Ctrl-C can keep one of those from cleaning up.
    """
    global _paused
    if not gc.isenabled():
        return work()
    try:
        _paused = True
        gc.disable()
        return work()
    finally:
        _paused = False
        gc.enable()


def _resume_in_child() -> None:
    global _paused
    if _paused:
        _paused = False
        gc.enable()


fork.in_child(_resume_in_child)
