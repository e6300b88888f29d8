"""Recurrent layers over whole sequences: LSTM, GRU and the plain kind."""

from collections.abc import Sequence
from dataclasses import dataclass
from inspect import signature
from typing import Any

from jitkern.generators.recurrent.cells import Cell
from jitkern.graph.basic import computed_as
from jitkern.graph.checks import Count, Flag, Positive, has_ndim, has_shape
from jitkern.graph.constant import result_dtype
from jitkern.graph.function import public
from jitkern.graph.primitive import Primitive
from jitkern.graph.tensor import Tensor, empty, record
from jitkern.primitives.rnn_cell import make_cell, peephole_rows
from jitkern.primitives.rnn_layer import Operands, Recurrence
from jitkern.primitives.shared.indices import as_integers
from jitkern.runtime.views import FLOATS, Array


@dataclass(frozen=True)
class Rnn(Primitive):
    """A layer of `kind` "lstm", "gru" or "rnn". Its kernel takes the arrays that this function takes."""

    kind: str
    inputs: Count
    hidden: Positive
    dtype: str = "float32"
    reverse: Flag = False
    activations: tuple[str, ...] | None = None
    gate_order: str | None = None
    linear_before_reset: bool = True
    update_selects: str = "state"

    def __post_init__(self) -> None:
        super().__post_init__()
        cell = make_cell(
            self.kind, self.activations, self.gate_order, self.linear_before_reset, self.update_selects
        )
        for name, value in vars(cell).items():
            object.__setattr__(self, name, value)

    @property
    def _rows(self) -> int:
        return len(make_cell(self.kind).gate_order) * self.hidden

    def call(self, *tensors: Any, **named: Any) -> Any:
        has_shape("w_ih", tensors[1] if len(tensors) > 1 else named.get("w_ih"), (self._rows, self.inputs))
        function = {"lstm": lstm, "gru": gru, "rnn": rnn}[self.kind]
        options = {name: x for name, x in vars(self).items() if name in signature(function).parameters}
        return function(*tensors, **named, **options)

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
    operands = Operands(x, w_ih, w_hh, bias, h0, lengths, c0, peephole, projection)
    return _layer(make_cell("lstm", activations, gate_order), operands, reverse)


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
    return _layer(cell, Operands(x, w_ih, w_hh, b_ih, h0, lengths, b_hh=b_hh, attention=attention), reverse)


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
    return _layer(make_cell("rnn", activations), Operands(x, w_ih, w_hh, bias, h0, lengths), reverse)


def _layer(cell: Cell, given: Operands, reverse: bool) -> tuple[Tensor, ...]:
    hidden, width = _check(cell, given)
    floats = {name: getattr(given, name) for name in given.differentiable}
    dtype = result_dtype(*floats.values())
    dtype = dtype if dtype in FLOATS else "float64"
    wide = computed_as(dtype)
    for name, x in floats.items():
        # Narrow weights stay narrow under a float32 layer, since reading them is what a step waits for.
        stays = name in ("w_ih", "w_hh") and x.dtype in FLOATS and computed_as(x.dtype) == wide
        floats[name] = x if stays else x.astype(wide)
    lengths = None if given.lengths is None else as_integers("lengths", given.lengths)
    floats["peephole"] = peephole_rows(floats.get("peephole"), hidden)
    steps, batch, _ = given.x.shape
    shapes = [(steps, batch, width), (batch, width), (batch, hidden)][: 1 + len(cell.states)]
    results = [empty(shape, wide) for shape in shapes]
    record(Recurrence(cell, reverse, wide), Operands(**floats, lengths=lengths), results)
    return tuple(result.astype(dtype) for result in results)


def _check(cell: Cell, given: Operands) -> tuple[int, int]:
    """Return the number of units, and the width of h."""
    x, w_ih, count = given.x, given.w_ih, len(cell.gate_order)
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
    has_shape("b_ih" if cell.kind == "gru" else "bias", given.bias, (rows,))
    has_shape("b_hh", given.b_hh, (rows,))
    has_shape("h0", given.h0, (batch, width))
    has_shape("c0", given.c0, (batch, hidden))
    has_shape("attention", given.attention, (steps, batch))
    has_shape("lengths", given.lengths, (batch,))
    return hidden, width
