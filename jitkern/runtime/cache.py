"""The cache of generated code, by key."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from jitkern.runtime import fork
from jitkern.runtime.code import Code
from jitkern.runtime.key import CodeKey
from jitkern.x86 import REFERENCE


class CacheInfo(NamedTuple):
    """Look-ups since the cache was last cleared, and what it holds now."""

    hits: int
    misses: int
    entries: int
    code_bytes: int


class CacheLimit(NamedTuple):
    """The most that the cache keeps."""

    entries: int = 4096
    code_bytes: int = 64 << 20


class _Build:
    """One thread's attempt at a key. Others wait for it by taking `running`."""

    def __init__(self) -> None:
        self.running = threading.Lock()
        self.thread = threading.get_ident()
        self.code: Code | None = None
        self.error: Exception | None = None


class CodeCache:
    """Keeps the most recently used code. Evicted code stays valid for as long as anything refers to it."""

    def __init__(self) -> None:
        self.limit = CacheLimit()
        self._entries: OrderedDict[bytes, Code] = OrderedDict()
        self._hits = self._misses = self._code_bytes = 0
        self._forget_other_threads()

    def get(self, key: CodeKey, build: Callable[[], bytes]) -> Code:
        """Return the code for `key`, calling `build` if need be.

        One thread builds while the others wait. An error reaches them all and is not cached.
        """
        while True:
            with self._lock:
                if code := self._entries.get(key.bytes):
                    self._entries.move_to_end(key.bytes)
                    self._hits += 1
                    return code
            if code := self._build_or_wait(key, build):
                return code

    def info(self) -> CacheInfo:
        """Return the counts of hits, misses, entries and bytes."""
        with self._lock:
            return CacheInfo(self._hits, self._misses, len(self._entries), self._code_bytes)

    def clear(self) -> None:
        """Drop every entry and reset the counts."""
        with self._lock:
            self._evict(CacheLimit(0, 0))
            self._hits = self._misses = 0

    def set_limit(self, **limits: int) -> None:
        """Change some fields of the limit, and evict what is past them."""
        with self._lock:
            self.limit = self.limit._replace(**limits)
            self._evict(self.limit)

    def _build_or_wait(self, key: CodeKey, build: Callable[[], bytes]) -> Code | None:
        """Return None if the caller should look again, as when Ctrl-C stopped another thread's build."""
        mine = _Build()
        with mine.running:
            try:
                with self._lock:
                    if key.bytes in self._entries:
                        return None
                    first = self._builds.setdefault(key.bytes, mine)
                    self._misses += first is mine
                if first is mine:
                    mine.code = Code(key, build())
                    self._insert(mine.code)
                    return mine.code
            except Exception as error:
                mine.error = error
                raise
            finally:
                self._retire(key, mine)
        return self._wait(key, first)

    def _wait(self, key: CodeKey, build: _Build) -> Code | None:
        if build.thread == threading.get_ident() and build.running.locked():
            raise RuntimeError(f"generating {key} asks for itself")
        with build.running:
            self._retire(key, build)  # in case Ctrl-C kept its own thread from doing so
        if build.error is not None:
            raise build.error
        with self._lock:
            self._hits += build.code is not None
        return build.code

    def _retire(self, key: CodeKey, build: _Build) -> None:
        with self._lock:
            if self._builds.get(key.bytes) is build:
                del self._builds[key.bytes]

    # Python handles Ctrl-C and switches threads only at calls and loops. There is none between a change
    # to the entries and the matching change to the byte count.

    def _insert(self, code: Code) -> None:
        size = len(code.bytes)
        with self._lock:
            if code.key.bytes not in self._entries and size <= self.limit.code_bytes:
                self._entries[code.key.bytes] = code
                self._code_bytes += size
                self._evict(self.limit)

    def _evict(self, limit: CacheLimit) -> None:
        while len(self._entries) > limit.entries or self._code_bytes > limit.code_bytes:
            oldest = next(iter(self._entries.values()))
            size = len(oldest.bytes)
            del self._entries[oldest.key.bytes]
            self._code_bytes -= size

    def _forget_other_threads(self) -> None:
        """Start without locks or builds: after a fork, the threads that held them are gone."""
        self._lock = threading.RLock()
        self._builds: dict[bytes, _Build] = {}


def map_code(name: str, code: bytes) -> Code:
    """Map code outside the cache. It stays valid for as long as the result is kept."""
    return Code(CodeKey.of(name, code, REFERENCE), code)


code_cache = CodeCache()
fork.in_child(code_cache._forget_other_threads)
