"""How a plan meets a call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jitkern.runtime.bindings import Binding
from jitkern.runtime.patterns import Container, Pattern
from jitkern.runtime.sizes import Size
from jitkern.runtime.views import Buffer, View


class Interface(NamedTuple):
    """What a plan requires of a call's arguments, and what it returns."""

    pattern: Container  # the positional arguments, then those that `names` names
    names: tuple[str, ...]
    arguments: Sequence[View]  # one for each operand; the very same memory shares a buffer
    written: Sequence[int]  # the operands that the plan changes
    overlaps: frozenset[tuple[int, int]]  # (read, written) operands that meet, so that it copies the first
    ranges: dict[tuple[Buffer, float, float], bool]  # whether numbers must lie between bounds, or outside
    number_sizes: dict[Buffer, Size]  # the integers that are run-time sizes
    results: Sequence[View | int]  # a new array, or an operand
    returns: Pattern
    bindings: Sequence[Binding] = ()
