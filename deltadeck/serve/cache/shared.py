"""The tier in Valkey or Redis, which replicas share.

Nothing there is trusted or ever invalidated. Each replica knows the fingerprint of every row of
its checkpoint, and a value that does not have it is a miss. So replicas may be at different steps.
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import valkey
import xxhash
from numpy.typing import NDArray

from deltadeck.errors import ConfigError
from deltadeck.log import log
from deltadeck.mirror.disk import Disk
from deltadeck.mirror.version import Ids, Table, Version, box_of
from deltadeck.store.io.sinks import Matrix
from deltadeck.verify.digests import fingerprints

_TIMEOUT_SECONDS = 1.0
_REST_SECONDS = 10.0
"""How long it is left alone after a failure."""

Prints = NDArray[np.uint64]


class SharedTier:
    def __init__(self, url: str, uri: str, disk: Disk) -> None:
        try:
            self._client = valkey.Valkey.from_url(
                url, socket_timeout=_TIMEOUT_SECONDS, socket_connect_timeout=_TIMEOUT_SECONDS
            )
        except ValueError:  # Neither the URL nor the reason is repeated: they may hold a password.
            raise ConfigError(
                "shared_cache is not a URL such as redis://host:6379 or valkeys://host"
            ) from None
        self._uri, self._disk = uri, disk
        self._prints: dict[Table, Prints] = {}
        self._next: dict[Table, Prints] = {}
        self._changed: dict[str, Prints] = {}
        self._resting_until = 0.0

    def close(self) -> None:
        self._client.connection_pool.disconnect()

    def prepare(self, version: Version) -> None:
        self._next = {t: self._prints[t] for t in version.tables.values() if t in self._prints}
        new = [t for t in version.tables.values() if t.has_rows and t not in self._next]
        with self._disk.errors():
            free = self._disk.scratch(8 * sum(len(t.matrix) for t in new)).view(np.uint64)
        for table in new:
            box = box_of(version.shards[table.name])
            self._next[table], free = free[: box.rows], free[box.rows :]
            for start in range(0, box.rows, box.range_rows):
                rows = slice(start, start + box.range_rows)
                self._next[table][rows] = fingerprints(table.matrix[rows])
        self._changed = {name: fingerprints(p.rows) for name, p in version.patches.items()}

    def switch(self, version: Version) -> None:
        self._prints = self._next
        for table, prints in self._prints.items():
            if table.name in version.patches:
                prints[version.patches[table.name].ids] = self._changed[table.name]

    def get(self, table: Table, ids: Ids) -> tuple[Matrix, NDArray[np.bool_]]:
        """Rows for these ids, and which of them are right."""
        blank = bytes(table.matrix.shape[1])
        values = self._call(self._client.mget, self._keys(table, ids)) or [None] * len(ids)
        found = np.array([value is not None and len(value) == len(blank) for value in values])
        data = bytearray().join(v if ok else blank for v, ok in zip(values, found, strict=True))
        rows = np.frombuffer(data, np.uint8).reshape(len(ids), -1)
        return rows, found & (fingerprints(rows) == self._prints[table][ids])

    def put(self, table: Table, ids: Ids, rows: Matrix) -> None:
        values = map(bytes, rows)
        self._call(self._client.mset, dict(zip(self._keys(table, ids), values, strict=True)))

    def _keys(self, table: Table, ids: Ids) -> list[str]:
        space = xxhash.xxh3_64_hexdigest(f"{self._uri}\0{table.name}".encode(errors="replace"))
        return [f"deltadeck:{space}:{row}" for row in ids.tolist()]

    def _call(self, command: Callable[[Any], Any], argument: Any) -> Any:
        if time.monotonic() >= self._resting_until:
            try:
                return command(argument)
            except valkey.ValkeyError as error:
                log.warning("the shared cache fails, so its rows come from the disk: %s", error)
                self._resting_until = time.monotonic() + _REST_SECONDS
        return None
