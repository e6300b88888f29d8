"""Reverse-mode differentiation over recorded nodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jitkern.graph.basic import assign, cast, computed_as, copy, full, reduce
from jitkern.graph.tensor import Node, Tensor, Viewed, current_graph, number, record
from jitkern.runtime.sizes import Shape, smaller
from jitkern.runtime.views import FLOATS

# Views that change nothing, and that mark a tensor for the backward pass.
VARIABLE, GRADIENT, STOP = "variable", "gradient", "stop_gradient"
_PARTS = ("narrow", "diagonal")  # views that leave elements out
_REPEATS = ("broadcast_to", "windows")  # and those that show an element more than once


def marked(x: Tensor, mark: str) -> Tensor:
    """Return a view of `x` that carries a mark."""
    result = Tensor(x.view, x.weak, x.owner)
    record(Viewed(mark, ()), [x], [result])
    return result


def main_diagonal(x: Tensor) -> Tensor:
    """Return a view of the diagonal of the last two axes."""
    (*outer, rows, columns), (*strides, down, across) = x.shape, x.view.strides
    view = x.view._replace(shape=(*outer, smaller(rows, columns)), strides=(*strides, down + across))
    result = Tensor(view, base=x.owner)
    record(Viewed("diagonal", ()), [x], [result])
    return result


def windows(x: Tensor, axis: int, size: int) -> Tensor:
    """Return a view of every run of `size` positions of an axis. The runs lie along a new last axis."""
    starts = x.view.narrow(axis, 0, x.shape[axis] - size + 1, 1)
    view = starts._replace(shape=(*starts.shape, size), strides=(*starts.strides, x.view.strides[axis]))
    result = Tensor(view, base=x.owner)
    record(Viewed("windows", (axis, size)), [x], [result])
    return result


class Backward:
    """One backward pass, from some results to the `variables`, over the nodes in `span`.

    Gradients collect on the tensors that own memory, so updates through views are followed too.
    """

    def __init__(self, variables: Sequence[Tensor], span: range) -> None:
        self._nodes = current_graph().nodes
        self._span = span
        self._variables = variables
        self._views = {x.outputs[0]: x for x in self._nodes if isinstance(x.primitive, Viewed)}
        for variable in variables:
            del self._views[variable]
        self._last_write = {
            output.view.buffer: position
            for position in range(span.start, len(self._nodes))
            if not isinstance(self._nodes[position].primitive, Viewed)
            for output in self._nodes[position].outputs
        }
        self._active = set(variables)  # the owners that vary smoothly with a variable
        self._dependent = set(variables)  # and those that vary in any way
        self._wholes: dict[Tensor, Tensor] = {}  # the sum of the gradients that cover an owner
        self._parts: dict[Tensor, Tensor] = {}  # and of those that cover a part, added in place

    def run(self, seeds: Sequence[tuple[Tensor, Tensor]]) -> list[Tensor | None]:
        """Return each variable's gradient, or None, given some results and their cotangents."""
        steps, results = self._find_steps(), [result for result, _ in seeds]
        if self._any_in(results, self._dependent) and not self._any_in(results, self._active):
            raise TypeError(
                "the result has no gradient: it depends on the arguments only through integers or bools"
            )
        for result, cotangent in seeds:
            if self._owner(result) in self._active:
                self._add(result, cotangent)
        for position, wanted in reversed(steps):
            self._step(position, wanted)
        return [self._take(variable) for variable in self._variables]

    def _any_in(self, tensors: Sequence[Tensor | None], owners: set[Tensor]) -> bool:
        return any(x is not None and self._owner(x) in owners for x in tensors)

    def _find_steps(self) -> list[tuple[int, list[bool]]]:
        """Return the position of each node that a gradient may pass, and which of its inputs want one."""
        steps = []
        for position in self._span:
            node = self._nodes[position]
            if isinstance(node.primitive, Viewed):
                continue
            owners = [self._owner(output) for output in node.outputs]
            wanted = [x is not None and self._owner(x) in self._active for x in node.inputs]
            if self._any_in(node.inputs, self._dependent):
                self._dependent.update(owners)
            if any(wanted) or self._active.intersection(owners):
                self._active.update(owner for owner in owners if owner.dtype in FLOATS)
                steps.append((position, wanted))
        return steps

    def _step(self, position: int, wanted: list[bool]) -> None:
        node = self._nodes[position]
        grads = [self._take(output) for output in node.outputs]
        if not any(wanted) or all(grad is None for grad in grads):
            return
        start = len(self._nodes)
        results = node.primitive.gradient(node, grads, wanted)
        read = {buffer for new in self._nodes[start:] for buffer in new.reads}
        saved = node.reads + node.writes
        if any(buffer in read and self._last_write.get(buffer, 0) > position for buffer in saved):
            raise TypeError(
                f"the gradient of {node.primitive} needs an array that was then overwritten: update a copy"
            )
        for x, grad, is_wanted in zip(node.inputs, results, wanted, strict=False):
            if is_wanted and grad is not None:
                self._add(x, grad)

    def _path(self, x: Tensor) -> list[Node]:
        """Return the views that lead from the owner of the memory to `x`."""
        path = []
        while x in self._views and _how(self._views[x]) != STOP:
            path.append(self._views[x])
            (x,) = path[-1].inputs
        return path[::-1]

    def _owner(self, x: Tensor) -> Tensor:
        path = self._path(x)
        return path[0].inputs[0] if path else x

    def _add(self, x: Tensor, grad: Tensor) -> None:
        """Add to the gradient of `x`."""
        owner, path = self._owner(x), self._path(x)
        if any(_how(view) == GRADIENT for view in path):
            raise TypeError("second derivatives are not supported: this differentiates a gradient")
        grad = cast(_summed_to(grad, x.shape), computed_as(x.dtype))
        while path:
            if _how(path[-1]) in _PARTS and (part := self._part(owner, path)) is not None:
                assign(part, part + grad)
                return
            grad = _undone(path.pop(), grad)
        self._wholes[owner] = self._wholes[owner] + grad if owner in self._wholes else grad

    def _part(self, owner: Tensor, path: list[Node]) -> Tensor | None:
        """Return the place of a view in the gradient of its owner, or None if it has no place of its own."""
        if owner not in self._parts:
            self._parts[owner] = full(owner.shape, 0, computed_as(owner.dtype), owner.view.order)
        part = self._parts[owner]
        for node in path:
            how, arguments = _how(node), _arguments(node)
            if how in _REPEATS or (how == "reshape" and part.view.reshape(*arguments) is None):
                return None
            part = _redone(node, part)
        return part

    def _take(self, x: Tensor) -> Tensor | None:
        """Return the gradient of what a node wrote. What that memory held before gets none of it."""
        owner, path = self._owner(x), self._path(x)
        if owner not in self._wholes and owner not in self._parts:
            return None
        if not path:
            first, *rest = (sums.pop(owner) for sums in (self._wholes, self._parts) if owner in sums)
            grad = cast(sum(rest, first), x.dtype)
            is_reordered = x.ndim > 2 and grad.view.is_dense()  # as after an image was flattened
            return grad.dense(x.view.order) if is_reordered else grad
        part = self._part(owner, path)
        if part is None:
            raise TypeError("an update through this view has no gradient: update a copy")
        if owner in self._wholes:
            assign(self._parts[owner], self._parts[owner] + self._wholes.pop(owner))
        grad = copy(part, x.dtype, part.view.order)
        assign(part, number(0))
        return grad


