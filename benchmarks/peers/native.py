"""The two other JIT libraries, Paddle's and libxsmm, called through cffi with pointers bound beforehand."""

import importlib
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any, ParamSpec

import cffi
import numpy as np

from benchmarks.case import Array, Call, Entry
from benchmarks.peers import NotOfferedError, libxsmm_path

P = ParamSpec("P")
ffi: Any = cffi.FFI()
SIGMOID, TANH = 24, 27  # Paddle's KernelType values.
POOL_TYPES = {"sum": 1, "mean": 2, "sqrt": 3}
UNROLL_LIMIT = 1 << 20  # Paddle unrolls some vector kernels over the whole length.


def bind(address: int, *args: Any, result: Any) -> Call:
    """A call of native code. Arrays and structs pass as pointers, and NumPy scalars as their C types."""
    scalars = {np.float32: "float", np.float64: "double", int: "int64_t", bool: "bool"}
    types = [scalars.get(type(arg), "void *") for arg in args]
    function = ffi.cast(f"void (*)({', '.join(types)})", address)
    values = [
        _pointer(arg) if kind == "void *" else np.array(arg).item()
        for arg, kind in zip(args, types, strict=True)
    ]
    return Call(function, *values).giving(lambda _, keep_alive=args: result)  # type: ignore[misc]


def _pointer(value: Any) -> Any:
    return ffi.cast("void *", value.ctypes.data if isinstance(value, np.ndarray) else value or 0)


def _address_of(library: str, symbol: str) -> int:
    loader = cffi.FFI()
    loader.cdef(f"void {symbol}(void);")
    handle = loader.dlopen(library, loader.RTLD_LAZY | loader.RTLD_NODELETE)
    if not hasattr(handle, symbol):
        raise NotOfferedError
    return int(loader.cast("uintptr_t", getattr(handle, symbol)))


@cache
def _paddle_finder(kind: str, letter: str) -> Any:
    """`phi::jit::GetDefaultBestFunc<KindTuple<T>, CPUPlace>`, by its mangled name."""
    paddle = importlib.import_module("paddle")
    paddle.disable_signal_handler()  # It would report everyone's crashes as its own.
    library = Path(paddle.__path__[0], "libs", "libphi_core.so")
    symbol = (
        f"_ZN3phi3jit18GetDefaultBestFuncINS0_{len(kind) + 5}{kind}TupleI{letter}EE"
        "NS_8CPUPlaceEEENT_9func_typeERKNS5_9attr_typeE"
    )
    return ffi.cast("uintptr_t (*)(void *)", _address_of(str(library), symbol))


def _paddle_kernel(kind: str, like: Array, attributes: Any) -> int:
    return int(_paddle_finder(kind, like.dtype.char)(_pointer(attributes)))


def _ints(*values: int) -> Array:
    return np.array(values, np.int32)


def entry(peer: str) -> Callable[[Callable[P, Call]], Callable[P, Entry]]:
    """Turn a function that prepares a call into one that describes it."""

    def decorate(prepare: Callable[P, Call]) -> Callable[P, Entry]:
        @wraps(prepare)
        def describe(*args: P.args, **kwargs: P.kwargs) -> Entry:
            return Entry(peer, lambda: prepare(*args, **kwargs))

        return describe

    return decorate


@entry("paddle")
def paddle_vector(kind: str, *arrays: Array) -> Call:
    """A vector kernel. The last array is the output; VScal and VAddBias take their scalar first."""
    out = arrays[-1]
    if out.size > UNROLL_LIMIT:
        raise NotOfferedError
    return bind(_paddle_kernel(kind, out, _ints(out.size)), *arrays, out.size, result=out)


@entry("paddle")
def paddle_seq_pool(x: Array, out: Array, mode: str) -> Call:
    """SeqPool of one sequence."""
    if mode not in POOL_TYPES:
        raise NotOfferedError
    attributes = _ints(*x.shape, POOL_TYPES[mode])
    return bind(_paddle_kernel("SeqPool", x, attributes), x, out, attributes, result=out)


@entry("paddle")
def paddle_matmul(a: Array, b: Array, out: Array) -> Call:
    """MatMul of dense matrices."""
    if out.size * len(b) > 1 << 21:
        raise NotOfferedError  # It has generated code for one row only, and plain loops for the rest.
    attributes = _ints(*out.shape, len(b), 0, 0, 0)
    return bind(_paddle_kernel("MatMul", a, attributes), a, b, out, attributes, result=out)


