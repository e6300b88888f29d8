"""One case: prepare the contestants, check their results, then time them."""

import os
from argparse import Namespace
from contextlib import suppress
from typing import Any

import numpy as np

import jitkern as jk
from benchmarks.case import Array, Call, Work
from benchmarks.peers import NotOfferedError
from benchmarks.results import Result
from benchmarks.timing import race
from jitkern.graph.compile import trace
from jitkern.primitives import activations, binary

TOLERANCES = {"float32": 1e-4, "float64": 1e-9}
DIGEST_POINTS = 61


def digest(result: Array) -> Array:
    """Elements from all over a result, the last included, and its root mean square."""
    points = np.linspace(0, result.size - 1, DIGEST_POINTS).astype(np.int64)
    return np.append(result.flat[points], np.linalg.norm(result) / np.sqrt(result.size))


def check(result: Array, expected: Array, tolerance: float) -> None:
    """Raise unless the two agree to within a share of the largest expected value."""
    error = np.abs(result.reshape(expected.shape) - expected).max() / (np.abs(expected).max() or 1)
    if not error <= tolerance:
        raise ValueError(f"WRONG by {error:.1e}")


def through(interface: str, call: Call) -> Call:
    """Restate a call of a jitkern function for another of the library's interfaces."""
    if interface == "function" or getattr(jk, call.function.__name__, None) is not call.function:
        return call
    if interface == "kernel":
        return through_kernel(call)
    arrays = {
        key: value for key, value in call.kwargs.items() if isinstance(value, np.ndarray) and key != "out"
    }
    options = {key: value for key, value in call.kwargs.items() if key not in arrays and key != "out"}

    function, count, names = call.function, len(call.args), tuple(arrays)  # jit refuses captured arrays

    def traced(*args: Any) -> Any:
        return function(*args[:count], **dict(zip(names, args[count:], strict=True)), **options)

    return Call(jk.jit(traced), *call.args, *arrays.values()).giving(call.read)


def through_kernel(call: Call) -> Call:
    """Restate a call for the kernel object of its attributes, where the two take the same arguments."""
    name, first = call.function.__name__, call.args[0]
    for kind, functions in ((jk.Eltwise, activations.FUNCTIONS), (jk.Binary, binary.FUNCTIONS)):
        if name in functions:
            return Call(jk.kernel(kind(name, first.dtype)), *call.args, **call.kwargs).giving(call.read)
    graph, _, _ = trace(call.function.trace, call.function.read(call.args, call.kwargs))
    public = [node.primitive for node in graph.nodes if type(node.primitive).__name__ in jk.__all__]
    # Cases give options by keyword. The kernel has those built in; arrays and numbers remain.
    values = {
        k: v for k, v in call.kwargs.items() if isinstance(v, np.ndarray | float) or k in ("step", "post")
    }
    with suppress(IndexError, TypeError):
        restated = Call(jk.kernel(public[-1]), *call.args, **values).giving(call.read)
        jk.explain(restated.function, *restated.args, **restated.kwargs)
        return restated
    return call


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


def contest(work: Work, result: Result, options: Namespace) -> None:
    """Fill in a result. If it has a digest from a baseline already, only jitkern runs."""
    tolerance = work.tolerance or TOLERANCES[result.dtype]
    calls, expected = prepare_peers(work, result, [] if result.digest else options.peers, tolerance)
    if expected is not None:
        result.digest = digest(expected).tolist()
    try:
        ours = through(options.interface, work.ours())
        value = ours.result()
        if expected is not None:
            check(value, expected, tolerance)
        elif result.digest:
            check(digest(value), np.array(result.digest), tolerance)
        calls.append(("jitkern", ours))
    except Exception as error:
        result.problems["jitkern"] = describe(error)

    times = race([call for _, call in calls], options.budget / 1000, threaded=options.threads > 1)
    for (name, _), seconds in zip(calls, times, strict=True):
        if name == "jitkern":
            result.ours = seconds
        else:
            result.peers[name] = min(seconds, result.peers.get(name, seconds))
