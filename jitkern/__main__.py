"""A short demonstration: `python -m jitkern` checks a few kernels against NumPy, and times both."""

import time
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

import jitkern as jk


def microseconds(call: Callable[[], Any]) -> float:
    """Return the best time of a call."""
    calls = max(1, int(0.005 / timeit.timeit(call, number=1)))
    return min(timeit.repeat(call, number=calls, repeat=7)) / calls * 1e6


def main() -> None:
    """Run the demonstration."""
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((2, 100), np.float32)
    rows = rng.standard_normal((2000, 64), np.float32)
    a, b = rng.standard_normal((2, 48, 48), np.float32)
    offsets = np.arange(0, 2001, 20)
    fused = jk.jit(lambda x: np.tanh(x * 0.5 + 1) * x)

    def softmax(x: Any) -> Any:
        weights = np.exp(x - x.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)

    demonstrations: dict[str, tuple[Callable[[], Any], Callable[[], Any]]] = {
        "add, 100 elements": (lambda: jk.add(x, y), lambda: np.add(x, y)),
        "seq_pool, 100 sequences": (
            lambda: jk.seq_pool(rows, offsets),
            lambda: np.add.reduceat(rows, offsets[:-1]),
        ),
        "softmax, 2000 x 64": (lambda: jk.softmax(rows), lambda: softmax(rows)),
        "matmul, 48 x 48 x 48": (lambda: jk.matmul(a, b), lambda: a @ b),
        "jit of a formula": (lambda: fused(rows), lambda: np.tanh(rows * 0.5 + 1) * rows),
    }
    print(f"jitkern on {jk.isa()}, {jk.get_num_threads()} thread(s). Each result is checked against NumPy.\n")
    print(f"{'':26}{'first call':>12}{'jitkern':>12}{'NumPy':>12}{'speed-up':>10}")
    for name, (ours, numpys) in demonstrations.items():
        start = time.perf_counter()
        result = ours()
        first = (time.perf_counter() - start) * 1e3
        np.testing.assert_allclose(result, numpys(), rtol=1e-4, atol=1e-4)
        mine, theirs = microseconds(ours), microseconds(numpys)
        print(f"{name:26}{first:9.1f} ms{mine:9.2f} us{theirs:9.2f} us{theirs / mine:9.1f}x")
    cache = jk.cache_info()
    print(f"\nThat took {cache.entries} kernels, with {cache.code_bytes} bytes of machine code.")


if __name__ == "__main__":
    main()
