"""Maps and reductions as statements of the `rows` generator, and groups of them that run as one loop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jitkern.generators.rows.folds import LAST_POSITION
from jitkern.generators.rows.split import lower_statements
from jitkern.generators.rows.statements import IDENTITY, Statement
from jitkern.generators.transpose import TransposingCopy, transposing_copy
from jitkern.graph.basic import COPY, Map, Reduce
from jitkern.graph.primitive import Implementation, Primitive, implements
from jitkern.graph.tensor import number
from jitkern.runtime.plan import Plan
from jitkern.runtime.views import FLOATS, Buffer, View
from jitkern.vector.dtypes import STORAGE
from jitkern.x86 import Isa

_SIGNED = {"uint32": "int32", "uint64": "int64"}


@implements(Map, Reduce)
class Fusible(Implementation[Map | Reduce]):
    """One map or reduction. `fuse` turns it into part of a `Loop`, or of an epilogue."""

    def can_use(self) -> bool | str:
        attrs, (output,) = self.attrs, self.outputs
        dtypes = attrs.dtypes if isinstance(attrs, Map) else (attrs.dtype,)
        for dtype in () if self._moves_bits() else (*dtypes, output.dtype, *(x.dtype for x in self.inputs)):
            if dtype not in STORAGE:
                return f"vectors do not hold {dtype}"
        if isinstance(attrs, Reduce):
            (x,) = self.inputs
            if x.size == 0 and output.size != 0:
                return "there is nothing to reduce"
            return (
                attrs.operation != "argmax"
                or x.shape[attrs.axes[0]] < LAST_POSITION
                or "positions need 64 bits"
            )
        if attrs.operation.vector is None:
            return f"{attrs} has no vector form"
        on_floats = all(dtype in FLOATS for dtype in dtypes if dtype != "bool") and dtypes[-1] != "bool"
        return on_floats or attrs.operation.integers or f"{attrs} is only generated for floats"

    def _moves_bits(self) -> bool:
        """Tell whether this copies into a dtype that vectors lack, which its signed twin can do."""
        source, dtype = self.inputs[0], self.outputs[0].dtype
        is_copy = isinstance(self.attrs, Map) and self.attrs.operation is COPY
        return is_copy and dtype in _SIGNED and source.dtype in (dtype, "int64")

    def statement(self) -> Statement:
        """Return the work, on views of one shape that have no axes of one element."""
        attrs, (output,) = self.attrs, self.outputs
        shape = output.shape if isinstance(attrs, Map) else self.inputs[0].shape
        if self._moves_bits():
            signed = [
                view._replace(dtype=_SIGNED.get(view.dtype, view.dtype)) for view in (*self.inputs, output)
            ]
            statement = Statement(IDENTITY, (signed[1].dtype,), (signed[0],), signed[1])
        elif isinstance(attrs, Map):
            operation = IDENTITY if attrs.operation is COPY else attrs.operation
            statement = Statement(operation, attrs.dtypes, self.inputs, output)
        elif shape != output.shape:
            statement = Statement(attrs.operation, (attrs.dtype,), self.inputs, output)
        else:
            source = number(0).view if attrs.operation == "argmax" else self.inputs[0]
            statement = Statement(IDENTITY, (output.dtype,), (source,), output)
        axes = [axis for axis, size in enumerate(shape) if size != 1]
        return statement.moved(lambda view: view.broadcast_to(shape).transpose(axes))


class Fused(Primitive):
    """Names the operations of a loop, for `explain`."""

    def __init__(self, parts: Sequence[object]) -> None:
        object.__setattr__(self, "parts", parts)

    def __str__(self) -> str:
        return ", ".join(map(str, vars(self)["parts"]))


class Loop(Implementation[Any]):
    """Statements that run together. Results that only they read stay in registers."""

    def __init__(self, attrs: Fused, statements: Sequence[Statement], kept: set[Buffer], isa: Isa) -> None:
        inputs: dict[Buffer, View] = {}
        outputs: dict[Buffer, View] = {}
        for statement in statements:
            read = (view for view in statement.inputs if view.buffer not in outputs)
            inputs |= {view.buffer: view for view in read}
            outputs[statement.output.buffer] = statement.output
        super().__init__(attrs, list(inputs.values()), [outputs[b] for b in outputs if b in kept], isa)
        self.statements, self.kept = statements, kept

    def lower(self, plan: Plan) -> None:
        transposing = self._as_transposing_copy()
        if transposing:
            transposing.lower(plan)
        else:
            lower_statements(plan, self.statements, self.kept)

    def _as_transposing_copy(self) -> TransposingCopy | None:
        if len(self.inputs) != 1 or len(self.outputs) != 1 or self.inputs[0].buffer is self.outputs[0].buffer:
            return None
        (source,), (target,) = self.inputs, self.outputs
        if any(s.operation is not IDENTITY or s.output.dtype != target.dtype for s in self.statements):
            return None
        converts_alike = source.dtype == target.dtype or target.dtype in ("float32", "float64")
        converts_alike |= source.dtype == "float32" and target.dtype in FLOATS
        return transposing_copy(source, target, self.isa) if converts_alike else None
