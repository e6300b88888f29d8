"""Functions of tensors, made callable on arrays: each call finds its plan, or traces one."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Sequence
from operator import is_not
from typing import Any, TypeVar

import numpy as np

from jitkern.graph.arguments import OPERAND, OPTIONAL, SEQUENCE, STATIC, Operand, lift, plain, read
from jitkern.graph.arrays import is_readable, readable_copy
from jitkern.graph.compile import Call, Compiled, compile_call, store
from jitkern.graph.lower import Preference
from jitkern.graph.overlap import overlaps
from jitkern.graph.plans import Plans
from jitkern.graph.tensor import BroadcastError, Graph, active_graph
from jitkern.graph.users import current_scope
from jitkern.runtime import entry
from jitkern.runtime.entry import Entry
from jitkern.runtime.patterns import Container

Result = TypeVar("Result")

MAX_FAMILIES = 512  # of calls whose recent shapes one function remembers


class Function(Entry):
    """Runs `body`, a function of tensors, on arrays. Inside a trace it adds to that trace instead."""

    varies = True  # whether lengths that keep changing become run-time sizes

    def __init__(self, body: Callable[..., Any], preference: Preference | None = None) -> None:
        self.body = body
        self.preference = preference
        self.takes_out = True
        self._plans = Plans(self)
        self._recent: dict[object, tuple[dict[tuple[int, int], int], ...]] = {}

    def role(self, parameter: int | str) -> tuple[str, str]:
        """Return the name of a parameter, given by position or keyword, and how its argument is read."""
        return (parameter if isinstance(parameter, str) else f"argument {parameter}"), OPTIONAL

    def rewrite(self, graph: Graph) -> None:
        """Improve a traced graph before it is lowered."""

    def trace(self, *args: Any, **kwargs: Any) -> Any:
        """Add the function to the graph that is being recorded."""
        scope = current_scope()
        if scope is not None and scope.in_user_code:
            return scope.call(self.trace, args, kwargs)
        out = kwargs.pop("out", None) if self.takes_out else None
        args = tuple(self._lift(position, value) for position, value in enumerate(args))
        result = self.body(*args, **{name: self._lift(name, value) for name, value in kwargs.items()})
        return result if out is None else store(result, lift("out", out))

    def _lift(self, parameter: int | str, value: Any) -> Any:
        name, role = self.role(parameter)
        return lift(name, value, role)

    def _plain(self, parameter: int | str, value: Any) -> Any:
        name, role = self.role(parameter)
        return plain(name, value, role)

    def read(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        """Take a call's arguments apart."""
        parameters: list[int | str] = [*range(len(args)), *kwargs]
        return self._take_apart(parameters, list(map(self._plain, parameters, (*args, *kwargs.values()))))

    def _take_apart(self, parameters: list[int | str], values: list[Any]) -> Call:
        operands: list[Operand] = []
        roles = zip(map(self.role, parameters), values, strict=True)
        items = tuple(read(name, value, role, operands) for (name, role), value in roles)
        keywords = tuple(parameter for parameter in parameters if isinstance(parameter, str))
        return Call(Container(tuple, items), keywords, operands, values)

    def compile(self, call: Call) -> Compiled:
        """Return the plan for a call, and let the entry stub serve such calls from now on."""
        fixed = not self.varies or self.has_settled()
        compiled = self._find_or_trace(call, fixed)
        if found := overlaps(call.operands, compiled.interface):  # only a trace tells what is written
            return self._find_or_trace(call._replace(overlaps=found), fixed)
        return compiled

    def _find_or_trace(self, call: Call, fixed: bool) -> Compiled:
        family = (call.pattern, call.names, call.twins(), call.overlaps)
        key = (family, tuple((x.array.shape, x.array.strides) for x in call.operands))
        plans = (plan for plan in self._plans.find(key)[::-1] if not (fixed and plan.is_general))
        compiled = next((plan for plan in plans if plan.suits(call.operands)), None)
        if compiled is None:
            compiled = self._new_plan(call, frozenset() if fixed else self._varying(family, call))
            self._plans.add(key, compiled)
        else:
            entry.hits += 1
        self._plans.install(key, compiled)
        return compiled

    def _new_plan(self, call: Call, varying: frozenset[tuple[int, int]]) -> Compiled:
        return compile_call(self.trace, call, varying, self.preference, self.rewrite)

    def _varying(self, family: object, call: Call) -> frozenset[tuple[int, int]]:
        """Return the (operand, axis) lengths that have changed between the last few plans of such calls."""
        if len(self._recent) > MAX_FAMILIES:
            self._recent.clear()
        lengths = call.lengths()
        earlier = self._recent.get(family, ())
        self._recent[family] = (*earlier[-2:], lengths)
        if len(earlier) < 2:  # fixed shapes make the quickest plans, and most callers have few
            return frozenset()
        return frozenset(place for place, n in lengths.items() if any(n != old[place] for old in earlier))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if active_graph.get() is not None:
            return self.trace(*args, **kwargs)
        parameters: list[int | str] = [*range(len(args)), *kwargs]
        given = (*args, *kwargs.values())
        values = list(map(self._plain, parameters, given))
        if any(map(is_not, values, given)):  # the entry stub may serve them in this form
            named = dict(zip(kwargs, values[len(args) :], strict=True)) if kwargs else {}
            return self(*values[: len(args)], **named)
        call = self._take_apart(parameters, values)
        return self.compile(call).run(call.operands)

    def raise_failure(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self.read(args, kwargs)
        self.compile(call).run(call.operands, rehearsal=True)
        raise RuntimeError("a kernel refused its data, which changed before the cause could be found")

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
        roles = {name: OPTIONAL for name, value in defaults.items() if value is None}
        roles |= dict.fromkeys(static, STATIC) | dict.fromkeys(sequences, SEQUENCE)
        self._numbers = {name: value for name, value in defaults.items() if name not in roles}
        names = {*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *defaults}
        self._parameters: dict[int | str, tuple[str, str]] = {
            name: (name, roles.get(name, OPERAND)) for name in names
        }
        self._parameters |= {index: self._parameters[name] for index, name in enumerate(self._positional)}

    def role(self, parameter: int | str) -> tuple[str, str]:
        # Python reports an unknown one, when it calls the body.
        return self._parameters.get(parameter) or (f"argument {parameter}", STATIC)

    def _plain(self, parameter: int | str, value: Any) -> Any:
        """Also copy what is only read into a form that the entry stub accepts. Only Python copies back."""
        value = super()._plain(parameter, value)
        if type(value) is np.ndarray and not is_readable(value) and self.takes_out and parameter != "out":
            return readable_copy(value)
        return value

    def trace(self, *args: Any, **kwargs: Any) -> Any:
        defaults = {name: x for name, x in self._numbers.items() if name not in self._positional[: len(args)]}
        try:
            return super().trace(*args, **defaults | kwargs)
        except BroadcastError as error:
            given = dict(zip(self._positional, args, strict=False)) | kwargs
            raise BroadcastError(error.args[0].partition(":")[0] + _named_shapes(given)) from None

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


def _named_shapes(arguments: dict[str, Any]) -> str:
    found = []
    for name, value in arguments.items():
        is_list = isinstance(value, list | tuple)
        items = {f"{name}[{i}]": x for i, x in enumerate(value)} if is_list else {name: value}
        found += [f"{label} is {x.shape}" for label, x in items.items() if getattr(x, "shape", ())]
    return ": " + ", ".join(found)


def public(
    *, static: Sequence[str] = (), sequences: Sequence[str] = (), out: bool = True
) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Make a function of tensors callable on arrays, with a keyword `out` unless that is turned off.

    The body sees every argument, and every numeric default, as a `Tensor`, or as None where that is the
    default. Those named in `static` arrive as they are, and those in `sequences` as lists of tensors.
    """
    return lambda body: PublicFunction(body, static, sequences, out)
