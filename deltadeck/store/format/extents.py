"""The bytes of a data object: extents, each padded to 8 bytes and ended by its checksum.

A dense chunk is one extent of rows. A sparse chunk is an extent of rows and one of their ids.
Checksums live in the object and not in the commit, so that the sidecar can compute them off the
training path and still remember nothing.
"""

from collections.abc import Iterator

import xxhash

from deltadeck.store.backends.interface import Bytes
from deltadeck.store.format.geometry import ID_BYTES


def extent_size(payload: int) -> int:
    return payload + -payload % 8 + 8


def chunk_size(count: int, width: int, sparse: bool) -> int:
    return extent_size(count * width) + (extent_size(count * ID_BYTES) if sparse else 0)


def ids_offset(count: int, width: int) -> int:
    """Where a sparse chunk's ids begin, counted from the start of the chunk."""
    return extent_size(count * width)


def trailer(key: str, offset: int, payload: Bytes) -> bytes:
    """What follows a payload. It depends on the place too, so a misplaced object fails."""
    seed = xxhash.xxh3_64_intdigest(key.encode(), offset)
    checksum = xxhash.xxh3_64_intdigest(payload, seed)
    return bytes(-len(payload) % 8) + checksum.to_bytes(8, "little")


def seal(key: str, data: memoryview, offset: int, count: int, width: int, sparse: bool) -> None:
    """Write the trailers of a chunk whose rows and ids are in place."""
    for place, content in _trailers(key, data, offset, count, width, sparse):
        data[place] = content


def is_sealed(
    key: str, data: memoryview, offset: int, count: int, width: int, sparse: bool
) -> bool:
    trailers = _trailers(key, data, offset, count, width, sparse)
    return all(data[place] == content for place, content in trailers)


def _trailers(
    key: str, data: memoryview, offset: int, count: int, width: int, sparse: bool
) -> Iterator[tuple[slice, bytes]]:
    for size in (count * width, count * ID_BYTES)[: 1 + sparse]:
        end = offset + extent_size(size)
        yield slice(offset + size, end), trailer(key, offset, data[offset : offset + size])
        offset = end
