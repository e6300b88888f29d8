import logging
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import jitkern as jk
from jitkern.runtime import host, libc, memory
from jitkern.runtime.cache import CodeCache, code_cache, map_code
from jitkern.runtime.key import CodeKey
from jitkern.x86 import AVX2
from support import in_child

pytestmark = [
    pytest.mark.skipif(not host.usable_isas(), reason="generated code cannot run here"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]


def returning(number):
    """mov eax, number; ret"""
    return b"\xb8" + number.to_bytes(4, "little") + b"\xc3"


def key(number):
    return CodeKey.of("test", number, AVX2)


def get(cache, number):
    return cache.get(key(number), lambda: returning(number))


def mappings():
    return Path("/proc/self/maps").read_text().splitlines()


@pytest.mark.parametrize("padding", [0, 4090, 4091, 5 << 20])
def test_code_is_aligned_runs_and_is_not_writable(padding):
    code = map_code("padded", returning(7) + bytes(padding))
    assert code.address % 64 == 0 and libc.call(code.address) == 7
    for line in mappings():
        start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= code.address < end:
            assert line.split()[1] == "r-xp" and code.address + len(code.bytes) <= end


def test_calls_take_six_signed_arguments():
    sixth = map_code("sixth", bytes.fromhex("4c89c8c3"))
    assert libc.call(sixth.address, 1, 2, 3, 4, 5, -(2**63)) == -(2**63)
    assert libc.call(libc.address_of("labs"), -3) == 3
    assert "mov rax, r9" in sixth.disassemble()


def test_memory_is_reused_and_mappings_stay_level():
    before, live, pages = len(mappings()), [None] * 500, set()
    for number in range(70_000):
        code = live[number * 7 % 499] = memory.ExecutableBytes(returning(number))
        pages.add(code.address // 4096)
    assert libc.call(code.address) == 69_999
    assert len(pages) < 600 and len(mappings()) < before + 20


def test_code_keeps_running_while_its_neighbours_change():
    def churn(first):
        for number in range(first, first + 500):
            code = map_code("neighbour", returning(number))
            assert all(libc.call(code.address) == number for _ in range(5))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, range(0, 1000, 250)))


def test_a_child_does_not_overwrite_its_parents_code():
    kept = [map_code("parent", returning(123_456))]

    def reuse():
        kept.clear()
        code = map_code("child", returning(2))
        return libc.call(code.address) == 2

    assert in_child(reuse) and libc.call(kept[0].address) == 123_456


def test_hits_misses_and_shared_code():
    cache = CodeCache()
    first = get(cache, 1)
    assert get(cache, 1) is first
    twin = cache.get(key("twin"), lambda: returning(1))
    assert (twin.address, twin.key) == (first.address, key("twin"))
    assert cache.info() == (1, 2, 2, 12)
    cache.clear()
    assert cache.info() == (0, 0, 0, 0) and libc.call(first.address) == 1


@pytest.mark.parametrize("limit", [{"entries": 2}, {"code_bytes": 12}])
def test_the_least_recently_used_is_evicted(limit):
    cache = CodeCache()
    cache.set_limit(**limit)
    one, two, _, _ = (get(cache, number) for number in (1, 2, 1, 3))
    assert cache.info().entries == 2 and get(cache, 1) is one and get(cache, 2) is not two
    cache.set_limit(entries=0)
    assert cache.info().code_bytes == 0 and libc.call(two.address) == 2


@pytest.mark.parametrize(("value", "error"), [(-1, ValueError), (1.5, TypeError), (True, TypeError)])
def test_a_bad_limit_changes_nothing(value, error):
    with pytest.raises(error, match="code_bytes"):
        jk.set_cache_limit(entries=1, code_bytes=value)
    assert code_cache.limit == CodeCache().limit


def race(cache, outcome):
    """Ask for one key from four threads. The first build ends in `outcome` once all are waiting."""
    builds, waiting, wait = [], threading.Semaphore(0), cache._wait
    cache._wait = lambda *args: (waiting.release(), wait(*args))[1]

    def build():
        builds.append(1)
        if len(builds) == 1:
            assert all(waiting.acquire(timeout=30) for _ in range(3))
            if outcome:
                raise outcome
        return returning(5)

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(cache.get, key(5), build) for _ in range(4)]
    return len(builds), [future.exception() or future.result() for future in futures]


def test_one_thread_builds_for_all():
    builds, results = race(CodeCache(), None)
    assert builds == 1 and len(set(results)) == 1


def test_a_failure_reaches_all_and_is_not_cached():
    cache, error = CodeCache(), ValueError("no")
    assert race(cache, error) == (1, [error] * 4)
    assert get(cache, 5).bytes == returning(5)


def test_ctrl_c_stops_only_its_own_thread():
    builds, results = race(CodeCache(), KeyboardInterrupt())
    assert builds == 2 and sum(isinstance(result, KeyboardInterrupt) for result in results) == 1


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_call_leaves_the_cache_usable():
    cache = CodeCache()
    cache.set_limit(entries=1)
    for stop in range(150):
        calls = iter(range(stop))

        def interrupt(frame, event, arg, calls=calls):
            if event in ("call", "c_return") and next(calls, None) is None:
                raise KeyboardInterrupt

        wanted = key(stop)
        try:
            sys.setprofile(interrupt)
            cache.get(wanted, lambda stop=stop: returning(stop))
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        with ThreadPoolExecutor(1) as pool:
            code = pool.submit(get, cache, stop).result()
        assert libc.call(code.address) == stop
        assert cache.info().code_bytes == 6 * cache.info().entries


def test_a_build_that_asks_for_itself_is_an_error():
    cache = CodeCache()
    with pytest.raises(RuntimeError, match="itself"):
        cache.get(key(1), lambda: get(cache, 1).bytes)


def test_fork_in_the_middle_of_a_build():
    started, forked, wanted = threading.Event(), threading.Event(), key(time.time_ns())

    def build():
        with code_cache._lock:
            started.set()
            forked.wait()
        return returning(1)

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(code_cache.get, wanted, build)
        started.wait()
        passed = in_child(lambda: libc.call(code_cache.get(wanted, lambda: returning(2)).address) == 2)
        forked.set()
    assert passed and future.result().bytes == returning(1)


def test_dump_perf_map_and_log_keep_a_name_as_text(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("JITKERN_DUMP", str(tmp_path / "dump"))
    monkeypatch.setenv("JITKERN_PERF_MAP", "1")
    perf_map = Path(f"/tmp/perf-{os.getpid()}.map")
    with caplog.at_level(logging.DEBUG, "jitkern"):
        code = map_code("../my\nkernel", returning(9))
    line = perf_map.read_text().splitlines()[-1]
    perf_map.unlink()
    symbol = f"jitkern__my_kernel_{code.key.digest:016x}"
    assert line == f"{code.address:x} 6 {symbol}"
    assert (tmp_path / "dump" / f"{symbol}.bin").read_bytes() == returning(9)
    assert "my\\nkernel" in caplog.text
