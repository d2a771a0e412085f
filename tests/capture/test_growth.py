"""What is written follows what changed, also when tensors and Python values change their size."""

import tracemalloc
from collections import Counter, OrderedDict, defaultdict, deque

import numpy as np
import pytest
import torch

import deltadeck
from deltadeck.store.format import nodes
from deltadeck.train.state import tree
from deltadeck.train.state.snapshot import Snapshot
from tests.exact import assert_same, deep_copy
from tests.train.models import Holder, restored

COMMIT_BYTES = 30_000


def save(ckpt):
    """Take a step and store it. Returns the bytes written."""
    before = ckpt.stats.written_bytes
    ckpt.step()
    ckpt.save()
    ckpt.wait()
    return ckpt.stats.written_bytes - before


@pytest.mark.parametrize("row", [(16,), ()], ids=["table", "flat"])
def test_appended_rows_are_all_that_is_written_also_after_a_restart(folder_uri, row):
    holder, copies = Holder(torch.randn(200_000, *row)), {}
    for run in range(2):
        with deltadeck.Checkpointer({"table": holder}, folder_uri) as ckpt:
            step = ckpt.restore()
            if not run:
                step, _ = 1, save(ckpt)
            for more in (100, -3003, 70_000, 1):
                kept = holder.value[: len(holder.value) + min(more, 0)]
                holder.value = torch.cat([kept, torch.randn(max(more, 0), *row)])
                assert save(ckpt) < max(more, 0) * (holder.value[0].nbytes + 4) + COMMIT_BYTES
                copies[step := step + 1] = deep_copy({"table": holder})
        holder = Holder()
    for step, copy in copies.items():
        assert_same(deltadeck.load(folder_uri, step), copy)


def test_a_table_may_shrink_to_nothing_and_grow_during_a_precopy(folder_uri, monkeypatch):
    monkeypatch.setenv("DELTADECK_ARENA", "16Mi")
    holder, copies = Holder(torch.randn(150_000, 64)), {}
    with deltadeck.Checkpointer({"table": holder}, folder_uri, every=1) as ckpt:
        for step, size in enumerate([150_000, 20_000, 150_001, 0, 30_000, 30_001], 1):
            kept = holder.value[:size]
            holder.value = torch.cat([kept, torch.randn(size - len(kept), 64)])
            ckpt.step()
            if step > 2:
                ckpt.save()
                copies[step] = deep_copy({"table": holder})
    for step, copy in copies.items():
        assert_same(deltadeck.load(folder_uri, step), copy)


def test_a_flat_tensor_takes_little_to_track_and_rowwise_state_writes_only_its_rows(folder_uri):
    state = {"flat": torch.ones(8_000_000, dtype=torch.bfloat16)}
    with deltadeck.Checkpointer(state, folder_uri) as ckpt:
        tracemalloc.start()
        save(ckpt)
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        state["flat"][[5, 7_999_999]] = 2
        assert save(ckpt) < COMMIT_BYTES
    assert 0.05 < held / state["flat"].nbytes < 0.15
    assert_same(deltadeck.load(folder_uri), deep_copy(state))

    state = {"table": torch.ones(500_000, 4), "sums": torch.ones(500_000)}
    with deltadeck.Checkpointer(state, folder_uri + "-rowwise") as ckpt:
        save(ckpt)
        state["sums"][::50] += 1
        assert save(ckpt) < 10_000 * 8 + COMMIT_BYTES


def test_a_large_dict_is_written_once_and_may_outgrow_the_arena(folder_uri, monkeypatch):
    monkeypatch.setenv("DELTADECK_ARENA", "16Mi")
    ids = {f"{n:060}": n for n in range(300_000)}
    with deltadeck.Checkpointer({"ids": Holder(ids)}, folder_uri) as ckpt:
        assert save(ckpt) > 16 << 20
        assert save(ckpt) < COMMIT_BYTES
        ids["new"] = -1
        assert save(ckpt) < COMMIT_BYTES
    holder = Holder({})
    with deltadeck.Checkpointer({"ids": holder}, folder_uri) as ckpt:
        ckpt.restore()
        assert list(holder.value.items()) == list(ids.items())
        holder.value["newer"] = -2
        assert save(ckpt) < COMMIT_BYTES
    assert deltadeck.load(folder_uri)["ids"]["value"] == holder.value


def test_a_commit_larger_than_the_arena_does_not_stop_training(folder_uri, monkeypatch):
    monkeypatch.setenv("DELTADECK_ARENA", "16Mi")
    # Small values beside a tensor: there is no large branch to pack.
    mixed = {n: np.random.default_rng(n).bytes(50_000) for n in range(400)} | {"w": torch.ones(3)}
    state = {"mixed": Holder(mixed)}
    with deltadeck.Checkpointer(state, folder_uri, every=1) as ckpt:
        while ckpt.stats.checkpoints < 2:
            mixed["w"] += 1
            ckpt.step()
    assert_same(restored({"mixed": Holder()}, folder_uri), deep_copy(state))


def large_values():
    many = range(10**6, 10**6 + 20_000)
    moved = OrderedDict.fromkeys(many, b"x")
    moved.move_to_end(10**6)
    return {
        "scalars": dict(
            zip(many, [1, 1.0, True, None, "é", b"", -0.0, float("nan")] * 2500, strict=True)
        ),
        "kinds": [moved, Counter(many), defaultdict(list, {n: [n, {"a": []}] for n in many})],
        "sequences": [list(many), tuple(many), set(many), frozenset(map(str, many)), deque(many)],
        "not plain": [{n: (n, [n]) for n in many}, [*many, 2**70], {*many, "mixed"}, [*many, ()]],
        "single": [
            bytes(100_000),
            "é" * 100_000,
            bytearray(100_000),
            np.array(list(map(str, many))),
        ],
        "many small": {n: {m: str(m) for m in range(100)} for n in range(500)},
        "with a tensor": {"tensor": torch.ones(2), "list": list(many)},
    }


def test_packed_values_come_back_with_their_types_and_order():
    snapshot = Snapshot({"state": large_values()}, pack=True)
    assert len(snapshot.encode()) < 10_000
    node = nodes.decode(snapshot.encode())["state"]

    def tensor(table):
        return snapshot.tensors[table.name][0]

    assert_same(tree.unflatten(node, tensor), large_values())
    expanded = nodes.expand(node, lambda table: tensor(table).numpy().tobytes())
    assert [table.name for table, _ in nodes.tables_in(expanded, ())] == [
        name for name in snapshot.tensors if not nodes.is_packed(name)
    ]
    assert_same(tree.unflatten(expanded, tensor), large_values())


@pytest.mark.parametrize(
    "parts", [[9999, "dict"], [3, "dict"], [-1, "list"], [1, "tree-like"], ["1", "tree"], [1]]
)
def test_an_impossible_packed_value_is_damage(parts):
    rows = torch.full((1, 1024), 0x80, dtype=torch.uint8)  # Each byte is an empty map.
    with pytest.raises(deltadeck.Damaged):
        tree.unflatten(nodes.TaggedValue("packed", [nodes.Table("t"), *parts]), lambda _: rows)
