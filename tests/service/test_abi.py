"""Generated code keeps the System V calling convention, and leaves reference counts alone."""

import ctypes
import sys
import threading
from dataclasses import dataclass
from functools import partial
from itertools import repeat

import numpy as np
import pytest

import jitkern as jk
from fuzz import drawn, outcome
from fuzz_cases import ONE_OF_EACH_KIND
from jitkern.graph.function import public
from jitkern.graph.primitive import Implementation, Primitive, implements
from jitkern.graph.tensor import apply
from jitkern.runtime import cpython, libc
from jitkern.runtime.cache import map_code
from jitkern.runtime.workers import SAVED, enter, leave, word
from jitkern.x86 import REFERENCE, Assembler, Mem
from jitkern.x86.registers import eax, ecx, r8, r9, rax, rcx, rsp
from support import python_calls, threads

UPPER_HALVES = 0b0100_0100  # of what XGETBV says is in use: those of ymm0-15 and of zmm0-15
STATUS_FLAGS = 0x3F  # of MXCSR, which a function may raise


class Witness:
    """Calls native code with known values in the registers that it must keep, and checks them afterwards."""

    def __init__(self):
        asm = Assembler(REFERENCE)  # (four arguments, the function, where to report)
        enter(asm, 16)
        asm.MOV(word(rsp), r9)
        asm.STMXCSR(Mem(4, r9, 48))
        for number, register in enumerate(SAVED):
            asm.MOV(register, 0x5EED_0000_0000 + number)
        asm.CALL(r8)
        asm.MOV(r9, word(rsp))
        for number, register in enumerate(SAVED):
            asm.MOV(word(r9, 8 * number), register)
        asm.STMXCSR(Mem(4, r9, 56))
        asm.MOV(r8, rax)
        asm.MOV(ecx, 1)
        asm.XGETBV()
        asm.MOV(Mem(4, r9, 64), eax)
        asm.MOV(rax, r8)
        leave(asm, 16)
        asm.RET()
        self.code = map_code("witness", asm.finish())
        self.calls = 0

    def call(self, prototype, function, *arguments):
        report = np.zeros(9, np.int64)
        result = prototype(self.code.address)(*(*arguments, 0, 0)[:4], function, report.ctypes.data)
        assert report[:6].tolist() == [0x5EED_0000_0000 + number for number in range(6)]
        assert report[6] | STATUS_FLAGS == report[7] | STATUS_FLAGS
        assert not report[8] & UPPER_HALVES, "vzeroupper is missing"
        self.calls += 1
        return result


@pytest.fixture
def witness(native):
    with open("/proc/cpuinfo") as info:
        if "xgetbv1" not in info.read():
            pytest.skip("this CPU does not say which registers are in use")
    return Witness()


@pytest.mark.parametrize("count", [1, 3])
def test_kernels_and_the_pool_keep_the_convention(witness, monkeypatch, count):
    prototype, plain = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 7), libc.call
    watched = partial(witness.call, prototype)
    is_kernel = lambda: sys._getframe(2).f_code.co_name == "run"  # noqa: E731
    monkeypatch.setattr(libc, "call", lambda *values: (watched if is_kernel() else plain)(*values))
    with threads(count):
        for name in ONE_OF_EACH_KIND:
            outcome(getattr(jk, name), *drawn(name, [count], growth=count**3)[1:])
    assert witness.calls >= len(ONE_OF_EACH_KIND) // 2


@pytest.mark.parametrize("size", [3, 100_000])
def test_the_entry_stub_keeps_the_convention(witness, size):
    x = np.ones(size, np.float32)
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_int64] * 6)
    with threads(2):
        jk.var(x)
        entry = cpython.word_at(id(jk.var) + cpython.word_at(id(type(jk.var)) + cpython.VECTORCALL_OFFSET))
        arguments = np.array([id(x)])
        with python_calls() as calls:
            assert witness.call(prototype, entry, id(jk.var), arguments.ctypes.data, 1) == 0
    assert not calls


@dataclass(frozen=True)
class Probe(Primitive):
    """Fails unless its kernel is entered with an aligned stack."""


@implements(Probe)
class Probing(Implementation):
    def build(self, isa):
        asm = Assembler(isa)
        asm.LEA(rax, Mem(0, rsp, 8))
        asm.MOV(rcx, 15)
        asm.AND(rax, rcx)
        asm.RET()
        return map_code("probe", asm.finish())

    def lower(self, plan):
        plan.launch(self, list(self.outputs), work=1000, cost=10**6)


@pytest.mark.parametrize("count", [1, 3])
def test_kernels_are_entered_with_an_aligned_stack(native, count):
    probe = public()(lambda x: apply(Probe(), [x], (2,), "int8"))
    with threads(count):
        assert all(probe(np.ones(1)).shape == (2,) for _ in range(2000))


def test_every_kind_runs_on_a_small_stack(native):
    results = []
    calls = [(getattr(jk, name), *drawn(name, [1])[1:]) for name in ONE_OF_EACH_KIND]
    threading.stack_size(256 << 10)
    try:
        thread = threading.Thread(target=lambda: results.extend(outcome(*call) for call in calls * 2))
        thread.start()
    finally:
        threading.stack_size(0)
    thread.join()
    assert len(results) == 2 * len(ONE_OF_EACH_KIND)


def test_ten_million_warm_calls_leak_nothing():
    if jk.isa() == "reference":
        pytest.skip("this CPU has no entry stub")
    x, out, scale = np.ones(8, np.float32), np.ones(8, np.float32), 1.5
    nested = jk.jit(lambda tree: (tree["x"][0] * tree["scale"], None))
    tree = {"x": [x], "scale": scale}

    def counts_after(calls):
        for _ in repeat(None, calls):
            jk.add(x, x), jk.multiply(x, scale, out=out), jk.sum(x), jk.exp(x, out=out)
        for _ in repeat(None, calls // 50):
            nested(tree)
        return [
            sys.getrefcount(value) for value in (x, out, scale, x.dtype, jk.add)
        ], sys.getallocatedblocks()

    (before, blocks_before), (after, blocks_after) = counts_after(10_000), counts_after(2_500_000)
    assert before == after and blocks_after < blocks_before + 1000
