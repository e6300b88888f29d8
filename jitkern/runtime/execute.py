"""Runs a plan from Python, a cffi call a step: for first calls, and whatever the entry stub cannot."""

from collections.abc import Sequence

import numpy as np

from jitkern.runtime import pool
from jitkern.runtime.callback import Callback
from jitkern.runtime.plan import Launch, Plan, Repeat, Step
from jitkern.runtime.sizes import ARITHMETIC, Dim, Size, now
from jitkern.runtime.views import Array, Buffer, View, address, aligned_bytes, numpy_dtype


def new_array(view: View) -> Array:
    """Return an uninitialized, aligned array with the layout of a dense view."""
    memory = aligned_bytes(now(view.buffer.size))
    shape, strides = [now(size) for size in view.shape], [now(stride) for stride in view.byte_strides]
    return np.ndarray(shape, numpy_dtype(view.dtype), memory, strides=strides)


class Execution:
    """One run of a plan, on the arrays that stand for its arguments and results."""

    def __init__(self, plan: Plan, arrays: dict[Buffer, Array]) -> None:
        self._plan = plan
        self._arrays = dict(arrays)
        self._arena = aligned_bytes(now(plan.arena_bytes))
        self._counters: dict[int, int] = {}

    def run(self, steps: Sequence[Step] | None = None) -> None:
        """Run the steps in order."""
        for step in self._plan.steps if steps is None else steps:
            if isinstance(step, Launch):
                self._launch(step)
            elif isinstance(step, Repeat):
                for index in range(self._value(step.times)):
                    self._counters[id(step.counter)] = index
                    self.run(step.steps)
            else:
                step.run(self._words(step))

    def _launch(self, step: Launch) -> None:
        work = self._value(step.work)
        if work <= 0:
            return
        scratch = (self._address(step.scratch), now(step.scratch.shape[1])) if step.scratch else (0, 0)
        split = work, self._value(step.threads), self._value(step.chunks)
        if pool.run(step.code, self._words(step), *split, *scratch, step.cost):
            if step.on_error:
                step.on_error.run(self._words(step.on_error))
            raise ValueError(f"{step.code.key.name} refused its data")

    def _words(self, step: Launch | Callback) -> list[int]:
        return [self._address(x) if isinstance(x, View) else self._value(x) for x in step.arguments]

    def _value(self, size: Dim) -> int:
        if not isinstance(size, Size) or not self._counters:
            return int(now(size))
        if size.operands:
            return ARITHMETIC[size.operation](*map(self._value, size.operands))
        return self._counters.get(id(size), size.value)

    def _address(self, view: View) -> int:
        buffer = view.buffer
        if buffer not in self._arrays:
            if buffer.data is not None:
                self._arrays[buffer] = buffer.data
            elif isinstance(buffer.number, Size):
                self._arrays[buffer] = np.array(now(buffer.number), np.int64)
            else:
                self._arrays[buffer] = self._arena[now(self._plan.arena_offsets[buffer]) :]
        return address(self._arrays[buffer]) + self._value(view.offset) * view.itemsize
