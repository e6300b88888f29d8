"""`jit`: a whole function as one plan."""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any

from jitkern.graph.arguments import IDENTITY, STATIC, TREE, lift
from jitkern.graph.checks import integer
from jitkern.graph.compile import Call, Compiled
from jitkern.graph.function import Function
from jitkern.graph.tensor import Graph
from jitkern.runtime.sizes import Size
from jitkern.trace.rewrite import rewrite
from jitkern.trace.scope import run_user_function

Positions = int | Sequence[int]


class _LengthWasRead(Exception):
    """A function turned a run-time length into an int, so its plans can serve only one length each."""


class Jitted(Function):
    """A user's function, traced once for each form of its arguments."""

    may_capture = False  # plain arrays

    def __init__(
        self,
        function: Callable[..., Any],
        static_argnums: Positions = (),
        static_argnames: str | Sequence[str] = (),
    ) -> None:
        if not callable(function):
            raise TypeError(f"fn must be a function, not {function!r}")
        # A bound method would make a cycle, and a dropped function would keep its weights until collected.
        proxy: Any = weakref.proxy(self)
        super().__init__(functools.partial(type(self)._record, proxy))
        functools.update_wrapper(self, function, updated=())
        self.takes_out = False
        self._function = function
        self._options = (static_argnums, static_argnames)
        self._is_method = False
        self._positional = _positional_names(function)
        names = [static_argnames] if isinstance(static_argnames, str) else static_argnames
        self._static = {*names, *(self._name(i) for i in positions("static_argnums", static_argnums))}

    def _record(self, /, *args: Any, **kwargs: Any) -> Any:
        return run_user_function(self._function, args, kwargs, self.may_capture)

    def rewrite(self, graph: Graph) -> None:
        if any(isinstance(size, Size) and size.pinned for _, size, _ in graph.sizes.facts.values()):
            raise _LengthWasRead
        rewrite(graph)

    def _new_plan(self, call: Call, varying: frozenset[tuple[int, int]]) -> Compiled:
        if varying:
            # The function may need real ints for its lengths. Any other error comes again below.
            with suppress(Exception):
                return super()._new_plan(call, varying)
        compiled = super()._new_plan(call, frozenset())
        if varying:
            self.varies = False
        return compiled

    def _name(self, parameter: int | str) -> str:
        if isinstance(parameter, str):
            return parameter
        return self._positional[parameter] if parameter < len(self._positional) else f"argument {parameter}"

    def role(self, parameter: int | str) -> tuple[str, str]:
        name = self._name(parameter)
        if self._is_method and parameter == 0:
            return name, IDENTITY  # each instance has its own plans, which go when it does
        return name, STATIC if name in self._static else TREE

    def _lift(self, parameter: int | str, value: Any) -> Any:
        name, role = self.role(parameter)
        return value if role != TREE else lift(name, value, role)

    def __set_name__(self, owner: type, name: str) -> None:
        self._is_method = True

    def __reduce__(self) -> tuple[Any, ...]:
        # A decorator has taken the function's name, so tell pickle the way from that name to the function.
        name = getattr(self, "__qualname__", "")
        found = _look_up(self.__module__, name)
        while found is not self._function and hasattr(found, "__wrapped__"):
            found, name = found.__wrapped__, f"{name}.__wrapped__"
        if found is self._function and isinstance(found, FunctionType):
            found.__qualname__ = name
        return _restore, (*self._description(), self._is_method)

    def _description(self) -> tuple[type[Jitted], Callable[..., Any], tuple[Any, ...]]:
        return Jitted, self._function, self._options

    def __repr__(self) -> str:
        return f"<jitkern.jit of {self._function!r}>"


def _look_up(module: str, name: str) -> Any:
    return functools.reduce(lambda x, part: getattr(x, part, None), name.split("."), sys.modules.get(module))


def _restore(kind: type[Jitted], function: Any, options: tuple[Any, ...], is_method: bool) -> Jitted:
    """Unpickle. A decorated function that this process has already keeps its plans."""
    name = getattr(function, "__qualname__", "").removesuffix(".__wrapped__")
    found = _look_up(getattr(function, "__module__", ""), name)
    if isinstance(found, Jitted) and found._description() == (kind, function, options):
        return found
    restored = kind(function, *options)
    restored._is_method = is_method
    return restored


def positions(name: str, value: Positions, low: int | None = 0) -> tuple[int, ...]:
    """Return an argument that is one position or several."""
    return tuple(integer(name, item, low) for item in (value if isinstance(value, Sequence) else [value]))


def _positional_names(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a builtin
        return []
    return [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]


def jit(
    fn: Callable[..., Any] | None = None,
    /,
    static_argnums: Positions = (),
    static_argnames: str | Sequence[str] = (),
) -> Callable[..., Any]:
    """Return `fn`, a function written with NumPy and jitkern, compiled to run as one native call.

    It is traced once for each combination of shapes and dtypes. Arguments and results may be nested tuples,
    lists and dicts. Numbers are run-time values; strings, None, functions and the static arguments select a
    specialization. Arrays must be arguments or `jk.constant`s. Without `fn`, this returns a decorator.
    """
    if fn is None:
        return functools.partial(jit, static_argnums=static_argnums, static_argnames=static_argnames)
    return Jitted(fn, static_argnums, static_argnames)
