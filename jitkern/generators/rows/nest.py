"""Work on strided views, as a nest of as few loops as possible, in the order that suits memory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jitkern.generators.rows.phases import Phase, Port, ports
from jitkern.generators.rows.statements import still_axes
from jitkern.runtime.sizes import Dim, now, product
from jitkern.runtime.views import View


class Axis(NamedTuple):
    """One loop."""

    size: Dim
    strides: tuple[Dim, ...]  # of each view, in elements
    reduced: bool

    def breaks(self, slower: Axis) -> list[int]:
        """Return the views in which a step of a slower axis does not carry on where this one ends."""
        return [i for i, stride in enumerate(self.strides) if slower.strides[i] != stride * self.size]

    @property
    def is_spaced(self) -> bool:
        """Whether, in some view, its elements are not adjacent."""
        return any(stride not in (0, 1) for stride in self.strides)


class Nest(NamedTuple):
    """Phases on views of one shape. Places past the views are caches, of the dtypes `caches`."""

    phases: tuple[Phase, ...]
    views: Sequence[View]
    reduced: tuple[int, ...] = ()
    caches: Sequence[str] = ()

    @property
    def passes(self) -> list[Phase]:
        """The phases that go over the elements."""
        return [phase for phase in self.phases if phase.on_elements]

    @property
    def folds(self) -> list[Port]:
        """The results that are reductions."""
        return [port for phase in self.phases for port in phase.folds]

    @property
    def written(self) -> set[int]:
        """The views that are stored to."""
        targets = (port for phase in self.phases for port in phase.targets if not port.carried)
        return {port.place for port in targets if port.place < len(self.views)}

    @property
    def in_place(self) -> bool:
        """Whether a view is both loaded and stored to."""
        return any(port.place in self.written for phase in self.phases for port in phase.loads)

    @property
    def axes(self) -> list[Axis]:
        """A loop for each axis of the views."""
        strides = zip(*(view.strides for view in self.views), strict=True)
        return [Axis(self.views[0].shape[i], each, i in self.reduced) for i, each in enumerate(strides)]

    def simplified(self) -> Nest:
        """Return the same work with axes from slowest to fastest, and merged where they step as one."""
        nest = self._compacted()
        given, axes = nest.axes, list[Axis]()
        for axis in (given[i] for i in _memory_order(nest.views)):
            merges = axes and axes[-1].reduced == axis.reduced and not axis.breaks(axes[-1])
            axes.append(axis._replace(size=axes.pop().size * axis.size) if merges else axis)
        shape = tuple(axis.size for axis in axes)
        views = [
            view._replace(shape=shape, strides=tuple(axis.strides[i] for axis in axes))
            for i, view in enumerate(nest.views)
        ]
        return nest._replace(views=views, reduced=tuple(i for i, axis in enumerate(axes) if axis.reduced))

    def _compacted(self) -> Nest:
        """Drop unused views, and put first those that matter most to speed."""
        count, written = len(self.views), self.written
        used = {port.place for port in ports(self.phases) if not port.carried and port.place < count}
        order = sorted(used, key=lambda i: (len(still_axes(self.views[i])), i not in written, i))
        places = {old: new for new, old in enumerate([*order, *range(count, count + len(self.caches))])}

        def renumbered(port: Port) -> Port:
            return port if port.carried else port._replace(place=places[port.place])

        phases = tuple(phase.rewired(renumbered) for phase in self.phases)
        return self._replace(phases=phases, views=[self.views[i] for i in order])


def _memory_order(views: Sequence[View]) -> list[int]:
    """Return the axes that are longer than 1, from slowest to fastest. Earlier views have the first say."""
    shape = views[0].shape
    steps = [[abs(now(stride)) for stride in view.strides] for view in views]
    order: list[int] = []
    for axis in (axis for axis in range(len(shape)) if shape[axis] != 1):
        position = len(order)
        for earlier in reversed(range(len(order))):
            pairs = ((step[order[earlier]], step[axis]) for step in steps)
            slower = next((mine > theirs for theirs, mine in pairs if mine and theirs), None)
            if slower is False:
                break
            if slower:
                position = earlier
        order.insert(position, axis)
    return order


def elements(axes: Iterable[Axis]) -> Dim:
    """Return how many positions the loops visit."""
    return product(axis.size for axis in axes)
