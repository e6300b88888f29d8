"""Merges maps and reductions into loops, and into the epilogues of the tasks before them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable

from jitkern.generators.formula import Input
from jitkern.generators.rows.statements import Flow, Load, still_axes
from jitkern.graph.basic import Reduce
from jitkern.graph.groups import MAX_STATEMENTS, Group, Member
from jitkern.graph.loops import Fusible, Loop
from jitkern.graph.primitive import Epilogue
from jitkern.graph.simplify import Task
from jitkern.runtime.views import Buffer


def fuse(tasks: list[Task], external: set[Buffer]) -> list[Task]:
    """Return tasks that leave the same contents in the `external` buffers."""
    tasks = [task for task in tasks if not (isinstance(task, Fusible) and task.outputs[0].size == 0)]
    uses = _Uses(tasks, external)
    grouping = _Grouping(_destinations(tasks, uses))
    on_numbers, others = _numbers_first(tasks, uses)
    for position, task in enumerate(others):
        if isinstance(task, Fusible):
            grouping.add(Member(position, task, task.statement()))
        else:
            grouping.add_alone(task)
    members = [Member(position, task, task.statement()) for position, task in enumerate(on_numbers)]
    first = [Group(members[i : i + MAX_STATEMENTS]) for i in range(0, len(members), MAX_STATEMENTS)]
    return _with_epilogues([*first, *grouping.finish()], uses)


class _Uses:
    """How often the whole program reads and writes each buffer."""

    def __init__(self, tasks: list[Task], external: set[Buffer]) -> None:
        self.external = external
        self.reads = Counter(view.buffer for task in tasks for view in task.reads)
        self.writes = Counter(view.buffer for task in tasks for view in task.outputs)

    def is_private(self, buffer: Buffer) -> bool:
        """Tell whether a buffer is a temporary that is written once."""
        return self.writes[buffer] == 1 and buffer not in self.external

    def kept(self, group: Group) -> set[Buffer]:
        """Return the buffers that a group writes for others to read."""
        own_reads: dict[Buffer, int] = {}
        for _, task, statement in group.members:
            for view in task.reads:
                if view.buffer in own_reads:
                    own_reads[view.buffer] += 1
            own_reads.setdefault(statement.output.buffer, 0)
        return {b for b, count in own_reads.items() if b in self.external or count < self.reads[b]}


def _numbers_first(tasks: list[Task], uses: _Uses) -> tuple[list[Fusible], list[Task]]:
    """Pick out the arithmetic on the call's numbers, which can run as one kernel before all else."""
    early: dict[Buffer, Fusible] = {}
    rest = []
    for task in tasks:
        settled = all(view.buffer in early or not uses.writes[view.buffer] for view in task.reads)
        on_numbers = settled and not any(view.ndim for view in (*task.reads, *task.outputs))
        if isinstance(task, Fusible) and on_numbers and uses.is_private(task.outputs[0].buffer):
            early[task.outputs[0].buffer] = task
        else:
            rest.append(task)
    return list(early.values()), rest


def _destinations(tasks: list[Task], uses: _Uses) -> dict[Buffer, tuple[int, ...]]:
    """Return the axes of the reduction that a buffer leads to through maps, if it serves nothing else."""
    found: dict[Buffer, tuple[int, ...]] = {}
    for task in (task for task in reversed(tasks) if isinstance(task, Fusible)):
        axes = task.attrs.axes if isinstance(task.attrs, Reduce) else found.get(task.outputs[0].buffer)
        found |= {view.buffer: axes for view in task.reads if axes and uses.reads[view.buffer] == 1}
    return found


