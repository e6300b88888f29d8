"""Chooses how to encode an instruction form, correcting PeachPy where it is wrong or lacks an instruction.

A form is a mnemonic with the classes of its operands. PeachPy picks encoding functions by looking at
example operands; the functions then serve all operands of the same classes.
"""

from collections.abc import Sequence
from typing import Any

from jitkern.x86 import peachpy_adapter
from jitkern.x86.fields import fields_of
from jitkern.x86.isa import Isa
from jitkern.x86.operands import VECTOR_KINDS, Label, Masked, Mem, Operand, Reg, unmasked
from jitkern.x86.peachpy_adapter import Encoding
from jitkern.x86.registers import rax

_BASELINE = {"CMOV", "CPUID", "RDTSC", "MMX+", "SSE", "SSE2"}
_AVX2 = _BASELINE | {"SSE3", "SSSE3", "SSE4.1", "SSE4.2", "POPCNT", "LZCNT", "MOVBE", "RDTSCP", "PREFETCHW"}
_AVX2 |= {"AVX", "AVX2", "FMA3", "F16C", "BMI", "BMI2"}
_AVX512 = _AVX2 | {"AVX512F", "AVX512VL", "AVX512BW", "AVX512DQ"}
_EXTENSIONS = {"reference": _BASELINE, "avx2": _AVX2, "avx512": _AVX512}

_EVEX = 0x62
_NO_PREFIX, _66, _F3, _F2 = range(4)  # the pp field of VEX and EVEX
# Instructions newer than PeachPy, with their pp field and opcode. All are in the 0F38 map, with W = 0.
_VNNI = {"VPDPBUSD": (_66, 0x50), "VPDPBUSDS": (_66, 0x51), "VPDPWSSD": (_66, 0x52), "VPDPWSSDS": (_66, 0x53)}
_BF16 = {"VDPBF16PS": (_F3, 0x52), "VCVTNEPS2BF16": (_F3, 0x72), "VCVTNE2PS2BF16": (_F2, 0x72)}
_WITHOUT_OPERANDS = {"REP MOVSB": b"\xf3\xa4", "REP STOSB": b"\xf3\xaa", "ENDBR64": b"\xf3\x0f\x1e\xfa"}

_UNSIZED = ("LEA", "PREFETCH", "CLFLUSH", "VGATHER", "VPGATHER", "VSCATTER", "VPSCATTER")
_SIGN_EXTENDING = {"ADD", "ADC", "SUB", "SBB", "AND", "OR", "XOR", "CMP", "TEST", "IMUL", "MOV", "PUSH"}


def choose(isa: Isa, name: str, operands: Sequence[Operand]) -> Encoding:
    """Return the function that encodes this form, or raise ValueError if `isa` has no such instruction."""
    if name in _WITHOUT_OPERANDS and not operands:
        return lambda _: bytearray(_WITHOUT_OPERANDS[name])
    _check_sizes(name, operands)
    examples = [_example(name, operand) for operand in operands]
    if name in _VNNI or name in _BF16:
        return _newer_instruction(isa, name, examples)
    if name == "VBROADCASTSS":  # PeachPy lacks its EVEX form for xmm, which its integer twin has
        return _with_opcode(_from_peachpy(isa, "VPBROADCASTD", examples), _66, 0x18)
    encoding = _from_peachpy(isa, name, examples)
    if name == "VMOVNTPS" and encoding([fields_of(example) for example in examples])[0] == _EVEX:
        return _with_opcode(encoding, _NO_PREFIX, 0x2B)  # PeachPy has the wrong prefix for xmm and ymm
    return encoding


