"""How the host describes shards to the kernels.

A descriptor is a line of int64 fields, so one compiled kernel and one launch serve every tensor. A
unit is what has one fingerprint and one flag: a row, or a group of rows of a flat tensor.

Kernels import these constants by name, which makes their values part of Triton's cache key.
"""

from typing import NamedTuple

import triton.language as tl

from deltadeck.fingerprint.hash import PAIR_BYTES
from deltadeck.store.format.geometry import BLOCK_BYTES

# A shard's descriptor: what is fixed while it is tracked, then where its rows are now.
ROW, ROWS, COLUMN, WIDTH, GROUP, BLOCK_ROWS, FINGERPRINTS, DIRTY = map(tl.constexpr, range(8))
DATA, STRIDE = map(tl.constexpr, range(8, 10))
# What a scan adds: the flags that choose rows, the sample beside them, and whether to count anew.
ONLY, SAMPLE_FIRST, SAMPLE_STRIDE, RECOUNT = map(tl.constexpr, range(10, 14))
# What a gather adds in their place: its chunk, and the addresses for the chunk's rows and ids.
START, STOP, COUNT, ROWS_OUT, IDS_OUT = map(tl.constexpr, range(10, 15))
# For both: the number of its layout, the units that a program takes, and its place in the totals.
LAYOUT, SPAN, TOTALS = map(tl.constexpr, range(15, 18))
FIELDS = tl.constexpr(18)


class Layout(NamedTuple):
    """How threads are spread over a shard. Each layout is one branch of the compiled kernel."""

    grouped: bool
    widths: range
    load_bytes: int
    """The size of one load, to which the rows' addresses and width must be aligned."""
    lanes: int
    """How many threads share a unit. Each reads one 16-byte pair, or one row of a group."""
    depth: int
    """How many of those reads a thread has in flight."""

    @property
    def loads(self) -> int:
        """How many loads one read takes."""
        return min(self.widths[-1], PAIR_BYTES) // self.load_bytes


_ANY = BLOCK_BYTES + 1
LAYOUTS = (
    Layout(False, range(16 << 10, _ANY), 16, 128, 4),
    Layout(False, range(512, _ANY), 16, 8, 4),
    Layout(False, range(256, _ANY), 16, 4, 4),
    Layout(False, range(16, _ANY), 16, 2, 2),
    Layout(False, range(128, _ANY), 4, 8, 1),
    Layout(False, range(_ANY), 4, 1, 1),
    Layout(False, range(_ANY), 1, 4, 1),
    Layout(True, range(4, 5), 4, 4, 4),
    Layout(True, range(2, 3), 2, 8, 4),
    Layout(True, range(_ANY), 4, 4, 1),
    Layout(True, range(1, 2), 1, 16, 1),
)
"""A shard gets the first that suits it."""

# The layouts' fields as kernels can read them: each is indexed by a layout's number.
GROUPED_OF, LANES_OF, DEPTH_OF, LOAD_BYTES_OF, LOADS_OF = (
    tl.constexpr(tuple(tl.constexpr(getattr(layout, field)) for layout in LAYOUTS))
    for field in ("grouped", "lanes", "depth", "load_bytes", "loads")
)
LAYOUT_COUNT = tl.constexpr(len(LAYOUTS))
