"""Asks the CPU what it is, through two tiny generated functions."""

from functools import cache
from typing import NamedTuple

from jitkern.runtime.cache import map_code
from jitkern.runtime.code import Code
from jitkern.runtime.libc import call, ffi
from jitkern.x86 import REFERENCE, Assembler, Mem
from jitkern.x86.registers import eax, ebx, ecx, edi, edx, esi, r8, rbx, rdx

_EXTENDED = 0x80000000
_YMM_STATE = 0b110
_ZMM_STATE = 0b1110_0110


class Leaf(NamedTuple):
    """CPUID's answer."""

    eax: int = 0
    ebx: int = 0
    ecx: int = 0
    edx: int = 0


def features() -> set[str]:
    """Return which of avx2, avx2_vnni, avx512, avx512_vnni and avx512_bf16 the CPU and the system support."""
    basic, structured, extended = _cpuid(1), _cpuid(7), _cpuid(_EXTENDED + 1)
    latest = _cpuid(7, 1) if structured.eax >= 1 else Leaf()
    saved_state = _xgetbv() if _has(basic.ecx, osxsave=27) else 0
    avx2 = (
        saved_state & _YMM_STATE == _YMM_STATE
        and _has(basic.ecx, fma=12, movbe=22, popcnt=23, avx=28, f16c=29)
        and _has(structured.ebx, bmi1=3, avx2=5, bmi2=8)
        and _has(extended.ecx, lzcnt=5)
    )
    avx512 = (
        avx2 and saved_state & _ZMM_STATE == _ZMM_STATE and _has(structured.ebx, f=16, dq=17, bw=30, vl=31)
    )
    found = {
        "avx2": avx2,
        "avx2_vnni": avx2 and _has(latest.eax, avx_vnni=4),
        "avx512": avx512,
        "avx512_vnni": avx512 and _has(structured.ecx, avx512_vnni=11),
        "avx512_bf16": avx512 and _has(latest.eax, avx512_bf16=5),
    }
    return {name for name, present in found.items() if present}


def data_caches() -> dict[int, int]:
    """Return the bytes in one data cache of each level that the CPU describes."""
    leaf = _EXTENDED + 0x1D if _has(_cpuid(_EXTENDED + 1).ecx, amd_topology=22) else 4
    sizes = {}
    for subleaf in range(8):
        answer = _cpuid(leaf, subleaf)
        kind, level = answer.eax & 0x1F, answer.eax >> 5 & 0b111
        if kind in (1, 3):  # data or unified
            ways, partitions, line = answer.ebx >> 22, answer.ebx >> 12 & 0x3FF, answer.ebx & 0xFFF
            sizes[level] = (ways + 1) * (partitions + 1) * (line + 1) * (answer.ecx + 1)
    return sizes


def _has(register: int, **bits: int) -> bool:
    return all(register >> bit & 1 for bit in bits.values())


@cache
def _cpuid(leaf: int, subleaf: int = 0) -> Leaf:
    first_of_range = leaf & _EXTENDED
    if leaf != first_of_range and leaf > _cpuid(first_of_range).eax:
        return Leaf()
    code, answer = _cpuid_code(), ffi.new("uint32_t[4]")
    call(code.address, leaf, subleaf, int(ffi.cast("uintptr_t", answer)))
    return Leaf(*answer)


@cache
def _cpuid_code() -> Code:
    asm = Assembler(REFERENCE)
    asm.PUSH(rbx)
    asm.MOV(r8, rdx)
    asm.MOV(eax, edi)
    asm.MOV(ecx, esi)
    asm.CPUID()
    for position, register in enumerate((eax, ebx, ecx, edx)):
        asm.MOV(Mem(4, r8, 4 * position), register)
    asm.POP(rbx)
    asm.RET()
    return map_code("cpuid", asm.finish())


def _xgetbv() -> int:
    """Return the register state that the system saves on a context switch."""
    asm = Assembler(REFERENCE)
    asm.XOR(ecx, ecx)
    asm.XGETBV()
    asm.RET()
    code = map_code("xgetbv", asm.finish())
    return call(code.address)
