"""Recurrent cells and whole sequences."""

from collections.abc import Callable
from typing import Any

import numpy as np

import jitkern as jk
from benchmarks import peers
from benchmarks.case import Array, Call, Case, Data, Draw, Entry, Shape, Work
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


def _in_torch(kind: str, state: Array) -> Callable[[Any], Callable[..., Any]]:
    """PyTorch's layer, as a function of x and the weights that returns y."""

    def make(torch: Any) -> Callable[..., Any]:
        layer = getattr(torch, kind.replace("rnn", "rnn_tanh"))
        first = peers.tensors([state, state] if kind == "lstm" else state)
        # Has biases, one layer, no dropout, whether it trains, one direction, steps first.
        return lambda x, *w: layer(x, first, w, True, 1, 0.0, x.requires_grad, False, False)[0]

    return make


def _arrays(data: Data, kind: str, shape: Shape, hidden: int) -> list[Array]:
    """x, w_ih, w_hh, the bias, and zeros for the second bias."""
    rows = len(KINDS[kind][1]) * hidden
    x, w_ih = data.normal(*shape), data.weight(rows, shape[2])
    w_hh = data.normal(rows, hidden, scale=0.5 / hidden**0.5)
    return [x, w_ih, w_hh, data.normal(rows, scale=0.1), data.zeros(rows)]


def sequence(data: Data, kind: str, shape: Shape, hidden: int, option: str = "") -> Work:
    """A layer over a (steps, batch, inputs) sequence. Its weights are constants, unless they are "plain"."""
    (operator, order), (steps, batch, inputs) = KINDS[kind], shape
    x, w_ih, w_hh, bias, no_bias = arrays = _arrays(data, kind, shape, hidden)
    lengths = data.rng.integers(steps // 2 + 1, steps + 1, batch, np.int32)
    peephole = data.normal(3, hidden, scale=0.1) if option == "peephole" else data.zeros(3, hidden)
    # Each option's keywords, and its ONNX attribute and further inputs.
    options, attribute, more = {
        "reverse": ({"reverse": True}, 'direction="reverse", ', ""),
        "lengths": ({"lengths": lengths}, "", ", lengths"),
        "peephole": ({"peephole": peephole}, "", ", , , , p"),
        "reset_first": ({"linear_before_reset": False}, "", ""),
    }.get(option, ({}, "", ""))
    rivals = [] if options else [peers.torch(_in_torch(kind, data.zeros(1, batch, hidden)), *arrays)]
    if data.dtype == np.float32 and option != "plain":  # these peers pack their weights beforehand
        operator = "GRU<" if option == "reset_first" else operator
        rivals += onnx(
            f"y = {operator}{attribute}hidden_size={hidden}>(x, w, r, b{more})",
            {"x": x},
            w=regate(w_ih, order)[None],
            r=regate(w_hh, order)[None],
            b=np.concatenate([regate(bias, order), no_bias])[None],
            lengths=lengths,
            p=peephole[[0, 2, 1]].reshape(1, -1),
        )[: 1 if option == "peephole" else 2]  # OpenVINO leaves peepholes out
    wrap = np.asarray if option == "plain" else jk.constant
    return Work(
        lambda: Call(getattr(jk, kind), x, wrap(w_ih), wrap(w_hh), wrap(bias), **options),
        rivals,
        flops=2 * (lengths.sum() if option == "lengths" else steps * batch) * len(bias) * (inputs + hidden),
    )


def projected(data: Data, shape: Shape, hidden: int, size: int) -> Work:
    """An LSTM whose h is projected to `size`."""
    x, w_ih, _, bias, no_bias = _arrays(data, "lstm", shape, hidden)
    w_hh, projection = data.weight(4 * hidden, size), data.weight(size, hidden)
    states = [data.zeros(1, shape[1], width) for width in (size, hidden)]
    weights, settings = [w_ih, w_hh, bias, no_bias, projection], (True, 1, 0.0, False, False, False)
    return Work(
        lambda: Call(jk.lstm, x, *map(jk.constant, weights[:3]), projection=jk.constant(projection)),
        [peers.torch("lstm", x, states, weights, *settings)],
        flops=2 * shape[0] * shape[1] * (w_ih.size + w_hh.size + projection.size),
    )


def gradient(data: Data, kind: str, shape: Shape, hidden: int) -> Work:
    """The gradients of x and all the weights, with the forward pass."""
    arrays, weights = _arrays(data, kind, shape, hidden), data.normal(*shape[:2], hidden)
    ours = jk.grad(lambda arrays, weights: (getattr(jk, kind)(*arrays)[0] * weights).sum())

    def in_torch() -> Call:
        torch, incoming = peers.load_torch(), peers.tensors(weights)
        layer = _in_torch(kind, data.zeros(1, shape[1], hidden))(torch)
        leaves = [x.requires_grad_() for x in peers.tensors(arrays)]
        return Call(torch.enable_grad()(lambda: torch.autograd.grad(layer(*leaves), leaves, incoming)))

    flops = 6 * shape[0] * shape[1] * (arrays[1].size + arrays[2].size)
    return Work(lambda: Call(ours, arrays[:4], weights), [Entry("torch", in_torch)], flops)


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
    *(Case(sequence, "lstm", (steps, 1, 128), 400, option="plain") for steps in (1, 3)),
    Case(sequence, "rnn", (100, 1, 32), 64),
]


def draw(draw: Draw) -> Case:
    """A layer of any kind with one of its options, its gradient, or a cell."""
    shape = draw.size(1, 100), draw.pick(1, draw.size(2, 48)), draw.size(3, 300)
    kind, hidden = draw.pick(*KINDS), draw.size(5, 400)
    own = {"lstm": ["peephole"], "gru": ["reset_first"], "rnn": []}[kind]
    return draw.pick(
        *[Case(sequence, kind, shape, hidden, option=draw.pick("", "plain", "reverse", "lengths", *own))] * 5,
        Case(gradient, kind, shape, hidden),
        Case(projected, shape, hidden, hidden // 2),
        draw.pick(Case(lstm_cell, shape[1], hidden), Case(gru_cell, hidden)),
    )
