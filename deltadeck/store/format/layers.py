"""A shard's chunks as a stack: laying commits on it, and checking that it makes sense."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import groupby

from msgspec.structs import replace

from deltadeck.errors import Damaged
from deltadeck.store.format import keys
from deltadeck.store.format.geometry import BLOCK_BYTES, DTYPES, Box, whole_box
from deltadeck.store.format.records import Chunk, Manifest, RankState, Shard


def blocks(box: Box, chunk: Chunk) -> range:
    """The blocks that a chunk spans."""
    return range(chunk.start // box.block_rows, (chunk.stop - 1) // box.block_rows + 1)


def visible(box: Box, chunks: list[Chunk]) -> list[Chunk]:
    """The chunks, less those that later whole blocks hide."""
    covered: set[int] = set()
    kept = []
    for chunk in reversed(chunks):
        spanned = blocks(box, chunk)
        if not covered.issuperset(spanned):
            kept.append(chunk)
            if not chunk.sparse:
                covered.add(spanned[0])
    return kept[::-1]


def extend(previous: RankState | None, state: RankState, source: str) -> RankState:
    """A rank's whole state, from the one before and a commit's. `source` is for errors."""
    before = {(shard.name, shard.box): shard for shard in previous.shards} if previous else {}
    shards = []
    for shard in state.shards:
        old = before.get((shard.name, shard.box)) if shard.extends else None
        if shard.extends and (old is None or old.copy_of):
            raise Damaged(f"{source} adds to {shard.name}, which the checkpoint before lacks")
        below = old.chunks if old else []
        _check(shard, below[-1:], source)
        chunks = below + shard.chunks
        if not all(chunk.sparse for chunk in shard.chunks):
            chunks = visible(shard.box, chunks)
        whole = old or shard.copy_of or sum(not c.sparse for c in chunks) == shard.box.blocks
        if not whole:
            raise Damaged(f"{source} lacks some rows of {shard.name}")
        shards.append(replace(shard, chunks=chunks, extends=False))
    return RankState(state.tree, shards)


def _check(shard: Shard, below: list[Chunk], source: str) -> None:
    """Checksums catch accidents. This keeps a crafted record from steering reads and writes."""
    box = shard.box
    if not (
        shard.dtype in DTYPES and len(shard.shape) <= 64 and _within(box, shard.shape, shard.dtype)
    ):
        raise Damaged(f"{source} gives {shard.name} an impossible type or shape")
    place = (below[0].object, below[0].offset) if below else ("", 0)
    for chunk in shard.chunks:
        if not (_fits(chunk, box) and place < (place := (chunk.object, chunk.offset))):
            raise Damaged(f"{source} gives {shard.name} an impossible chunk")


@lru_cache(maxsize=4096)  # Every commit of a chain repeats every shard.
def _within(box: Box, shape: tuple[int, ...], dtype: str) -> bool:
    whole = whole_box(shape, DTYPES[dtype].size)
    return min(box) >= 0 and whole.overlap(box) == box and whole.size < 1 << 62


def _fits(chunk: Chunk, box: Box) -> bool:
    rows = chunk.stop - chunk.start
    if not (keys.OBJECT.fullmatch(chunk.object) and chunk.stop <= box.rows and chunk.count <= rows):
        return False
    if not 0 < chunk.count * box.width <= BLOCK_BYTES or chunk.start % box.block_rows:
        return False
    if chunk.sparse:
        return chunk.start // box.range_rows == (chunk.stop - 1) // box.range_rows
    return chunk.count == rows == min(box.block_rows, box.rows - chunk.start)


def deltas(shard: Shard) -> list[list[Chunk]]:
    """The shard's delta layers, oldest first: its sparse chunks, grouped by checkpoint."""
    sparse = (chunk for chunk in shard.chunks if chunk.sparse)
    return [list(layer) for _, layer in groupby(sparse, lambda c: keys.point_of(c.object))]


def stored_size(box: Box, chunks: Iterable[Chunk]) -> int:
    return sum(chunk.size(box.width) for chunk in chunks)


def stored_shards(manifest: Manifest) -> Iterator[Shard]:
    """Each shard that has rows of its own."""
    return (shard for state in manifest.ranks for shard in state.shards if not shard.copy_of)


def objects_of(manifest: Manifest) -> set[str]:
    return {chunk.object for shard in stored_shards(manifest) for chunk in shard.chunks}
