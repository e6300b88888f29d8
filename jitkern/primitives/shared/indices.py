"""Checks of indices and offsets. They run as generated code, before anything is written."""

from dataclasses import dataclass

import numpy as np

from jitkern.generators.taps.checks import InRange
from jitkern.graph.checks import has_ndim
from jitkern.graph.constant import Constant
from jitkern.graph.primitive import Implementation, Primitive, implements
from jitkern.graph.tensor import Tensor, number, record
from jitkern.primitives.logic import bitwise_and
from jitkern.reference import bags
from jitkern.runtime.callback import Callback
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import Dim, Shape, smaller
from jitkern.runtime.views import INTEGERS, Array


def check_indices(name: str, indices: Tensor, limit: Dim) -> Tensor:
    """Return indices as dense int32 or int64. The call raises IndexError unless all are in [0, limit)."""
    indices = as_integers(name, indices).dense()
    record(CheckIndices(name, "indices"), [indices, length_tensor(limit)], [])
    return indices


def check_signed_indices(name: str, indices: Tensor, limit: Dim) -> Tensor:
    """Return indices that kernels can read. The call raises IndexError unless all are in [-limit, limit)."""
    is_narrow = indices.dtype in INTEGERS and indices.view.itemsize < 4
    indices = indices if is_narrow else as_integers(name, indices)
    record(CheckIndices(name, "signed"), [indices.dense(indices.view.order), length_tensor(limit)], [])
    return indices


def check_offsets(name: str, offsets: Tensor, total: Dim) -> Tensor:
    """Return offsets as dense int32 or int64. The call raises ValueError unless they go from 0 to `total`."""
    has_ndim(name, offsets, 1)
    if offsets.shape[0] == 0:
        raise ValueError(f"{name} must have one entry more than there are sequences, not shape (0,)")
    offsets = as_integers(name, offsets).dense()
    record(CheckIndices(name, "offsets"), [offsets, length_tensor(total)], [])
    return offsets


def as_integers(name: str, x: Tensor) -> Tensor:
    """Return an argument that must hold integers as int32 or int64, which kernels read."""
    if x.dtype not in INTEGERS and x.size != 0:  # an empty list arrives as float64
        raise TypeError(f"{name} must be integers, not {x.dtype}")
    if x.dtype in ("uint32", "uint64"):  # vectors hold only their signed twins
        signed = Tensor(x.view._replace(dtype=x.dtype[1:]), base=x.owner)
        return signed if x.dtype == "uint64" else bitwise_and(signed.astype("int64"), 2**32 - 1)
    return x if x.dtype in ("int32", "int64") else x.astype("int64")


def positions(shape: Shape, axis: int) -> Tensor:
    """Return 0, 1, 2... along one axis of a shape, ready to broadcast."""
    trailing = [1] * (len(shape) - 1 - axis % len(shape))
    return Constant(np.arange(int(shape[axis]))).tensor().reshape((shape[axis], *trailing))


def length_tensor(length: Dim) -> Tensor:
    """Return a tensor whose shape carries a length, which may be a run-time size, to a primitive."""
    return number(0).broadcast_to((length,))


@dataclass(frozen=True)
class CheckIndices(Primitive):
    """Raises IndexError for an index past a length, or ValueError for offsets that do not cut it up."""

    name: str
    kind: str  # "indices", "signed" ones, or "offsets"

    @property
    def only_guards_updates(self) -> bool:
        """Whatever reads signed indices also refuses wrong ones, but only as it comes to them."""
        return self.kind == "signed"

    def reference(self, *arrays: Array) -> None:
        if self.kind == "offsets":
            bags.check_offsets(self.name, arrays[0], len(arrays[1]))
        else:
            bags.check_indices(self.name, arrays[0], len(arrays[1]), self.kind == "signed")


@implements(CheckIndices)
class GeneratedCheck(Implementation[CheckIndices]):
    """A vector at a time. The reference then says what is wrong."""

    def lower(self, plan: Plan) -> None:
        (integers, bound), kind = self.inputs, self.attrs.kind
        count, highest = integers.size, bound.shape[0]
        if kind != "offsets":
            highest = (highest if integers.dtype == "int64" else smaller(highest, 2**31)) - 1
        code, explain = InRange(integers.dtype, kind), Callback(self.attrs.reference, self.inputs)
        plan.launch(code, [integers, count - 1, highest], work=count, cost=count // 32, on_error=explain)
