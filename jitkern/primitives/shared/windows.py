"""Sliding windows over images, for convolution and pooling: arguments, output sizes and memory order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jitkern.graph.checks import choice, integer
from jitkern.graph.tensor import Tensor
from jitkern.runtime.sizes import Dim, ceil_div
from jitkern.runtime.views import View

LARGEST = 2**24  # of a window's size, stride, dilation or padding


class Window(NamedTuple):
    """How a window moves along one axis."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0  # the padding at each end
    after: int = 0

    @property
    def span(self) -> int:
        """The positions from the first tap to the last."""
        return (self.size - 1) * self.dilation + 1

    def padded(self, total: int) -> "Window":
        """Return the window with `total` padding in all. An odd pixel goes at the end."""
        return self._replace(before=total // 2, after=total - total // 2)

    def output_length(self, length: Dim, ceil_mode: bool = False) -> Dim:
        """Return how many windows fit. With `ceil_mode` the last may overhang, if it starts in the image."""
        room = length + self.before + self.after - self.span
        if not ceil_mode:
            return room // self.stride + 1
        count = ceil_div(room, self.stride) + 1
        return count - 1 if (count - 1) * self.stride >= length + self.before else count


def spatial_axes(name: str, image: Tensor) -> int:
    """Return the number of spatial axes of an argument that must be an image."""
    if not 3 <= image.ndim <= 5:
        raise ValueError(
            f"{name} must have shape (N, C, *spatial) with 1 to 3 spatial axes, not {image.shape}"
        )
    return image.ndim - 2


def per_axis(name: str, value: Any, axes: int, low: int = 1) -> tuple[int, ...]:
    """Return an argument that is one integer, or one for each axis."""
    return tuple(_bounded(name, item, low) for item in _items(name, value, axes))


def parse_windows(x: Tensor, size: Any, stride: Any, padding: Any, dilation: Any = 1) -> tuple[Window, ...]:
    """Return the window of each spatial axis of `x`.

    `padding` is an integer, "same", "valid", or an integer or a (before, after) pair for each axis.
    """
    axes = spatial_axes("x", x)
    named = {"size": size, "stride": stride, "dilation": dilation}
    columns = [per_axis(name, value, axes) for name, value in named.items()]
    windows = [Window(*row) for row in zip(*columns, strict=True)]
    if isinstance(padding, str):
        if choice("padding", padding, ("same", "valid")) == "valid":
            return tuple(windows)
        return tuple(map(_padded_to_same, windows, x.shape[2:]))
    pairs = [per_axis("padding", item, 2, low=0) for item in _items("padding", padding, axes)]
    return tuple(w._replace(before=pair[0], after=pair[1]) for w, pair in zip(windows, pairs, strict=True))


def window_attributes(windows: Sequence[Window]) -> dict[str, Any]:
    """Return the attributes of a layer with these windows."""
    size, stride, dilation, before, after = zip(*windows, strict=True)
    return {
        "size": size,
        "stride": stride,
        "dilation": dilation,
        "padding": tuple(zip(before, after, strict=True)),
    }


def windows_of(attrs: Any) -> tuple[Window, ...]:
    """Undo `window_attributes`."""
    axes = zip(attrs.size, attrs.stride, attrs.dilation, attrs.padding, strict=True)
    return tuple(Window(size, stride, dilation, *padding) for size, stride, dilation, padding in axes)


def output_lengths(x: Tensor, windows: Sequence[Window], ceil_mode: bool = False) -> tuple[Dim, ...]:
    """Return the spatial shape of the result, which must hold at least one window."""
    lengths = tuple(w.output_length(n, ceil_mode) for w, n in zip(windows, x.shape[2:], strict=True))
    if any(length < 1 for length in lengths):
        spans, padding = tuple(w.span for w in windows), tuple((w.before, w.after) for w in windows)
        raise ValueError(
            f"a window that spans {spans} does not fit x of shape {x.shape} with padding {padding}"
        )
    return lengths


def is_channels_last(image: View) -> bool:
    """Tell whether channels are the fastest axis. With one channel, or one pixel, the two orders agree."""
    steps = [abs(step) for size, step in zip(image.shape[2:], image.strides[2:], strict=True) if size != 1]
    return image.shape[1] != 1 and bool(steps) and 0 < abs(image.strides[1]) < min(steps)


def image_order(ndim: int, channels_last: bool) -> tuple[int, ...]:
    """Return the axes of an image from slowest to fastest, as `empty` and `apply` take them."""
    return (0, *range(2, ndim), 1) if channels_last else tuple(range(ndim))


def _items(name: str, value: Any, count: int) -> Sequence[Any]:
    items = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(items, tuple | list):
        return [items] * count
    if len(items) not in (1, count):
        raise ValueError(f"{name} must be an integer or a sequence of {count}, not {value!r}")
    return list(items) * (count // len(items))


def _bounded(name: str, value: Any, low: int) -> int:
    result = integer(name, value, low)
    if result > LARGEST:
        raise ValueError(f"{name} must be at most {LARGEST}, not {value}")
    return result


def _padded_to_same(window: Window, length: Dim) -> Window:
    """Pad so that ceil(length / stride) windows fit."""
    last_start = 0 if window.stride == 1 else (int(length) - 1) % window.stride
    return window.padded(max(window.span - 1 - last_start, 0))
