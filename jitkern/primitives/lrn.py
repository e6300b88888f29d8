"""Local response normalization."""

from dataclasses import dataclass
from typing import Any

from jitkern.generators.taps.axes import Taps, window_taps
from jitkern.graph.basic import computed_as, float_dtype
from jitkern.graph.checks import flag, has_ndim
from jitkern.graph.function import public
from jitkern.graph.primitive import Primitive, implements
from jitkern.graph.tensor import Tensor, runtime_number
from jitkern.primitives.binary import power
from jitkern.primitives.eltwise import rsqrt, sqrt
from jitkern.primitives.shared.separable import GeneratedSeparable, Separable, apply_separable
from jitkern.primitives.shared.windows import is_channels_last, per_axis, spatial_axes
from jitkern.runtime.sizes import product
from jitkern.runtime.views import Array


@public(static=["size", "within_channel"])
def lrn(
    x: Tensor, size: int, alpha: Any = 1e-4, beta: Any = 0.75, k: Any = 1.0, within_channel: bool = False
) -> Tensor:
    """Return `x / (k + alpha * mean(x ** 2)) ** beta` for an (N, C, *spatial) image.

    The mean is over `size` neighbouring channels, or with `within_channel` over `size` pixels along each
    spatial axis. Those past the edge count as zeros, and an even window has one more before its centre.
    """
    axes, (size,) = spatial_axes("x", x), per_axis("size", size, 1)
    for name, value in {"alpha": alpha, "beta": beta, "k": k}.items():
        has_ndim(name, value, 0)
    x = x.astype(float_dtype(x))
    batch, channels, pixels = *x.shape[:2], product(x.shape[2:])
    if flag("within_channel", within_channel):
        return _normalize(x, (size,) * axes, alpha, beta, k)
    # Across channels is the same work on a view that makes them a spatial axis.
    if is_channels_last(x.view) or pixels == 1:
        moved = x.move_axis(1, -1)
        result = _normalize(moved.reshape((batch * pixels, 1, channels)), (size,), alpha, beta, k)
        return result.reshape(moved.shape).move_axis(-1, 1)
    return _normalize(x.reshape((batch, 1, channels, pixels)), (size, 1), alpha, beta, k).reshape(x.shape)


def _normalize(x: Tensor, sizes: tuple[int, ...], alpha: Tensor, beta: Tensor, k: Tensor) -> Tensor:
    dtype = computed_as(x.dtype)
    squares = apply_separable(SumOfSquares(sizes, x.dtype), x, x.shape[2:], dtype)
    base = squares * (alpha / runtime_number(float(product(sizes)))).astype(dtype) + k.astype(dtype)
    if beta.within(0.75, 0.75):  # the usual exponent is two square roots
        root = rsqrt(base)
        factor = root * sqrt(root)
    else:
        factor = power(base, (-beta).astype(dtype))
    return (x * factor).astype(x.dtype)


@dataclass(frozen=True)
class Lrn(Primitive):
    """The attributes of `lrn`. `alpha`, `beta` and `k` are arguments of the kernel."""

    size: int
    within_channel: bool = False
    dtype: str = "float32"

    def call(self, x: Tensor, alpha: Any = 1e-4, beta: Any = 0.75, k: Any = 1.0) -> Tensor:
        return lrn(x, self.size, alpha, beta, k, self.within_channel)

    def example(self) -> tuple[Array]:
        return (self.example_array(1, 8, 4, 4),)


@dataclass(frozen=True)
class SumOfSquares(Separable):
    """The sum of the squares in a window around each pixel. The rest of `lrn` becomes its epilogue."""

    sizes: tuple[int, ...]
    dtype: str

    @property
    def operation(self) -> str:
        return "squares"

    def taps(self, lengths: tuple[int, ...]) -> list[Taps]:
        axes = zip(lengths, self.sizes, strict=True)
        return [window_taps(length, length, size, 1, 1, size // 2) for length, size in axes]


implements(SumOfSquares)(GeneratedSeparable)
