"""What the entries in the list of `conv` and `conv_transpose` share."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

from jitkern import lazy
from jitkern.generators.brgemm import Format
from jitkern.generators.conv.direct_plan import DirectPlanner
from jitkern.generators.conv.live_taps import live_share
from jitkern.generators.conv.problem import Problem
from jitkern.graph.basic import full, reduce
from jitkern.graph.primitive import Composition
from jitkern.graph.tensor import Tensor, apply, is_constant
from jitkern.primitives.conv.layer import Layer, Phase, per_channel
from jitkern.primitives.conv.sums import Sums
from jitkern.primitives.pad import pad
from jitkern.primitives.products.panels import pack_panels
from jitkern.primitives.shared.windows import image_order
from jitkern.runtime.plan import Plan
from jitkern.runtime.views import FLOATS, View

# For the direct kernel to skip the taps that lie in the padding:
MOST_LIVE = 0.88  # of the products are left
FULL_INPUTS = 16  # in a group; with fewer, or less than a vector of outputs, it must skip as much more
FEWEST_PIXELS = 256  # in an image, to pay for reordering and summing a weight that is not a constant
FEWEST_LANES = 6  # in use, for vectors along the channels to be worth it


class Choice(Composition[Layer]):
    """Computes the sums, and adds the bias in what becomes their epilogue."""

    dtypes: ClassVar[tuple[str, ...]] = ("float32", "float64")

    @lazy.cached_property
    def phases(self) -> tuple[Phase, ...]:
        """The convolutions that make up the result."""
        return tuple(self.attrs.phases(self.outputs[0].shape[2:]))

    @lazy.cached_property
    def problems(self) -> list[Problem]:
        """The same, as the kernels see them."""
        x, (y,) = self.inputs[0], self.outputs
        return [Problem.of(x, [phase.of(y)], phase.windows, self.attrs.groups) for phase in self.phases]

    @property
    def format(self) -> Format:
        """How float factors are stored."""
        return Format(self.attrs.dtype, self.attrs.dtype)

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to multiply."""
        return bool(self.outputs[0].size == 0 or self.inputs[0].size == 0)

    @property
    def has_empty_sums(self) -> bool:
        """Whether some outputs have nothing to multiply."""
        return self.is_empty or any(phase.is_empty for phase in self.phases)

    @property
    def longest(self) -> Problem:
        """The phase with the most taps."""
        return max(self.problems, key=lambda each: each.depth)

    def planner(self, format: Format, along_channels: bool) -> DirectPlanner:
        """Plan the direct kernel for the longest phase."""
        return DirectPlanner(self.longest.merged(), self.isa, format, along_channels)

    def skips_padding(self, weight: Tensor) -> bool:
        """Tell whether the direct kernel should. That changes the order of sums, so no open length counts."""
        problem, lanes = self.longest, self.format.lanes(self.isa)
        if weight.ndim == 3:
            return False
        is_cheap = is_constant(weight) or math.prod(problem.lengths[1:]) >= FEWEST_PIXELS
        filling = min(problem.group_inputs / FULL_INPUTS, problem.group_outputs / lanes, 1)
        return is_cheap and live_share(problem) <= MOST_LIVE * filling

    def expand(self, *tensors: Any) -> Tensor:
        (x, weight, bias), (y,), dtype = tensors, self.outputs, self.attrs.dtype
        sums = full(y.shape, 0, dtype, y.order) if self.is_empty else self.sums(x, weight)
        return sums if bias is None else sums + per_channel(bias.astype(dtype), y.ndim)

    def sums(self, x: Tensor, weight: Tensor) -> Tensor:
        """Return the result without its bias."""
        raise NotImplementedError

    def in_other_order(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Return the result, from the same layer on a copy of the image in the other memory order."""
        (y,), order = self.outputs, image_order(x.ndim, not self.longest.stores_channels)
        return apply(self.attrs, [x.dense(order), weight, bias], y.shape, y.dtype, order).dense(y.order)

    def record(self, title: str, launch: Callable[..., None], x: Tensor, w: Tensor, *others: Any) -> Tensor:
        """Record the step that sums."""
        (y,), total = self.outputs, "int32" if x.dtype == "uint8" else self.attrs.dtype
        is_cut = total in FLOATS and self.attrs.is_transposed and any(p.is_padded for p in self.problems)
        repair = (w, reduce("sum", w, range(w.ndim), total)) if is_cut else (None, None)
        step = Sums(self.attrs, self.phases, total, title, launch)
        return apply(step, [x, *repair, *others], y.shape, total, y.order)

    def by_tap(self, weight: Tensor) -> Tensor:
        """Give a strided transposed layer's weight a matrix for each tap, which phases can pick quickly."""
        is_scattered = self.attrs.is_transposed and max(self.attrs.stride) > 1 and weight.view.order[-1] > 1
        return weight.dense((*range(2, weight.ndim), 0, 1)) if is_scattered else weight

    def matrices(self, weight: Tensor, phase: Phase, taps_first: bool, multiple: int = 1) -> Tensor:
        """Return a phase's weights as (repeats, groups, outputs, depth), with inputs padded to a multiple."""
        w = self.attrs.phase_weight(weight, phase)
        if extra := -w.shape[3] % multiple:
            w = pad(w, tuple((0, extra if axis == 3 else 0) for axis in range(w.ndim)))
        w = w.move_axis(3, -1) if taps_first else w
        if w.view.order[-1] == 2:  # if it is copied, keep the outputs adjacent
            return w.move_axis(2, -1).reshape((*w.shape[:2], -1, w.shape[2])).move_axis(2, 3)
        return w.reshape((*w.shape[:3], -1))

    def panels(self, weight: Tensor, phase: Phase, taps_first: bool, format: Format, width: int) -> Tensor:
        """Return a phase's weights as (repeats, groups, panels, depth, width)."""
        w = self.attrs.phase_weight(weight, phase)
        if self.attrs.is_transposed and taps_first and format.group == 1 and w.shape[2] % width == 0:
            # Reversed taps take a copy to become a matrix. That copy can cut the panels too.
            w = w.move_axis(3, -1).reshape((*w.shape[:2], -1, width, *w.shape[4:], w.shape[3]))
            return w.move_axis(3, -1).astype(format.b).dense().reshape((*w.shape[:3], -1, width))
        w = self.matrices(weight, phase, taps_first, format.group)
        return pack_panels(w.move_axis(2, 3), format, width)

    def direct(self, x: Tensor, weight: Tensor, planner: DirectPlanner, zero: Tensor | None = None) -> Tensor:
        """Record the direct kernel. `zero` is the byte that pads an image of bytes, if it is not 0."""
        format, along_channels = planner.format, planner.along_channels
        skips = format.total in FLOATS and self.skips_padding(weight)  # bytes are not always padded with 0
        taps_first = self.attrs.is_transposed or skips or format.group > 1 or weight.view.order[-1] <= 1

        def prepared(phase: Phase) -> list[Tensor | None]:
            """Return the weights, and their sum if the kernel needs it."""
            if phase.is_empty:
                return [None, None]
            if not along_channels:
                return [self.matrices(weight, phase, taps_first).astype(format.a).dense(), None]
            w = self.panels(weight, phase, taps_first, format, planner.width)
            return [w, reduce("sum", w, range(1, w.ndim), format.total) if skips else None]

        def launch(plan: Plan, problem: Problem, w: View | None, total: View | None) -> None:
            own = DirectPlanner(problem.merged(), plan.isa, format, along_channels, skips)
            own.launch(plan, w, taps_first, total)

        axis = "channels" if along_channels else "pixels"
        title = f"direct convolution of {format.a}, with vectors along the {axis}"
        title += ", skipping padding" if skips else ""
        weights = [each for phase in self.phases for each in prepared(phase)]
        return self.record(title, launch, x, weight, zero, *weights)
