"""A time step as a list of stages: products with packed weights, and element-wise updates.

Arrays are known by name. A product leaves its "sums". Going forward, updates read the gates' input parts
"gates" and the states "h" and "c", and write "next_h", "next_c" and "y". Training also keeps the "opened"
gates. "inner" is what a second product of a step multiplies, or, in a GRU that resets after its product, the
candidate's recurrent part. A name with "d_" is a gradient.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from jitkern.generators.recurrent.cells import Cell, gru_shares, gru_update, lstm_update
from jitkern.generators.recurrent.product import Product
from jitkern.generators.recurrent.site import Site
from jitkern.vector import Vec


class Update(NamedTuple):
    """Element-wise work on each sequence's `units`."""

    body: Callable[[Site], None]
    units: int


Stage: TypeAlias = Product | Update


def forward_stages(cell: Cell, hidden: int, projected: int | None) -> list[Stage]:
    """Return the stages of a step."""
    if not cell.linear_before_reset:
        # In the order of their columns, since a product's last vector may reach into the next gate's.
        parts = {
            gate: Product("inner" if gate == "c" else "h", "w_hh", hidden, hidden, first_column=at * hidden)
            for at, gate in enumerate(cell.gate_order)
        }
        candidate = parts.pop("c")
        return [*parts.values(), Update(_gru_reset, hidden), candidate, Update(_gru_candidate, hidden)]
    stages: list[Stage] = [
        Product("h", "w_hh", projected or hidden, hidden * len(cell.gate_order)),
        Update({"rnn": _rnn, "gru": _gru, "lstm": _lstm}[cell.kind], hidden),
    ]
    if projected:
        stages += [Product("inner", "projection", hidden, projected), Update(_projected, projected)]
    return stages


def _output(site: Site, h: Vec) -> None:
    site.store("next_h", h)
    site.store("y", h)


def _projected(site: Site) -> None:
    _output(site, site.load("sums"))


def _recurrent_part(site: Site, gate: str) -> Vec:
    total = site.load("sums", gate)
    return total + site.load("b_hh", gate) if site.has("b_hh") else total


def _gate_input(site: Site, gate: str) -> Vec:
    return site.load("gates", gate) + _recurrent_part(site, gate)


def _rnn(site: Site) -> None:
    _output(site, site.activations[0](_gate_input(site, "c")))


def _lstm(site: Site) -> None:
    x = {gate: _gate_input(site, gate) for gate in "ifco"}
    h, c, gates = lstm_update(site.activations, x, site.load("c"), site.peephole())
    if site.has("inner"):
        site.store("inner", h)
    else:
        _output(site, h)
    site.store("next_c", c)
    site.store_gates("opened", gates)


def _gru_gates(site: Site) -> dict[str, Vec]:
    gates = {gate: site.activations[0](_gate_input(site, gate)) for gate in "ru"}
    site.store_gates("opened", gates)
    return gates


def _gru_finish(site: Site, update: Vec, x: Vec) -> None:
    candidate = site.activations[1](x)
    _output(site, gru_update(site.cell, update, candidate, site.load("h"), site.attention()))
    site.store("opened", candidate, "c")


def _gru(site: Site) -> None:
    gates, recurrent = _gru_gates(site), _recurrent_part(site, "c")
    site.store("inner", recurrent)
    _gru_finish(site, gates["u"], site.load("gates", "c") + gates["r"] * recurrent)


def _gru_reset(site: Site) -> None:
    site.store("inner", _gru_gates(site)["r"] * site.load("h"))


def _gru_candidate(site: Site) -> None:
    _gru_finish(site, site.load("opened", "u"), _gate_input(site, "c"))


def backward_stages(cell: Cell, hidden: int, projected: int | None) -> list[Stage]:
    """Return the stages that take "d_h" and "d_c" from after a step to before it, and write "d_gates"."""
    width, depth = projected or hidden, hidden * len(cell.gate_order)
    stages: list[Stage] = [
        Update({"rnn": _rnn_back, "gru": _gru_back, "lstm": _lstm_back}[cell.kind], hidden)
    ]
    if projected:
        stages = [Update(_keep_d_output, width), Product("d_output", "projection", width, hidden), *stages]
    if cell.kind != "gru":
        return [*stages, Product("d_gates", "w_hh", depth, width), Update(_set_d_h, width)]
    if cell.linear_before_reset:
        return [*stages, Product("d_recurrent", "w_hh", depth, width), Update(_add_to_d_h, width)]
    for gate in "cru":
        stages.append(Product("d_gates", "w_hh", hidden, width, cell.gate_order.index(gate) * hidden))
        stages.append(Update(_gru_reset_back if gate == "c" else _add_to_d_h, width))
    return stages


def _d_output(site: Site) -> Vec:
    return site.load("d_h") + site.load("d_y") if site.has("d_y") else site.load("d_h")


def _keep_d_output(site: Site) -> None:
    site.store("d_output", _d_output(site))


def _set_d_h(site: Site) -> None:
    site.store("d_h", site.load("sums"))


def _add_to_d_h(site: Site) -> None:
    site.store("d_h", site.load("d_h") + site.load("sums"))


def _rnn_back(site: Site) -> None:
    site.store("d_gates", site.pull_backs[0](site.load("next_h"), _d_output(site)))


def _lstm_back(site: Site) -> None:
    gate, candidate, squash = site.pull_backs
    d_h = site.load("sums") if site.has("d_output") else _d_output(site)
    i, f, g, o = (site.load("opened", name) for name in "ifco")
    shown, peephole = site.activations[2](site.load("next_c")), site.peephole()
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


def _gru_reset_back(site: Site) -> None:
    reset, d_inner = site.load("opened", "r"), site.load("sums")
    site.store("d_gates", site.pull_backs[0](reset, d_inner * site.load("h")), "r")
    site.store("d_h", site.load("d_h") + d_inner * reset)
