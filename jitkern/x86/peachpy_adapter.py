"""Translates our operands into PeachPy's, and asks PeachPy for an instruction's encoding functions."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, TypeAlias

from jitkern.x86.bundle import load
from jitkern.x86.operands import Label, Masked, Mem, Operand, Reg

Encoding: TypeAlias = Callable[[Sequence[Any]], bytearray]

_INSTRUCTION_MODULES = ("generic", "avx", "fma", "mask", "mmxsse")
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


def encodings(name: str, operands: Sequence[Operand]) -> tuple[list[Encoding], set[str]]:
    """Return the functions that encode `name` for operands like these, and the CPU extensions it needs."""
    instruction = _instruction_class(name)(*map(translate, operands))
    functions = [function for _flags, function in instruction._filter_encodings()]
    return functions, {extension.name for extension in instruction.isa_extensions}


@lru_cache(maxsize=4096)
def branch(name: str, distance: int) -> bytes:
    """Return the shortest jump or call to `distance` bytes past its own end."""
    target = load("peachpy.x86_64.operand").RIPRelativeOffset(distance)
    try:
        return bytes(_instruction_class(name)(target).encode())
    except SyntaxError:
        raise ValueError(f"{name} cannot take a label {distance} bytes away") from None


def nops(length: int) -> bytes:
    """Return `length` bytes of padding in few instructions."""
    longest = 10  # longer NOPs stack up prefixes, which some CPUs decode slowly
    nop = load("peachpy.x86_64.encoding").nop
    return b"".join(nop(min(longest, left)) for left in range(length, 0, -longest))


def translate(operand: Operand) -> Any:
    """Return PeachPy's object for an operand. A label as a base stands for RIP."""
    if isinstance(operand, Reg):
        return _register(operand)
    if isinstance(operand, Mem):
        return _memory(operand)
    if isinstance(operand, Masked):
        registers = load("peachpy.x86_64.registers")
        mask = registers.RegisterMask(_register(operand.mask), bool(operand.zero))
        if isinstance(operand.operand, Mem):
            return _memory(operand.operand, mask)
        return registers.MaskedRegister(_register(operand.operand), mask)
    return operand


@cache
def _register(register: Reg) -> Any:
    return getattr(load("peachpy.x86_64.registers"), _REGISTER_CLASSES[register.kind])(int(register.index))


@cache
def _address_registers(base: Reg | None, index: Reg | None, scale: int) -> Any:
    """Return the address without its displacement."""
    return load("peachpy.x86_64.operand").MemoryAddress(
        base and _register(base), index and _register(index), int(scale) if index else None
    )


def _memory(memory: Mem, mask: Any = None) -> Any:
    # The constructors are passed over: they are slow, and import PeachPy's whole Function pipeline.
    module = load("peachpy.x86_64.operand")
    if isinstance(memory.base, Label):
        address = module.RIPRelativeOffset(memory.disp)
        address.registers = address
    else:
        registers = _address_registers(memory.base, memory.index, memory.scale)
        address = object.__new__(module.MemoryAddress)
        vars(address).update(vars(registers), displacement=int(memory.disp), registers=registers)
    address.element_size = memory.size if memory.broadcast else None
    result = object.__new__(module.MemoryOperand)
    result.address, result.size, result.mask = address, memory.size or None, mask
    result.broadcast = memory.broadcast or None
    return result


@cache
def _instruction_class(name: str) -> Any:
    for module_name in _INSTRUCTION_MODULES:
        if found := getattr(_instruction_module(module_name), name, None):
            return found
    raise ValueError(f"unknown instruction {name!r}")


@cache
def _instruction_module(name: str) -> Any:
    """Load a module of instructions, and adjust the helpers that this private copy calls."""
    module = load(f"peachpy.x86_64.{name}")
    module.check_operand = lambda operand: operand  # it would copy every operand
    module.is_label = lambda operand: False
    module.format_operand_type = repr
    module.modrm_sib_disp = _modrm_sib_disp
    return module


def _modrm_sib_disp(reg: int, address: Any, sib: bool, min_disp: int, disp8xN: int = 1) -> Any:
    """Encode an address. A broadcast's short displacement counts elements, where PeachPy counts vectors."""
    unit = address.element_size or disp8xN
    return load("peachpy.x86_64.encoding").modrm_sib_disp(reg, address, sib, min_disp, unit)
