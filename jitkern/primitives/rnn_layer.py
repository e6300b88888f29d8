"""The recurrence of a layer whose input product is done, and its gradient through time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jitkern.generators.recurrent.cells import Cell
from jitkern.generators.recurrent.stages import backward_stages, forward_stages
from jitkern.graph.basic import assign, reduce
from jitkern.graph.primitive import Composition, Primitive, implements
from jitkern.graph.tensor import Node, Tensor, empty, number, record
from jitkern.primitives.concat import concat
from jitkern.primitives.rnn_steps import run_steps
from jitkern.primitives.shared.training import keep_for_gradient
from jitkern.reference import rnn as reference
from jitkern.runtime.sizes import Dim, Shape, round_up
from jitkern.runtime.views import Array

_PADDING = 16  # rows of a state hold whole vectors: a masked store is slow to read back in the next step


class Operands(NamedTuple):
    """The inputs of a recurrence: tensors or arrays, and None for what is left out."""

    gates: Any
    w_hh: Any
    b_hh: Any
    peephole: Any
    projection: Any
    h0: Any
    c0: Any
    attention: Any
    lengths: Any


@dataclass(frozen=True)
class Recurrence(Primitive):
    """Gives y, h and an LSTM's c. In `training`, the arrays that the gradient needs follow."""

    cell: Cell
    reverse: bool
    dtype: str
    training: bool = False

    @property
    def result_count(self) -> int:
        """The outputs that the caller gets."""
        return 3 if self.cell.kind == "lstm" else 2

    def run_reference(self, x: Operands) -> tuple[Any, ...]:
        """Return y, h, c and their pull-back."""
        cell = self.cell
        options = cell.activations, cell.gate_order, cell.linear_before_reset, cell.update_selects
        layer = reference.Layer(*options, x.w_hh.astype(self.dtype), x.b_hh, x.peephole, x.projection)
        return reference.run(layer, x.gates, x.h0, x.c0, x.lengths, x.attention, self.reverse)

    def reference(self, *arrays: Array) -> tuple[Any, ...]:
        x = Operands(*arrays)
        unused = [0] * len(_Sizes(self, x).working_shapes()) if self.training else []
        return (*self.run_reference(x)[: self.result_count], *unused)

    def gradient(self, node: Node, grads: Sequence[Tensor | None], wanted: Sequence[bool]) -> Sequence[Any]:
        x, training = Operands(*node.inputs), replace(self, training=True)
        shapes = _Sizes(training, x).working_shapes().values()
        kept = keep_for_gradient(node, training, [(shape, self.dtype) for shape in shapes])
        results = [None if tensor is None else empty(tensor.shape, self.dtype) for tensor in x[:-1]]
        incoming = [*grads[: self.result_count], None][:3]
        outputs = [result for result in results if result is not None]
        record(RecurrenceBackward(training, self.dtype), [*x, *incoming, *kept], outputs)
        return [*results, None]

    def __str__(self) -> str:
        return self.cell.kind


@dataclass(frozen=True)
class RecurrenceBackward(Primitive):
    """Takes the operands, the gradients of y, h and c, and what was kept. Gives the operands' gradients."""

    propagation: ClassVar[str] = "backward_data"
    forward: Recurrence
    dtype: str

    def reference(self, *arrays: Any) -> tuple[Array, ...]:
        x, grads = Operands(*arrays[:9]), arrays[9:12]
        *results, pull_back = self.forward.run_reference(x)
        found = pull_back(
            *(np.zeros_like(y) if g is None else g for y, g in zip(results, grads, strict=True))
        )
        return tuple(found[name] for name in _differentiable(x))

    def __str__(self) -> str:
        return f"{self.forward} backward"


def _differentiable(x: Operands) -> list[str]:
    return [name for name, value in x._asdict().items() if value is not None and name != "lengths"]


