"""Every register by its usual name."""

from jitkern.x86.operands import Reg


def _eight(kind: str, first: int) -> list[Reg]:
    return [Reg(kind, index) for index in range(first, first + 8)]


rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi = _eight("r64", 0)
r8, r9, r10, r11, r12, r13, r14, r15 = _eight("r64", 8)
eax, ecx, edx, ebx, esp, ebp, esi, edi = _eight("r32", 0)
r8d, r9d, r10d, r11d, r12d, r13d, r14d, r15d = _eight("r32", 8)
ax, cx, dx, bx, sp, bp, si, di = _eight("r16", 0)
r8w, r9w, r10w, r11w, r12w, r13w, r14w, r15w = _eight("r16", 8)
al, cl, dl, bl, spl, bpl, sil, dil = _eight("r8", 0)
r8b, r9b, r10b, r11b, r12b, r13b, r14b, r15b = _eight("r8", 8)

xmm0, xmm1, xmm2, xmm3, xmm4, xmm5, xmm6, xmm7 = _eight("xmm", 0)
xmm8, xmm9, xmm10, xmm11, xmm12, xmm13, xmm14, xmm15 = _eight("xmm", 8)
xmm16, xmm17, xmm18, xmm19, xmm20, xmm21, xmm22, xmm23 = _eight("xmm", 16)
xmm24, xmm25, xmm26, xmm27, xmm28, xmm29, xmm30, xmm31 = _eight("xmm", 24)

ymm0, ymm1, ymm2, ymm3, ymm4, ymm5, ymm6, ymm7 = _eight("ymm", 0)
ymm8, ymm9, ymm10, ymm11, ymm12, ymm13, ymm14, ymm15 = _eight("ymm", 8)
ymm16, ymm17, ymm18, ymm19, ymm20, ymm21, ymm22, ymm23 = _eight("ymm", 16)
ymm24, ymm25, ymm26, ymm27, ymm28, ymm29, ymm30, ymm31 = _eight("ymm", 24)

zmm0, zmm1, zmm2, zmm3, zmm4, zmm5, zmm6, zmm7 = _eight("zmm", 0)
zmm8, zmm9, zmm10, zmm11, zmm12, zmm13, zmm14, zmm15 = _eight("zmm", 8)
zmm16, zmm17, zmm18, zmm19, zmm20, zmm21, zmm22, zmm23 = _eight("zmm", 16)
zmm24, zmm25, zmm26, zmm27, zmm28, zmm29, zmm30, zmm31 = _eight("zmm", 24)

k0, k1, k2, k3, k4, k5, k6, k7 = _eight("k", 0)
