"""An image in memory, as a kernel is given it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from jitkern.generators.kernel import Part, Passed
from jitkern.runtime.views import View
from jitkern.vector import IntLike


@dataclass(frozen=True)
class Strided(Part):
    """An image in memory: its address, and the bytes to the next channel and along each other axis."""

    address: Passed
    channel: Passed
    steps: Passed

    @classmethod
    def of(cls, view: View) -> Strided:
        """Describe a view whose first axis is the channels."""
        return cls(view, view.byte_strides[0], view.byte_strides[1:])

    def at(self, channel: IntLike, position: Sequence[IntLike] = ()) -> Strided:
        """Return the image from a channel and position onwards."""
        address = self.address + self.channel * channel
        for step, index in zip(self.steps, position, strict=False):
            address = address + step * index
        return Strided(address, self.channel, self.steps)

    def within(self, memory: IntLike) -> Strided:
        """Return an image whose address is an offset into some memory."""
        return Strided(memory + self.address, self.channel, self.steps)
