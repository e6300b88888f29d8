"""Kernel objects, the cache as users see it, and users' own kernels."""

import pickle
from dataclasses import dataclass

import numpy as np
import pytest

import jitkern as jk
from jitkern.runtime.cache import CacheLimit
from support import run_script


def test_a_kernel_is_the_same_object_on_every_hit(native):
    jk.cache_clear()
    kernel = jk.kernel(jk.SeqPool(width=64, mode="mean", dtype="float32"))
    assert jk.cache_info().misses >= 1
    before = jk.cache_info()
    assert jk.kernel(jk.SeqPool(64, "mean", np.float32)) is kernel
    assert jk.cache_info() == before._replace(hits=before.hits + 1)
    assert kernel.name == f"jit:{native}" and "vaddps" in kernel.disassemble() and kernel.code
    assert kernel.key != jk.kernel(jk.SeqPool(64, "sum")).key
    assert pickle.loads(pickle.dumps(kernel)) is kernel


def test_candidates_agree_and_end_in_the_reference(native, rng):
    x = rng.standard_normal((9, 20)).astype(np.float32)
    kernels = jk.candidates(jk.SeqPool(20, "max"))
    assert [kernel.name for kernel in kernels] == [
        *["jit:avx512"] * (native == "avx512"),
        "jit:avx2",
        "reference",
    ]
    for kernel in kernels:
        assert kernel.name in jk.explain(kernel, x)
        np.testing.assert_array_equal(kernel(x, out=np.empty(20, np.float32)), x.max(0))
        assert pickle.loads(pickle.dumps(kernel)).name == kernel.name


def test_a_kernel_refuses_other_arguments(level):
    kernel = jk.kernel(jk.SeqPool(8))
    kernel(np.ones((2, 8), np.float32))
    with pytest.raises(ValueError, match="width is 9"):
        kernel(np.ones((2, 9), np.float32))
    with pytest.raises(TypeError, match="float64"):
        kernel(np.ones((2, 8)))
    with pytest.raises(TypeError, match="attrs"):
        jk.kernel("seq_pool")


@pytest.mark.parametrize(
    "fields", [{"width": -1}, {"width": 1.5}, {"dtype": "complex64"}, {"mode": "median"}]
)
def test_bad_attributes_are_refused(fields):
    with pytest.raises((TypeError, ValueError), match=next(iter(fields))):
        jk.SeqPool(**{"width": 4} | fields)


def test_an_evicted_kernel_still_runs(native):
    kernel = jk.kernel(jk.SeqPool(5))
    jk.set_cache_limit(entries=3)
    try:
        for width in range(1, 12):
            assert jk.seq_pool(np.ones((3, width), np.float32)).tolist() == [3] * width
        assert jk.cache_info().entries <= 3 and len(jk.seq_pool.programs) <= 3
        assert kernel(np.ones((2, 5), np.float32)).tolist() == [2] * 5
    finally:
        jk.set_cache_limit(*CacheLimit())


def test_explain_gives_the_reason_for_declining(native):
    assert "declined: it does not take int32" in jk.explain(jk.seq_pool, np.ones((2, 3), np.int32))


def test_post_follows_what_it_captures(level):
    x, weight = np.ones((2, 4), np.float32), np.ones((3, 4), np.float32)
    scale = 0.0
    scaled = lambda v: v * scale  # noqa: E731

    class Options:
        factor = 0.0

    for scale in (1.0, 2.0, 2.0, 3.0, 1.0):
        Options.factor = scale
        assert jk.linear(x, weight, post=scaled)[0, 0] == 4 * scale
        assert jk.linear(x, weight, post=lambda v: v * Options.factor)[0, 0] == 4 * scale
    assert jk.linear(x, weight, post=jk.negative)[0, 0] == -4


@dataclass(frozen=True)
class Shift(jk.Kind):
    dtype: str = "float32"

    def reference(self, x, amount):
        return x + amount

    def example(self):
        return np.zeros(4, self.dtype), 1.0


@jk.register(Shift)
class ShiftCode(jk.JitCode):
    def gen_code(self, b):
        x, amount, out = b.args(3)
        with b.loop(b.begin, b.end) as i:
            total = b.load(x + i * 4, "float32", lanes=1) + b.broadcast(amount, "float64", "float32", lanes=1)
            b.store(out + i * 4, total)


def test_a_users_kind_gets_the_same_call_path(native):
    kernel = jk.kernel(Shift())
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    assert kernel.name == f"ShiftCode:{native}"
    for array, amount in ((x, 2.0), (x, 3.0), (x.T, 4)):
        np.testing.assert_array_equal(kernel(array, amount), array + amount)
    assert kernel.programs
    with pytest.raises(ValueError, match=r"argument 1 must have shape \(\)"):
        kernel(x, np.ones(2))
    with pytest.raises(TypeError, match="argument 1 must be float64"):
        kernel(x, np.float32(1))


def test_a_users_kernel_can_take_over_a_built_in_kind(native):
    x = np.arange(8, dtype=np.float32).reshape(1, 8)
    jk.seq_pool(x)

    @jk.register(jk.SeqPool)
    class OneRow(jk.JitCode):
        def can_use(self):
            return (self.inputs[0].shape[0] == 1 and self.inputs[1] is None) or "it copies one row"

        def gen_code(self, b):
            source, _, out = b.args(3)
            with b.loop(b.begin, b.end) as i:
                b.store_int(out + i * 4, b.load_int(source + i * 4, "int32"), "int32")

    try:
        assert "OneRow:" in jk.explain(jk.seq_pool, x).splitlines()[0]
        assert jk.seq_pool(x).tolist() == x[0].tolist()
        assert "it copies one row" in jk.explain(jk.seq_pool, x.reshape(2, 4))
    finally:
        jk.unregister(OneRow)
    assert "OneRow" not in jk.explain(jk.seq_pool, x)


def test_the_example_runs(native):
    assert "RawMidpoint" in run_script(
        "import runpy; runpy.run_path('examples/own_kernel.py', run_name='__main__')"
    )
