"""The public settings: the cache, the instruction set and threads."""

from jitkern.graph import closures, plans
from jitkern.graph.checks import integer
from jitkern.runtime import entry, host, pool
from jitkern.runtime.cache import CacheInfo, code_cache
from jitkern.runtime.workers import MAX_THREADS


def cache_info() -> CacheInfo:
    """Return the `hits`, `misses`, `entries` and `code_bytes` of the code cache.

    A miss generates a kernel. A hit finds one, or finds a whole plan.
    """
    info = code_cache.info()
    return info._replace(hits=info.hits + int(entry.hits))


def cache_clear() -> None:
    """Drop all cached code, plans and packed weights, and reset the counts. Running calls finish."""
    plans.clear()
    closures.stand_ins.clear()
    code_cache.clear()
    entry.hits.fill(0)


def set_cache_limit(entries: int | None = None, code_bytes: int | None = None) -> None:
    """Bound the cache. The least recently used code goes first; `entries` bounds the plans too."""
    given = {"entries": entries, "code_bytes": code_bytes}
    code_cache.set_limit(**{name: integer(name, x, 0) for name, x in given.items() if x is not None})
    plans.clear()


def isa() -> str:
    """Return the instruction set in use: "avx512", "avx2" or "reference"."""
    return host.isa().name


def set_num_threads(n: int) -> None:
    """Set how many threads a call may use. Results do not depend on it."""
    count = integer("n", n, 1)
    if count > MAX_THREADS:
        raise ValueError(f"n must be at most {MAX_THREADS}, not {count}")
    if count != pool.thread_count():
        pool.set_thread_count(count)
        plans.clear()


def get_num_threads() -> int:
    """Return how many threads a call may use."""
    return pool.thread_count()
