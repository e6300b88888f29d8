"""The last stage of a product: the epilogue, and the store."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from jitkern.generators.formula import Formula, Term
from jitkern.runtime.views import FLOATS, ITEMSIZES, View
from jitkern.vector import Builder, Int, IntLike, Mask, Vec
from jitkern.vector.dtypes import STORAGE

ALIASING_STRIDE = 2048  # rows that are a multiple of so many bytes apart crowd into few cache sets
SHORT_EPILOGUE = 3  # the most instructions that are worth repeating in the code for every row of a tile


class Place(NamedTuple):
    """The first element of a block, and the bytes from one of its rows to the next."""

    address: Int
    stride: IntLike

    def row(self, index: IntLike) -> Int:
        """Return where a row starts."""
        return self.address + self.address.b.int(self.stride) * index


@contextmanager
def each_row(b: Builder, places: Sequence[Place], rows: IntLike) -> Iterator[list[Int]]:
    """Loop over so many rows, as where each starts in every place."""
    pointers = [b.var(place.address) for place in places]
    with b.loop(rows, 0, -1):
        yield pointers
        for pointer, place in zip(pointers, places, strict=True):
            pointer.set(pointer + place.stride)


@dataclass(frozen=True)
class Output:
    """What shapes the code that finishes a tile. The sums are the formula's input 0."""

    dtype: str
    formula: Formula | None = None
    operands: tuple[tuple[str, bool], ...] = ()  # each one's dtype, and whether it varies along a row

    @classmethod
    def of(cls, view: View, epilogue: tuple[Formula, Sequence[View]] | None, axis: int = -1) -> Output:
        """Describe the store to `view`, whose `axis` lies along the vectors."""
        formula, operands = epilogue or (None, ())
        return cls(view.dtype, formula, tuple((x.dtype, _varies(x, axis)) for x in operands))

    @staticmethod
    def accepts(total: str, view: View, epilogue: tuple[Formula, Sequence[View]], axis: int = -1) -> bool:
        """Tell whether sums of dtype `total` can go through an epilogue to `view`."""
        formula, operands = epilogue
        computed = {dtype for term in formula.terms if isinstance(term, Term) for dtype in term.dtypes}
        varying = [x for x in (view, *operands) if _varies(x, axis)]
        return (
            computed <= {*FLOATS, "bool", total}
            and view.dtype in (*FLOATS, total)
            and (total != "int32" or all(x.dtype != "int64" for x in operands))
            and all(x.dtype in STORAGE for x in operands)
            and all(x.strides[axis] == 1 for x in varying)
            and all(ITEMSIZES[each] <= ITEMSIZES[total] for each in (*computed, *(x.dtype for x in varying)))
            and view.itemsize <= ITEMSIZES[total]
        )

    @property
    def column_bytes(self) -> list[int]:
        """The bytes from one column to the next: in the output, and then in each operand."""
        return [ITEMSIZES[self.dtype], *(ITEMSIZES[dtype] * varies for dtype, varies in self.operands)]

    @property
    def is_short(self) -> bool:
        """Whether finishing a vector takes only a few instructions."""
        cost = self.formula.cost if self.formula else 0
        return cost <= SHORT_EPILOGUE and ITEMSIZES[self.dtype] >= 4

    def store(
        self, b: Builder, totals: Sequence[Vec], starts: Sequence[Int], counts: Sequence[IntLike | None]
    ) -> None:
        """Finish consecutive vectors of one row, which starts at `starts` in the output and each operand."""
        for index, (total, count) in enumerate(zip(totals, counts, strict=True)):
            steps = zip(starts, self.column_bytes, strict=True)
            target, *sources = (start + index * total.lanes * size for start, size in steps)
            result = total
            if self.formula:
                operands = zip(sources, self.operands, strict=True)
                inputs = [_read(total, address, *operand, count) for address, operand in operands]
                (result,) = self.formula.evaluate(b, [total, *inputs], total.lanes)
            b.store(target, result, self.dtype, count=count)

    def store_staged(
        self,
        b: Builder,
        staged: Place,
        total: str,
        places: Sequence[Place],
        rows: IntLike,
        counts: Sequence[IntLike | None],
    ) -> None:
        """Finish `rows` rows of sums of dtype `total` that wait in memory, as whole vectors."""
        with each_row(b, [staged, *places], rows) as (source, *starts):
            totals = [b.load(source + index * b.isa.vector_bytes, total) for index in range(len(counts))]
            self.store(b, totals, starts, counts)


def _varies(view: View, axis: int) -> bool:
    return view.shape[axis] != 1 and view.strides[axis] != 0


def _read(like: Vec, address: Int, dtype: str, varies: bool, count: IntLike | None) -> Vec | Mask:
    """Load an operand of the epilogue."""
    b = like.b
    if varies:
        x = b.load(address, dtype, lanes=like.lanes, count=count)
    else:  # a Python number arrives in 64 bits, which may be more than a lane holds
        x = b.broadcast(
            address, dtype, "float32" if ITEMSIZES[dtype] > like.itemsize else None, lanes=like.lanes
        )
    return x != 0 if dtype == "bool" else x
