"""Interleaved, best-of-several timing, with next to no cost of its own."""

import ctypes
import time
import timeit
from collections.abc import Sequence

from benchmarks.case import Call

ROUNDS = 4
BATCH_SECONDS = 2e-4  # Long enough to hide the clock, short enough for some batches to run undisturbed.


def keep_freed_memory() -> None:
    """Make malloc reuse large blocks, as the ONNX runtimes' arenas do.

    Otherwise page faults, which come and go with the history of the heap, would decide the larger cases.
    """
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 2**31 - 1)
    libc.mallopt(mmap_max, 0)


def timer_for(call: Call) -> timeit.Timer:
    """A loop around the call as a user would write it: local names, no wrapper, no unpacking."""
    positional = [f"arg{index}" for index in range(len(call.args))]
    keywords = [f"{name}=key_{name}" for name in call.kwargs]
    names = ["function", *positional, *(f"key_{name}" for name in call.kwargs)]
    return timeit.Timer(
        f"function({', '.join(positional + keywords)})",
        setup=f"{', '.join(names)}, = values",
        globals={"values": (call.function, *call.args, *call.kwargs.values())},
    )


def wait_for_idle_threads() -> None:
    """Let the last contestant's workers stop spinning, so that the next has every core."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.005)  # Other threads' time is only booked at scheduler ticks.
        if time.process_time() - before < 0.001:
            return


def best_of_turn(timer: timeit.Timer, seconds: float) -> float:
    """The best time for one call during one contestant's turn."""
    deadline = time.perf_counter() + seconds
    best = timer.timeit(1)
    # The first call finds cold caches and sleeping workers, which only a very long call can ignore.
    while best < 10 * seconds:
        calls = max(1, int(BATCH_SECONDS / best))
        best = min(best, timer.timeit(calls) / calls)
        if time.perf_counter() > deadline:
            break
    return best


def race(calls: Sequence[Call], budget: float, threaded: bool = False) -> list[float]:
    """Seconds for each call, from about `budget` seconds of turns each."""
    timers = [timer_for(call) for call in calls]
    best = [float("inf")] * len(calls)
    for round_number in range(ROUNDS):
        for index, timer in enumerate(timers):
            if round_number > 1 and best[index] > max(budget, 3 * min(best)):
                continue  # Slow to time, and out of the running twice: once may be page faults.
            if threaded:
                wait_for_idle_threads()
            best[index] = min(best[index], best_of_turn(timer, budget / ROUNDS))
    return best