@entry("paddle")
def paddle_layer_norm(x: Array, weight: Array, bias: Array) -> Call:
    """LayerNorm of a matrix's rows."""
    rows, width = x.shape
    out, (mean, variance) = np.empty_like(x), np.empty((2, rows), x.dtype)
    kernel = _paddle_kernel("LayerNorm", x, _ints(width))
    return bind(kernel, x, out, mean, variance, weight, bias, rows, np.float32(1e-5), width, result=out)


@entry("paddle")
def paddle_cell(kind: str, gates: Array, state: Array) -> Call:
    """One row of an LSTM kernel (gates c, i, f, o) or a GRU kernel (u, r, candidate). It gives h."""
    gates, h, c = gates.copy(), np.empty_like(state), np.empty_like(state)
    arrays = [gates, state, c, h] if kind.startswith("LSTM") else [gates, state, h]
    step = np.array([array.ctypes.data for array in arrays] + [0, 0])
    attributes = _ints(state.size, SIGMOID, TANH, 0, TANH)
    return bind(_paddle_kernel(kind, gates, attributes), step, attributes, arrays[0], c, result=h)


@entry("paddle")
def paddle_crf(emissions: Array, transitions: Array) -> Call:
    """CRFDecoding. It leaves the backtracking to its caller, so that part is not timed."""
    steps, tags = emissions.shape
    weights = np.vstack([np.zeros((2, tags), emissions.dtype), transitions])
    scores, track = np.zeros_like(emissions), np.zeros(emissions.shape, np.int32)
    kernel = _paddle_kernel("CRFDecoding", emissions, _ints(tags))
    call = bind(kernel, steps, emissions, weights, scores, track, tags, result=None)

    def backtrack(_: None, keep_alive: Array = weights) -> Array:
        path = [scores[-1].argmax()]
        for step in range(steps - 1, 0, -1):
            path.append(track[step, path[-1]])
        return np.array(path[::-1])

    return call.giving(backtrack)


@entry("paddle")
def paddle_sgd(param: Array, grad: Array, lr: float, rows: Array | None) -> Call:
    """Sgd in place on a copy of the parameters. It gives that copy."""
    param = param.copy()
    rows = np.arange(len(param)) if rows is None else rows
    attributes = np.array([*param.shape, *grad.shape, len(rows)])
    kernel = _paddle_kernel("Sgd", param, attributes)
    return bind(kernel, np.array(lr, param.dtype), param, grad, rows, param, attributes, result=param)


@entry("paddle")
def paddle_adam(param: Array, grad: Array, lr: float, decay: float) -> Call:
    """The first step of Adam, or of AdamW if there is a decay, on a copy of the parameters."""
    beta1, beta2, eps = 0.9, 0.999, 1e-8
    param, m, v = param.copy(), np.zeros_like(param), np.zeros_like(param)
    correction = (1 - beta2) ** 0.5  # Paddle's callers fold the bias corrections into the rate and epsilon.
    numbers = [
        beta1,
        beta2,
        -lr * correction / (1 - beta1),
        eps * correction,
        *([lr, 1, decay] if decay else []),
    ]
    kernel = _paddle_kernel(
        "AdamW" if decay else "Adam", param, np.array([beta1, beta2, decay, 0], np.float32)
    )
    v_max = np.zeros_like(v)  # The generated code touches it even without AMSGrad.
    arrays = (grad, m, v, v_max, param, m, v, v_max, param)
    return bind(kernel, *map(param.dtype.type, numbers), param.size, *arrays, False, result=param)


@cache
def _libxsmm_dispatcher(letter: str) -> Any:
    address = _address_of(str(libxsmm_path()), f"libxsmm_{letter}mmdispatch")
    return ffi.cast(f"uintptr_t (*)(int, int, int{', void *' * 7})", address)


@entry("libxsmm")
def libxsmm_matmul(a: Array, b: Array, out: Array) -> Call:
    """A kernel for one shape. libxsmm is column-major, so the operands swap."""
    if max(a.shape + b.shape) > 1024:
        raise NotOfferedError
    beta, prefetch = np.zeros(1, a.dtype), _ints(0)
    settings = map(_pointer, (None, None, None, None, beta, None, prefetch))
    kernel = _libxsmm_dispatcher("s" if a.dtype == np.float32 else "d")(b.shape[1], len(a), len(b), *settings)
    if not kernel:
        raise NotOfferedError
    return bind(kernel, b, a, out, result=out)
