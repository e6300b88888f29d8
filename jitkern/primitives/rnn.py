"""Recurrent layers over whole sequences: LSTM, GRU and the plain kind."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jitkern.generators.recurrent.cells import Cell
from jitkern.graph.basic import computed_as
from jitkern.graph.checks import flag, has_ndim, has_shape, integer
from jitkern.graph.constant import result_dtype
from jitkern.graph.function import public
from jitkern.graph.primitive import Primitive
from jitkern.graph.tensor import Tensor, empty, record
from jitkern.primitives.linear import linear
from jitkern.primitives.rnn_cell import cast_all, make_cell, peephole_rows
from jitkern.primitives.rnn_input import padded_linear
from jitkern.primitives.rnn_layer import Operands, Recurrence
from jitkern.primitives.shared.indices import as_integers
from jitkern.runtime.views import FLOATS, Array


@dataclass(frozen=True)
class Rnn(Primitive):
    """A layer of `kind` "lstm", "gru" or "rnn". Its kernel takes the arrays that this function takes."""

    kind: str
    inputs: int
    hidden: int
    dtype: str = "float32"
    reverse: bool = False
    activations: tuple[str, ...] | None = None
    gate_order: str | None = None
    linear_before_reset: bool = True
    update_selects: str = "state"

    def __post_init__(self) -> None:
        super().__post_init__()
        cell = make_cell(
            self.kind, self.activations, self.gate_order, self.linear_before_reset, self.update_selects
        )
        integer("inputs", self.inputs, 0)
        integer("hidden", self.hidden, 1)
        for name, value in (vars(cell) | {"reverse": flag("reverse", self.reverse)}).items():
            object.__setattr__(self, name, value)

    @property
    def _rows(self) -> int:
        return len(make_cell(self.kind).gate_order) * self.hidden

    def call(self, *tensors: Any, **named: Any) -> Any:
        has_shape("w_ih", tensors[1] if len(tensors) > 1 else named.get("w_ih"), (self._rows, self.inputs))
        options: dict[str, Any] = {"reverse": self.reverse, "activations": self.activations}
        if self.kind != "rnn":
            options["gate_order"] = self.gate_order
        if self.kind == "gru":
            options |= {
                "linear_before_reset": self.linear_before_reset,
                "update_selects": self.update_selects,
            }
        return {"lstm": lstm, "gru": gru, "rnn": rnn}[self.kind](*tensors, **named, **options)

    def example(self) -> tuple[Array, ...]:
        shapes = (2, 1, self.inputs), (self._rows, self.inputs), (self._rows, self.hidden)
        return tuple(self.example_array(*shape) for shape in shapes)


@public(static=["reverse", "activations", "gate_order"], out=False)
def lstm(
    x: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    bias: Tensor | None = None,
    h0: Tensor | None = None,
    c0: Tensor | None = None,
    *,
    lengths: Tensor | None = None,
    reverse: bool = False,
    activations: Sequence[str] = ("sigmoid", "tanh", "tanh"),
    gate_order: str = "ifco",
    peephole: Tensor | None = None,
    projection: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Run an LSTM over `x` (steps, batch, inputs). Return y, every step's output, and the last h and c.

    `w_ih` is (4 * hidden, inputs) and `w_hh` (4 * hidden, hidden), with the input, forget, candidate and
    output gates in `gate_order`. `bias` is the sum of PyTorch's two. States are (batch, hidden), and zero by
    default. A sequence stops after its entry of `lengths`: its state stays, and y is zero there. `reverse`
    starts each at its own end. `activations` are for the gates, the candidate and the cell state. `peephole`
    (3, hidden) is for the input, forget and output gates. `projection` (size, hidden) makes h `size` wide.
    """
    operands = Operands(x, w_hh, None, peephole, projection, h0, c0, None, lengths)
    return _layer(make_cell("lstm", activations, gate_order), w_ih, ("bias", bias), operands, reverse)


