"""Running a function of a builder on NumPy arrays."""

import mmap

import numpy as np
import pytest

from jitkern.runtime import host, libc
from jitkern.runtime.cache import map_code
from jitkern.vector import Builder
from jitkern.x86 import AVX2, AVX512
from support import guarded

DTYPES = ("float32", "float64", "int32", "int64")
_HOST = {isa.name for isa in host.usable_isas()}
each_isa = pytest.mark.parametrize(
    "isa",
    [
        pytest.param(
            isa, id=isa.name, marks=pytest.mark.skipif(isa.name not in _HOST, reason="not on this CPU")
        )
        for isa in (AVX512, AVX2)
    ],
)


def build(isa, body, count):
    """Return a function that runs `body(b, *args)` on arrays and integers, and returns the status."""
    b = Builder(isa)
    body(b, *b.args(count))
    code = map_code("test", b.finish())

    def call(*values, begin=0, end=0):
        args = np.array([v.ctypes.data if isinstance(v, np.ndarray) else v for v in values], np.int64)
        return libc.call(code.address, args.ctypes.data, begin, end, 0)

    return call


def run(isa, body, *values):
    return build(isa, body, len(values))(*values)


def widths(isa, *dtypes):
    most = min(Builder(isa).lanes(dtype) for dtype in dtypes)
    return [lanes for lanes in (1, 2, 4, 8, 16) if lanes <= most]


def elementwise(isa, function, lanes, result_dtype, *arrays):
    """Return `function` of vectors loaded from the arrays, whose length is a multiple of 16."""
    out = np.zeros(len(arrays[0]), result_dtype)

    def body(b, target, *sources):
        with b.loop(0, len(out), lanes) as i:
            loaded = [
                b.load(p + i * a.itemsize, a.dtype, lanes=lanes) for p, a in zip(sources, arrays, strict=True)
            ]
            b.store(target + i * out.itemsize, function(*loaded), out.dtype)

    run(isa, body, out, *arrays)
    return out


def page_between_guards():
    """Return the bytes of a page whose neighbours cannot be touched."""
    return guarded(np.zeros(mmap.PAGESIZE, np.uint8))


def samples(dtype, seed=0, count=256):
    """Return values of every magnitude, the special ones included."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        values = rng.integers(info.min, info.max, count, dtype) >> rng.integers(0, info.bits, count, dtype)
        values[:4] = info.min, info.max, 0, 1
    else:
        info = np.finfo(dtype)
        values = (rng.standard_normal(count) * 2.0 ** rng.integers(-20, 70, count)).astype(dtype)
        special = [
            np.nan,
            np.inf,
            -np.inf,
            0,
            -0.0,
            info.smallest_subnormal,
            info.tiny / 3,
            info.max,
            0.5,
            2.5,
            -1.5,
        ]
        values[:15] = [*special, 2.0**31, -(2.0**31), 2.0**63, 127.5]
    return rng.permutation(values)
