"""Steps of SGD and Adam, in place. Dense ones are maps that fuse; sparse ones visit the given rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitkern import vector
from jitkern.generators.sparse_update import MAX_POSITIONS, LinkRepeats, Positions, Table, UpdateRows
from jitkern.graph.basic import assign, computed_as, copy, promote
from jitkern.graph.checks import Flag, has_shape, in_range
from jitkern.graph.function import public
from jitkern.graph.primitive import Implementation, Primitive, implements
from jitkern.graph.tensor import Tensor, apply, record
from jitkern.primitives.binary import maximum
from jitkern.primitives.eltwise import sqrt
from jitkern.primitives.optimizers_factors import BOUNDS, AdamFactors
from jitkern.primitives.shared.indices import check_indices
from jitkern.reference import optimizers as reference
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import product
from jitkern.runtime.views import FLOATS, Array
from jitkern.vector import Vec


def _sgd_rule(factors: Sequence[Any], grad: Any, param: Any) -> tuple[Any, ...]:
    return (param - factors[0] * grad,)


def _adam_rule(factors: Sequence[Any], grad: Any, param: Any, m: Any, v: Any, *v_max: Any) -> tuple[Any, ...]:
    """A rule takes vectors for a sparse update, and tensors for a dense one."""
    root, larger = (Vec.sqrt, vector.maximum) if isinstance(grad, Vec) else (sqrt, maximum)
    beta1, rest1, beta2, rest2, rate, eps, kept = factors
    m, v = beta1 * m + rest1 * grad, beta2 * v + rest2 * grad * grad
    v_max = tuple(larger(old, v) for old in v_max)
    return kept * param - rate * (m / (root(v_max[0] if v_max else v) + eps)), m, v, *v_max


_RULES: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "sgd": (_sgd_rule, reference.sgd_rule),
    "adam": (_adam_rule, reference.adam_rule),
}


@public(out=False)
def sgd(param: Tensor, grad: Tensor, lr: Tensor, rows: Tensor | None = None) -> None:
    """Subtract `lr * grad` from `param`, in place.

    With `rows`, `grad[i]` belongs to `param[rows[i]]`, and the gradients of a repeated row are summed first.
    """
    in_range("lr", lr, *BOUNDS["lr"])
    _update("sgd", [_readable(lr)], grad, {"param": param}, rows)


@public(out=False)
def adam(
    param: Tensor,
    grad: Tensor,
    m: Tensor,
    v: Tensor,
    *,
    step: Tensor,
    lr: Any = 1e-3,
    beta1: Any = 0.9,
    beta2: Any = 0.999,
    eps: Any = 1e-8,
    v_max: Tensor | None = None,
    rows: Tensor | None = None,
) -> None:
    """Take step number `step`, counted from 1, of Adam. `param` and the moments `m` and `v` change in place.

    `v_max` turns on AMSGrad. `rows` is as in `sgd`: other rows, and their moments, stay as they are.
    """
    numbers = {"step": step, "lr": lr, "beta1": beta1, "beta2": beta2, "eps": eps}
    adamw(param, grad, m, v, **numbers, weight_decay=0.0, v_max=v_max, rows=rows)


@public(out=False)
def adamw(
    param: Tensor,
    grad: Tensor,
    m: Tensor,
    v: Tensor,
    *,
    step: Tensor,
    lr: Any = 1e-3,
    beta1: Any = 0.9,
    beta2: Any = 0.999,
    eps: Any = 1e-8,
    weight_decay: Any = 1e-2,
    v_max: Tensor | None = None,
    rows: Tensor | None = None,
) -> None:
    """Multiply `param` by `1 - lr * weight_decay`, and take a step of `adam`."""
    numbers = [step, lr, beta1, beta2, eps, weight_decay]
    for (name, bounds), number in zip(BOUNDS.items(), numbers, strict=True):
        in_range(name, number, *bounds)
    factors = apply(AdamFactors(), [_readable(number) for number in numbers], (7,), "float64")
    tables = {"param": param, "m": m, "v": v} | ({} if v_max is None else {"v_max": v_max})
    _update("adam", [factors.narrow(0, i, 1).reshape(()) for i in range(7)], grad, tables, rows)


def _readable(number: Tensor) -> Tensor:
    return number if number.dtype in (*FLOATS, "int32", "int64") else number.astype("float64")


def _update(
    rule: str, factors: list[Tensor], grad: Tensor, named: dict[str, Tensor], rows: Tensor | None
) -> None:
    tables, shape = list(named.values()), named["param"].shape
    for name, table in named.items():
        if table.dtype not in FLOATS or table.weak:
            raise TypeError(f"{name} is updated in place, so it must be a float array, not {table.view!r}")
        has_shape(name, table, shape)
    dtype = computed_as(promote(*tables))
    if rows is not None:
        _update_rows(rule, factors, grad.astype(dtype), tables, rows)
        return
    has_shape("grad", grad, shape)
    numbers = [Tensor(x.view, weak=True, base=x.owner) for x in factors]  # so that `dtype` prevails
    results = _RULES[rule][0](numbers, *(x.astype(dtype) for x in (grad, *tables)))
    for table, result in zip(tables, results, strict=True):
        assign(table, result)


def _update_rows(rule: str, factors: list[Tensor], grad: Tensor, tables: list[Tensor], rows: Tensor) -> None:
    if not tables[0].ndim:
        raise ValueError("param must have at least one axis when rows is given, not shape ()")
    height, *row_shape = tables[0].shape
    has_shape("grad", grad, (*rows.shape, *row_shape))
    rows, width = check_indices("rows", rows, height), int(product(row_shape))
    is_shared = any(grad.view.buffer is table.view.buffer for table in tables)
    grad = (copy(grad) if is_shared else grad.dense()).reshape((rows.size, width))
    flat = [table.reshape((height, width)) for table in tables]
    attrs = SparseUpdate(rule, len(factors), grad.dtype)
    record(attrs, [rows.reshape((rows.size,)), grad, *factors, *flat], flat)
    for table, updated in zip(tables, flat, strict=True):
        if updated.view.buffer is not table.view.buffer:  # its rows have gaps, so the reshape made a copy
            assign(table, updated.reshape(table.shape))


@dataclass(frozen=True)
class SparseUpdate(Primitive):
    """A rule, applied to some rows. Its inputs are the rows, their gradients, the factors and the tables."""

    rule: str
    factors: int
    dtype: str

    def reference(self, *arrays: Array) -> None:
        rows, grad, *rest = arrays
        reference.update(_RULES[self.rule][1], rest[: self.factors], grad, rest[self.factors :], rows)


@implements(SparseUpdate)
class _GeneratedSparseUpdate(Implementation[SparseUpdate]):
    def can_use(self) -> bool | str:
        return self.inputs[0].size <= MAX_POSITIONS or f"it takes at most {MAX_POSITIONS} rows at once"

    def lower(self, plan: Plan) -> None:
        rows, grad, *rest = self.inputs
        count, width = grad.shape[0], int(grad.shape[1])
        links = LinkRepeats(Positions(rows.dtype, rows, plan.temporary((count,), "int32"), count))
        links.launch(plan, work=1, cost=count * 2, scratch=links.scratch_bytes)
        factors = tuple(Table(x.dtype, x) for x in rest[: self.attrs.factors])
        gradients, *tables = (
            Table(x.dtype, x, x.byte_strides[0], int(x.byte_strides[1]) if width > 1 else x.itemsize)
            for x in (grad, *self.outputs)
        )
        code = UpdateRows(
            _RULES[self.attrs.rule][0], width, links.positions, factors, gradients, tuple(tables)
        )
        cost = count * len(tables) * (width // 16 + 2)
        code.launch(plan, work=count, cost=cost, scratch=2 * width * grad.itemsize)


@dataclass(frozen=True)
class Sgd(Primitive):
    """The attributes of `sgd`. Its kernel is called as that is."""

    sparse: Flag = False
    dtype: str = "float32"

    def call(self, *tensors: Any, **named: Any) -> Any:
        return sgd(*tensors, **named)

    def example(self) -> tuple[Array | float, ...]:
        return *(self.example_array(16, 64) for _ in range(2)), 0.1, *([np.arange(16)] if self.sparse else [])


@dataclass(frozen=True)
class Adam(Primitive):
    """The attributes of `adam`, or of `adamw` if `decay` is set. Its kernel is called as those are."""

    decay: Flag = False
    dtype: str = "float32"

    def call(self, param: Any, grad: Any, m: Any, v: Any, step: Any, **named: Any) -> Any:
        return (adamw if self.decay else adam)(param, grad, m, v, step=step, **named)

    def example(self) -> tuple[Array | float, ...]:
        return *(self.example_array(16, 64) for _ in range(4)), 1
