"""Turns whatever users pass into NumPy arrays that kernels can read."""

import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from jitkern.runtime.views import ITEMSIZES, Array, dtype_name, numpy_dtype

MAX_RANK = 32


def as_array(name: str, value: Any) -> Array:
    """Return `value` as a plain array of a supported dtype, on the same memory if it has any."""
    array: Array = value if type(value) in (np.ndarray, np.memmap) else convert(name, value)
    if dtype_name(array.dtype) not in ITEMSIZES:
        is_foreign = array.dtype == object and not array.ndim
        found = f"is a {type(array.item()).__name__}" if is_foreign else f"has dtype {array.dtype}"
        raise TypeError(f"{name} {found}: only bools, integers and floats of up to 64 bits are supported")
    if array.ndim > MAX_RANK:
        raise ValueError(f"{name} has {array.ndim} axes, and the limit is {MAX_RANK}")
    return array


def is_readable(array: Array) -> bool:
    """Tell whether generated code can read an array where it is."""
    return array.dtype.isnative and array.flags.aligned


def readable_copy(array: Array) -> Array:
    """Return an aligned copy, in this machine's byte order."""
    return array.astype(array.dtype.newbyteorder("="))


def convert(name: str, value: Any) -> Array:
    """Return a plain array for something else. Warm calls come here, so the way is chosen once a type."""
    if value is None or isinstance(value, str):
        raise TypeError(f"{name} must be an array or a number, not {value!r}")
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise TypeError(f"{name} is a masked array: fill it, or pass its data")
    try:
        return _converter(value.__class__)(value)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        kind = ValueError if isinstance(error, ValueError) else TypeError
        raise kind(f"{name} cannot be read as an array: {error}") from error


@lru_cache
def _converter(kind: Any) -> Callable[[Any], Array]:
    if issubclass(kind, np.ndarray):
        return np.asarray
    if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
        return _of_torch
    if hasattr(kind, "__dlpack__"):
        return _of_tensor if hasattr(kind, "__array__") else np.from_dlpack
    return _of_anything


def _of_torch(tensor: Any) -> Array:
    """Go through `numpy`, since DLPack's arrays are read-only in NumPy 2.0. Neither knows bfloat16."""
    torch = sys.modules["torch"]
    if tensor.dtype is torch.bfloat16 and not tensor.requires_grad:
        return _of_torch(tensor.view(torch.int16)).view(numpy_dtype("bfloat16"))
    array: Array = tensor.numpy()
    return array


def _of_tensor(tensor: Any) -> Array:
    """Prefer DLPack, since a tensor's `__array__` may copy. Arrow's arrays, without a shape, do not."""
    try:
        return np.from_dlpack(tensor) if hasattr(tensor, "shape") else _of_anything(tensor)
    except (BufferError, RuntimeError):
        return _of_anything(tensor)


def _of_anything(value: Any) -> Array:
    array = np.asarray(memoryview(value) if isinstance(value, bytes) else value)
    if not isinstance(array.base, memoryview):
        array = array.view()  # it may be a copy, in which an update would be lost
        array.setflags(write=False)
    return array
