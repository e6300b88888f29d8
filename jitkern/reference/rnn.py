"""Recurrent layers in plain NumPy, and their gradients through time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "identity": lambda x: x,
}
# Each derivative, as a function of the activation's result.
SLOPES: dict[str, Callable[[Array], Array]] = {
    "sigmoid": lambda y: y * (1 - y),
    "tanh": lambda y: 1 - y * y,
    "relu": lambda y: y > 0,
    "identity": np.ones_like,
}


class Layer(NamedTuple):
    """The settings and arrays of a layer. An LSTM's gates are named i, f, c, o, and a GRU's r, u, c."""

    activations: Sequence[str]
    gate_order: str
    linear_before_reset: bool
    update_selects: str
    x: Array
    w_ih: Array
    w_hh: Array
    bias: Array | None
    b_hh: Array | None
    peephole: Array | None
    projection: Array | None
    h0: Array | None
    c0: Array | None
    lengths: Array | None
    attention: Array | None

    def split(self, array: Array, axis: int = -1) -> dict[str, Array]:
        """Return each gate's part of an array."""
        return dict(zip(self.gate_order, np.split(array, len(self.gate_order), axis), strict=True))


# A step's pull-back takes the gradients of the new h and c. It returns those of the step's gates, h, c and
# attention, and adds those of the layer's weights to the dictionary.
PullBack = Callable[[Array, Array, dict[str, Any]], tuple[Array, Array, Array, Any]]


def _rnn_step(layer: Layer, gates: Array, h: Array, c: Array, _: Array) -> tuple[Array, Array, PullBack]:
    new = ACTIVATIONS[layer.activations[0]](gates + h @ layer.w_hh.T)

    def pull_back(dh: Array, dc: Array, totals: dict[str, Any]) -> tuple[Array, Array, Array, Any]:
        d_gates = dh * SLOPES[layer.activations[0]](new)
        totals["w_hh"] += d_gates.T @ h
        return d_gates, d_gates @ layer.w_hh, dc, 0

    return new, c, pull_back


def _lstm_step(layer: Layer, gates: Array, h: Array, c: Array, _: Array) -> tuple[Array, Array, PullBack]:
    gate, candidate, squash = (ACTIVATIONS[name] for name in layer.activations)
    x = layer.split(gates + h @ layer.w_hh.T)

    def peek(row: int, state: Array) -> Any:
        return 0 if layer.peephole is None else layer.peephole[row] * state

    i, f, g = gate(x["i"] + peek(0, c)), gate(x["f"] + peek(1, c)), candidate(x["c"])
    new = f * c + i * g
    o, shown = gate(x["o"] + peek(2, new)), squash(new)

    def pull_back(dh: Array, dc: Array, totals: dict[str, Any]) -> tuple[Array, Array, Array, Any]:
        gate, candidate, squash = (SLOPES[name] for name in layer.activations)
        if layer.projection is not None:
            totals["projection"] += dh.T @ (o * shown)
            dh = dh @ layer.projection
        d = {"o": dh * shown * gate(o)}
        dc = dc + dh * o * squash(shown) + peek(2, d["o"])
        d |= {"i": dc * g * gate(i), "f": dc * c * gate(f), "c": dc * i * candidate(g)}
        d_gates = np.hstack([d[name] for name in layer.gate_order])
        totals["w_hh"] += d_gates.T @ h
        totals["peephole"] += np.sum([d["i"] * c, d["f"] * c, d["o"] * new], axis=1)
        return d_gates, d_gates @ layer.w_hh, dc * f + peek(0, d["i"]) + peek(1, d["f"]), 0

    return o * shown if layer.projection is None else (o * shown) @ layer.projection.T, new, pull_back


