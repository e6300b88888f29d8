"""Memory for large results, used again once nothing refers to it.

The C library maps blocks from 32 MiB up afresh each time, and touching new pages costs more than most
kernels' work. Two blocks are kept, since `y = f(x)` in a loop still holds the last result during a call.
"""

import sys
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

SMALLEST, LARGEST = 32 << 20, 256 << 20

recent: deque[NDArray[Any]] = deque(maxlen=2)


def take(count: int) -> NDArray[Any]:
    """Return `count` uninitialized bytes."""
    if not SMALLEST <= count <= LARGEST:
        return np.empty(count, np.uint8)
    fresh = object()  # held as `block` is, so it shows how this interpreter counts a lone reference
    for _ in range(len(recent)):
        with suppress(IndexError):  # another thread took the last one
            block = recent.popleft()
            is_free = block.size == count and sys.getrefcount(block) == sys.getrefcount(fresh)
            recent.append(block)
            if is_free:
                return block
    block = np.empty(count, np.uint8)
    recent.append(block)
    return block
