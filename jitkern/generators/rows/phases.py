"""Cuts a flow into phases: passes over the elements of a row, and the arithmetic on row values between."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jitkern.generators.formula import Formula, Literal, Term
from jitkern.generators.rows.statements import Flow, Fold, Load
from jitkern.runtime.views import View

# A value that takes this many instructions is kept for a later pass, instead of being computed again.
WORTH_KEEPING = 8


class Port(NamedTuple):
    """Where a phase's input comes from, or its result goes."""

    place: int  # an operand; or, if `carried`, the name of a row value that passes between phases
    dtype: str  # in registers
    carried: bool = False
    fold: str = ""  # the reduction that a result goes through on its way


class Phase(NamedTuple):
    """A formula that is evaluated on every element, or else once for each row."""

    on_elements: bool
    formula: Formula
    sources: tuple[Port, ...]
    targets: tuple[Port, ...]

    @property
    def cost(self) -> int:
        """Roughly the instructions for one vector."""
        stores = sum(4 if port.fold == "argmax" else 1 for port in self.targets)
        return self.formula.cost + len(self.sources) + stores

    @property
    def loads(self) -> list[Port]:
        """The sources in memory."""
        return [port for port in self.sources if not port.carried]

    @property
    def stores(self) -> list[Port]:
        """The targets that go straight to memory."""
        return [port for port in self.targets if not port.carried and not port.fold]

    @property
    def folds(self) -> list[Port]:
        """The targets that are reductions."""
        return [port for port in self.targets if port.fold]

    def rewired(self, change: Callable[[Port], Port]) -> Phase:
        """Return the phase with other ports."""
        return self._replace(
            sources=tuple(map(change, self.sources)), targets=tuple(map(change, self.targets))
        )


def ports(phases: Sequence[Phase]) -> Iterator[Port]:
    """Yield every source and target."""
    for phase in phases:
        yield from (*phase.sources, *phase.targets)


class Schedule:
    """The phases of a flow whose folds run over the axes `reduced`.

    Stores wait for the last phase of their kind, so an operand may be updated in place.
    Places past the flow's views are `caches`: scratch memory, of these dtypes, for one tile of rows.
    """

    def __init__(self, flow: Flow, reduced: Sequence[int], may_cache: bool = True) -> None:
        self._flow, self._reduced = flow, reduced
        self._wide: list[bool] = []  # whether a value varies within a row
        self._stage: list[int] = []  # how many passes must come before it
        for index, value in enumerate(flow.values):
            operands, is_fold = flow.operands(index), isinstance(value, Fold)
            loaded = isinstance(value, Load) and self._varies(flow.views[value.view])
            self._wide.append(not reduced or loaded or (not is_fold and any(self._wide[i] for i in operands)))
            self._stage.append(max((self._stage[i] for i in operands), default=0) + is_fold)
        self._cached: dict[int, tuple[int, int]] = {}  # by value: the pass that stores it, and its place
        self._carried: set[int] = set()
        self.caches: list[str] = []
        self._passes = self._pass_results()
        if may_cache:
            self._choose_caches()
        self.phases = self._cut()

    def _varies(self, view: View) -> bool:
        return not self._reduced or any(view.strides[axis] != 0 for axis in self._reduced)

    def _stores(self, wide: bool) -> list[tuple[int, Port]]:
        flow = self._flow
        stores = flow.stores.items()
        return [
            (i, Port(view, flow.dtypes[i])) for view, i in stores if self._varies(flow.views[view]) == wide
        ]

    def _pass_results(self) -> list[list[tuple[int, Port]]]:
        """Return, for each pass over the elements, the values that it computes and where they go."""
        folds = [(i, value) for i, value in enumerate(self._flow.values) if isinstance(value, Fold)]
        stores = self._stores(wide=True)
        count = max([self._stage[i] for i, _ in folds] + [self._stage[i] + 1 for i, _ in stores])
        passes: list[list[tuple[int, Port]]] = [[] for _ in range(count)]
        for index, fold in folds:
            passes[self._stage[index] - 1].append(
                (fold.operand, Port(index, fold.dtype, True, fold.operation))
            )
        passes[-1] += stores
        return passes

    def _given_to_pass(self, index: int, number: int) -> bool:
        return not self._wide[index] or (index in self._cached and self._cached[index][0] < number)

    def _choose_caches(self) -> None:
        flow = self._flow
        first_pass: dict[int, int] = {}
        for number, results in enumerate(self._passes):
            pending, seen = [index for index, _ in results], set()
            while pending:
                index = pending.pop()
                if index in seen or self._given_to_pass(index, number):
                    continue
                seen.add(index)
                earlier = first_pass.setdefault(index, number)
                given = lambda i: i != index and self._given_to_pass(i, number)  # noqa: E731, B023
                if earlier < number and flow.formula([index], given)[0].cost >= WORTH_KEEPING:
                    place = len(flow.views) + len(self.caches)
                    self._cached[index] = earlier, place
                    self._passes[earlier].append((index, Port(place, flow.dtypes[index])))
                    self.caches.append(flow.dtypes[index])
                else:
                    pending += flow.operands(index)

    def _cut(self) -> tuple[Phase, ...]:
        """Work backwards, since a phase computes the row values that later ones ask for."""
        phases = []
        for number in reversed(range(len(self._passes) + 1)):
            if number < len(self._passes):
                phases.append(self._phase(True, number, self._passes[number]))
            results = self._stores(wide=False) if number == len(self._passes) else []
            for index in sorted(self._carried):
                if self._stage[index] == number and isinstance(self._flow.values[index], Term):
                    results.append((index, Port(index, self._flow.dtypes[index], True)))
            if results:
                phases.append(self._phase(False, number, results))
        return tuple(reversed(phases))

    def _phase(self, on_elements: bool, number: int, results: list[tuple[int, Port]]) -> Phase:
        flow = self._flow

        def given(index: int) -> bool:
            return self._given_to_pass(index, number) if on_elements else self._stage[index] < number

        def stops(index: int) -> bool:
            return isinstance(flow.values[index], Fold) or given(index)

        formula, inputs = flow.formula([index for index, _ in results], stops)
        sources = []
        for index in inputs:
            value = flow.values[index]
            assert not isinstance(value, Literal)
            if isinstance(value, Load):
                sources.append(Port(value.view, value.dtype))
            elif index in self._cached:
                sources.append(Port(self._cached[index][1], flow.dtypes[index]))
            else:
                sources.append(Port(index, flow.dtypes[index], carried=True))
                self._carried.add(index)
        return Phase(on_elements, formula, tuple(sources), tuple(port for _, port in results))
