"""The one small interface between DeltaDeck and whatever holds its bytes."""

from collections.abc import Collection, Iterator, Sequence
from typing import Protocol

from deltadeck.errors import Damaged, StoreError

Bytes = bytes | memoryview
FOLDERS = ("catalog", "objects", "merges")
TIMEOUT = 120.0
"""For how many seconds a request is repeated while the store throttles it, by default."""


class Full(StoreError):
    """A write failed for lack of room, so deleting garbage may let it succeed."""


class _DamagedObject(Damaged):
    def __reduce__(self) -> tuple[object, ...]:
        return Damaged, self.args


class Missing(_DamagedObject):
    """An object is not there. That is damage, unless a merge has replaced it meanwhile."""

    def __init__(self, uri: str, key: str) -> None:
        super().__init__(f"{uri}/{key} is missing")


class CutShort(_DamagedObject):
    """An object ends before the bytes that were asked for."""

    def __init__(self, uri: str, key: str) -> None:
        super().__init__(f"{uri}/{key} is cut short")


class TooLarge(_DamagedObject):
    """An object is larger than any that DeltaDeck writes under such a key."""

    def __init__(self, uri: str, key: str, size: int, limit: int) -> None:
        super().__init__(f"{uri}/{key} has {size:,} bytes; the limit is {limit:,}")


class Readable(Protocol):
    """As much of a store as reading rows takes."""

    uri: str
    readers: int
    """How many reads at once keep this kind of store busy."""

    def read(self, key: str, offset: int, into: Sequence[memoryview]) -> None:
        """Fill the buffers, in order, with the bytes from `offset` on."""

    def map(self, key: str) -> memoryview | None:
        """Map a whole object read-only, or return None if this store has to be `read`.

        The mapping ends with the last view of it, and outlives the object's deletion.
        """
        return None


class Store(Readable, Protocol):
    """Objects under keys of the form `folder/name`. Failures are raised as `StoreError`."""

    def for_one_pass(self) -> "Store":
        """The same store, for a reader of many bytes that are not worth keeping in any cache."""
        return self

    def prepare(self) -> None:
        """Make the place ready for writing. Nothing else creates it."""

    def put(self, key: str, data: Bytes) -> None:
        """Write an object: whole or not at all, and durable on return. `data` is not copied."""

    def create(self, key: str, data: bytes) -> bool:
        """Write as `put` does, but never overwrite. Return False if the key holds other data."""

    def get(self, key: str, limit: int) -> bytes:
        """Return a whole object. One of more than `limit` bytes is damaged."""

    def exists(self, key: str) -> bool: ...

    def entries(self, folder: str) -> Iterator[tuple[str, int]]:
        """Stream the key and size of each object directly in a folder, in no set order.

        The caller may delete objects meanwhile.
        """

    def list(self, folder: str) -> set[str]:
        """Return the keys directly in a folder."""
        return {key for key, _ in self.entries(folder)}

    def delete(self, keys: Collection[str]) -> None:
        """Remove objects. One that is already gone is no error."""
