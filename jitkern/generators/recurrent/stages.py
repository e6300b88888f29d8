"""A time step as a list of stages: each a product with packed weights, and element-wise work on its sums.

Arrays are known by name. Going forward: the gates' input parts "gates", the states "h" and "c", and "y".
Training also keeps the "opened" gates. "inner" is what a second product of a step multiplies, or, in a GRU
that resets after its product, the candidate's recurrent part. A name with "d_" is a gradient.
"""

from collections.abc import Callable
from dataclasses import dataclass

from jitkern.generators.recurrent.cells import Cell, gru_shares, gru_update, lstm_update
from jitkern.generators.recurrent.site import Site
from jitkern.vector import Vec


@dataclass(frozen=True)
class Product:
    """`depth` elements of an array's row, from gate `start` on, times weights: a sum a part and unit."""

    source: str
    depth: int
    weights: str
    parts: tuple[int, ...] = (0,)  # which blocks of the weights' rows
    start: int = 0


@dataclass(frozen=True)
class Stage:
    """`body` gets a site and the product's sums. A sequence that has ended `carries` and `clears` instead."""

    body: Callable[..., None]
    units: int
    product: Product | None = None
    carries: tuple[str, ...] = ()
    clears: tuple[str, ...] = ()


def forward_stages(cell: Cell, hidden: int, projected: int | None) -> tuple[Stage, ...]:
    """Return the stages of a step."""

    def product(source: str, gates: str) -> Product:
        return Product(source, projected or hidden, "w_hh", tuple(map(cell.gate_order.index, gates)))

    if cell.kind == "rnn":
        return (Stage(_rnn, hidden, product("h", "c"), ("h",), ("y",)),)
    if cell.kind == "gru" and cell.linear_before_reset:
        return (Stage(_gru, hidden, product("h", "ruc"), ("h",), ("y",)),)
    if cell.kind == "gru":
        return (
            Stage(_gru_reset, hidden, product("h", "ru"), clears=("inner",)),
            Stage(_gru_candidate, hidden, product("inner", "c"), ("h",), ("y",)),
        )
    if projected is None:
        return (Stage(_lstm, hidden, product("h", "ifco"), ("h", "c"), ("y",)),)
    return (
        Stage(_lstm, hidden, product("h", "ifco"), ("c",), ("inner",)),
        Stage(_output, projected, Product("inner", hidden, "projection"), ("h",), ("y",)),
    )


def _output(site: Site, h: Vec) -> None:
    site.store("h", h)
    site.store("y", h)


def _rnn(site: Site, total: Vec) -> None:
    _output(site, site.activations[0](site.load("gates") + total))


def _lstm(site: Site, *sums: Vec) -> None:
    x = {gate: site.load("gates", gate) + total for gate, total in zip("ifco", sums, strict=True)}
    h, c, gates = lstm_update(site.activations, x, site.load("c"), site.peephole())
    if site.has("inner"):
        site.store("inner", h)
    else:
        _output(site, h)
    site.store("c", c)
    site.store_gates("opened", gates)


def _gru_input(site: Site, gate: str) -> Vec:
    x = site.load("gates", gate)
    return x + site.load("b_hh", gate) if site.has("b_hh") else x


def _gru_gates(site: Site, reset: Vec, update: Vec) -> tuple[Vec, Vec]:
    gate = site.activations[0]
    reset, update = gate(_gru_input(site, "r") + reset), gate(_gru_input(site, "u") + update)
    site.store_gates("opened", {"r": reset, "u": update})
    return reset, update


def _gru_finish(site: Site, update: Vec, x: Vec) -> None:
    candidate = site.activations[1](x)
    _output(site, gru_update(site.cell, update, candidate, site.load("h"), site.attention()))
    site.store("opened", candidate, "c")


def _gru(site: Site, reset: Vec, update: Vec, recurrent: Vec) -> None:
    reset, update = _gru_gates(site, reset, update)
    if site.has("b_hh"):
        recurrent = recurrent + site.load("b_hh", "c")
    site.store("inner", recurrent)
    _gru_finish(site, update, site.load("gates", "c") + reset * recurrent)


