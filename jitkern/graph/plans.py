"""The bound on cached plans, across all functions."""

from __future__ import annotations

import atexit
import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from jitkern.graph.compile import Compiled
from jitkern.runtime import entry, fork, host
from jitkern.runtime.cache import code_cache
from jitkern.runtime.entry import Entry
from jitkern.runtime.patterns import Same, leaves

# Every plan, the least recently planned or looked up first. Only single dict operations change these tables,
# so they need no lock, which a fork or the collector's callbacks could find held.
_ages: OrderedDict[int, tuple[weakref.ref[Plans], Any]] = OrderedDict()
on_clear: list[Callable[[], None]] = []  # for caches of things that hold plans


class Plans:
    """The plans of one function, by the concrete form of the call that each was traced for."""

    def __init__(self, function: Entry) -> None:
        self._function = weakref.ref(function)
        self._by_key: dict[object, tuple[Compiled, ...]] = {}
        self._watchers: dict[int, list[object]] = {}
        self._with_captured_arrays = 0  # the id of that plan

    def find(self, key: object) -> tuple[Compiled, ...]:
        """Return the plans under a key. They differ in what they assume of numbers."""
        found = self._by_key.get(key, ())
        for compiled in found:
            with suppress(KeyError):
                _ages.move_to_end(id(compiled))
        return found

    def add(self, key: object, compiled: Compiled) -> None:
        """Keep a plan until it is the oldest, or until an object that it was made for is gone."""
        if compiled.holds_captured_arrays:  # they may be large, and new in every call, so one is kept
            _forget(self._with_captured_arrays)
            self._with_captured_arrays = id(compiled)
        self._by_key[key] = (*self._by_key.get(key, ()), compiled)
        _ages[id(compiled)] = (weakref.ref(self), key)
        forget = partial(_forget, id(compiled))
        patterns = [*leaves(compiled.interface.pattern), *(x.held for x in compiled.interface.bindings)]
        objects = [x.value for x in patterns if isinstance(x, Same) and x.reference]
        self._watchers[id(compiled)] = [weakref.ref(value, forget) for value in objects if value is not None]
        trim()

    def install(self, key: object, compiled: Compiled) -> None:
        """Hand a plan to the entry stub, unless it has been dropped meanwhile."""
        function = self._function()
        if function is not None and compiled.program is not None:
            function.install(compiled.program)
            if not any(other is compiled for other in self._by_key.get(key, ())):
                function.uninstall(compiled.program)

    def drop(self, key: object, identity: int) -> None:
        """Forget one plan."""
        self._watchers.pop(identity, None)
        plans, function = self._by_key.pop(key, ()), self._function()
        if rest := tuple(compiled for compiled in plans if id(compiled) != identity):
            self._by_key[key] = rest
        for compiled in plans:
            if id(compiled) == identity and function is not None:
                function.uninstall(compiled.program)


def _forget(identity: int, _: object = None) -> None:
    owner, key = _ages.pop(identity, (None, None))
    if owner is not None and (plans := owner()) is not None:
        plans.drop(key, identity)


def limit() -> int:
    """Return how many plans are kept: as many as kernels, but only a quarter of those past 1,024."""
    entries = code_cache.limit.entries
    return max(min(entries, 1024), entries // 4)


def trim() -> None:
    """Drop the oldest plans, down to the limit."""
    excess = len(_ages) - limit()
    if excess > 0:
        for identity in list(_ages)[:excess]:
            _forget(identity)


def clear() -> None:
    """Drop every plan."""
    for identity in list(_ages):
        _forget(identity)
    for callback in on_clear:
        callback()
    entry.free_spare_memory()


host.on_change.append(clear)
atexit.register(clear)  # so that no watcher calls into this module while it is torn down
fork.in_child(clear)  # planning anew starts workers for the child
