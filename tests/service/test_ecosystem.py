"""Other libraries' arrays go in without a copy, and jitkern's objects run in other processes."""

import array
import multiprocessing
import os
import runpy
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import jitkern as jk

ROWS = 100_000
WEIGHT = jk.constant(np.full((3, 8), 0.5, np.float32), "bfloat16")


def without_a_copy(function, *args, **kwargs):
    """Return a call's result, having checked that NumPy allocates much less than an input of ROWS numbers."""
    function(*args, **kwargs)
    tracemalloc.start()
    try:
        result = function(*args, **kwargs)
        assert tracemalloc.get_traced_memory()[1] < ROWS // 2
    finally:
        tracemalloc.stop()
    return result


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_pytorch_tensors(native, dtype):
    torch = pytest.importorskip("torch")
    x = torch.ones(ROWS // 100, 100, dtype=getattr(torch, dtype))
    out = torch.zeros_like(x)
    without_a_copy(jk.add, x.T, x.T, out=out.T)
    without_a_copy(jk.sgd, out, x, 0.25)
    assert (out == 1.5).all()
    with pytest.raises(TypeError, match="x cannot be read.*grad"):
        jk.exp(x.float().requires_grad_())


def test_an_arrow_list_array(native):
    pa = pytest.importorskip("pyarrow")
    lists = pa.ListArray.from_arrays([0, 5, 5, ROWS], pa.array(np.ones(ROWS, np.float32)))
    assert without_a_copy(jk.sum, lists.values) == ROWS
    pooled = without_a_copy(jk.seq_pool, lists.values.to_numpy()[:, None], lists.offsets)
    assert pooled.tolist() == [[5], [0], [ROWS - 5]]
    assert jk.logical_not(pa.array([True, False])).tolist() == [False, True]


def test_pandas_columns(native):
    frame = pytest.importorskip("pandas").DataFrame(np.ones((ROWS, 2)), columns=["a", "b"])
    assert without_a_copy(jk.matmul, frame["a"], frame["b"]) == ROWS
    assert without_a_copy(jk.sum, frame, axis=0).tolist() == [ROWS, ROWS]


def test_memory_maps_and_buffers(native, tmp_path):
    np.save(tmp_path / "x.npy", np.ones(ROWS, np.float32))
    for x in (np.load(tmp_path / "x.npy", mmap_mode="r"), array.array("f", [1] * ROWS)):
        assert without_a_copy(jk.sum, x) == ROWS
    without_a_copy(jk.add, x, 1, out=x)
    assert x[-1] == 3


@pytest.mark.parametrize("module", ["pyarrow", "pandas"])
def test_an_update_that_would_be_lost_is_refused(module):
    library = pytest.importorskip(module)
    column = library.chunked_array([[1.0], [2.0]]) if module == "pyarrow" else library.array([1.0, None])
    with pytest.raises(ValueError, match="writable"):
        jk.sgd(column, np.ones(2), 0.1)


@jk.jit
def model(x):
    return jk.linear(x, WEIGHT) + 1


def serve(function, *args):
    """Run in a worker: return a result, and the worker's instruction set and threads."""
    return function(*args).tolist(), jk.isa(), jk.get_num_threads()


def jobs():
    """Return calls of each kind of object that must pickle. Each gives [4, 4, 4]."""
    x = np.ones(8, np.float32)
    kernel = jk.kernel(jk.SeqPool(width=3))
    calls = [(kernel, np.ones((4, 3), np.float32)), (jk.linear, x, WEIGHT), (model, x * 0.75)]
    assert all(serve(*call)[0] == [4, 4, 4] for call in calls)  # so they have plans when they are pickled
    return calls


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing(method):
    calls = jobs()
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert [result for result, *_ in pool.starmap(serve, calls)] == [[4, 4, 4]] * 3


def test_joblib(monkeypatch):
    joblib = pytest.importorskip("joblib")
    for variable in ("OMP_NUM_THREADS", "JITKERN_NUM_THREADS"):
        monkeypatch.delenv(variable, raising=False)
    calls = [*jobs(), (jk.grad(lambda x: (x * x).sum()), np.full(3, 2.0))]
    for result, _, threads in joblib.Parallel(2)(joblib.delayed(serve)(*call) for call in calls):
        assert result == [4, 4, 4] and threads <= max(joblib.cpu_count() // 2, 1)


def test_dask_with_one_worker_capped_to_avx2(monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.delenv("JITKERN_NUM_THREADS", raising=False)
    example = runpy.run_path(os.fspath(Path(__file__).parents[2] / "examples/dask_inference.py"))
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with distributed.LocalCluster(n_workers=1, **options) as cluster, distributed.Client(cluster) as client:
        cap = "reference" if jk.isa() == "reference" else "avx2"
        capped = {"env": {"JITKERN_MAX_ISA": cap}}
        cluster.worker_spec["capped"] = cluster.new_spec | {"options": cluster.new_spec["options"] | capped}
        cluster.scale(2)
        client.wait_for_workers(2)
        for worker, isa in [(0, jk.isa()), ("capped", cap)]:
            futures = [client.submit(serve, *call, workers=[worker], pure=False) for call in jobs()]
            assert client.gather(futures) == [([4, 4, 4], isa, 1)] * 3
        assert example["largest_error"](rows=2000) < 1e-5
