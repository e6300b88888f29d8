"""Operands as PeachPy's encoding functions read them, and memoized versions of the helpers they call.

PeachPy's own operands work out each bit field at every read, and its helpers import modules at every call.
Here both are asked once.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

from jitkern.x86.bundle import load
from jitkern.x86.operands import Label, Masked, Mem, Operand, Reg

_REGISTER_CLASSES = {
    "r8": "GeneralPurposeRegister8",
    "r16": "GeneralPurposeRegister16",
    "r32": "GeneralPurposeRegister32",
    "r64": "GeneralPurposeRegister64",
    "xmm": "XMMRegister",
    "ymm": "YMMRegister",
    "zmm": "ZMMRegister",
    "k": "KRegister",
}
_HELPERS = ("rex", "optional_rex", "vex2", "vex3", "evex", "is_r8rex")
_FAR = 1 << 30  # a displacement that needs four bytes


class _RegisterFields:
    def __init__(self, register: Reg, mask: int, zero: bool) -> None:
        self.original = original = peachpy_register(register)
        self.code, self.lcode, self.hcode = original.physical_id, original.lcode, original.hcode
        self.ecode, self.hlcode, self.ehcode = original.ecode, original.hlcode, original.ehcode
        self.kcode, self.zcode = int(mask), int(zero)  # PeachPy would mask a bare k register with itself


class _Address(tuple[Any, ...]):
    """(base, index, scale). It compares by these alone, which are all that a prefix depends on."""

    disp: int
    element_size: int  # of a broadcast, else 0

    @property
    def original(self) -> Any:
        return peachpy_address(*self)


class _MemoryFields:
    zcode = 0

    def __init__(self, memory: Mem, mask: int) -> None:
        size, base, disp, index, scale, broadcast = memory
        self.address = address = _Address((base, index, scale))
        address.disp, address.element_size = int(disp), size if broadcast else 0
        self.bcode, self.kcode = 1 if broadcast else 0, mask


def fields_of(operand: Operand, mask: int = 0, zero: bool = False) -> Any:
    """Return what an encoding function takes for this operand."""
    if isinstance(operand, Mem):
        return _MemoryFields(operand, mask)
    if isinstance(operand, Reg):
        return _register_fields(operand, mask, zero)
    if isinstance(operand, Masked):
        return fields_of(operand.operand, int(operand.mask.index), bool(operand.zero))
    return operand


_register_fields = cache(_RegisterFields)


def helpers_for_fields() -> dict[str, Callable[..., Any]]:
    """Return versions of the helpers of PeachPy's encoding functions that take fields."""
    originals = vars(load("peachpy.x86_64.encoding")) | vars(load("peachpy.x86_64.operand"))
    return {name: _memoized(originals[name]) for name in _HELPERS} | {"modrm_sib_disp": _modrm_sib_disp}


@cache
def peachpy_register(register: Reg) -> Any:
    """Return PeachPy's object for a register."""
    return getattr(load("peachpy.x86_64.registers"), _REGISTER_CLASSES[register.kind])(int(register.index))


def peachpy_address(base: Reg | Label | None, index: Reg | None, scale: int, disp: int = 0) -> Any:
    """Return PeachPy's object for an address. A label as the base stands for RIP."""
    module = load("peachpy.x86_64.operand")
    if isinstance(base, Label):
        return module.RIPRelativeOffset(disp)
    scaled_index = (peachpy_register(index), int(scale)) if index else (None, None)
    return module.MemoryAddress(base and peachpy_register(base), *scaled_index, disp)


def _memoized(helper: Callable[..., Any]) -> Callable[..., Any]:
    @lru_cache(maxsize=1 << 14)
    def call(*args: Any, **keywords: Any) -> Any:
        return helper(*[getattr(arg, "original", arg) for arg in args], **keywords)

    return call


def _modrm_sib_disp(reg: int, address: _Address, sib: bool, min_disp: int, disp8xN: int = 1) -> bytes:
    """Put the displacement into PeachPy's encoding of a similar address."""
    disp = address.disp
    if not disp:
        return _encode_address(reg, address, 0)
    # A broadcast's short displacement counts elements, where PeachPy would count vectors.
    units, rest = divmod(disp, address.element_size or disp8xN)
    if not rest and -128 <= units < 128 and type(address[0]) is Reg:
        return _encode_address(reg, address, 1)[:-1] + (units & 0xFF).to_bytes(1, "little")
    return _encode_address(reg, address, _FAR)[:-4] + (disp & 0xFFFFFFFF).to_bytes(4, "little")


@lru_cache(maxsize=1 << 14)
def _encode_address(reg: int, address: _Address, disp: int) -> bytes:
    base, index, scale = address
    return bytes(
        load("peachpy.x86_64.encoding").modrm_sib_disp(reg, peachpy_address(base, index, scale, disp))
    )
