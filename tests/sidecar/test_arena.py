"""The ring of slots, and the arena that follows the size of the deltas."""

import mmap
from collections import deque
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import deltadeck
from deltadeck.staging import sizing
from deltadeck.staging.arena import PAGE, Ring, Word, slot_size
from tests.programs import sidecars, steps

MIB = 1 << 20
MOVES = st.one_of(
    st.tuples(st.just("write"), st.lists(st.integers(0, 5 * PAGE), max_size=4)),
    st.tuples(st.just("free"), st.integers(1, 4)),
    st.tuples(st.sampled_from(["hand over", "discard"]), st.none()),
    st.tuples(st.just("resize"), st.integers(6, 16)),
)


@settings(max_examples=300)
@given(st.lists(MOVES, min_size=30, max_size=80))
def test_the_sidecar_reads_every_slot_as_written_however_the_ring_wraps_or_is_resized(moves):
    memory = memoryview(mmap.mmap(-1, 17 * PAGE))
    trainer, sidecar, words = Ring(memory), Ring(memory), Ring(memory).words
    position, reserved, handed, count = 0, [], deque(), 0
    for move, argument in [*moves, ("hand over", None), ("free", 99)]:
        if move == "write":
            sizes = [slot_size(size, 4) for size in argument]
            fitting = trainer.fitting(position, sizes)
            if not (reserved or handed) and sum(sizes) <= trainer.capacity:
                assert fitting == len(sizes)
            for size in argument[:fitting]:
                count += 1
                note, payload = count.to_bytes(4), bytes([count % 256]) * size
                slot = trainer.write(position, size, note)
                assert slot.offset % PAGE == 0 and slot.offset + size <= trainer.capacity
                slot.payload[:], position = payload, slot.end
                reserved.append((payload, note))
        elif move == "hand over":
            handed += reserved
            words[Word.HEAD], reserved = position, []
        elif move == "discard":
            position, reserved = words[Word.HEAD], []
        elif move == "resize" and (argument * PAGE > trainer.capacity or not (reserved or handed)):
            trainer.capacity = argument * PAGE
        elif move == "free":
            for _ in range(min(argument, len(handed))):
                slot = sidecar.read(words[Word.TAIL])
                assert (bytes(slot.payload), slot.note) == handed.popleft()
                words[Word.TAIL] = slot.end
        assert sidecar.pending == sum(slot_size(len(payload), 4) for payload, _ in handed)


def arena_bytes():
    """The memory that this process's one arena takes."""
    [sidecar] = sidecars()
    handle = sidecar.cmdline()[sidecar.cmdline().index("--handles") + 1]
    return Path(f"/proc/{sidecar.pid}/fd/{handle}").stat().st_blocks * 512


def test_the_arena_grows_to_hold_a_delta_and_is_given_back_after_small_ones(folder_uri):
    holder = torch.nn.Linear(1, 1)
    with deltadeck.Checkpointer({"holder": holder}, folder_uri, every=1) as ckpt:
        ckpt.step()
        assert arena_bytes() == 64 * MIB
        holder.register_buffer("table", torch.ones(96 << 10, 256))
        [sidecar] = sidecars()
        sidecar.suspend()  # So the delta can only be staged if it fits as a whole.
        try:
            ckpt.step()
        finally:
            sidecar.resume()
        assert ckpt.stats.checkpoints == 2 and 96 * MIB < arena_bytes() < 112 * MIB
        for step in range(9):
            ckpt.wait()
            holder.table[step] += 1
            ckpt.step()
        assert arena_bytes() == 64 * MIB
    assert steps(folder_uri)[-1] == 11
    assert torch.equal(deltadeck.load(folder_uri)["holder"]["table"], holder.table)


def test_the_arena_takes_at_most_a_quarter_of_what_is_free(monkeypatch):
    monkeypatch.setattr(sizing, "free_memory", lambda: 936 * MIB)
    growth = sizing.Growth(64 * MIB, 4096 * MIB)
    assert growth.capacity_for(2000 * MIB, 64 * MIB) == 250 * MIB
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert growth.capacity_for(2000 * MIB, 64 * MIB) == 64 * MIB


@pytest.mark.parametrize(
    ("line", "folder", "names", "prefix"),
    [
        ("0::/job/task", "", ("memory.max", "memory.current"), ""),
        (
            "4:memory:/job/task",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes"),
            "total_",
        ),
    ],
    ids=["v2", "v1"],
)
def test_free_memory_is_that_of_the_tightest_cgroup(tmp_path, line, folder, names, prefix):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"1:cpu:/\n{line}\n")
    for group, limit in (("job", 9000), ("job/task", "max" if not folder else 1 << 62)):
        level = tmp_path / "sys/fs/cgroup" / folder / group
        level.mkdir(parents=True)
        for name, value in zip(names, (limit, 7000), strict=True):
            (level / name).write_text(f"{value}\n")
        (level / "memory.stat").write_text(f"shmem 900\n{prefix}inactive_file 500\n")
    assert sizing.free_memory(tmp_path) == 2500


def test_in_a_pod_the_status_gives_the_arena_that_would_hold_the_delta(pod):
    table = torch.zeros(80 << 10, 256)
    with deltadeck.Checkpointer({"table": table}) as ckpt:
        ckpt.save(keep=False)
        table += 1
        ckpt.save(keep=False)
        ckpt.wait()
        assert 80 * MIB < pod.status()["lanes"][0]["wanted_arena_bytes"] < 90 * MIB
        ckpt.save(keep=False)
        ckpt.wait()
        assert pod.status()["lanes"][0]["wanted_arena_bytes"] == 0
        assert ckpt._saver.lane.capacity < 64 * MIB
