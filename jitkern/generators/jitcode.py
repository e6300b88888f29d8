"""The base of all code generators."""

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
            b = Builder(isa)
            self.gen_code(b)
            return b.finish()

        return code_cache.get(CodeKey.of(type(self).__name__, self, isa), generate)
