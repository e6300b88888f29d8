"""Tensors, which stand for arrays while a call is traced, and the graph that records what is done to them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jitkern.graph.operators import Operators
from jitkern.graph.primitive import Primitive
from jitkern.runtime.bindings import Binding
from jitkern.runtime.sizes import Dim, Shape, Size, Sizes, larger, now, product
from jitkern.runtime.stub import machine
from jitkern.runtime.views import Buffer, View

Result = TypeVar("Result")

MAX_NODES = 50_000
MAX_ELEMENTS = 2**48  # more than any machine holds, and far from where sizes in bytes would wrap around


class Node(NamedTuple):
    """One use of a primitive. An in-place one lists a tensor among both its inputs and its outputs."""

    primitive: Primitive
    inputs: tuple[Any, ...]  # tensors, and None for what was left out
    outputs: tuple[Tensor, ...]

    @property
    def reads(self) -> list[Buffer]:
        """The memory of the inputs."""
        return [x.view.buffer for x in self.inputs if x is not None]

    @property
    def writes(self) -> list[Buffer]:
        """The memory of the outputs."""
        return [x.view.buffer for x in self.outputs]


@dataclass(frozen=True, eq=False)
class Viewed(Primitive):
    """Marks a tensor as a view of another. It runs nothing, and is recorded for gradients."""

    how: str  # such as "reshape", "transpose", "broadcast_to" or "narrow"
    arguments: tuple[Any, ...]


class Graph:
    """The nodes of one call, in program order."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.first_copies: list[Node] = []  # of arguments that overlap written ones; these never fuse
        self.writers: dict[Buffer, list[Node]] = {}  # as they were recorded
        self.sizes = Sizes()
        self.lengths: dict[Buffer, Any] = {}  # of the computed integers that slices have asked about
        self.numbers: dict[Buffer, float] = {}  # this call's value of each number that is an argument
        self.ranges: dict[tuple[Buffer, float, float], bool] = {}  # what the trace asked about them
        self.changing_numbers: set[Buffer] = set()  # the integers among them that differed in earlier calls
        self.number_sizes: dict[Buffer, Size] = {}  # and those of these that have become run-time sizes
        self.bindings: list[Binding] = []  # what users' functions captured
        self.holds_captured_arrays = False  # as they are in this call
        self.has_gradients = False  # whether a backward pass may follow what is recorded now
        self.needs_ints = False  # whether a user's function could tell a `Length` from an int
        self.user_calls = 0  # of operations, by users' functions
        self.derived: set[Buffer] = set()  # computed from constants alone

    def recording(self, function: Callable[..., Result], *args: Any) -> Result:
        """Call a function, with this as the graph that operations add to.

        It runs in a context of its own, so that no moment of Ctrl-C leaves the caller's in a trace.
        """
        context = copy_context()
        context.run(active_graph.set, self)
        try:
            machine.tracing.append(None)
            return context.run(function, *args)
        finally:
            machine.tracing.pop()


active_graph: ContextVar[Graph | None] = machine.active_trace


def current_graph() -> Graph:
    """Return the graph that is being recorded."""
    graph = active_graph.get()
    if graph is None:
        raise TypeError("a traced value was used after its function returned")
    return graph


