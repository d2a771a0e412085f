"""Writes a foreign checkpoint's tensors as data objects, several objects at a time.

Each byte is copied once, into the object's own memory, and hashed there.
"""

import itertools
import mmap
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from more_itertools import constrained_batches, flatten

from deltadeck.convert.foreign import Foreign, Slice
from deltadeck.convert.slices import slices_of
from deltadeck.fingerprint.hash import MASK
from deltadeck.store.backends.interface import Store
from deltadeck.store.format import extents, keys
from deltadeck.store.format.floats import Kind, nonfinite_rows
from deltadeck.store.format.geometry import Box, Cut, whole_box
from deltadeck.store.format.keys import Point
from deltadeck.store.format.records import Chunk, Shard
from deltadeck.store.io.sinks import Matrix
from deltadeck.train.state.pieces import dtype_name
from deltadeck.verify import digests

_OBJECT_BYTES = 32 << 20
_THREADS = 3
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Block(NamedTuple):
    """The rows of a tensor that become one chunk."""

    name: str
    tensor: torch.Tensor
    box: Box

    @property
    def stored_size(self) -> int:
        return extents.chunk_size(self.box.rows, self.box.width, sparse=False)


class _Written(NamedTuple):
    name: str
    chunk: Chunk
    digest: int
    nonfinite: set[Kind]


def write_tensors(
    store: Store,
    point: Point,
    tensors: Mapping[str, torch.Tensor],
    foreign: Foreign,
    advance: Callable[[int], None],
) -> list[Shard]:
    """Store the tensors for the checkpoint at `point`, and return a shard for each."""
    local = threading.local()

    def write_object(blocks: tuple[_Block, ...], key: str) -> list[_Written]:
        if not hasattr(local, "memory"):  # A mapping is aligned, as O_DIRECT wants.
            local.memory = np.frombuffer(mmap.mmap(-1, _OBJECT_BYTES), np.uint8)
        written, offset = [], 0
        for block in blocks:
            box = block.box
            rows = local.memory[offset:][: box.size].reshape(box.rows, box.width)
            _fill(rows, block, foreign)
            extents.seal(key, local.memory.data, offset, box.rows, box.width, sparse=False)
            chunk = Chunk(key, offset, *Cut(box.row, box.row + box.rows, box.rows, False))
            dtype = dtype_name(block.tensor, block.name)
            nonfinite = set(nonfinite_rows(rows.reshape(-1).data, dtype, box.width))
            written.append(_Written(block.name, chunk, digests.of(rows, box, box), nonfinite))
            offset += block.stored_size
        store.put(key, local.memory[:offset].data)
        advance(sum(block.box.size for block in blocks))
        return written

    originals = _originals(tensors)
    distinct = {name: tensors[name] for name in originals.values()}
    objects = constrained_batches(_blocks(distinct), _OBJECT_BYTES, get_len=lambda b: b.stored_size)
    chunks: dict[str, list[Chunk]] = {name: [] for name in distinct}
    totals = dict.fromkeys(distinct, 0)
    names, markers = (keys.part(point, 0, number) for number in itertools.count()), set[str]()
    with ThreadPoolExecutor(_THREADS, "deltadeck-import") as pool:
        for name, chunk, digest, nonfinite in flatten(pool.map(write_object, objects, names)):
            chunks[name].append(chunk)
            totals[name] += digest
            markers.update(keys.values(kind, point, name, 0) for kind in nonfinite)
    for marker in markers:
        store.put(marker, b"")
    return [
        Shard(
            name,
            dtype_name(tensor, name),
            tuple(tensor.shape),
            _box_of(tensor),
            totals[originals[name]] & MASK,
            chunks.get(name, []),
            copy_of=None if name in distinct else (0, originals[name]),
        )
        for name, tensor in tensors.items()
    ]


def _originals(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Map each name to the first name of the same tensor, so that a tied one is stored once."""

    def identity(name: str, t: torch.Tensor) -> object:
        if t.is_meta or not t.numel():
            return name
        return t.data_ptr(), t.dtype, t.shape, t.stride(), t.is_conj(), t.is_neg()

    first: dict[object, str] = {}
    return {name: first.setdefault(identity(name, t), name) for name, t in tensors.items()}


def _box_of(tensor: torch.Tensor) -> Box:
    return whole_box(tuple(tensor.shape), tensor.dtype.itemsize)


def _blocks(tensors: Mapping[str, torch.Tensor]) -> Iterator[_Block]:
    for name, tensor in tensors.items():
        if (whole := _box_of(tensor)).size:
            for row in range(0, whole.rows, whole.block_rows):
                rows = min(whole.block_rows, whole.rows - row)
                yield _Block(name, tensor, Box(row, rows, 0, whole.width))


def _fill(rows: Matrix, block: _Block, foreign: Foreign) -> None:
    tensor, sources = block.tensor, foreign.slices(block.tensor)
    for offsets, target in slices_of(rows, block.box, tensor.shape, tensor.dtype):
        if sum(_copy(source, offsets, target) for source in sources) != target.numel():
            raise ValueError(f"the chunks of {block.name} overlap or leave gaps")


def _copy(source: Slice, offsets: tuple[int, ...], target: torch.Tensor) -> int:
    """Copy what `source` has of the slice at `offsets`, and return the number of items."""
    theirs, ours = [], []
    sides = zip(source.offsets, source.sizes, offsets, target.shape, strict=True)
    for start, size, corner, length in sides:
        low, high = max(start, corner), min(start + size, corner + length)
        if low >= high:
            return 0
        theirs.append(slice(low - start, high - start))
        ours.append(slice(low - corner, high - corner))
    tensor = source.open()
    if (tensor.dtype, tuple(tensor.shape)) != (target.dtype, source.sizes):
        raise ValueError("a chunk is not of the type and shape that its metadata gives")
    tensor = tensor[tuple(theirs)].resolve_conj().resolve_neg()
    _bits(target[tuple(ours)]).copy_(_bits(tensor))
    return tensor.numel()


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """View a tensor as integers, since torch cannot copy every dtype."""
    if tensor.dtype is torch.complex128:
        tensor = torch.view_as_real(tensor)
    return tensor.view(_INTEGERS[tensor.dtype.itemsize])
