"""Writes a plan, and the conditions under which it may be reused, as a program for the entry stub."""

from __future__ import annotations

import array
import itertools
from collections.abc import Callable, Sequence
from types import CellType
from typing import Any, NamedTuple

import numpy as np

from jitkern.runtime import cpython as py
from jitkern.runtime import pool, workers
from jitkern.runtime.bindings import LENGTH, Binding, Shaped
from jitkern.runtime.patterns import ArrayOperand, Container, Fixed, NumberOperand, Pattern, Same
from jitkern.runtime.plan import Callback, Launch, Plan, Repeat, Step, float_bits
from jitkern.runtime.sizes import Dim, Size, bounds, now
from jitkern.runtime.stub import machine
from jitkern.runtime.stub.comparing import TO_FLOAT64
from jitkern.runtime.views import Array, Buffer, View, address, numpy_dtype

Operand = tuple[int, int]  # a slot of the frame, plus a constant

_MAX_GATHERED = (machine.RESULTS - machine.GATHERED) // 8
_MAX_RESULTS = (machine.SLOTS - machine.RESULTS) // 8


class Interface(NamedTuple):
    """How a plan meets a call."""

    pattern: Container  # the positional arguments, then those that `names` names
    names: tuple[str, ...]
    arguments: Sequence[View]  # one for each operand; the very same memory shares a buffer
    written: Sequence[int]  # the operands that the plan changes
    overlaps: frozenset[tuple[int, int]]  # (read, written) operands that meet, so that it copies the first
    ranges: dict[tuple[Buffer, float, float], bool]  # whether numbers must lie between bounds, or outside
    results: Sequence[View | int]  # a new array, or an operand
    returns: Pattern
    bindings: Sequence[Binding] = ()


class Program(NamedTuple):
    """The stub reads `words`. The rest keeps alive what those point to."""

    words: bytes
    plan: Plan
    interface: Interface
    objects: list[object]
    streak: Array  # what the stub notes of calls that repeat their run-time sizes


class BeyondStub(Exception):
    """The plan can only be run from Python."""


def _constant(value: int) -> Operand:
    return (machine.ZERO, value)


def _address_of(slot: Operand) -> Operand:
    return (machine.FRAME, slot[0])


