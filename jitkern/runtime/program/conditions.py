"""Writes the first part of a program: the conditions under which its plan serves a call."""

from __future__ import annotations

import itertools
from types import CellType

import numpy as np

from jitkern.runtime import cpython as py
from jitkern.runtime.bindings import LENGTH, MEMBERS, Binding, Shaped
from jitkern.runtime.patterns import ArrayOperand, Container, Fixed, NumberOperand, Pattern, Same
from jitkern.runtime.plan import float_bits
from jitkern.runtime.program.table import BeyondStub, Operand, Table, address_of, constant
from jitkern.runtime.sizes import Dim, Size, now
from jitkern.runtime.stub import machine
from jitkern.runtime.stub.comparing import TO_FLOAT64
from jitkern.runtime.views import numpy_dtype


class Conditions(Table):
    """On the way, these note where each operand and each run-time size is."""

    def _compare_call(self) -> None:
        pattern, names = self._interface.pattern, self._interface.names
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
        dtypes = {view.buffer: view.dtype for view in self._interface.arguments}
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
        if key is MEMBERS:
            raise BeyondStub("it captures a set or a deque")
        if owner.reference is not None:
            self._emit("holds", constant(id(owner.reference) + py.VALUE), constant(owner.identity))
        if key is LENGTH:
            assert isinstance(held, Fixed)
            self._emit("holds", constant(owner.identity + py.LENGTH), constant(held.value))
            return
        if isinstance(owner.value, list):  # its length has been compared
            place = (self._result_of("load", constant(owner.identity + py.LIST_ITEMS))[0], 8 * key)
        else:
            kind = {CellType: "cell"}.get(type(owner.value), "attribute")
            handler = "entry" if isinstance(owner.value, dict) else kind
            place = address_of(self._result_of(handler, owner.identity, id(key)))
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
            value = (number[0], py.VALUE) if in_object else address_of(self._result_of("integer", number))
            buffer = self._interface.arguments[len(self._places)].buffer
            self._addresses[buffer] = value
            self._numbers.add(buffer)
            if buffer in self._interface.number_sizes:
                self._read_size(value, self._interface.number_sizes[buffer])
            self._places.append(place)
        elif isinstance(pattern, Container):
            self._compare_container(pattern, place)
        elif isinstance(pattern, Same):
            self._emit("holds", place, constant(pattern.identity))
            if pattern.reference is not None:  # another object may get a dead one's address
                self._emit("holds", constant(id(pattern.reference) + py.VALUE), constant(pattern.identity))
        elif pattern.kind is float:
            number = self._result_of("instance", place, id(float))
            self._emit("holds", (number[0], py.VALUE), constant(float_bits(pattern.value)))
        elif pattern.kind in (str, int) or issubclass(pattern.kind, np.integer | np.dtype):
            self._emit("value", place, id(pattern.value))
        else:
            self._emit("holds", place, constant(id(pattern.value)))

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
                self._read_size((slot + 8, offset), size)
        if view.buffer in self._addresses:
            self._emit("equal", self._addresses[view.buffer], (slot, 0))
        self._addresses[view.buffer] = (slot, 0)

    def _read_size(self, place: Operand, size: Size) -> None:
        """Take a size from the word at a place; or compare that, if the size is known in another way."""
        if size.operands or size.pinned or id(size) in self._sizes:
            self._pending.append((place, size))
        else:
            self._sizes[id(size)] = self._result_of("length", place, *size.bounds)
            self._symbols.append(self._sizes[id(size)])

    def _compare_container(self, pattern: Container, place: Operand) -> None:
        slot, _ = self._result_of("instance", place, id(pattern.kind))
        self._emit("holds", (slot, py.LENGTH), constant(len(pattern.items)))
        if pattern.kind is dict:
            cursor = self._slot(3)
            self._emit("add", constant(0), constant(0), cursor)
            for key, item in zip(pattern.keys, pattern.items, strict=True):
                self._emit("item", (slot, 0), (machine.FRAME, cursor))
                self._compare(key, (machine.FRAME, cursor + 8))
                self._compare(item, address_of(self._copy((cursor + 16, 0))))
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


def _is_fixed(size: Dim) -> bool:
    if not isinstance(size, Size):
        return True
    return all(map(_is_fixed, size.operands)) if size.operands else size.pinned
