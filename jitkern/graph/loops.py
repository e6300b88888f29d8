"""Maps and reductions as statements of the `rows` generator, and groups of them that run as one loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from jitkern.generators.formula import COPY
from jitkern.generators.rows.folds import LAST_POSITION
from jitkern.generators.rows.split import lower_statements
from jitkern.generators.rows.statements import Statement, still_axes
from jitkern.generators.rows.unsigned import as_signed
from jitkern.generators.transpose_plan import transposing_copy
from jitkern.graph.basic import Map, Reduce
from jitkern.graph.primitive import Implementation, Primitive, implements
from jitkern.graph.tensor import number
from jitkern.runtime.plan import Plan
from jitkern.runtime.views import FLOATS, Buffer, View
from jitkern.vector.dtypes import STORAGE


@implements(Map, Reduce)
class Fusible(Implementation[Map | Reduce]):
    """One map or reduction. `fuse` turns it into part of a `Loop`, or of an epilogue."""

    def can_use(self) -> bool | str:
        attrs, (output,) = self.attrs, self.outputs
        dtypes = attrs.dtypes if isinstance(attrs, Map) else (attrs.dtype,)
        if self._as_signed():
            return True
        for dtype in (*dtypes, output.dtype, *(x.dtype for x in self.inputs)):
            if dtype not in STORAGE:
                return f"vectors do not hold {dtype}"
        if isinstance(attrs, Reduce):
            too_long = attrs.operation == "argmax" and self.inputs[0].shape[attrs.axes[0]] >= LAST_POSITION
            return "positions need 64 bits" if too_long else True
        if attrs.operation.vector is None:
            return f"{attrs} has no vector form"
        on_floats = all(dtype in FLOATS for dtype in dtypes if dtype != "bool") and dtypes[-1] != "bool"
        return on_floats or attrs.operation.integers or f"{attrs} is only generated for floats"

    def _as_signed(self) -> Statement | None:
        """Return the work on signed twins, if this is a map on uint32 or uint64 that those can do."""
        if not isinstance(self.attrs, Map):
            return None
        return as_signed(self.attrs.operation, self.attrs.dtypes, self.inputs, self.outputs[0])

    def statement(self) -> Statement:
        """Return the work, on views of one shape that have no axes of one element."""
        attrs, (output,) = self.attrs, self.outputs
        shape = output.shape if isinstance(attrs, Map) else self.inputs[0].shape
        if isinstance(attrs, Map):
            statement = self._as_signed() or Statement(attrs.operation, attrs.dtypes, self.inputs, output)
        elif shape != output.shape:
            statement = Statement(attrs.operation, (attrs.dtype,), self.inputs, output)
        else:
            source = number(0).view if attrs.operation == "argmax" else self.inputs[0]
            statement = Statement(COPY, (output.dtype,), (source,), output)
        axes = [axis for axis, size in enumerate(shape) if size != 1]
        return statement.moved(lambda view: view.broadcast_to(shape).transpose(axes))


@dataclass(frozen=True)
class Fused(Primitive):
    """The maps and reductions of one loop."""

    parts: tuple[Map | Reduce, ...]

    def __str__(self) -> str:
        return ", ".join(map(str, self.parts))


class Loop(Implementation[Fused]):
    """Tasks that run together, as `statements`. Of their results, only those in `kept` reach memory."""

    def __init__(self, tasks: Sequence[Fusible], statements: Sequence[Statement], kept: set[Buffer]) -> None:
        inputs: dict[Buffer, View] = {}
        outputs: dict[Buffer, View] = {}
        for task in tasks:
            inputs |= {view.buffer: view for view in task.inputs if view.buffer not in outputs}
            outputs |= {view.buffer: view for view in task.outputs}
        stored = [view for view in outputs.values() if view.buffer in kept]
        super().__init__(
            Fused(tuple(task.attrs for task in tasks)), list(inputs.values()), stored, tasks[0].isa
        )
        self.statements, self.kept = statements, kept

    def lower(self, plan: Plan) -> None:
        statements, output = self.statements, self.statements[-1].output
        only_copies = len(self.outputs) == 1 and all(
            statement.operation is COPY and statement.output.dtype == output.dtype for statement in statements
        )
        source = self._to_copy_first(only_copies)
        if source and (copying := transposing_copy(source, output, self.isa)):
            copying.lower(plan)
            if only_copies:
                return
            statements = [s.moved(lambda x: output if x.same_elements(source) else x) for s in statements]
        lower_statements(plan, statements, self.kept)

    def _to_copy_first(self, only_copies: bool) -> View | None:
        """Return an input that may be copied to the last output, and then serve from there, in its order."""
        *earlier, last = self.statements
        output, written = last.output, {statement.output.buffer for statement in earlier}
        is_used = output.buffer in written or any(view.buffer is output.buffer for view in self.inputs)
        if is_used or output.buffer not in self.kept or still_axes(output):
            return None
        for view in (view for statement in self.statements for view in statement.inputs):
            is_narrow_copy = only_copies and view.itemsize < 4  # whose repeated rows can move as bytes
            if view.buffer in written or (still_axes(view) and not is_narrow_copy):
                continue
            if view.dtype == output.dtype and (only_copies or view.order[-1:] != output.order[-1:]):
                return view
            if only_copies and _converts_alike(view.dtype, output.dtype):
                return view
        return None


def _converts_alike(source: str, target: str) -> bool:
    """Tell whether a transposing copy converts as `astype` does."""
    return target in ("float32", "float64") or (source == "float32" and target in FLOATS)
