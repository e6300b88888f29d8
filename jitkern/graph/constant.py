"""Weights: immutable snapshots that kernels may pack once, and that may be stored narrow."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jitkern.graph.arrays import as_array
from jitkern.graph.basic import promote
from jitkern.graph.checks import choice, dtype_argument
from jitkern.graph.operators import ActsAsArray
from jitkern.graph.primitive import Composition, Primitive, implements
from jitkern.graph.tensor import Tensor, record
from jitkern.graph.users import current_scope
from jitkern.reference import narrowing
from jitkern.runtime.sizes import Dim, product
from jitkern.runtime.views import HALF_FLOATS, Array, View, aligned_bytes

NARROW = ("bfloat16", "float16", "int8")

_serial_numbers = itertools.count(1)


class Constant(ActsAsArray):
    """An immutable snapshot of an array. Made by `jk.constant`."""

    def __init__(self, array: Array) -> None:
        data = aligned_bytes(array.nbytes).view(array.dtype.newbyteorder("="))
        order = View.of(array).order
        data = data.reshape([array.shape[axis] for axis in order]).transpose(np.argsort(order))
        np.copyto(data, array)
        data.flags.writeable = False
        self._array = data
        self._view = View.of(data)
        self._view.buffer.recipe = next(_serial_numbers)

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._array.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The element type."""
        return self._array.dtype

    @property
    def nbytes(self) -> int:
        """The memory that the elements take."""
        return self._array.nbytes

    def tensor(self) -> Tensor:
        """Return the tensor that stands for it in the graph that is being recorded."""
        return Tensor(self._view)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype=dtype, copy=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return Constant, (self._array,)


class NarrowConstant(Constant):
    """float32 numbers stored in fewer bits: bfloat16 as its bit patterns, and int8 with row scales."""

    def __init__(self, storage: str, values: Array, scales: Array | None = None) -> None:
        super().__init__(np.asarray(values, order="C"))
        self.storage = storage
        self._scales = None if scales is None else Constant(scales)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype("float32")

    def tensor(self) -> Tensor:
        scales = None if self._scales is None else self._scales.tensor()
        values = super().tensor()
        result = _Widened(values.view._replace(dtype=self.storage), None if scales is None else scales.view)
        record(Widen(self.storage), [values, scales], [result])
        return result

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(narrowing.widen(self.storage, self._array, self._scale_array()), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return NarrowConstant, (self.storage, self._array, self._scale_array())

    def _scale_array(self) -> Array | None:
        return None if self._scales is None else np.asarray(self._scales)


def constant(array: Any, dtype: Any = None) -> Constant:
    """Return an immutable snapshot of an array, which kernels may pack once and keep.

    A `dtype` of "bfloat16", "float16" or "int8" stores it narrow, the last with a scale for each index of the
    first axis. It then stands for the rounded numbers, and a product may round its other operand too.
    """
    if dtype is None and isinstance(array, Constant):
        return array
    values = as_array("array", array)
    if scope := current_scope():
        scope.declared_constant += [array, values.base]
    if dtype is None:
        return Constant(values)
    storage = choice("dtype", dtype_argument("dtype", dtype), (*NARROW, "float32", "float64"))
    if storage not in NARROW or (values.dtype == np.int8 and storage == "int8"):
        return Constant(values.astype(storage, copy=False))
    with np.errstate(all="ignore"):  # what is too large becomes infinite
        return NarrowConstant(storage, *narrowing.narrow(storage, values))


@dataclass(frozen=True)
class Widen(Primitive):
    """The float32 numbers of a narrow constant. It is dead code where they are only read as `stored`."""

    storage: str

    def reference(self, *arrays: Any) -> Array:
        return narrowing.widen(self.storage, *arrays)

    def __str__(self) -> str:
        return f"widen {self.storage}"


@implements(Widen)
class Generated(Composition[Widen]):
    """A conversion, and for int8 a product."""

    def expand(self, *tensors: Any) -> Tensor:
        values, scales = tensors
        wide = Tensor(values.view._replace(dtype=self.attrs.storage)).astype("float32")
        return wide if scales is None else wide * scales


class _Widened(Tensor):
    """The output of `Widen`, which is laid out as the stored values are."""

    def __init__(self, values: View, scales: View | None) -> None:
        super().__init__(View.new(values.shape, "float32"))
        self.values, self.scales = values, scales


class Stored(NamedTuple):
    """A view of a narrow constant as it lies in memory."""

    values: Tensor  # bfloat16, float16 or int8
    scales: Tensor | None  # for int8: float32 that broadcasts to the values


def stored(x: Tensor) -> Stored | None:
    """Return what `x` is widened from, if it is a narrow constant or a view of one."""
    owner = x.owner
    if not isinstance(owner, _Widened) or x.size == 0:
        return None
    values = Tensor(x.view._replace(buffer=owner.values.buffer, dtype=owner.values.dtype))
    if owner.scales is None:
        return Stored(values, None)
    scales = _scales_of(x.view, owner.scales, row=product(owner.shape) // owner.scales.size)
    return None if scales is None else Stored(values, Tensor(scales))


def _scales_of(view: View, scales: View, row: Dim) -> View | None:
    """Return the scales that a view meets, given one for each `row` of elements, if they have strides."""
    steps = tuple(stride // row if stride % row == 0 else 0 for stride in view.strides)
    shape = tuple(size if step else 1 for size, step in zip(view.shape, steps, strict=True))
    axes = zip(view.shape, view.strides, strict=True)
    reaches = [(size - 1) * stride for size, stride in axes if stride % row]  # of the axes within a row
    start = view.offset % row
    if start + sum(min(r, 0) for r in reaches) < 0 or start + sum(max(r, 0) for r in reaches) >= row:
        return None  # an axis crosses from one row to the next
    return View(scales.buffer, "float32", shape, steps, view.offset // row)


def result_dtype(*tensors: Tensor | None) -> str:
    """Return the common dtype, in which narrow constants have no say unless the rest are not floats."""
    others = [x for x in tensors if x is not None and stored(x) is None]
    if others and promote(*others) in HALF_FLOATS:
        return promote(*others)
    return promote(*tensors)
