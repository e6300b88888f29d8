"""Single instructions. The encoding_check plugin also decodes each one and compares its operands."""

import itertools
import subprocess
import sys

import iced_x86 as iced
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import encoding_check
from jitkern.x86 import AVX2, AVX512, REFERENCE, Assembler, Isa, Label, Masked, Mem, Reg
from jitkern.x86.encoder import Encoder
from jitkern.x86.registers import (
    al,
    cl,
    dl,
    eax,
    ecx,
    k0,
    k1,
    k2,
    rax,
    rbx,
    rcx,
    rsp,
    sil,
    xmm0,
    xmm1,
    xmm17,
    ymm0,
    ymm1,
    ymm2,
    ymm16,
    zmm0,
    zmm1,
    zmm2,
)  # fmt: skip

FULL = Isa("avx512", vnni=True, bf16=True)


def assemble(isa, name, *operands):
    asm = Assembler(isa)
    asm.emit(name, *operands)
    return asm.finish()


def text(name, *operands, isa=FULL):
    return str(iced.Decoder(64, assemble(isa, name, *operands)).decode())


def test_a_broadcast_displacement_counts_elements():
    assert text("VFMADD231PS", zmm0, zmm1, Mem(4, rax, 64, broadcast=16)).endswith("bcst [rax+40h]")
    assert len(assemble(FULL, "VFMADD231PS", zmm0, zmm1, Mem(4, rax, 4, broadcast=16))) == 7


def test_a_bare_mask_destination_does_not_mask_itself():
    assert text("VCMPPS", k1, zmm0, zmm1, 1) == "vcmpltps k1,zmm0,zmm1"
    assert text("VCMPPS", Masked(k1, k2), zmm0, zmm1, 1) == "vcmpltps k1{k2},zmm0,zmm1"


def test_immediates_from_128_stay_positive():
    assert text("IMUL", rax, rbx, 192) == "imul rax,rbx,0C0h"
    assert text("PUSH", 200) == "push 0C8h"
    assert text("MOV", rax, 2**31) == "mov rax,80000000h"


def test_non_temporal_store_of_a_high_register():
    assert text("VMOVNTPS", Mem(32, rax), ymm16) == "vmovntps ymmword ptr [rax],ymm16"
    assert text("VMOVNTPS", Mem(16, rax), xmm17) == "vmovntps xmmword ptr [rax],xmm17"


def test_float64_square_root_broadcasts_float64():
    assert text("VSQRTPD", ymm0, Mem(8, rax, 8, broadcast=4)) == "vsqrtpd ymm0,qword bcst [rax+8]"


def test_operands_that_peachpy_raises_on():
    assert text("VCVTPS2PD", xmm0, Mem(4, rax, broadcast=2)) == "vcvtps2pd xmm0,dword bcst [rax]"
    assert text("ADD", rax, np.int64(77)) == "add rax,4Dh"
    assert text("MOV", rax, Mem(8, rax, np.int32(-9), rbx)) == "mov rax,[rax+rbx-9]"
    asm = Assembler(AVX512)
    asm.VMOVUPS(Masked(Mem(64, asm.constant(bytes(64))), k1), zmm0)
    assert str(iced.Decoder(64, asm.finish()).decode()) == "vmovups [40h]{k1},zmm0"


def test_registers_with_forms_of_their_own_do_not_lend_them_to_others():
    assert [text("ADD", register, 1000) for register in (rax, rcx)] == ["add rax,3E8h", "add rcx,3E8h"]
    assert [text("MOV", register, 1) for register in (al, sil)] == ["mov al,1", "mov sil,1"]
    assert [text("SHL", rbx, count) for count in (1, 2, cl)] == ["shl rbx,1", "shl rbx,2", "shl rbx,cl"]
    with pytest.raises(ValueError, match="no form"):
        text("SHL", rbx, dl)


@pytest.mark.parametrize(
    "name", ["VPDPBUSD", "VPDPBUSDS", "VPDPWSSD", "VPDPWSSDS", "VDPBF16PS", "VCVTNE2PS2BF16"]
)
def test_dot_products_and_conversions(name):
    for kind, lanes in (("xmm", 4), ("ymm", 8), ("zmm", 16)):
        a, b, c = Reg(kind, 1), Reg(kind, 9), Reg(kind, 2)
        for last in (c, Reg(kind, 27), Mem(4 * lanes, rax, 64), Mem(4, rax, 64, broadcast=lanes)):
            for first in (a, Masked(a, k1, zero=True)):
                assert text(name, first, b, last).startswith(name.lower() + " ")


def test_narrowing_to_bfloat16():
    assert text("VCVTNEPS2BF16", Masked(ymm1, k1), zmm2) == "vcvtneps2bf16 ymm1{k1},zmm2"
    assert text("VCVTNEPS2BF16", xmm1, ymm2) == "vcvtneps2bf16 xmm1,ymm2"
    assert text("VCVTNEPS2BF16", ymm1, Mem(64, rax, 64)) == "vcvtneps2bf16 ymm1,zmmword ptr [rax+40h]"


def test_vnni_on_avx2_is_vex():
    assert assemble(Isa("avx2", vnni=True), "VPDPBUSD", ymm0, ymm1, ymm2).hex() == "c4e27550c2"


