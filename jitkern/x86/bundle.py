"""Loads the bundled PeachPy as a private copy, one module at a time.

PeachPy imports itself by absolute name, inside functions too. Its modules therefore get an `__import__` of
their own, and `sys.modules` never learns of them: another `peachpy` in the process is left alone.
Package `__init__` files are not run, as they pull in far more than the encoders.
"""

import builtins
import os
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

_FOLDER = os.path.join(os.path.dirname(__file__), "_bundled")
_modules: dict[str, ModuleType] = {}


def load(name: str) -> Any:
    """Return a module of the bundled PeachPy, such as "peachpy.x86_64.avx"."""
    # A module is published only once complete, so threads, fork and Ctrl-C need no lock.
    return _modules.get(name) or _modules.setdefault(name, _execute(name))


def _execute(name: str) -> ModuleType:
    if not os.path.isdir(os.path.join(_FOLDER, "peachpy")):
        raise ImportError(f"PeachPy is missing from {_FOLDER}: install jitkern with pip, which bundles it")
    module = ModuleType(name)
    path = os.path.join(_FOLDER, *name.split("."))
    if os.path.isdir(path):
        vars(module)["__getattr__"] = lambda child: load(f"{name}.{child}")
    else:
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import}
        SourceFileLoader(name, path + ".py").exec_module(module)
    return module


def _import(
    name: str, globals: Any = None, locals: Any = None, names: Sequence[str] = (), level: int = 0
) -> Any:
    if name in _modules or name.startswith("peachpy"):
        return load(name if names else "peachpy")
    return __import__(name, globals, locals, names, level)
