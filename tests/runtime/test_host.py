import errno
import os
import platform
import subprocess
import sys

import pytest
from numpy._core._multiarray_umath import __cpu_features__ as numpy_features

from jitkern.runtime import cpuid, host
from jitkern.x86 import AVX2, AVX512, REFERENCE, Isa

on_x86_linux = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs Linux on x86-64"
)


@pytest.fixture
def undetected(monkeypatch):
    """Detect the host afresh, without a cap, and again after the test."""
    monkeypatch.delenv("JITKERN_MAX_ISA", raising=False)
    monkeypatch.setattr(host, "_temporary_caps", [])
    monkeypatch.setattr(host, "_features", host.cache(host._features.__wrapped__))
    host.usable_isas.cache_clear()
    yield monkeypatch
    host.usable_isas.cache_clear()


@on_x86_linux
def test_features_agree_with_numpy():
    names = {"avx2": "AVX2", "avx512": "AVX512_SKX", "avx512_vnni": "AVX512VNNI"}
    assert cpuid.features() & set(names) == {ours for ours, theirs in names.items() if numpy_features[theirs]}


@pytest.mark.parametrize(
    ("cap", "expected"),
    [
        ("reference", ()),
        ("avx2", (AVX2,)),
        ("AVX2_VNNI", (Isa("avx2", True),)),
        ("avx512_core", (AVX512, AVX2)),
        ("avx512_vnni", (Isa("avx512", True), Isa("avx2", True))),
        ("avx512_bf16", (Isa("avx512", True, True), Isa("avx2", True))),
        ("avx512", (Isa("avx512", True, True), Isa("avx2", True))),
    ],
)
def test_caps(undetected, cap, expected):
    undetected.setattr(host, "_features", lambda: host._EVERYTHING)
    with host.capped(cap):
        assert host.usable_isas() == expected
    undetected.setenv("JITKERN_MAX_ISA", cap)
    assert host.isa() == (*expected, REFERENCE)[0]


def test_a_bad_cap_is_an_error(undetected):
    undetected.setenv("JITKERN_MAX_ISA", "sse2")
    with pytest.raises(ValueError, match="JITKERN_MAX_ISA.*avx2.*'sse2'"):
        host.isa()


def forbid():
    raise OSError(errno.EACCES, "mprotect: Permission denied")


@on_x86_linux
@pytest.mark.parametrize(
    ("patch", "cause"),
    [
        ((platform, "machine", lambda: "aarch64"), "aarch64"),
        ((cpuid, "features", set), "lacks AVX2"),
        ((cpuid, "features", forbid), "executable memory"),
    ],
)
def test_the_reference_serves_with_one_warning(undetected, patch, cause):
    undetected.setattr(*patch)
    with pytest.warns(RuntimeWarning, match=cause) as caught, host.capped("avx2"):
        assert host.isa() == REFERENCE
        with host.capped("avx512"):
            assert host.isa() == REFERENCE
    assert len(caught) == 1


def test_cache_sizes_grow_by_level():
    l1, l2, l3 = host.cache_sizes()
    assert 16 << 10 <= l1 < l2 and l1 < l3


@pytest.mark.parametrize(("ours", "openmp", "expected"), [("3", "5", 3), ("", "5,2", 5), (" 70 ", "", 70)])
def test_threads_from_the_environment(monkeypatch, ours, openmp, expected):
    monkeypatch.setenv("JITKERN_NUM_THREADS", ours)
    monkeypatch.setenv("OMP_NUM_THREADS", openmp)
    assert host.default_threads() == expected


@pytest.mark.parametrize("value", ["0", "-1", "many"])
def test_a_bad_thread_count_is_an_error(monkeypatch, value):
    monkeypatch.setenv("JITKERN_NUM_THREADS", value)
    with pytest.raises(ValueError, match=f"JITKERN_NUM_THREADS.*{value}"):
        host.default_threads()


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "9900000 100000"}, 8),
        ("3:cpu,cpuacct:/docker/x", {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_threads_from_affinity_and_quota(tmp_path, monkeypatch, membership, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": membership}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    quotas = host._cgroup_quotas
    monkeypatch.setattr(host, "_cgroup_quotas", lambda root: quotas(tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    monkeypatch.delenv("JITKERN_NUM_THREADS", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "nonsense")
    assert host.default_threads() == expected


def test_start_up_leaves_out_slow_imports_and_verbose_logs():
    script = """
import sys
from jitkern.runtime import diagnostics, host
host.isa()
diagnostics.log.info("hello")
assert not {"pycparser", "iced_x86"} & set(sys.modules)
"""
    environment = os.environ | {"JITKERN_VERBOSE": "1"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and done.stderr.count("jitkern: hello") == 1, done.stderr
