"""From a graph to a plan: choose implementations, simplify, fuse, and collect the steps."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jitkern.graph.basic import assign
from jitkern.graph.fuse import fuse
from jitkern.graph.primitive import Composition, Implementation, Primitive, usable
from jitkern.graph.simplify import Task, drop_dead, fold_constants, forward_copies
from jitkern.graph.tensor import Graph, Node, Tensor, Viewed
from jitkern.runtime import pool
from jitkern.runtime.diagnostics import log
from jitkern.runtime.plan import Plan, Step
from jitkern.runtime.views import Buffer
from jitkern.x86 import REFERENCE, Isa


class Preference(NamedTuple):
    """Where a kernel object departs from the best choice."""

    isas: tuple[Isa, ...]  # none leaves only the reference
    kind: type[Primitive] | None = None
    implementation: type[Implementation[Any]] | None = None  # for the nodes of `kind`


class Lowered(NamedTuple):
    """A plan, with what `explain` says of it."""

    plan: Plan
    compositions: list[Task]
    tasks: list[tuple[Task, list[Step]]]


def lower(graph: Graph, external: set[Buffer], preference: Preference | None = None) -> Lowered:
    """Return the plan that gives the `external` buffers, arguments and results, their final contents."""
    compositions: list[Task] = []

    def choose(nodes: list[Node]) -> list[Task]:
        return graph.recording(lambda: list(_choose(graph, nodes, preference, compositions)))

    kept = external.union(*(node.writes for node in graph.first_copies))
    tasks = forward_copies(drop_dead(choose(graph.nodes), kept), kept)
    tasks = fold_constants(tasks, kept, lambda part, outputs: _emit(graph, fuse(part, outputs), outputs).plan)
    tasks = [*fuse(choose(graph.first_copies), kept), *fuse(tasks, kept)]
    return _emit(graph, tasks, external)._replace(compositions=compositions)


def _emit(graph: Graph, tasks: list[Task], external: set[Buffer]) -> Lowered:
    plan = Plan(REFERENCE, pool.thread_count(), graph.sizes)
    emitted = []
    for task in tasks:
        log.debug("%s runs on %s; declined: %s", task.attrs, task.name, task.declined)
        plan.isa, first = task.isa, len(plan.steps)
        task.lower(plan)
        emitted.append((task, plan.steps[first:]))
    plan.place_temporaries(external)
    return Lowered(plan, [], emitted)


def _choose(
    graph: Graph, nodes: Sequence[Node], preference: Preference | None, compositions: list[Task]
) -> Iterator[Task]:
    """Yield an implementation for each node, with compositions replaced by their parts."""
    for node in nodes:
        if isinstance(node.primitive, Viewed):
            continue
        task = next(candidates(node, preference))
        if isinstance(task, Composition):
            compositions.append(task)
            yield from _choose(graph, _expand(graph, task, node), preference, compositions)
        else:
            yield task


def candidates(node: Node, preference: Preference | None = None) -> Iterator[Task]:
    """Yield the usable implementations of a node, best first."""
    inputs = [None if tensor is None else tensor.view for tensor in node.inputs]
    outputs = [tensor.view for tensor in node.outputs]
    tasks = usable(node.primitive, inputs, outputs, preference.isas if preference else None)
    if preference and preference.kind is type(node.primitive):
        return iter(sorted(tasks, key=lambda task: type(task) is not preference.implementation))
    return tasks


def _expand(graph: Graph, task: Composition[Any], node: Node) -> list[Node]:
    outer, graph.nodes = graph.nodes, []
    results = task.expand(*node.inputs)
    if results is not None:
        values = [results] if isinstance(results, Tensor) else results
        for output, value in zip(node.outputs, values, strict=True):
            assign(output, value)
    parts, graph.nodes = graph.nodes, outer
    return parts
