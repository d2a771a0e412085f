"""The one-pass reader and the checking one, against a plain model of a shard's history."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import deltadeck
from deltadeck.store.backends.folder import FolderStore
from deltadeck.store.format import geometry, layers
from deltadeck.store.format.geometry import Box, cut_chunks
from deltadeck.store.format.records import Shard
from deltadeck.store.io.packer import Packer
from deltadeck.verify import digests, shards, tables


class Unmapped(FolderStore):
    def map(self, key):
        return None


def stored(folder, kind, width, heights, seed):
    """A shard that was written once for each of its heights, and its rows at the end."""
    store, rng = kind(str(folder)), np.random.default_rng(seed)
    store.prepare()
    packer = Packer(store, (f"objects/part-{number:04}" for number in range(10_000)))
    rows, chunks, before = np.empty((max(heights), width), np.uint8), [], 0
    for height in heights:
        box = Box(0, height, 0, width)
        shares = rng.choice([0, 0.3, 1], box.blocks).repeat(box.block_rows)[:height]
        dirty = (rng.random(height) < shares) | (np.arange(height) >= before)
        rows[:height][dirty] = rng.integers(256, size=(dirty.sum(), width))
        counts = np.add.reduceat(dirty, np.arange(0, height, box.block_rows))
        for cut in cut_chunks(box, enumerate(counts.tolist())):
            chunks.append(packer.add(cut, rows[cut.start : cut.stop], dirty[cut.start : cut.stop]))
        chunks = layers.visible(box, chunks)
        if rng.random() < 0.7:
            packer.flush()
        before = height
    packer.flush()
    rows = rows[:before]
    return store, Shard("t", "uint8", rows.shape, box, digests.of(rows, box), chunks), rows


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(geometry, "BLOCK_BYTES", 2048)
    monkeypatch.setattr(geometry, "_SMALL_BYTES", 0)
    monkeypatch.setattr(shards, "_HELD_BYTES", 8192)
    monkeypatch.setattr(shards, "_IN_PLACE_BYTES", 512)


@settings(max_examples=60)
@given(
    kind=st.sampled_from([FolderStore, Unmapped]),
    width=st.sampled_from([1, 4, 24, 50, 64, 192]),
    heights=st.lists(st.integers(1, 700), min_size=1, max_size=5),
    padding=st.sampled_from([0, 0, 3, 64]),
    seed=st.integers(0, 99),
)
def test_any_history_of_a_shard_reads_back_and_nothing_beside_it_is_touched(
    small_blocks, tmp_path_factory, kind, width, heights, padding, seed
):
    store, shard, rows = stored(tmp_path_factory.mktemp("store"), kind, width, heights, seed)
    for tracked in (False, True):
        memory = np.full((len(rows) + 700, width + padding), 7, np.uint8)
        expected, slots = memory.copy(), np.zeros(len(rows), np.uint64)
        expected[: len(rows), :width] = rows
        target = shards.Target(
            shard, memory.ctypes.data, width + padding, slots.ctypes.data * tracked
        )
        assert shards.load_shards(store, [target]).wrong == []
        assert np.array_equal(memory, expected)
    assert np.array_equal(slots, digests.fingerprints(rows))
    ranges = [matrix.copy() for _, _, matrix in tables.proved_ranges(store, {"t": [shard]})]
    assert np.array_equal(np.concatenate(ranges), rows)


def test_any_flipped_byte_gives_the_exact_rows_or_names_its_object(small_blocks, tmp_path):
    store, shard, rows = stored(tmp_path, FolderStore, 8, [300, 300, 310], seed=3)
    assert any(chunk.sparse for chunk in shard.chunks)
    named = 0
    for path in (tmp_path / "objects").iterdir():
        data = path.read_bytes()
        for at in range(0, len(data), 37):
            path.write_bytes(data[:at] + bytes([data[at] ^ 0x81]) + data[at + 1 :])
            try:
                assert np.array_equal(tables.read_whole(store, [shard]), rows)
            except deltadeck.Damaged as error:
                assert f"{path.name} fails its checksum" in str(error)
                named += 1
        path.write_bytes(data)
    assert named > 50