def _from_peachpy(isa: Isa, name: str, examples: Sequence[Operand]) -> Encoding:
    try:
        functions, extensions = peachpy_adapter.encodings(name, examples)
    except SyntaxError:
        raise ValueError("the instruction has no form with these operands") from None
    if missing := extensions - _EXTENSIONS[isa.name]:
        raise ValueError(f"it needs {' and '.join(sorted(missing))}, which {isa.name} lacks")
    if not functions:
        raise ValueError("the immediate does not fit")
    if len(functions) == 1:
        return functions[0]
    return lambda fields: min([function(fields) for function in functions], key=len)


def _check_sizes(name: str, operands: Sequence[Operand]) -> None:
    """Refuse what PeachPy would silently encode with another size or sign."""
    for operand in map(unmasked, operands):
        if isinstance(operand, Mem) and not operand.size and not name.startswith(_UNSIZED):
            raise ValueError("the memory operand needs a size")
    if name in _SIGN_EXTENDING and operands and isinstance(immediate := operands[-1], int):
        target = operands[0]
        is_64_bit = not isinstance(target, Reg | Mem) or target.size == 8
        takes_64_bits = name == "MOV" and isinstance(target, Reg)
        extends = -(2**31) <= immediate < 2**31 or immediate >= 2**64 - 2**31
        if is_64_bit and not takes_64_bits and not extends:
            raise ValueError("the immediate must fit in 32 signed bits")


def _example(name: str, operand: Operand) -> Operand:
    """Return an operand for which PeachPy picks the encoding that is right for `operand`."""
    if isinstance(operand, Masked) and isinstance(operand.operand, Mem):
        return operand._replace(operand=_example_memory(name, operand.operand))
    if isinstance(operand, Mem):
        return _example_memory(name, operand)
    if isinstance(operand, int) and name in ("IMUL", "PUSH") and 128 <= operand < 256:
        return 256  # PeachPy would pick the sign-extended byte
    return operand


def _example_memory(name: str, memory: Mem) -> Mem:
    if isinstance(memory.base, Label):  # PeachPy's tests of EVEX stores fail on RIP
        memory = memory._replace(base=rax)
    if name == "VSQRTPD" and memory.broadcast and memory.size * memory.broadcast < 64:
        # PeachPy expects float32 broadcasts here. Swapping the two also refuses those.
        size = 4 if memory.size == 8 else 8
        return memory._replace(size=size, broadcast=memory.size * memory.broadcast // size)
    return memory


def _newer_instruction(isa: Isa, name: str, examples: list[Operand]) -> Encoding:
    """Encode VNNI and BF16 as an older instruction with the same operands, under another opcode."""
    if not (isa.vnni if name in _VNNI else isa.bf16 and isa.name == "avx512"):
        raise ValueError(f"it needs {'VNNI' if name in _VNNI else 'AVX512-BF16'}, which the target lacks")
    model = "VPERMT2D" if isa.name == "avx512" else "VPMULLD"
    if name == "VCVTNEPS2BF16":
        model, examples = "VRCP14PS", _with_wide_destination(examples)
    return _with_opcode(_from_peachpy(isa, model, examples), *(_VNNI | _BF16)[name])


def _with_wide_destination(operands: list[Operand]) -> list[Operand]:
    """Give a narrowing conversion's destination the width of its source."""
    match [unmasked(operand) for operand in operands]:
        case [Reg(kind), Reg() | Mem() as source]:
            source_bytes = source.size * (source.broadcast or 1) if isinstance(source, Mem) else source.size
            if source_bytes in (16, 32, 64) and kind == ("ymm" if source_bytes == 64 else "xmm"):
                return [Reg(VECTOR_KINDS[source_bytes // 32], 0), operands[1]]
    raise ValueError("the instruction has no form with these operands")


def _with_opcode(encoding: Encoding, pp: int, opcode: int) -> Encoding:
    """Replace the pp field and the opcode of an EVEX or three-byte VEX encoding."""

    def encode(fields: Sequence[Any]) -> bytearray:
        code = encoding(fields)
        code[2] = code[2] & ~0b11 | pp
        code[4 if code[0] == _EVEX else 3] = opcode
        return code

    return encode
