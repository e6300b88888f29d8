"""Makes a call safe when the arrays that it writes share memory with others."""

from collections.abc import Sequence

import numpy as np

from jitkern.graph.arguments import Operand
from jitkern.runtime.views import Array, View


def separate(operands: Sequence[Operand], written: Sequence[int], views: Sequence[View]) -> list[Operand]:
    """Check the operands that will be written, and replace those that overlap them by copies."""
    result = list(operands)
    for index in written:
        name, target = operands[index].name, operands[index].passed
        if not target.flags.writeable:
            raise ValueError(f"{name} is written, so it must be a writable array")
        if _overlaps_itself(target):
            raise ValueError(f"{name} is written, so its elements must not overlap: strides {target.strides}")
        for position, other in enumerate(operands):
            source = other.passed
            if position == index or not np.may_share_memory(target, source):
                continue
            if position in written:
                if np.shares_memory(target, source):
                    raise ValueError(f"{name} and {other.name} are both written, so they must not overlap")
            elif views[position].buffer is not views[index].buffer:
                result[position] = Operand(other.name, private_copy(other.array))
    return result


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
