"""Turns a case into one that also takes the gradient of its first array, against PyTorch's autograd."""

from typing import Any

import numpy as np

import jitkern as jk
from benchmarks import peers
from benchmarks.case import Call, Case, Data, Entry, Work


def with_gradient(case: Case) -> Case:
    """Both sides compute the result and the gradient. The case's PyTorch call must take that array first."""

    def gradient(data: Data) -> Work:
        work = case.build(data)
        forward = work.ours()
        function, result = forward.function, forward.function(*forward.args, **forward.kwargs)
        grad = np.empty_like(result)
        grad[...] = data.normal(*result.shape)
        arrays = {key: x for key, x in forward.kwargs.items() if isinstance(x, np.ndarray)}
        options = {key: x for key, x in forward.kwargs.items() if key not in arrays}
        arrays.pop("out", None)

        def both(grad: Any, arrays: Any, first: Any, *others: Any) -> Any:
            y, pull_back = jk.vjp(lambda x: function(x, *others, **arrays, **options), first)
            return pull_back(grad)[0], y

        def in_torch() -> Call:
            torch, call = peers.load_torch(), next(e for e in work.peers if e.peer == "torch").prepare()
            x, seed = call.args[0].requires_grad_(), peers.tensors(grad)

            def step() -> Any:
                with torch.enable_grad():
                    y = call.read(call.function(*call.args, **call.kwargs))
                    return torch.autograd.grad(y[0] if isinstance(y, tuple) else y, x, seed)

            return Call(step)

        return Work(
            lambda: Call(jk.jit(both), grad, arrays, *forward.args),
            [Entry("torch", in_torch)],
            read=work.read + grad.nbytes,
            written=work.written + forward.args[0].nbytes,
            tolerance=work.tolerance,
        )

    return Case(gradient, label=case.name)
