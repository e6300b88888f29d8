"""Runs simple phases on bools and small integers as memory holds them, without widening each element."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from jitkern.generators.formula import Input, Literal, Term
from jitkern.generators.rows.elements import BY_A_NUMBER, OPERATIONS, Elements
from jitkern.generators.rows.operands import STILL, UNIT, Known, Operand, Operands, Pointers, Span
from jitkern.generators.rows.phases import Phase
from jitkern.vector import Vec, halves
from jitkern.vector.convert import unpack
from jitkern.vector.lanes import pack_pair

_SIZES = {"bool": 1, "uint8": 1, "int8": 1, "uint16": 2, "int16": 2}
_WRAP = "wrap to "


def word_size(phase: Phase, operands: Sequence[Operand], axis: int) -> int:
    """Return the bytes of each element, if `run_words` can do a phase along an axis; or else 0."""
    ports = [*phase.sources, *(port for port in phase.targets if not port.fold)]
    if any(port.carried or port.place >= len(operands) for port in ports):
        return 0
    numbers = [port for port in phase.sources if operands[port.place].steps[axis] == STILL]
    inputs = [operands[port.place] for port in phase.sources if port not in numbers]
    arrays = inputs + [operands[port.place] for port in phase.stores]
    terms = [term for term in phase.formula.terms if isinstance(term, Term) and not _wraps(term)]
    still = [Input(phase.sources.index(port)) for port in numbers]
    is_dense = all(x.steps[axis] == UNIT for x in arrays)
    if not is_dense or any(port.dtype != "int32" for port in numbers + phase.stores):
        return 0
    for term in terms:
        last = phase.formula.terms[term.operands[-1]]
        by_number = isinstance(last, Literal) or last in still
        if term.operation.name not in (OPERATIONS | BY_A_NUMBER if by_number else OPERATIONS):
            return 0
    dtypes = [*(x.dtype for x in arrays), *(dtype for term in terms for dtype in term.dtypes)]
    sizes = {_SIZES.get(dtype, 0) for dtype in dtypes if dtype != "bool"}
    if not sizes or any(x.dtype == "bool" for x in inputs):
        sizes.add(1)
    can_fold = not phase.folds or (inputs and _can_fold(phase, operands, axis))
    return sizes.pop() if len(sizes) == 1 and can_fold else 0


def has_narrow_extreme(phase: Phase, operands: Sequence[Operand], axis: int) -> bool:
    """Tell whether a phase only takes one maximum or minimum, of elements that can stay narrow."""
    is_extreme = [port.fold for port in phase.targets] in (["max"], ["min"])
    return is_extreme and word_size(phase, operands, axis) > 0


def _can_fold(phase: Phase, operands: Sequence[Operand], axis: int) -> bool:
    for port, dtype in zip(phase.targets, result_dtypes(phase, operands, axis), strict=True):
        is_extreme = port.fold in ("min", "max") or (port.fold == "argmax" and len(phase.targets) == 1)
        is_count = (port.fold, port.dtype) == ("sum", "int64") and dtype in ("bool", "uint8")
        if not is_count and not (is_extreme and port.dtype == "int32" and dtype in _SIZES):
            return False
    return True


def result_dtypes(phase: Phase, operands: Sequence[Operand], axis: int) -> list[str]:
    """Return the dtype whose values each result has, or "" if it is no function of the elements."""

    def dtype(term: Input | Literal | Term) -> str:
        if isinstance(term, Term):
            return term.operation.name.removeprefix(_WRAP) if _wraps(term) else term.dtypes[-1]
        if not isinstance(term, Input) or (port := phase.sources[term.position]).carried:
            return ""
        return operands[port.place].dtype if operands[port.place].steps[axis] != STILL else ""

    return [dtype(phase.formula.terms[index]) for index in phase.formula.results]


def _wraps(term: Term) -> bool:
    return term.operation.name.startswith(_WRAP)


def run_words(memory: Operands, phase: Phase, pointers: Pointers, span: Span, known: Known) -> Known | None:
    """Store a span's results, or return one vector for each fold; or return None if that takes widening."""
    b, operands, vector_bytes = memory.b, memory.operands, memory.b.isa.vector_bytes
    size, count = word_size(phase, operands, span.axis), span.vectors * memory.lanes
    narrowest = min((operands[port.place].itemsize for port in phase.stores), default=1)
    step = vector_bytes // narrowest  # the elements that fill a vector of each result
    if not size or span.tail is not None or count % step or (phase.folds and span.vectors < 16):
        return None
    results_at = partial(evaluate_words, memory, phase, pointers, span.axis, known)
    if phase.folds:
        results = map(results_at, range(0, count * size, vector_bytes))
        kinds = [Elements(b, dtype, size) for dtype in result_dtypes(phase, operands, span.axis)]
        folds = zip(phase.targets, kinds, *results, strict=True)
        return {port: [_fold(kind, port.fold, vectors, memory.lanes)] for port, kind, *vectors in folds}
    for first in range(0, count, step):
        results = map(results_at, range(first * size, (first + step) * size, vector_bytes))
        for port, *vectors in zip(phase.targets, *results, strict=True):
            itemsize = operands[port.place].itemsize
            for i, x in enumerate(vectors if itemsize == size else [pack_pair("vpackuswb", *vectors)]):
                b.store(pointers[port.place] + (first * itemsize + i * vector_bytes), x)
    return {}


