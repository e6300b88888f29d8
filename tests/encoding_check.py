"""A pytest plugin that has iced-x86 decode every instruction form that is encoded during the tests."""

from collections import Counter

import iced_x86 as iced
import pytest

from jitkern.x86 import Label, Masked, Mem, Reg, encoder, registers

SAMPLES_PER_FORM = 8
checked = Counter()


def names_of(enum):
    return {value: name for name, value in vars(enum).items() if name.isupper()}


MNEMONICS, OPERAND_KINDS, FEATURES = map(names_of, (iced.Mnemonic, iced.OpKind, iced.CpuidFeature))
REGISTERS = {
    number: getattr(registers, name.lower().replace("l", "b") if name[0] == "R" else name.lower(), name)
    for number, name in names_of(iced.Register).items()
} | {iced.Register.NONE: None}

CONDITIONS = {"Z": "E", "NZ": "NE", "C": "B", "NC": "AE", "PE": "P", "PO": "NP", "NA": "BE", "NAE": "B"}
CONDITIONS |= {"NB": "AE", "NBE": "A", "NG": "LE", "NGE": "L", "NL": "GE", "NLE": "G"}
SYNONYMS = {stem + a: stem + b for stem in ("CMOV", "SET", "J") for a, b in CONDITIONS.items()} | {
    "SAL": "SHL"
}

BASELINE = {
    "INTEL8086",
    "INTEL186",
    "INTEL386",
    "INTEL486",
    "X64",
    "CPUID",
    "CMOV",
    "TSC",
    "SYSCALL",
    "PAUSE",
}
BASELINE |= {"SSE", "SSE2", "MULTIBYTENOP", "XSAVE", "CX8", "CET_IBT", "INTEL286"}
HASWELL = BASELINE | {"SSE3", "SSSE3", "SSE4_1", "SSE4_2", "AVX", "AVX2", "FMA", "F16C", "BMI1", "BMI2"}
HASWELL |= {"POPCNT", "LZCNT", "MOVBE", "RDTSCP", "PREFETCHW", "CMPXCHG16B"}


def features_of(isa):
    if isa.name == "reference":
        return BASELINE
    if isa.name == "avx2":
        return HASWELL | ({"AVX_VNNI"} if isa.vnni else set())
    core = HASWELL | {"AVX512F", "AVX512VL", "AVX512BW", "AVX512DQ"}
    return core | ({"AVX512_VNNI"} if isa.vnni else set()) | ({"AVX512_BF16"} if isa.bf16 else set())


def check(isa, name, operands, code):
    """Assert that `code` is exactly this instruction, and that `isa` has it."""
    decoded = iced.Decoder(64, code).decode()
    where = f"{name} {operands} was encoded as {code.hex()}: {decoded}"
    assert not decoded.is_invalid and decoded.len == len(code), where
    assert {FEATURES[feature] for feature in decoded.cpuid_features()} <= features_of(isa), where
    prefix = "REP " if decoded.has_rep_prefix else ""
    assert prefix + MNEMONICS[decoded.mnemonic] == SYNONYMS.get(name, name), where
    if prefix:
        return
    first, mask, zero = (
        operands[0] if operands and isinstance(operands[0], Masked) else (None, registers.k0, False)
    )
    assert (REGISTERS[decoded.op_mask] or registers.k0, decoded.zeroing_masking) == (mask, zero), where
    operands = [first, *operands[1:]] if first else operands
    assert decoded.op_count == len(operands), where
    orders = [operands, operands[::-1]] if name == "XCHG" else [operands]
    assert any(all(matches(decoded, *pair) for pair in enumerate(order)) for order in orders), where


def matches(decoded, position, operand):
    kind = OPERAND_KINDS[decoded.op_kind(position)]
    if isinstance(operand, Reg):
        return kind == "REGISTER" and REGISTERS[decoded.op_register(position)] == operand
    if isinstance(operand, Mem):
        return kind == "MEMORY" and memory_matches(decoded, operand)
    if not kind.startswith("IMMEDIATE"):
        return False
    bits = int(kind.removeprefix("IMMEDIATE").removesuffix("_2ND").split("TO")[-1])
    return (
        -(2 ** (bits - 1)) <= operand < 2**bits
        and (decoded.immediate(position) - int(operand)) % 2**bits == 0
    )


def memory_matches(decoded, memory):
    base, disp = memory.base, int(memory.disp)
    if isinstance(base, Label):
        base, disp = "RIP", disp + decoded.len
    # LEA, prefetches, gathers and scatters have no size that the caller must state.
    size_matters = memory.size and decoded.mnemonic != iced.Mnemonic.LEA and not decoded.is_vsib
    return (
        REGISTERS[decoded.memory_base] == base
        and REGISTERS[decoded.memory_index] == memory.index
        and (memory.index is None or decoded.memory_index_scale == memory.scale)
        and decoded.memory_displacement % 2**64 == disp % 2**64
        and decoded.is_broadcast == bool(memory.broadcast)
        and (not size_matters or iced.MemorySizeExt.size(decoded.memory_size) == memory.size)
    )


@pytest.fixture(autouse=True, scope="session")
def check_every_form():
    encode = encoder.Encoder.encode

    def encode_and_check(self, name, operands):
        code = encode(self, name, operands)
        form = (id(self), name, len(code), *(encoder._prepare(operand)[0] for operand in operands))
        if checked[form] < SAMPLES_PER_FORM:
            check(self.isa, name, operands, code)
            checked[form] += 1
        return code

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoder.Encoder, "encode", encode_and_check)
        yield
