"""Matrix products."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def matmul(a: NDArray[Any], b: NDArray[Any], dtype: str) -> NDArray[Any]:
    """Return the product, computed in `dtype`."""
    result: NDArray[Any] = np.matmul(a.astype(dtype, copy=False), b.astype(dtype, copy=False))
    return result
