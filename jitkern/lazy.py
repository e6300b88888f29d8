"""Work that is put off until it is first needed, in ways that are safe beside `fork`.

A child inherits locks but not the threads that hold them. Python takes one for each module that is being
imported, and before 3.12 one for all uses of `functools.cached_property`.
"""

import logging  # noqa: F401  # its fork hook must come after ours, since our modules log as they load
import os
import threading
from collections.abc import Callable
from importlib import import_module
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")

_importing = threading.RLock()


def load(module: str) -> Any:
    """Import a module. A fork on another thread waits until that is done."""
    with _importing:
        return import_module(module)


class cached_property(Generic[Value]):
    """A property that is computed on first use. Threads that race each compute it."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: type | None = None) -> Value:
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(
        before=_importing.acquire, after_in_parent=_importing.release, after_in_child=_importing.release
    )
