"""What a new process pays for its first kernel, and what each further kernel costs."""

import statistics
import subprocess
import sys
import time

REPEATS = 3
# The peak of this process alone: getrusage would report the benchmark's own, inherited through fork.
PEAK_KIB = "; print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
NUMPY_ONLY = "import numpy as np; x = np.ones(100, 'f'); np.add(x, x)"
FIRST_KERNEL = "import numpy as np, jitkern as jk; x = np.ones(100, 'f'); jk.add(x, x)"
FURTHER_KERNELS = """
import time
m = np.ones((40, 40), 'f')
for call in ('multiply(x, x)', 'relu(x)', 'exp(x)', 'tanh(x)', 'seq_pool(m)', 'softmax(m)', 'matmul(m, m)'):
    start = time.perf_counter()
    eval('jk.' + call)
    print(time.perf_counter() - start)
"""


def run_python(program: str) -> tuple[float, list[float]]:
    """The seconds that a new interpreter takes over a program, and the numbers that it prints."""
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", program])
    return time.perf_counter() - start, [float(word) for word in output.split()]


def measure() -> dict[str, float]:
    """Start-up figures, in seconds and megabytes."""
    figures: dict[str, float] = {}
    for name, program in (("numpy", NUMPY_ONLY), ("jitkern", FIRST_KERNEL)):
        seconds, (peak_kib,) = min(run_python(program + PEAK_KIB) for _ in range(REPEATS))
        figures |= {f"{name} seconds": seconds, f"{name} MB": peak_kib * 1024 / 1e6}
    runs = [run_python(FIRST_KERNEL + FURTHER_KERNELS)[1] for _ in range(REPEATS)]
    further = [min(times) for times in zip(*runs, strict=True)]
    return figures | {
        "median kernel seconds": statistics.median(further),
        "slowest kernel seconds": max(further),
    }


def describe(figures: dict[str, float]) -> str:
    """The figures as a sentence."""
    ours, numpy = figures["jitkern seconds"], figures["numpy seconds"]
    return (
        f"Start-up to the first result takes {ours * 1e3:.0f} ms, "
        f"{ours / numpy:.1f}x a process with NumPy alone, "
        f"and {figures['jitkern MB'] - figures['numpy MB']:.0f} MB more. "
        f"A further kernel, with its imports, takes {figures['median kernel seconds'] * 1e3:.1f} ms "
        f"(median; the slowest, {figures['slowest kernel seconds'] * 1e3:.0f} ms)."
    )
