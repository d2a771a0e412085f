"""The metadata that is stored, and its framing. `docs/format.md` specifies both."""

import struct
from typing import Annotated, TypeVar

import msgspec
import xxhash

from deltadeck.errors import Damaged, StoreError
from deltadeck.store.backends.interface import Store
from deltadeck.store.format import extents, keys
from deltadeck.store.format.geometry import Box
from deltadeck.store.format.keys import Point
from deltadeck.store.format.policy import Retention

FORMAT_VERSION = 1
MAX_RECORD_BYTES = 1 << 30
_MAGIC = b"DDCK"
_HEADER = struct.Struct("<4sIQ")

Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
Time = Annotated[float, msgspec.Meta(ge=0, le=1e11)]
Record = TypeVar("Record", bound=msgspec.Struct)


class Chunk(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """`count` of a shard's rows from `start` to `stop`: a whole block, or some rows of a range."""

    object: str
    offset: Count
    start: Count
    stop: Count
    count: Count
    sparse: bool

    def size(self, width: int) -> int:
        return extents.chunk_size(self.count, width, self.sparse)


class Shard(msgspec.Struct, frozen=True, array_like=True):
    """One rank's box of a table. Its rows are its chunks, each laid over those before it."""

    name: str
    dtype: str
    shape: tuple[Count, ...]
    box: Box
    digest: int
    chunks: list[Chunk]
    extends: bool = False
    """In a commit: the chunks go on top of this shard's in the rank's previous checkpoint."""
    copy_of: tuple[Count, str] | None = None
    """The rank and table whose equal box holds these rows: for tied and replicated tensors."""


class RankState(msgspec.Struct, frozen=True):
    tree: bytes
    """All of the state but the tables' rows, as `nodes` encodes it."""
    shards: list[Shard]


class Commit(msgspec.Struct, frozen=True):
    """One rank's part of a checkpoint."""

    step: Count
    time: Time
    keep: bool
    written: Count
    state: RankState
    metrics: dict[str, float] = {}


class Manifest(msgspec.Struct, frozen=True):
    """A whole checkpoint, with no need of earlier commits."""

    ranks: list[RankState]


class Timeline(msgspec.Struct, frozen=True):
    """The claim of one group of ranks to write the store."""

    nonce: str
    ranks: Annotated[int, msgspec.Meta(ge=1, lt=1_000_000)]
    ancestors: list[Point]
    """Where each earlier timeline of this lineage was forked, oldest first."""
    pins: list[str] = []
    """The objects that its first commits may refer to."""
    rollbacks: list[tuple[str, int]] = []
    """The workloads and steps of the rollbacks that this lineage has made."""
    retention: Retention | None = None

    @property
    def first_seq(self) -> int:
        return self.ancestors[-1].seq + 1 if self.ancestors else 1

    def descends_from(self, point: Point) -> bool:
        return any(point.timeline == fork.timeline and point <= fork for fork in self.ancestors)


class Checkpoint(msgspec.Struct, frozen=True):
    """A line of the catalog."""

    point: Point
    step: Count
    time: Time
    keep: bool
    written: Count
    """Bytes of rows and ids that the trainers wrote for it."""
    size: Count
    """Bytes of the whole state."""
    manifest: str | None = None
    abandoned: Time | None = None
    """When a merge first saw that a rollback had left it behind."""


class Ledger(msgspec.Struct, frozen=True):
    """What merges have settled. A merge takes effect by creating the next version."""

    frontier: Point = Point(0, 0)
    """Up to here the commits no longer count: `checkpoints` names all that is listed."""
    checkpoints: list[Checkpoint] = []
    retention: Retention = Retention()
    nans: dict[str, tuple[Point, Point]] = {}
    """For each table that has held a NaN in this lineage: the checkpoint before, and that one."""
    garbage: dict[str, Time] = {}
    """Objects that nothing needs, and since when."""


def encode(key: str, record: msgspec.Struct) -> bytes:
    body = msgspec.msgpack.encode(record)
    if _HEADER.size + len(body) > MAX_RECORD_BYTES:
        raise StoreError(f"{key} would have {len(body):,} bytes; the limit is {MAX_RECORD_BYTES:,}")
    return _HEADER.pack(_MAGIC, FORMAT_VERSION, _checksum(key, FORMAT_VERSION, body)) + body


def fetch(store: Store, key: str, kind: type[Record]) -> Record:
    data, name = store.get(key, MAX_RECORD_BYTES), f"{store.uri}/{key}"
    if len(data) < _HEADER.size:
        raise Damaged(f"{name} is cut short")
    magic, version, checksum = _HEADER.unpack_from(data)
    body = data[_HEADER.size :]
    if magic != _MAGIC or checksum != _checksum(key, version, body):
        raise Damaged(f"{name} fails its checksum")
    if version != FORMAT_VERSION:
        raise StoreError(
            f"{name} is of format version {version}, but this release reads version"
            f" {FORMAT_VERSION}; upgrade deltadeck"
        )
    try:
        return msgspec.msgpack.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Damaged(f"{name} is not a valid {kind.__name__.lower()}: {error}") from error


def stamp_of(data: bytes) -> bytes:
    """A record's header, whose checksum tells it from any other."""
    return data[: _HEADER.size]


def fetch_stamp(store: Store, key: str) -> bytes:
    header = bytearray(_HEADER.size)
    store.read(key, 0, [memoryview(header)])
    return bytes(header)


def publish(store: Store, key: str, data: bytes) -> bool:
    """Create a catalog record and then its witness. False if another writer came first."""
    created = store.create(key, data)
    if created:
        store.put(key + keys.SEEN, b"")
    return created


def _checksum(key: str, version: int, body: bytes) -> int:
    return xxhash.xxh3_64_intdigest(body, xxhash.xxh3_64_intdigest(key.encode(), version))