@public(static=["reverse", "activations", "gate_order", "linear_before_reset", "update_selects"], out=False)
def gru(
    x: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
    h0: Tensor | None = None,
    *,
    lengths: Tensor | None = None,
    reverse: bool = False,
    activations: Sequence[str] = ("sigmoid", "tanh"),
    gate_order: str = "ruc",
    linear_before_reset: bool = True,
    update_selects: str = "state",
    attention: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Run a GRU over `x` (steps, batch, inputs), and return every step's output and the last state: y, h.

    The weights stack the reset, update and candidate gates in `gate_order`. Unless `linear_before_reset`, the
    reset gate scales h before the candidate's product. The update gate u is the share of the old "state", or
    of the "candidate", as `update_selects` says. `attention` (steps, batch) turns u into (1 - attention) * u.
    `activations` are for the gates and the candidate. The rest is as for `lstm`.
    """
    cell = make_cell("gru", activations, gate_order, linear_before_reset, update_selects)
    operands = Operands(x, w_hh, b_hh, None, None, h0, None, attention, lengths)
    return _layer(cell, w_ih, ("b_ih", b_ih), operands, reverse)


@public(static=["reverse", "activations"], out=False)
def rnn(
    x: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    bias: Tensor | None = None,
    h0: Tensor | None = None,
    *,
    lengths: Tensor | None = None,
    reverse: bool = False,
    activations: str | Sequence[str] = "tanh",
) -> tuple[Tensor, ...]:
    """Run h = activation(x @ w_ih.T + bias + h @ w_hh.T) over `x` (steps, batch, inputs), and return y, h.

    The options are as for `lstm`.
    """
    operands = Operands(x, w_hh, None, None, None, h0, None, None, lengths)
    return _layer(make_cell("rnn", activations), w_ih, ("bias", bias), operands, reverse)


def _layer(
    cell: Cell, w_ih: Tensor, named_bias: tuple[str, Tensor | None], given: Operands, reverse: bool
) -> tuple[Tensor, ...]:
    """Record one product for the inputs of all steps, and the recurrence. `given.gates` is still x."""
    x, bias = given.gates, named_bias[1]
    hidden, width = _check(cell, w_ih, given)
    has_shape(*named_bias, w_ih.shape[:1])
    dtype = result_dtype(w_ih, bias, *given[:-1])
    dtype = dtype if dtype in FLOATS else "float64"
    wide = computed_as(dtype)
    lengths = None if given.lengths is None else as_integers("lengths", given.lengths)
    operands = Operands._make([*cast_all(wide, *given[:-1]), lengths])
    project = linear if given.lengths is None else padded_linear
    operands = operands._replace(
        gates=project(operands.gates, _weights(w_ih, wide), *cast_all(wide, bias)),
        w_hh=_weights(given.w_hh, wide),
        peephole=peephole_rows(operands.peephole, hidden),
    )
    steps, batch, _ = x.shape
    shapes = [(steps, batch, width), (batch, width), (batch, hidden)][: 3 if cell.kind == "lstm" else 2]
    results = [empty(shape, wide) for shape in shapes]
    record(Recurrence(cell, flag("reverse", reverse), wide), operands, results)
    return tuple(result.astype(dtype) for result in results)


def _weights(w: Tensor, dtype: str) -> Tensor:
    """Narrow floats stay narrow under a float32 layer, since reading them is what a step waits for."""
    return w if w.dtype in FLOATS and computed_as(w.dtype) == dtype else w.astype(dtype)


def _check(cell: Cell, w_ih: Tensor, given: Operands) -> tuple[int, int]:
    """Return the number of units, and the width of h."""
    x, count = given.gates, len(cell.gate_order)
    has_ndim("x", x, 3)
    has_ndim("w_ih", w_ih, 2)
    steps, batch, inputs = x.shape
    rows = int(w_ih.shape[0])
    if rows == 0 or rows % count or w_ih.shape[1] != inputs:
        expected = f"({count} * hidden, {inputs}), with hidden at least 1,"
        raise ValueError(f"w_ih must have shape {expected} for x of shape {x.shape}, not {w_ih.shape}")
    hidden = width = rows // count
    if given.projection is not None:
        has_ndim("projection", given.projection, 2)
        width = max(int(given.projection.shape[0]), 1)
    has_shape("projection", given.projection, (width, hidden))
    has_shape("w_hh", given.w_hh, (rows, width))
    has_shape("b_hh", given.b_hh, (rows,))
    has_shape("h0", given.h0, (batch, width))
    has_shape("c0", given.c0, (batch, hidden))
    has_shape("attention", given.attention, (steps, batch))
    has_shape("lengths", given.lengths, (batch,))
    return hidden, width
