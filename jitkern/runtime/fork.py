"""Resets, in a forked child, the state that belongs to its parent's threads."""

import os
from collections.abc import Callable


def in_child(reset: Callable[[], None]) -> None:
    """Have `reset` called in the child after every fork."""
    if hasattr(os, "register_at_fork"):  # Windows has no fork
        os.register_at_fork(after_in_child=reset)
