"""Helpers for every test."""

import mmap
import os
import signal
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import jitkern as jk
from jitkern.graph.arguments import map_tree
from jitkern.graph.compile import Compiled
from jitkern.graph.explain import lowered_call
from jitkern.runtime import host, libc


@contextmanager
def isa_level(name):
    """Cap the ISA, as JITKERN_MAX_ISA does, or skip the test if the host lacks it."""
    with host.capped(name):
        if host.isa().name != name.split("_")[0]:
            pytest.skip(f"this CPU has no {name}")
        yield


def implementations(function, *args, **kwargs):
    """Return the name of the implementation of each step of a call."""
    return [task.name for task, _ in lowered_call(function, *args, **kwargs).tasks]


def steps(function, *args, **kwargs):
    """Return the description of each step of a call."""
    return [str(task.attrs) for task, _ in lowered_call(function, *args, **kwargs).tasks]


def run(function, *args, **kwargs):
    """Return a call's result, having checked that generated code serves it and that a warm call agrees."""
    isa = host.isa().name
    assert {name.split(":")[-1] for name in implementations(function, *args, **kwargs)} <= {isa}
    first, second = function(*args, **kwargs), function(*args, **kwargs)
    as_bytes = lambda tree: map_tree(lambda x: x if x is None else (x.shape, x.tobytes()), tree)  # noqa: E731
    assert as_bytes(first) == as_bytes(second)
    return second


def guarded(array, at_end=True):
    """Return a copy, in the same memory order, that ends (or starts) at an unreadable page."""
    array = np.asarray(array)
    inner = -(-max(array.nbytes, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), np.uint8)
    for page in (0, inner + mmap.PAGESIZE):
        libc.checked_call("mprotect", memory.ctypes.data + page, mmap.PAGESIZE, 0)
    start = mmap.PAGESIZE + (inner - array.nbytes if at_end else 0)
    copy = np.ndarray(array.shape, array.dtype, memory, start, np.empty_like(array).strides)
    copy[...] = array
    return copy


def channels_last(image):
    """Return a copy of an (N, C, *spatial) image whose channels are adjacent."""
    return np.moveaxis(np.moveaxis(image, 1, -1).copy(), -1, 1)


def assert_gradient(function, *args, seed=0, tolerance=1e-6):
    """Compare `jk.vjp` of a function of float64 arrays with central differences along random directions."""
    rng = np.random.default_rng(seed)
    result, pull_back = jk.vjp(function, *args)
    weights = rng.standard_normal(result.shape)
    for position, gradient in enumerate(pull_back(weights)):
        direction = rng.standard_normal(args[position].shape)
        ends = [
            function(*args[:position], args[position] + step * direction, *args[position + 1 :])
            for step in (1e-6, -1e-6)
        ]
        expected = np.sum((ends[0] - ends[1]) * weights) / 2e-6
        np.testing.assert_allclose(np.sum(gradient * direction), expected, rtol=tolerance, atol=tolerance)


@contextmanager
def threads(count):
    """Use this many threads in the block."""
    before = jk.get_num_threads()
    jk.set_num_threads(count)
    try:
        yield
    finally:
        jk.set_num_threads(before)


@contextmanager
def python_calls():
    """Collect the calls that run a plan from Python, and so were not served by the entry stub."""
    calls, original = [], Compiled.run
    spy = lambda *args, **kwargs: calls.append(None) or original(*args, **kwargs)  # noqa: E731
    with mock.patch.object(Compiled, "run", spy):
        yield calls


def in_child(check, seconds=30):
    """Return whether `check()` is true in a forked child."""
    if (pid := os.fork()) == 0:
        signal.alarm(seconds)  # a deadlock becomes a failure
        passed = False
        try:
            passed = check()
        finally:
            os._exit(0 if passed else 1)
    return os.waitpid(pid, 0)[1] == 0


def run_script(source, **environment):
    """Run Python source in a new process, in the project's folder, and return what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(source)]
    folder = Path(__file__).parents[1]
    done = subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
