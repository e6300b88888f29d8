"""Passes that remove work from a list of tasks. A task is an implementation bound to its views."""

from __future__ import annotations

import weakref
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import xxhash

from jitkern.generators.formula import COPY
from jitkern.graph.basic import Map
from jitkern.graph.primitive import Implementation, Primitive
from jitkern.runtime.execute import Execution
from jitkern.runtime.key import CodeKey
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import Size, now
from jitkern.runtime.views import Array, Buffer, View, aligned_bytes

Task: TypeAlias = Implementation[Any]

# What has been computed from constants, by recipe. An entry lasts as long as some plan uses it.
_folded: weakref.WeakValueDictionary[object, Array] = weakref.WeakValueDictionary()


def may_fail(attrs: Primitive, outputs: Sequence[object]) -> bool:
    """Tell whether an operation can refuse its data when the plan runs."""
    return not outputs or attrs.checks_data


def drop_dead(tasks: list[Task], needed: set[Buffer]) -> list[Task]:
    """Return the tasks that contribute to the `needed` buffers. One without outputs is a check, and stays."""
    needed, kept = set(needed), []
    for task in reversed(tasks):
        if not task.outputs or any(view.buffer in needed for view in task.outputs):
            needed.update(view.buffer for view in task.reads)
            kept.append(task)
    return kept[::-1]


def forward_copies(tasks: list[Task], external: set[Buffer]) -> list[Task]:
    """Remove each copy whose source can be computed straight into its destination."""
    writes: defaultdict[Buffer, list[int]] = defaultdict(list)
    uses: defaultdict[Buffer, list[int]] = defaultdict(list)
    for index, task in enumerate(tasks):
        for view in task.outputs:
            writes[view.buffer].append(index)
        for view in (*task.reads, *task.outputs):
            uses[view.buffer].append(index)

    checks = [index for index, task in enumerate(tasks) if may_fail(task.attrs, task.outputs)]
    moved: dict[Buffer, View] = {}  # a buffer, and the view at whose start it now lies
    removed = set()
    for index, task in enumerate(tasks):
        if not (isinstance(task.attrs, Map) and task.attrs.operation is COPY):
            continue
        source, target = _follow(task.inputs[0], moved), _follow(task.outputs[0], moved)
        old, new = source.buffer, target.buffer
        if old in external or old is new or not writes[old] or not _fills_alike(source, target):
            continue
        destination_is_idle = uses[new][bisect_left(uses[new], writes[old][0])] == index
        stays_equal = writes[old][-1] < index and (writes[new][-1] == index or uses[old][-1] == index)
        # An argument must stay as it is until the checks have passed.
        first_check = bisect_left(checks, writes[old][0] + 1)
        passes_check = new.is_argument and first_check < bisect_left(checks, index)
        if destination_is_idle and stays_equal and not passes_check:
            moved[old] = target
            removed.add(index)
            writes[new] = sorted(writes[old] + writes[new])
            uses[new] = sorted(uses[old] + uses[new])

    if not moved:
        return tasks
    kept = [task for index, task in enumerate(tasks) if index not in removed]
    for task in kept:
        task.inputs = tuple(view and _follow(view, moved) for view in task.inputs)
        task.outputs = tuple(_follow(view, moved) for view in task.outputs)
    return kept


def _follow(view: View, moved: dict[Buffer, View]) -> View:
    while view.buffer in moved:
        place = moved[view.buffer]
        view = view._replace(buffer=place.buffer, offset=view.offset + place.offset)
    return view


def _fills_alike(source: View, target: View) -> bool:
    """Tell whether `source` is the whole of its buffer, laid out as `target` is."""
    return (
        source.dtype == target.dtype
        and source.same_layout(target)
        and source.offset == 0
        and source.is_dense(source.order)
        and source.size * source.itemsize == source.buffer.size
    )


def fold_constants(
    tasks: list[Task], external: set[Buffer], make_plan: Callable[[list[Task], set[Buffer]], Plan]
) -> list[Task]:
    """Run, once, the tasks that depend only on constants, such as the packing of weights. Return the rest."""
    constant = _constant_tasks(tasks, external)
    folded = {id(task) for task in constant if task.outputs}  # a check runs now, and again in every call
    rest = [task for task in tasks if id(task) not in folded]
    missing = set()
    for buffer in (view.buffer for task in rest for view in task.reads):
        if buffer.recipe is not None and buffer.data is None:
            buffer.data = _folded.get(buffer.recipe)
            if buffer.data is None:
                missing.add(buffer)
    if missing:
        arrays = {buffer: aligned_bytes(int(buffer.size)) for buffer in missing}
        # Those found ready are computed again if a missing one needs them, but never in their shared memory.
        ready = {v.buffer: v.buffer.data for task in constant for v in task.outputs}
        for buffer in ready:
            buffer.data = None
        Execution(make_plan(drop_dead(constant, missing), missing), arrays).run()
        for buffer, data in (ready | arrays).items():
            buffer.data = None if data is None else _folded.setdefault(buffer.recipe, data)
    return rest


def _constant_tasks(tasks: list[Task], external: set[Buffer]) -> list[Task]:
    """Return the tasks that depend only on constants, and give each of their buffers its recipe."""
    writers: defaultdict[Buffer, list[Task]] = defaultdict(list)
    for task in tasks:
        for view in task.outputs:
            writers[view.buffer].append(task)
    constant: list[Task] = []
    in_use = set(external)  # what is read before it is complete cannot be folded either
    for task in tasks:
        in_use.update(view.buffer for view in task.reads)
        buffers = [view.buffer for view in task.outputs]
        parts = writers[buffers[0]] if len(buffers) == 1 else [task]  # a concatenation has several
        is_whole = parts[-1] is task and all(len(writers[v.buffer]) == len(parts) for v in task.outputs)
        is_whole = is_whole and all(len(part.outputs) == len(buffers) for part in parts)
        if is_whole and in_use.isdisjoint(buffers) and _are_constant(parts):
            _give_recipes(parts)
            constant += parts
    return constant


def _are_constant(tasks: list[Task]) -> bool:
    reads = [view for task in tasks for view in task.reads]
    if any(view.buffer.recipe is None and view.buffer.data is None for view in reads):
        return False
    views = [*reads, *(view for task in tasks for view in task.outputs)]
    if any(isinstance(size, Size) and not size.pinned for v in views for size in (*v.shape, v.offset)):
        return False
    # A broadcast, or a fill, is cheaper to redo in registers than to keep.
    stored, read = (sum(now(view.buffer.size) for view in views) for views in (tasks[0].outputs, reads))
    return stored <= 64 * read


def _give_recipes(tasks: list[Task]) -> None:
    def describe(view: View | None) -> object:
        if view is None:
            return None
        buffer = view.buffer
        contents = buffer.recipe or (None if buffer.data is None else buffer.data.tobytes())
        return (contents, view.dtype, view.shape, view.strides, view.offset)

    whole = tuple((type(x), x.attrs, tuple(map(describe, (*x.inputs, *x.outputs)))) for x in tasks)
    digest = xxhash.xxh3_128_digest(CodeKey.of("recipe", whole, tasks[0].isa).bytes)
    for position, view in enumerate(tasks[0].outputs):
        view.buffer.recipe = (digest, position)
