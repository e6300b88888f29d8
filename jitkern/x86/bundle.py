"""Loads the bundled PeachPy as a private copy, one module at a time.

PeachPy imports itself by absolute name, inside functions too. Its modules therefore get an `__import__` of
their own, and `sys.modules` never learns of them: another `peachpy` in the process is left alone.
Package `__init__` files are not run, as they pull in far more than the encoders.
"""

import builtins
import os
import sys
from collections.abc import Sequence
from functools import cache
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

_modules: dict[str, ModuleType] = {}


def load(name: str) -> Any:
    """Return a module of the bundled PeachPy, such as "peachpy.x86_64.avx"."""
    # A module is published only once complete, so threads, fork and Ctrl-C need no lock.
    return _modules.get(name) or _modules.setdefault(name, _execute(name))


def load_instruction(name: str, helpers: dict[str, Any]) -> Any:
    """Return the class of one instruction. It finds `helpers` in place of its module's imports."""
    path = os.path.join(_folder(), "instructions", f"{name}.py")
    if not (name.isalnum() and os.path.isfile(path)):
        raise ValueError(f"unknown instruction {name!r}")
    return getattr(_run(name, path, helpers), name)


@cache
def _folder() -> str:
    # Python started inside a checkout imports that, even where only the installed jitkern has the bundle.
    installed = [os.path.join(entry, "jitkern", "x86") for entry in sys.path]
    for package in (os.path.dirname(__file__), *installed):
        if os.path.isdir(os.path.join(package, "_bundled", "instructions")):
            return os.path.abspath(os.path.join(package, "_bundled"))
    raise ImportError("jitkern's copy of PeachPy is missing: run `pip install .`, whose build step adds it")


def _execute(name: str) -> ModuleType:
    path = os.path.join(_folder(), *name.split("."))
    if not os.path.isdir(path):
        return _run(name, path + ".py", {"__builtins__": {**vars(builtins), "__import__": _import}})
    package = ModuleType(name)
    vars(package)["__getattr__"] = lambda child: vars(package).setdefault(child, load(f"{name}.{child}"))
    return package


def _run(name: str, path: str, given: dict[str, Any]) -> ModuleType:
    module = ModuleType(name)
    vars(module).update(given, __name__=name)
    SourceFileLoader(name, path).exec_module(module)
    return module


def _import(
    name: str, globals: Any = None, locals: Any = None, names: Sequence[str] = (), level: int = 0
) -> Any:
    if name in _modules or name.startswith("peachpy"):
        return load(name if names else "peachpy")
    return __import__(name, globals, locals, names, level)
