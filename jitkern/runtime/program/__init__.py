"""Writes a plan, and the conditions under which it may be reused, as a program for the entry stub."""

from jitkern.runtime.program.interface import Interface
from jitkern.runtime.program.table import MAX_ARGUMENTS, BeyondStub
from jitkern.runtime.program.writer import Program, Writer

__all__ = ["MAX_ARGUMENTS", "BeyondStub", "Interface", "Program", "Writer"]
