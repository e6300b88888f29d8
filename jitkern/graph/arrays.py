"""Turns whatever users pass into NumPy arrays that kernels can read."""

import sys
from contextlib import suppress
from typing import Any

import numpy as np

from jitkern.runtime.views import ITEMSIZES, Array, dtype_name, numpy_dtype

MAX_RANK = 32


def as_array(name: str, value: Any) -> Array:
    """Return `value` as a plain array, on the same memory if it has any."""
    if type(value) in (np.ndarray, np.memmap):
        array: Array = value
    elif isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise TypeError(f"{name} is a masked array: fill it, or pass its data")
    elif isinstance(value, str) or value is None:
        raise TypeError(f"{name} must be an array or a number, not {value!r}")
    else:
        array = _convert(name, value)
    if dtype_name(array.dtype) not in ITEMSIZES:
        raise TypeError(f"{name} has dtype {array.dtype}: only floats, integers and bools are supported")
    if array.ndim > MAX_RANK:
        raise ValueError(f"{name} has {array.ndim} axes, and the limit is {MAX_RANK}")
    return array


def is_readable(array: Array) -> bool:
    """Tell whether generated code can read an array where it is."""
    return array.dtype.isnative and array.flags.aligned


def _convert(name: str, value: Any) -> Array:
    try:
        if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
            return _of_torch(value)
        if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__"):
            if not hasattr(value, "__array__"):
                return np.from_dlpack(value)
            if hasattr(value, "shape"):  # a tensor, whose `__array__` may copy; it serves where DLPack cannot
                with suppress(BufferError, RuntimeError):
                    return np.from_dlpack(value)
        array = np.asarray(memoryview(value) if isinstance(value, bytes) else value)
    except (ValueError, RuntimeError, BufferError) as error:
        kind = ValueError if isinstance(error, ValueError) else TypeError
        raise kind(f"{name} cannot be read as an array: {error}") from error
    if not isinstance(value, np.ndarray) and not isinstance(array.base, memoryview):
        array = array.view()  # it may be a copy, in which an update would be lost
        array.flags.writeable = False
    return array


def _of_torch(tensor: Any) -> Array:
    """Go through `numpy`, since DLPack's arrays are read-only in NumPy 2.0. Neither knows bfloat16."""
    torch = sys.modules["torch"]
    if tensor.dtype == torch.bfloat16 and not tensor.requires_grad:
        return _of_torch(tensor.view(torch.int16)).view(numpy_dtype("bfloat16"))
    array: Array = tensor.numpy()
    return array
