"""The arrays of a recurrent layer, as one vector of one sequence's units sees them at one step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from jitkern.generators.recurrent.cells import Cell
from jitkern.vector import Builder, Int, IntLike, Vec, math, raw_max, where

ACTIVATIONS: dict[str, Callable[[Vec], Vec]] = {
    "sigmoid": math.sigmoid,
    "tanh": math.tanh,
    "relu": lambda x: raw_max(0.0, x),
    "identity": lambda x: x,
}
# The gradient of each activation's argument, from its result and that result's gradient.
PULL_BACKS: dict[str, Callable[[Vec, Vec], Vec]] = {
    "sigmoid": lambda y, grad: grad * (y * (1.0 - y)),
    "tanh": lambda y, grad: grad * (1.0 - y * y),
    "relu": lambda y, grad: where(y > 0.0, grad, 0.0),
    "identity": lambda y, grad: grad,
}

# What selects an array's row: step and sequence; the sequence alone; nothing; or a state's slot and sequence.
STEP, SEQUENCE, SHARED, STATE = "step", "sequence", "shared", "state"


class Layout(NamedTuple):
    """A dense array whose rows hold `gates` parts, `units` elements apart."""

    name: str
    indexing: str
    gates: int
    units: int


@dataclass
class Rows:
    """Finds the rows of one sequence at one step."""

    layouts: Mapping[str, Layout]
    bases: Mapping[str, Int]
    itemsize: int
    sequence: IntLike
    firsts: Mapping[str, Int]  # the row of sequence 0 in this "step", and in the slots "before" and "after"

    def address(self, name: str, gate: int = 0, after: bool = False) -> Int:
        """Return where a gate's part of the row starts. A state has a row before the step, and one after."""
        _, indexing, gates, units = self.layouts[name]
        start = self.bases[name]
        if indexing != SHARED:
            first = self.firsts.get(("after" if after else "before") if indexing == STATE else indexing)
            row = self.sequence if first is None else first + self.sequence
            start = start + row * (gates * units * self.itemsize)
        return start + gate * units * self.itemsize


@dataclass
class Site:
    """Loads and stores by name. Gates are named by their letters, or numbered."""

    b: Builder
    cell: Cell
    dtype: str
    rows: Rows
    unit: Int
    count: Int | None  # the units from here on, if the last vector is a partial one

    def has(self, name: str) -> bool:
        """Tell whether the layer has an optional array."""
        return name in self.rows.layouts

    @property
    def activations(self) -> list[Callable[[Vec], Vec]]:
        """The cell's activations."""
        return [ACTIVATIONS[name] for name in self.cell.activations]

    @property
    def pull_backs(self) -> list[Callable[[Vec, Vec], Vec]]:
        """Their gradients."""
        return [PULL_BACKS[name] for name in self.cell.activations]

    def load(self, name: str, gate: str | int = 0, after: bool = False) -> Vec:
        """Read an array; a state as it was before the step, unless `after`."""
        address, count = self._place(name, gate, after)
        return self.b.load(address, self.dtype, count=count)

    def store(self, name: str, value: Vec, gate: str | int = 0) -> None:
        """Write an array, if the layer has it; a state as it is after the step."""
        if self.has(name):
            address, count = self._place(name, gate, after=True)
            self.b.store(address, value, count=count)

    def store_gates(self, name: str, gates: Mapping[str, Vec]) -> None:
        """Write several gates' parts of an array."""
        for gate, value in gates.items():
            self.store(name, value, gate)

    def attention(self) -> Vec | None:
        """Return the sequence's attention score, if the layer has any."""
        return self.b.broadcast(self.rows.address("attention"), self.dtype) if self.has("attention") else None

    def peephole(self) -> list[Vec] | None:
        """Return the peephole weights, if the layer has any."""
        return [self.load("peephole", row) for row in range(3)] if self.has("peephole") else None

    def _place(self, name: str, gate: str | int, after: bool) -> tuple[Int, Int | None]:
        position = self.cell.gate_order.index(gate) if isinstance(gate, str) else gate
        whole_vectors = self.rows.layouts[name].units % self.b.lanes(self.dtype) == 0
        address = self.rows.address(name, position, after) + self.unit * self.rows.itemsize
        return address, None if whole_vectors else self.count
