"""A long-lived process: threads, new shapes, eviction, forks, Ctrl-C and failed allocations."""

import gc
import itertools
import os
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import jitkern as jk
from support import in_child, run_script

IMPORT_PATH = os.pathsep.join(sys.path)  # for scripts that import from here


def footprint():
    """Return the process's resident megabytes, mappings and descriptors."""
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20
    return np.array(
        [resident, Path("/proc/self/maps").read_text().count("\n"), len(os.listdir("/proc/self/fd"))]
    )


def request(number):
    """Serve one request, with a shape, weights and a function of its own."""
    rows, width = 1 + number % 97, 1 + number * 7 % 191
    x, weight = np.ones((rows, width), np.float32), jk.constant(np.ones((3, width), np.float32))
    model = jk.jit(lambda x: jk.linear(x, weight, post=jk.relu) + 1)
    return all((model(x) == width + 1).all() and (jk.seq_pool(x) == rows).all() for _ in range(2))


def request_in_a_child(number):
    return in_child(lambda: request(number), seconds=120)


def soak(rounds, requests):
    """Return the footprint after each round of requests, during which all settings keep changing."""
    jk.set_cache_limit(entries=16)
    footprints = []
    with ThreadPoolExecutor(8) as callers:
        for first in range(0, rounds * requests, requests):
            served = [callers.submit(request, number) for number in range(first, first + requests)]
            for number, future in enumerate(served):
                if number % 10 == 0:
                    jk.set_num_threads(1 + number // 10 % 4)
                    assert request_in_a_child(number)
                if number % 17 == 0:
                    jk.cache_clear()
                assert future.result()
            footprints.append(footprint())
    return footprints


def test_memory_and_mappings_stay_level_under_churn():
    run_script(
        """
        from test_soak import soak
        footprints = soak(rounds=3, requests=40)
        assert (footprints[-1] - footprints[0] <= [12, 24, 0]).all(), footprints
    """,
        PYTHONPATH=IMPORT_PATH,
    )


def test_5000_heights(native):
    x = np.ones((5000, 3), np.float32)
    for height in range(1, 5001):
        assert jk.seq_pool(x[:height])[0] == height
        if height == 1000:
            before, generated = footprint(), jk.cache_info().misses
    assert (footprint() - before <= [4, 4, 0]).all() and jk.cache_info().misses <= generated + 4


def test_weights_that_a_post_captures_are_freed():
    def serve():
        scale = jk.constant(np.full(1, 3.0))
        for _ in range(2):
            assert jk.linear(np.ones(1), np.ones((1, 1)), post=lambda y: y * scale) == 3
        return weakref.ref(scale)

    alive = serve()
    gc.collect()
    assert alive() is None


def test_first_calls_from_many_threads_at_once():
    run_script("""
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np, jitkern as jk
        x = np.ones((1, 1, 4, 4), np.float32)
        calls = [
            lambda: jk.conv(x, x), lambda: jk.softmax(x), lambda: jk.matmul(x, x), lambda: jk.gelu(x),
            lambda: jk.attention(x, x, x), lambda: jk.max_pool(x, 2), lambda: jk.concat([x, x]),
            lambda: jk.grad(lambda x: x.sum())(x),
        ]
        with ThreadPoolExecutor(8) as callers:
            assert all(result.all() for result in callers.map(lambda call: call(), calls))
    """)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_during_a_trace(native):
    paused, resume = threading.Event(), threading.Event()
    slow = jk.jit(lambda x: (paused.set(), resume.wait(), x + 1)[2])
    with ThreadPoolExecutor(1) as caller:
        result = caller.submit(slow, np.ones(1))
        paused.wait()
        served = request_in_a_child(5)
        resume.set()
    assert served and result.result() == 2


def test_ctrl_c_at_any_moment():
    run_script(
        """
        import gc, signal, numpy as np, jitkern as jk
        from support import python_calls
        from test_soak import request
        request(0)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        kept = []  # as an interactive session keeps its last traceback
        for number, delay in enumerate(np.geomspace(1e-5, 0.05, 80)[np.arange(80) * 37 % 80]):
            jk.cache_clear()
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                request(number)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt as error:
                kept.append(error)
        assert all(map(request, range(5))) and gc.isenabled()
        jk.exp(1.0)
        with python_calls() as calls:
            jk.exp(1.0)
        assert not calls or jk.isa() == "reference"
    """,
        PYTHONPATH=IMPORT_PATH,
    )


def interrupt_each_change_of_state():
    """Raise KeyboardInterrupt at each call around the state of a trace, and keep the traceback."""

    def interrupted_at(moment):
        moments = itertools.count()

        def interrupt(frame, event, _):
            is_watched = frame.f_code.co_name in ("recording", "run_user_function", "without_collector")
            if is_watched and event in ("call", "c_return") and next(moments) == moment:
                raise KeyboardInterrupt

        sys.setprofile(interrupt)
        try:
            jk.jit(lambda x: x + 1)(np.ones(1))
        except KeyboardInterrupt as error:
            return error
        finally:
            sys.setprofile(None)

    for _error in itertools.takewhile(bool, map(interrupted_at, itertools.count())):
        assert jk.add(np.ones(1), 1) == 2 and gc.isenabled()


def test_ctrl_c_as_a_trace_begins_or_ends():
    run_script("import test_soak; test_soak.interrupt_each_change_of_state()", PYTHONPATH=IMPORT_PATH)


def test_failed_allocations_cold_and_warm():
    run_script("""
        import resource, numpy as np, pytest, jitkern as jk
        x = np.broadcast_to(np.float32(1), (2**27,))
        expected = jk.exp(x)[-1]
        limits = resource.getrlimit(resource.RLIMIT_AS)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**27, limits[1]))
        for function in (jk.exp, jk.softmax) * 2:
            with pytest.raises(MemoryError):
                function(x)
        assert jk.exp(x[:3]).tolist() == [expected] * 3
        resource.setrlimit(resource.RLIMIT_AS, limits)
        assert jk.exp(x)[-1] == expected
    """)


def test_nested_traces_fit_a_small_stack():
    run_script("""
        import threading, numpy as np, jitkern as jk
        x, function = np.zeros(4), jk.exp
        for _ in range(12):
            function = jk.jit(lambda x, inner=function: inner(x) + 1)
            function(x)
        results = []
        threading.stack_size(256 << 10)
        thread = threading.Thread(target=lambda: results.append(function(x[:2]).tolist()))
        thread.start(), thread.join()
        assert results == [[13, 13]]
    """)


def test_weights_may_be_replaced_during_a_call():
    run_script(
        """
        import threading, numpy as np, jitkern as jk
        model, x = jk.jit(lambda p, x: x @ p["w"][0]), np.ones((64, 600), np.float32)
        weights = {"w": [np.ones((600, 600), np.float32)]}
        def reload():
            while True:
                weights["w"][0] = np.ones((600, 600), np.float32)
        threading.Thread(target=reload, daemon=True).start()
        assert all((model(weights, x) == 600).all() for _ in range(30))
        """,
        MALLOC_MMAP_THRESHOLD_="65536",  # so that freed weights are unmapped
    )
