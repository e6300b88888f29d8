"""The identity of a piece of code: everything that shapes it, as canonical bytes."""

import dataclasses
import enum
import itertools
import operator
import struct
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np
import xxhash

from jitkern.x86 import Isa


@dataclasses.dataclass(frozen=True, slots=True)
class CodeKey:
    """Identifies generated code. Keys are equal when their bytes are; the digest is only their hash."""

    name: str = dataclasses.field(compare=False)
    bytes: bytes
    digest: int = dataclasses.field(compare=False)

    @classmethod
    def of(cls, name: str, attributes: object, isa: Isa) -> "CodeKey":
        """Return the key of the code that generator `name` makes for `attributes` on `isa`.

        Attributes are nested frozen dataclasses, tuples and frozensets of numbers, strings, bytes, None,
        dtypes, enums, classes and functions. Types count: 1, 1.0 and True differ, and so do 0.0 and -0.0.
        """
        data = f"{name!r},{_describe_isa(isa)},{_describe(attributes)}".encode()
        return cls(name, data, xxhash.xxh3_64_intdigest(data))

    def __hash__(self) -> int:
        return self.digest

    def __repr__(self) -> str:
        return f"CodeKey({self.name!r}, {self.digest:016x})"


def _describe(value: object) -> str:
    """Return text that no different value has."""
    return _describer(type(value))(value)


_describe_isa = lru_cache(_describe)


def _make_describer(kind: type) -> Callable[[Any], str]:
    """Return the function that describes values of one type."""
    if kind in (int, bool, str, bytes, type(None)):
        return repr
    if issubclass(kind, enum.Enum):
        return lambda member: f"{_identity(kind)}.{member.name or member.value}"
    if issubclass(kind, float):
        return lambda number: "float:" + struct.pack(">d", number).hex()
    if issubclass(kind, np.dtype):
        return _describe_dtype
    if issubclass(kind, tuple):
        prefix = "" if kind is tuple else _identity(kind)
        return lambda items: f"{prefix}({','.join([_describer(type(item))(item) for item in items])})"
    if kind is frozenset:
        return lambda items: f"{{{','.join(sorted(map(_describe, items)))}}}"
    if dataclasses.is_dataclass(kind):
        return _dataclass_describer(kind)
    if hasattr(kind, "__index__") and not issubclass(kind, np.bool_ | np.ndarray):
        return lambda number: repr(operator.index(number))
    if issubclass(kind, np.generic):
        return lambda scalar: f"{_describe_dtype(scalar.dtype)}:{scalar.tobytes().hex()}"
    if kind is types.MethodType:
        return lambda method: f"{_identity(method.__func__)} of {_describe(method.__self__)}"
    if issubclass(kind, type | types.FunctionType | types.BuiltinFunctionType | np.ufunc):
        return _identity
    raise TypeError(
        f"a {kind.__qualname__} cannot be part of a code key: "
        "use numbers, strings, dtypes, tuples and frozen dataclasses"
    )


_describer: Callable[[type], Callable[[Any], str]] = lru_cache(maxsize=1024)(_make_describer)


def _dataclass_describer(kind: Any) -> Callable[[Any], str]:
    if not kind.__dataclass_params__.frozen:
        raise TypeError(f"{kind.__qualname__} must be a frozen dataclass to be part of a code key")
    prefix = _identity(kind)
    names = [field.name for field in dataclasses.fields(kind) if field.compare]

    def describe(instance: object) -> str:
        values = [getattr(instance, name) for name in names]
        return f"{prefix}({','.join([_describer(type(value))(value) for value in values])})"

    return describe


@lru_cache(maxsize=256)
def _describe_dtype(dtype: np.dtype[Any]) -> str:
    return f"dtype:{str(dtype)!r}"


_identities: dict[int, tuple[str, object]] = {}  # by id(): the text, and what keeps that id from going stale
_namesakes: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)


def _identity(definition: Any) -> str:
    """Name a class or function, with a number that tells it from earlier ones of the same name."""
    address = id(definition)
    if address not in _identities:
        name = getattr(definition, "__qualname__", definition.__name__)
        try:
            guard = weakref.ref(definition, partial(_identities.pop, address))
        except TypeError:  # a ufunc has no weak references
            guard = definition
        _identities.setdefault(address, (f"<{name!r}#{next(_namesakes[name])}>", guard))
    return _identities[address][0]
