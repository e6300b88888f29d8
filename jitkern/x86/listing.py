"""Disassembly, by iced-x86."""

_DATA_ROW = 16


def disassemble(code: bytes) -> str:
    """Return a listing of `code` in Intel syntax, with the constants after it as rows of bytes."""
    import iced_x86

    formatter = iced_x86.Formatter(iced_x86.FormatterSyntax.INTEL)
    formatter.hex_prefix, formatter.hex_suffix, formatter.uppercase_hex = "0x", "", False
    formatter.space_after_operand_separator = True
    formatter.branch_leading_zeros = False
    lines = []
    data_start = len(code)
    referenced = [0]
    for instruction in iced_x86.Decoder(64, code):
        # The assembler pads between code and constants with INT3.
        if instruction.mnemonic == iced_x86.Mnemonic.INT3 and max(referenced) > instruction.ip:
            after_padding = len(code) - len(code[instruction.ip :].lstrip(b"\xcc"))
            data_start = min(after_padding, *(offset for offset in referenced if offset > instruction.ip))
            break
        lines.append(f"{instruction.ip:04x}  {formatter.format(instruction)}")
        if instruction.is_ip_rel_memory_operand:
            referenced.append(instruction.ip_rel_memory_address)
    for start in range(data_start, len(code), _DATA_ROW):
        lines.append(f"{start:04x}  .data {code[start : start + _DATA_ROW].hex(' ', -4)}")
    return "\n".join(lines)
