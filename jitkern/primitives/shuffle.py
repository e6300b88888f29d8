"""ShuffleNet's exchange of channels between groups."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from jitkern.graph.basic import assign
from jitkern.graph.checks import Positive, has_channels
from jitkern.graph.function import public
from jitkern.graph.primitive import Composition, Primitive, implements
from jitkern.graph.tensor import Node, Tensor, apply
from jitkern.reference import movement
from jitkern.runtime.views import Array


@public(static=["groups"])
def channel_shuffle(x: Tensor, groups: int) -> Tensor:
    """Split the channels of (N, C, *spatial) into `groups`, and take one from each group in turn."""
    attrs = ChannelShuffle(groups, x.dtype)
    has_channels("x", x)
    if x.shape[1] % attrs.groups:
        raise ValueError(f"groups must divide the {x.shape[1]} channels, not be {groups}")
    return apply(attrs, [x], x.shape, x.dtype, x.view.order)


@dataclass(frozen=True)
class ChannelShuffle(Primitive):
    """The channels of `groups` equal groups, dealt out in turn."""

    takes_any_order: ClassVar[bool] = True
    groups: Positive
    dtype: str = "float32"

    def reference(self, *arrays: Array) -> Array:
        return movement.channel_shuffle(arrays[0], self.groups)

    def gradient(self, node: Node, grads: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        return [channel_shuffle(grads[0], max(int(grads[0].shape[1]) // self.groups, 1))]

    def call(self, *tensors: Any, **named: Any) -> Tensor:
        return channel_shuffle(*tensors, groups=self.groups, **named)

    def example(self) -> tuple[Array]:
        return (self.example_array(1, 4 * self.groups, 4, 4),)


@implements(ChannelShuffle)
class Transposed(Composition[ChannelShuffle]):
    """A copy that swaps the two axes into which the channels split."""

    def expand(self, *tensors: Tensor) -> None:
        (x,), groups = tensors, self.attrs.groups
        batch, channels, *spatial = x.shape
        target = Tensor(self.outputs[0]).reshape([batch, channels // groups, groups, *spatial])
        assign(target, x.reshape([batch, groups, channels // groups, *spatial]).move_axis(1, 2))
