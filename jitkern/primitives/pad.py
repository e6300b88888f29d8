"""Borders around arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from jitkern.graph.basic import assign, cast, reduce
from jitkern.graph.checks import has_ndim, in_range, integer
from jitkern.graph.function import public
from jitkern.graph.primitive import Composition, Primitive, implements
from jitkern.graph.tensor import Node, Tensor, apply
from jitkern.primitives.concat import concat_into
from jitkern.reference import movement
from jitkern.runtime.sizes import Shape
from jitkern.runtime.views import INTEGERS, Array

Widths = tuple[tuple[int, int], ...]


@public(static=["widths"])
def pad(x: Tensor, widths: Any, value: Tensor = 0) -> Tensor:  # type: ignore[assignment]
    """Surround `x` with `value`. `widths` is an integer, a (before, after) pair, or a pair per axis."""
    pairs = width_pairs(widths, x.ndim)
    has_ndim("value", value, 0)
    if x.dtype in INTEGERS:
        in_range("value", value, np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return apply(Pad(pairs, x.dtype), [x, value], padded_shape(x.shape, pairs), x.dtype, x.view.order)


def padded_shape(shape: Shape, widths: Widths) -> Shape:
    """Return a shape with its borders."""
    return tuple(before + size + after for (before, after), size in zip(widths, shape, strict=True))


@dataclass(frozen=True)
class Pad(Primitive):
    """A border of one value, with (before, after) `widths` for each axis."""

    takes_any_order: ClassVar[bool] = True
    widths: Widths
    dtype: str = "float32"

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "widths", width_pairs(self.widths, len(self.widths)))

    def reference(self, *arrays: Array) -> Array:
        return movement.pad(arrays[0], self.widths, arrays[1])

    def gradient(self, node: Node, grads: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        x = node.inputs[0]
        *borders, inside = _regions(grads[0], x.shape, self.widths)
        if not (wanted[1] and borders):
            return inside, None
        first, *others = (reduce("sum", border, range(x.ndim)).reshape(()) for border in borders)
        return inside, sum(others, first)

    def call(self, x: Tensor, value: Any = 0) -> Tensor:
        return pad(x, self.widths, value)

    def example(self) -> tuple[Array]:
        return (self.example_array(*[4] * len(self.widths)),)


def _regions(padded: Tensor, shape: Shape, widths: Widths) -> Iterator[Tensor]:
    """Cut a padded tensor into its borders and, last, its inside. Slow axes get the long borders."""
    for axis in padded.view.order:
        (before, after), size = widths[axis], shape[axis]
        for start, count in ((0, before), (before + size, after)):
            if count:
                yield padded.narrow(axis, start, count)
        padded = padded.narrow(axis, before, size)
    yield padded


@implements(Pad)
class Bordered(Composition[Pad]):
    """A concatenation along the fastest axis that is padded, and a fill for each other border."""

    def expand(self, *tensors: Tensor) -> None:
        (x, value), result, widths = tensors, Tensor(self.outputs[0]), list(self.attrs.widths)
        axis = next((axis for axis in reversed(result.view.order) if any(widths[axis])), None)
        if axis is None:
            assign(result, x)
            return
        ends, widths[axis] = widths[axis], (0, 0)
        shape = (*x.shape[:axis], result.shape[axis], *x.shape[axis + 1 :])
        *borders, rows = _regions(result, shape, tuple(widths))
        fill = cast(value, x.dtype)
        before, after = (fill.broadcast_to((*shape[:axis], count, *shape[axis + 1 :])) for count in ends)
        concat_into(rows, [before, x, after], axis)
        for border in borders:
            assign(border, value)


def width_pairs(widths: Any, ndim: int) -> Widths:
    """Return a (before, after) for each axis, from any of the forms that `np.pad` takes."""
    if not ndim and isinstance(widths, tuple | list) and not widths:
        return ()
    try:
        pairs = np.broadcast_to(np.array(widths, object), (ndim, 2))
    except ValueError:
        raise ValueError(f"widths must be an integer, a pair, or {ndim} pairs, not {widths!r}") from None
    return tuple((integer("widths", before, 0), integer("widths", after, 0)) for before, after in pairs)
