"""Restates a call of a public function for a kernel object, or for `jit`."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

import jitkern as jk
from benchmarks.case import Call
from jitkern.graph.arguments import STATIC
from jitkern.graph.compile import trace

PASSED_OPTIONS = ("post", "p", "approximate")  # Kernels take these in the call, not among their attributes.
RNN_OPTIONS = ("reverse", "activations", "gate_order", "linear_before_reset", "update_selects")
BY_NAME: dict[str, Callable[[Any, dict[str, Any]], Any]] = {
    "softmax": lambda x, given: jk.Softmax(given["axis"], False, x.dtype),
    "log_softmax": lambda x, given: jk.Softmax(given["axis"], True, x.dtype),
    "layer_norm": lambda x, _: jk.LayerNorm(x.shape[-1], False, x.dtype),
    "rms_norm": lambda x, _: jk.LayerNorm(x.shape[-1], True, x.dtype),
    "batch_norm": lambda x, _: jk.BatchNorm(x.shape[1], x.dtype),
    "group_norm": lambda x, given: jk.GroupNorm(x.shape[1], given["groups"], x.dtype),
    "linear": lambda x, given: jk.Linear(*given["weight"].shape[::-1], x.dtype),
    "sgd": lambda x, given: jk.Sgd(given["rows"] is not None, x.dtype),
    "adam": lambda x, _: jk.Adam(False, x.dtype),
    "adamw": lambda x, _: jk.Adam(True, x.dtype),
}


def through(interface: str, call: Call) -> Call | None:
    """The same work through another interface, or None if the call has no such form."""
    if interface == "function":
        return call
    if getattr(jk, getattr(call.function, "__name__", ""), None) is not call.function:
        return None
    restated = through_jit(call) if interface == "jit" else through_kernel(call)
    return restated and restated.giving(call.read)


def is_operand(value: Any) -> bool:
    """Whether an argument is data, and not an option."""
    if isinstance(value, list | tuple):
        return any(map(is_operand, value))
    return isinstance(value, np.ndarray | jk.Constant | float)


def through_jit(call: Call) -> Call:
    """A jit function of the operands, with the options built in."""
    function, count = call.function, len(call.args)
    given = dict(enumerate(call.args)) | call.kwargs
    names = [name for name, value in given.items() if is_operand(value)]
    options = {name: value for name, value in given.items() if name not in names}

    def traced(*operands: Any) -> Any:
        named = options | dict(zip(names, operands, strict=True))
        positional = [named.pop(position) for position in range(count)]
        return function(*positional, **named)

    return Call(jk.jit(traced), *(given[name] for name in names))


def through_kernel(call: Call) -> Call | None:
    """The kernel of the call's attributes, which has the options built in."""
    role = call.function.role
    args = [x for position, x in enumerate(call.args) if role(position)[1] != STATIC]
    named = {name: x for name, x in call.kwargs.items() if role(name)[1] != STATIC or name in PASSED_OPTIONS}
    try:
        kernel = jk.kernel(attributes_of(call))
        jk.explain(kernel, *args, **named)
    except (TypeError, ValueError, LookupError, AttributeError):  # no kernel takes these arguments
        return None
    return Call(kernel, *args, **named)


def attributes_of(call: Call) -> Any:
    """The attributes that stand for a call. Kinds that consist of maps and reductions record none."""
    bound = inspect.signature(call.function).bind(*call.args, **call.kwargs)
    bound.apply_defaults()
    name, x, given = call.function.__name__, call.args[0], bound.arguments
    if name in BY_NAME:
        return BY_NAME[name](x, given)
    if "w_hh" in given:
        options = {key: given[key] for key in RNN_OPTIONS if key in given}
        gates = {"lstm": 4, "gru": 3, "rnn": 1}[name]
        return jk.Rnn(name, x.shape[-1], given["w_hh"].shape[0] // gates, x.dtype, **options)
    if "keepdims" in given:
        return jk.Reduction(name, given["axis"], given["keepdims"], x.dtype)
    graph, _, _ = trace(call.function.trace, call.function.read(call.args, call.kwargs))
    recorded = [node.primitive for node in graph.nodes if type(node.primitive).__name__ in jk.__all__]
    return recorded[-1] if recorded else (jk.Binary if "y" in given else jk.Eltwise)(name, x.dtype)