def _gru_reset(site: Site, reset: Vec, update: Vec) -> None:
    site.store("inner", _gru_gates(site, reset, update)[0] * site.load("h"))


def _gru_candidate(site: Site, total: Vec) -> None:
    _gru_finish(site, site.load("opened", "u"), _gru_input(site, "c") + total)


def backward_stages(cell: Cell, hidden: int, projected: int | None) -> tuple[Stage, ...]:
    """Return the stages that take "d_h" and "d_c" from after a step to before it, and write "d_gates"."""
    width, depth = projected or hidden, hidden * len(cell.gate_order)
    through_w_hh = Stage(_set_d_h, width, Product("d_gates", depth, "w_hh"))

    def one_gate(gate: str) -> Product:
        return Product("d_gates", hidden, "w_hh", start=cell.gate_order.index(gate))

    if cell.kind == "rnn":
        return Stage(_rnn_back, hidden, clears=("d_gates",)), through_w_hh
    if cell.kind == "gru":
        first = Stage(_gru_back, hidden, clears=("d_gates", "d_recurrent", "d_attention"))
        if cell.linear_before_reset:
            return first, Stage(_add_to_d_h, hidden, Product("d_recurrent", depth, "w_hh"))
        gates = (Stage(_add_to_d_h, hidden, one_gate(gate)) for gate in "ru")
        return first, Stage(_gru_reset_back, hidden, one_gate("c")), *gates
    if projected is None:
        return Stage(_lstm_back, hidden, clears=("d_gates",)), through_w_hh
    return (
        Stage(_keep_d_output, width, clears=("d_output",)),
        Stage(_lstm_back, hidden, Product("d_output", width, "projection"), clears=("d_gates",)),
        through_w_hh,
    )


def _d_output(site: Site) -> Vec:
    return site.load("d_h") + site.load("d_y") if site.has("d_y") else site.load("d_h")


def _keep_d_output(site: Site) -> None:
    site.store("d_output", _d_output(site))


def _set_d_h(site: Site, total: Vec) -> None:
    site.store("d_h", total)


def _add_to_d_h(site: Site, total: Vec) -> None:
    site.store("d_h", site.load("d_h") + total)


def _rnn_back(site: Site) -> None:
    site.store("d_gates", site.pull_backs[0](site.load("h", after=True), _d_output(site)))


def _lstm_back(site: Site, projected_back: Vec | None = None) -> None:
    gate, candidate, squash = site.pull_backs
    d_h = _d_output(site) if projected_back is None else projected_back
    i, f, g, o = (site.load("opened", name) for name in "ifco")
    shown, peephole = site.activations[2](site.load("c", after=True)), site.peephole()
    d = {"o": gate(o, d_h * shown)}
    d_c = site.load("d_c") + squash(shown, d_h * o)
    if peephole:
        d_c = d_c + d["o"] * peephole[2]
    d |= {"i": gate(i, d_c * g), "f": gate(f, d_c * site.load("c")), "c": candidate(g, d_c * i)}
    site.store_gates("d_gates", d)
    site.store("d_c", d_c * f + d["i"] * peephole[0] + d["f"] * peephole[1] if peephole else d_c * f)


def _gru_back(site: Site) -> None:
    gate, candidate = site.pull_backs
    d_h, h, attention = _d_output(site), site.load("h"), site.attention()
    r, u, g = (site.load("opened", name) for name in "ruc")
    keep, take = gru_shares(site.cell, u, attention)
    d_update = d_h * (h - g if site.cell.update_selects == "state" else g - h)
    if attention is not None:
        site.store("d_attention", -(d_update * u))
        d_update = d_update * (1.0 - attention)
    d = {"u": gate(u, d_update), "c": candidate(g, d_h * take)}
    if site.cell.linear_before_reset:
        d["r"] = gate(r, d["c"] * site.load("inner"))
        site.store_gates("d_recurrent", d | {"c": d["c"] * r})
    site.store_gates("d_gates", d)
    site.store("d_h", d_h * keep)


def _gru_reset_back(site: Site, d_inner: Vec) -> None:
    reset = site.load("opened", "r")
    site.store("d_gates", site.pull_backs[0](reset, d_inner * site.load("h")), "r")
    _add_to_d_h(site, d_inner * reset)
