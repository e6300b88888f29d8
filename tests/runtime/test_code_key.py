import dataclasses
import enum
import gc
from typing import NamedTuple

import numpy as np
import pytest

from jitkern.runtime import key as key_module
from jitkern.runtime.key import CodeKey
from jitkern.x86 import AVX2, AVX512, Isa


@dataclasses.dataclass(frozen=True)
class Attributes:
    value: object
    comment: object = dataclasses.field(default=None, compare=False)


class Pair(NamedTuple):
    first: int
    second: int


class Mode(enum.IntEnum):
    SUM = 1
    MAX = 2


def key(attributes):
    return CodeKey.of("kernel", attributes, AVX2)


def test_different_attributes_have_different_keys():
    values = [
        1,
        1.0,
        True,
        "1",
        b"1",
        Mode.SUM,
        Mode.MAX,
        np.float32(1),
        np.float16(1),
        None,
        "None",
        0.0,
        -0.0,
    ]
    values += [(), ((),), (1, 2), ((1,), 2), (12,), Pair(1, 2), frozenset({1, 2}), ("a", "b"), ("a','b",)]
    values += [(0.9, 0.999), (0.5, 0.6), float("nan"), -float("nan"), Attributes(1), Attributes((1,))]
    values += [
        np.dtype("<f4"),
        np.dtype(">f4"),
        np.dtype("f8"),
        np.float32,
        "float32",
        np.add,
        abs,
        Pair,
        "\ud800",
    ]
    assert len({key(value) for value in values}) == len(values)
    isas = AVX2, AVX512, Isa("avx2", vnni=True)
    assert len({CodeKey.of(name, 1, isa) for name in "ab" for isa in isas}) == 6


def test_equal_attributes_have_equal_keys():
    assert key(Attributes((np.int32(3), np.float64(2)), comment=[])) == key(Attributes((3, 2.0)))
    assert key(float("nan")) == key(float("nan"))
    assert hash(key(np.dtype("float32"))) == hash(key(np.zeros(1, np.float32).dtype))


def test_equality_is_by_bytes_and_not_by_digest():
    assert key(1) != dataclasses.replace(key(2), digest=key(1).digest)


def test_a_redefined_function_or_class_has_another_key():
    def define():
        class Kernel:
            pass

        return Kernel, lambda: None

    gc.collect()
    known = len(key_module._identities)
    assert len({key(item) for _ in range(50) for item in define()}) == 100
    gc.collect()
    assert len(key_module._identities) <= known + 1


@pytest.mark.parametrize("value", [[1], {}, object(), np.zeros(2), dataclasses.make_dataclass("Open", [])()])
def test_mutable_attributes_are_refused(value):
    with pytest.raises(TypeError, match="code key"):
        key(Attributes(value))
