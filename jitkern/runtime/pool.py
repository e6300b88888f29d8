"""The thread pool."""

from collections.abc import Sequence

from jitkern.runtime import host, libc
from jitkern.runtime.code import Code
from jitkern.runtime.libc import ffi


def thread_count() -> int:
    """Return how many threads a call may use."""
    return host.default_threads()


def run(code: Code, arguments: Sequence[int], work: int, threads: int, scratch: int, stride: int) -> int:
    """Run a kernel over `work` items and return its status."""
    values = ffi.new("int64_t[]", list(arguments))
    pointer = int(ffi.cast("uintptr_t", values))
    for thread in reversed(range(threads)):
        begin, end = work * thread // threads, work * (thread + 1) // threads
        if status := libc.call(code.address, pointer, begin, end, scratch + thread * stride):
            return status
    return 0
