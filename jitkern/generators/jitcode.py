"""The base of all code generators."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from jitkern.runtime import fork
from jitkern.runtime.cache import Code, CodeKey, code_cache
from jitkern.vector import Builder
from jitkern.x86 import Isa


class JitCode:
    """Generates one kernel. Subclasses are frozen dataclasses whose fields are all that shapes the code."""

    def gen_code(self, b: Builder) -> None:
        """Write the kernel."""
        raise NotImplementedError(f"{type(self).__name__} must define gen_code")

    def build(self, isa: Isa) -> Code:
        """Return the machine code, from the cache if it is there."""

        def generate() -> bytes:
            with collector_paused():
                b = Builder(isa)
                self.gen_code(b)
                return b.finish()

        return code_cache.get(CodeKey.of(type(self).__name__, self, isa), generate)


_paused = False


@contextmanager
def collector_paused() -> Iterator[None]:
    """Hold off the cyclic collector, whose passes over live IR take a third of the time to compile."""
    global _paused
    if not gc.isenabled():
        yield
        return
    try:
        _paused = True
        gc.disable()
        yield
    finally:
        _resume_collector()


def _resume_collector() -> None:
    global _paused
    if _paused:
        _paused = False
        gc.enable()


fork.in_child(_resume_collector)
