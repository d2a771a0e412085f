"""One rank's copy on disk: its objects, the record that lists them, and its bound in bytes.

A trainer reads and fills it while it restores, and its sidecar keeps it at all other times. Files
are removed, and the record is replaced, only under a lock that a restore holds throughout.
"""

import os
import shutil
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import NamedTuple

import msgspec
import tenacity
import xxhash

from deltadeck import settings
from deltadeck.errors import DeltaDeckError
from deltadeck.mirror.folder import RECORD, LocalFolder
from deltadeck.mirror.node.contents import Held
from deltadeck.store.backends import files
from deltadeck.store.backends.interface import Bytes, Full
from deltadeck.store.format import keys, layers, records
from deltadeck.store.format.records import Shard
from deltadeck.units import parse_size

TROUBLE = OSError, DeltaDeckError
"""What may go wrong with a copy, none of which may reach training."""
Extents = dict[str, dict[int, int]]
"""By object, the offset and the size of some chunks."""

_PREFIX = "deltadeck-copy-"
_IN_USE, _CHANGING = "in-use", "changing"
_FREE_SHARE = 0.1
"""This much of the disk stays free: the store may be on it, and below that a kubelet evicts."""
_SIZE_SHARE = 0.9
"""The share of a given size that objects may take. The rest is for records and rounding."""
_HOLE_BYTES = 64 << 10


class Place(NamedTuple):
    """Where copies are kept."""

    folder: Path
    size: int | None
    """The most that one sidecar's copies take together."""
    shared: bool
    """Whether it is a pod's volume, whose containers may run as different users."""

    @classmethod
    def of(cls, folder: str | os.PathLike[str], shared: bool) -> "Place":
        text = os.environ.get(settings.CACHE_SIZE)
        size = parse_size(text, settings.CACHE_SIZE) if text else None
        return cls(Path(folder).expanduser().absolute(), size, shared)


class _Record(msgspec.Struct):
    held: list[Held]


def extents_of(shards: Iterable[Shard]) -> Extents:
    found: Extents = defaultdict(dict)
    for shard in shards:
        width = shard.box.width
        for chunk in shard.chunks:
            found[chunk.object][chunk.offset] = chunk.size(width)
    return found


def copies_of(place: Place, uri: str) -> list["NodeCopy"]:
    """The copies that all of a run's ranks have in a place."""
    return [NodeCopy(place, path) for path in sorted(place.folder.glob(f"{_run_prefix(uri)}*"))]


def remove_unused(place: Place) -> None:
    """Remove every copy that no trainer uses: those of earlier runs, and of ranks that moved."""
    for path in place.folder.glob(f"{_PREFIX}*"):
        with suppress(OSError), LocalFolder(path).lock(_IN_USE):
            shutil.rmtree(path)


def _run_prefix(uri: str) -> str:
    return f"{_PREFIX}{xxhash.xxh3_64_hexdigest(os.fsencode(uri))}-"


