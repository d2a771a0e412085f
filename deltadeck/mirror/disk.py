"""The full copy on local disk.

Tables are plain rows in mapped files. A checkpoint's changed rows go to a journal first, and the
record that names it is replaced atomically, so a killed process finds one checkpoint or the next.
Nothing is synced: at start-up every table is proved against its digests, and read again from the
store if it fails.
"""

import os
import re
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np
from more_itertools import constrained_batches
from numpy.typing import NDArray

from deltadeck.errors import ConfigError, DeltaDeckError, StoreError
from deltadeck.log import log
from deltadeck.mirror import files
from deltadeck.mirror.folder import RECORD, LocalFolder
from deltadeck.mirror.journal import Journal, padded, read_patch
from deltadeck.mirror.version import LocalTable, Version
from deltadeck.store.format import records
from deltadeck.store.format.records import Checkpoint, Shard
from deltadeck.verify import digests
from deltadeck.verify.tables import box_of

_FILE = re.compile(r"deltadeck-rows-[0-9a-f]{16}")
_PACK_BYTES = 64 << 20
"""Small tensors share a file, since each mapping holds a descriptor."""
_HEADROOM = 1.125
"""A table that outgrows its room gets this much more than it needs."""


class _Record(msgspec.Struct):
    uri: str
    checkpoint: Checkpoint
    nonce: str
    places: dict[str, tuple[str, int]]
    shards: dict[str, list[Shard]]
    journal: str
    entries: dict[str, tuple[int, int]]
    label: str | None = None


class Disk:
    """With no folder the files have no names, and go when the process does."""

    def __init__(self, folder: str | os.PathLike[str] | None, uri: str) -> None:
        self._folder = None if folder is None else Path(folder).expanduser().resolve()
        self._uri = uri
        self._lock: BinaryIO | None = None
        if self._folder:
            with self.errors():
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                try:
                    self._lock = LocalFolder(self._folder).lock("deltadeck-lock")
                except BlockingIOError:
                    raise ConfigError(f"another server uses {folder}; give each its own") from None

    def close(self) -> None:
        if self._lock:
            self._lock.close()

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(
                f"cannot keep the local copy in {self._folder or tempfile.gettempdir()}:"
                f" {error.strerror}; make room there, or give another folder as `disk`"
            ) from error

    def scratch(self, size: int) -> NDArray[np.uint8]:
        """Zeroed memory that the kernel may page out."""
        with self.errors(), tempfile.TemporaryFile(dir=self._folder) as file:
            return files.allocate(file, size)

    def new_tables(
        self, wanted: dict[str, list[Shard]], headroom: float = 1
    ) -> dict[str, LocalTable]:
        """Zeroed tables of the types and shapes that these shards belong to."""
        sizes = {name: int(box_of(shards).size * headroom) for name, shards in wanted.items()}
        tables = {}
        for pack in constrained_batches(sizes, _PACK_BYTES, None, sizes.__getitem__, strict=False):
            with self._new_file() as (file_name, file):
                data, offset = files.allocate(file, sum(padded(sizes[name]) for name in pack)), 0
            for name in pack:
                first, room = wanted[name][0], data[offset:][: sizes[name]]
                tables[name] = LocalTable(name, first.dtype, first.shape, file_name, offset, room)
                offset += padded(sizes[name])
        return tables

    def resized(
        self, held: dict[str, LocalTable], wanted: dict[str, list[Shard]]
    ) -> dict[str, LocalTable]:
        """The held tables with the wanted numbers of rows. A new row may hold any bytes.

        The held tables stay valid, and a large one is not copied.
        """
        tables, moving = {}, {}
        for name, shards in wanted.items():
            table, shape, size = held[name], shards[0].shape, box_of(shards).size
            if size <= len(table.room):
                tables[name] = table if shape == table.shape else replace(table, shape=shape)
            elif len(table.room) > _PACK_BYTES and (mapped := files.file_of(table.room)):
                with files.reopen(mapped.handle) as file:  # It has the file to itself.
                    room = files.allocate(file, int(size * _HEADROOM))
                tables[name] = replace(table, shape=shape, room=room)
            else:
                moving[name] = shards
        for name, table in self.new_tables(moving, _HEADROOM).items():
            table.room[: len(held[name].room)] = held[name].room
            tables[name] = replace(table, identity=held[name].identity)
        return tables

    @contextmanager
    def journal(self) -> Iterator[Journal]:
        """A new journal. If the block fails, all the files that it made are removed."""
        before = self._files()
        try:
            with self._new_file() as (name, file):
                yield Journal(name, file)
        except BaseException:
            self._remove(self._files() - before)
            raise

    def remember(self, version: Version, label: str | None) -> None:
        """Make this the version that `recall` finds, and remove the files that it does not use."""
        if not self._folder:
            return
        places = {name: (table.file, table.offset) for name, table in version.tables.items()}
        journal, entries = version.journal or ("", {})
        head = self._uri, version.checkpoint, version.nonce
        record = _Record(*head, places, version.shards, journal, entries, label)
        LocalFolder(self._folder).put(RECORD, records.encode(RECORD, record))
        self._remove(self._files() - {journal, *(file for file, _ in places.values())})

    def recall(self) -> tuple[Version | None, str | None]:
        """The tables that an earlier process left whole, and its label if that is all of them."""
        if not self._folder:
            return None, None
        record = None
        with suppress(DeltaDeckError):
            record = records.fetch(LocalFolder(self._folder), RECORD, _Record)
        if record is None or record.uri != self._uri:
            self._remove(self._files())
            return None, None
        version, label, mapped = Version(record.checkpoint, record.nonce, {}, {}), record.label, {}
        for file in self._files():
            with (self._folder / file).open("r+b") as opened:
                mapped[file] = files.map_file(opened)
        for name, (file, offset) in record.places.items():
            shards = record.shards[name]
            with suppress(LookupError, ValueError):  # A file is missing, or cut short.
                room = mapped[file][offset:][: box_of(shards).size]
                table = LocalTable(name, shards[0].dtype, shards[0].shape, file, offset, room)
                if entry := record.entries.get(name):
                    patch = read_patch(mapped[record.journal], *entry, table.matrix.shape[1])
                    patch.lay_on(table.matrix)
                if digests.agrees(table.matrix, shards):
                    version.tables[name], version.shards[name] = table, shards
            if name not in version.tables:
                log.warning("the local copy of %s is damaged; reading it from the store", name)
                label = None
        return version, label

    @contextmanager
    def _new_file(self) -> Iterator[tuple[str, BinaryIO]]:
        name = f"deltadeck-rows-{secrets.token_hex(8)}"
        if self._folder:
            flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
            with os.fdopen(os.open(self._folder / name, flags, 0o600), "r+b") as file:
                yield name, file
        else:
            with tempfile.TemporaryFile() as file:
                yield name, file

    def _files(self) -> set[str]:
        paths = self._folder.iterdir() if self._folder else ()
        return {path.name for path in paths if _FILE.fullmatch(path.name)}

    def _remove(self, names: set[str]) -> None:
        for name in names:
            Path(self._folder or "", name).unlink(missing_ok=True)