def _how(view: Node) -> str:
    assert isinstance(view.primitive, Viewed)
    return view.primitive.how


def _arguments(view: Node) -> tuple[Any, ...]:
    assert isinstance(view.primitive, Viewed)
    return view.primitive.arguments


def _redone(view: Node, x: Tensor) -> Tensor:
    """Return the same view of another tensor."""
    if _how(view) == "diagonal":
        return main_diagonal(x)
    return getattr(x, _how(view))(*_arguments(view)) if _arguments(view) else x


def _undone(view: Node, grad: Tensor) -> Tensor:
    """Return the gradient of a view's input."""
    (x,), how, arguments = view.inputs, _how(view), _arguments(view)
    if how == "reshape":
        return grad.reshape(x.shape)
    if how == "transpose":
        return grad.transpose([arguments[0].index(axis) for axis in range(x.ndim)])
    if how == "windows":
        (axis, size), whole = arguments, full(x.shape, 0, grad.dtype)
        for start in range(size):
            part = whole.narrow(axis, start, grad.shape[axis])
            assign(part, part + grad.narrow(-1, start, 1).reshape(part.shape))
        return whole
    if how in _PARTS:
        whole = full(x.shape, 0, grad.dtype)
        assign(_redone(view, whole), grad)
        return whole
    return _summed_to(grad, x.shape)


def _summed_to(grad: Tensor, shape: Shape) -> Tensor:
    """Return the gradient of an operand of this shape, which was broadcast."""
    if grad.shape == shape:
        return grad
    padded = (1,) * (grad.ndim - len(shape)) + shape
    axes = [axis for axis in range(grad.ndim) if padded[axis - grad.ndim] == 1 and grad.shape[axis] != 1]
    total = reduce("sum", grad, axes, computed_as(grad.dtype)) if axes else grad
    return total.reshape(total.shape[max(grad.ndim - len(shape), 0) :]).broadcast_to(shape)
