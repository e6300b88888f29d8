"""Users' own kinds and kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import numpy as np

from jitkern.graph import plans, primitive
from jitkern.graph.primitive import Implementation, Primitive
from jitkern.graph.tensor import Tensor, apply
from jitkern.runtime.cache import code_cache
from jitkern.runtime.code import Code
from jitkern.runtime.key import CodeKey
from jitkern.runtime.plan import Argument, Plan
from jitkern.runtime.sizes import Dim
from jitkern.vector import Builder
from jitkern.x86 import Assembler, Isa

MAX_NESTING = 16  # each level holds a frame of the entry stub, so the stack would end before Python's limit
_nesting = ContextVar("nesting", default=0)


@dataclass(frozen=True)
class Kind(Primitive):
    """The attributes of a new operation: a frozen dataclass that defines `reference` and `example`.

    Its kernels receive dense inputs of the dtypes that `example` shows, numbers included.
    """

    def result(self, *inputs: Any) -> tuple[Sequence[Dim], str]:
        """Check the inputs' shapes, and return the result's shape and dtype. By default all are alike."""
        first = inputs[0]
        for position, (given, sample) in enumerate(zip(inputs, self.example(), strict=True)):
            if given.shape != (expected := first.shape if np.ndim(sample) else ()):
                raise ValueError(f"argument {position} must have shape {expected}, not {given.shape}")
        return first.shape, first.dtype

    def call(self, *tensors: Any, **named: Any) -> Tensor:
        dtypes = [np.asarray(sample).dtype.name for sample in self.example()]
        if named or len(tensors) != len(dtypes) or any(tensor is None for tensor in tensors):
            raise TypeError(f"{type(self).__name__} takes {len(dtypes)} arrays or numbers, by position")
        for position, (tensor, dtype) in enumerate(zip(tensors, dtypes, strict=True)):
            if tensor.dtype != dtype and not tensor.weak:
                raise TypeError(f"argument {position} must be {dtype}, not {tensor.dtype}")
        inputs = [tensor.astype(dtype).dense() for tensor, dtype in zip(tensors, dtypes, strict=True)]
        return apply(self, inputs, *self.result(*inputs))

    def reference_step(self) -> Callable[..., Any]:
        """A user's reference may keep or change its arrays, and call kernels in turn."""

        def step(*arrays: Any) -> Any:
            if _nesting.get() >= MAX_NESTING:
                raise RecursionError(f"the reference of {self} is called inside {MAX_NESTING} others")
            context = copy_context()
            context.run(_nesting.set, _nesting.get() + 1)
            return context.run(self.reference, *map(np.copy, arrays))

        return step


class JitCode(Implementation[Any]):
    """A kernel of your own, for a built-in kind or a `Kind`. Define `gen_code`, and `jk.register` it.

    `can_use` sees `attrs`, `isa`, and the `inputs` and `outputs` of one call. `gen_code` sees only `attrs`,
    `isa` and `input_dtypes`, which are the code's key. With `raw`, it gets an `Assembler`, not a `Builder`.
    """

    raw: ClassVar[bool] = False
    input_dtypes: tuple[str | None, ...]

    def __init_subclass__(cls) -> None:
        cls.family = vars(cls).get("family", cls.__name__)

    def can_use(self) -> bool | str:
        """Return True, or the reason for declining."""
        return True

    def gen_code(self, b: Any) -> None:
        """Write `int64 kernel(args, begin, end, scratch)`, which does work items [begin, end)."""
        raise NotImplementedError(f"{type(self).__name__} must define gen_code")

    def arguments(self) -> Sequence[Argument]:
        """Return what the kernel finds in `args`: by default the address of each input, then the output's."""
        return [*self.inputs, *self.outputs]

    def work(self) -> Dim:
        """Return how many work items threads may share: by default the output's elements."""
        return self.outputs[0].size

    def check(self) -> bool | str:
        if not all(view.is_dense() for view in (*self.reads, *self.outputs)):
            return "it takes dense arrays in C order"
        return super().check()

    def lower(self, plan: Plan) -> None:
        elements = sum(view.size for view in (*self.reads, *self.outputs))
        plan.launch(self, self.arguments(), work=self.work(), cost=elements // 16)

    def build(self, isa: Isa) -> Code:
        """Return the machine code, from the cache if it is there."""
        generator = type(self)(self.attrs, (), (), isa)  # without this call's arrays, which the key lacks
        generator.input_dtypes = tuple(None if view is None else view.dtype for view in self.inputs)

        def generate() -> bytes:
            target = Assembler(isa) if self.raw else Builder(isa)
            generator.gen_code(target)
            return target.finish()

        key = CodeKey.of(type(self).__name__, (type(self), self.attrs, generator.input_dtypes), isa)
        return code_cache.get(key, generate)


Generator = TypeVar("Generator", bound=type[JitCode])


def register(kind: type[Primitive]) -> Callable[[Generator], Generator]:
    """Put the decorated `JitCode` class at the front of a kind's list of implementations."""
    if not (isinstance(kind, type) and issubclass(kind, Primitive)):
        raise TypeError(f"kind must be a class of attributes, as in @jk.register(jk.SeqPool), not {kind!r}")

    def add(generator: Generator) -> Generator:
        if not (isinstance(generator, type) and issubclass(generator, JitCode)):
            raise TypeError(f"only a subclass of jk.JitCode can be registered, not {generator!r}")
        primitive.implements(kind, first=True)(generator)
        plans.clear()
        return generator

    return add


def unregister(generator: type[JitCode]) -> None:
    """Take a class out of every list that it was registered in."""
    primitive.withdraw(generator)
    plans.clear()
