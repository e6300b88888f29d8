"""Traces one call of a function into a plan, and runs such a plan on operands."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jitkern.generators.jitcode import without_collector
from jitkern.graph.arguments import TREE, Operand, arranger, container, lift
from jitkern.graph.basic import assign, copy
from jitkern.graph.closures import undescribed
from jitkern.graph.lower import Lowered, Preference, lower
from jitkern.graph.overlap import check_written, private_copy
from jitkern.graph.tensor import Graph, Tensor, Viewed, current_graph
from jitkern.runtime.entry import write_program
from jitkern.runtime.execute import Execution, new_array
from jitkern.runtime.patterns import ArrayOperand, Container, Fixed, NumberOperand, Pattern, operand_patterns
from jitkern.runtime.program import Interface, Program
from jitkern.runtime.sizes import Dim, Size, Sizes, now
from jitkern.runtime.views import FLOATS, Array, Buffer, View, address, numpy_dtype

VALUE = -1  # in place of an axis: the value of an integer, which may become the length of a slice


class Call(NamedTuple):
    """The arguments of a call, taken apart."""

    pattern: Container  # the positional arguments, then those that `names` names
    names: tuple[str, ...]
    operands: list[Operand]
    values: list[object]  # the arguments themselves, some of which the pattern holds only weakly
    overlaps: frozenset[tuple[int, int]] = frozenset()  # (read, written) operands; the first are copied

    def twins(self) -> tuple[int, ...]:
        """Return, for each operand, the first one that is the very same memory."""
        seen: dict[object, int] = {}
        return tuple(
            seen.setdefault((address(x), x.dtype, x.shape, x.strides) if x.size else index, index)
            for index, (_, x, _) in enumerate(self.operands)
        )

    def lengths(self) -> dict[tuple[int, int], int]:
        """Return what may become a run-time size, by operand and axis."""
        found: dict[tuple[int, int], int] = {}
        for index, (pattern, x) in enumerate(zip(operand_patterns(self.pattern), self.operands, strict=True)):
            found |= {(index, axis): length for axis, length in enumerate(x.array.shape)}
            if isinstance(pattern, NumberOperand) and pattern.dtype == "int64":
                found[index, VALUE] = x.array.item()
        return found

    def with_operands(self, operands: Sequence[Tensor]) -> tuple[list[Any], dict[str, Any]]:
        """Return the positional and keyword arguments, with tensors for the operands and constants."""
        values = arranger(self.pattern)(operands)
        positional = len(values) - len(self.names)
        return list(values[:positional]), dict(zip(self.names, values[positional:], strict=True))


@dataclass(eq=False)
class Compiled:
    """A plan, how it meets a call, and its program for the entry stub if it can have one."""

    lowered: Lowered
    interface: Interface
    program: Program | None
    is_general: bool  # whether it serves other lengths too
    holds_captured_arrays: bool  # as copies, which only Python can compare with the originals

    def suits(self, operands: Sequence[Operand]) -> bool:
        """Tell whether the captured values, and the answers to questions about numbers, are the trace's."""
        if not all(binding.holds() for binding in self.interface.bindings):
            return False
        arrays, ranges = self._arrays(operands), self.interface.ranges.items()
        if any(arrays[buffer].item() != now(size) for buffer, size in self.interface.number_sizes.items()):
            return False  # only the entry stub gives run-time sizes new values
        return all((low <= arrays[buffer].item() <= high) == answer for (buffer, low, high), answer in ranges)

    def run(self, operands: Sequence[Operand], rehearsal: bool = False) -> Any:
        """Run the plan from Python, on operands of the shapes that it was traced for.

        A rehearsal writes to copies: it is only for the error that it raises.
        """
        interface = self.interface
        written = {interface.arguments[index].buffer: operands[index] for index in interface.written}
        check_written([operands[index] for index in interface.written])
        arrays = self._arrays(operands)
        if rehearsal:
            arrays |= {buffer: private_copy(operand.array) for buffer, operand in written.items()}
        arrays |= {view.buffer: new_array(view) for view in interface.results if isinstance(view, View)}
        Execution(self.lowered.plan, arrays).run()
        for operand in written.values():
            if operand.original is not None:
                np.copyto(operand.original, operand.array)
        values = [arrays[x.buffer] if isinstance(x, View) else operands[x].passed for x in interface.results]
        return arranger(interface.returns)(values)

    def _arrays(self, operands: Sequence[Operand]) -> dict[Buffer, Array]:
        return {view.buffer: x.array for view, x in zip(self.interface.arguments, operands, strict=True)}


