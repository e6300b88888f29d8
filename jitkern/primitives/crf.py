"""Viterbi decoding of linear-chain conditional random fields."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jitkern.generators.viterbi import Viterbi
from jitkern.graph.basic import computed_as, float_dtype
from jitkern.graph.checks import Positive, has_ndim, has_shape
from jitkern.graph.function import public
from jitkern.graph.primitive import Implementation, Primitive, implements
from jitkern.graph.tensor import Tensor, apply
from jitkern.primitives.shared.indices import check_offsets
from jitkern.reference import crf as reference
from jitkern.runtime.plan import Plan
from jitkern.runtime.views import FLOATS, Array


@dataclass(frozen=True)
class CrfDecode(Primitive):
    """The attributes of `crf_decode`. Its kernel is called as that is."""

    tags: Positive
    dtype: str = "float32"

    def reference(self, *arrays: Any) -> Any:
        emissions, transitions, start, end, offsets = arrays
        sequences, steps, _ = emissions.shape
        zeros = np.zeros(self.tags, transitions.dtype)
        path = reference.crf_decode(
            emissions.reshape(-1, self.tags).astype(transitions.dtype),
            transitions,
            zeros if start is None else start,
            zeros if end is None else end,
            np.arange(sequences + 1) * steps if offsets is None else offsets,
        )
        return path.reshape(sequences, steps)

    def call(self, *tensors: Any, **named: Any) -> Any:
        return crf_decode(*tensors, **named)

    def example(self) -> tuple[Array, ...]:
        return self.example_array(4, self.tags), self.example_array(self.tags, self.tags)


@public()
def crf_decode(
    emissions: Tensor,
    transitions: Tensor,
    start: Tensor | None = None,
    end: Tensor | None = None,
    offsets: Tensor | None = None,
) -> Tensor:
    """Return the highest-scoring tag of each row of `emissions`, as int64. The first maximum wins.

    `emissions` is `(rows, tags)`: one sequence, or several that `offsets` delimits. It may also be
    `(sequences, steps, tags)`. `transitions[i, j]` scores tag `i` followed by tag `j`, and `start` and `end`
    score the first and the last tag of a sequence.
    """
    has_ndim("emissions", emissions, *((2, 3) if offsets is None else (2,)))
    shape, tags = emissions.shape[:-1], int(emissions.shape[-1])
    if not tags:
        raise ValueError(f"emissions must have at least one tag, not shape {emissions.shape}")
    has_shape("transitions", transitions, (tags, tags))
    has_shape("start", start, (tags,))
    has_shape("end", end, (tags,))
    if offsets is not None:
        offsets = check_offsets("offsets", offsets, shape[0])
    dtype = computed_as(float_dtype(emissions, transitions, start, end))
    scores = [None if x is None else x.astype(dtype).dense() for x in (transitions, start, end)]
    if emissions.dtype not in FLOATS:
        emissions = emissions.astype(dtype)
    if tags > 1 and emissions.view.strides[-1] != 1:
        emissions = emissions.dense()
    batch = shape if len(shape) == 2 else (1, *shape)
    # Going through two axes leaves the rows of all sequences evenly spaced.
    emissions = emissions.reshape((batch[0] * batch[1], tags)).reshape((*batch, tags))
    return apply(CrfDecode(tags, dtype), [emissions, *scores, offsets], batch, "int64").reshape(shape)


@implements(CrfDecode)
class _Generated(Implementation[CrfDecode]):
    def lower(self, plan: Plan) -> None:
        (emissions, transitions, start, end, offsets), (path,) = self.inputs, self.outputs
        sequences, steps, _ = emissions.shape
        tags, rows = self.attrs.tags, sequences * steps
        code = Viterbi(
            tags, self.attrs.dtype, emissions.dtype, offsets and offsets.dtype, bool(start), bool(end)
        )
        trail = plan.temporary((rows, code.trail_bytes(self.isa)), "uint8")
        stride = emissions.byte_strides[0 if steps == 1 else 1]
        plan.launch(
            code,
            [emissions, stride, transitions, start, end, offsets, steps, path, trail],
            work=offsets.size - 1 if offsets else sequences,
            cost=rows * (tags * tags // 40 + 6),
            scratch=code.scratch_bytes(self.isa),
        )