class NodeCopy(LocalFolder):
    def __init__(self, place: Place, path: Path, lanes: int = 1) -> None:
        self._mode = 0o700
        with suppress(OSError):  # Whoever may use a pod's volume may use the copy in it.
            self._mode = place.folder.stat().st_mode & 0o2777 if place.shared else self._mode
        super().__init__(path, self._mode & 0o666)
        self._place = place
        self._limit = None if place.size is None else int(place.size * _SIZE_SHARE) // lanes
        self._counting = threading.Lock()
        self._stamp: bytes | None = None
        self._held: list[Held] = []
        self._ends: dict[str, int] = {}
        self.used = 0
        """The bytes that its objects take on disk."""

    @classmethod
    def of(cls, place: Place, uri: str, rank: int, lanes: int) -> "NodeCopy":
        return cls(place, place.folder / f"{_run_prefix(uri)}{rank}", lanes)

    def prepare(self) -> None:
        self._place.folder.mkdir(0o700, parents=True, exist_ok=True)
        for folder in (self.path, self.path / keys.OBJECTS):
            with suppress(FileExistsError):
                folder.mkdir(0o700)
                folder.chmod(self._mode)
        self._check_owner()

    def claim(self) -> FileIO:
        """Keep `remove_unused` away from this copy, until the file returned is closed."""
        self.prepare()
        return self._wait_for(_IN_USE, shared=True, seconds=5)

    def locked(self, shared: bool, seconds: float) -> FileIO:
        """Take the lock of a restore or, if not `shared`, that of the sidecar."""
        self._check_owner()
        return self._wait_for(_CHANGING, shared, seconds)

    def load(self) -> list[Held]:
        """The shards of the record, less those whose files are missing or cut short."""
        if self.changed():
            self._stamp, self._held = self._read_stamp(), []
            with suppress(DeltaDeckError):
                self._held = records.fetch(self, RECORD, _Record).held
            self._note_ends(extents_of(held.shard for held in self._held))
        sizes = {key: status.st_size for key, status in self._measure().items()}
        if lost := {key for key, end in self._ends.items() if sizes.get(key, 0) < end}:
            self._held = [h for h in self._held if not lost & layers.objects_in([h.shard])]
        return self._held

    def changed(self) -> bool:
        """Whether another process has replaced the record since this one read or wrote it."""
        return self._read_stamp() != self._stamp

    def publish(self, held: list[Held]) -> None:
        """Replace the record, and free the room of all that it does not list."""
        live = extents_of(own.shard for own in held)
        for key, status in self._measure().items():
            if key not in live:
                self.delete([key])
            elif status.st_blocks * 512 > sum(live[key].values()) + 2 * _HOLE_BYTES:
                self._free_between(key, live[key], status.st_size)
        data = records.encode(RECORD, _Record(held))
        super().put(RECORD, data)
        self._stamp, self._held = records.stamp_of(data), held
        self._note_ends(live)
        self._measure()

    def capacity(self) -> int:
        """How many bytes the objects may take now."""
        disk = shutil.disk_usage(self.path)
        most = max(self.used + disk.free - int(disk.total * _FREE_SHARE), 0)
        return most if self._limit is None else min(most, self._limit)

    def room(self) -> int:
        return self.capacity() - self.used

    def put(self, key: str, data: Bytes) -> None:
        self.write(key, 0, [memoryview(data)])

    def write(self, key: str, offset: int, buffers: Sequence[memoryview]) -> None:
        """Store some bytes of an object, at their place in it."""
        size = sum(map(len, buffers))
        with self._counting:
            if size > self.room():
                raise Full(f"{self._place.folder} has no room for more")
            self.used += size
        with self._errors("write", key), self.open_for_writing(key) as file:
            file.seek(offset)
            for buffer in buffers:
                files.write_buffered(file, buffer)

    def _read_stamp(self) -> bytes | None:
        with suppress(DeltaDeckError):
            return records.fetch_stamp(self, RECORD)
        return None

    def _note_ends(self, extents: Extents) -> None:
        self._ends = {key: max(own) + own[max(own)] for key, own in extents.items()}

    def _measure(self) -> dict[str, os.stat_result]:
        found = {}
        for file in self._files(keys.OBJECTS):
            with suppress(FileNotFoundError):
                found[f"{keys.OBJECTS}/{file.name}"] = file.stat(follow_symlinks=False)
        self.used = sum(status.st_blocks * 512 for status in found.values())
        return found

    def _free_between(self, key: str, live: dict[int, int], size: int) -> None:
        with self.open_for_writing(key) as file:
            end = 0
            for offset, length in (*sorted(live.items()), (size, 0)):
                if offset - end >= _HOLE_BYTES:
                    files.punch_hole(file, end, offset - end)
                end = offset + length

    def _wait_for(self, name: str, shared: bool, seconds: float) -> FileIO:
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(BlockingIOError),
            wait=tenacity.wait_fixed(0.005),
            stop=tenacity.stop_after_delay(seconds),
            reraise=True,
        )(self.lock, name, shared)

    def _check_owner(self) -> None:
        """In a folder such as /tmp, another user could have made it, and would get the model."""
        if not self._place.shared and self.path.lstat().st_uid != os.geteuid():
            raise PermissionError(f"{self.path} is another user's")
