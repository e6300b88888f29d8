"""A differential fuzzer: every public function against its NumPy reference.

    python tests/fuzz.py [--seconds 1800] [--seed 0] [--trials N] [function ...]

A trial picks an instruction set and a thread count, draws arguments, lays them out in odd ways between
unreadable pages, and sometimes spoils one. It calls the function eagerly, as a stream of changing lengths,
on large arrays, on slices, under `jit` or under `grad`. Each call runs twice, as the second takes the stub,
and must give the reference's result or its error, in the same bits on any plan. The name "jit" stands for
random programs, which are compared with NumPy itself. `trial(name, seed)` repeats one trial.
"""

import argparse
import faulthandler
import itertools
import multiprocessing
import time
import zlib
from functools import partial
from unittest import mock

import numpy as np

import jitkern as jk
from fuzz_cases import CASES, IN_PLACE
from fuzz_draw import FLOATS, Draw, TooLarge
from fuzz_programs import program_trial
from jitkern.graph.arguments import map_tree
from jitkern.graph.function import Function
from jitkern.graph.lower import Preference
from jitkern.runtime import host
from support import threads

ERRORS = (TypeError, ValueError, IndexError, OverflowError)
# Of the largest result, by the narrowest type that was involved.
TOLERANCES = {"int8": 5e-2, "bfloat16": 3e-2, "float16": 4e-3, "float32": 3e-5, "float64": 1e-12}


def reference_of(function):
    reference = Function(function.trace, Preference(isas=()))
    reference.role, reference.takes_out = function.role, False
    return reference


def with_fixed_lengths(function, *args, **kwargs):
    """Call a function through a plan that is made for these very lengths."""
    call = function.read(args, kwargs)
    with mock.patch.object(function, "varies", False):
        return function.compile(call).run(call.operands)


def arrays_in(tree):
    found = []
    map_tree(lambda x: found.append(x) if isinstance(x, np.ndarray) else None, tree)
    return found


def outcome(function, args, kwargs):
    """Return the arrays that a call gives and leaves behind, and the type of its error."""
    try:
        result, error = function(*args, **kwargs), None
    except ERRORS as raised:
        result, error = None, next(kind for kind in ERRORS if isinstance(raised, kind))
    return arrays_in(result), arrays_in((args, {k: v for k, v in kwargs.items() if k != "out"})), error


def assert_close(actual, expected, precisions):
    for mine, theirs in zip(actual, expected, strict=True):
        assert (mine.shape, mine.dtype.name) == (theirs.shape, theirs.dtype.name)
        mine, theirs = np.asarray(mine), np.asarray(theirs)
        if mine.tobytes() == theirs.tobytes() or theirs.dtype not in FLOATS:
            assert np.array_equal(mine, theirs, equal_nan=True), f"{np.sum(mine != theirs)} elements differ"
            continue
        tolerance = max(TOLERANCES.get(name, 0) for name in (theirs.dtype.name, *precisions))
        mine, theirs = mine.astype(float), theirs.astype(float)
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
        np.testing.assert_allclose(mine, theirs, tolerance, tolerance * scale)


def output_for(d, expected, arguments):
    """Return an `out` for a call, and whether it is memory of an argument."""
    alike = [x for x in arrays_in(arguments) if (x.shape, x.dtype) == (expected.shape, expected.dtype)]
    if d.chance(0.5) and alike and expected.ndim:
        return alike[0][:: d.pick(1, 1, -1)], True
    return d.laid_out(np.full_like(expected, 55)), False


def compare(d, function, args, kwargs):
    """Call a function cold and warm, check both against the reference, and return the results."""
    copies = map_tree(lambda x: x.copy() if isinstance(x, np.ndarray) else x, (args, kwargs))
    expected, expected_left, expected_error = outcome(reference_of(function), *copies)
    layout_seed, results = d.rng.integers(2**32), []
    runs = [(function, jk.get_num_threads())] * 2 + [(function, 1)] * d.is_large
    if d.call >= 2:  # by now the lengths may be read at run time
        runs.append((partial(with_fixed_lengths, function), jk.get_num_threads()))
    for run, count in runs:
        d.rng = np.random.default_rng(layout_seed)
        mine, named = map_tree(d.laid_out, (args, kwargs))
        overwritten = False
        if len(expected) == 1 and function.takes_out and d.chance(0.4):
            named["out"], overwritten = output_for(d, expected[0], mine)
        with threads(count):
            actual, left, error = outcome(run, mine, named)
        assert error is expected_error, f"{error} in place of {expected_error}"
        if not results:
            assert_close(actual, expected, d.precisions)
        if not overwritten:
            assert_close(left, arrays_in((args, kwargs)) if error else expected_left, d.precisions)
        results.append([np.where(x == x, x, 0).tobytes() for x in actual + left if type(x) is np.ndarray])
        assert results[-1] == results[0], f"run {len(results)} of the same call gave other bits"
    return actual


