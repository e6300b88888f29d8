"""Rewrites across the layers of a convolutional network."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from jitkern.graph.basic import Map, Reduce, assign
from jitkern.graph.constant import stored
from jitkern.graph.tensor import Graph, Node, Tensor, Viewed, empty, is_constant, number, record
from jitkern.primitives.conv.layer import Layer
from jitkern.primitives.shared.windows import image_order
from jitkern.runtime.views import FLOATS


def fold_scales(graph: Graph) -> None:
    """Fold constant scales and shifts of channels, such as a batch norm, into the convolution before."""
    nodes, graph.nodes = graph.nodes, []
    reads = Counter(buffer for node in nodes for buffer in node.reads)
    writes = Counter(buffer for node in nodes for buffer in node.writes)
    layers: dict[Tensor, Node] = {}  # by their results, each of which only one node reads
    for node in nodes:
        # A folded layer runs in the place of the scale, so nothing that it reads may be updated.
        is_movable = all(writes[buffer] <= (not buffer.is_argument) for buffer in node.reads)
        y = next((x for x in node.inputs if x in layers), None)
        if y is not None and is_movable and _scales_channels(node, y):
            graph.nodes = [other for other in graph.nodes if other is not layers[y]]
            node = _folded(layers[y], node)
        graph.nodes.append(node)
        if is_movable and _has_plain_weights(node) and reads[node.writes[0]] == 1:
            layers[node.outputs[0]] = node


def _kind(node: Node) -> str:
    return type(node.primitive).__name__  # importing the class would load its generators


def _has_plain_weights(node: Node) -> bool:
    if _kind(node) != "Conv" or node.outputs[0].dtype not in FLOATS:
        return False
    _, weight, bias = node.inputs
    return is_constant(weight) and stored(weight) is None and (bias is None or is_constant(bias))


def _scales_channels(node: Node, y: Tensor) -> bool:
    name = str(node.primitive) if isinstance(node.primitive, Map) else None
    is_linear = name in ("subtract", "divide", "multiply_add") and node.inputs[0] is y
    if not (is_linear or name in ("add", "multiply")) or node.outputs[0].dtype != y.dtype:
        return False
    return all(_is_constant_per_channel(x, y) for x in node.inputs if x is not y)


def _is_constant_per_channel(x: Tensor, image: Tensor) -> bool:
    shape = (1,) * (image.ndim - x.ndim) + x.shape
    fits = len(shape) == image.ndim and x.size == shape[1] and shape[1] in (1, image.shape[1])
    return fits and is_constant(x)


def _folded(layer: Node, step: Node) -> Node:
    (x, weight, bias), (y,), name = layer.inputs, layer.outputs, str(step.primitive)
    first, *rest = (other.reshape((other.size,)).astype(y.dtype) for other in step.inputs if other is not y)
    bias = number(0.0) if bias is None else bias.astype(y.dtype)
    if name in ("add", "subtract"):
        bias = bias + first if name == "add" else bias - first
    else:
        scale = 1 / first if name == "divide" else first
        weight = weight.astype(y.dtype) * scale.reshape((scale.size, *[1] * (weight.ndim - 1)))
        bias = sum(rest, bias * scale)
    return Node(layer.primitive, (x, weight, bias.broadcast_to(weight.shape[:1]).dense()), step.outputs)


def keep_channels_last(graph: Graph, start: int = 0) -> None:
    """Give the images between layers, from node `start` on, the order that layers prefer.

    Whatever else reads such an image gets a copy in the order that it had.
    """
    nodes = graph.nodes[start:]
    if not any(isinstance(node.primitive, Layer) for node in nodes):
        return
    del graph.nodes[start:]
    writes = Counter(buffer for n in nodes if not isinstance(n.primitive, Viewed) for buffer in n.writes)
    wanted = _linked_to_layers(nodes)
    twins: dict[Tensor, Tensor] = {}
    for node in nodes:
        if not _takes_any_order(node):
            graph.nodes.append(node)
            continue
        inputs, (y, *others) = [twins.get(x, x) for x in node.inputs], node.outputs
        reads_twin = any(x in twins and x.ndim == y.ndim for x in node.inputs)
        follows = reads_twin or isinstance(node.primitive, Layer)
        is_free = y.base is None and not y.view.buffer.is_argument and writes[y.view.buffer] == 1
        if follows and is_free and y in wanted and not y.view.is_dense(image_order(y.ndim, True)):
            twins[y] = empty(y.shape, y.dtype, image_order(y.ndim, True))
            record(node.primitive, inputs, [twins[y], *others])
            assign(y, twins[y])  # dead code, unless something needs the order that `y` has
        elif isinstance(node.primitive, Layer | Map | Reduce):
            record(node.primitive, inputs, node.outputs)
        else:
            graph.nodes.append(node)


def _takes_any_order(node: Node) -> bool:
    return isinstance(node.primitive, Layer | Map | Reduce) or node.primitive.takes_any_order


def _linked_to_layers(nodes: Sequence[Node]) -> set[Tensor]:
    """Return the images that are convolved, pooled or reduced, and those that are computed with them."""
    read = {buffer for node in nodes for buffer in node.reads}
    neighbours: defaultdict[Tensor, list[Tensor]] = defaultdict(list)
    for node in nodes:
        if _takes_any_order(node) and not isinstance(node.primitive, Layer):
            y = node.outputs[0]
            for x in node.inputs:
                if x is not None and x.ndim == y.ndim and y.view.buffer in read:
                    neighbours[x].append(y)
                    neighbours[y].append(x)
    pending = [x.inputs[0] for x in nodes if isinstance(x.primitive, Layer | Reduce) or _kind(x) == "Pool"]
    linked: set[Tensor] = set()
    while pending:
        if (x := pending.pop()) not in linked:
            linked.add(x)
            pending += neighbours[x]
    return linked
