"""Makes `x[n]` act as NumPy's view where `n` is a run-time number, although it has to be a copy."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from jitkern.graph.basic import assign
from jitkern.graph.tensor import Node, Tensor, Viewed
from jitkern.runtime.views import Buffer
from jitkern.trace.numpy_api import indexing


class Pick(NamedTuple):
    """`part` is a copy of `whole[key]`."""

    part: Tensor
    whole: Tensor
    key: Any
    users: weakref.ref[Any]  # the arrays that can see the part
    users_of_whole: Any  # held, since the whole may be another pick's part


class Picks(list[Pick]):
    """Those of one trace, the oldest first."""

    def buffers(self) -> set[Buffer]:
        """Forget the picks that nothing can see any more, and return the memory of the others."""
        self[:] = [pick for pick in self if pick.users() is not None]
        return {x.view.buffer for pick in self for x in (pick.part, pick.whole)}

    def follow(self, nodes: Sequence[Node]) -> None:
        """Pass what these nodes wrote from each part to its whole, and then from each whole to its parts."""
        if not self:
            return
        writes = (
            buffer for node in nodes if not isinstance(node.primitive, Viewed) for buffer in node.writes
        )
        written = self.buffers().intersection(writes)
        for part, whole, key, *_ in reversed(self):
            if part.view.buffer in written:
                indexing.write(whole, key, part)
                written.add(whole.view.buffer)
        for part, whole, key, *_ in self:
            if whole.view.buffer in written:
                assign(part, indexing.read(whole, key))
                written.add(part.view.buffer)
