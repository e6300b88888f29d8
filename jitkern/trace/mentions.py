"""Reads from a function's bytecode which variables it mentions, and what it takes from each."""

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

ATTRIBUTE, ITEM = "attribute", "item"
Step = tuple[str, Any]
GLANCE: Step = ("glance", None)  # `len(x)` or `x is None`, which read no element of an array

_SCOPES = {"LOAD_GLOBAL": "global", "LOAD_NAME": "global", "LOAD_DEREF": "cell", "IMPORT_NAME": "module"}
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")


class Mention(NamedTuple):
    """Such as `model.layers[0].weight`. Without a scope, the steps start at a value that the code holds."""

    scope: str | None
    name: str
    steps: tuple[Step, ...]


@lru_cache(maxsize=512)
def mentions(code: CodeType) -> tuple[Mention, ...]:
    """Return those of some code, and of the functions that are defined in it."""
    inner = (x for constant in code.co_consts if isinstance(constant, CodeType) for x in mentions(constant))
    return tuple(dict.fromkeys([*_own_mentions(list(dis.get_instructions(code))), *inner]))


def _own_mentions(listing: list[dis.Instruction]) -> Iterator[Mention]:
    # Where branches join, the value may be either's. Such a place may be the prefix of a long instruction.
    listing = [x for x in listing if x.opname != "EXTENDED_ARG" or x.is_jump_target]
    position = 0
    while position < len(listing):
        first, before, earlier = (listing[max(position - back, 0)] for back in range(3))
        position += 1
        if first.opname not in (*_SCOPES, *_ATTRIBUTES):
            continue
        steps = [(ATTRIBUTE, first.argval)] if first.opname in _ATTRIBUTES else []
        while step := _step(*listing[position : position + 2]):
            steps.append(step)
            position += 1 if step[0] == ATTRIBUTE else 2
        if first.opname in _ATTRIBUTES and before.opname.startswith("LOAD_FAST"):
            before = earlier
        if _is_glance(before, *listing[position : position + 2]):
            steps.append(GLANCE)
        yield Mention(_SCOPES.get(first.opname), first.argval, tuple(steps))


def _step(this: dis.Instruction, following: dis.Instruction | None = None) -> Step | None:
    if following is None or this.is_jump_target:
        return None
    if this.opname in _ATTRIBUTES:
        return ATTRIBUTE, this.argval
    is_subscript = following.opname == "BINARY_SUBSCR" or following.argrepr == "[]"
    is_key = this.opname in _CONSTANTS and isinstance(this.argval, str | int)
    return (ITEM, this.argval) if is_key and is_subscript and not following.is_jump_target else None


def _is_glance(before: dis.Instruction, this: dis.Instruction, *following: dis.Instruction) -> bool:
    if this.opname in _CONSTANTS:
        return following[0].opname == "IS_OP"
    is_length = (before.opname, before.argval) == ("LOAD_GLOBAL", "len") and "CALL" in this.opname
    return (is_length and this.argval == 1) or this.opname.endswith("_NONE")
