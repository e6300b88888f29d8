"""`grad`, `value_and_grad` and `vjp`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitkern.graph.arguments import TREE, lift, map_tree
from jitkern.graph.arrays import as_array
from jitkern.graph.basic import Map, cast, copy, full
from jitkern.graph.function import public
from jitkern.graph.tensor import Tensor, Viewed, active_graph, current_graph, number, producer
from jitkern.primitives.bag_gradients import AddRows
from jitkern.primitives.concat import concat
from jitkern.runtime.views import FLOATS
from jitkern.trace.backward import GRADIENT, STOP, VARIABLE, Backward, marked
from jitkern.trace.jit import Jitted, Positions, positions
from jitkern.trace.layers import keep_channels_last
from jitkern.trace.scope import run_user_function


class SparseRows(NamedTuple):
    """The gradient of an embedding table: `values[i]` belongs to row `rows[i]`. A row may be repeated."""

    rows: Any
    values: Any


class _Recording:
    """A call of a user's function, kept so that gradients can be pulled back through it."""

    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], varied: Sequence[int]
    ) -> None:
        graph = current_graph()
        graph.has_gradients, start = True, len(graph.nodes)
        args = [map_tree(_variable, x) if position in varied else x for position, x in enumerate(args)]
        self.arguments = tuple(args[position] for position in varied)
        self.result = run_user_function(function, args, kwargs, may_capture=True)
        keep_channels_last(graph, start)  # now, so that the backward pass has that order too
        self._span = range(start, len(graph.nodes))

    def pull_back(self, seeds: Sequence[tuple[Tensor, Tensor]], sparse: bool = False) -> Any:
        """Return the gradients, nested as the arguments are, given results with their cotangents."""
        variables = list(dict.fromkeys(filter(_is_float, _leaves(self.arguments))))
        grads = dict(zip(variables, Backward(variables, self._span).run(seeds), strict=True))
        return map_tree(lambda x: _finished(x, grads[x], sparse) if _is_float(x) else None, self.arguments)


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in FLOATS


def _variable(value: Any) -> Any:
    return marked(value, VARIABLE) if _is_float(value) else value


def _leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_tree(found.append, tree)
    return found


def _finished(variable: Tensor, grad: Tensor | None, sparse: bool) -> Tensor | SparseRows:
    """Return a gradient in memory of its own, in the variable's order, as an optimizer walks the two."""
    if grad is None:
        return full(variable.shape, 0, variable.dtype, variable.view.order)
    if sparse and (parts := _sparse_parts(grad)):
        return SparseRows(parts.rows, marked(cast(parts.values, variable.dtype), GRADIENT))
    return marked(copy(grad, variable.dtype, variable.view.order), GRADIENT)


def _sparse_parts(grad: Tensor) -> SparseRows | None:
    """Return a gradient as rows and values, if it is a sum of those of lookups."""
    node = producer(grad)
    if node is None:
        return None
    if isinstance(node.primitive, AddRows):
        return SparseRows(*node.primitive.sparse_form(node))
    is_sum = isinstance(node.primitive, Map) and node.primitive.operation.name == "add"
    is_same = isinstance(node.primitive, Viewed) and node.inputs[0].view.same_elements(grad.view)
    terms = [_sparse_parts(x) for x in node.inputs] if is_sum or is_same else [None]
    parts = [term for term in terms if term is not None]
    if len(parts) < len(terms):
        return None
    return parts[0] if is_same else SparseRows(*map(concat, zip(*parts, strict=True)))


class Gradient(Jitted):
    """The gradient of a user's function, alone or with its value."""

    def __init__(
        self,
        function: Callable[..., Any],
        argnums: Positions,
        static_argnums: Positions,
        with_value: bool,
        has_aux: bool,
        sparse: bool,
    ) -> None:
        super().__init__(function, static_argnums)
        self._varied = positions("argnums", argnums, low=None)
        if set(self._varied) & set(positions("static_argnums", static_argnums)):
            raise ValueError(f"argnums {argnums} and static_argnums {static_argnums} must not overlap")
        self._settings = (argnums, static_argnums, with_value, has_aux, sparse)

    def _record(self, /, *args: Any, **kwargs: Any) -> Any:
        argnums, _, with_value, has_aux, sparse = self._settings
        for position in self._varied:
            self._check_variable(position, args)
        recording = _Recording(self._function, args, kwargs, [x % len(args) for x in self._varied])
        loss = _loss_in(recording.result, has_aux)
        grads = recording.pull_back([(loss, cast(number(1), loss.dtype))], sparse)
        grads = grads if isinstance(argnums, Sequence) else grads[0]
        if with_value:
            return recording.result, grads
        return (grads, recording.result[1]) if has_aux else grads

    def _check_variable(self, position: int, args: Sequence[Any]) -> None:
        if not -len(args) <= position < len(args):
            raise TypeError(f"argnums names argument {position}, but only {len(args)} came by position")
        for leaf in _leaves(args[position]):
            if isinstance(leaf, Tensor) and not _is_float(leaf):
                name = self._name(position % len(args))
                raise TypeError(f"{name} must hold floats to have a gradient, not {leaf.dtype}")

    def _description(self) -> tuple[type[Jitted], Callable[..., Any], tuple[Any, ...]]:
        return Gradient, self._function, self._settings

    def __repr__(self) -> str:
        return f"<jitkern.grad of {self._function!r}>"


