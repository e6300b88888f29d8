"""Runs a user's function on traced arrays, and the package's functions on the tensors behind them."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from jitkern.graph.arguments import TREE, lift, map_tree
from jitkern.graph.basic import copy
from jitkern.graph.closures import StandIn
from jitkern.graph.tensor import Tensor, current_graph
from jitkern.graph.users import active_scope, captured_array, current_scope
from jitkern.runtime.views import Array, Buffer
from jitkern.trace.array import TracedArray
from jitkern.trace.captures import Captures, owner_of
from jitkern.trace.errors import may_read, user_line
from jitkern.trace.literals import release_changing
from jitkern.trace.picks import Picks

MAX_CALLS = 10_000  # a transformer layer and its optimizer take about 40


class Scope:
    """One run of a user's function."""

    def __init__(self, may_capture: bool, picks: Picks) -> None:
        self.graph = current_graph()
        self.may_capture = may_capture  # plain arrays, at the price of comparing them in every call
        self.picks = picks
        self.declared_constant: list[Any] = []
        self.in_user_code = True
        self.adopted: list[tuple[str, Callable[[], Array | None]]] = []

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run a public function. As outside a trace, its results share memory with nothing but `out`."""
        taken: set[Buffer] = set()
        are_sure: list[bool] = []

        def note(value: Any) -> None:
            if isinstance(value, TracedArray):
                taken.add(value.tensor().view.buffer)
                are_sure.append(value.has_numpys_order)

        def present(value: Any) -> Any:
            if callable(value):  # the pull-back of `vjp`
                return lambda *arguments: self.call(value, arguments, {})
            if not isinstance(value, Tensor):
                return value
            if value.view.buffer in taken:
                value = copy(value, None, value.view.order)
            taken.add(value.view.buffer)
            array = TracedArray(value)
            array.has_numpys_order = all(are_sure)
            return array

        result = self.run(function, args, kwargs)
        if isinstance(result, Tensor) and isinstance(out := kwargs.get("out"), TracedArray):
            return out
        map_tree(note, (args, kwargs))
        return map_tree(present, result)

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call a function of the package, in which public functions return tensors."""
        self.graph.user_calls += 1
        if self.graph.user_calls > MAX_CALLS:
            raise ValueError(
                f"the function is too long to compile: it calls more than {MAX_CALLS} operations"
            )
        before, self.in_user_code = self.in_user_code, False
        start = len(self.graph.nodes)
        try:
            result = function(*args, **kwargs)
            self.picks.follow(self.graph.nodes[start:])
            return result
        finally:
            self.in_user_code = before

    def adopt(self, name: str, array: Array) -> None:
        """Note a plain array that becomes a constant. `check_captures` refuses it if it was captured."""
        place, owner = f"{name}, of shape {array.shape} ({user_line()}),", owner_of(array)
        # Memory that is no array's counts as captured, so its reference is a strong one.
        self.adopted.append((place, weakref.ref(owner) if owner.base is None else lambda: owner))

    def check_captures(self, captures: Captures) -> None:
        """Refuse a function whose result could change unseen, and tie the plan to its other captures."""
        declared = set(map(id, self.declared_constant))
        changeable = [(name, x) for name, x in captures.changeable if id(x) not in declared]
        self.graph.bindings += captures.unchanged()
        if not self.may_capture and self._outliving():
            gc.collect()
        outliving = self._outliving()
        if not changeable and not outliving:
            return
        if not self.may_capture:
            raise captured_array(outliving[0][0]) if outliving else may_read(changeable[0][0])
        self.graph.holds_captured_arrays = True
        self.graph.bindings += captures.contents([array for _, array in outliving])

    def _outliving(self) -> list[tuple[str, Array]]:
        """Return the adopted arrays that the function cannot have made, since they outlive its call."""
        return [(place, array) for place, owner in self.adopted if (array := owner()) is not None]


def run_user_function(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], may_capture: bool = False
) -> Any:
    """Call a user's function with its tensors as traced arrays, and return its results as tensors."""
    outer = current_scope()
    scope = Scope(outer.may_capture, outer.picks) if isinstance(outer, Scope) else Scope(may_capture, Picks())
    start = len(scope.graph.nodes)
    token = active_scope.set(scope)
    try:
        given = [_presented(value) for value in args]
        named = {name: _presented(value) for name, value in kwargs.items()}
        captures = Captures() if outer else Captures(function, *given, *named.values())
        scope.graph.needs_ints |= captures.calls_type
        if scope.may_capture:
            captures.note_contents()
        result = lift("the result", function(*given, **named), TREE)
        if isinstance(outer, Scope):  # which may have created what this function captured
            outer.adopted += scope.adopted
            outer.declared_constant += scope.declared_constant
        else:
            scope.check_captures(captures)
    finally:
        active_scope.reset(token)
    release_changing(function, scope.graph.nodes[start:])
    return result


def _presented(argument: Any) -> Any:
    found: list[object] = []

    def present(value: Any) -> Any:
        if not isinstance(value, Tensor | StandIn):
            return value
        found.append(value)
        return TracedArray(value, is_argument=True) if isinstance(value, Tensor) else value.function

    tree = map_tree(present, argument)
    return tree if found else argument  # a static argument stays the very same object
