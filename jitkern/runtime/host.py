"""What this machine offers: instruction sets, caches and cores."""

import math
import os
import platform
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from jitkern.runtime import cpuid
from jitkern.x86 import REFERENCE, Isa

# The features that each value of JITKERN_MAX_ISA allows.
_EVERYTHING = {"avx2", "avx2_vnni", "avx512", "avx512_vnni", "avx512_bf16"}
_CAPS = {
    "reference": set[str](),
    "avx2": {"avx2"},
    "avx2_vnni": {"avx2", "avx2_vnni"},
    "avx512_core": {"avx2", "avx512"},
    "avx512_vnni": _EVERYTHING - {"avx512_bf16"},
    "avx512_bf16": _EVERYTHING,
    "avx512": _EVERYTHING,
}
_temporary_caps: list[set[str]] = []
on_change: list[Callable[[], None]] = []  # called when `capped` changes the instruction set


class CacheSizes(NamedTuple):
    """The bytes in one data cache of each level. The defaults serve where the CPU does not say."""

    l1: int = 32 << 10
    l2: int = 512 << 10
    l3: int = 8 << 20


def isa() -> Isa:
    """Return the best instruction set that the machine has and JITKERN_MAX_ISA allows."""
    usable = usable_isas()
    return usable[0] if usable else REFERENCE


@cache
def usable_isas() -> tuple[Isa, ...]:
    """Return the best Isa of each name under the cap, best first, without REFERENCE."""
    allowed = _allowed_by(os.environ.get("JITKERN_MAX_ISA") or "avx512").intersection(*_temporary_caps)
    features = allowed and allowed & _features()
    best = (
        Isa("avx512", "avx512_vnni" in features, "avx512_bf16" in features),
        Isa("avx2", "avx2_vnni" in features),
    )
    return tuple(candidate for candidate in best if candidate.name in features)


@contextmanager
def capped(name: str) -> Iterator[None]:
    """Lower the cap for the whole process, as JITKERN_MAX_ISA does, until the block ends. For tests."""
    _temporary_caps.append(_allowed_by(name))
    _changed()
    try:
        yield
    finally:
        _temporary_caps.pop()
        _changed()


def _changed() -> None:
    usable_isas.cache_clear()
    for callback in on_change:
        callback()


@cache
def cache_sizes() -> CacheSizes:
    """Return the sizes of the data caches."""
    found = cpuid.data_caches() if usable_isas() else {}
    return CacheSizes(*(found.get(level, default) for level, default in enumerate(CacheSizes(), start=1)))


def default_threads() -> int:
    """Return JITKERN_NUM_THREADS, else OMP_NUM_THREADS, else what the affinity mask and cgroups allow."""
    if text := os.environ.get("JITKERN_NUM_THREADS", "").strip():
        if not text.isdecimal() or int(text) < 1:
            raise ValueError(f"JITKERN_NUM_THREADS must be a positive integer, not {text!r}")
        return int(text)
    # OpenMP's variable lists a count per nesting level. It is not ours, so a bad value is passed over.
    text = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if text.isdecimal() and int(text) >= 1:
        return int(text)
    if sys.platform != "linux":
        return os.cpu_count() or 1
    return min([len(os.sched_getaffinity(0)), *_cgroup_quotas(Path("/"))])


def _allowed_by(cap: str) -> set[str]:
    if cap.strip().lower() not in _CAPS:
        raise ValueError(f"JITKERN_MAX_ISA must be one of {', '.join(_CAPS)}, not {cap!r}")
    return _CAPS[cap.strip().lower()]


@cache
def _features() -> set[str]:
    """Return the CPU's features, or warn that generated code cannot run."""
    if sys.platform != "linux" or platform.machine() != "x86_64" or sys.maxsize < 2**32:
        cause = f"this is {sys.platform} on {platform.machine()}, not 64-bit Linux on x86-64"
    else:
        try:
            if features := cpuid.features():
                return features
            cause = "this CPU lacks AVX2, FMA, F16C or BMI2"
        except OSError as error:
            cause = f"executable memory is forbidden ({error})"
    warnings.warn(f"jitkern runs on its slower NumPy reference: {cause}", RuntimeWarning, stacklevel=1)
    return set()


def _cgroup_quotas(root: Path) -> Iterator[int]:
    """Yield the CPU quota, in whole cores, of each cgroup that holds this process, ancestors included."""
    memberships = []
    with suppress(OSError):
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]  # version 1 or 2
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / ("cpu" if controllers else "") / ancestor
            with suppress(OSError, ValueError):  # no such group here, or a quota of "max"
                quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                if quota > 0:
                    yield math.ceil(quota / period)
