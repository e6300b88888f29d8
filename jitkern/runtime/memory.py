"""Executable memory, which is never writable and executable at once.

Each piece of code has whole pages to itself, so making them writable cannot disturb a thread that runs
other code. The pages come from large private arenas that are executable throughout: the kernel merges them
back into one mapping, and a forked child gets a copy. Free lists change only by atomic list operations,
so there is no lock to be left held by a fork or by Ctrl-C.
"""

import errno
import mmap
import weakref
from collections import defaultdict
from contextlib import suppress

from jitkern.runtime.libc import checked_call, ffi
from jitkern.runtime.sizes import next_power_of_two

ALIGNMENT = 64
_ARENA_BYTES = 4 << 20
_free_slots: defaultdict[int, list[int]] = defaultdict(list)  # addresses, by the slot's size


class ExecutableBytes:
    """A copy of `code` at `address`, which can be run for as long as this object lives."""

    def __init__(self, code: bytes) -> None:
        size = max(mmap.PAGESIZE, next_power_of_two(len(code)))
        try:
            slot = _take_slot(size)
            self.address = slot + _stagger(slot, size - len(code))
            _write(slot, size, self.address, code)
        except OSError as error:
            if error.errno == errno.ENOMEM:
                raise MemoryError(f"no memory for {len(code)} bytes of code") from error
            raise
        self.bytes = code
        # Not at exit, when daemon threads may still be running the code.
        weakref.finalize(self, _release, slot, size).atexit = False


def _stagger(slot: int, spare_bytes: int) -> int:
    """Return an offset that varies by slot, or all entry points would compete for one cache set."""
    choices = min(spare_bytes, mmap.PAGESIZE) // ALIGNMENT + 1
    return slot // mmap.PAGESIZE * 11 % choices * ALIGNMENT


def _take_slot(size: int) -> int:
    while True:
        try:
            return _free_slots[size].pop()
        except IndexError:
            _free_slots[size].extend(_new_arena(size))


def _new_arena(slot_size: int) -> range:
    size = max(_ARENA_BYTES, slot_size)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    start = checked_call("mmap", 0, size, mmap.PROT_READ, flags, -1, 0)
    # Writing once, while the arena is in one piece, gives all its pages the kernel state needed to merge.
    _write(start, size, start, b"\0")
    return range(start, start + size, slot_size)[::-1]


def _write(slot: int, size: int, address: int, data: bytes) -> None:
    checked_call("mprotect", slot, size, mmap.PROT_READ | mmap.PROT_WRITE)
    ffi.memmove(ffi.cast("char *", address), data, len(data))
    checked_call("mprotect", slot, size, mmap.PROT_READ | mmap.PROT_EXEC)


def _release(slot: int, size: int) -> None:
    with suppress(OSError):  # pages locked by mlockall cannot be dropped, but can be reused
        checked_call("madvise", slot, size, mmap.MADV_DONTNEED)
    _free_slots[size].append(slot)
