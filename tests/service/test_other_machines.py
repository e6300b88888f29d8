"""Older processors, under qemu-user, and the profiler."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jitkern as jk

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="this Python is not x86-64")

CALLS = """
import warnings, numpy as np, jitkern as jk
x, small = np.ones((1, 8, 8, 8), np.float32), np.ones((4, 64), np.int8)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    jk.set_num_threads(2)
    for _ in range(2):
        assert (jk.linear(x, jk.constant(x[0, 0], "bfloat16")) == 8).all()
        assert (jk.matmul(small, small.T) == 64).all()
        assert (jk.softmax(np.ones((2000, 8), np.float16)) == 1 / 8).all()
print(jk.isa(), len(caught), jk.cache_info().entries > 0)
"""


def output_of(*command, **environment):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    environment = {name: x for name, x in os.environ.items() if name != "JITKERN_MAX_ISA"} | environment
    folder = Path(__file__).parents[2]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(("cpu", "expected"), [("Haswell", "avx2 0 True"), ("Nehalem", "reference 1 False")])
def test_an_older_processor(cpu, expected):
    done = output_of("qemu-x86_64", "-cpu", cpu, sys.executable, "-c", CALLS, OPENBLAS_CORETYPE=cpu)
    assert (done.returncode, done.stdout.strip()) == (0, expected), done.stderr


def test_perf_report_names_the_kernels(tmp_path):
    record = ["perf", "record", "-q", "--no-buildid", "-e", "cpu-clock:u", "-o", tmp_path / "data"]
    if jk.isa() == "reference" or output_of(*record, "true").returncode:
        pytest.skip("perf cannot sample generated code here")
    script = """if True:
        import os, numpy as np, jitkern as jk
        x = np.ones((2000, 64), np.float32)
        for _ in range(10_000):
            jk.seq_pool(x)
        print(os.getpid())
    """
    process = int(output_of(*record, sys.executable, "-c", script, JITKERN_PERF_MAP="1").stdout)
    report = output_of("perf", "report", "--stdio", "--sort", "symbol", "-i", tmp_path / "data")
    os.remove(f"/tmp/perf-{process}.map")
    assert "jitkern_" in report.stdout, report.stderr