def drawn(name, seed, call=0, growth=1, mistakes=0.0):
    """Return a `Draw`, and the arguments that it gives for a function."""
    for attempt in itertools.count():
        d = Draw([*seed, attempt], call, growth)
        try:
            args, kwargs = CASES[name](d, name)
        except TooLarge:
            continue
        if d.data.random() < mistakes:
            rng, d.rng, d.is_spoiled = d.rng, d.data, True
            holder, key = d.pick(*((args, i) for i in range(len(args))), *((kwargs, key) for key in kwargs))
            holder[key], d.rng = d.spoiled(holder[key]), rng
        return d, args, kwargs


def of_arrays(name, args, kwargs):
    """Return the call as a function of a list of its arrays, and that list."""
    # The function must not capture the arrays, or `jit` would refuse it.
    form = map_tree(lambda x: ... if isinstance(x, np.ndarray) else x, (args, kwargs))

    def function(arrays):
        given = iter(arrays)
        mine, named = map_tree(lambda x: next(given) if x is ... else x, form)
        return getattr(jk, name)(*mine, **named)

    return function, arrays_in((args, kwargs))


def eagerly(name, seed):
    d, args, kwargs = drawn(name, seed, mistakes=0.25)
    compare(d, getattr(jk, name), args, kwargs)


def on_large_arrays(name, seed):
    d, args, kwargs = drawn(name, seed, growth=1024)
    compare(d, getattr(jk, name), args, kwargs)


def as_a_stream(name, seed):
    """Change some lengths from call to call, so that plans with run-time sizes are made and reused."""
    constants = {}  # a plan is for one particular constant
    same = lambda x: constants.setdefault(np.asarray(x).tobytes() + bytes(str(x.shape), "ascii"), x)  # noqa: E731
    for call in range(8):
        d, *arguments = drawn(name, seed, call, growth=(1, 1, 16)[seed[0] % 3], mistakes=0.2 * (call > 4))
        args, kwargs = map_tree(lambda x: same(x) if isinstance(x, jk.Constant) else x, arguments)
        compare(d, getattr(jk, name), args, kwargs)


def calls_of(name, seed, mistakes=0.0):
    """Yield a draw and its call as `of_arrays` gives it; now and then, more with other lengths."""
    growth = (1, 1, 64)[seed[0] % 3]
    d, args, kwargs = drawn(name, seed, growth=growth, mistakes=mistakes)
    function, arrays = of_arrays(name, args, kwargs)
    yield d, function, arrays
    for call in range(1, 6) if seed[0] % 4 == 0 and growth == 1 and not d.is_spoiled else ():
        d, *arguments = drawn(name, seed, call)
        others = arrays_in(arguments)
        if [(x.dtype, x.ndim) for x in others] == [(x.dtype, x.ndim) for x in arrays]:
            yield d, function, others


def under_jit(name, seed):
    """Put exact element-wise work before and after the call, for it to fuse with."""
    calls = list(calls_of(name, seed, mistakes=0.1))
    d, function, arrays = calls[0]
    changed = [x.dtype in FLOATS and name not in IN_PLACE and d.chance(0.3) for x in arrays]
    after = d.pick(lambda y: y, lambda y: -2 * y, lambda y: (y, abs(y)), lambda y: y.T, lambda y: y[None] + y)

    @jk.jit
    def surrounded(arrays):
        results = function([-(-x * 2) / 2 if flag else x for x, flag in zip(arrays, changed, strict=True)])
        return map_tree(lambda y: y if y is None or y.dtype not in FLOATS else after(y), results)

    for d, _, arrays in calls:
        compare(d, surrounded, [arrays], {})


def on_slices(name, seed):
    """Take each array out of a longer one, at bounds that change from call to call."""
    d, args, kwargs = drawn(name, seed, growth=(1, 1, 16)[seed[0] % 3])
    function, first = of_arrays(name, args, kwargs)
    axes = [int(d.rng.integers(x.ndim)) if x.ndim and d.chance(0.7) else None for x in first]

    def cut(x, axis, start, stop):
        return x if axis is None else x[(*[slice(None)] * axis, slice(start, x.shape[axis] - stop))]

    def extended(x, axis, margins):
        return x if axis is None else np.pad(x, [margins if i == axis else (0, 0) for i in range(x.ndim)])

    sliced = jk.jit(
        lambda arrays, *margins: function([cut(*x, *margins) for x in zip(arrays, axes, strict=True)])
    )
    for call in range(7):
        d, *arguments = drawn(name, seed, call, growth=(1, 1, 16)[seed[0] % 3])
        arrays, margins = arrays_in(arguments), (2 + call % 5, 2 + call % 3)
        if [(x.dtype, x.ndim) for x in arrays] == [(x.dtype, x.ndim) for x in first]:
            compare(
                d, sliced, [[extended(*x, margins) for x in zip(arrays, axes, strict=True)], *margins], {}
            )


