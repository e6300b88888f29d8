"""In-place parameter updates. Each contestant updates its own copy."""

from typing import Any

import numpy as np

import jitkern as jk
from benchmarks import peers
from benchmarks.case import Call, Case, Data, Draw, Entry, Shape, Work
from benchmarks.peers import native

RATE = 0.1  # Large enough for one wrong step to fail the check.


def first_argument(call: Call) -> Call:
    """Check the array that the call updates."""
    return call.giving(lambda _: call.args[0])


def sgd(data: Data, shape: Shape, rows: int = 0) -> Work:
    """A dense step, or one on some distinct rows."""
    param, grad = data.normal(*shape), data.normal(rows or shape[0], shape[1])
    indices = data.rng.permutation(shape[0])[:rows] if rows else None

    def in_torch() -> Call:
        if rows:
            return peers.torch_call("Tensor.index_add_", data.copy(param), 0, indices, grad, alpha=-RATE)
        return peers.torch_call("Tensor.add_", data.copy(param), grad, alpha=-RATE)

    return Work(
        lambda: first_argument(Call(jk.sgd, data.copy(param), grad, RATE, rows=indices)),
        [Entry("torch", in_torch), native.paddle_sgd(param, grad, RATE, indices)],
        read=2 * grad.nbytes,
        updated=grad.nbytes,
    )


def adam(data: Data, size: int, decay: float = 0.0, amsgrad: bool = False) -> Work:
    """A dense step of Adam, or of AdamW if there is a decay."""
    param, grad = data.normal(size), data.normal(size)

    def ours() -> Call:
        options: dict[str, Any] = {"weight_decay": decay} if decay else {}
        options |= {"v_max": data.zeros(size)} if amsgrad else {}
        state = data.copy(param), grad, data.zeros(size), data.zeros(size)
        return first_argument(Call(jk.adamw if decay else jk.adam, *state, step=1, lr=RATE, **options))

    def in_torch() -> Call:
        largest = [data.zeros(size)] if amsgrad else []
        state = (
            [data.copy(param)],
            [grad],
            [data.zeros(size)],
            [data.zeros(size)],
            largest,
            [np.ones((), "f")],
        )
        numbers = {"lr": RATE, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": decay}
        name = "_fused_adamw_" if decay else "_fused_adam_"
        return first_argument(peers.torch_call(name, *state, **numbers, amsgrad=amsgrad, maximize=False))

    rivals = [Entry("torch", in_torch), *([] if amsgrad else [native.paddle_adam(param, grad, RATE, decay)])]
    return Work(ours, rivals, read=(4 + amsgrad) * grad.nbytes, updated=(3 + amsgrad) * grad.nbytes)


def sparse_adam(data: Data, shape: Shape, rows: int) -> Work:
    """A step on some distinct rows."""
    param, grad, indices = (
        data.normal(*shape),
        data.normal(rows, shape[1]),
        data.rng.permutation(shape[0])[:rows],
    )
    grad += np.sign(grad)  # Away from zero, where SparseAdam's different use of epsilon would show.

    def ours() -> Call:
        state = data.copy(param), grad, data.zeros(*shape), data.zeros(*shape)
        return first_argument(Call(jk.adam, *state, step=1, lr=RATE, rows=indices))

    def in_torch() -> Call:
        torch, weight = peers.load_torch(), peers.tensors(data.copy(param)).requires_grad_()
        weight.grad = torch.sparse_coo_tensor(*peers.tensors([indices[None], grad]), shape).coalesce()
        return Call(torch.optim.SparseAdam([weight], RATE).step).giving(lambda _: weight)

    return Work(
        ours, [Entry("torch", in_torch)], read=4 * grad.nbytes, updated=3 * grad.nbytes, tolerance=1e-6
    )


NAMED = [
    Case(sparse_adam, (50_000, 64), 512),
    *(Case(sgd, shape) for shape in ((10, 64), (500, 128), (100_000, 128))),
    *(Case(sgd, (50_000, width), rows=512) for width in (10, 64)),
    *(Case(adam, size) for size in (100, 2000, 40_000, 1_000_000, 8_000_000)),
    Case(adam, 40_000, decay=0.01),
    Case(adam, 40_000, amsgrad=True),
]


def draw(draw: Draw) -> Case:
    """Any optimizer, dense or sparse, at any size."""
    rows, width = draw.rows(1 << 22)
    return draw.pick(
        Case(sgd, (rows, width)),
        Case(sgd, (rows, width), rows=draw.size(1, rows)),
        Case(adam, rows * width, decay=draw.pick(0.0, 0.01), amsgrad=draw.random() < 0.25),
        Case(sparse_adam, (rows, width), draw.size(1, rows)),
    )
