"""Functions that are passed as arguments, as with `post=`, and traced as part of a plan."""

from collections.abc import Callable
from typing import Any


def snapshot(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the object that stands for a function and for what it captures now."""
    return function
