"""The array that a user's function sees while it is traced."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from jitkern.graph.arguments import lift, map_tree
from jitkern.graph.compile import store
from jitkern.graph.lengths import length_of
from jitkern.graph.tensor import Tensor, active_graph, current_graph
from jitkern.graph.users import current_scope
from jitkern.runtime.sizes import Shape
from jitkern.runtime.views import ITEMSIZES, Buffer, View, numpy_dtype
from jitkern.trace.errors import (
    UnsupportedAttributeError,
    needs_value,
    unsupported,
    updates_plain_array,
    user_line,
)
from jitkern.trace.literals import within
from jitkern.trace.numpy_api import functions, indexing
from jitkern.trace.picks import Pick

_COUNT_BOOLS = (np.add, np.subtract, np.multiply, np.negative)  # in Python, True + True is 2
_scope: Callable[[], Any] = current_scope  # wherever a traced array is valid, there is one


def _is_python_bool(x: Any) -> bool:
    return isinstance(x, bool) or (isinstance(x, TracedArray) and x.tensor().weak and x.dtype == bool)


def _is_negative_power(base: Any, exponent: Any) -> bool:
    """Tell whether these are Python numbers of which `**` gives a float, as in 2 ** -1."""
    tensors = [x.tensor() if isinstance(x, TracedArray) else x for x in (base, exponent)]
    if not all(type(x) is int or (isinstance(x, Tensor) and x.weak and x.dtype == "int64") for x in tensors):
        return False
    return within(lift("the exponent", exponent), 0, math.inf) is False


def _has_numpys_order(result: Tensor, operands: Collection[TracedArray]) -> bool:
    """Tell whether NumPy is sure to lay a result out alike. That is so where everything is in C order."""
    views = [result.view, *(x.tensor().view for x in operands)]
    in_c_order = all(view.order == tuple(range(view.ndim)) for view in views)
    return result.ndim < 2 or (in_c_order and all(x.has_numpys_order for x in operands))


def _merges_axes(view: View, shape: Shape) -> bool:
    return view._replace(strides=(1,) * view.ndim).reshape(shape) is None


def _picks_by_number(key: tuple[Any, ...], ndim: int) -> bool:
    """Tell whether a key holds a run-time number, and NumPy's result of `ndim` axes is a view."""
    others = [x for x in key if not (x is None or x is ... or isinstance(x, int | np.integer | slice))]
    are_numbers = bool(others) and all(isinstance(x, TracedArray) and x._is_scalar for x in others)
    return are_numbers and (ndim > 0 or any(x is ... for x in key))


def _in_place(ufunc: np.ufunc) -> Callable[[TracedArray, Any], Any]:
    def method(self: TracedArray, other: Any) -> Any:
        result = ufunc(self, other)
        return result if self._is_scalar else self._overwrite(result)

    return method


