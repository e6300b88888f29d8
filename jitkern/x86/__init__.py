"""An x86-64 assembler over PeachPy's instruction encoders."""

from jitkern.x86.assembler import Assembler
from jitkern.x86.isa import AVX2, AVX512, REFERENCE, Isa
from jitkern.x86.operands import Label, Masked, Mem, Operand, Reg

__all__ = ["AVX2", "AVX512", "REFERENCE", "Assembler", "Isa", "Label", "Masked", "Mem", "Operand", "Reg"]
