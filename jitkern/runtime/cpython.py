"""What the entry stub knows of CPython's and NumPy's objects, and the check that it is true here."""

import ctypes
import sys
import weakref
from functools import cache
from typing import Any

import numpy as np

from jitkern.runtime.libc import immortal
from jitkern.runtime.views import address

# Offsets in bytes.
TYPE, LENGTH, TUPLE_ITEMS, LIST_ITEMS, BYTES_DATA = 8, 16, 24, 24, 32
VALUE = 16  # of a float or a NumPy scalar; of a weak reference or a cell; the first of a class's __slots__
VECTORCALL_OFFSET = 56  # in a type
ARRAY_DATA, ARRAY_NDIM, ARRAY_SHAPE, ARRAY_BASE, ARRAY_DTYPE, ARRAY_FLAGS = 16, 24, 32, 48, 56, 64
DTYPE_IDENTITY = 24  # one word holds a dtype's kind, byte order and number

ALIGNED, WRITABLE = 0x100, 0x400
HAS_VECTORCALL = 1 << 11  # a flag of types
_NEW_FROM_DESCR = 94  # in NumPy's table of C functions


def word_at(location: int) -> int:
    """Return the eight bytes at an address."""
    return ctypes.c_int64.from_address(location).value


def is_plain_cpython() -> bool:
    """Tell whether this is a 64-bit CPython with a GIL."""
    has_gil = "t" not in getattr(sys, "abiflags", "")
    return sys.implementation.name == "cpython" and sys.maxsize > 2**32 and has_gil


@cache
def layouts_are_known() -> bool:
    """Tell whether objects are laid out as the offsets above say."""
    if not is_plain_cpython() or object.__basicsize__ != VALUE:
        return False
    array = np.zeros(30, np.float32)[::2].reshape(3, 5)
    number, scalar, text, reference = 1.5, np.int64(7), b"\x2a" + bytes(7), weakref.ref(array)
    pair, row, mapping = (number, array), [number], {1: 2}
    fields = [
        (array, TYPE, id(np.ndarray)),
        (array, ARRAY_DATA, address(array)),
        (array, ARRAY_BASE, id(array.base)),
        (array, ARRAY_DTYPE, id(array.dtype)),
        (number, VALUE, int(np.float64(number).view(np.int64))),
        (scalar, VALUE, 7),
        (reference, VALUE, id(array)),
        (pair, LENGTH, 2),
        (pair, TUPLE_ITEMS + 8, id(array)),
        (row, LENGTH, 1),
        (mapping, LENGTH, 1),
        (text, BYTES_DATA, 42),
    ]
    if any(word_at(id(owner) + offset) != expected for owner, offset, expected in fields):
        return False
    shape = word_at(id(array) + ARRAY_SHAPE)
    return (
        word_at(id(array) + ARRAY_NDIM) & 0xFFFFFFFF == 2
        and word_at(id(array) + ARRAY_FLAGS) & (ALIGNED | WRITABLE) == ALIGNED | WRITABLE
        and word_at(id(array) + ARRAY_SHAPE + 8) == shape + 16  # the strides follow the shape
        and tuple(word_at(shape + 8 * index) for index in range(4)) == array.shape + array.strides
        and word_at(word_at(id(row) + LIST_ITEMS)) == id(number)
        and word_at(id(array.dtype) + DTYPE_IDENTITY).to_bytes(8, "little") == b"ff=\0\x0b\0\0\0"
    )


def new_array_function() -> int:
    """Return the address of PyArray_NewFromDescr."""
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    capsule = sys.modules["numpy._core._multiarray_umath"]._ARRAY_API
    return word_at(unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None) + 8 * _NEW_FROM_DESCR)


class _Member(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("type", ctypes.c_int),
        ("offset", ctypes.c_ssize_t),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class _Slot(ctypes.Structure):
    _fields_ = (("slot", ctypes.c_int), ("value", ctypes.c_void_p))


class _Spec(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("basicsize", ctypes.c_int),
        ("itemsize", ctypes.c_int),
        ("flags", ctypes.c_uint),
        ("slots", ctypes.c_void_p),
    )


@cache
def with_vectorcall(base: type) -> Any:
    """Return a subclass whose instances end in two more words, both 0 at first.

    Once the first is set, CPython calls that address in place of `__call__`. The second is for that code.
    """
    size_type, read_only, members_slot = 19, 1, 72
    members = (_Member * 2)(_Member(b"__vectorcalloffset__", size_type, base.__basicsize__, read_only))
    slots = (_Slot * 2)(_Slot(members_slot, ctypes.addressof(members)))
    name = f"{base.__module__}.{base.__name__}".encode()
    spec = immortal(_Spec(name, base.__basicsize__ + 16, 0, HAS_VECTORCALL, ctypes.addressof(slots)))
    create = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object)
    subclass = create(("PyType_FromSpecWithBases", ctypes.pythonapi))(ctypes.addressof(spec), (base,))
    subclass.__doc__ = base.__doc__
    return subclass
