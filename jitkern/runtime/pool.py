"""The thread pool: native threads that never touch Python, started when a call first needs them."""

import signal
import threading
from collections.abc import Sequence
from functools import cache

import numpy as np

from jitkern.runtime import fork, host, libc, workers
from jitkern.runtime.cache import map_code
from jitkern.runtime.code import Code
from jitkern.runtime.libc import ffi, immortal
from jitkern.runtime.views import Array, address, aligned_bytes

_requested: int | None = None
_starting = threading.Lock()


def thread_count() -> int:
    """Return how many threads a call may use."""
    global _requested
    if _requested is None:
        _requested = min(host.default_threads(), workers.MAX_THREADS)
    return _requested


def set_thread_count(count: int) -> None:
    """Set how many threads later plans may use."""
    global _requested
    _requested = count


@cache
def state() -> Array:
    """Return the memory that the threads share, as words. Workers may read it until the process ends."""
    words = aligned_bytes(workers.STATE_BYTES).view(np.int64)
    words[:] = 0
    words[workers.STARTED // 8] = 1
    return immortal(words)


@cache
def _code() -> tuple[Code, int]:
    code, worker = workers.pool_code()
    return immortal(map_code("thread_pool", code)), worker


def prepare(threads: int) -> tuple[int, int]:
    """Start workers for `threads` in all, and return the addresses of `share` and of its state.

    Where the system refuses a thread, those that there are do the work.
    """
    with _starting:
        words, (code, worker) = state(), _code()
        started = workers.STARTED // 8
        if words[started] < threads:
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
            try:
                # Workers inherit this mask, and so leave signals to Python's threads.
                signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
                while words[started] < threads and _start(code.address + worker, int(words[started])):
                    pass
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return code.address, address(words)


def _start(worker: int, index: int) -> bool:
    words, seat = state(), workers.SEATS + index * workers.SEAT_BYTES
    words[(seat + workers.INDEX) // 8], words[(seat + workers.POOL) // 8] = index, address(words)
    handle = np.zeros(1, np.int64)
    error = libc.call(libc.address_of("pthread_create"), address(handle), 0, worker, address(words) + seat)
    has_started = error & 0xFFFFFFFF == 0  # a C int fills half the register
    words[workers.STARTED // 8] += has_started
    return has_started


def run(code: Code, arguments: Sequence[int], work: int, threads: int, chunks: int, *rest: int) -> int:
    """Run a kernel and return its status. The `rest` are the scratch, its stride and the cost."""
    values = ffi.new("int64_t[]", list(arguments))
    pointer = int(ffi.cast("uintptr_t", values))
    if threads == 1:
        return libc.call(code.address, pointer, 0, work, rest[0])
    job = np.array([code.address, pointer, work, threads, chunks, *rest], np.int64)
    return libc.call(*prepare(threads), address(job))


def _forget_workers() -> None:
    """Start again with no workers: a forked child has none of its parent's threads."""
    global _starting
    _starting = threading.Lock()
    if state.cache_info().currsize:
        state()[:] = 0
        state()[workers.STARTED // 8] = 1


fork.in_child(_forget_workers)