def _loss_in(result: Any, has_aux: bool) -> Tensor:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"with has_aux, the function must return a pair (loss, aux), not {result!r}")
    loss = result[0] if has_aux else result
    if not isinstance(loss, Tensor) or loss.ndim:
        found = f"shape {loss.shape}" if isinstance(loss, Tensor) else repr(loss)
        raise TypeError(f"a gradient needs a scalar loss, not {found}: sum it, or use has_aux or jk.vjp")
    if not _is_float(loss):
        raise TypeError(f"the loss is {loss.dtype}, which has no gradient: it must be a float")
    return loss


def grad(
    fn: Callable[..., Any],
    argnums: Positions = 0,
    *,
    has_aux: bool = False,
    sparse: bool = False,
    static_argnums: Positions = (),
) -> Callable[..., Any]:
    """Return a compiled function that gives the gradient of the scalar `fn` for the arguments at `argnums`.

    A gradient is nested as its argument is. With `has_aux`, `fn` returns `(loss, aux)` and the result is
    `(gradient, aux)`. With `sparse`, the gradient of a table that is only looked up is a `SparseRows`.
    """
    return Gradient(fn, argnums, static_argnums, False, has_aux, sparse)


def value_and_grad(
    fn: Callable[..., Any],
    argnums: Positions = 0,
    *,
    has_aux: bool = False,
    sparse: bool = False,
    static_argnums: Positions = (),
) -> Callable[..., Any]:
    """Return a compiled function that gives what `fn` returns, and its gradient as `grad` does."""
    return Gradient(fn, argnums, static_argnums, True, has_aux, sparse)


class _TracedVjp(Jitted):
    """`vjp` inside a trace."""

    def _record(self, /, *args: Any, **kwargs: Any) -> Any:
        recording = _Recording(self._function, args, kwargs, range(len(args)))

        def pull_back(cotangent: Any) -> Any:
            return recording.pull_back(_paired(recording.result, lift("cotangent", cotangent, TREE)))

        if not any(map(_is_float, _leaves(recording.result))):
            raise TypeError("the result holds no floats, so it has no gradient")
        return recording.result, pull_back


class _Capturing(Jitted):
    may_capture = True


def _paired(result: Any, cotangent: Any) -> list[tuple[Any, Any]]:
    """Return each float array of a result with its cotangent, unless that is None."""
    if isinstance(result, dict) and isinstance(cotangent, dict) and result.keys() == cotangent.keys():
        return [pair for key in result for pair in _paired(result[key], cotangent[key])]
    are_sequences = isinstance(result, tuple | list) and isinstance(cotangent, tuple | list)
    if are_sequences and len(result) == len(cotangent):
        return [pair for pairs in map(_paired, result, cotangent) for pair in pairs]
    if isinstance(result, dict | tuple | list) or isinstance(cotangent, dict | tuple | list):
        raise ValueError(f"cotangent must be nested as the result is: {result!r}, not {cotangent!r}")
    if cotangent is None or str(getattr(result, "dtype", None)) not in FLOATS:
        return []
    if np.shape(cotangent) != result.shape:
        raise ValueError(f"cotangent must have the result's shape {result.shape}, not {np.shape(cotangent)}")
    return [(result, cotangent)]


def vjp(fn: Callable[..., Any], *args: Any) -> tuple[Any, Callable[[Any], Any]]:
    """Return `fn(*args)`, and a function from a cotangent of that result to the gradient of each argument.

    Outside `jit`, each call traces `fn`, and the pull-back runs it again on a copy of the arguments.
    """
    if active_graph.get() is not None:
        return tuple(_TracedVjp(fn)(*args))
    saved = map_tree(_snapshot, args)
    result = _Capturing(fn)(*args)
    zeros = map_tree(lambda x: np.zeros_like(x) if isinstance(x, np.ndarray) else None, result)
    # It is compiled at once, while what `fn` captures is as the forward pass saw it.
    backward = _Capturing(lambda primals, cotangent: vjp(fn, *primals)[1](cotangent))
    compiled = backward.compile(backward.read((saved, zeros), {}))

    def pull_back(cotangent: Any) -> Any:
        primals, filled = map_tree(_snapshot, (saved, zeros))
        for target, weights in _paired(filled, cotangent):
            target[...] = weights
        return compiled.run(backward.read((primals, filled), {}).operands)

    return result, pull_back


def _snapshot(value: Any) -> Any:
    is_immutable = isinstance(value, np.generic) or hasattr(value, "tensor")
    return np.copy(as_array("args", value)) if hasattr(value, "__array__") and not is_immutable else value


@public(out=False)
def stop_gradient(x: Tensor) -> Tensor:
    """Return the elements of `x`, as a value that no gradient passes through."""
    return marked(x, STOP)
