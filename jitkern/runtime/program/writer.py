"""Writes a whole program: after the conditions, the results' allocation and the plan's steps."""

from __future__ import annotations

import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitkern.runtime import cpython as py
from jitkern.runtime import pool, workers
from jitkern.runtime.callback import Callback
from jitkern.runtime.patterns import ArrayOperand, Container, Fixed
from jitkern.runtime.plan import Launch, Plan, Repeat, Step
from jitkern.runtime.program.conditions import Conditions
from jitkern.runtime.program.interface import Interface
from jitkern.runtime.program.table import BeyondStub, Operand, address_of, constant
from jitkern.runtime.sizes import Size, bounds, now
from jitkern.runtime.stub import machine
from jitkern.runtime.views import Array, View, address, numpy_dtype

_MAX_RESULTS = (machine.SLOTS - machine.RESULTS) // 8


class Program(NamedTuple):
    """The stub reads `words`. The rest keeps alive what those point to."""

    words: bytes
    plan: Plan
    interface: Interface
    objects: list[object]
    streak: Array  # what the stub notes of calls that repeat their run-time sizes


class Writer(Conditions):
    """Writes one program."""

    def write(self, arrange: Callable[..., Any]) -> Program:
        """Return the program. `arrange` builds nested results from the arrays."""
        self._compare_call()
        streak = np.zeros(2, np.int64)
        if self._symbols:
            self._gather("settle", [constant(now(self._plan.cost)), *self._symbols], address(streak))
        self._emit("commit")
        self._keep_nested_operands()
        self._allocate()
        self._release_gil_if_long()
        self._run(self._plan.steps)
        self._return(arrange)
        words = array.array("q", self._words).tobytes()
        return Program(words, self._plan, self._interface, self._objects, streak)

    def _address(self, view: View) -> Operand:
        buffer = view.buffer
        if buffer in self._addresses:
            start = self._addresses[buffer]
        elif buffer.data is not None:
            start = constant(address(buffer.data))
        elif isinstance(buffer.number, Size):
            start = address_of(self._copy(self._size(buffer.number)))
        else:
            start = self._sum((self._arena, 0), self._size(self._plan.arena_offsets[buffer]))
        return self._sum(start, self._size(view.offset * view.itemsize))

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
            strides = constant(0) if in_c_order else (machine.FRAME, machine.GATHERED + 32 + 8 * view.ndim)
            header = [view.buffer.size, id(numpy_dtype(view.dtype)), view.ndim]
            sizes = view.shape if in_c_order else view.shape + view.byte_strides
            slot = self._slot()
            self._gather("allocate", [*map(self._size, header), strides, *map(self._size, sizes)], slot)
            self._addresses[view.buffer] = (slot, 0)
        if self._plan.arena_offsets:
            self._arena, _ = self._result_of("arena", self._size(self._plan.arena_bytes))

    def _release_gil_if_long(self) -> None:
        least, most = bounds(self._plan.cost)
        if most > machine.RELEASE_GIL_FROM:
            if least <= machine.RELEASE_GIL_FROM:
                self._emit("skip", constant(machine.RELEASE_GIL_FROM), self._size(self._plan.cost), 8)
            self._emit("release_gil")

    def _run(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Callback):
                values = self._values(step)
                self._gather("call_python", values, self._keep(step.run_from_stub), len(values))
                self._release_gil_if_long()
            elif isinstance(step, Repeat):
                self._repeat(step)
            else:
                self._launch(step)

    def _values(self, step: Launch | Callback) -> list[Operand]:
        return [self._address(x) if isinstance(x, View) else self._size(x) for x in step.arguments]

    def _launch(self, step: Launch) -> None:
        values = self._values(step)
        scratch = self._address(step.scratch) if step.scratch else constant(0)
        work, threads = self._size(step.work), self._size(step.threads)
        if threads == constant(1):
            self._gather("launch", [work, scratch, *values], step.code.address)
            return
        stride = self._size(step.scratch.shape[1] if step.scratch else 0)
        job = [
            constant(step.code.address),
            (machine.FRAME, machine.GATHERED + workers.JOB_BYTES),
            work,
            threads,
        ]
        most = threads[1] if threads[0] == machine.ZERO else self._plan.threads
        self._gather(
            "share",
            [*job, self._size(step.chunks), scratch, stride, constant(step.cost), *values],
            *pool.prepare(most),
        )

    def _repeat(self, step: Repeat) -> None:
        count = self._size(step.times)
        counter = self._copy(constant(0))
        outside, top = dict(self._sizes), len(self._words)  # what the loop computes ends with it
        self._sizes[id(step.counter)] = counter
        self._emit("skip", counter, count, 0)
        body = len(self._words)
        self._run(step.steps)
        self._emit("add", counter, constant(1), counter[0])
        self._emit("skip", constant(0), constant(0), 8 * (top - len(self._words) - 6))
        self._words[body - 1] = 8 * (len(self._words) - body)
        self._sizes = outside

    def _return(self, arrange: Callable[..., Any]) -> None:
        returns = self._interface.returns
        if any(self._handlers[name] in self._words for name in ("keep", "arena", "release_gil")):
            self._emit("clean_up")
        if isinstance(returns, Fixed):
            self._emit("pass_back", constant(self._keep((returns.value,)) + py.TUPLE_ITEMS))
        elif isinstance(returns, Container):
            self._emit("pack")
            if returns.kind is not tuple or not all(isinstance(x, ArrayOperand) for x in returns.items):
                self._emit("arrange", self._keep(arrange))
        self._emit("return")
