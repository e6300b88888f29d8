"""Maps and reductions on views of one shape, and the flow of values among them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np

from jitkern.generators.formula import COPY, Formula, Input, Literal, Operation, Term
from jitkern.runtime.sizes import Size
from jitkern.runtime.views import FLOATS, HALF_FLOATS, Buffer, View
from jitkern.vector import Vec
from jitkern.vector.convert import pack, unpack
from jitkern.vector.dtypes import STORAGE


class Statement(NamedTuple):
    """`output = operation(*inputs)`, where a string names a fold: a reduction such as "sum".

    All the views have one shape. A fold runs over the axes along which its output stands still.
    """

    operation: Operation | str
    dtypes: tuple[str, ...]  # that the inputs are converted to
    inputs: tuple[View, ...]
    output: View

    def moved(self, move: Callable[[View], View]) -> Statement:
        """Return the statement on other views."""
        return self._replace(inputs=tuple(map(move, self.inputs)), output=move(self.output))


class Load(NamedTuple):
    """The elements of one of the flow's views, wanted as `dtype`."""

    view: int
    dtype: str


class Fold(NamedTuple):
    """The reduction of an earlier value."""

    operation: str
    operand: int
    dtype: str


Value: TypeAlias = Load | Literal | Term | Fold


def still_axes(view: View) -> tuple[int, ...]:
    """Return the axes along which a view repeats its elements."""
    return tuple(axis for axis in range(view.ndim) if view.strides[axis] == 0 and view.shape[axis] != 1)


def register_dtype(dtype: str) -> str:
    """Return the dtype of the vectors that hold `dtype`."""
    return STORAGE[dtype][1]


class Flow:
    """Statements as values that refer to earlier values. Only buffers in `kept` are stored.

    A buffer that is written must be accessed through one view.
    """

    def __init__(self, statements: Sequence[Statement], kept: set[Buffer]) -> None:
        self.views: list[View] = []
        self.values: list[Value] = []
        self.dtypes: list[str] = []  # of each value, in registers
        self.stores: dict[int, int] = {}  # the value that each written view ends with
        self._views_of: defaultdict[Buffer, list[int]] = defaultdict(list)
        self._written: dict[Buffer, int] = {}
        self._loads: dict[Load, int] = {}
        for statement in statements:
            stored = self._compute(statement)
            self._written[statement.output.buffer] = self._as_read_back(stored, statement)
            if statement.output.buffer in kept:
                self.stores[self.view_index(statement.output)] = stored

    def view_index(self, view: View) -> int:
        """Return the position of a view in `views`, to which it is added if it is new."""
        for index in self._views_of[view.buffer]:
            if self.views[index].same_elements(view):
                return index
        self._views_of[view.buffer].append(len(self.views))
        self.views.append(view)
        return len(self.views) - 1

    def operands(self, index: int) -> tuple[int, ...]:
        """Return the values that one is computed from."""
        value = self.values[index]
        if isinstance(value, Fold):
            return (value.operand,)
        return value.operands if isinstance(value, Term) else ()

    def formula(self, results: Sequence[int], given: Callable[[int], bool]) -> tuple[Formula, list[int]]:
        """Return the formula of some values, and its inputs: the loads and the `given` values it rests on."""
        needed, pending = set(results), list(results)
        while pending:
            index = pending.pop()
            fresh = set() if given(index) else set(self.operands(index)) - needed
            needed |= fresh
            pending += fresh
        position = {index: place for place, index in enumerate(sorted(needed))}
        terms: list[Input | Literal | Term] = []
        inputs: list[int] = []
        for index in position:
            value = self.values[index]
            if isinstance(value, Literal):
                terms.append(value)
            elif isinstance(value, Term) and not given(index):
                terms.append(value._replace(operands=tuple(position[each] for each in value.operands)))
            else:
                terms.append(Input(len(inputs)))
                inputs.append(index)
        return Formula(tuple(terms), tuple(position[index] for index in results)), inputs

    def _add(self, value: Value, dtype: str) -> int:
        self.values.append(value)
        self.dtypes.append(register_dtype(dtype))
        return len(self.values) - 1

    def _read(self, view: View, dtype: str) -> int:
        number = view.buffer.number
        if view.buffer in self._written:
            return self._written[view.buffer]
        if number is not None and not isinstance(number, Size):
            with np.errstate(invalid="ignore"):
                whole = dtype not in FLOATS and dtype != "bool"
                return self._add(Literal(int(np.array(number).astype("int64")) if whole else number), dtype)
        load = Load(self.view_index(view), register_dtype(view.dtype if dtype == "bool" else dtype))
        if load not in self._loads:
            self._loads[load] = self._add(load, load.dtype)
        return self._loads[load]

    def _compute(self, statement: Statement) -> int:
        operation, dtypes, inputs, output = statement
        if operation is COPY and _narrows_float(inputs[0].dtype, output.dtype):
            dtypes = (inputs[0].dtype if inputs[0].dtype == "float64" else "float32",)  # so as to round once
        operands = tuple(self._read(view, dtype) for view, dtype in zip(inputs, dtypes, strict=True))
        if isinstance(operation, str):
            fold = Fold(operation, operands[0], register_dtype(dtypes[0]))
            if operation == "argmax":
                return self._add(fold, "int32")
            value = self._add(fold, fold.dtype)
        else:
            value = self._add(Term(operation, operands, dtypes), dtypes[-1])
        if output.dtype in _WRAPS and not _fits(statement):
            return self._add(Term(_WRAPS[output.dtype], (value,), ("int32",)), "int32")
        if output.dtype != dtypes[-1] and STORAGE[output.dtype][0] != 2:
            return self._add(Term(COPY, (value,), (output.dtype,)), output.dtype)
        return value

    def _as_read_back(self, value: int, statement: Statement) -> int:
        """Round a cast to a narrow float as memory would. Other results keep the precision of registers."""
        target = statement.output.dtype
        if statement.operation is COPY and _narrows_float(statement.inputs[0].dtype, target):
            return self._add(Term(_rounding(target), (value,), (self.dtypes[value],)), target)
        return value


def _fits(statement: Statement) -> bool:
    """Tell whether the values of a statement's result lie within the range of its small integer dtype."""
    operation, dtypes, inputs, output = statement
    if operation is COPY and dtypes[0] == output.dtype and inputs[0].dtype in ("bool", *_WRAPS):
        return bool(np.can_cast(inputs[0].dtype, output.dtype))
    return getattr(operation, "name", "") == f"saturate_{output.dtype}"


def _narrows_float(source: str, target: str) -> bool:
    return target in HALF_FLOATS and source != target


@cache
def _rounding(storage: str) -> Operation:
    def rounded(x: Vec) -> Vec:
        return unpack(x.b, pack(x, storage), storage, x.lanes)

    return Operation(f"round to {storage}", lambda x: x.astype(storage), rounded, cost=4)


def _wrapping(storage: str) -> Operation:
    spare_bits = 32 - 8 * STORAGE[storage][0]

    def wrapped(x: Vec) -> Vec:
        return x & (2 ** (32 - spare_bits) - 1) if storage[0] == "u" else x << spare_bits >> spare_bits

    return Operation(f"wrap to {storage}", lambda x: x.astype(storage), wrapped, cost=2, integers=True)


_WRAPS = {storage: _wrapping(storage) for storage in ("int8", "uint8", "int16", "uint16")}
