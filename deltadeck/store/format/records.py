"""The framing of all stored metadata, and a checkpoint as a rank describes it.

`docs/format.md` specifies what is stored.
"""

import struct
import zlib
from typing import Annotated

import msgspec
import xxhash

from deltadeck.errors import Damaged, StoreError
from deltadeck.store.backends.interface import Store
from deltadeck.store.format import extents
from deltadeck.store.format.geometry import Box
from deltadeck.store.format.keys import Point

FORMAT_VERSION = 2
MAX_RECORD_BYTES = 1 << 30
MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_PLAIN, _COMPRESSED = b"DDCK", b"DDCZ"
_HEADER = struct.Struct("<4sIQ")

Ranks = Annotated[int, msgspec.Meta(ge=1, lt=1_000_000)]
Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
Time = Annotated[float, msgspec.Meta(ge=0, le=1e11)]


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
    written: dict[int, int] = {}
    """For each shard that changed, by its number: the bytes of rows that this checkpoint wrote."""


class Commit(msgspec.Struct, frozen=True):
    """One rank's part of a checkpoint, as a trainer hands it to its sidecar."""

    step: Count
    time: Time
    keep: bool
    written: Count
    state: RankState
    metrics: dict[str, float] = {}


class Checkpoint(msgspec.Struct, frozen=True, array_like=True):
    """A line of the catalog. A rank's state is its index in `base`, under a chain of commits."""

    point: Point
    step: Count
    time: Time
    keep: bool
    written: Count
    """Bytes that the trainers stored for it."""
    size: Count
    """Bytes of the whole state."""
    deltas: Count = 0
    """Bytes of sparse chunks that it adds to the one before or, once merged, holds in all."""
    metrics: dict[str, float] = {}
    ranks: Ranks = 1
    base: str | None = None
    first: Count = 1
    """The sequence number of the chain's first commit. The last is that of `point`."""
    format: int = FORMAT_VERSION
    """The format of the chain's commits."""
    abandoned: Time | None = None
    """When a merge first saw that a rollback had left it behind."""


def encode(key: str, record: object, compress: bool = False) -> bytes:
    body = msgspec.msgpack.encode(record)
    if _HEADER.size + len(body) > MAX_RECORD_BYTES:
        raise StoreError(f"{key} would have {len(body):,} bytes; the limit is {MAX_RECORD_BYTES:,}")
    magic, body = (_COMPRESSED, zlib.compress(body, 1)) if compress else (_PLAIN, body)
    return _HEADER.pack(magic, FORMAT_VERSION, _checksum(key, FORMAT_VERSION, body)) + body


def save(store: Store, key: str, record: msgspec.Struct) -> int:
    """Store a record compressed, and return how many bytes that took."""
    data = encode(key, record, compress=True)
    store.put(key, data)
    return len(data)


def fetch[Record: msgspec.Struct](
    store: Store, key: str, kind: type[Record], version: int = FORMAT_VERSION
) -> Record:
    return decode(store.uri, key, store.get(key, MAX_RECORD_BYTES), kind, version)


def decode[Record: msgspec.Struct](
    uri: str, key: str, data: bytes, kind: type[Record], version: int = FORMAT_VERSION
) -> Record:
    found, body = unpack(uri, key, data)
    if found != version:
        raise Damaged(f"{uri}/{key} is of format version {found}, where {version} belongs")
    try:
        return msgspec.msgpack.decode(body, type=kind)
    except MALFORMED as error:
        raise Damaged(f"{uri}/{key} is not a valid {kind.__name__.lower()}: {error}") from error


def unpack(uri: str, key: str, data: bytes) -> tuple[int, bytes]:
    """Check a record's framing. Returns its format version, and its body in MessagePack."""
    name = f"{uri}/{key}"
    if len(data) < _HEADER.size:
        raise Damaged(f"{name} is cut short")
    magic, version, checksum = _HEADER.unpack_from(data)
    body = data[_HEADER.size :]
    if magic not in (_PLAIN, _COMPRESSED) or checksum != _checksum(key, version, body):
        raise Damaged(f"{name} fails its checksum")
    if version > FORMAT_VERSION:
        raise StoreError(
            f"{name} is of format version {version}, but this release reads up to version"
            f" {FORMAT_VERSION}; upgrade deltadeck"
        )
    try:
        inflate = zlib.decompressobj().decompress
        return version, inflate(body, MAX_RECORD_BYTES) if magic == _COMPRESSED else body
    except zlib.error as error:
        raise Damaged(f"{name} cannot be decompressed: {error}") from error


def stamp_of(data: bytes) -> bytes:
    """A record's header, whose checksum tells it from any other."""
    return data[: _HEADER.size]


def fetch_stamp(store: Store, key: str) -> bytes:
    header = bytearray(_HEADER.size)
    store.read(key, 0, [memoryview(header)])
    return bytes(header)


def _checksum(key: str, version: int, body: bytes) -> int:
    return xxhash.xxh3_64_intdigest(body, xxhash.xxh3_64_intdigest(key.encode(), version))
