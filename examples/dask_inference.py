"""Run a small network over the blocks of a Dask array, on a cluster of worker processes.

The `jit` function travels to the workers with its constants, and each generates code for its own CPU.
"""

import argparse
from collections.abc import Callable
from typing import Any

import dask
import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import jitkern as jk

FEATURES, HIDDEN, CLASSES = 64, 256, 10


def make_model(first: np.ndarray, second: np.ndarray) -> Callable[..., Any]:
    """Return a classifier with these weights, which each worker packs once."""
    hidden, output = jk.constant(first), jk.constant(second)
    return jk.jit(lambda x: jk.softmax(jk.linear(jk.linear(x, hidden, post=jk.relu), output)))


def largest_error(rows: int) -> float:
    """Classify random rows on the current cluster, and compare with the same network in Dask's own NumPy."""
    rng = np.random.default_rng(0)
    first = rng.standard_normal((HIDDEN, FEATURES), np.float32) / FEATURES**0.5
    second = rng.standard_normal((CLASSES, HIDDEN), np.float32) / HIDDEN**0.5
    x = da.random.default_rng(0).standard_normal((rows, FEATURES), dtype=np.float32, chunks=(rows // 8, -1))

    # As a value in the graph, the model goes to each worker once, and not with every task.
    model = dask.delayed(make_model)(first, second)
    probabilities = x.map_blocks(
        lambda block, model: model(block), model, chunks=(x.chunks[0], CLASSES), meta=np.empty((0, 0), "f4")
    )

    scores = da.exp(da.maximum(x @ first.T, 0) @ second.T)
    return float(abs(probabilities - scores / scores.sum(axis=1, keepdims=True)).max().compute())


def main() -> None:
    """Start two workers on this machine. `Client("tcp://...")` would use a larger cluster in their place."""
    # Dask sets OMP_NUM_THREADS=1 in its workers, so jitkern adds no threads to Dask's own.
    cluster = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster):
        print(f"200,000 rows classified; the largest difference from NumPy is {largest_error(200_000):.1e}")


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args()
    main()
