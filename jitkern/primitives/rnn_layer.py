"""A recurrent layer as one product for the inputs of all steps and a time loop, and its gradient."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jitkern.generators.recurrent.cells import Cell
from jitkern.generators.recurrent.stages import backward_stages, forward_stages
from jitkern.graph.basic import assign, reduce
from jitkern.graph.checks import Flag
from jitkern.graph.primitive import Composition, Primitive, implements
from jitkern.graph.tensor import Node, Tensor, empty, number, record
from jitkern.primitives.binary import where
from jitkern.primitives.concat import concat
from jitkern.primitives.linear import linear
from jitkern.primitives.rnn_steps import padded, run_steps
from jitkern.primitives.shared.training import keep_for_gradient
from jitkern.reference import rnn as reference
from jitkern.runtime.sizes import Shape
from jitkern.runtime.views import Array
from jitkern.x86 import Isa


class Operands(NamedTuple):
    """The inputs of a layer: tensors or arrays, and None for what is left out."""

    x: Any
    w_ih: Any
    w_hh: Any
    bias: Any = None
    h0: Any = None
    lengths: Any = None
    c0: Any = None
    peephole: Any = None
    projection: Any = None
    b_hh: Any = None
    attention: Any = None

    @property
    def differentiable(self) -> list[str]:
        """The names of the floats that are given."""
        return [name for name, value in self._asdict().items() if value is not None and name != "lengths"]


@dataclass(frozen=True)
class Recurrence(Primitive):
    """Gives y and the last states. In `training`, the arrays that the gradient needs follow."""

    cell: Cell
    reverse: Flag
    dtype: str
    training: bool = False

    def run_reference(self, given: Operands) -> tuple[Any, ...]:
        """Return y, h, c and their pull-back."""
        weights = {"w_ih": given.w_ih.astype(self.dtype), "w_hh": given.w_hh.astype(self.dtype)}
        return reference.run(reference.Layer(**vars(self.cell), **given._asdict() | weights), self.reverse)

    def reference(self, *arrays: Array) -> tuple[Any, ...]:
        given = Operands(*arrays)
        unused = [0] * len(_Layer(self, given).working_shapes()) if self.training else []
        return (*self.run_reference(given)[: 1 + len(self.cell.states)], *unused)

    def gradient(self, node: Node, grads: Sequence[Tensor | None], wanted: Sequence[bool]) -> Sequence[Any]:
        given, training = Operands(*node.inputs), replace(self, training=True)
        shapes = _Layer(training, given).working_shapes().values()
        kept = keep_for_gradient(node, training, [(shape, self.dtype) for shape in shapes])
        results = {name: empty(getattr(given, name).shape, self.dtype) for name in given.differentiable}
        incoming = [*grads[: 1 + len(self.cell.states)], None][:3]
        record(RecurrenceBackward(training, self.dtype), [*incoming, *given, *kept], list(results.values()))
        return [results.get(name) for name in given._fields]

    def __str__(self) -> str:
        return self.cell.kind


@dataclass(frozen=True)
class RecurrenceBackward(Primitive):
    """Takes the gradients of y, h and c, the operands, and what was kept. Gives the operands' gradients."""

    propagation: ClassVar[str] = "backward_data"
    forward: Recurrence
    dtype: str

    def reference(self, *arrays: Any) -> tuple[Array, ...]:
        given = Operands(*arrays[3:][: len(Operands._fields)])
        *results, pull_back = self.forward.run_reference(given)
        found = pull_back(
            *(np.zeros_like(y) if g is None else g for y, g in zip(results, arrays, strict=False))
        )
        return tuple(found[name] for name in given.differentiable)

    def __str__(self) -> str:
        return f"{self.forward} backward"


class _Layer:
    """The sizes and arrays of one use of a recurrence."""

    def __init__(self, attrs: Recurrence, given: Operands) -> None:
        self.attrs, self.given, self.cell = attrs, given, attrs.cell
        self.steps, self.batch, _ = given.x.shape
        self.columns, width = map(int, given.w_hh.shape)
        self.hidden = self.columns // len(self.cell.gate_order)
        self.projected = None if given.projection is None else width
        self.units = {"h": width, "c": self.hidden}

    def working_shapes(self) -> dict[str, Shape]:
        """Return the arrays that the stages write besides y. Training keeps every step's."""
        cell, training = self.cell, self.attrs.training
        slots, rows = ((self.steps + more, self.batch) if training else (self.batch,) for more in (1, 0))
        shapes: dict[str, Shape] = {name: (*slots, padded(self.units[name])) for name in cell.states}
        if self.projected or not cell.linear_before_reset or (training and cell.kind == "gru"):
            shapes["inner"] = (*rows, padded(self.hidden))
        if not cell.linear_before_reset or (training and cell.kind != "rnn"):
            shapes["opened"] = (*rows, self.columns)
        return shapes

    def named(self, working: Sequence[Tensor]) -> dict[str, Tensor]:
        """Name the working arrays. A state is two views: before each step, and after it."""
        arrays = dict(zip(self.working_shapes(), working, strict=True))
        for name in self.cell.states:
            before = after = arrays[name]
            if self.attrs.training:
                before = before.narrow(0, int(self.attrs.reverse), self.steps)
                after = after.narrow(0, int(not self.attrs.reverse), self.steps)
            arrays[name], arrays[f"next_{name}"] = before, after
        return arrays

    def end(self, name: str, state: Tensor, last: bool = False) -> Tensor:
        """Return the part of a state's array that holds its first value, or its last."""
        if state.ndim == 3:
            slot = self.steps if last != self.attrs.reverse else 0
            state = state.narrow(0, slot, 1).reshape(state.shape[1:])
        return state.narrow(1, 0, self.units[name])

    def run(self, isa: Isa, reads: dict[str, Any], writes: dict[str, Tensor], backward: bool) -> None:
        """Record the time loop, with the operands that it reads in either direction."""
        given = self.given
        shapes = {"attention": (self.steps, self.batch, 1), "lengths": (self.batch, 1)}
        for name in ("peephole", "b_hh", "attention", "lengths"):
            if (x := getattr(given, name)) is not None:
                reads[name] = x.reshape(shapes.get(name, (-1,)))
        weights = {"w_hh": given.w_hh, "projection": given.projection}
        weights = {name: w.transpose() if backward else w for name, w in weights.items() if w is not None}
        stages = (backward_stages if backward else forward_stages)(self.cell, self.hidden, self.projected)
        gated = given.h0 if self.cell.kind == "gru" else given.c0
        first_states = [] if gated is None else [gated]
        run_steps(
            isa, self.cell, stages, weights, reads, writes, self.attrs.reverse != backward, first_states
        )


