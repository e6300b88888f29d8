"""Lets a gradient ask the forward pass to keep what it would otherwise have to compute again."""

from collections.abc import Sequence

from jitkern.graph.primitive import Primitive
from jitkern.graph.tensor import Node, Tensor, current_graph, empty
from jitkern.runtime.sizes import Shape


def keep_for_gradient(
    node: Node, training: Primitive, extras: Sequence[tuple[Shape, str]]
) -> tuple[Tensor, ...]:
    """Turn a recorded node into its `training` form, and return the further outputs that this has.

    `extras` are their shapes and dtypes. A node that has been turned before keeps the outputs that it has.
    """
    nodes = current_graph().nodes
    index = next(i for i, other in enumerate(nodes) if other.outputs and other.outputs[0] is node.outputs[0])
    if nodes[index].primitive != training:
        nodes[index] = Node(training, node.inputs, (*node.outputs, *(empty(*extra) for extra in extras)))
    return nodes[index].outputs[-len(extras) :]
