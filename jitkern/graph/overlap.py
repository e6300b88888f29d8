"""Makes a call safe when the arrays that it writes share memory with others."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from jitkern.graph.arguments import Operand
from jitkern.runtime.program import Interface
from jitkern.runtime.views import Array, View


def overlaps(operands: Sequence[Operand], interface: Interface) -> frozenset[tuple[int, int]]:
    """Return the (read, written) operands that may share memory, but are not the very same elements."""
    buffers, written = [view.buffer for view in interface.arguments], interface.written
    changed = {buffers[index] for index in written}
    return frozenset(
        (read, index)
        for index in written
        for read, other in enumerate(operands)
        if buffers[read] not in changed and np.may_share_memory(other.array, operands[index].array)
    )


def check_written(operands: Sequence[Operand]) -> None:
    """Require each element of these operands to be writable, and to have memory of its own."""
    for operand in operands:
        name, array = operand.name, operand.passed
        if not array.flags.writeable:
            raise ValueError(f"{name} is written, so it must be a writable array")
        if _overlaps_itself(array):
            raise ValueError(f"{name} is written, so its elements must not overlap: strides {array.strides}")
    for first, second in combinations(operands, 2):
        if np.shares_memory(first.passed, second.passed):
            raise ValueError(f"{first.name} and {second.name} are both written, so they must not overlap")


def _overlaps_itself(array: Array) -> bool:
    """Tell whether an array's strides may bring two indices to one address."""
    reach = array.itemsize
    for stride, size in sorted((abs(s), n) for s, n in zip(array.strides, array.shape, strict=True) if n > 1):
        if stride < reach:
            return bool(array.size)
        reach += stride * (size - 1)
    return False


def private_copy(array: Array) -> Array:
    """Return a copy with the same strides, since the plan was made for those."""
    low, high = map(int, View.of(array).extent())
    clone = np.ndarray(array.shape, array.dtype, np.empty(high - low, np.uint8), -low, array.strides)
    np.copyto(clone, array)
    return clone