@implements(Recurrence)
class Forward(Composition[Recurrence]):
    """Puts the first states in place, runs the steps, and takes the last states out."""

    def expand(self, *tensors: Any) -> None:
        given, states = Operands(*tensors), self.attrs.cell.states
        layer, (y, *outputs) = _Layer(self.attrs, given), map(Tensor, self.outputs)
        working = outputs[len(states) :] or [empty(x, y.dtype) for x in layer.working_shapes().values()]
        for name, state, first in zip(states, working, (given.h0, given.c0), strict=False):
            assign(layer.end(name, state), number(0.0) if first is None else first)
        writes = layer.named(working) | {"y": y}
        reads = {name: writes.pop(name) for name in states}
        reads["gates"] = linear(given.x, given.w_ih, given.bias)
        layer.run(self.isa, reads, writes, backward=False)
        for name, state, output in zip(states, working, outputs, strict=False):
            assign(output, layer.end(name, state, last=True))


@implements(RecurrenceBackward)
class Backward(Composition[RecurrenceBackward]):
    """Runs the steps backward. The weights' gradients are then products over all the steps at once."""

    def expand(self, *tensors: Any) -> list[Tensor]:
        d_y, d_h, d_c, *rest = tensors
        given = Operands(*rest[: len(Operands._fields)])
        cell, dtype = self.attrs.forward.cell, self.attrs.dtype
        layer = _Layer(self.attrs.forward, given)
        kept = layer.named(rest[len(given) :])
        widths = {
            "d_gates": layer.columns,
            "d_recurrent": cell.kind == "gru" and cell.linear_before_reset and layer.columns,
            "d_attention": given.attention is not None and layer.hidden,
            "d_output": layer.projected,
        }
        writes = {name: empty((layer.steps, layer.batch, n), dtype) for name, n in widths.items() if n}
        rows = {name: _as_rows(x) for name, x in (kept | writes).items()}
        found = {}
        for name, grad in zip(cell.states, (d_h, d_c), strict=False):
            writes[f"d_{name}"] = state = empty((layer.batch, padded(layer.units[name])), dtype)
            found[f"{name}0"] = layer.end(name, state)
            assign(found[f"{name}0"], number(0.0) if grad is None else grad)
        layer.run(self.isa, kept | ({} if d_y is None else {"d_y": d_y}), writes, backward=True)
        found |= _input_gradients(given, rows["d_gates"]) | _recurrent_gradients(layer, rows)
        return [found[name].reshape(getattr(given, name).shape) for name in given.differentiable]


def _as_rows(x: Tensor) -> Tensor:
    return x.reshape((x.shape[0] * x.shape[1], x.shape[2]))


def _input_gradients(given: Operands, d_gates: Tensor) -> dict[str, Tensor]:
    x = _as_rows(given.x)
    if given.lengths is not None:  # the padding, whose gradient is zero, may not be finite
        x = where(reduce("sum", abs(d_gates), [1]) <= 0, number(0.0), x)
    return {"x": d_gates @ given.w_ih, "w_ih": d_gates.transpose() @ x, "bias": reduce("sum", d_gates, [0])}


def _recurrent_gradients(layer: _Layer, rows: dict[str, Tensor]) -> dict[str, Tensor]:
    order, hidden = layer.cell.gate_order, layer.hidden
    d_sums, h = rows.get("d_recurrent", rows["d_gates"]), rows["h"].narrow(1, 0, layer.units["h"])
    d_gate = {gate: d_sums.narrow(1, at * hidden, hidden) for at, gate in enumerate(order)}
    units = {name: rows[name].narrow(1, 0, hidden) for name in ("inner", "c", "next_c") if name in rows}
    found = {"w_hh": d_sums.transpose() @ h, "b_hh": reduce("sum", d_sums, [0])}
    if not layer.cell.linear_before_reset:
        found["w_hh"] = concat([d_gate[g].transpose() @ (units["inner"] if g == "c" else h) for g in order])
    if layer.given.peephole is not None:
        peeked = (d_gate[gate] * units["next_c" if gate == "o" else "c"] for gate in "ifo")
        found["peephole"] = concat([reduce("sum", part, [0]) for part in peeked])
    if layer.projected:
        found["projection"] = rows["d_output"].transpose() @ units["inner"]
    if "d_attention" in rows:
        found["attention"] = reduce("sum", rows["d_attention"], [1])
    return found
