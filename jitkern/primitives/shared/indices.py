"""Checks of indices and offsets. They run as generated code, before anything is written."""

from dataclasses import dataclass

from jitkern.generators.taps.checks import IndicesInRange, OffsetsInOrder
from jitkern.graph.checks import has_ndim
from jitkern.graph.primitive import Implementation, Primitive, implements
from jitkern.graph.tensor import Tensor, number, record
from jitkern.primitives.logic import bitwise_and
from jitkern.reference import bags
from jitkern.runtime.callback import Callback
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import Dim, smaller
from jitkern.runtime.views import INTEGERS, Array


def check_indices(name: str, indices: Tensor, limit: Dim) -> Tensor:
    """Return indices as dense int32 or int64. The call raises IndexError unless all are in [0, limit)."""
    indices = as_integers(name, indices).dense()
    record(CheckIndices(name), [indices, length_tensor(limit)], [])
    return indices


def check_offsets(name: str, offsets: Tensor, total: Dim) -> Tensor:
    """Return offsets as dense int32 or int64. The call raises ValueError unless they go from 0 to `total`."""
    has_ndim(name, offsets, 1)
    if offsets.shape[0] == 0:
        raise ValueError(f"{name} must have one entry more than there are sequences, not shape (0,)")
    offsets = as_integers(name, offsets).dense()
    record(CheckOffsets(name), [offsets, length_tensor(total)], [])
    return offsets


def as_integers(name: str, x: Tensor) -> Tensor:
    """Return an argument that must hold integers as int32 or int64, which kernels read."""
    if x.dtype not in INTEGERS and x.size != 0:  # an empty list arrives as float64
        raise TypeError(f"{name} must be integers, not {x.dtype}")
    if x.dtype in ("uint32", "uint64"):  # vectors hold only their signed twins
        signed = Tensor(x.view._replace(dtype=x.dtype[1:]), base=x.owner)
        return signed if x.dtype == "uint64" else bitwise_and(signed.astype("int64"), 2**32 - 1)
    return x if x.dtype in ("int32", "int64") else x.astype("int64")


def length_tensor(length: Dim) -> Tensor:
    """Return a tensor whose shape carries a length, which may be a run-time size, to a primitive."""
    return number(0).broadcast_to((length,))


@dataclass(frozen=True)
class CheckIndices(Primitive):
    """Raises IndexError for an index that is out of range."""

    name: str

    def reference(self, *arrays: Array) -> None:
        bags.check_indices(self.name, arrays[0], len(arrays[1]))


@dataclass(frozen=True)
class CheckOffsets(Primitive):
    """Raises ValueError for offsets that do not cut a length into pieces."""

    name: str

    def reference(self, *arrays: Array) -> None:
        bags.check_offsets(self.name, arrays[0], len(arrays[1]))


@implements(CheckIndices)
class IndexCheck(Implementation[CheckIndices]):
    """A vector of indices at a time. The reference then says what is wrong."""

    def lower(self, plan: Plan) -> None:
        indices, bound = self.inputs
        explain, limit = Callback(self.attrs.reference, self.inputs), bound.shape[0]
        highest = smaller(limit, 2**31) - 1 if indices.dtype == "int32" else limit - 1
        code, count = IndicesInRange(indices.dtype), indices.size
        plan.launch(code, [indices, highest], work=count, cost=count // 32, on_error=explain)


@implements(CheckOffsets)
class OffsetCheck(Implementation[CheckOffsets]):
    """A vector of offsets at a time. The reference then says what is wrong."""

    def lower(self, plan: Plan) -> None:
        offsets, bound = self.inputs
        explain, count = Callback(self.attrs.reference, self.inputs), offsets.size
        arguments = [offsets, count - 1, bound.shape[0]]
        plan.launch(OffsetsInOrder(offsets.dtype), arguments, work=count, cost=count // 32, on_error=explain)
