"""A shard's chunks as a stack: laying commits on it, and checking that it makes sense."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import groupby

from msgspec.structs import astuple, replace

from deltadeck.errors import Damaged
from deltadeck.store.format import keys
from deltadeck.store.format.geometry import BLOCK_BYTES, DTYPES, RANGE_BLOCKS, Box, whole_box
from deltadeck.store.format.keys import Point
from deltadeck.store.format.records import Chunk, Shard


def blocks(box: Box, chunk: Chunk) -> range:
    """The blocks that a chunk spans, less those that the shard has lost by shrinking."""
    rows, block_rows = box.rows, box.block_rows
    if chunk.start >= rows:
        return range(0)
    return range(chunk.start // block_rows, (min(chunk.stop, rows) - 1) // block_rows + 1)


def visible(box: Box, chunks: list[Chunk]) -> list[Chunk]:
    """The chunks, less those that later whole blocks hide."""
    covered: set[int] = set()
    kept, rows, block_rows = [], box.rows, box.block_rows
    for chunk in reversed(chunks):
        if chunk.start >= rows:
            continue
        first = chunk.start // block_rows
        if not chunk.sparse:
            if first not in covered:
                covered.add(first)
                kept.append(chunk)
        elif first not in covered or not covered.issuperset(blocks(box, chunk)):
            kept.append(chunk)
    return kept[::-1]


def places(names: Iterable[str]) -> list[tuple[str, int]]:
    """Each shard's name and its position among those of that name, which outlast a resize."""
    counts: dict[str, int] = {}
    found = []
    for name in names:
        position = counts[name] = counts.get(name, -1) + 1
        found.append((name, position))
    return found


def lay_on(old: Shard | None, shard: Shard, source: str) -> Shard:
    """A shard with all its chunks, from a commit's and the same shard in the checkpoint before."""
    box = shard.box
    if not shard.extends:
        old = None
    elif old is None or old.copy_of or (old.dtype, old.box.width) != (shard.dtype, box.width):
        raise Damaged(f"{source} adds to {shard.name}, which the checkpoint before lacks")
    below = old.chunks if old else []
    _check(shard, below[-1:], source)
    chunks = below + shard.chunks
    resized = old is None or old.box.rows != box.rows
    if (old and resized) or not all(chunk.sparse for chunk in shard.chunks):
        chunks = visible(box, chunks)
    if resized and not shard.copy_of and sum(not c.sparse for c in chunks) != box.blocks:
        raise Damaged(f"{source} lacks some rows of {shard.name}")
    return replace(shard, chunks=chunks, extends=False)


def _check(shard: Shard, below: list[Chunk], source: str) -> None:
    """Checksums catch accidents. This keeps a crafted record from steering reads and writes."""
    box = shard.box
    if not _within(box, shard.shape, shard.dtype):
        raise Damaged(f"{source} gives {shard.name} an impossible shape")
    place = (below[0].object, below[0].offset) if below else ("", 0)
    width, block_rows = box.width, box.block_rows
    range_rows = block_rows * RANGE_BLOCKS
    for chunk in shard.chunks:
        # One that was written before its shard grew or shrank need not end where that does.
        key, offset, start, stop, count, sparse = astuple(chunk)
        if not (
            0 < count * width <= BLOCK_BYTES
            and start % block_rows == 0
            and count <= stop - start
            and (
                start // range_rows == (stop - 1) // range_rows if sparse else count == stop - start
            )
            and _is_object(key)
            and place < (place := (key, offset))
        ):
            raise Damaged(f"{source} gives {shard.name} an impossible chunk")


@lru_cache(maxsize=4096)
def whole_of(shape: tuple[int, ...], dtype: str) -> Box:
    """The box of a whole table."""
    return whole_box(shape, DTYPES[dtype].size)


@lru_cache(maxsize=4096)  # Every commit of a chain repeats every shard.
def _within(box: Box, shape: tuple[int, ...], dtype: str) -> bool:
    whole = whole_of(shape, dtype)
    return min(box) >= 0 and whole.overlap(box) == box and whole.size < 1 << 62


_is_object = lru_cache(maxsize=1024)(keys.OBJECT.fullmatch)


def deltas(shard: Shard) -> list[list[Chunk]]:
    """The shard's delta layers, oldest first: its sparse chunks, grouped by checkpoint."""
    sparse = (chunk for chunk in shard.chunks if chunk.sparse)
    return [list(layer) for _, layer in groupby(sparse, lambda c: keys.point_of(c.object))]


def chunks_since(shard: Shard, point: Point) -> list[Chunk]:
    """The chunks that were written, or folded, after a checkpoint."""
    return [chunk for chunk in shard.chunks if keys.point_of(chunk.object) > point]


def stored_size(box: Box, chunks: Iterable[Chunk]) -> int:
    return sum(chunk.size(box.width) for chunk in chunks)


def delta_bytes(shards: Iterable[Shard]) -> int:
    """The bytes of all the sparse chunks of some shards."""
    return sum(c.size(shard.box.width) for shard in shards for c in shard.chunks if c.sparse)


def objects_in(shards: Iterable[Shard]) -> set[str]:
    return {chunk.object for shard in shards for chunk in shard.chunks}
