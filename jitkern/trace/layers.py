"""Rewrites across the layers of a convolutional network."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from jitkern.graph.basic import Map, Reduce, assign
from jitkern.graph.constant import stored
from jitkern.graph.tensor import Graph, Node, Tensor, Viewed, empty, is_constant, number, record
from jitkern.primitives.conv_layer import Layer
from jitkern.primitives.shared.windows import image_order
from jitkern.runtime.views import FLOATS, Buffer


def fold_scales(graph: Graph) -> None:
    """Fold constant scales and shifts of channels, such as a batch norm, into the convolution before."""
    nodes, graph.nodes = graph.nodes, []
    readers: defaultdict[Buffer, list[Node]] = defaultdict(list)
    for node in nodes:
        for buffer in node.reads:
            readers[buffer].append(node)
    writes = Counter(buffer for node in nodes for buffer in node.writes)
    chains = [_chain(node, readers, writes) for node in nodes if _has_plain_weights(node)]
    ending_in = {id(chain[-1]): chain for chain in chains if len(chain) > 1}
    absorbed = {id(node) for chain in ending_in.values() for node in chain}
    for node in nodes:
        if id(node) in ending_in:
            _record_folded(ending_in[id(node)])
        elif id(node) not in absorbed:
            graph.nodes.append(node)


def _kind(node: Node) -> str:
    return type(node.primitive).__name__


def _has_plain_weights(node: Node) -> bool:
    if _kind(node) != "Conv" or node.outputs[0].dtype not in FLOATS:
        return False
    _, weight, bias = node.inputs
    return is_constant(weight) and stored(weight) is None and (bias is None or is_constant(bias))


def _chain(layer: Node, readers: dict[Buffer, list[Node]], writes: Counter[Buffer]) -> list[Node]:
    """Return a layer and the scales and shifts that follow it, while nothing else sees the values between."""
    chain = [layer]
    while len(users := readers[(y := chain[-1].outputs[0]).view.buffer]) == 1 and writes[y.view.buffer] == 1:
        (node,) = users
        name = node.primitive.operation.name if isinstance(node.primitive, Map) else None
        others = [x for x in node.inputs if x is not y]
        takes_y = node.inputs[0] is y or (name in ("add", "multiply") and len(others) == 1)
        if name not in ("add", "subtract", "multiply", "divide", "multiply_add") or not takes_y:
            break
        if node.outputs[0].dtype != y.dtype or not all(_is_constant_per_channel(x, y) for x in others):
            break
        chain.append(node)
    read = (buffer for node in chain for buffer in node.reads)
    is_updated = any(writes[buffer] > (0 if buffer.is_argument else 1) for buffer in read)
    return [layer] if is_updated else chain  # the folded layer runs where the chain ended


def _is_constant_per_channel(x: Tensor, image: Tensor) -> bool:
    shape = (1,) * (image.ndim - x.ndim) + x.shape
    fits = len(shape) == image.ndim and x.size == shape[1] and shape[1] in (1, image.shape[1])
    return fits and is_constant(x)


def _record_folded(chain: Sequence[Node]) -> None:
    layer, *steps = chain
    x, weight, bias = layer.inputs
    y, channels = layer.outputs[0], weight.shape[:1]
    scale, shift = None, number(0.0) if bias is None else bias.astype(y.dtype)
    for step in steps:
        name = str(step.primitive)
        first, *rest = (
            other.reshape((other.size,)).astype(y.dtype) for other in step.inputs if other is not y
        )
        if name in ("add", "subtract"):
            shift = shift + first if name == "add" else shift - first
        else:
            factor = 1 / first if name == "divide" else first
            scale, shift = factor if scale is None else scale * factor, sum(rest, shift * factor)
        y = step.outputs[0]
    if scale is not None:
        weight = weight.astype(y.dtype) * scale.reshape((scale.size, *[1] * (weight.ndim - 1)))
    record(layer.primitive, [x, weight, shift.astype(y.dtype).broadcast_to(channels).dense()], [y])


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
