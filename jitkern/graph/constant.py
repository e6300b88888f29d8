"""Weights: immutable snapshots that kernels may pack once."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from jitkern.graph.arrays import as_array
from jitkern.graph.tensor import Tensor, current_graph
from jitkern.runtime.views import Array, View, aligned_bytes

_serial_numbers = itertools.count(1)


class Constant:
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

    def tensor(self) -> Tensor:
        """Return the tensor that stands for it in the graph that is being recorded."""
        current_graph().constants.add(self)
        return Tensor(self._view)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype=dtype, copy=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return Constant, (self._array,)


def constant(array: Any) -> Constant:
    """Return an immutable snapshot of an array, which kernels may pack once and keep."""
    return array if isinstance(array, Constant) else Constant(as_array("array", array))
