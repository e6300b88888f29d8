"""Reductions over any axes."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

import jitkern as jk
from benchmarks import peers
from benchmarks.case import Array, Call, Case, Data, Draw, Shape, Work
from benchmarks.peers.graphs import onnx
from jitkern.runtime.views import numpy_dtype

# name: NumPy's function, PyTorch's, ONNX operator
FUNCTIONS: dict[str, tuple[Any, str, str]] = {
    "sum": (np.add.reduce, "sum", "ReduceSum"),
    "mean": (np.mean, "mean", "ReduceMean"),
    "max": (np.maximum.reduce, "amax", "ReduceMax"),
    "argmax": (np.ndarray.argmax, "argmax", "ArgMax"),
    "logsumexp": (None, "logsumexp", "ReduceLogSumExp"),
    "norm": (
        lambda x, p=2, **options: np.linalg.vector_norm(x, ord=p, **options),
        "linalg.vector_norm",
        "ReduceL2",
    ),
    "min": (np.minimum.reduce, "amin", "ReduceMin"),
    "argmin": (np.ndarray.argmin, "argmin", "ArgMin"),
    "prod": (np.multiply.reduce, "", "ReduceProd"),
    "var": (np.var, "var", ""),
    "std": (np.std, "std", ""),
}
LAYOUTS = ("", "", "", "F", "last", "cropped", "stepped")


def laid_out(data: Data, x: Array, layout: str) -> Array:
    """The same values in F order, with axis 1 last, or as part of wider rows: their start, or every other."""
    if layout in ("F", "last"):
        order = (
            np.arange(x.ndim)[::-1] if layout == "F" else np.argsort(np.arange(x.ndim) == 1, kind="stable")
        )
        return data.copy(x.transpose(order)).transpose(np.argsort(order))
    if layout == "cropped":
        return data.copy(np.concatenate([x, x], -1))[..., : x.shape[-1]]
    return data.copy(x.repeat(2, -1))[..., ::2] if layout == "stepped" else data.copy(x)


def backward(data: Data, ours: Callable[..., Any], in_torch: Callable[..., Any], *arrays: Array) -> Work:
    """A function of some arrays, and its gradients. PyTorch's takes that module first."""
    grad = np.empty_like(ours(*arrays))
    grad[...] = data.normal(grad.size).reshape(grad.shape)

    def differentiated(torch: Any) -> Any:
        leaves = [tensor.requires_grad_() for tensor in peers.tensors(list(arrays))]
        return torch.enable_grad()(lambda grad: torch.autograd.grad(in_torch(torch, *leaves), leaves, grad))

    step = jk.jit(lambda grad, *arrays: jk.vjp(ours, *arrays)[1](grad))
    size = arrays[0].nbytes
    return Work(
        lambda: Call(step, grad, *arrays), [peers.torch(differentiated, grad)], read=size, written=size
    )


def reduce(
    data: Data,
    name: str,
    shape: Shape,
    axis: int | Shape | None,
    layout: str = "",
    stored: str = "",
    keepdims: bool = False,
    p: float | None = None,
    gradient: bool = False,
) -> Work:
    """One reduction. The values have a mean of one, so that sums do not cancel and products stay finite."""
    in_numpy, torch_name, operator = FUNCTIONS[name]
    x = data.normal(*shape, scale=1e-4 if name == "prod" else 1) + 1
    x = abs(x) * 20 if "int" in stored else x / 256 if stored == "float16" else x  # whose sums must fit it
    x = laid_out(data, x.astype(numpy_dtype(stored or x.dtype)), layout)
    options: dict[str, Any] = {"axis": axis} | ({"keepdims": True} if keepdims else {})
    axes = axis if axis is not None or "arg" in name else tuple(range(x.ndim))
    in_torch = {"dim": axes, "keepdim": keepdims} | ({"correction": 0} if name in ("var", "std") else {})
    if p is not None:
        options, in_torch, operator = options | {"p": p}, in_torch | {"ord": p}, ""
    if gradient:
        ours = partial(getattr(jk, name), **options)
        return backward(data, ours, lambda torch, x: attrgetter(torch_name)(torch)(x, **in_torch), x)
    if stored == "bfloat16" or (stored == "float16" and name not in ("max", "min", "argmax", "argmin")):
        in_numpy = None  # It would round every partial result.
    torch_lacks = (name == "mean" and x.dtype.kind in "iub") or ("arg" in name and stored == "bool")
    rivals = [peers.torch(torch_name, x, **in_torch)] if torch_name and not torch_lacks else []
    rivals += [peers.numpy(in_numpy, x, **options)] if in_numpy else []
    if operator and not stored and layout in ("", "F"):
        if "arg" not in name:
            rivals += onnx(f"y = {operator}(x, axes)", {"x": x}, axes=np.atleast_1d(axes))
        elif axis is not None:
            rivals += onnx(f"y = {operator}<axis={axis}>(x)", {"x": x})
    # The peers' own long products, and PyTorch's long norms, are this far from the true values.
    tolerance = (
        2e-2 if "16" in stored or name == "prod" else 1e-3 if name == "norm" and x.itemsize == 4 else None
    )
    return Work(lambda: Call(getattr(jk, name), x, **options), rivals, read=x.nbytes, tolerance=tolerance)


NAMED = [
    *(Case(reduce, "sum", (size,), 0) for size in (100, 100_000, 24_000_000)),
    *(Case(reduce, "sum", shape, axis) for shape in ((10_000, 3), (5000, 10), (300, 500)) for axis in (0, 1)),
    Case(reduce, "sum", (24_000, 1000), 0),
    *(Case(reduce, name, shape, 1) for name in list(FUNCTIONS)[2:6] for shape in ((5000, 10), (128, 1000))),
    *(Case(reduce, name, (300, 500), 0) for name in ("max", "argmax")),
    Case(reduce, "mean", (1, 2048, 7, 7), (2, 3)),
    Case(reduce, "mean", (8, 35, 14, 14), (0, 2, 3)),
]


def any_shape(draw: Draw) -> Shape:
    """A matrix, half of the time; else up to five axes."""
    if draw.flag():
        return draw.rows(1 << 23)
    ndim, room, shape = draw.pick(1, 3, 3, 4, 5), draw.size(1000, 1 << 23), []
    for later in reversed(range(ndim)):
        shape.append(draw.size(2, max(2, room >> later)) if later else max(2, room))
        room //= shape[-1]
    return tuple(draw.sample(shape, ndim))


def draw(draw: Draw) -> Case:
    """Any reduction, of any array."""
    name, shape = draw.pick(*FUNCTIONS), any_shape(draw)
    several = tuple(sorted(draw.sample(range(len(shape)), draw.randint(1, len(shape)))))
    axis = draw.pick(None, several[0], several[-1], several[0] if "arg" in name else several)
    options: dict[str, Any] = {"layout": draw.pick(*LAYOUTS), "keepdims": draw.random() < 0.2}
    if name == "norm":
        options["p"] = draw.pick(None, 1, 3, 1.5, np.inf)
    if draw.random() < 0.3 and name != "prod":
        whole = () if name in ("logsumexp", "norm", "var", "std") else ("int64", "int32", "uint8", "bool")
        halves = ("bfloat16",) if name == "logsumexp" else ("float16", "bfloat16")  # PyTorch's would overflow
        options["stored"] = draw.pick(*halves, *whole)
    elif "arg" not in name and name != "prod":
        options["gradient"] = draw.random() < 0.2
    return Case(reduce, name, shape, axis, **options)
