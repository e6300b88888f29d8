"""Each peer at its best. A peer is imported only when one of its calls is prepared."""

import ctypes.util
import importlib.util
import os
from collections.abc import Callable
from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np

from benchmarks.case import Array, Call, Entry

# A dotted name under `torch`, or a function that makes the callable from that module.
TorchFunction = str | Callable[[Any], Callable[..., Any]]


class NotOfferedError(Exception):
    """The peer has no implementation of this work, for example in float64."""


def installed(peer: str) -> bool:
    """Whether the peer can be loaded."""
    if peer == "libxsmm":
        return libxsmm_path() is not None
    modules = [peer.split(".")[0], *(["onnx"] if peer in ("onnxruntime", "openvino") else [])]
    return all(importlib.util.find_spec(module) for module in modules)


@cache
def libxsmm_path() -> str | None:
    """The library that LIBXSMM_PATH names, or else the one on the loader's path."""
    return os.environ.get("LIBXSMM_PATH") or ctypes.util.find_library("xsmm")


def thread_count() -> int:
    """The threads that every contestant may use."""
    return int(os.environ.get("OMP_NUM_THREADS", "1"))


def numpy(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Entry:
    """A NumPy call."""
    return Entry("numpy", lambda: Call(function, *args, **kwargs))


@cache
def load_torch() -> Any:
    """PyTorch, with gradients off."""
    module = importlib.import_module("torch")
    module.set_grad_enabled(False)
    return module


def tensors(value: Any) -> Any:
    """Replace arrays, also inside lists, with tensors that share their memory."""
    if isinstance(value, list):
        return [tensors(item) for item in value]
    if isinstance(value, np.ndarray) and value.dtype.name == "bfloat16":
        return tensors(value.view(np.int16)).view(load_torch().bfloat16)
    return load_torch().from_numpy(value) if isinstance(value, np.ndarray) else value


def torch_call(function: TorchFunction, *args: Any, **kwargs: Any) -> Call:
    """A PyTorch call on the given arrays."""
    find = attrgetter(function) if isinstance(function, str) else function
    return Call(find(load_torch()), *map(tensors, args), **{key: tensors(kwargs[key]) for key in kwargs})


def torch(function: TorchFunction, *args: Any, **kwargs: Any) -> Entry:
    """Eager PyTorch."""
    return Entry("torch", lambda: torch_call(function, *args, **kwargs))


def torch_compile(make: Callable[[Any], Callable[..., Any]], *args: Any) -> Entry:
    """The same through Inductor, specialized to these shapes."""

    def compiled(module: Any) -> Any:
        module.compiler.reset()
        return module.compile(make(module), dynamic=False)

    return Entry("torch.compile", lambda: torch_call(compiled, *args))


@cache
def _numba_compiled(function: Callable[..., Any]) -> Any:
    return importlib.import_module("numba").njit(function, fastmath=True, error_model="numpy")


def numba(function: Callable[..., Any], *args: Any) -> Entry:
    """A function compiled by Numba."""
    return Entry("numba", lambda: Call(_numba_compiled(function), *args))


def numexpr(text: str, values: dict[str, Array]) -> Entry:
    """An expression that numexpr has compiled beforehand."""

    def prepare() -> Call:
        necompiler = importlib.import_module("numexpr.necompiler")
        arrays = {name: np.asarray(value) for name, value in values.items()}
        program = necompiler.NumExpr(text, [(name, necompiler.getType(arrays[name])) for name in arrays])
        return Call(program, *arrays.values(), ex_uses_vml=False)

    return Entry("numexpr", prepare)