def _gru_step(layer: Layer, gates: Array, h: Array, c: Array, score: Array) -> tuple[Array, Array, PullBack]:
    gate, candidate = (ACTIVATIONS[name] for name in layer.activations)
    x, w = layer.split(gates), layer.split(layer.w_hh, 0)
    bias = layer.split(np.zeros_like(gates) if layer.b_hh is None else layer.b_hh)
    r, u = (gate(x[name] + h @ w[name].T + bias[name]) for name in "ru")
    source = h if layer.linear_before_reset else r * h
    product = source @ w["c"].T + bias["c"]
    g = candidate(x["c"] + (r * product if layer.linear_before_reset else product))
    sign = 1 if layer.update_selects == "state" else -1
    update = u * (1 - score)
    keep, take = (update, 1 - update)[::sign]

    def pull_back(dh: Array, dc: Array, totals: dict[str, Any]) -> tuple[Array, Array, Array, Any]:
        gate, candidate = (SLOPES[name] for name in layer.activations)
        d_update = sign * dh * (h - g)
        d = {"c": dh * take * candidate(g), "u": d_update * (1 - score) * gate(u)}
        d_product = d["c"] * r if layer.linear_before_reset else d["c"]
        d_source = d_product @ w["c"]
        d["r"] = (d["c"] * product if layer.linear_before_reset else d_source * h) * gate(r)
        parts = {"r": (d["r"], h), "u": (d["u"], h), "c": (d_product, source)}
        totals["w_hh"] += np.vstack([parts[name][0].T @ parts[name][1] for name in layer.gate_order])
        totals["b_hh"] += np.hstack([parts[name][0].sum(0) for name in layer.gate_order])
        d_source = d_source if layer.linear_before_reset else d_source * r
        dh = dh * keep + d_source + d["r"] @ w["r"] + d["u"] @ w["u"]
        return np.hstack([d[name] for name in layer.gate_order]), dh, dc, -np.sum(d_update * u, axis=1)

    return keep * h + take * g, c, pull_back


def check_lengths(lengths: Array, steps: int) -> None:
    """Raise the error for the first length that a sequence of `steps` cannot have."""
    for position in np.flatnonzero((lengths < 0) | (lengths > steps))[:1]:
        raise ValueError(f"lengths[{position}] must be between 0 and {steps}, not {lengths[position]}")


def run(layer: Layer, reverse: bool) -> tuple[Array, Array, Array, Callable[..., dict[str, Any]]]:
    """Return y, the last h and c, and a function from their gradients to those of the inputs, by name."""
    gates = layer.x @ layer.w_ih.T + (0 if layer.bias is None else layer.bias)
    h0, c0, lengths, attention = layer.h0, layer.c0, layer.lengths, layer.attention
    steps, batch, columns = gates.shape
    step = {1: _rnn_step, 3: _gru_step, 4: _lstm_step}[len(layer.gate_order)]
    lengths = np.full(batch, steps) if lengths is None else lengths
    check_lengths(lengths, steps)
    scores = np.zeros((steps, batch), gates.dtype) if attention is None else attention
    h = np.zeros((batch, layer.w_hh.shape[1]), gates.dtype) if h0 is None else h0.copy()
    c = np.zeros((batch, columns // len(layer.gate_order)), gates.dtype) if c0 is None else c0.copy()
    y = np.zeros((steps, *h.shape), gates.dtype)
    tape = []
    for t in reversed(range(steps)) if reverse else range(steps):
        rows = t < lengths
        h[rows], c[rows], back = step(layer, gates[t, rows], h[rows], c[rows], scores[t, rows, None])
        y[t, rows] = h[rows]
        tape.append((t, rows, back))

    def pull_back(dy: Array, dh: Array, dc: Array) -> dict[str, Any]:
        totals: dict[str, Any] = dict.fromkeys(("w_hh", "b_hh", "peephole", "projection"), 0)
        d_gates, d_scores, dh, dc = np.zeros_like(gates), np.zeros_like(scores), dh.copy(), dc.copy()
        for t, rows, back in reversed(tape):
            d_gates[t, rows], dh[rows], dc[rows], d_scores[t, rows] = back(
                dh[rows] + dy[t, rows], dc[rows], totals
            )
        used = d_gates.any(-1)  # not the padding, which may hold anything
        totals |= {"w_ih": d_gates[used].T @ layer.x[used], "bias": d_gates.sum((0, 1))}
        return totals | {"x": d_gates @ layer.w_ih, "h0": dh, "c0": dc, "attention": d_scores}

    return y, h, c, pull_back