def trace(
    function: Callable[..., Any], call: Call, varying: frozenset[tuple[int, int]] = frozenset()
) -> tuple[Graph, list[Tensor], Any]:
    """Record a call. Return its graph, a tensor for each operand, and what the function returned.

    The `varying` (operand, axis) lengths become run-time sizes, and so may (operand, `VALUE`) integers.
    """
    graph = Graph()
    symbols: dict[int, Size] = {}
    tensors: list[Tensor] = []
    for index, (pattern, twin) in enumerate(zip(operand_patterns(call.pattern), call.twins(), strict=True)):
        array = call.operands[index].array
        if twin != index:
            view = tensors[twin].view
        else:
            axes = [axis for axis in range(array.ndim) if (index, axis) in varying]
            view = _generalize(View.of(array, Buffer()), axes, symbols, graph.sizes)
        if isinstance(pattern, NumberOperand):
            graph.numbers[view.buffer] = array.item()
            if (index, VALUE) in varying:
                graph.changing_numbers.add(view.buffer)
        tensors.append(Tensor(view, weak=isinstance(pattern, NumberOperand) and pattern.weak))

    def run() -> Any:
        copied = {read for read, _ in call.overlaps}
        given = [copy(x, None, x.view.order) if index in copied else x for index, x in enumerate(tensors)]
        graph.first_copies, graph.nodes = graph.nodes, []
        args, kwargs = call.with_operands(given)
        return function(*args, **kwargs)

    return graph, tensors, graph.recording(run)


def compile_call(
    function: Callable[..., Any],
    call: Call,
    varying: frozenset[tuple[int, int]] = frozenset(),
    preference: Preference | None = None,
    rewrite: Callable[[Graph], None] | None = None,
) -> Compiled:
    """Trace a call and lower it."""
    graph, tensors, returned = trace(function, call, varying)
    positions = {id(tensor): index for index, tensor in enumerate(tensors)}
    written = sorted({positions[id(tensor)] for tensor in _written(graph) if id(tensor) in positions})
    for index in written:
        _rely_on_no_overlap(tensors[index].view)
    results: list[View | int] = []

    def describe(_: object, value: Any) -> Pattern:
        if isinstance(value, tuple | list | dict):
            return container(value, describe)
        tensor = lift("the result", value, TREE)
        if not isinstance(tensor, Tensor):
            return Fixed(type(value), value)
        if positions.get(id(tensor)) in written:
            results.append(positions[id(tensor)])
        else:
            results.append(copy(tensor, None, tensor.view.order).view)
        return ArrayOperand(np.ndarray, tensor.dtype, tensor.ndim)

    returns = graph.recording(describe, None, returned)
    if rewrite:
        graph.recording(rewrite, graph)
    arguments = [tensor.view for tensor in tensors]
    external = {view.buffer for view in (*arguments, *results) if isinstance(view, View)}
    lowered = without_collector(lambda: lower(graph, external, preference))
    bindings = undescribed(graph.bindings, call.pattern)
    interface = Interface(
        call.pattern,
        call.names,
        arguments,
        written,
        call.overlaps,
        graph.ranges,
        graph.number_sizes,
        results,
        returns,
        bindings,
    )
    program = None
    if not graph.holds_captured_arrays:
        program = write_program(lowered.plan, interface, arranger(returns))
    is_general = bool(graph.number_sizes) or any(axis != VALUE for _, axis in varying)
    return Compiled(lowered, interface, program, is_general, graph.holds_captured_arrays)


def _written(graph: Graph) -> list[Tensor]:
    """Return the tensors that own the memory which a graph writes."""
    nodes = (node for node in graph.nodes if not isinstance(node.primitive, Viewed))
    owners = [tensor.owner for node in nodes for tensor in node.outputs]
    if any(tensor.view.buffer.data is not None for tensor in owners):
        raise ValueError("a constant cannot be updated in place: pass a writable array")
    return owners


def _rely_on_no_overlap(view: View) -> None:
    """Keep the plan from serving a call in which a run-time length makes one axis run into the next."""
    for inner, outer in itertools.pairwise(axis for axis in view.order[::-1] if view.shape[axis] != 1):
        # Comparing sizes is what records the condition.
        _ = abs(view.strides[inner]) * view.shape[inner] <= abs(view.strides[outer])


def store(result: Any, out: Tensor) -> Tensor:
    """Put a function's result in `out`, under NumPy's "same_kind" rule."""
    if not isinstance(result, Tensor):
        raise TypeError("out is only for calls that return one array")
    if out.view.buffer in current_graph().numbers:
        raise TypeError(f"out must be an array, not the number {out.value_now}")
    if out.shape != result.shape:
        raise ValueError(f"out must have shape {result.shape}, not {out.shape}")
    if out.dtype not in FLOATS and not np.can_cast(numpy_dtype(result.dtype), out.dtype, "same_kind"):
        raise TypeError(f"out has dtype {out.dtype}, which cannot hold the {result.dtype} result")
    assign(out, result)
    return out


def _generalize(view: View, axes: Sequence[int], symbols: dict[int, Size], sizes: Sizes) -> View:
    """Return the view with run-time lengths on `axes`. Equal lengths share a symbol."""
    shape: list[Dim] = list(view.shape)
    for axis in axes:
        length = int(shape[axis])
        if length > 1:  # 0 and 1 behave differently everywhere
            if length not in symbols:
                symbols[length] = sizes.like(length)
            shape[axis] = symbols[length]
    strides = list(view.strides)
    spans: dict[Dim, Dim] = {}  # a stride that steps over the whole of a faster axis grows with that axis
    for axis in reversed(view.order if axes else ()):
        if view.shape[axis] > 1:
            strides[axis] = spans.get(view.strides[axis], strides[axis])
            spans[view.strides[axis] * view.shape[axis]] = strides[axis] * shape[axis]
    return view._replace(shape=tuple(shape), strides=tuple(strides))
