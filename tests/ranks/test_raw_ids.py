"""Managed-collision tables: each id keeps its vector and its optimizer state."""

from functools import partial

import pytest
import torch
import torchrec
from safetensors.torch import load_file

import deltadeck
from deltadeck.train.integrations.torchrec import collisions
from tests.exact import assert_same
from tests.programs import cli
from tests.ranks.jobs import whole
from tests.ranks.test_resuming import resume
from tests.ranks.torchrec_jobs import managed_collisions
from tests.serve.training import CpuServer

pytestmark = pytest.mark.xdist_group("ranks")

IDS = 60
MAP = "model.bags._managed_collision_collection._managed_collision_modules.row_wise._mch_"
# Ids from 45 on are beyond the hash size, and so go to ranks by another rule.
spread = partial(managed_collisions, rows=120, ids=IDS, hash_size=45)


def by_id(tensors):
    """Each id's vector, momentum, count and last access."""
    [vectors] = [v for k, v in tensors.items() if k.endswith("row_wise.weight")]
    [momentum] = [v for k, v in tensors.items() if k.endswith("momentum1")]
    ids, rows = tensors[MAP + "sorted_raw_ids"], tensors[MAP + "remapped_ids_mapping"]
    columns = (
        vectors[rows],
        momentum[rows],
        tensors[MAP + "counts"],
        tensors[MAP + "last_access_iter"],
    )
    found = {id_: [column[n] for column in columns] for n, id_ in enumerate(ids.tolist())}
    return {id_: found[id_] for id_ in sorted(found) if id_ < IDS}


def goes_on(build, uri, steps, init_from=None):
    """What each id has after the restore, what a lookup finds, the pending ids, and the end."""
    job = build()
    model = job.state["model"]
    with deltadeck.Checkpointer(job.state, uri, init_from=init_from) as ckpt:
        start, restored = ckpt.restore(), by_id(whole(job.state))
        [module] = collisions.collision_modules(model)
        seen = module._current_history_buffer_offset
        pending = module._history_accumulator[:seen].tolist() if seen else []
        ones = torch.ones(IDS, dtype=torch.int64)
        features = torchrec.KeyedJaggedTensor(["row_wise"], torch.arange(IDS), lengths=ones)
        with torch.no_grad():
            found = model.eval().module.bags(features)[0].values().clone()
        model.train()
        for _ in range(start, steps):
            job.train()
            ckpt.step()
    seen = module._current_history_buffer_offset
    return restored, found, pending, whole(job.state), module._history_accumulator[:seen].tolist()


def assert_kept(ranks, saved):
    expected = by_id(saved)
    assert len(expected) > 20
    for restored, found, *_ in ranks:
        assert_same(restored, expected)
        assert_same(found[list(expected)], torch.stack([own[0] for own in expected.values()]))


def test_ids_follow_to_three_ranks_and_to_one_and_into_a_larger_table(on_ranks, tmp_path):
    uri = tmp_path / "run"
    before = on_ranks(2, goes_on, spread, uri, 6)
    for count, steps in ((3, 11), (1, 13)):
        after = on_ranks(count, goes_on, spread, uri, steps)
        assert_kept(after, before[0][3])
        pending = sorted(id_ for rank in before for id_ in rank[4])
        assert pending == sorted(id_ for rank in after for id_ in rank[2]) != []
        before = after
    larger, start = partial(spread, rows=200), deltadeck.WarmStart(uri)
    assert_kept(on_ranks(2, goes_on, larger, tmp_path / "next", 5, start), before[0][3])


def test_ids_that_do_not_fit_their_new_rank_are_refused(outcomes, on_ranks, folder_uri, tmp_path):
    saved = on_ranks(2, resume, managed_collisions, folder_uri, 8)[0][-1]
    for rank in outcomes(3, resume, managed_collisions, folder_uri, 8):
        assert "11 ids of model.bags." in str(rank.value)
        assert "has room for 7" in str(rank.value)

    # Whoever asks for a state dict gets the map as TorchRec has it.
    expected = {name: tensor for name, tensor in saved.items() if name.startswith(MAP)}
    loaded = {f"model.{key}": own for key, own in deltadeck.load(folder_uri)["model"].items()}
    cli("export", folder_uri, tmp_path / "out.safetensors")
    for found in (loaded, load_file(tmp_path / "out.safetensors")):
        assert_same({name: found[name] for name in expected}, expected)


def written_for_a_few_new_ids(uri):
    job = managed_collisions(rows=200_000)
    [module] = collisions.collision_modules(job.state["model"])
    module._mch_sorted_raw_ids[:190_000] = torch.arange(1000, 191_000)
    module._mch_counts[:190_000] = torch.randint(1000, 2000, [190_000])
    with deltadeck.Checkpointer(job.state, uri) as ckpt:
        ckpt.save()
        for _ in range(4):
            job.train()
        assert module._mch_sorted_raw_ids[0] < 100  # So every other id has moved.
        ckpt.save()
        return ckpt.stats.last_written_bytes


def test_a_delta_holds_only_the_ids_that_changed(on_ranks, folder_uri):
    assert on_ranks(1, written_for_a_few_new_ids, folder_uri)[0] < 100_000


def saves_sorted_maps(uri):
    collisions.in_row_order = lambda *_: {}  # As the first release did.
    return resume(managed_collisions, uri, 6)


def test_a_map_that_was_stored_sorted_restores(on_ranks, folder_uri):
    saved = on_ranks(2, saves_sorted_maps, folder_uri)[0][-1]
    assert_same(on_ranks(2, resume, managed_collisions, folder_uri, 7)[0][1], saved)


def test_a_server_follows_the_ids_of_a_sharded_table(on_ranks, folder_uri):
    table, server = "model.bags._embedding_module.embedding_bags.row_wise.weight", None
    for steps in (5, 13):
        held = by_id(on_ranks(2, goes_on, managed_collisions, folder_uri, steps)[0][3])
        server = server or CpuServer(folder_uri, keys="auto", default=9, poll=None)
        assert server.refresh() == steps
        rows = server.lookup(table, torch.arange(IDS))
        assert 0 < len(held) < IDS
        assert rows.defaulted.tolist() == [id_ not in held for id_ in range(IDS)]
        assert_same(rows[list(held)], torch.stack([columns[0] for columns in held.values()]))
    server.close()