def _fold(kind: Elements, fold: str, vectors: Sequence[Vec], lanes: int) -> Vec:
    """Fold elements until `lanes` are left. Only those are widened. For an argmax, return the maxima."""
    b = kind.b
    if fold == "sum":
        sums = [b.raw("vpsadbw", x, b.zeros("int32"), like=x).bitcast("int64") for x in vectors]
        return reduce(Vec.__add__, sums)
    combine = partial(kind.do, fold.removeprefix("arg"))
    x = reduce(combine, vectors)
    while 4 * x.lanes > lanes * kind.size:
        x = combine(*halves(x))
    return unpack(b, x.view, kind.storage, lanes)


def evaluate_words(
    memory: Operands, phase: Phase, pointers: Pointers, axis: int, known: Known, at: int
) -> list[Vec]:
    """Emit a phase's formula on the vectors that start `at` bytes along an axis, as memory holds them."""
    b, size = memory.b, word_size(phase, memory.operands, axis)
    values: list[Any] = []
    numbers: set[int] = set()  # the values that are not yet spread over the elements
    bools: set[int] = set()  # and those that hold only 0 and 1

    def operand(index: int, kind: Elements) -> Vec:
        x, is_bool = values[index], kind.dtype == "bool"
        if index not in numbers:
            return kind.truth(x) if is_bool and index not in bools else x
        if is_bool and isinstance(x, Vec):
            return kind.full(b.derived(x, "truth", lambda: (x != 0).as_vec(4) & 1))
        return kind.full(bool(x) if is_bool else x)

    for index, term in enumerate(phase.formula.terms):
        if isinstance(term, Literal):
            numbers.add(index)
            values.append(term.value)
        elif isinstance(term, Input):
            port = phase.sources[term.position]
            if memory.operands[port.place].steps[axis] == STILL:
                numbers.add(index)
                values.append(_spread((known.get(port) or memory.read(port, pointers, Span(axis)))[0]))
            elif memory.operands[port.place].dtype == "bool":
                bools.add(index)
                values.append(Elements(b, "bool", size).truth(b.load(pointers[port.place] + at, "int32")))
            else:
                values.append(b.load(pointers[port.place] + at, "int32"))
        elif _wraps(term):
            values.append(values[term.operands[0]])
        else:
            kinds = [Elements(b, dtype, size) for dtype in term.dtypes]
            function = (OPERATIONS | BY_A_NUMBER)[term.operation.name]
            if term.dtypes[-1] == "bool":
                bools.add(index)
            values.append(function(kinds[-1], *map(operand, term.operands, kinds)))
    return [operand(index, Elements(b, "uint8", size)) for index in phase.formula.results]


def _spread(x: Vec) -> Vec:
    return x if x.lanes == x.b.lanes("int32") else x.b.derived(x, "spread", lambda: x.b.spread(x))