class Writer:
    """Writes one program."""

    def __init__(self, plan: Plan, interface: Interface, handlers: dict[str, int]) -> None:
        self._plan, self._interface, self._handlers = plan, interface, handlers
        self._words: list[int] = []
        self._objects: list[object] = []
        self._free_slot = machine.SLOTS
        self._sizes: dict[int, Operand] = {}  # by id()
        self._addresses: dict[Buffer, Operand] = {}
        self._places: list[Operand] = []  # where each operand's object is
        self._pending: list[tuple[Operand, Dim]] = []  # words that must equal sizes still to be read
        self._symbols: list[Operand] = []
        self._numbers: set[Buffer] = set()
        self._arena = machine.ZERO

    def write(self, arrange: Callable[..., Any]) -> Program:
        """Return the program. `arrange` builds nested results from the arrays."""
        self._compare_call()
        streak = np.zeros(2, np.int64)
        if self._symbols:
            self._gather("settle", [_constant(now(self._plan.cost)), *self._symbols], address(streak))
        self._emit("commit")
        self._keep_nested_operands()
        self._allocate()
        self._run(self._plan.steps)
        self._return(arrange)
        words = array.array("q", self._words).tobytes()
        return Program(words, self._plan, self._interface, self._objects, streak)

    def _emit(self, handler: str, *operands: int | Operand) -> None:
        self._words.append(self._handlers[handler])
        for operand in operands:
            self._words += operand if isinstance(operand, tuple) else (operand,)

    def _slot(self, count: int = 1) -> int:
        self._free_slot += 8 * count
        if self._free_slot > machine.FRAME_BYTES:
            raise BeyondStub("it has too many operands")
        return self._free_slot - 8 * count

    def _result_of(self, handler: str, *operands: int | Operand) -> Operand:
        slot = self._slot()
        self._emit(handler, *operands, slot)
        return (slot, 0)

    def _copy(self, operand: Operand) -> Operand:
        """Return a new slot that starts with an operand's value."""
        return self._result_of("add", operand, _constant(0))

    def _keep(self, value: object) -> int:
        self._objects.append(value)
        return id(value)

    def _size(self, size: Dim) -> Operand:
        """Return the operand for a size, computing it here if that has not been done."""
        if not isinstance(size, Size) or (size.pinned and not size.operands):
            return _constant(int(now(size)))
        if id(size) not in self._sizes:
            if not size.operands:
                raise AssertionError("the counter of a repeat was compared, or used outside it")
            left, right = map(self._size, size.operands)
            if left[0] == right[0] == machine.ZERO:
                self._sizes[id(size)] = _constant(size.value)
            elif size.operation == "add":
                self._sizes[id(size)] = self._sum(left, right)
            else:
                self._sizes[id(size)] = self._result_of(size.operation, left, right)
            self._objects.append(size)
        return self._sizes[id(size)]

    def _sum(self, left: Operand, right: Operand) -> Operand:
        if machine.ZERO in (left[0], right[0]):
            return (left[0] + right[0], left[1] + right[1])
        return self._result_of("add", left, right)

    def _address(self, view: View) -> Operand:
        buffer = view.buffer
        if buffer in self._addresses:
            start = self._addresses[buffer]
        elif buffer.data is not None:
            start = _constant(address(buffer.data))
        elif isinstance(buffer.number, Size):
            start = _address_of(self._copy(self._size(buffer.number)))
        else:
            start = self._sum((self._arena, 0), self._size(self._plan.arena_offsets[buffer]))
        return self._sum(start, self._size(view.offset * view.itemsize))

    # Comparing the call

    def _compare_call(self) -> None:
        pattern, names, arguments = self._interface[:3]
        self._emit("form", len(pattern.items) - len(names), len(names))
        for index, name in enumerate(names):
            self._emit("value", (machine.NAMES, py.TUPLE_ITEMS + 8 * index), self._keep(name))
        for index, item in enumerate(pattern.items):
            self._compare(item, (machine.ARGUMENTS, 8 * index))
        for relation, left, right in list(self._plan.sizes.facts.values()):
            sides = self._size(left), self._size(right)
            if any(slot != machine.ZERO for slot, _ in sides):
                self._emit(relation, *sides)
        for place, size in self._pending:
            self._emit("holds", place, self._size(size))
        dtypes = {view.buffer: view.dtype for view in arguments}
        for (buffer, low, high), answer in self._interface.ranges.items():
            if dtypes[buffer] not in TO_FLOAT64:
                raise BeyondStub(f"it checks a {dtypes[buffer]} scalar")
            kind, bounds = list(TO_FLOAT64).index(dtypes[buffer]), (float_bits(low), float_bits(high))
            self._emit("within", self._addresses[buffer], kind, *bounds, answer)
        self._compare_extents()
        for binding in self._interface.bindings:
            free = self._free_slot
            self._compare_binding(binding)
            self._free_slot = free

    def _compare_binding(self, binding: Binding) -> None:
        owner, key, held = binding
        if owner.reference is not None:
            self._emit("holds", _constant(id(owner.reference) + py.VALUE), _constant(owner.identity))
        if key is LENGTH:
            assert isinstance(held, Fixed)
            self._emit("holds", _constant(owner.identity + py.LENGTH), _constant(held.value))
            return
        if isinstance(owner.value, list):  # its length has been compared
            place = (self._result_of("load", _constant(owner.identity + py.LIST_ITEMS))[0], 8 * key)
        else:
            kind = {CellType: "cell"}.get(type(owner.value), "attribute")
            handler = "entry" if isinstance(owner.value, dict) else kind
            place = _address_of(self._result_of(handler, owner.identity, id(key)))
        if isinstance(held, Shaped):
            dtype = py.word_at(id(held.dtype) + py.DTYPE_IDENTITY)
            lengths = [(8 * axis, length) for axis, length in enumerate(held.shape)]
            self._emit("array", place, id(held.kind), len(lengths), dtype, 0, self._slot(2), *lengths, -1)
        else:
            self._compare(held, place)

    def _compare(self, pattern: Pattern, place: Operand) -> None:
        if isinstance(pattern, ArrayOperand):
            self._compare_array(pattern, place)
        elif isinstance(pattern, NumberOperand):
            if pattern.dtype == "uint64":
                raise BeyondStub("it takes an integer past int64")
            number = self._result_of("instance", place, id(pattern.kind))
            in_object = pattern.kind not in (int, bool)
            value = (number[0], py.VALUE) if in_object else _address_of(self._result_of("integer", number))
            buffer = self._interface.arguments[len(self._places)].buffer
            self._addresses[buffer] = value
            self._numbers.add(buffer)
            self._places.append(place)
        elif isinstance(pattern, Container):
            self._compare_container(pattern, place)
        elif isinstance(pattern, Same):
            self._emit("holds", place, _constant(pattern.identity))
            if pattern.reference is not None:  # another object may get a dead one's address
                self._emit("holds", _constant(id(pattern.reference) + py.VALUE), _constant(pattern.identity))
        elif pattern.kind is float:
            number = self._result_of("instance", place, id(float))
            self._emit("holds", (number[0], py.VALUE), _constant(float_bits(pattern.value)))
        elif pattern.kind in (str, int) or issubclass(pattern.kind, np.integer | np.dtype):
            self._emit("value", place, id(pattern.value))
        else:
            self._emit("holds", place, _constant(id(pattern.value)))

    def _compare_array(self, pattern: ArrayOperand, place: Operand) -> None:
        index = len(self._places)
        view = self._interface.arguments[index]
        self._places.append(place)
        # The stride of an axis of one element means nothing.
        header = [
            *view.shape,
            *(s if now(n) > 1 else None for n, s in zip(view.shape, view.byte_strides, strict=True)),
        ]
        sizes = {8 * position: size for position, size in enumerate(header) if size is not None}
        fixed = {offset: now(size) for offset, size in sizes.items() if _is_fixed(size)}
        dtype = py.word_at(id(numpy_dtype(view.dtype)) + py.DTYPE_IDENTITY)
        flags = py.ALIGNED | (py.WRITABLE if index in self._interface.written else 0)
        slot = self._slot(2)  # for its data, and its shape
        self._emit("array", place, id(pattern.kind), view.ndim, dtype, flags, slot, *fixed.items(), -1)
        for offset, size in sizes.items():
            if isinstance(size, Size) and offset not in fixed:
                if size.operands or id(size) in self._sizes:
                    self._pending.append(((slot + 8, offset), size))
                else:
                    self._sizes[id(size)] = self._result_of("length", (slot + 8, offset), *size.bounds)
                    self._symbols.append(self._sizes[id(size)])
        if view.buffer in self._addresses:
            self._emit("equal", self._addresses[view.buffer], (slot, 0))
        self._addresses[view.buffer] = (slot, 0)

    def _compare_container(self, pattern: Container, place: Operand) -> None:
        slot, _ = self._result_of("instance", place, id(pattern.kind))
        self._emit("holds", (slot, py.LENGTH), _constant(len(pattern.items)))
        if pattern.kind is dict:
            cursor = self._slot(3)
            self._emit("add", _constant(0), _constant(0), cursor)
            for key, item in zip(pattern.keys, pattern.items, strict=True):
                self._emit("item", (slot, 0), (machine.FRAME, cursor))
                self._compare(key, (machine.FRAME, cursor + 8))
                self._compare(item, _address_of(self._copy((cursor + 16, 0))))
            return
        is_list = issubclass(pattern.kind, list)
        items = self._result_of("load", (slot, py.LIST_ITEMS)) if is_list else (slot, py.TUPLE_ITEMS)
        for index, item in enumerate(pattern.items):
            self._compare(item, (items[0], items[1] + 8 * index))

    def _compare_extents(self) -> None:
        """Require what is written to lie apart from every other array, but for those that are copied."""
        arguments = self._interface.arguments
        written = {arguments[index].buffer for index in self._interface.written}
        views = {view.buffer: view for view in arguments if written and now(view.size)}
        extents = {
            buffer: [self._sum(self._addresses[buffer], self._size(bound)) for bound in view.extent()]
            for buffer, view in views.items()
            if buffer not in self._numbers
        }
        meeting = [{arguments[index].buffer for index in pair} for pair in self._interface.overlaps]
        for first, second in itertools.combinations(extents, 2):
            if {first, second} in meeting:  # or this plan would make other calls pay for its copy
                self._emit("less", extents[first][0], extents[second][1])
                self._emit("less", extents[second][0], extents[first][1])
            elif first in written or second in written:
                self._emit("apart", *extents[first], *extents[second])

    # Running the plan

    def _gather(self, handler: str, operands: Sequence[Operand], *after: int) -> None:
        if len(operands) > _MAX_GATHERED:
            raise BeyondStub("a kernel has too many arguments")
        self._emit(handler, len(operands), *operands, *after)

    def _keep_nested_operands(self) -> None:
        """Keep alive what another thread could take out of its list or dict."""
        for index, place in enumerate(self._places):
            if place[0] != machine.ARGUMENTS:
                slot = self._slot(2)
                self._emit("keep", place, slot)
                self._places[index] = (machine.FRAME, slot)

    def _allocate(self) -> None:
        if len(self._interface.results) > _MAX_RESULTS:
            raise BeyondStub("it has too many results")
        for view in self._interface.results:
            if not isinstance(view, View):
                self._emit("pass_back", self._places[view])
                continue
            c_strides = View.new(view.shape, view.dtype).strides
            in_c_order = list(map(now, view.strides)) == list(map(now, c_strides))
            strides = _constant(0) if in_c_order else (machine.FRAME, machine.GATHERED + 32 + 8 * view.ndim)
            header = [view.buffer.size, id(numpy_dtype(view.dtype)), view.ndim]
            sizes = view.shape if in_c_order else view.shape + view.byte_strides
            slot = self._slot()
            self._gather("allocate", [*map(self._size, header), strides, *map(self._size, sizes)], slot)
            self._addresses[view.buffer] = (slot, 0)
        if self._plan.arena_offsets:
            self._arena, _ = self._result_of("arena", self._size(self._plan.arena_bytes))
        least, most = bounds(self._plan.cost)
        if most > machine.RELEASE_GIL_FROM:
            if least <= machine.RELEASE_GIL_FROM:
                self._emit("skip", _constant(machine.RELEASE_GIL_FROM), self._size(self._plan.cost), 8)
            self._emit("release_gil")

    def _run(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Callback):
                raise BeyondStub("a step runs on the reference")
            if isinstance(step, Repeat):
                self._repeat(step)
            else:
                self._launch(step)

    def _launch(self, step: Launch) -> None:
        values = [self._address(x) if isinstance(x, View) else self._size(x) for x in step.arguments]
        scratch = self._address(step.scratch) if step.scratch else _constant(0)
        work, threads = self._size(step.work), self._size(step.threads)
        if threads == _constant(1):
            self._gather("launch", [work, scratch, *values], step.code.address)
            return
        stride = self._size(step.scratch.shape[1] if step.scratch else 0)
        job = [
            _constant(step.code.address),
            (machine.FRAME, machine.GATHERED + workers.JOB_BYTES),
            work,
            threads,
        ]
        most = threads[1] if threads[0] == machine.ZERO else self._plan.threads
        self._gather(
            "share",
            [*job, self._size(step.chunks), scratch, stride, _constant(step.cost), *values],
            *pool.prepare(most),
        )

    def _repeat(self, step: Repeat) -> None:
        count = self._size(step.times)
        counter = self._copy(_constant(0))
        outside, top = dict(self._sizes), len(self._words)  # what the loop computes ends with it
        self._sizes[id(step.counter)] = counter
        self._emit("skip", counter, count, 0)
        body = len(self._words)
        self._run(step.steps)
        self._emit("add", counter, _constant(1), counter[0])
        self._emit("skip", _constant(0), _constant(0), 8 * (top - len(self._words) - 6))
        self._words[body - 1] = 8 * (len(self._words) - body)
        self._sizes = outside

    def _return(self, arrange: Callable[..., Any]) -> None:
        returns = self._interface.returns
        if any(self._handlers[name] in self._words for name in ("keep", "arena", "release_gil")):
            self._emit("clean_up")
        if isinstance(returns, Fixed):
            self._emit("pass_back", _constant(self._keep((returns.value,)) + py.TUPLE_ITEMS))
        elif isinstance(returns, Container):
            self._emit("pack")
            if returns.kind is not tuple or not all(isinstance(x, ArrayOperand) for x in returns.items):
                self._emit("arrange", self._keep(arrange))
        self._emit("return")


def _is_fixed(size: Dim) -> bool:
    if not isinstance(size, Size):
        return True
    return all(map(_is_fixed, size.operands)) if size.operands else size.pinned
