"""Recurrent cells and whole sequences, with constant weights."""

from collections.abc import Callable
from typing import Any

import numpy as np

import jitkern as jk
from benchmarks import peers
from benchmarks.case import Array, Call, Case, Data, Draw, Shape, Work
from benchmarks.peers import native
from benchmarks.peers.graphs import onnx

# kind: ONNX operator and attributes, and PyTorch's gates in ONNX's order
KINDS = {
    "lstm": ("LSTM<", [0, 3, 1, 2]),
    "gru": ("GRU<linear_before_reset=1, ", [1, 0, 2]),
    "rnn": ("RNN<", [0]),
}


def regate(array: Array, order: list[int]) -> Array:
    """Reorder the gates that are stacked along the first axis."""
    gates = np.split(array, len(order))
    return np.concatenate([gates[index] for index in order])


def sequence(data: Data, kind: str, shape: Shape, hidden: int) -> Work:
    """A layer over a (steps, batch, inputs) sequence."""
    operator, order = KINDS[kind]
    steps, batch, inputs = shape
    rows = len(order) * hidden
    x, w_ih, w_hh = (
        data.normal(*shape),
        data.weight(rows, inputs),
        data.normal(rows, hidden, scale=0.5 / hidden**0.5),
    )
    bias, no_bias, state = data.normal(rows, scale=0.1), data.zeros(rows), data.zeros(1, batch, hidden)
    # Has biases, one layer, no dropout, not training, one direction, steps first.
    settings = (True, 1, 0.0, False, False, False)
    states = [state, state] if kind == "lstm" else state
    weights = [w_ih, w_hh, bias, no_bias]
    rivals = [peers.torch(kind.replace("rnn", "rnn_tanh"), x, states, weights, *settings)]
    if data.dtype == np.float32:
        rivals += onnx(
            f"y = {operator}hidden_size={hidden}>(x, w, r, b)",
            {"x": x},
            w=regate(w_ih, order)[None],
            r=regate(w_hh, order)[None],
            b=np.concatenate([regate(bias, order), no_bias])[None],
        )
    return Work(
        lambda: Call(getattr(jk, kind), x, jk.constant(w_ih), jk.constant(w_hh), jk.constant(bias)),
        rivals,
        flops=2 * steps * batch * rows * (inputs + hidden),
    )


def _lstm_step(torch: Any) -> Callable[..., Any]:
    def step(gates: Any, c: Any) -> Any:
        i, f, g, o = gates.chunk(4, 1)
        c = torch.addcmul(f.sigmoid() * c, i.sigmoid(), g.tanh())
        return o.sigmoid() * c.tanh(), c

    return step


def lstm_cell(data: Data, batch: int, hidden: int) -> Work:
    """The gates of one step."""
    gates, c = data.normal(batch, 4 * hidden), data.normal(batch, hidden)
    nodes = """i, f, g, o = Split<axis=1, num_outputs=4>(gates)
        si = Sigmoid(i) sf = Sigmoid(f) so = Sigmoid(o) tg = Tanh(g)
        new = Mul(si, tg) old = Mul(sf, c) cell = Add(new, old) tc = Tanh(cell) y = Mul(so, tc)"""
    rivals = [peers.torch(_lstm_step, gates, c), *onnx(nodes, {"gates": gates, "c": c})]
    if batch == 1:
        rivals.append(native.paddle_cell("LSTMCtHt", regate(gates[0], [2, 0, 1, 3]), c))
    return Work(lambda: Call(jk.lstm_cell, gates, c), rivals, read=5 * c.nbytes, written=2 * c.nbytes)


def gru_cell(data: Data, hidden: int) -> Work:
    """The last part of one step, in Paddle's convention."""
    gates, h = data.normal(3 * hidden), data.normal(hidden)
    return Work(
        lambda: Call(jk.gru_cell, gates, h, gate_order="urc", update_selects="candidate"),
        [native.paddle_cell("GRUHtPart2", gates, h)],
        read=3 * h.nbytes,
        written=h.nbytes,
    )


NAMED = [
    *(Case(gru_cell, hidden) for hidden in (64, 250)),
    *(Case(lstm_cell, batch, hidden) for batch, hidden in ((1, 64), (1, 250), (32, 256))),
    *(
        Case(sequence, kind, shape, hidden)
        for kind in ("lstm", "gru")
        for shape, hidden in (
            ((100, 1, 16), 16),
            ((100, 1, 32), 50),
            ((50, 1, 128), 256),
            ((30, 16, 128), 128),
        )
    ),
    Case(sequence, "lstm", (20, 64, 512), 512),
    Case(sequence, "rnn", (100, 1, 32), 64),
]


def draw(draw: Draw) -> Case:
    """A layer of any kind."""
    shape = draw.size(2, 100), draw.pick(1, draw.size(2, 48)), draw.size(3, 300)
    return Case(sequence, draw.pick(*KINDS), shape, draw.size(5, 400))
