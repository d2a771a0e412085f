"""What is remembered of a shard between checkpoints, and the interface of a device's kernels."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from deltadeck.store.format.geometry import Box, Cut, cut_chunks

GROUP_BYTES = 64
"""The rows of a flat tensor share one fingerprint for this many bytes."""


@dataclass(eq=False)
class RowFingerprints:
    """The fingerprint of a row that is not dirty is that of its stored or staged content."""

    box: Box
    fingerprints: Any
    """A 64-bit word for each row or group, laid out by the engine."""
    dirty: Any
    """A flag for each row or group, laid out by the engine."""
    counts: NDArray[np.int64]
    """The number of dirty rows in each block."""
    digest: int = 0
    """The digest of the content that the fingerprints describe."""
    changed: int = 0
    """How many rows the last scan found changed."""
    strays: int = 0
    """How many of those were neither dirty already nor flagged in that scan's `only`."""
    group: int = 1
    """How many rows share a fingerprint. A group's fingerprint is its rows' share of the digest."""
    fixed: tuple[int, ...] = ()
    """What the engine tells its kernel of this shard each time."""
    spans: Any = None
    """Coarser hashes of a flat tensor, if the engine keeps any to skip unchanged groups."""

    def count_all(self, dirty: bool) -> None:
        """Set the counts as if every row were dirty, or none."""
        self.counts[:] = self.box.block_rows * dirty
        if dirty and self.box.blocks:
            self.counts[-1] -= self.box.blocks * self.box.block_rows - self.box.rows

    def cuts(self) -> Iterator[Cut]:
        """The chunks that would hold the dirty rows."""
        return cut_chunks(self.box, enumerate(self.counts.tolist()))

    def clear(self, cut: Cut) -> None:
        """Take a chunk's rows off the counts."""
        if len(self.counts) == 1:
            self.counts[0] = 0
        else:
            block_rows = self.box.block_rows
            self.counts[cut.start // block_rows : -(-cut.stop // block_rows)] = 0


class Rows(msgspec.Struct, gc=False):
    """A shard as it is now, and which of its rows a scan reads."""

    tracker: RowFingerprints
    matrix: Any
    """Its bytes, as rows by width: a `Span`."""
    only: Any = None
    """If given, a scan reads only the rows whose flag is set here, and those of `sample`."""
    sample: tuple[int, int] | None = None
    """A first row and a stride."""
    deferred: bool = False
    """Lets a scan mark rows dirty without reading them, since a gather will hash them anyway."""


class Copy(msgspec.Struct, gc=False):
    """A chunk to take out of a shard, and the offsets in the arena for its rows and ids."""

    rows: Rows
    cut: Cut
    rows_out: int
    ids_out: int
    part: int = 0
    """Numbers the data object that the chunk belongs to."""


class Engine(Protocol):
    """Finds and takes the dirty rows of the shards on one device."""

    def track(self, box: Box, group: int = 1, matrix: Any = None) -> RowFingerprints:
        """A tracker that has seen nothing: its fingerprints are zero, and no row is dirty."""

    def resize(self, tracker: RowFingerprints, box: Box, matrix: Any = None) -> RowFingerprints:
        """A tracker for a shard that has grown, shrunk or moved in its table.

        The rows that the shard had before keep their fingerprints and flags. New rows are dirty.
        """

    def mark_all(self, tracker: RowFingerprints, dirty: bool) -> None:
        """Make every row dirty, or every row clean."""

    def scan(self, shards: Sequence[Rows]) -> None:
        """Bring fingerprints, flags, counts and digests up to date."""

    def gather(self, copies: Sequence[Copy], arena: NDArray[np.uint8]) -> Callable[[], None] | None:
        """Copy rows out and clear their flags. The shards may be written as soon as this returns.

        Fingerprints and digests then describe the copied bytes, even if another process wrote to
        the shard meanwhile. If a function is returned, the arena holds the rows once it has been
        called.
        """