class TracedArray(NDArrayOperatorsMixin):
    """Stands for an array whose shape and dtype are known, and whose elements are not."""

    def __init__(self, tensor: Tensor, is_argument: bool = False, base: TracedArray | None = None) -> None:
        self._tensor = tensor
        self._graph = current_graph()
        self._is_argument: bool = is_argument or (base is not None and base._is_argument)
        self._is_array: bool = base is not None and not base._is_scalar  # even if it has no axes
        self._is_read_only: bool = base is not None and base._is_read_only
        # NumPy may order a result in memory otherwise than we do. Its reshape may then be a view where ours
        # is a copy, or the reverse. So `_kin` has the arrays that may share memory with this one, and those
        # that are sure to have the same `_memory`.
        self.has_numpys_order: bool = base is None or base.has_numpys_order
        self._memory: object = object() if base is None else base._memory
        self._kin: weakref.WeakValueDictionary[int, TracedArray] = (
            weakref.WeakValueDictionary() if base is None else base._kin
        )
        self._kin[id(self)] = self

    def tensor(self) -> Tensor:
        """Return the tensor behind it."""
        if active_graph.get() is not self._graph:
            raise TypeError(
                f"a traced array was used outside the call that traced it ({user_line()}): "
                "return it from the function instead of storing it"
            )
        return self._tensor

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return tuple(map(length_of, self._tensor.shape))

    @property
    def dtype(self) -> np.dtype[Any]:
        """The element type."""
        return numpy_dtype(self._tensor.dtype)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._tensor.ndim

    @property
    def size(self) -> Any:
        """The number of elements."""
        return length_of(self._tensor.size)

    @property
    def itemsize(self) -> int:
        """The bytes in one element."""
        return ITEMSIZES[self._tensor.dtype]

    @property
    def real(self) -> TracedArray:
        """The array itself, since none is complex."""
        return self

    @property
    def T(self) -> Any:
        """A view with the axes reversed."""
        return self.transpose()

    @property
    def mT(self) -> Any:
        """A view with the last two axes exchanged."""
        return self.swapaxes(-1, -2)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        """Return the elements under another shape; a view where possible."""
        return self._numpy("reshape", self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Any:
        """Return a view with the axes in this order; reversed by default."""
        return self._numpy("transpose", self, axes[0] if len(axes) == 1 else axes or None)

    def copy(self, order: str = "C") -> Any:
        """Return a copy. Unlike `np.copy`, it is in C order by default."""
        return self._numpy("copy", self, order)

    def flatten(self) -> Any:
        """Return a copy with one axis."""
        return self.ravel().copy()

    def fill(self, value: Any) -> None:
        """Set every element."""
        self[...] = value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a traced array has no attribute {name!r}")
        if name not in functions.FUNCTIONS:
            raise unsupported(f"ndarray.{name}", kind=UnsupportedAttributeError)
        return partial(self._numpy, name, self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        out, *further = options.pop("out", (None,))
        if further:
            raise unsupported(f"np.{ufunc.__name__} with out=")
        caller = sys._getframe(1).f_globals.get("__name__")
        is_operator = caller in (NDArrayOperatorsMixin.__module__, __name__)
        if is_operator and ufunc in _COUNT_BOOLS and all(map(_is_python_bool, inputs)):
            inputs = (inputs[0] + 0, *inputs[1:])
        if is_operator and ufunc is np.power and _is_negative_power(*inputs):
            inputs = (inputs[0] * 1.0, inputs[1])
        if "where" in options and isinstance(out, TracedArray):
            options["out"] = out
        if method == "at" and isinstance(inputs[0], TracedArray):
            inputs[0]._check_update()
        result = self._apply(functions.for_ufunc(ufunc, method), *inputs, **options)
        if isinstance(result, TracedArray) and result.tensor().weak and not is_operator:
            result = result.astype(result.dtype)  # of a Python number, `np.sqrt` gives a NumPy one
        return _stored(result, out)

    def __array_function__(self, function: Any, types: Any, args: Sequence[Any], kwargs: Any) -> Any:
        name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
        if name in ("shape", "ndim", "size") and len(args) == 1 and not kwargs:
            return getattr(self, name)
        if name in ("copyto", "fill_diagonal", "put_along_axis"):
            self._check_update()
        return self._numpy(name, *args, **kwargs)

    def _numpy(self, name: str, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        result = self._apply(functions.for_function(name), *args, **kwargs)
        if name.endswith("_like") or (name in ("copy", "astype") and not self._is_scalar):
            result._is_array = True
        if name in ("broadcast_to", "lib.stride_tricks.sliding_window_view"):
            result._is_read_only = True
        if name == "copy" and "C" in (*args[1:], *kwargs.values()):
            result.has_numpys_order = True
        is_in_doubt = name in ("reshape", "ravel") and not self.has_numpys_order
        if is_in_doubt and (name == "ravel" or _merges_axes(self._tensor.view, result._tensor.shape)):
            result._memory, result._kin = object(), self._kin
            self._kin[id(result)] = result
        return _stored(result, out)

    def _apply(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function of tensors. A result on the memory of an argument becomes a view of that."""
        self.tensor()
        arrays: dict[Buffer, TracedArray] = {}

        def unwrap(value: Any) -> Any:
            if isinstance(value, slice):
                return slice(*map(unwrap, (value.start, value.stop, value.step)))
            if isinstance(value, TracedArray):
                arrays[value._tensor.view.buffer] = value
            return value.tensor() if hasattr(value, "tensor") else value

        def wrap(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            result = TracedArray(value, base=arrays.get(value.view.buffer))
            if value.view.buffer not in arrays:
                result.has_numpys_order = _has_numpys_order(value, arrays.values())
            return result

        results = map_tree(wrap, _scope().run(function, map_tree(unwrap, args), map_tree(unwrap, kwargs)))
        arrays.clear()  # `unwrap` is in a cycle, which would keep dropped arrays alive
        return results

    @property
    def _is_scalar(self) -> bool:
        """Whether NumPy would have a number here, which `+=` replaces and does not change."""
        is_number = self._tensor.weak or self._tensor.view.buffer in self._graph.numbers
        return not self.ndim and (is_number or not (self._is_argument or self._is_array))

    def _check_update(self) -> None:
        if self._is_read_only:
            raise ValueError(f"a broadcast or a sliding window is read-only ({user_line()}): update a copy")
        if any(other._memory is not self._memory for other in self._kin.values()):
            raise unsupported(
                "updating an array whose reshape may be a view or a copy, depending on its memory order,",
                "call .copy() before .reshape() for a view, or after it for a copy",
            )

    def _overwrite(self, result: TracedArray) -> TracedArray:
        """Take new contents. If nothing else sees this memory, the old ones stay for gradients to use."""
        self._check_update()
        new, old = result.tensor(), self.tensor()
        if new.shape != old.shape and new.ndim <= old.ndim:
            new = new.broadcast_to(old.shape)
        is_private = len(self._kin) == 1 and not self._is_argument and old.view.buffer.data is None
        is_private = is_private and old.view.buffer not in _scope().picks.buffers()
        if is_private and new.view.same_layout(old.view) and new.dtype == old.dtype:
            self._tensor = new
        else:
            _scope().run(store, (new, old), {})
        return self

    __iadd__, __isub__, __imul__ = _in_place(np.add), _in_place(np.subtract), _in_place(np.multiply)
    __itruediv__, __ifloordiv__ = _in_place(np.divide), _in_place(np.floor_divide)
    __imod__, __ipow__, __imatmul__ = _in_place(np.remainder), _in_place(np.power), _in_place(np.matmul)
    __iand__, __ior__ = _in_place(np.bitwise_and), _in_place(np.bitwise_or)
    __ixor__ = _in_place(np.bitwise_xor)
    __ilshift__, __irshift__ = _in_place(np.left_shift), _in_place(np.right_shift)

    def __getitem__(self, key: Any) -> Any:
        result = self._apply(indexing.read, self, key)
        if _picks_by_number(items := key if isinstance(key, tuple) else (key,), result.ndim):
            key = tuple(x.tensor() if isinstance(x, TracedArray) else x for x in items)
            pick = Pick(result._tensor, self._tensor, key, weakref.ref(result._kin), self._kin)
            _scope().picks.append(pick)
            result._is_array, result.has_numpys_order = True, False
        return result

    def __setitem__(self, key: Any, value: Any) -> None:
        self._check_update()
        self._apply(indexing.write, self, key, value)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __copy__(self, memo: object = None) -> Any:
        return self.copy("K")

    __deepcopy__ = __copy__

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of an array without axes")
        return int(self._tensor.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> NoReturn:
        raise needs_value("branch on", "use np.where, or name the argument in static_argnums")

    def __index__(self) -> NoReturn:
        raise needs_value("take a Python integer from")

    def __float__(self) -> NoReturn:
        raise needs_value("take a Python float from", "use NumPy's functions, or static_argnums")

    def __round__(self, digits: int | None = None) -> NoReturn:
        raise unsupported("round()", "use np.round")

    def __format__(self, spec: str) -> str:
        if spec:
            raise needs_value("format", "return it, and print it outside")
        return repr(self)

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        self.tensor()
        raise needs_value(
            "make a plain array (as np.array, np.asarray and a plain array's [] do) from",
            "use it as it is, or its .copy(), or np.stack for a list; to index a plain array, wrap that in "
            "jk.constant; to fill one, make it with np.zeros_like(x, shape=...); "
            "for a length, as in np.arange(n), use static_argnums",
        )

    def __repr__(self) -> str:
        return repr(self._tensor)


def from_constant(constant: Any) -> Any:
    """Return the array that a constant stands for: a traced one in a trace, else a read-only copy."""
    if current_scope() is not None:
        return TracedArray(constant.tensor(), is_argument=True)
    array = np.asarray(constant)
    array.flags.writeable = False
    return array


def _stored(result: Any, out: Any) -> Any:
    if out is None:
        return result
    if not isinstance(out, TracedArray):
        raise updates_plain_array()
    return out._overwrite(result)
