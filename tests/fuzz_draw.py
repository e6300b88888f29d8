"""The random choices of one fuzzer trial: sizes, dtypes, values, layouts and mistakes."""

import mmap

import ml_dtypes
import numpy as np

import jitkern as jk
from support import channels_last, guarded

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = (np.dtype("float32"), np.dtype("float64"), np.dtype("float16"), BFLOAT16)
MAX_ELEMENTS = 10_000_000


class TooLarge(Exception):
    """The sizes that were drawn would take too long."""


class Draw:
    """Draws one call. Calls of one seed differ only in their values and, after the first, in some lengths."""

    def __init__(self, seed, call=0, growth=1):
        self.rng = np.random.default_rng(seed)  # what it yields must not depend on any length
        self.data = np.random.default_rng([*seed, call, 1])
        self.call = call
        self.is_large, self.is_spoiled = growth > 100, False
        self.growth = growth  # what all the sizes together may still be multiplied by
        self.dtype = self.pick(*FLOATS, *FLOATS[:2], FLOATS[0], FLOATS[0], np.dtype("int32"))
        self.mixed = self.chance(0.1)
        self.specials = self.chance(0.2)
        self.precisions = set()  # every type that a value was stored in

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability):
        return self.rng.random() < probability

    def some(self, **options):
        return {name: value for name, value in options.items() if self.chance(0.5)}

    def count(self, low, high):
        """Return a number that stays small, and the same in every call."""
        return self.pick(*range(low, high + 1))

    def size(self, most=70, low=0):
        """Return a length, which may grow and may change between calls."""
        low = max(low, 0 if self.chance(0.07) else 1)
        factor = min(self.pick(1, 1, 4, 16, 64), self.growth)
        self.growth //= factor
        most = self.pick(most, most, max(most // 6, low, min(most, 3))) * factor
        size = low + int(self.rng.random() * (most + 1 - low))
        if self.chance(0.15) and size > low:  # a power of two, as whole vectors and blocks are
            size = max(low, 1 << (size.bit_length() - 1))
        if self.chance(0.4) and self.call:
            size = max(low, round(size * self.data.uniform(0.5, 1.5)))
        return size

    def afford(self, multiplications):
        """Refuse a call that would keep the reference busy for too long."""
        if multiplications > 30 * MAX_ELEMENTS:
            raise TooLarge

    def shape(self, low, high, most=None):
        ndim = self.count(low, high)
        return tuple(self.size(most or (0, 5000, 200, 40, 17)[ndim]) for _ in range(ndim))

    def axis(self, shape):
        return self.count(-len(shape), len(shape) - 1)

    def broadcastable(self, shape):
        return tuple(self.pick(n, n, n, 1) for n in shape[self.pick(0, 0, 0, 1) :])

    def integers(self, shape, stop, dtype=None, start=0):
        dtype = self.pick("int32", "int64") if dtype is None else dtype
        return np.asarray(self.data.integers(start, stop, _allowed(shape))).astype(dtype)

    def offsets(self, count):
        cuts = np.sort(self.data.integers(0, count + 1, self.size(9)))
        return np.array([0, *cuts, count], self.pick("int32", "int64"))

    def values(self, shape, scale=2.0):
        dtype = self.pick(*FLOATS) if self.mixed else self.dtype
        self.precisions.add(dtype.name)
        array = np.array(self.data.standard_normal(_allowed(shape)) * scale).astype(dtype)
        special = self.pick(np.nan, np.inf, -np.inf, -0.0, 1e-40)
        if self.specials and self.chance(0.5) and dtype in FLOATS and array.size:
            array.flat[self.data.integers(array.size)] = special
        return array

    def weight(self, shape, scale=0.2):
        """Return an array or a constant, which is the same in every call that has the same shape."""
        data, self.data = self.data, np.random.default_rng(self.rng.integers(2**32))
        array, self.data = self.values(shape, scale), data
        storage = self.pick(*["array"] * 5, None, None, None, "bfloat16", "float16", "int8")
        if storage == "array":
            return array
        if storage is None or self.specials:  # rounding the other operand may turn an infinity into NaN
            return jk.constant(array)
        self.precisions.add(storage)
        return jk.constant(array, storage)

    def image(self, channels):
        ndim = self.pick(1, 2, 2, 2, 3)
        x = self.values((self.size(3), channels, *(self.size((0, 60, 20, 8)[ndim], 1) for _ in range(ndim))))
        return channels_last(x) if self.chance(0.5) else x

    def laid_out(self, x):
        """Return an equal array in a random layout, next to an unreadable page."""
        if type(x) is not np.ndarray:
            return x
        how = self.pick(*["same"] * 16, *["permuted", "strided", "strided"] * 3, "swapped", "field", "far")
        at_end = self.chance(0.5)
        if how == "same" or not x.ndim or (how == "swapped" and x.dtype == BFLOAT16):
            return guarded(x, at_end)
        if how == "swapped":
            return guarded(x.astype(x.dtype.newbyteorder()), at_end)
        if how == "field":
            result = guarded(np.zeros(x.shape, [("pad", "u1"), ("value", x.dtype)]), at_end)["value"]
        elif how == "far" and 0 < x.size < 5000:
            result = _far_apart(x, self.axis(x.shape))
        elif how == "permuted":
            order = self.rng.permutation(x.ndim)
            result = guarded(x.transpose(order).copy(), at_end).transpose(np.argsort(order))
        else:
            axis, step, gap = self.axis(x.shape), self.pick(1, 2, 3, -1), self.pick(0, 3)
            wide = list(x.shape)
            wide[axis] = max((wide[axis] - 1) * abs(step) + 1, 0) + gap
            result = guarded(np.full(wide, 77, x.dtype), at_end).swapaxes(0, axis)[::step]
            result = result[: x.shape[axis]].swapaxes(0, axis)
        result[...] = x
        return result

    def spoiled(self, value):
        """Return something that is probably wrong in place of an argument."""
        if not isinstance(value, np.ndarray):
            return self.pick(-1, 0, None, "wrong", 2.5, (1, 2, 3, 4, 5, 6), 17, [], np.nan, True, object())
        options = [None, "wrong", 1, value[None], value.astype(complex), np.ma.array(value)]
        options += [value.astype("float64"), value.astype("bool")]
        if value.ndim:
            options += [value[:-1], value[..., :-1], value[..., None, :].repeat(2, -2), value.sum(0)]
        if value.size and value.dtype.kind == "i":
            wrong = value.copy()
            extremes = np.iinfo(wrong.dtype).min, np.iinfo(wrong.dtype).max
            wrong.flat[self.data.integers(value.size)] = self.pick(-1, 100, *extremes)
            options += [wrong] * 6
        return self.pick(*options)


def _far_apart(x, axis):
    """Return room for `x` in which one axis spans 9 GiB, which is past the reach of 32-bit offsets."""
    moved = np.empty_like(np.moveaxis(x, axis, 0), order="C")
    stride = (9 << 30) // max(len(moved) - 1, 1) // 64 * 64
    no_reserve = 0x4000
    memory = mmap.mmap(-1, (9 << 30) + x.nbytes, mmap.MAP_PRIVATE | no_reserve)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.moveaxis(np.ndarray(moved.shape, x.dtype, memory, 0, (stride, *moved.strides[1:])), 0, axis)


def _allowed(shape):
    if np.prod(shape) > MAX_ELEMENTS:
        raise TooLarge
    return shape
