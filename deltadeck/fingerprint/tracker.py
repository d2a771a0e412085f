"""What is remembered of a shard between checkpoints, and the interface of a device's kernels."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from deltadeck.store.format.geometry import Box, Cut, cut_chunks


@dataclass(eq=False)
class RowFingerprints:
    """A row that is not dirty has, in the store or on its way there, the content of its print."""

    box: Box
    fingerprints: Any
    """A 64-bit fingerprint for each row, on the shard's device."""
    dirty: Any
    """A flag for each row, on the shard's device."""
    counts: NDArray[np.int64]
    """The number of dirty rows in each block."""
    digest: int = 0
    changed: int = 0
    """How many rows the last scan found changed."""
    fixed: tuple[int, ...] = ()
    """What the engine tells its kernel of this shard each time."""

    def mark_all(self, dirty: bool) -> None:
        self.dirty[:] = dirty
        self.counts[:] = self.box.block_rows * dirty
        if dirty and self.box.blocks:
            self.counts[-1] -= self.box.blocks * self.box.block_rows - self.box.rows

    def cuts(self) -> Iterator[Cut]:
        """The chunks that would hold the dirty rows."""
        return cut_chunks(self.box, enumerate(self.counts.tolist()))

    def clear(self, cut: Cut) -> None:
        """Note that the engine has taken these rows."""
        block_rows = self.box.block_rows
        self.counts[cut.start // block_rows : -(-cut.stop // block_rows)] = 0


class Rows(msgspec.Struct, gc=False):
    """A shard as it is now."""

    tracker: RowFingerprints
    matrix: Any
    """Its bytes, as rows by width: a `Span` for the CPU engine, else a tensor."""
    only: Any = None
    """If given, a scan reads only the rows whose flag is set here."""


class Copy(msgspec.Struct, gc=False):
    """A chunk to take out of a shard, and the offsets in the arena for its rows and ids."""

    rows: Rows
    cut: Cut
    rows_out: int
    ids_out: int


class Engine(Protocol):
    """Finds and takes the dirty rows of the shards on one device."""

    def track(self, box: Box) -> RowFingerprints:
        """A tracker that has seen nothing: its prints are zero, and no row is dirty."""

    def scan(self, shards: Sequence[Rows]) -> None:
        """Bring prints, flags, counts and digests up to date."""

    def gather(
        self, copies: Sequence[Copy], arena: NDArray[np.uint8], rehash: bool
    ) -> Callable[[], None] | None:
        """Take rows; the shards may be written as soon as this returns.

        With `rehash` their prints are refreshed too, as they must be when no scan came just
        before. If a function is returned, the arena holds the rows once it has been called.
        """
