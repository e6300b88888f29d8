"""Kernel objects: one implementation of one set of attributes, called as a function."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any

from jitkern import lazy
from jitkern.graph import plans
from jitkern.graph.arguments import OPTIONAL, SEQUENCE, STATIC
from jitkern.graph.basic import promote
from jitkern.graph.compile import compile_call, trace
from jitkern.graph.function import Function
from jitkern.graph.lower import Lowered, Preference
from jitkern.graph.lower import candidates as implementations_of
from jitkern.graph.primitive import Primitive, Reference
from jitkern.graph.tensor import Node, Tensor, current_graph
from jitkern.runtime import entry, host
from jitkern.runtime.callback import Callback
from jitkern.runtime.code import Code
from jitkern.runtime.key import CodeKey
from jitkern.runtime.plan import Launch, leaf_steps
from jitkern.x86 import REFERENCE

# How kernels read the parameters that are not single arrays or numbers.
_ROLES = {
    "post": STATIC,
    "approximate": STATIC,
    "return_stats": STATIC,
    "arrays": SEQUENCE,
    "scales": SEQUENCE,
}

_kernels: dict[CodeKey, Kernel] = {}
_best: dict[CodeKey, Kernel] = {}
plans.on_clear += [_kernels.clear, _best.clear]


class Kernel(Function):
    """An implementation of some attributes. Call it with the arrays and numbers, and `out=` if you like.

    `name` says which implementation it is, `key` identifies it, and `code` is its machine code.
    """

    def __init__(self, attrs: Primitive, name: str, preference: Preference, sample: Primitive | None) -> None:
        super().__init__(self._apply, preference)
        self.attrs = attrs
        self.name = name
        parameters = inspect.signature(attrs.call).parameters.values()
        self._positional = [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]
        isa = preference.isas[0] if preference.isas else REFERENCE
        self.key = CodeKey.of(type(attrs).__name__, (attrs, preference.implementation), isa)
        # The attributes that a call derives from its arguments, and that must therefore come out the same.
        names = [field.name for field in dataclasses.fields(attrs)] if sample else []
        self._fixed = [x for x in names if getattr(attrs, x) == getattr(sample, x) is not None]

    @lazy.cached_property
    def _example(self) -> Lowered:
        call = self.read(self.attrs.example(), {})
        return compile_call(self.trace, call, preference=self.preference).lowered

    @property
    def _main_code(self) -> Code | None:
        codes = [step.code for step in leaf_steps(self._example.plan.steps) if isinstance(step, Launch)]
        return max(codes, key=lambda code: len(code.bytes), default=None)

    @property
    def code(self) -> bytes:
        """The machine code that does the main work on dense arrays. The reference has none."""
        return code.bytes if (code := self._main_code) else b""

    def disassemble(self) -> str:
        """Return a listing of `code` in Intel syntax."""
        return code.disassemble() if (code := self._main_code) else ""

    def role(self, parameter: int | str) -> tuple[str, str]:
        if isinstance(parameter, int) and parameter < len(self._positional):
            parameter = self._positional[parameter]
        name, _ = super().role(parameter)
        return name, _ROLES.get(name, OPTIONAL)

    def _apply(self, *tensors: Any, **named: Any) -> Any:
        nodes, dtype = current_graph().nodes, getattr(self.attrs, "dtype", None)
        items = (x if isinstance(x, list) else [x] for x in (*tensors, *named.values()))
        given = [x for item in items for x in item if isinstance(x, Tensor)]
        if dtype and given and dtype not in (promote(*given), *(x.dtype for x in given if not x.weak)):
            raise TypeError(f"{self!r} takes {dtype}, not {given[0].dtype}")
        first = len(nodes)
        result = self.attrs.call(*tensors, **named)
        if node := _node_of(self.attrs, nodes[first:]):
            self._check_derived(node.primitive, given)
        return result

    def _check_derived(self, derived: Primitive, given: list[Tensor]) -> None:
        """Require the attributes that a call's arguments imply to be this kernel's own."""
        for name in self._fixed:
            if (actual := getattr(derived, name)) != getattr(self.attrs, name):
                error = TypeError if name == "dtype" else ValueError
                raise error(f"{self!r} cannot take arguments whose {name} is {actual}: {given}")

    def __reduce__(self) -> tuple[Any, ...]:
        is_best = _best.get(CodeKey.of("best", self.attrs, host.isa())) is self
        return _unpickle, (self.attrs, None if is_best else self.name)

    def __repr__(self) -> str:
        return f"<Kernel {self.attrs!r}: {self.name}>"


def kernel(attrs: Primitive) -> Kernel:
    """Return the best implementation of these attributes: the same object for as long as it is cached."""
    _check_attributes(attrs)
    key = CodeKey.of("best", attrs, host.isa())
    if (found := _best.get(key)) is not None:
        entry.hits += 1
    return _remember(_best, key, found or next(_candidates(attrs)))


def candidates(attrs: Primitive) -> list[Kernel]:
    """Return every usable implementation of these attributes, best first. The last is the reference."""
    _check_attributes(attrs)
    return list(_candidates(attrs))


def _candidates(attrs: Primitive) -> Iterator[Kernel]:
    probe = Kernel(attrs, "reference", Preference(()), None)
    graph, _, _ = trace(probe.trace, probe.read(attrs.example(), {}))
    node = _node_of(attrs, graph.nodes)
    if node is None:  # the kind is nothing but maps, so there is one way on each instruction set
        choices = [(f"jit:{isa.name}", Preference((isa,))) for isa in host.usable_isas()]
    else:
        tasks = graph.recording(lambda: [x for x in implementations_of(node) if not isinstance(x, Reference)])
        choices = [(task.name, Preference((task.isa,), type(attrs), type(task))) for task in tasks]
    for name, preference in (*choices, ("reference", Preference(()))):
        new = Kernel(attrs, name, preference, node.primitive if node else None)
        candidate = _remember(_kernels, new.key, new)
        if name == "reference" or not any(isinstance(x, Callback) for x in candidate._example.plan.steps):
            yield candidate


def _node_of(attrs: Primitive, nodes: list[Node]) -> Node | None:
    return next((node for node in nodes if type(node.primitive) is type(attrs)), None)


def _remember(table: dict[CodeKey, Kernel], key: CodeKey, new: Kernel) -> Kernel:
    """Return the table's kernel for a key, or else `new`, and keep the table within the cache's limits."""
    kept = table.setdefault(key, new)
    excess = len(table) - plans.limit()
    if excess > 0:
        for oldest in list(table)[:excess]:
            table.pop(oldest, None)
    return kept


def _check_attributes(attrs: object) -> None:
    if not isinstance(attrs, Primitive):
        raise TypeError(f"attrs must be a set of attributes, such as jk.SeqPool(width=64), not {attrs!r}")


def _unpickle(attrs: Primitive, name: str | None) -> Kernel:
    """Return the candidate of that name where this CPU has it, and else the best."""
    named = (candidate for candidate in _candidates(attrs) if candidate.name == name) if name else iter(())
    return next(named, None) or kernel(attrs)
