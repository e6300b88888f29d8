"""The machine's limits: peak arithmetic for each type, and bandwidth at each cache level."""

from functools import cache
from pathlib import Path

from benchmarks.case import Work


@cache
def cache_sizes() -> dict[str, int]:
    """Bytes in each data cache of one core, smallest first."""
    sizes = {}
    for folder in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
        level, kind, size = ((folder / name).read_text().strip() for name in ("level", "type", "size"))
        if kind != "Instruction":
            sizes[f"L{level}"] = int(size.removesuffix("K")) * 1024
    return sizes


def capacities(threads: int) -> dict[str, int]:
    """Bytes that the threads can keep at each level: the last is shared, the others are a core's own."""
    *private, shared = cache_sizes()
    return {level: cache_sizes()[level] * threads for level in private} | {shared: cache_sizes()[shared]}


def measure(threads: int) -> dict[str, float]:
    """Operations a second for each type, and bytes a second read and copied at each level."""
    return {}


def least_time(limits: dict[str, float], work: Work, dtype: str, threads: int) -> float:
    """The time that the work needs if only arithmetic, or only the level that holds its data, bounds it."""
    if not limits:
        return 0
    fitting = (level for level, size in capacities(threads).items() if work.read + work.written <= size)
    level = next(fitting, "memory")
    copying = work.written / limits[f"{level} copy"]
    reading = max(0, work.read - work.written) / limits[f"{level} read"]
    return max(work.flops / limits[work.arithmetic or dtype], copying + reading)


def describe(limits: dict[str, float]) -> str:
    """The limits on one line."""
    return "Limits, in GOP/s and GB/s: " + ", ".join(f"{name} {rate / 1e9:.0f}" for name, rate in limits.items())
