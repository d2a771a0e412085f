"""The one small interface between DeltaDeck and whatever holds its bytes."""

from collections.abc import Collection, Iterator, Sequence
from typing import Protocol

from deltadeck.errors import Damaged

Bytes = bytes | memoryview
FOLDERS = ("catalog", "objects", "merges")
TIMEOUT = 120.0
"""For how many seconds a request is repeated while the store throttles it, by default."""


class Missing(Damaged):
    """An object is not there. That is damage, unless a merge has replaced it meanwhile."""

    def __init__(self, uri: str, key: str) -> None:
        super().__init__(f"{uri}/{key} is missing")

    def __reduce__(self) -> tuple[object, ...]:
        return Damaged, self.args


class Store(Protocol):
    """Objects under keys of the form `folder/name`. Failures are raised as `StoreError`."""

    uri: str
    readers: int
    """How many reads at once keep this kind of store busy."""

    def prepare(self) -> None:
        """Make the place ready for writing. Nothing else creates it."""

    def put(self, key: str, data: Bytes) -> None:
        """Write an object: whole or not at all, and durable on return."""

    def create(self, key: str, data: bytes) -> bool:
        """As `put`, but never overwrites. False if the key holds something else."""

    def get(self, key: str, limit: int) -> bytes:
        """A whole object. One of more than `limit` bytes is damaged."""

    def read(self, key: str, offset: int, into: Sequence[memoryview]) -> None:
        """Fill the buffers, in order, with the bytes from `offset` on."""

    def map(self, key: str) -> memoryview | None:
        """Map a whole object read-only, or return None if this store has to be `read`.

        The mapping ends with the last view of it, and outlives the object's deletion.
        """
        return None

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