class _Grouping:
    """Keeps each group open until something that cannot join it has to run after it.

    Open groups are therefore independent, and any of them may merge without making a cycle.
    """

    def __init__(self, destinations: dict[Buffer, tuple[int, ...]]) -> None:
        self._destinations = destinations
        self._order: list[Task | Group] = []
        self._open: dict[Group, None] = {}
        self._users: defaultdict[Buffer, dict[Group, None]] = defaultdict(dict)  # open ones
        self._writer: dict[Buffer, Group] = {}

    def add(self, member: Member) -> None:
        """Add a map or reduction, and merge it with what it must follow where that is possible."""
        group, task = Group([member]), member.task
        earlier = self._conflicts(task)
        # A reduction goes first, since it tells the others which values belong to a row.
        for other in sorted(earlier, key=lambda other: not other.folds):
            self._forget(other)
            merged = None if self._belongs_elsewhere(task, other) else other.merged(group, earlier[other])
            if merged:
                group = merged
            else:
                self._order.append(other)
        if isinstance(task.attrs, Reduce):
            group = self._with_siblings(group)
        self._keep_open(group)

    def add_alone(self, task: Task) -> None:
        """Add a task that joins no loop."""
        self._close(self._conflicts(task))
        self._order.append(task)

    def finish(self) -> list[Task | Group]:
        """Return everything in an order that it may run in."""
        self._close(list(self._open))
        return self._order

    def _with_siblings(self, group: Group) -> Group:
        """Merge reductions of the same array over the same axes, so that it is read once."""
        for buffer in [buffer for buffer, views in group.views.items() if not still_axes(views[0])]:
            for other in [other for other in self._users[buffer] if other.folds]:
                if "argmax" in group.folds + other.folds:  # which would keep a long sum from being cut up
                    continue
                self._forget(other)
                merged = other.merged(group, buffer)
                if merged:
                    group = merged
                else:
                    self._keep_open(other)
        return group

    def _belongs_elsewhere(self, task: Task, group: Group) -> bool:
        """Tell whether a map needs only row values of a group, and leads to a reduction over other axes.

        In the group, its whole result would have to be stored.
        """
        (output,) = task.outputs
        axes = self._destinations.get(output.buffer)
        own = (task.attrs.axes for _, task, _ in group.members if isinstance(task.attrs, Reduce))
        if not axes or next(own, axes) == axes:
            return False
        return all(view.size != output.size for view in task.reads if view.buffer in group.written)

    def _conflicts(self, task: Task) -> dict[Group, Buffer]:
        """Return the open groups that must come before a task, each with a buffer that is the reason."""
        found = {group: view.buffer for view in task.outputs for group in self._users[view.buffer]}
        return found | {self._writer[v.buffer]: v.buffer for v in task.reads if v.buffer in self._writer}

    def _close(self, groups: Iterable[Group]) -> None:
        for group in groups:
            self._forget(group)
            self._order.append(group)

    def _keep_open(self, group: Group) -> None:
        self._open[group] = None
        for buffer in group.views:
            self._users[buffer][group] = None
        self._writer |= dict.fromkeys(group.written, group)

    def _forget(self, group: Group) -> None:
        del self._open[group]
        for buffer in group.views:
            del self._users[buffer][group]
        for buffer in group.written:
            del self._writer[buffer]


def _with_epilogues(order: list[Task | Group], uses: _Uses) -> list[Task]:
    """Turn each group into a loop, or into an epilogue: its producer then runs in the group's place."""
    tasks: dict[int, Task] = {}
    last_write: dict[Buffer, int] = {}
    for position, entry in enumerate(order):
        if isinstance(entry, Group):
            entry.members.sort(key=lambda member: member.position)
            kept = uses.kept(entry)
            producers = {last_write[buffer] for buffer in entry.views if buffer in last_write}
            may_be_epilogue = len(kept) == 1 and not entry.folds
            hosts = sorted(producers, reverse=True) if may_be_epilogue else []
            for earlier in hosts:
                unchanged = all(last_write.get(view.buffer, -1) < earlier for view in tasks[earlier].reads)
                if unchanged and _attach(tasks[earlier], entry, kept, uses):
                    tasks[position] = tasks.pop(earlier)
                    break
            else:
                _, parts, statements = zip(*entry.members, strict=True)
                tasks[position] = Loop(parts, statements, kept)
        else:
            tasks[position] = entry
        last_write |= {view.buffer: position for view in tasks[position].outputs}
    return list(tasks.values())


def _attach(host: Task, group: Group, kept: set[Buffer], uses: _Uses) -> bool:
    """Make a group of maps the epilogue of `host`, if only they read its result and it agrees."""
    if isinstance(host, Loop) or host.epilogue or len(host.outputs) != 1:
        return False
    (result,) = host.outputs
    reads = sum(view.buffer is result.buffer for member in group.members for view in member.task.reads)
    if not uses.is_private(result.buffer) or reads != uses.reads[result.buffer]:
        return False
    moved = group.aligned(result.buffer, result, result) if len(group.views[result.buffer]) == 1 else None
    if moved is None:
        return False
    flow = Flow([member.statement for member in moved.members], kept)
    ((stored, value),) = flow.stores.items()
    formula, inputs = flow.formula([value], lambda _: False)
    views = [flow.views[load.view] for index in inputs if isinstance(load := flow.values[index], Load)]
    operands = [view for view in views if view.buffer is not result.buffer]
    further = iter(range(1, len(operands) + 1))
    positions = [0 if view.buffer is result.buffer else next(further) for view in views]
    terms = tuple(Input(positions[t.position]) if isinstance(t, Input) else t for t in formula.terms)
    epilogue, output = Epilogue(type(formula)(terms, formula.results), tuple(operands)), flow.views[stored]
    if any(view.buffer is output.buffer for view in (*host.reads, *operands)):
        return False
    if not host.accepts(epilogue, output):
        return False
    host.epilogue, host.outputs = epilogue, (output,)
    return True
