"""Groups of statements that may run as one loop, and the test of whether two groups can become one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jitkern.generators.rows.statements import Statement, still_axes
from jitkern.graph.loops import Fusible
from jitkern.runtime.sizes import now, product
from jitkern.runtime.views import Buffer, View

# These bound a kernel's code, its pointers and its stack, and the time that one merge takes.
MAX_STATEMENTS = 160
MAX_FOLDS = 16


class Member(NamedTuple):
    """A task in a group."""

    position: int  # in the program
    task: Fusible
    statement: Statement


class Group:
    """Statements on one shape, each with a result for every element or for every row.

    A buffer that the group writes is accessed through one view, so no element depends on another row.
    """

    def __init__(self, members: Sequence[Member]) -> None:
        self.members = list(members)
        self.views: dict[Buffer, list[View]] = {}
        self.written: set[Buffer] = set()
        self.folds: list[str] = []
        self.reduced: tuple[int, ...] = ()
        for _, _, statement in members:
            self._note_views((*statement.inputs, statement.output))
            self.written.add(statement.output.buffer)
            if isinstance(statement.operation, str):
                self.folds.append(statement.operation)
                self.reduced = still_axes(statement.output)
        views = (view for _, _, s in members for view in (s.output, *s.inputs))
        self.guide = min(views, key=lambda view: len(still_axes(view)))  # its memory order is the loop's

    def _note_views(self, views: Sequence[View]) -> None:
        for view in views:
            known = self.views.setdefault(view.buffer, [])
            if not any(map(view.same_elements, known)):
                known.append(view)

    def merged(self, other: Group, link: Buffer) -> Group | None:
        """Return one group for both, which it uses up; or None. Both access `link`."""
        if len(self.members + other.members) > MAX_STATEMENTS or len(self.folds + other.folds) > MAX_FOLDS:
            return None
        if link not in self.views or link not in other.views:
            return None  # a statement may ignore an input, as `argmax` over one element does
        for staying, moving in sorted([(self, other), (other, self)], key=lambda pair: -len(pair[0].members)):
            moved = moving.aligned(link, staying.views[link][0], staying.guide)
            if moved and staying._agrees_with(moved):
                staying.members += moved.members
                staying._note_views([view for views in moved.views.values() for view in views])
                staying.written |= moved.written
                staying.folds += moved.folds
                staying.reduced = staying.reduced or moved.reduced
                return staying
        return None

    def aligned(self, link: Buffer, target: View, guide: View) -> Group | None:
        """Return the group transposed and reshaped so that it sees `link` as `target`, if it can be.

        A group of maps may also be repeated along the axes on which `target` stands still.
        """
        source = self.views[link][0]
        if source.same_elements(target):
            return self
        old_order, new_order = _by_stride(source, self.guide), _by_stride(target, guide)
        shape = [target.shape[axis] for axis in new_order]
        moving = target.ndim - len(still_axes(target))
        if source.size == target.size:
            compact = shape
        elif source.size == product(shape[:moving]) and not self.folds:
            compact = shape[:moving] + [1] * (target.ndim - moving)
        else:
            return None
        back = [new_order.index(axis) for axis in range(target.ndim)]

        def reshaped(view: View) -> View | None:
            return view.transpose(old_order).reshape(compact)

        def move(view: View) -> View:
            return (reshaped(view) or view).broadcast_to(shape).transpose(back)

        if not all(reshaped(view) for views in self.views.values() for view in views):
            return None
        group = Group([member._replace(statement=member.statement.moved(move)) for member in self.members])
        return group if group.views[link][0].same_elements(target) else None

    def _agrees_with(self, other: Group) -> bool:
        reduced = self.reduced or other.reduced
        if self.folds and other.folds and self.reduced != other.reduced:
            return False
        if "argmax" in self.folds + other.folds and len(reduced) > 1:
            return False
        if any(still_axes(member.statement.output) not in ((), reduced) for member in other.members):
            return False
        if not still_axes(other.guide) and _fastest(self.guide) != _fastest(other.guide):
            return False  # one of them would have to go against its memory order
        for buffer, views in other.views.items():
            if buffer in self.views and (buffer in self.written or buffer in other.written):
                both = views + self.views[buffer]
                if not all(map(both[0].same_elements, both)):
                    return False
        return True


def _by_stride(view: View, guide: View) -> list[int]:
    """Return the axes from slowest to fastest, and then, in the guide's order, those that stand still."""
    return sorted(range(view.ndim), key=lambda i: (-abs(now(view.strides[i])), -abs(now(guide.strides[i]))))


def _fastest(view: View) -> int | None:
    moving = [axis for axis in range(view.ndim) if now(view.strides[axis])]
    return min(moving, key=lambda axis: abs(now(view.strides[axis])), default=None)
