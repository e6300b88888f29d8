"""Channels in zero-padded blocks, as in oneDNN's nChw16c."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jitkern.graph.basic import assign
from jitkern.graph.checks import Count, Positive, has_channels, integer
from jitkern.graph.function import public
from jitkern.graph.primitive import Composition, Primitive, implements
from jitkern.graph.tensor import Node, Tensor, apply, number
from jitkern.reference import movement
from jitkern.runtime.sizes import ceil_div
from jitkern.runtime.views import Array


@public(static=["block"])
def to_blocked(x: Tensor, block: int) -> Tensor:
    """Return (N, C, *spatial) as (N, ceil(C / block), *spatial, block), with zeros past the last channel."""
    has_channels("x", x)
    attrs, (batch, channels, *spatial) = ToBlocked(block, x.dtype), x.shape
    return apply(attrs, [x], (batch, ceil_div(channels, attrs.block), *spatial, attrs.block), x.dtype)


@public(static=["channels"])
def from_blocked(x: Tensor, channels: int) -> Tensor:
    """Return (N, blocks, *spatial, block) as (N, channels, *spatial), in C order."""
    channels = integer("channels", channels, 0)
    if x.ndim < 3 or x.shape[-1] == 0:
        raise ValueError(f"x must have the axes (N, blocks, ..., block), not shape {x.shape}")
    batch, blocks, *spatial, block = x.shape
    if ceil_div(channels, block) != blocks:
        raise ValueError(
            f"channels must reach into the last of {blocks} blocks of {block}, not be {channels}"
        )
    return apply(FromBlocked(channels, x.dtype), [x], (batch, channels, *spatial), x.dtype)


@dataclass(frozen=True)
class ToBlocked(Primitive):
    """From (N, C, *spatial) to (N, C / block, *spatial, block), with zeros past the last channel."""

    block: Positive
    dtype: str = "float32"

    def reference(self, *arrays: Array) -> Array:
        return movement.to_blocked(arrays[0], self.block)

    def gradient(self, node: Node, grads: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        return [from_blocked(grads[0], int(node.inputs[0].shape[1]))]

    def call(self, *tensors: Any, **named: Any) -> Tensor:
        return to_blocked(*tensors, block=self.block, **named)

    def example(self) -> tuple[Array]:
        return (self.example_array(1, self.block, 4, 4),)


@dataclass(frozen=True)
class FromBlocked(Primitive):
    """From (N, C / block, *spatial, block) to (N, `channels`, *spatial)."""

    channels: Count
    dtype: str = "float32"

    def reference(self, *arrays: Array) -> Array:
        return movement.from_blocked(arrays[0], self.channels)

    def gradient(self, node: Node, grads: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        return [to_blocked(grads[0], int(node.inputs[0].shape[-1]))]

    def call(self, *tensors: Any, **named: Any) -> Tensor:
        return from_blocked(*tensors, channels=self.channels, **named)

    def example(self) -> tuple[Array]:
        return (self.example_array(1, ceil_div(self.channels, 16), 4, 4, 16),)


def _same_channels(plain: Tensor, blocked: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield views of one shape into both layouts: of the whole blocks, and of the partial one."""
    (batch, channels, *spatial), block = plain.shape, int(blocked.shape[-1])
    whole, rest = divmod(int(channels), block)
    for first, blocks, width in ((0, whole, block), (whole, 1, rest)):
        if blocks * width:
            split = plain.narrow(1, first * block, blocks * width).reshape([batch, blocks, width, *spatial])
            yield split, blocked.narrow(1, first, blocks).narrow(-1, 0, width).move_axis(-1, 2)


@implements(ToBlocked)
class Blocked(Composition[ToBlocked]):
    """Copies of the channels, and a fill for the rest of the last block."""

    def expand(self, *tensors: Tensor) -> None:
        (x,), result, block = tensors, Tensor(self.outputs[0]), self.attrs.block
        if rest := int(x.shape[1]) % block:
            assign(result.narrow(1, result.shape[1] - 1, 1).narrow(-1, rest, block - rest), number(0))
        for plain, blocked in _same_channels(x, result):
            assign(blocked, plain)


@implements(FromBlocked)
class Unblocked(Composition[FromBlocked]):
    """Copies of the channels."""

    def expand(self, *tensors: Tensor) -> None:
        for plain, blocked in _same_channels(Tensor(self.outputs[0]), tensors[0]):
            assign(plain, blocked)
