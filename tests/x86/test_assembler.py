import iced_x86 as iced
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jitkern.x86 import AVX2, AVX512, Assembler, Label, Mem
from jitkern.x86.listing import disassemble
from jitkern.x86.registers import k1, rax, rdi, rsp, zmm0

steps = st.one_of(
    st.tuples(st.sampled_from(["JMP", "JNZ", "CALL", "LEA"]), st.integers(0, 3)),
    st.tuples(st.just("pad"), st.integers(0, 130)),
    st.tuples(st.just("align"), st.sampled_from([2, 16, 64])),
)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.lists(steps, max_size=6), min_size=4, max_size=4))
def test_every_branch_reaches_its_label(sections):
    asm = Assembler(AVX2)
    labels = [Label() for _ in sections]
    targets, aligned = [], []
    for label, section in zip(labels, sections, strict=True):
        asm.bind(label)
        for kind, number in section:
            if kind == "pad":
                for _ in range(number):
                    asm.CLC()
            elif kind == "align":
                asm.align(number)
                aligned.append((Label(), number))
                asm.bind(aligned[-1][0])
            else:
                targets.append(labels[number])
                asm.emit(kind, *((rax, Mem(0, labels[number])) if kind == "LEA" else (labels[number],)))
    decoded = [
        i for i in iced.Decoder(64, asm.finish()) if i.mnemonic not in (iced.Mnemonic.CLC, iced.Mnemonic.NOP)
    ]
    reached = [
        i.ip_rel_memory_address if i.is_ip_rel_memory_operand else i.near_branch_target for i in decoded
    ]
    assert reached == [asm.offset(label) for label in targets]
    assert all(asm.offset(label) % alignment == 0 for label, alignment in aligned)


@pytest.mark.parametrize(("distance", "size"), [(127, 2), (128, 6)])
def test_a_branch_is_short_where_it_can_be(distance, size):
    asm, end = Assembler(AVX2), Label()
    asm.JZ(end)
    for _ in range(distance):
        asm.CLC()
    asm.bind(end)
    assert len(asm.finish()) == size + distance


def test_constants_are_shared_aligned_and_found_past_an_immediate():
    asm = Assembler(AVX512)
    small, table = asm.constant(b"abcd"), asm.constant(bytes(range(128)))
    assert asm.constant(b"abcd") is small
    asm.VCMPPS(k1, zmm0, Mem(64, table, 64), 1)
    asm.RET()
    code = asm.finish()
    assert (asm.offset(table), code[asm.offset(small) :]) == (64, b"abcd")
    assert iced.Decoder(64, code).decode().ip_rel_memory_address == 128
    assert asm.finish() == code


def test_the_listing_shows_prefixes_and_data():
    asm = Assembler(AVX2)
    asm.lock()
    asm.XADD(Mem(8, rdi), rax)
    asm.REP_MOVSB()
    asm.STMXCSR(Mem(4, rsp))
    asm.MOV(rax, Mem(8, asm.constant(bytes(range(8)))))
    asm.RET()
    listing = disassemble(asm.finish())
    assert "lock xadd [rdi], rax" in listing and "rep movsb" in listing
    assert listing.endswith(".data 00010203 04050607")


def test_misused_labels_and_alignments_are_errors():
    asm, label = Assembler(AVX2), Label("loop")
    asm.JMP(label)
    with pytest.raises(ValueError, match="loop.*not bound"):
        asm.finish()
    asm.bind(label)
    with pytest.raises(ValueError, match="already bound"):
        asm.bind(label)
    with pytest.raises(ValueError, match="power of two"):
        asm.align(24)
