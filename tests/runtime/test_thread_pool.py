"""The pool: the same bits at any count, and safety under callers, forks and exit."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jitkern as jk
from support import in_child, run_script, threads

pytestmark = pytest.mark.usefixtures("native")


def workload(x):
    return jk.matmul(x, x), jk.tanh(x), jk.sum(x), jk.sum(x, axis=0), jk.softmax(x), jk.seq_pool(x)


def test_results_are_identical_at_any_count(rng):
    x = rng.standard_normal((601, 601)).astype(np.float32)
    outcomes = set()
    for count in (1, 2, 3, 64):
        with threads(count):
            assert f"on {min(count, 3)} thread" in jk.explain(jk.matmul, x, x) or count == 64
            outcomes |= {b"".join(y.tobytes() for y in workload(x)) for _ in range(3)}
    assert len(outcomes) == 1


def test_small_work_stays_on_the_caller():
    with threads(8):
        assert "on 1 thread" in jk.explain(jk.exp, np.ones(1000, np.float32))


def test_callers_share_the_pool_while_the_cache_is_cleared(rng):
    x = rng.standard_normal((200, 200)).astype(np.float32)
    with threads(3), ThreadPoolExecutor(8) as callers:
        expected = jk.matmul(x, x)
        futures = [
            callers.submit(lambda: all((jk.matmul(x, x) == expected).all() for _ in range(30)))
            for _ in range(8)
        ]
        for count in (2, 4, 1, 3):
            jk.cache_clear()
            jk.set_num_threads(count)
            time.sleep(0.002)
        assert all(future.result() for future in futures)


def test_an_idle_pool_uses_no_processor():
    run_script("""
        import time, numpy as np, jitkern as jk
        jk.set_num_threads(4)
        jk.tanh(np.ones(1 << 20, np.float32))
        time.sleep(0.2)
        before = time.process_time()
        time.sleep(0.2)
        assert time.process_time() - before < 0.02
    """)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_starts_its_own_workers():
    x = np.ones((300, 300), np.float32)

    def multiplies_on_two_threads():
        right = all((jk.matmul(x, x) == 300).all() for _ in range(3))
        return right and len(os.listdir("/proc/self/task")) >= 2

    with threads(2):
        jk.matmul(x, x)
        assert in_child(multiplies_on_two_threads)


def test_exit_while_a_daemon_thread_computes():
    run_script("""
        import threading, time, numpy as np, jitkern as jk
        jk.set_num_threads(2)
        x = np.ones((400, 400), np.float32)
        jk.matmul(x, x)
        def compute():
            while True:
                jk.matmul(x, x)
        threading.Thread(target=compute, daemon=True).start()
        time.sleep(0.05)
    """)


@pytest.mark.parametrize(("count", "error"), [(0, ValueError), (5000, ValueError), (1.5, TypeError)])
def test_a_bad_count_is_refused(count, error):
    with pytest.raises(error, match=str(count)):
        jk.set_num_threads(count)