class Tensor(Operators):
    """A view of memory whose contents are not known yet. A weak one promotes as a Python number does."""

    def __init__(self, view: View, weak: bool = False, base: Tensor | None = None) -> None:
        self.view = view
        self.weak = weak
        self.base = base  # the tensor that owns the memory, if this one is a view

    @property
    def owner(self) -> Tensor:
        """The tensor that owns the memory: its `base`, or itself."""
        return self if self.base is None else self.base

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self.view.shape

    @property
    def dtype(self) -> str:
        """The name of the element type."""
        return self.view.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.view.shape)

    @property
    def size(self) -> Dim:
        """The number of elements."""
        return self.view.size

    @property
    def value_now(self) -> float | Dim | None:
        """A number's value in this call, for messages only: the plan does not rely on it."""
        return current_graph().numbers.get(self.view.buffer, self.view.buffer.number)

    def within(self, low: float, high: float) -> bool | None:
        """Tell whether a number lies in [low, high], or None if it is only known when the plan runs.

        The plan is then reused only for numbers that give the same answer.
        """
        buffer, graph = self.view.buffer, current_graph()
        if buffer in graph.numbers:
            return graph.ranges.setdefault((buffer, low, high), low <= graph.numbers[buffer] <= high)
        if isinstance(buffer.number, Size) and all(low <= bound <= high for bound in buffer.number.bounds):
            return True
        return None if buffer.number is None else low <= float(buffer.number) <= high

    def as_size(self) -> Dim | None:
        """Return an integer that is an argument or a literal as a size, and None for anything else."""
        buffer, graph, value = self.view.buffer, current_graph(), self.value_now
        if not isinstance(value, int | Size) or abs(value) > MAX_ELEMENTS:
            return None
        if buffer in graph.changing_numbers and value > 1:
            return graph.number_sizes.setdefault(buffer, graph.sizes.like(int(value)))
        if buffer in graph.numbers:
            self.within(int(value), int(value))
        return value

    def transpose(self, axes: Sequence[int] | None = None) -> Tensor:
        """Return a view with the axes in this order; reversed by default."""
        axes = tuple(reversed(range(self.ndim)) if axes is None else (axis % self.ndim for axis in axes))
        return self._viewed(self.view.transpose(axes), "transpose", axes)

    def move_axis(self, source: int, destination: int) -> Tensor:
        """Return a view with one axis in another place."""
        axes = list(range(self.ndim))
        axes.insert(destination % self.ndim, axes.pop(source))
        return self.transpose(axes)

    def broadcast_to(self, shape: Sequence[Dim]) -> Tensor:
        """Return a view that repeats the elements."""
        if broadcast_shapes(self.shape, tuple(shape)) != tuple(shape):
            raise ValueError(f"cannot broadcast shape {self.shape} to {tuple(shape)}")
        return self._viewed(self.view.broadcast_to(shape), "broadcast_to", tuple(shape))

    def narrow(self, axis: int, start: Dim, count: Dim, step: int = 1) -> Tensor:
        """Return a view of `count` positions of one axis."""
        axis %= self.ndim
        return self._viewed(self.view.narrow(axis, start, count, step), "narrow", axis, start, count, step)

    def reshape(self, shape: Sequence[Dim]) -> Tensor:
        """Return the elements under another shape, in which one length may be -1. A view where possible."""
        known = product(size for size in shape if size != -1)
        full = tuple(self.size // larger(known, 1) if size == -1 else size for size in shape)
        if product(full) != self.size or any(size < 0 for size in full):
            raise ValueError(f"cannot reshape {self.shape} to {tuple(shape)}")
        view = self.view.reshape(full)
        return self._viewed(view, "reshape", full) if view else self.dense().reshape(full)

    def _viewed(self, view: View, how: str, *arguments: Any) -> Tensor:
        result = Tensor(view, self.weak, self.owner)
        record(Viewed(how, arguments), [self], [result])
        return result

    def __repr__(self) -> str:
        return f"<traced {self.view!r}>"


def empty(shape: Sequence[Dim], dtype: str, order: Sequence[int] | None = None) -> Tensor:
    """Return a new dense tensor. `order` lists its axes from slowest to fastest."""
    if math.prod(map(now, shape)) > MAX_ELEMENTS:
        raise ValueError(f"a result of shape {tuple(shape)} is too large: the limit is 2**48 elements")
    return Tensor(View.new(shape, dtype, order))


def number(value: float | Dim) -> Tensor:
    """Return a weak scalar. A Python number may become part of the code; a run-time size never does."""
    if isinstance(value, Size):
        view = View(Buffer(8), "int64", (), ())
    else:
        view = View.of(np.array(float(value) if is_past_64_bits(value) else value))
    view.buffer.number = value
    return Tensor(view, weak=True)


def is_past_64_bits(value: object) -> bool:
    """Tell whether this is a Python integer that no dtype holds. As a tensor, it is the nearest float."""
    return isinstance(value, int) and not -(2**63) <= value < 2**64


def runtime_number(value: float | Dim) -> Tensor:
    """Return a weak scalar that is never part of the code, such as the count that a mean divides by."""
    return number(value) if isinstance(value, Size) else Tensor(View.of(np.array(value)), weak=True)


def record(primitive: Primitive, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> None:
    """Add a node to the graph."""
    graph, node = current_graph(), Node(primitive, tuple(inputs), tuple(outputs))
    if len(graph.nodes) >= MAX_NODES:
        raise ValueError(f"the function is too long to compile: it has more than {MAX_NODES} operations")
    graph.nodes.append(node)
    if not isinstance(primitive, Viewed):
        for buffer in node.writes:
            graph.writers.setdefault(buffer, []).append(node)
    given = [x for x in inputs if x is not None]
    if any(x.ndim for x in given) and all(map(is_constant, given)):
        graph.derived.update(node.writes)


def producer(x: Tensor) -> Node | None:
    """Return the last node that has this very tensor among its outputs."""
    return next((node for node in reversed(current_graph().nodes) if x in node.outputs), None)


def is_constant(x: Tensor) -> bool:
    """Tell whether `x` depends on constants alone, so that work on it is done once. Only a hint for speed."""
    return x.view.buffer.data is not None or x.view.buffer in current_graph().derived


def apply(
    primitive: Primitive,
    inputs: Sequence[Tensor | None],
    shape: Sequence[Dim],
    dtype: str,
    order: Sequence[int] | None = None,
) -> Tensor:
    """Record a primitive with one new output, and return that."""
    result = empty(shape, dtype, order)
    record(primitive, inputs, [result])
    return result


class BroadcastError(ValueError):
    """Shapes that do not broadcast. The public function that was called adds its arguments' names."""


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Return the shape that all of these broadcast to."""
    result: list[Dim] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and size != result[axis]:
                raise BroadcastError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(result)
