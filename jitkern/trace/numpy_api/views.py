"""NumPy's functions that give views."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from jitkern.graph.checks import axis_index, choice, integer
from jitkern.graph.lengths import size_argument
from jitkern.graph.tensor import Tensor, broadcast_shapes
from jitkern.runtime.sizes import Dim
from jitkern.trace.backward import main_diagonal, windows
from jitkern.trace.errors import needs_value
from jitkern.trace.numpy_api.indexing import along


def sizes(name: str, value: Any, low: int | None = None) -> list[Dim]:
    """Return an argument that is one length or several, which must not depend on any array's elements."""
    items = value if isinstance(value, Sequence) or getattr(value, "shape", ()) != () else [value]
    if isinstance(value, Tensor) or any(isinstance(item, Tensor) for item in items):
        raise needs_value(f"take {name} from")
    return [size_argument(name, item, low) for item in items]


def integers(name: str, value: Any, low: int | None = None) -> list[int]:
    """Return an argument that is one integer or several, and that must be known while tracing."""
    return list(map(int, sizes(name, value, low)))


def _imitating(function: Any) -> Callable[..., Tensor]:
    """Return the twin of a NumPy function that moves, reverses, adds or drops axes.

    NumPy checks the arguments and runs on a small probe, whose strides then tell where each axis went.
    """

    def view(a: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if any(isinstance(x, Tensor) for x in (*args, *kwargs.values())):
            raise needs_value(f"take an argument of np.{function.__name__} from")
        probe = np.empty([1 if size == 1 else 2 for size in a.shape], np.uint8)
        axis_of = {probe.strides[axis]: axis for axis in range(a.ndim) if probe.shape[axis] == 2}
        seen = function(probe, *args, **kwargs)
        strides = [stride for size, stride in zip(seen.shape, seen.strides, strict=True) if size == 2]
        for axis in (axis_of[-stride] for stride in strides if stride < 0):
            a = along(a, axis, slice(None, None, -1))
        moved = [axis_of[abs(stride)] for stride in strides]
        a = a.transpose([*moved, *(axis for axis in range(a.ndim) if axis not in moved)])
        lengths = iter(a.shape)
        return a.reshape([next(lengths) if size == 2 else 1 for size in seen.shape])

    return view


transpose, swapaxes, moveaxis = map(_imitating, (np.transpose, np.swapaxes, np.moveaxis))
matrix_transpose, expand_dims, squeeze = map(_imitating, (np.matrix_transpose, np.expand_dims, np.squeeze))
flip, flipud, fliplr, rot90 = map(_imitating, (np.flip, np.flipud, np.fliplr, np.rot90))
atleast_1d, atleast_2d, atleast_3d = map(_imitating, (np.atleast_1d, np.atleast_2d, np.atleast_3d))


def reshape(a: Tensor, shape: Any, order: str = "C") -> Tensor:
    lengths = sizes("shape", shape, -1)
    if lengths.count(-1) > 1:
        raise ValueError(f"shape can have only one unknown length, not {shape}")
    if choice("order", order, "CF") == "F":
        return a.transpose().reshape(lengths[::-1]).transpose()
    return a.reshape(lengths)


def ravel(a: Tensor, order: str = "C") -> Tensor:
    return reshape(a, -1, order).dense()


def broadcast_to(a: Tensor, shape: Any) -> Tensor:
    return a.broadcast_to(sizes("shape", shape, 0))


def broadcast_arrays(*arrays: Tensor) -> tuple[Tensor, ...]:
    shape = broadcast_shapes(*(x.shape for x in arrays))
    return tuple(x.astype(x.dtype).broadcast_to(shape) for x in arrays)  # numbers are not weak here


def diagonal(a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    a, offset = moveaxis(a, (axis1, axis2), (-2, -1)), integer("offset", offset)
    return main_diagonal(along(a, -1 if offset > 0 else -2, slice(abs(offset), None)))


def unstack(a: Tensor, axis: int = 0) -> tuple[Tensor, ...]:
    a = moveaxis(a, axis, 0)
    return tuple(along(a, 0, index) for index in range(a.shape[0]))


def array_split(a: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    cuts = integers("indices_or_sections", indices_or_sections)
    if not np.ndim(indices_or_sections):
        each, extra = divmod(int(a.shape[axis]), integer("sections", cuts[0], 1))
        cuts = [part * each + min(part, extra) for part in range(1, cuts[0])]
    return [along(a, axis, slice(start, stop)) for start, stop in pairwise([0, *cuts, None])]


def split(a: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    parts = array_split(a, indices_or_sections, axis)
    if not np.ndim(indices_or_sections) and a.shape[axis] % len(parts):
        raise ValueError(f"axis {axis} of shape {a.shape} does not split into {len(parts)} equal parts")
    return parts


def vsplit(a: Tensor, indices_or_sections: Any) -> list[Tensor]:
    return split(a, indices_or_sections)


def hsplit(a: Tensor, indices_or_sections: Any) -> list[Tensor]:
    return split(a, indices_or_sections, min(a.ndim - 1, 1))


def sliding_window_view(a: Tensor, window_shape: Any, axis: Any = None) -> Tensor:
    widths = integers("window_shape", window_shape, 1)
    axes = range(a.ndim) if axis is None else [axis_index("axis", x, a.ndim) for x in integers("axis", axis)]
    if len(widths) != len(axes):
        raise ValueError(f"window_shape must have a length for each of {len(axes)} axes, not {window_shape}")
    for each, size in zip(axes, widths, strict=True):
        if size > a.shape[each]:
            raise ValueError(f"a window of {size} does not fit axis {each} of shape {a.shape}")
        a = windows(a, each, size)
    return a