@pytest.mark.parametrize(
    ("isa", "instruction", "reason"),
    [
        (AVX2, ("VPBROADCASTD", ymm0, eax), "AVX512"),
        (AVX2, ("VADDPS", ymm0, ymm1, ymm16), "AVX512"),
        (AVX2, ("KMOVW", k1, eax), "AVX512"),
        (AVX2, ("VPDPBUSD", ymm0, ymm1, ymm2), "VNNI"),
        (AVX512, ("VDPBF16PS", zmm0, zmm1, zmm2), "BF16"),
        (AVX512, ("VPERMB", zmm0, zmm1, zmm2), "VBMI"),
        (REFERENCE, ("VADDPS", ymm0, ymm1, ymm2), "AVX"),
        (FULL, ("ADD", Mem(0, rax), 1), "needs a size"),
        (FULL, ("INC", Mem(0, rax)), "needs a size"),
        (FULL, ("IMUL", rax, rbx, 2**31), "32 signed bits"),
        (FULL, ("AND", rax, 0xFFFFFFFF), "32 signed bits"),
        (FULL, ("MOV", Mem(8, rax), 2**31), "32 signed bits"),
        (FULL, ("PUSH", 2**64), "64 bits"),
        (FULL, ("VMOVUPS", Masked(Mem(64, rax), k1, zero=True), zmm0), "zeroing"),
        (FULL, ("VMOVUPS", Masked(zmm0, k0, zero=True), zmm1), "zeroing"),
        (FULL, ("VGATHERDPS", zmm0, Mem(4, rax, 0, zmm1, 4)), "needs a mask"),
        (FULL, ("VSCATTERDPS", Masked(Mem(4, rax, 0, zmm1, 4), k0), zmm0), "needs a mask"),
        (FULL, ("VGATHERDPS", Masked(zmm1, k1), Mem(4, rax, 0, zmm1, 4)), "different"),
        (AVX2, ("VGATHERDPS", ymm0, Mem(4, rax, 0, ymm1, 4), ymm0), "different"),
        (FULL, ("VSQRTPD", ymm0, Mem(4, rax, broadcast=8)), "no form"),
        (FULL, ("VCVTNEPS2BF16", zmm0, zmm1), "no form"),
        (FULL, ("MOV", rax, Mem(8, rax, 0, rsp)), "index"),
        (FULL, ("MOV", rax, Mem(8, rax, 0, rbx, 3)), "scale"),
        (FULL, ("MOV", rax, Mem(8, ecx)), "base"),
        (FULL, ("MOV", rax, Mem(8, rax, 2**31)), "displacement"),
        (FULL, ("MOV", rax, Mem(8, Label(), 0, rbx)), "cannot have an index"),
        (FULL, ("MOV", rax, Label()), "cannot take a label"),
        (FULL, ("MOV", rax, Reg("r64", 16)), "no register"),
        (FULL, ("VADDPZ", zmm0), "unknown instruction"),
    ],
)
def test_invalid_instructions_are_refused(isa, instruction, reason):
    with pytest.raises(ValueError, match=reason):
        assemble(isa, *instruction)


def test_an_operand_of_another_type_is_refused():
    with pytest.raises(TypeError, match="1.5"):
        assemble(AVX2, "ADD", rax, 1.5)


general = st.builds(Reg, st.just("r64"), st.integers(0, 15))
vectors = st.builds(Reg, st.just("zmm"), st.integers(0, 31))
displacements = st.integers(-130, 130).flatmap(lambda n: st.sampled_from([n, 4 * n, 64 * n, n << 23]))
indices = st.none() | general.filter(lambda register: register != rsp)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(vectors, general, displacements, indices, st.sampled_from([1, 2, 4, 8]))
def test_any_address(vector, base, disp, index, scale):
    for name, *operands in (
        ("VFMADD231PS", vector, zmm1, Mem(4, base, disp, index, scale, 16)),
        ("VMOVUPS", Masked(Mem(64, base, disp, index, scale), k2), vector),
        ("VBROADCASTSD", vector, Mem(8, base, disp, index, scale)),
        ("LEA", base, Mem(0, None if index else base, disp, index, scale)),
    ):
        encoding_check.check(FULL, name, operands, assemble(FULL, name, *operands))


def test_an_immediate_is_exact_or_refused():
    values = [
        sign * 2**bits + step
        for bits in (0, 7, 8, 15, 16, 31, 32, 63, 64)
        for sign in (1, -1)
        for step in (-1, 0)
    ]
    targets = [Reg(kind, index) for kind in ("r8", "r16", "r32", "r64") for index in (0, 9)] + [Mem(8, rbx)]
    encoder = Encoder(AVX2)
    for name, target, value in itertools.product(("ADD", "TEST", "MOV", "IMUL"), targets, values):
        operands = (target, target, value) if name == "IMUL" else (target, value)
        try:
            code = encoder.encode(name, operands)
        except ValueError:
            assert name == "IMUL" or abs(value) > 127
        else:
            encoding_check.check(AVX2, name, operands, code)


def test_the_plugin_sees_new_forms_and_notices_wrong_bytes():
    before = encoding_check.checked.total()
    assemble(AVX512, "VPTERNLOGQ", zmm0, zmm1, Mem(8, rbx, 1232, broadcast=8), 0x5B)
    assert encoding_check.checked.total() == before + 1
    with pytest.raises(AssertionError):
        encoding_check.check(AVX2, "ADD", (rax, 192), assemble(AVX2, "ADD", rax, -64))


def test_peachpy_is_loaded_late_and_privately():
    script = """
import sys, types
theirs = sys.modules["peachpy"] = types.ModuleType("peachpy")
from jitkern.x86 import AVX2, Assembler, bundle
asm = Assembler(AVX2)
assert not bundle._modules
asm.VZEROUPPER()
assert asm.finish().hex() == "c5f877"
assert [name for name in sys.modules if name.startswith("peachpy")] == ["peachpy"]
assert sys.modules["peachpy"] is theirs and not hasattr(theirs, "x86_64")
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_float_is_broadcast_to_any_xmm_register():
    assert text("VBROADCASTSS", Reg("xmm", 16), Reg("xmm", 1)) == "vbroadcastss xmm16,xmm1"
