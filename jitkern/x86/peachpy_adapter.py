"""Asks PeachPy how to encode instructions, branches and padding."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, TypeAlias

from jitkern.x86.bundle import load, load_instruction
from jitkern.x86.fields import helpers_for_fields, peachpy_address, peachpy_register
from jitkern.x86.operands import Masked, Mem, Operand, Reg

# Takes the operands' fields, and returns the instruction's bytes.
Encoding: TypeAlias = Callable[[Sequence[Any]], bytearray]


def encodings(name: str, operands: Sequence[Operand]) -> tuple[list[Encoding], set[str]]:
    """Return the functions that encode `name` for operands like these, and the CPU extensions it needs."""
    instruction = _instruction_class(name)(*map(_translate, operands))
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


def _translate(operand: Operand, mask: Any = None) -> Any:
    """Return PeachPy's object for an operand."""
    registers = load("peachpy.x86_64.registers")
    if isinstance(operand, Masked):
        mask = registers.RegisterMask(peachpy_register(operand.mask), operand.zero)
        return _translate(operand.operand, mask)
    if isinstance(operand, Reg):
        register = peachpy_register(operand)
        return registers.MaskedRegister(register, mask) if mask else register
    if isinstance(operand, Mem):
        # Its constructor is passed over, as it imports PeachPy's whole Function pipeline.
        memory = object.__new__(load("peachpy.x86_64.operand").MemoryOperand)
        memory.address = peachpy_address(operand.base, operand.index, operand.scale)
        memory.size, memory.broadcast, memory.mask = operand.size or None, operand.broadcast or None, mask
        return memory
    return operand


@cache
def _instruction_class(name: str) -> Any:
    return load_instruction(name, _helpers())


@cache
def _helpers() -> dict[str, Any]:
    """Return what PeachPy's instruction classes call, with quicker stand-ins for some."""
    helpers = {"peachpy": load("peachpy")}
    for module in ("util", "x86_64.instructions", "x86_64.operand"):
        helpers |= vars(load(f"peachpy.{module}"))
    helpers["check_operand"] = lambda operand: operand  # it would copy every operand
    helpers |= {"is_label": lambda operand: False, "format_operand_type": repr}
    return helpers | helpers_for_fields()
