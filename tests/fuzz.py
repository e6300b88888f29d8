"""A differential fuzzer: every public function against its NumPy reference.

    python tests/fuzz.py --seconds 1800 [--seed 0] [function ...]

Each trial draws arguments, lays them out in odd ways between unreadable pages, and sometimes spoils one. The
call runs twice, since the second takes the entry stub. It must give the reference's result, or its error.
"""

import argparse
import itertools
import time
import zlib

import numpy as np
from fuzz_cases import CASES
from support import guarded

import jitkern as jk
from jitkern.graph.arguments import map_tree
from jitkern.graph.function import Function
from jitkern.graph.lower import Preference

ERRORS = (TypeError, ValueError, IndexError, OverflowError)
TOLERANCES = {"float16": 4e-3, "float32": 3e-5, "float64": 1e-12}


class Draw:
    """The random choices of one trial."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.dtype = self.pick("float32", "float32", "float32", "float64", "float64", "float16", "int32")
        self.specials = self.dtype != "int32" and self.chance(0.2)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability):
        return self.rng.random() < probability

    def some(self, **options):
        return {name: value for name, value in options.items() if self.chance(0.5)}

    def size(self, most=70, low=0):
        low = max(low, 0 if self.chance(0.1) else 1)
        return int(self.rng.integers(low, self.pick(most, max(most // 6, low, min(most, 3))) + 1))

    def shape(self, low, high, most=None):
        ndim = int(self.rng.integers(low, high + 1))
        return tuple(self.size(most or (0, 5000, 200, 40, 17)[ndim]) for _ in range(ndim))

    def axis(self, shape):
        return int(self.rng.integers(-len(shape), len(shape)))

    def broadcastable(self, shape):
        return tuple(self.pick(n, n, n, 1) for n in shape[self.pick(0, 0, 0, 1) :])

    def integers(self, shape, stop, dtype=None):
        return np.asarray(self.rng.integers(0, stop, shape)).astype(dtype or self.pick("int32", "int64"))

    def offsets(self, count):
        cuts = np.sort(self.rng.integers(0, count + 1, self.size(9)))
        return np.array([0, *cuts, count], self.pick("int32", "int64"))

    def values(self, shape, scale=2.0):
        array = np.array(self.rng.standard_normal(shape) * scale).astype(self.dtype)
        if self.specials and array.size and self.chance(0.5):
            array.flat[self.rng.integers(array.size)] = self.pick(np.nan, np.inf, -np.inf, -0.0, 1e-40)
        return array

    def weight(self, shape):
        array = self.values(shape, scale=0.2)
        return jk.constant(array) if self.chance(0.4) else array

    def image(self, channels):
        ndim = self.pick(1, 2, 2, 2, 3)
        x = self.values((self.size(3), channels, *(self.size((0, 60, 20, 8)[ndim], 1) for _ in range(ndim))))
        return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if self.chance(0.5) else x

    def laid_out(self, x):
        """Return an equal array in a random layout, next to an unreadable page."""
        if not isinstance(x, np.ndarray):
            return x
        how, at_end = (
            self.pick(*["same"] * 6, "permuted", "strided", "strided", "swapped", "field"),
            self.chance(0.5),
        )
        if how == "same" or not x.ndim:
            return guarded(x, at_end)
        if how == "swapped":
            return guarded(x.astype(x.dtype.newbyteorder()), at_end)
        if how == "field":
            result = guarded(np.zeros(x.shape, [("pad", "u1"), ("value", x.dtype)]), at_end)["value"]
        elif how == "permuted":
            order = self.rng.permutation(x.ndim)
            result = guarded(x.transpose(order).copy(), at_end).transpose(np.argsort(order))
        else:
            axis, step = self.rng.integers(x.ndim), self.pick(1, 2, -1)
            wide = [n * 2 + 3 if i == axis else n for i, n in enumerate(x.shape)]
            result = guarded(np.full(wide, 77, x.dtype), at_end).swapaxes(0, axis)[::step]
            result = result[: x.shape[axis]].swapaxes(0, axis)
        result[...] = x
        return result

    def spoiled(self, value):
        """Return something that is probably wrong in place of an argument."""
        if not isinstance(value, np.ndarray):
            return self.pick(-1, 0, None, "wrong", 2.5, (1, 2, 3, 4, 5, 6), 100)
        options = [
            None,
            "wrong",
            value[None],
            value.astype(complex),
            np.ma.array(value),
            value.astype("float64"),
        ]
        if value.ndim:
            options += [value[:-1], value[..., :-1], value[..., None, :].repeat(2, -2), value.sum(0)]
        if value.size and value.dtype.kind == "i":
            wrong = value.copy()
            wrong.flat[self.rng.integers(value.size)] = self.pick(-1, 1000, -(2**31))
            options += [wrong] * 6
        return self.pick(*options)


def reference_of(function):
    reference = Function(function.trace, Preference(isas=()))
    reference.role, reference.takes_out = function.role, False
    return reference


def arrays_in(tree):
    found = []
    map_tree(lambda x: found.append(np.asarray(x)) if isinstance(x, np.ndarray) else None, tree)
    return found


def outcome(function, args, kwargs):
    """Return the arrays that a call gives and leaves behind, and the type of its error."""
    try:
        result, error = function(*args, **kwargs), None
    except ERRORS as raised:
        result, error = None, next(kind for kind in ERRORS if isinstance(raised, kind))
    return arrays_in(result), arrays_in((args, {k: v for k, v in kwargs.items() if k != "out"})), error


def assert_close(actual, expected, dtype):
    for mine, theirs in zip(actual, expected, strict=True):
        assert (mine.shape, mine.dtype.name) == (theirs.shape, theirs.dtype.name)
        if theirs.dtype.name not in TOLERANCES:
            np.testing.assert_array_equal(mine, theirs)
            continue
        tolerance = max(TOLERANCES[theirs.dtype.name], TOLERANCES.get(dtype, 0))
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1).item()
        np.testing.assert_allclose(mine.astype(float), theirs.astype(float), tolerance, tolerance * scale)


def trial(name, seed):
    """Run one trial, which `name` and `seed` reproduce."""
    d = Draw([seed, zlib.crc32(name.encode())])
    function = getattr(jk, name)
    args, kwargs = CASES[name](d, name)
    if d.chance(0.15):
        holder, place = d.pick(*((args, i) for i in range(len(args))), *((kwargs, key) for key in kwargs))
        holder[place] = d.spoiled(holder[place])
    copies = map_tree(lambda x: x.copy() if isinstance(x, np.ndarray) else x, (args, kwargs))
    expected, expected_left, expected_error = outcome(reference_of(function), *copies)

    layout_seed = d.rng.integers(2**32)
    for _ in range(2):
        d.rng = np.random.default_rng(layout_seed)
        mine, named = map_tree(lambda x: x if np.ma.isMaskedArray(x) else d.laid_out(x), (args, kwargs))
        overwritten = False
        if len(expected) == 1 and function.takes_out and d.chance(0.4):
            alike = [
                x for x in arrays_in(mine) if (x.shape, x.dtype) == (expected[0].shape, expected[0].dtype)
            ]
            overwritten = bool(alike) and d.chance(0.5)
            named["out"] = (
                alike[0][:: d.pick(1, -1)]
                if overwritten and alike[0].ndim
                else d.laid_out(np.empty_like(expected[0]))
            )
        actual, left, error = outcome(function, mine, named)
        assert error is expected_error
        assert_close(actual, expected, d.dtype)
        if not overwritten:
            assert_close(left, arrays_in((args, kwargs)) if error else expected_left, d.dtype)


def fuzz(names, seconds, first_seed=0):
    """Run trials of each function in turn. Return how many ran, and a line for each that failed."""
    deadline, count, failures = time.monotonic() + seconds, 0, []
    kinds = {}  # functions that draw alike mostly share a generator, so they share a turn
    for name in names:
        kinds.setdefault(CASES[name], []).append(name)
    for seed in itertools.count(first_seed):
        for name in (kind[seed % len(kind)] for kind in kinds.values()):
            if time.monotonic() > deadline:
                return count, failures
            count += 1
            try:
                with np.errstate(all="ignore"):
                    trial(name, seed)
            except Exception as error:
                failures.append(
                    f"trial({name!r}, {seed}): {type(error).__name__}: {' '.join(str(error).split())[:200]}"
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("functions", nargs="*", default=list(CASES))
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    count, failures = fuzz(options.functions, options.seconds, options.seed)
    print(*failures, f"{count} trials on {jk.isa()}, {len(failures)} failed", sep="\n")
    raise SystemExit(bool(failures))
