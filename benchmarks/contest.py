"""One case: prepare the contestants, check their results, then time them."""

import os
from argparse import Namespace

import numpy as np

from benchmarks.case import Array, Call, Work
from benchmarks.interfaces import through
from benchmarks.peers import NotOfferedError
from benchmarks.results import Result
from benchmarks.timing import race

TOLERANCES = {"float32": 1e-4, "float64": 1e-9}
DIGEST_POINTS = 61
CLOSE = 1.15  # a race with a ratio nearer to 1 is run twice


def digest(result: Array) -> Array:
    """Elements from all over a result, the last included, and its root mean square."""
    points = np.linspace(0, result.size - 1, DIGEST_POINTS).astype(np.int64)
    return np.append(result.flat[points], np.linalg.norm(result) / np.sqrt(result.size))


def check(result: Array, expected: Array, tolerance: float) -> None:
    """Raise unless the two agree to within a share of the largest expected value."""
    error = np.abs(result.reshape(expected.shape) - expected).max() / (np.abs(expected).max() or 1)
    if not error <= tolerance:
        raise ValueError(f"WRONG by {error:.1e}")


def describe(error: Exception) -> str:
    """The start of an error, for the table."""
    return " ".join(f"{type(error).__name__} {error}".removeprefix("ValueError ").split())[:150]


def prepare_peers(
    work: Work, result: Result, wanted: list[str], tolerance: float
) -> tuple[list[tuple[str, Call]], Array | None]:
    """The calls of the peers that can do the work, and the result on which they agree."""
    calls, expected, cores = [], None, os.sched_getaffinity(0)
    for peer, prepare in work.peers:
        if peer not in wanted:
            continue
        try:
            call = prepare()
            if expected is None:
                expected = call.result()
            else:
                check(call.result(), expected, tolerance)
            calls.append((peer, call))
        except NotOfferedError:
            pass
        except Exception as error:  # A peer's failure is shown, and does not end the run.
            result.problems[peer] = describe(error)
        # Paddle's first product pins this thread to one core, which pools started later would inherit.
        os.sched_setaffinity(0, cores)
    return calls, expected


def contest(work: Work, result: Result, options: Namespace) -> bool:
    """Fill in a result, unless the interface lacks the case. Given a baseline's digest, only jitkern runs."""
    tolerance = work.tolerance or TOLERANCES[result.dtype]
    calls: list[tuple[str, Call]] = []
    try:
        if (ours := through(options.interface, work.ours())) is None:
            return False
        calls, expected = prepare_peers(work, result, [] if result.digest else options.peers, tolerance)
        if expected is not None:
            result.digest = digest(expected).tolist()
            check(ours.result(), expected, tolerance)
        elif result.digest:
            check(digest(ours.result()), np.array(result.digest), tolerance)
        calls.append(("jitkern", ours))
    except Exception as error:
        result.problems["jitkern"] = describe(error)

    time_all(calls, result, options)
    if 1 / CLOSE < result.ratio < CLOSE:  # noise could decide who is ahead
        time_all(calls, result, options)
    return True


def time_all(calls: list[tuple[str, Call]], result: Result, options: Namespace) -> None:
    """Race the contestants, and keep the best time of each."""
    times = race([call for _, call in calls], options.budget / 1000, threaded=options.threads > 1)
    for (name, _), seconds in zip(calls, times, strict=True):
        if name == "jitkern":
            result.ours = min(seconds, result.ours or seconds)
        else:
            result.peers[name] = min(seconds, result.peers.get(name, seconds))
