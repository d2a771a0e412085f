"""Moves the caches, the indexes and the files to the next checkpoint while lookups go on.

First lookups get a view that reads the changed rows and keys from beside those structures. Once no
lookup reads the earlier view, nobody reads those rows and keys within them, so they are written in
place. Then lookups get a view with nothing beside.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from deltadeck.mirror.disk import Disk
from deltadeck.mirror.version import Version
from deltadeck.serve.cache import host, index
from deltadeck.serve.cache.host import HostCache
from deltadeck.serve.cache.index import Index, KeyIndex, KeySource
from deltadeck.serve.cache.memory import Memory
from deltadeck.serve.cache.sets import Caches
from deltadeck.serve.cache.shared import SharedTable
from deltadeck.serve.cache.tiers import Tiers
from deltadeck.serve.cache.view import TIERS, Answered, TableView, View
from deltadeck.store.io.windows import WINDOW_BYTES


class DeviceTier(Protocol):
    """What the publisher needs of the GPU tier."""

    caches: Caches[Any]
    budget: int

    def compile(self, version: Version) -> None:
        """Have the kernels for these tables ready."""

    def direct_tables(self, view: View) -> dict[str, Any]:
        """The tables of a view that the device can read without the host's help."""

    def synchronize(self) -> None:
        """Wait for the device to finish all that lookups and the publisher have queued."""


class Publisher:
    def __init__(
        self,
        tiers: Tiers,
        disk: Disk,
        uri: str,
        budget: int,
        workers: Callable[[View], None] | None = None,
    ) -> None:
        """`workers` installs a view in the other processes that read these caches, if any do."""
        self._tiers, self._disk, self._uri, self._budget = tiers, disk, uri, budget
        self._workers, self._memory = workers, Memory(shared=workers is not None)
        self._host = Caches(partial(HostCache, self._memory), host.set_bytes)
        self._keys: dict[str, KeyIndex] = {}
        self._in_memory: dict[str, Index] = {}
        """The key indexes that count against the budget. The others are on disk."""
        self._shared: dict[str, SharedTable] = {}
        self._settled = True
        self.gpu: DeviceTier | None = None
        self.version: Version | None = None
        self.answered: dict[str, Answered] = {}

    def publish(self, version: Version, sources: dict[str, KeySource]) -> None:
        """Serve a version whose patches lead on from the settled one. Follow with `settle`."""
        scratch = Memory(self._memory.shared)

        def brief(size: int) -> NDArray[np.uint8]:
            return scratch.zeros(size) if size <= WINDOW_BYTES else self._disk.scratch(size)

        keys, in_memory = self._follow_keys(version, sources, brief)
        budget = self._budget - sum(len(each.memory) for each in in_memory.values())
        gpu, tables = self.gpu, version.tables
        indexed = {name for source in sources.values() for name in source.names}
        released = self._host.release(tables, budget, indexed)
        if (gpu and gpu.caches.release(tables, gpu.budget, indexed)) or released:
            self._install({})
        caches = self._host.prepare(tables)
        on_gpu = gpu.caches.prepare(tables) if gpu else {}
        if gpu:
            gpu.compile(version)
        shared = {
            name: SharedTable.follow(self._shared.get(name), c.table, self._uri, self._disk.scratch)
            for name, c in (caches.items() if self._tiers.shared else ())
        }
        patched = {n: patch.ids for n, patch in version.patches.items() if n in caches}
        indexes = {name: Index.of_positions(ids, brief) for name, ids in patched.items()}
        for name in caches.keys() - self.answered.keys():
            self.answered[name] = Answered(self._memory.zeros(8 * len(TIERS)).view(np.int64))

        self.version, self._host.of, self._shared = version, caches, shared
        self._keys, self._in_memory = keys, in_memory
        if gpu:
            gpu.caches.of = on_gpu
        self._settled = not (version.patches or any(each.changes for each in keys.values()))
        self._install(indexes)

    def settle(self) -> None:
        """Write the served version's changes in place. If that fails, it may be tried again."""
        if self._settled or self.version is None:
            return
        followers: list[dict[str, Any]] = [self._host.of, self._shared]
        for each in [*followers, self.gpu.caches.of] if self.gpu else followers:
            for name in each.keys() & self.version.patches.keys():
                each[name].update(self.version.patches[name])
        self._keys = {name: keys.settled() for name, keys in self._keys.items()}
        self.version.settle()
        self._install({})
        self._settled = True

    def close(self) -> None:
        if self.gpu:
            self.gpu.synchronize()
            self.gpu.caches.of = {}
        self.version, self._host.of, self._keys, self._in_memory, self._shared = (
            None,
            {},
            {},
            {},
            {},
        )

    def _follow_keys(
        self, version: Version, sources: dict[str, KeySource], brief: index.Allocate
    ) -> tuple[dict[str, KeyIndex], dict[str, Index]]:
        """The key indexes of a version, and those of them that are in memory."""
        keys: dict[str, KeyIndex] = {}
        in_memory = {name: each for name, each in self._in_memory.items() if name in sources}
        for name, source in sources.items():
            old = in_memory.pop(name, None)
            room = self._budget // 2 - sum(len(each.memory) for each in in_memory.values())

            def lasting(size: int, room: int = room) -> NDArray[np.uint8]:
                return self._memory.zeros(size) if size <= room else self._disk.scratch(size)

            held = self._keys.get(name)
            new = keys[name] = index.follow(held, source, version, lasting, brief)
            kept = held is not None and new.main is held.main
            if old is not None if kept else len(new.main.memory) <= room:
                in_memory[name] = new.main
        return keys, in_memory

    def _install(self, patched: dict[str, Index]) -> None:
        """Give lookups a view of what is held now. `patched` indexes the version's patches."""
        version, gpu = self.version, self.gpu
        assert version is not None
        tables = {
            name: TableView(
                cache,
                self._tiers.defaults.row(cache.table),
                self.answered[name],
                (patched[name], version.patches[name]) if name in patched else None,
                self._keys.get(name),
                name in self._keys and name not in self._in_memory,
                self._shared.get(name),
            )
            for name, cache in self._host.of.items()
        }
        view = View(version.checkpoint, version.tables, version.patches, tables)
        if gpu:  # The host answers for a table while its rows on the GPU are being replaced.
            stand_ins = {name: gpu.caches.empty(version.tables[name]) for name in patched}
            view.gpu = gpu.caches.of | stand_ins
            view.direct = gpu.direct_tables(view)
            gpu.synchronize()
        earlier = self._tiers.view  # Its memory on a GPU must outlast the kernels that read it.
        self._tiers.install(view)
        if self._workers:
            self._workers(view)
        if gpu and earlier:
            gpu.synchronize()