def under_grad(name, seed):
    """Compare a gradient with that of the reference, and in float64 with central differences too."""
    calls = list(calls_of(name, seed))
    d, function, first = calls[0]
    if name in IN_PLACE or d.specials or not d.precisions <= {"float32", "float64"}:
        return under_jit(name, seed)

    are_floats = [x.dtype in FLOATS for x in first]

    def loss(floats, integers, weights):
        sources = {True: iter(floats), False: iter(integers)}
        results = function([next(sources[is_float]) for is_float in are_floats])
        pairs = zip(results if isinstance(results, tuple) else [results], weights, strict=False)
        return sum((jk.sum(jk.multiply(y, w)) for y, w in pairs if y.dtype in FLOATS), start=jk.add(0.0, 0.0))

    gradient = jk.grad(loss)
    for d, _, arrays in calls:
        results, _, _ = outcome(function, [arrays], {})
        weights = [d.data.standard_normal(y.shape).astype(y.dtype) for y in results]
        floats, integers = ([x for x in arrays if (x.dtype in FLOATS) == kind] for kind in (True, False))
        grads = compare(d, gradient, [floats, integers, weights], {})
        precisions = d.precisions | {x.dtype.name for x in grads + results}
        if grads and precisions == {"float64"} and name != "stop_gradient":
            of_floats = partial(loss, integers=integers, weights=weights)
            assert_slope(d, of_floats, floats, grads, relative=name == "remainder")


def assert_slope(d, loss, arrays, grads, relative):
    """Check gradients along one direction. A step that crosses a kink is tried again, shorter."""
    directions = [d.data.standard_normal(x.shape) for x in arrays]
    if relative:  # a remainder's jumps crowd together near a divisor of zero
        directions = [v * abs(x) for v, x in zip(directions, arrays, strict=True)]
    terms = [g * v for g, v in zip(grads, directions, strict=True)]
    slope, scale = sum(map(np.sum, terms)), sum(np.sum(abs(term)) for term in terms)

    def moved(step):
        return loss([x + step * v for x, v in zip(arrays, directions, strict=True)])

    errors = (abs((moved(step) - moved(-step)) / (2 * step) - slope) for step in (1e-6, 1e-8, 1e-10))
    assert not all(error > 1e-4 * (1 + scale) for error in errors), "central differences disagree"


WAYS = [*[eagerly] * 6, *[as_a_stream] * 2, *[under_jit] * 3, *[under_grad] * 4, *[on_large_arrays] * 2]
WAYS += [on_slices]


def trial(name, seed):
    """Run one trial, which `name` and `seed` reproduce."""
    seed = [seed, zlib.crc32(name.encode())]
    d = Draw([*seed, 0, 0, 2])
    way, cap = d.pick(*WAYS), d.pick("avx512", "avx512", "avx512_core", "avx2", "avx2", "avx2_vnni")
    with host.capped(cap), threads(d.pick(1, 2, 2, 5)), np.errstate(all="ignore"):
        if name == "jit":
            return program_trial(seed[0])
        getattr(jk, name)._recent.clear()  # or earlier trials would decide which lengths are general
        way(name, seed)


def schedule(names, first_seed):
    """Yield (name, seed) for ever. Functions that draw alike mostly share code, so they share a turn."""
    kinds = {}
    for name in names:
        kinds.setdefault(CASES.get(name), []).append(name)
    for seed in itertools.count(first_seed):
        yield from ((kind[seed % len(kind)], seed) for kind in kinds.values())


def work(trials, deadline, started, failed):
    faulthandler.enable()
    for name, seed in trials:
        if time.monotonic() > deadline:
            return
        started.value += 1
        try:
            trial(name, seed)
        except Exception as error:
            failed.value += 1
            print(f"trial({name!r}, {seed}): {' '.join(repr(error).split())[:250]}", flush=True)


def fuzz(names, seconds, first_seed=0, most=None):
    """Run trials in a child process, replaced if it dies. Count the trials, mismatches and crashes."""
    context, deadline, crashes = multiprocessing.get_context("fork"), time.monotonic() + seconds, 0
    started, failed = context.RawValue("q"), context.RawValue("q")
    trials_from = lambda start: itertools.islice(schedule(names, first_seed), start, most)  # noqa: E731
    while True:
        child = context.Process(target=work, args=(trials_from(started.value), deadline, started, failed))
        child.start()
        child.join()
        if child.exitcode == 0:
            return started.value, failed.value, crashes
        crashes += 1
        print(f"trial{next(trials_from(started.value - 1))}: exit code {child.exitcode}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("functions", nargs="*", default=[*CASES, "jit"])
    parser.add_argument("--seconds", type=float, default=1800)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trials", type=int, help="stop after this many")
    options = parser.parse_args()
    count, mismatches, crashes = fuzz(options.functions, options.seconds, options.seed, options.trials)
    print(f"{count} trials, {mismatches} mismatches, {crashes} crashes")
    raise SystemExit(mismatches + crashes > 0)