class _Sizes:
    """The sizes of one use of a recurrence."""

    def __init__(self, attrs: Recurrence, x: Operands) -> None:
        self.attrs, self.gates = attrs, len(attrs.cell.gate_order)
        self.steps, self.batch, columns = x.gates.shape
        self.hidden, self.width = int(columns) // self.gates, int(x.w_hh.shape[1])
        self.projected = None if x.projection is None else self.width

    def working_shapes(self) -> dict[str, Shape]:
        """Return the arrays that the stages write besides y. Training keeps every step's."""
        cell, training = self.attrs.cell, self.attrs.training
        slots = (self.steps + 1 if training else 2, self.batch)
        rows = (self.steps, self.batch) if training else (self.batch,)
        two_products = self.projected is not None or not cell.linear_before_reset
        shapes: dict[str, Shape] = {"h": (*slots, 1, _padded(self.width))}
        if cell.kind == "lstm":
            shapes["c"] = (*slots, 1, _padded(self.hidden))
        if two_products or (training and cell.kind == "gru"):
            shapes["inner"] = (*rows, 1, _padded(self.hidden))
        if not cell.linear_before_reset or (training and cell.kind != "rnn"):
            shapes["opened"] = (*rows, self.gates, _padded(self.hidden))
        return shapes

    def per_step(self, x: Tensor | None, parts: int = 1) -> Any:
        """Return an array with a row for each step of each sequence, as the stages take it."""
        if x is None:
            return None
        columns = x.shape[2] if x.ndim == 3 else 1
        return x.dense().reshape((self.steps, self.batch, parts, columns // parts))


def _padded(units: int) -> int:
    return round_up(units, _PADDING)


def _slot(state: Tensor, slot: Dim, units: int) -> Tensor:
    """Return one slot of a state, as (batch, units)."""
    return state.narrow(0, slot, 1).reshape((state.shape[1], state.shape[3])).narrow(1, 0, units)


def _shared(x: Operands, sizes: _Sizes) -> dict[str, Any]:
    """Return what the stages read in both directions."""
    return {
        "peephole": None if x.peephole is None else x.peephole.dense(),
        "attention": sizes.per_step(x.attention),
    }


@implements(Recurrence)
class Forward(Composition[Recurrence]):
    """Puts the first states in their slots, runs the steps, and takes the last states out."""

    def expand(self, *tensors: Any) -> None:
        attrs, x = self.attrs, Operands(*tensors)
        sizes = _Sizes(attrs, x)
        y, *outputs = map(Tensor, self.outputs)
        shapes, kept = sizes.working_shapes(), outputs[attrs.result_count - 1 :]
        arrays = kept or [empty(shape, attrs.dtype) for shape in shapes.values()]
        working = dict(zip(shapes, arrays, strict=True))
        end = sizes.steps if attrs.training else sizes.steps % 2
        first, last = (end, 0) if attrs.reverse else (0, end)
        states = [("h", x.h0, sizes.width), ("c", x.c0, sizes.hidden)][: attrs.result_count - 1]
        for name, initial, units in states:
            assign(_slot(working[name], first, units), number(0.0) if initial is None else initial)
        b_hh = None if x.b_hh is None else x.b_hh.dense().reshape((sizes.gates, sizes.hidden))
        run_steps(
            self.isa,
            attrs.cell,
            forward_stages(attrs.cell, sizes.hidden, sizes.projected),
            {"w_hh": x.w_hh, "projection": x.projection},
            {"gates": sizes.per_step(x.gates, sizes.gates), "b_hh": b_hh, **_shared(x, sizes)},
            {"y": sizes.per_step(y), **working},
            x.lengths,
            attrs.reverse,
        )
        for (name, _, units), output in zip(states, outputs, strict=False):
            assign(output, _slot(working[name], last, units))


@implements(RecurrenceBackward)
class Backward(Composition[RecurrenceBackward]):
    """Runs the steps backward. The weights' gradients are then products over all the steps at once."""

    def expand(self, *tensors: Any) -> list[Tensor]:
        attrs, x, (d_y, d_h, d_c) = self.attrs.forward, Operands(*tensors[:9]), tensors[9:12]
        self.sizes = sizes = _Sizes(attrs, x)
        self.kept: dict[str, Tensor] = dict(zip(sizes.working_shapes(), tensors[12:], strict=True))
        self.written = written = self._new_gradients(x)
        found = {"gates": written["d_gates"].reshape(x.gates.shape)}
        states = [("h", d_h, sizes.width), ("c", d_c, sizes.hidden)][: attrs.result_count - 1]
        for name, grad, units in states:
            written[f"d_{name}"] = state = empty((sizes.batch, 1, _padded(units)), attrs.dtype)
            found[f"{name}0"] = state.reshape((sizes.batch, _padded(units))).narrow(1, 0, units)
            assign(found[f"{name}0"], number(0.0) if grad is None else grad)
        weights = {"w_hh": x.w_hh, "projection": x.projection}
        run_steps(
            self.isa,
            attrs.cell,
            backward_stages(attrs.cell, sizes.hidden, sizes.projected),
            {name: w.transpose() for name, w in weights.items() if w is not None},
            {**self.kept, "d_y": sizes.per_step(d_y), **_shared(x, sizes)},
            written,
            x.lengths,
            attrs.reverse,
            backward=True,
        )
        found |= self._weight_gradients(x)
        return [found[name].reshape(getattr(x, name).shape) for name in _differentiable(x)]

    def _new_gradients(self, x: Operands) -> dict[str, Tensor]:
        sizes, cell = self.sizes, self.attrs.forward.cell
        shapes = {"d_gates": (sizes.gates, sizes.hidden)}
        if cell.kind == "gru" and cell.linear_before_reset:
            shapes["d_recurrent"] = shapes["d_gates"]
        if x.attention is not None:
            shapes["d_attention"] = (1, sizes.hidden)
        if x.projection is not None:
            shapes["d_output"] = (1, sizes.width)
        return {
            name: empty((sizes.steps, sizes.batch, *row), self.attrs.dtype) for name, row in shapes.items()
        }

    def _rows(self, name: str, units: int, after: bool = False) -> Tensor:
        """Return a kept array as (steps * batch, units); a state as it was before each step, or after."""
        x, sizes = self.kept[name], self.sizes
        if name in ("h", "c"):
            x = x.narrow(0, int(after != self.attrs.forward.reverse), sizes.steps)
        return x.reshape((sizes.steps * sizes.batch, x.shape[3])).narrow(1, 0, units)

    def _weight_gradients(self, x: Operands) -> dict[str, Tensor]:
        sizes, cell = self.sizes, self.attrs.forward.cell
        count, hidden = sizes.steps * sizes.batch, sizes.hidden
        d = {
            name: g.reshape((count, g.shape[2] * g.shape[3]))
            for name, g in self.written.items()
            if g.ndim == 4
        }
        d_recurrent, h = d.get("d_recurrent", d["d_gates"]), self._rows("h", sizes.width)
        d_gate = {name: d_recurrent.narrow(1, at * hidden, hidden) for at, name in enumerate(cell.gate_order)}
        found = {"w_hh": d_recurrent.transpose() @ h, "b_hh": reduce("sum", d_recurrent, [0])}
        if not cell.linear_before_reset:
            sources = {"r": h, "u": h, "c": self._rows("inner", hidden)}
            found["w_hh"] = concat([d_gate[name].transpose() @ sources[name] for name in cell.gate_order])
        if x.peephole is not None:
            peeked = (d_gate[name] * self._rows("c", hidden, after=name == "o") for name in "ifo")
            found["peephole"] = concat([reduce("sum", part, [0]) for part in peeked])
        if x.projection is not None:
            found["projection"] = d["d_output"].transpose() @ self._rows("inner", hidden)
        if x.attention is not None:
            found["attention"] = reduce("sum", d["d_attention"], [1])
        return found
