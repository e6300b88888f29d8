"""Orders a function so that it has changed none of its arguments by the time that it refuses its data."""

from collections.abc import Sequence

from jitkern.graph.basic import assign
from jitkern.graph.simplify import may_fail
from jitkern.graph.tensor import Graph, Node, Tensor
from jitkern.runtime.views import Buffer


def checks_first(graph: Graph) -> None:
    """Move the nodes that can fail, and what they need, ahead of every update of an argument."""
    if not _updated_arguments(graph.nodes):
        if not graph.has_gradients:  # whose forward kernels may be dropped
            graph.nodes = [node for node in graph.nodes if not node.primitive.only_guards_updates]
        return
    early, late = _split(graph.nodes)
    if needed_early := _updated_arguments(early):
        _update_copies(graph, needed_early)
        early, late = _split(graph.nodes)
    graph.nodes = early + late


def _updated_arguments(nodes: Sequence[Node]) -> dict[Buffer, Tensor]:
    written = (x for node in nodes for x in node.outputs if x.size and x.view.buffer.is_argument)
    return {x.view.buffer: x.owner for x in written}


def _split(nodes: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """Return the nodes that can fail with those that must stay before them, and the rest."""
    early: list[Node] = []
    late: list[Node] = []
    used: set[Buffer] = set()
    written: set[Buffer] = set()
    for node in reversed(nodes):
        reads, writes = set(node.reads), set(node.writes)
        if may_fail(node.primitive, node.outputs) or writes & used or reads & written:
            early.append(node)
            used |= reads | writes
            written |= writes
        else:
            late.append(node)
    return early[::-1], late[::-1]


def _update_copies(graph: Graph, arguments: dict[Buffer, Tensor]) -> None:
    """Work on copies of some arguments, with the same strides, and store them back at the end."""
    places = {}
    for buffer, argument in arguments.items():
        low, high = argument.view.extent()
        places[buffer] = Buffer(high - low), -low // argument.view.itemsize

    def moved(x: Tensor) -> Tensor:
        if x is None or x.view.buffer not in places:
            return x
        buffer, start = places[x.view.buffer]
        return Tensor(x.view._replace(buffer=buffer, offset=x.view.offset + start), x.weak)

    nodes, graph.nodes = graph.nodes, []
    for argument in arguments.values():
        assign(moved(argument), argument)
    graph.nodes += [
        Node(x.primitive, tuple(map(moved, x.inputs)), tuple(map(moved, x.outputs))) for x in nodes
    ]
    for argument in arguments.values():
        assign(argument, moved(argument))
