"""Functions of tensors, made callable on arrays: each call finds its plan, or traces one."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jitkern.graph.arguments import OPERAND, OPTIONAL, SEQUENCE, STATIC, Reader, lift
from jitkern.graph.compile import Call, Compiled, compile_call, store
from jitkern.graph.lower import Preference
from jitkern.graph.tensor import Graph, active_graph
from jitkern.runtime import host
from jitkern.runtime.patterns import Container
from jitkern.runtime.views import address

Result = TypeVar("Result")


class Function:
    """Runs `body`, a function of tensors, on arrays. Inside a trace it adds to that trace instead."""

    varies = True  # whether lengths that keep changing become run-time sizes

    def __init__(self, body: Callable[..., Any], preference: Preference | None = None) -> None:
        self.body = body
        self.preference = preference
        self.takes_out = True
        self._plans: dict[object, list[Compiled]] = {}

    def role(self, parameter: int | str) -> tuple[str, str]:
        """Return the name of a parameter, given by position or keyword, and how its argument is read."""
        return (parameter if isinstance(parameter, str) else f"argument {parameter}"), OPTIONAL

    def rewrite(self, graph: Graph) -> None:
        """Improve a traced graph before it is lowered."""

    def trace(self, *args: Any, **kwargs: Any) -> Any:
        """Add the function to the graph that is being recorded."""
        out = kwargs.pop("out", None) if self.takes_out else None
        args = tuple(self._lift(position, value) for position, value in enumerate(args))
        result = self.body(*args, **{name: self._lift(name, value) for name, value in kwargs.items()})
        return result if out is None else store(result, lift("out", out))

    def _lift(self, parameter: int | str, value: Any) -> Any:
        name, role = self.role(parameter)
        return lift(name, value, role)

    def read(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Call, bool]:
        """Take a call's arguments apart, and tell whether any had to be converted."""
        reader = Reader()
        items = []
        for parameter, value in (*enumerate(args), *kwargs.items()):
            name, role = self.role(parameter)
            items.append(reader.read(name, value, role))
        seen: dict[object, int] = {}
        twins = tuple(
            seen.setdefault((address(x), x.dtype, x.shape, x.strides) if x.size else index, index)
            for index, (_, x, _) in enumerate(reader.operands)
        )
        return Call(Container(tuple, tuple(items)), tuple(kwargs), reader.operands, twins), reader.converted

    def compile(self, call: Call) -> Compiled:
        """Return the plan for a call."""
        layouts = tuple((x.array.shape, x.array.strides) for x in call.operands)
        plans = self._plans.setdefault((call.pattern, call.names, call.twins, layouts, host.isa()), [])
        for compiled in plans:
            if compiled.suits(call.operands):
                return compiled
        plans.append(compile_call(self.trace, call, frozenset(), self.preference, self.rewrite))
        return plans[-1]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if active_graph.get() is not None:
            return self.trace(*args, **kwargs)
        call, _ = self.read(args, kwargs)
        return self.compile(call).run(call.operands)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


class PublicFunction(Function):
    """A function of the public API."""

    def __init__(
        self, body: Callable[..., Any], static: Sequence[str], sequences: Sequence[str], takes_out: bool
    ) -> None:
        super().__init__(body)
        self.takes_out = takes_out
        functools.update_wrapper(self, body)
        code = body.__code__
        self._positional = code.co_varnames[: code.co_argcount]
        defaults = dict(zip(self._positional[::-1], (body.__defaults__ or ())[::-1], strict=False))
        defaults |= (body.__kwdefaults__ or {}) | ({"out": None} if takes_out else {})
        self._roles = {name: OPTIONAL for name, value in defaults.items() if value is None}
        self._roles |= dict.fromkeys(static, STATIC) | dict.fromkeys(sequences, SEQUENCE)
        self._numbers = {name: value for name, value in defaults.items() if name not in self._roles}
        self._names = {*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *defaults}

    def role(self, parameter: int | str) -> tuple[str, str]:
        if isinstance(parameter, int) and parameter < len(self._positional):
            parameter = self._positional[parameter]
        if parameter not in self._names:
            return f"argument {parameter}", STATIC  # so that Python reports it, when it calls the body
        return str(parameter), self._roles.get(str(parameter), OPERAND)

    def trace(self, *args: Any, **kwargs: Any) -> Any:
        defaults = {name: x for name, x in self._numbers.items() if name not in self._positional[: len(args)]}
        return super().trace(*args, **defaults | kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """The signature as users call it: on arrays, and with `out`."""
        parameters = list(inspect.signature(self.body).parameters.values())
        if self.takes_out:
            parameters.append(inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None))
        return inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])

    def __reduce__(self) -> str:
        return self.body.__name__

    def __repr__(self) -> str:
        return f"<jitkern function {self.body.__name__}>"


def public(
    *, static: Sequence[str] = (), sequences: Sequence[str] = (), out: bool = True
) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Make a function of tensors callable on arrays, with a keyword `out` unless that is turned off.

    The body sees every argument, and every numeric default, as a `Tensor`, or as None where that is the
    default. Those named in `static` arrive as they are, and those in `sequences` as lists of tensors.
    """
    return lambda body: PublicFunction(body, static, sequences, out)
