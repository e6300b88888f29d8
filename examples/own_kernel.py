"""Writing a kernel of your own: once in the vector language, and once in raw instructions.

python examples/own_kernel.py
"""

from dataclasses import dataclass

import numpy as np

import jitkern as jk
from jitkern.vector import fma
from jitkern.x86 import Label, Mem
from jitkern.x86.registers import eax, r8, r9, r10, rdi, rdx, rsi, xmm0


@dataclass(frozen=True)
class Lerp(jk.Kind):
    """x + weight * (y - x). The fields are what the code may depend on."""

    weight: float
    dtype: str = "float32"

    def reference(self, x, y):
        return x + self.weight * (y - x)

    def example(self):
        return np.zeros(8, self.dtype), np.zeros(8, self.dtype)


@jk.register(Lerp)
class VectorLerp(jk.JitCode):
    """Serves AVX-512 and AVX2, float32 and float64."""

    def can_use(self):
        return self.attrs.dtype in ("float32", "float64") or "it takes float32 or float64"

    def gen_code(self, b):
        dtype = self.attrs.dtype
        lanes, size = b.lanes(dtype), np.dtype(dtype).itemsize
        x, y, out = b.args(3)

        def step(i, count=None):
            start = b.load(x + i * size, dtype, count=count)
            end = b.load(y + i * size, dtype, count=count)
            b.store(out + i * size, fma(end - start, self.attrs.weight, start), count=count)

        with b.loop(b.begin, b.end - (lanes - 1), lanes) as i:
            step(i)
        step(i, count=b.end - i)  # a masked tail


@jk.register(Lerp)
class RawMidpoint(jk.JitCode):
    """One float32 at a time, for one weight. Registered last, it is asked first."""

    raw = True

    def can_use(self):
        return self.attrs == Lerp(0.5) or "it is for a weight of 0.5, in float32"

    def gen_code(self, asm):
        again = Label()  # on entry rdi is args, rsi is begin and rdx is end, which is past begin
        for position, register in enumerate((r8, r9, r10)):
            asm.MOV(register, Mem(8, rdi, 8 * position))
        asm.bind(again)
        asm.VMOVSS(xmm0, Mem(4, r8, 0, rsi, 4))
        asm.VADDSS(xmm0, xmm0, Mem(4, r9, 0, rsi, 4))
        asm.VMULSS(xmm0, xmm0, Mem(4, asm.constant(np.float32(0.5).tobytes())))
        asm.VMOVSS(Mem(4, r10, 0, rsi, 4), xmm0)
        asm.INC(rsi)
        asm.CMP(rsi, rdx)
        asm.JL(again)
        asm.XOR(eax, eax)  # success
        asm.RET()


def main():
    x, y = np.random.default_rng(0).standard_normal((2, 1003), np.float32)
    for attrs in (Lerp(0.25), Lerp(0.5)):
        print(attrs)
        for kernel in jk.candidates(attrs):
            np.testing.assert_allclose(kernel(x, y), attrs.reference(x, y), atol=1e-6)
            print(f"  {kernel.name}: {len(kernel.code)} bytes, and it agrees with NumPy")
    lerp = jk.kernel(Lerp(0.25))
    print(jk.explain(lerp, x, y))
    print(lerp.disassemble())


if __name__ == "__main__":
    main()
