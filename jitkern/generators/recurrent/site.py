"""The arrays of a recurrent layer, which are known by name, as a time step and one vector of it see them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from jitkern.generators.recurrent.cells import Cell
from jitkern.runtime.views import ITEMSIZES
from jitkern.vector import Builder, Condition, Int, IntLike, Vec, math, raw_max, where

# Rows of these have room for a whole last vector: a masked store is slow to read back.
PADDED = ("h", "c", "next_h", "next_c", "d_h", "d_c", "inner", "sums")


class Activation(NamedTuple):
    """A function, and the gradient of its argument, from its result and that result's gradient."""

    apply: Callable[[Vec], Vec]
    pull_back: Callable[[Vec, Vec], Vec]


ACTIVATIONS = {
    "sigmoid": Activation(math.sigmoid, lambda y, grad: grad * (y * (1.0 - y))),
    "tanh": Activation(math.tanh, lambda y, grad: grad * (1.0 - y * y)),
    "relu": Activation(lambda x: raw_max(0.0, x), lambda y, grad: where(y > 0.0, grad, 0.0)),
    "identity": Activation(lambda x: x, lambda y, grad: grad),
}


class Layout(NamedTuple):
    """A dense array with a row for each sequence, perhaps in each step. A shared one has 0 `row_bytes`."""

    name: str
    dtype: str
    per_step: bool
    row_bytes: int


@dataclass
class Step:
    """One time step of the arrays."""

    b: Builder
    layouts: Mapping[str, Layout]
    addresses: Mapping[str, Int]
    index: Int
    first_row: Int  # of the arrays that have rows for each step

    def at(self, name: str, sequence: IntLike = 0, column: IntLike = 0) -> Int:
        """Return the address of an element."""
        _, dtype, per_step, row_bytes = self.layouts[name]
        row = self.first_row + sequence if per_step else sequence
        return self.addresses[name] + row * row_bytes + column * ITEMSIZES[dtype]

    def length(self, sequence: IntLike) -> Int:
        """Return the steps of a sequence, in a layer that has "lengths"."""
        return self.b.load_int(self.at("lengths", sequence), self.layouts["lengths"].dtype)

    def is_running(self, first: Int, count: Int) -> Condition | bool:
        """Tell whether this step belongs to any of some sequences."""
        if "lengths" not in self.layouts:
            return True
        longest = self.b.var(0)
        with self.b.loop(first, first + count) as sequence:
            longest.set(longest.max(self.length(sequence)))
        return self.index < longest


@dataclass
class Site:
    """One vector of one sequence's `units`. A row that has a part for each gate is indexed by its letter."""

    step: Step
    cell: Cell
    units: int
    sequence: Int
    unit: Int
    stored: list[tuple[str, str | int]] = field(default_factory=list)

    def has(self, name: str) -> bool:
        """Tell whether the layer has an optional array."""
        return name in self.step.layouts

    @property
    def activations(self) -> list[Callable[[Vec], Vec]]:
        """The cell's activations."""
        return [ACTIVATIONS[name].apply for name in self.cell.activations]

    @property
    def pull_backs(self) -> list[Callable[[Vec, Vec], Vec]]:
        """Their gradients."""
        return [ACTIVATIONS[name].pull_back for name in self.cell.activations]

    def load(self, name: str, gate: str | int = 0) -> Vec:
        """Read an array."""
        address, count = self._place(name, gate)
        return self.step.b.load(address, self.step.layouts[name].dtype, count=count)

    def store(self, name: str, value: Vec, gate: str | int = 0) -> None:
        """Write an array, if the layer has it."""
        if self.has(name):
            address, count = self._place(name, gate)
            self.step.b.store(address, value, count=count)
            self.stored.append((name, gate))

    def store_gates(self, name: str, gates: Mapping[str, Vec]) -> None:
        """Write several gates' parts of an array."""
        for gate, value in gates.items():
            self.store(name, value, gate)

    def stand_still(self) -> None:
        """Redo the stores so far for a sequence that has ended: its states stay, and its steps get zeros."""
        for name, gate in tuple(self.stored):
            layout = self.step.layouts[name]
            if layout.per_step and name.startswith("next_"):
                self.store(name, self.load(name.removeprefix("next_")))
            elif layout.per_step:
                self.store(name, self.step.b.zeros(layout.dtype), gate)

    def attention(self) -> Vec | None:
        """Return the sequence's attention score, if the layer has any."""
        layout = self.step.layouts.get("attention")
        return layout and self.step.b.broadcast(self.step.at("attention", self.sequence), layout.dtype)

    def peephole(self) -> list[Vec] | None:
        """Return the peephole weights, if the layer has any."""
        return [self.load("peephole", row) for row in range(3)] if self.has("peephole") else None

    def _place(self, name: str, gate: str | int) -> tuple[Int, Int | None]:
        position = self.cell.gate_order.index(gate) if isinstance(gate, str) else gate
        is_whole = name in PADDED or self.units % self.step.b.lanes(self.step.layouts[name].dtype) == 0
        address = self.step.at(name, self.sequence, self.unit + position * self.units)
        return address, None if is_whole else self.units - self.unit
