"""Where users' own functions meet the graph. They see traced arrays where the package sees tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

from jitkern import lazy
from jitkern.graph.tensor import Graph, active_graph
from jitkern.runtime.views import Array


class Scope(Protocol):
    """One run of a user's function."""

    graph: Graph
    in_user_code: bool  # False while it has called into the package
    declared_constant: list[Any]  # the arrays that it has passed to `jk.constant`

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run a function of the package for the user's code."""

    def adopt(self, name: str, array: Array) -> None:
        """Note that a plain array becomes a constant, so the user's function must have created it."""


active_scope: ContextVar[Scope | None] = ContextVar("active_scope", default=None)


def current_scope() -> Scope | None:
    """Return the innermost user's function that is being traced into the current graph."""
    scope = active_scope.get()
    return scope if scope is not None and scope.graph is active_graph.get() else None


def on_tensors(value: Any) -> Any:
    """Return an argument as it is; but a user's function, such as a `post`, as a function of tensors."""
    is_ours = str(getattr(value, "__module__", "")).startswith("jitkern.")
    if is_ours or isinstance(value, type) or not callable(value):
        return value
    return lambda *tensors: lazy.load("jitkern.trace.scope").run_user_function(value, tensors, {})


def captured_array(name: str) -> TypeError:
    """Return the error for an array that is neither an argument nor a constant."""
    return TypeError(
        f"{name} is a plain array that the function captured, so a later change to it would be missed: "
        "pass it as an argument, or wrap it in jk.constant"
    )
