"""Machine code that is ready to run."""

import weakref

from jitkern.runtime import diagnostics
from jitkern.runtime.key import CodeKey
from jitkern.runtime.memory import ExecutableBytes
from jitkern.x86.listing import disassemble

_mapped: weakref.WeakValueDictionary[bytes, ExecutableBytes] = weakref.WeakValueDictionary()


class Code:
    """`bytes`, mapped at `address` for as long as this object lives. Identical code is mapped once."""

    def __init__(self, key: CodeKey, code: bytes) -> None:
        if not isinstance(code, bytes) or not code:
            raise TypeError(f"the code of {key.name!r} must be bytes and not empty, got {code!r:.80}")
        memory = _mapped.get(code)
        if memory is None:
            memory = _mapped[code] = ExecutableBytes(code)
        self._memory = memory
        self.key = key
        self.address = memory.address
        self.bytes = memory.bytes
        diagnostics.announce(key, self.address, code)

    def disassemble(self) -> str:
        """Return a listing in Intel syntax."""
        return disassemble(self.bytes)

    def __reduce__(self) -> str:
        raise TypeError("mapped code cannot be pickled or copied: its address belongs to this process")

    def __repr__(self) -> str:
        return f"<Code {self.key.name!r}: {len(self.bytes)} bytes at {self.address:#x}>"
