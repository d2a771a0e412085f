"""The full copy on local disk.

Tables are plain rows in mapped files. A checkpoint's changed rows go to a journal first, and the
record that names it is replaced atomically, so a killed server finds one checkpoint or the next.
Nothing is synced: at start-up every table is proved against its digests, and read again from the
store if it fails.
"""

import fcntl
import mmap
import os
import re
import secrets
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np
from more_itertools import constrained_batches
from numpy.typing import NDArray

from deltadeck.errors import ConfigError, DeltaDeckError, StoreError
from deltadeck.log import log
from deltadeck.mirror import selection
from deltadeck.mirror.version import Ids, Patch, Table, Version, box_of
from deltadeck.store.backends.folder import FolderStore
from deltadeck.store.format import records
from deltadeck.store.format.records import Checkpoint, Shard
from deltadeck.store.io.sinks import Matrix
from deltadeck.verify import digests

_RECORD = "deltadeck-copy"
_FILE = re.compile(r"deltadeck-rows-[0-9a-f]{16}")
_PACK_BYTES = 64 << 20
"""Small tensors share a file, since each mapping holds a descriptor."""


class _Record(msgspec.Struct):
    uri: str
    patterns: list[str]
    checkpoint: Checkpoint
    nonce: str
    places: dict[str, tuple[str, int]]
    shards: dict[str, list[Shard]]
    journal: str
    entries: dict[str, tuple[int, int]]


def _padded(size: int) -> int:
    return size + -size % 64


def _map(file: BinaryIO) -> NDArray[np.uint8]:
    if not os.fstat(file.fileno()).st_size:
        return np.empty(0, np.uint8)
    return np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)


def _table(name: str, shards: list[Shard], file: str, offset: int, data: Matrix) -> Table:
    box = box_of(shards)
    matrix = data[offset : offset + box.size].reshape(box.rows, box.width)
    return Table(name, shards[0].dtype, shards[0].shape, file, offset, matrix)


def _patch(data: Matrix, offset: int, count: int, width: int) -> Patch:
    ids = data[offset + _padded(count * width) :][: count * 8].view(np.int64)
    return Patch(ids, data[offset:][: count * width].reshape(count, width))


def expect_lookups(table: Table) -> None:
    """From now on a miss reads one page, and not the pages after it too."""
    owner = getattr(table.matrix.base, "base", None)
    if isinstance(owner, memoryview) and isinstance(owner.obj, mmap.mmap):
        owner.obj.madvise(mmap.MADV_RANDOM)


class Journal:
    """For one table after another: its changed rows, then their ids."""

    def __init__(self, name: str, file: BinaryIO) -> None:
        self.name, self.file = name, file
        self.entries: dict[str, tuple[int, int]] = {}
        self._ids: list[Ids] = []
        self._start = 0

    def add(self, ids: Ids, rows: Matrix) -> None:
        self._ids.append(ids)
        self.file.write(rows.data)

    def keep(self, table: str) -> None:
        """What was added since the last `keep` or `drop` is this table's patch."""
        if count := sum(map(len, self._ids)):
            self.entries[table] = self._start, count
            for data in (np.concatenate(self._ids).data, b""):
                self.file.write(bytes(-self.file.tell() % 64))
                self.file.write(data)
        self._ids, self._start = [], self.file.tell()

    def drop(self) -> None:
        self._ids = []
        self.file.seek(self._start)

    def patches(self, tables: dict[str, Table]) -> dict[str, Patch]:
        self.file.flush()
        data = _map(self.file)
        return {
            name: _patch(data, *entry, tables[name].matrix.shape[1])
            for name, entry in self.entries.items()
        }


class Disk:
    """With no folder the files have no names, and go when the process does."""

    def __init__(self, folder: str | os.PathLike[str] | None, uri: str, patterns: Sequence[str]):
        self._folder = None if folder is None else Path(folder).expanduser().resolve()
        self._uri, self._patterns = uri, list(patterns)
        self._lock: BinaryIO | None = None
        if self._folder:
            with self.errors():
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._lock = (self._folder / "deltadeck-lock").open("ab")
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self.close()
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
        """Memory that the kernel may page out."""
        with tempfile.TemporaryFile(dir=self._folder) as file:
            return self._allocate(file, size)

    def new_tables(self, wanted: dict[str, list[Shard]]) -> dict[str, Table]:
        sizes = {name: _padded(box_of(shards).size) for name, shards in wanted.items()}
        tables = {}
        for pack in constrained_batches(sizes, _PACK_BYTES, None, sizes.__getitem__, strict=False):
            with self._new_file() as (file_name, file):
                data, offset = self._allocate(file, sum(sizes[name] for name in pack)), 0
            for name in pack:
                tables[name] = _table(name, wanted[name], file_name, offset, data)
                offset += sizes[name]
        return tables

    @contextmanager
    def journal(self) -> Iterator[Journal]:
        """If the block fails, the files that it made are removed."""
        before = self._files()
        try:
            with self._new_file() as (name, file):
                yield Journal(name, file)
        except BaseException:
            self._remove(self._files() - before)
            raise

    def remember(self, version: Version, journal: Journal) -> None:
        if not self._folder:
            return
        places = {name: (table.file, table.offset) for name, table in version.tables.items()}
        head = self._uri, self._patterns, version.checkpoint, version.nonce
        record = _Record(*head, places, version.shards, journal.name, journal.entries)
        draft = self._folder / f"{_RECORD}.draft"
        draft.write_bytes(records.encode(_RECORD, record))
        draft.replace(self._folder / _RECORD)
        self._remove(self._files() - {journal.name, *(file for file, _ in places.values())})

    def recall(self) -> tuple[Version | None, bool]:
        """The tables that an earlier server left whole, and whether they are all that we serve."""
        if not self._folder:
            return None, False
        record = None
        with suppress(DeltaDeckError):
            record = records.fetch(FolderStore(str(self._folder)), _RECORD, _Record)
        if record is None or record.uri != self._uri:
            self._remove(self._files())
            return None, False
        version = Version(record.checkpoint, record.nonce, {}, {}, {})
        whole, mapped = record.patterns == self._patterns, {}
        for file in self._files():
            with (self._folder / file).open("r+b") as opened:
                mapped[file] = _map(opened)
        for name, (file, offset) in record.places.items():
            if not selection.matches(name, self._patterns):
                continue
            shards = record.shards[name]
            with suppress(LookupError, ValueError):  # A file is missing, or cut short.
                table = _table(name, shards, file, offset, mapped[file])
                if entry := record.entries.get(name):
                    patch = _patch(mapped[record.journal], *entry, table.matrix.shape[1])
                    patch.lay_on(table.matrix)
                if digests.agrees(table.matrix, shards):
                    version.tables[name], version.shards[name] = table, shards
            if name not in version.tables:
                log.warning("the local copy of %s is damaged; reading it from the store", name)
                whole = False
        return version, whole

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

    @staticmethod
    def _allocate(file: BinaryIO, size: int) -> NDArray[np.uint8]:
        if size:  # Up front, so that a full disk is an error and not SIGBUS.
            os.posix_fallocate(file.fileno(), 0, size)
        return _map(file)

    def _files(self) -> set[str]:
        paths = self._folder.iterdir() if self._folder else ()
        return {path.name for path in paths if _FILE.fullmatch(path.name)}

    def _remove(self, files: set[str]) -> None:
        for file in files:
            Path(self._folder or "", file).unlink(missing_ok=True)
