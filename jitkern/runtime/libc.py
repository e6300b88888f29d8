"""The cffi handle, and calls to native code by address."""

import ctypes
import os
from functools import cache
from typing import Any, TypeVar

import _cffi_backend

# The class behind cffi's out-of-line modules. It parses types in C, which keeps pycparser out of start-up.
ffi: Any = _cffi_backend.FFI()

Kept = TypeVar("Kept")

_FUNCTIONS = [ffi.typeof(f"int64_t(*)({', '.join(['int64_t'] * count) or 'void'})") for count in range(7)]


@cache
def address_of(symbol_name: str) -> int:
    """Return the address of a function or variable of libc or CPython."""
    process = _cffi_backend.load_library(None)
    return int(ffi.cast("uintptr_t", process.load_function(ffi.typeof("void *"), symbol_name)))


def call(address: int, *integers: int) -> int:
    """Call native code with up to six int64 arguments, without the GIL, and return rax."""
    result: int = ffi.cast(_FUNCTIONS[len(integers)], address)(*integers)
    return result


def checked_call(symbol_name: str, *integers: int) -> int:
    """Call a libc function that fails by returning -1, and raise its errno as an OSError."""
    result = call(address_of(symbol_name), *integers)
    if result & 0xFFFFFFFF == 0xFFFFFFFF:  # an int result fills only half of rax
        raise OSError(ffi.errno, f"{symbol_name}: {os.strerror(ffi.errno)}")
    return result


def immortal(value: Kept) -> Kept:
    """Keep an object through the interpreter's shutdown, during which native threads may still use it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value
