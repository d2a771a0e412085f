"""The tier in Valkey or Redis, which replicas share.

Nothing there is trusted or ever invalidated. Each replica knows the fingerprint of every row of
its checkpoint, and a value that does not have it is a miss. So replicas may be at different steps.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import valkey
import xxhash
from numpy.typing import NDArray
from valkey.exceptions import AskError, ClusterCrossSlotError, ClusterDownError, ResponseError

from deltadeck.errors import ConfigError
from deltadeck.log import log
from deltadeck.mirror.version import Ids, LocalTable, RowPatch
from deltadeck.store.io.sinks import Matrix
from deltadeck.store.io.windows import WINDOW_BYTES
from deltadeck.verify.digests import fingerprints

EXPIRY_SECONDS = 24 * 3600
_TIMEOUT_SECONDS = 1.0
_REST_SECONDS = 10.0
"""How long reads, or writes, are left off after one has failed."""
_CLUSTER = (
    "shared_cache is in cluster mode, which refuses to read keys of several slots at once;"
    " give a Valkey or Redis with cluster mode disabled"
)


class SharedTable(NamedTuple):
    """What a replica must know of a table to keep its rows in the shared tier."""

    table: LocalTable
    prefix: str
    fingerprints: NDArray[np.uint64]
    """One for each row that the table has room for."""

    @classmethod
    def follow(
        cls,
        held: "SharedTable | None",
        table: LocalTable,
        uri: str,
        allocate: Callable[[int], NDArray[np.uint8]],
    ) -> "SharedTable":
        """The fingerprints of a table's file. Only the rows that it has gained are read."""
        rows, width = table.matrix.shape
        known = np.empty(0, np.uint64)
        if held and held.table.identity == table.identity:
            prints, known = held.fingerprints, held.fingerprints[: len(held.table.matrix)]
        if not len(known) or len(prints) < rows:
            prints = allocate(8 * table.capacity).view(np.uint64)
            prints[: len(known)] = known
        for start in range(len(known), rows, step := WINDOW_BYTES // width):
            part = slice(start, min(start + step, rows))
            prints[part] = fingerprints(table.matrix[part])
        space = xxhash.xxh3_64_hexdigest(f"{uri}\0{table.name}".encode(errors="replace"))
        return cls(table, f"deltadeck:{space}:", prints)

    def update(self, patch: RowPatch) -> None:
        self.fingerprints[patch.ids] = fingerprints(patch.rows)

    def keys(self, ids: Ids) -> list[str]:
        return [f"{self.prefix}{row}" for row in ids.tolist()]


class SharedTier:
    def __init__(self, url: str) -> None:
        try:
            self._client: Any = valkey.Valkey.from_url(
                url, socket_timeout=_TIMEOUT_SECONDS, socket_connect_timeout=_TIMEOUT_SECONDS
            )
        except ValueError:  # Neither the URL nor the reason is repeated: they may hold a password.
            raise ConfigError(
                "shared_cache is not a URL such as redis://host:6379 or valkeys://host"
            ) from None
        self._resting_until = {"reads": 0.0, "writes": 0.0}
        with suppress(valkey.ValkeyError):  # One that is down now may be up later.
            about: Any = self._client.info("cluster")
            if about.get("cluster_enabled"):
                self.close()
                raise ConfigError(_CLUSTER)

    def close(self) -> None:
        self._client.connection_pool.disconnect()

    def get(self, table: SharedTable, ids: Ids) -> tuple[Matrix, NDArray[np.bool_]]:
        """Rows for these ids, and which of them are right."""
        blank = bytes(table.table.matrix.shape[1])
        values: Any = [None] * len(ids)
        if self._allows("reads"):
            with self._failing("reads"):
                values = self._client.mget(table.keys(ids))
        found = np.array([value is not None and len(value) == len(blank) for value in values])
        data = bytearray().join(v if ok else blank for v, ok in zip(values, found, strict=True))
        rows = np.frombuffer(data, np.uint8).reshape(len(ids), -1)
        return rows, found & (fingerprints(rows) == table.fingerprints[ids])

    def put(self, table: SharedTable, ids: Ids, rows: Matrix) -> None:
        if self._allows("reads") and self._allows("writes"):
            with self._failing("writes"), self._client.pipeline(transaction=False) as pipeline:
                for key, row in zip(table.keys(ids), rows, strict=True):
                    pipeline.execute_command("SET", key, row.tobytes(), "EX", EXPIRY_SECONDS)
                # The pipeline's own error would quote the row.
                for result in pipeline.execute(raise_on_error=False):
                    if isinstance(result, Exception):
                        raise result

    def _allows(self, what: str) -> bool:
        return time.monotonic() >= self._resting_until[what]

    @contextmanager
    def _failing(self, what: str) -> Iterator[None]:
        try:
            yield
        except valkey.ValkeyError as error:
            # A Valkey that is full or read-only refuses writes, and still answers reads.
            what = what if isinstance(error, ResponseError) else "reads"
            cluster = isinstance(error, AskError | ClusterCrossSlotError | ClusterDownError)
            if self._allows(what):
                log.warning("the shared cache fails %s: %s", what, _CLUSTER if cluster else error)
            self._resting_until[what] = time.monotonic() + _REST_SECONDS
