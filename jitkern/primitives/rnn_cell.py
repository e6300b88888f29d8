"""Single steps of the recurrent cells, and the checks of the options that they share with whole layers."""

from collections.abc import Callable, Sequence
from typing import Any

from jitkern.generators.recurrent.cells import Cell, gru_update, lstm_update
from jitkern.graph.basic import computed_as, float_dtype
from jitkern.graph.checks import choice, flag, has_shape
from jitkern.graph.function import public
from jitkern.graph.tensor import Tensor
from jitkern.primitives.activations import relu, sigmoid
from jitkern.primitives.eltwise import tanh

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": sigmoid,
    "tanh": tanh,
    "relu": relu,
    "identity": lambda x: x,
}
# Each kind's gates in PyTorch's order, and its usual activations.
DEFAULTS = {
    "lstm": ("ifco", ("sigmoid", "tanh", "tanh")),
    "gru": ("ruc", ("sigmoid", "tanh")),
    "rnn": ("c", ("tanh",)),
}
_OTHER_LETTERS = str.maketrans("gnhz", "cccu")  # as PyTorch and ONNX name the candidate and the update gate


def make_cell(
    kind: str,
    activations: Any = None,
    gate_order: Any = None,
    linear_before_reset: Any = True,
    update_selects: Any = "state",
) -> Cell:
    """Check the options of a cell. None stands for the usual ones."""
    gates, usual = DEFAULTS[choice("kind", kind, tuple(DEFAULTS))]
    order = gates if gate_order is None else gate_order
    if not isinstance(order, str) or sorted(order.translate(_OTHER_LETTERS)) != sorted(gates):
        raise ValueError(f"gate_order must be an order of the letters {gates!r}, not {gate_order!r}")
    names = usual if activations is None else (activations,) if isinstance(activations, str) else activations
    if not isinstance(names, tuple | list) or len(names) != len(usual):
        raise ValueError(f"activations must be {len(usual)} names, such as {usual}, not {activations!r}")
    return Cell(
        order.translate(_OTHER_LETTERS),
        tuple(choice("activations", name, tuple(_ACTIVATIONS)) for name in names),
        flag("linear_before_reset", linear_before_reset),
        choice("update_selects", update_selects, ("state", "candidate")),
    )


def peephole_rows(peephole: Tensor | None, hidden: int) -> Tensor | None:
    """Return peephole weights, which may come as one row, as (3, hidden)."""
    if peephole is not None and peephole.shape not in ((3, hidden), (3 * hidden,)):
        raise ValueError(f"peephole must have shape {(3, hidden)} or {(3 * hidden,)}, not {peephole.shape}")
    return None if peephole is None else peephole.reshape((3, hidden))


def _cast_all(dtype: str, *tensors: Tensor | None) -> list[Any]:
    """Convert those tensors that are given."""
    return [None if x is None else x.astype(dtype) for x in tensors]


def _split(cell: Cell, gates: Tensor, dtype: str) -> dict[str, Tensor]:
    count = len(cell.gate_order)
    if gates.ndim == 0 or gates.shape[-1] % count:
        raise ValueError(f"gates must have shape (..., {count} * hidden), not {gates.shape}")
    hidden = int(gates.shape[-1]) // count
    return {
        name: gates.narrow(-1, index * hidden, hidden).astype(computed_as(dtype))
        for index, name in enumerate(cell.gate_order)
    }


@public(static=["activations", "gate_order"], out=False)
def lstm_cell(
    gates: Tensor,
    c: Tensor | None = None,
    *,
    peephole: Tensor | None = None,
    activations: Sequence[str] = ("sigmoid", "tanh", "tanh"),
    gate_order: str = "ifco",
) -> tuple[Tensor, Tensor]:
    """Return the new `(h, c)` of an LSTM, from its `gates` (..., 4 * hidden) before their activations.

    `c` is the previous cell state, if there is one. The options are those of `lstm`.
    """
    cell, dtype = make_cell("lstm", activations, gate_order), float_dtype(gates, c, peephole)
    x = _split(cell, gates, dtype)
    has_shape("c", c, x["c"].shape)
    hidden = int(x["c"].shape[-1])
    c, weights = _cast_all(computed_as(dtype), c, peephole_rows(peephole, hidden))
    rows = None if weights is None else [weights.narrow(0, row, 1).reshape((hidden,)) for row in range(3)]
    h, new, _ = lstm_update([_ACTIVATIONS[name] for name in cell.activations], x, c, rows)
    return h.astype(dtype), new.astype(dtype)


@public(static=["activations", "gate_order", "update_selects", "reset_only"])
def gru_cell(
    gates: Tensor,
    h: Tensor | None = None,
    recurrent: Tensor | None = None,
    *,
    attention: Tensor | None = None,
    activations: Sequence[str] = ("sigmoid", "tanh"),
    gate_order: str = "ruc",
    update_selects: str = "state",
    reset_only: bool = False,
) -> Tensor:
    """Return the new `h` of a GRU, from its `gates` (..., 3 * hidden) before their activations.

    `h` is the previous state, if there is one. `recurrent` is `h @ w_hh.T + b_hh`, which is added to `gates`,
    the candidate's part times the reset gate. A GRU that resets before its product leaves `recurrent` out,
    and takes two calls: `reset_only` returns the reset gate times `h`, whose product completes the gates.
    `attention` has one score for each row. The other options are those of `gru`.
    """
    cell = make_cell("gru", activations, gate_order, update_selects=update_selects)
    gate, candidate = (_ACTIVATIONS[name] for name in cell.activations)
    dtype = float_dtype(gates, h, recurrent, attention)
    x = _split(cell, gates, dtype)
    has_shape("h", h, x["c"].shape)
    has_shape("recurrent", recurrent, gates.shape)
    has_shape("attention", attention, gates.shape[:-1])
    h, scores = _cast_all(computed_as(dtype), h, attention)
    if recurrent is not None:
        parts = _split(cell, recurrent, dtype)
        x |= {name: x[name] + parts[name] for name in "ru"}
        x["c"] = x["c"] + gate(x["r"]) * parts["c"]
    if flag("reset_only", reset_only):
        if h is None:
            raise ValueError("reset_only needs h, not None")
        reset: Tensor = gate(x["r"]) * h
        return reset.astype(dtype)
    scores = None if scores is None else scores.reshape((*scores.shape, 1))
    new: Tensor = gru_update(cell, gate(x["u"]), candidate(x["c"]), h, scores)
    return new.astype(dtype)
