"""The instruction sets that code is generated for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Isa:
    """A target: "avx512" (F, VL, BW, DQ), "avx2" (with FMA, F16C, BMI1, BMI2) or "reference" (no vectors).

    `vnni` adds the integer dot products (AVX-VNNI on avx2), and `bf16` adds AVX512-BF16.
    """

    name: str
    vnni: bool = False
    bf16: bool = False

    @property
    def vector_bytes(self) -> int:
        """The size of the widest vector register."""
        return {"avx512": 64, "avx2": 32, "reference": 0}[self.name]

    @property
    def registers(self) -> int:
        """The number of vector registers."""
        return 32 if self.name == "avx512" else 16


AVX512 = Isa("avx512")
AVX2 = Isa("avx2")
REFERENCE = Isa("reference")
