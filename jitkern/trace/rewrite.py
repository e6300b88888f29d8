"""Improves the nodes of a whole function before implementations are chosen for them."""

from collections import Counter
from collections.abc import Sequence

from jitkern.graph.basic import Map
from jitkern.graph.tensor import Graph, Node, Tensor, Viewed
from jitkern.runtime.sizes import Size
from jitkern.runtime.views import Buffer, View
from jitkern.trace.layers import fold_scales, keep_channels_last
from jitkern.trace.updates import checks_first

CHEAP = 3  # instructions: up to this, a map is quicker to repeat in registers than to keep in memory


def rewrite(graph: Graph) -> None:
    """Replace the nodes of the graph that is being recorded by better ones."""
    graph.nodes = [node for node in graph.nodes if not isinstance(node.primitive, Viewed)]
    graph.nodes = _without_repeats(graph.nodes)
    fold_scales(graph)
    keep_channels_last(graph)
    checks_first(graph)


def _without_repeats(nodes: Sequence[Node]) -> list[Node]:
    """Drop the nodes that compute what an earlier one did."""
    writes = Counter(buffer for node in nodes for buffer in node.writes)
    read = {buffer for node in nodes for buffer in node.reads}
    contents: dict[Buffer, object] = {}  # equal for buffers that hold the same now
    first_of: dict[object, Node] = {}
    replaced: dict[Buffer, Buffer] = {}
    kept = []
    for node in nodes:
        for x in node.inputs:
            if x is not None and x.view.buffer in replaced:
                x.view = x.view._replace(buffer=replaced[x.view.buffer])
        buffers = node.writes
        is_result = buffers and read.isdisjoint(buffers)
        is_pure = all(writes[b] == 1 and not b.is_argument for b in buffers) and not is_result
        operands = tuple(None if x is None else _value(x, contents) for x in node.inputs)
        key = (node.primitive, operands, tuple(_layout(x.view) for x in node.outputs))
        first = first_of.setdefault(key, node) if is_pure else node
        contents |= {b: (id(first), position) for position, b in enumerate(buffers)}
        if first is node or (isinstance(node.primitive, Map) and node.primitive.operation.cost <= CHEAP):
            kept.append(node)
        else:
            replaced |= {b: x.view.buffer for b, x in zip(buffers, first.outputs, strict=True)}
    return kept


def _value(x: Tensor, contents: dict[Buffer, object]) -> object:
    buffer = x.view.buffer
    if buffer.data is not None and not buffer.data.ndim:
        return buffer.data.tobytes(), _layout(x.view)
    return contents.get(buffer, buffer), _layout(x.view)


def _layout(view: View) -> object:
    sizes = (view.offset, *view.shape, *view.strides)  # hashing a run-time size would fix its value
    return view.dtype, *[(id(size),) if isinstance(size, Size) else size for size in sizes]
