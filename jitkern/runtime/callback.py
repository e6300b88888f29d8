"""A step of a plan that calls back into Python: a reference, or the explanation of a kernel's failure."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from jitkern.runtime.libc import ffi
from jitkern.runtime.sizes import Dim
from jitkern.runtime.views import Array, View, numpy_dtype


class Callback(NamedTuple):
    """A Python function of arrays, whose results are stored in `outputs`. It must not keep the arrays."""

    function: Callable[..., Any]
    inputs: tuple[View | None, ...]
    outputs: tuple[View, ...] = ()

    @property
    def arguments(self) -> list[View | Dim]:
        """What `run` needs as words, in the form of a kernel's arguments: a view stands for its address."""
        views = [view for view in (*self.inputs, *self.outputs) if view is not None]
        return [word for view in views for word in (view, *view.extent(), *view.shape, *view.byte_strides)]

    def run(self, words: Sequence[int]) -> None:
        """Call the function, given the values of `arguments`."""
        rest = iter(words)
        inputs = [view and _next_array(view, rest) for view in self.inputs]
        with np.errstate(all="ignore"):  # generated code is silent too
            results = self.function(*inputs)
            if self.outputs and results is not None:
                results = results if isinstance(results, tuple) else (results,)
                for view, result in zip(self.outputs, results, strict=True):
                    np.copyto(_next_array(view, rest), result, casting="unsafe")

    def run_from_stub(self, address: int, count: int) -> None:
        """Call the function, given where the entry stub has gathered those values."""
        try:
            self.run(ffi.unpack(ffi.cast("int64_t *", address), count))
        except BaseException as error:
            # The stub now frees the arrays' memory, so a debugger must not find them.
            traceback.clear_frames(error.__traceback__)
            raise


def _next_array(view: View, words: Iterator[int]) -> Array:
    ndim, dtype = len(view.shape), numpy_dtype(view.dtype)
    address, low, high, *sizes = islice(words, 3 + 2 * ndim)
    shape, strides = sizes[:ndim], sizes[ndim:]
    if 0 in shape:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, ffi.buffer(ffi.cast("char *", address + low), high - low), -low, strides)
