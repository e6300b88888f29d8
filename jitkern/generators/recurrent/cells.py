"""The arithmetic of the cells. It uses only operators, so it runs on vectors and on tensors alike."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Activations = Sequence[Callable[[Any], Any]]


@dataclass(frozen=True)
class Cell:
    """What shapes a cell's arithmetic.

    `gate_order` names the gates as the weights stack them: an LSTM's i, f, c, o, a GRU's r, u, c, or a
    plain layer's only one, c. `activations` are for the gates, the candidate and an LSTM's cell state.
    """

    gate_order: str
    activations: tuple[str, ...]
    linear_before_reset: bool = True
    update_selects: str = "state"

    @property
    def kind(self) -> str:
        """Such as "lstm"."""
        return {1: "rnn", 3: "gru", 4: "lstm"}[len(self.gate_order)]

    @property
    def states(self) -> str:
        """The letters of what goes from step to step."""
        return "hc" if self.kind == "lstm" else "h"


def lstm_update(
    activations: Activations, x: Mapping[str, Any], c: Any | None, peephole: Sequence[Any] | None
) -> tuple[Any, Any, dict[str, Any]]:
    """Return the new h and c, and the activated gates. Without `c`, the forget gate has nothing to do."""
    gate, candidate, squash = activations

    def open_gate(name: str, state: Any | None) -> Any:
        if peephole is None or state is None:
            return gate(x[name])
        return gate(x[name] + peephole["ifo".index(name)] * state)

    gates = {"i": open_gate("i", c), "c": candidate(x["c"]), "f": open_gate("f", c)}
    new = gates["i"] * gates["c"] if c is None else gates["f"] * c + gates["i"] * gates["c"]
    gates["o"] = open_gate("o", new)
    return gates["o"] * squash(new), new, gates


def gru_shares(cell: Cell, update: Any, attention: Any | None) -> tuple[Any, Any]:
    """Return the weights of the old state and of the candidate, given the activated update gate."""
    if attention is not None:
        update = update * (1.0 - attention)
    return (update, 1.0 - update) if cell.update_selects == "state" else (1.0 - update, update)


def gru_update(cell: Cell, update: Any, candidate: Any, h: Any | None, attention: Any | None) -> Any:
    """Return the new h, from the activated update gate and candidate."""
    keep, take = gru_shares(cell, update, attention)
    return take * candidate if h is None else keep * h + take * candidate
