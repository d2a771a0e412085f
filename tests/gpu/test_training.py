"""Training on a simulated GPU. The model is on cuda:3, and nobody has called `set_device`."""

import time

import pytest
import torch

import deltadeck
from tests.exact import assert_same, deep_copy
from tests.programs import eventually, steps

GPU = torch.device("cuda", 3)


def build(optimizer=torch.optim.Adam, rows=300, sparse=False):
    torch.manual_seed(0)
    table = torch.nn.Embedding(rows, 16, sparse=sparse)
    model = torch.nn.Sequential(table, torch.nn.Linear(16, 1)).to(GPU)
    return {"model": model, "optimizer": optimizer(model.parameters(), lr=0.01)}


def train_step(state):
    model, optimizer = state["model"], state["optimizer"]
    optimizer.zero_grad()
    model(torch.randint(model[0].num_embeddings, (20,), device=GPU)).square().mean().backward()
    optimizer.step()


def assert_stored(uri, state, step=None):
    stored = deltadeck.load(uri, step)
    assert_same({name: stored[name] for name in state}, state)


def test_a_run_and_its_restore_use_only_the_models_gpu(gpu, folder_uri):
    state = build()
    with deltadeck.Checkpointer(state, folder_uri) as ckpt:
        ckpt.restore()
        train_step(state)
        gpu.generators[3].manual_seed(7)
        ckpt.step()
    saved, state = deep_copy(state), build()
    gpu.generators[3].manual_seed(8)
    with deltadeck.Checkpointer(state, folder_uri) as ckpt:
        assert ckpt.restore() == 1
    assert_same(deep_copy(state), saved)
    assert gpu.contexts == {3}
    assert gpu.generators[3].initial_seed() == 7


def test_checkpoints_need_no_memory_but_what_was_reserved(gpu, folder_uri):
    gpu.memory = 256 << 20
    state = build(rows=2000)
    with deltadeck.Checkpointer(state, folder_uri) as ckpt:
        assert gpu.used[3] < 0.05 * gpu.memory
        ckpt.restore()
        train_step(state)  # Adam makes its state only now.
        ckpt.step()
        # All the rest of the GPU goes to training, but for the few descriptors of a launch.
        rest = torch.empty(torch.cuda.mem_get_info(GPU)[0] - 8192, dtype=torch.uint8, device=GPU)
        ckpt.save()
        del rest
    assert_stored(folder_uri, deep_copy(state))


def test_a_gpu_with_no_room_is_refused_at_the_start(gpu, folder_uri):
    gpu.memory = 1 << 20
    with pytest.raises(deltadeck.ConfigError, match="cuda:3 has no room"):
        deltadeck.Checkpointer(build(), folder_uri).close()


def test_a_uvm_tables_fingerprints_stay_out_of_the_gpus_memory(gpu, tmp_path):
    used = []
    for rows in (10, 3000):
        table, before = gpu.managed((rows, 4), device=GPU), torch.cuda.memory_allocated(GPU)
        with deltadeck.Checkpointer({"table": table}, tmp_path / str(rows)) as ckpt:
            ckpt.restore()
            ckpt.save()
            used.append(torch.cuda.memory_allocated(GPU) - before)
    assert used[0] == used[1]


@pytest.mark.parametrize("track", ["scan", "lookups"])
def test_only_checkpoints_block_the_host_and_none_compiles(gpu, folder_uri, track):
    state, syncs = build(torch.optim.SGD), []
    with deltadeck.Checkpointer(state, folder_uri, every=2, track=track) as ckpt:
        ckpt.restore()
        compiles = gpu.counts["compiles"]
        for _ in range(8):
            with gpu.counting() as counts:
                train_step(state)
                ckpt.step()
            syncs.append(counts["syncs"])
        assert gpu.counts["compiles"] == compiles
    assert syncs[::2] == [0] * 4
    assert syncs[-1] == 2
    assert_stored(folder_uri, deep_copy(state))


def test_a_machine_without_a_compiler_is_refused_at_the_start(gpu, folder_uri):
    gpu.has_compiler = False
    with pytest.raises(deltadeck.ConfigError, match=r"C compiler.*Python\.h"):
        deltadeck.Checkpointer(build(), folder_uri).close()


@pytest.mark.timeout(900)  # The interpreter runs a thousand programs, twice.
def test_a_thousand_tensors_take_the_launches_and_syncs_of_26(gpu, tmp_path):
    found = {}
    for count in (26, 1000):
        # The first table is large enough for its changed rows to be stored with their ids.
        shapes, uri = [(3000, 1), *[(3, 1)] * (count - 1)], tmp_path / str(count)
        state = {f"table{number}": torch.rand(shape) for number, shape in enumerate(shapes)}
        with deltadeck.Checkpointer(state, uri) as ckpt:  # On the host, which is far quicker here.
            ckpt.restore()
            ckpt.save()
        state = {name: torch.zeros_like(table, device=GPU) for name, table in state.items()}
        with deltadeck.Checkpointer(state, uri) as ckpt:
            ckpt.restore()
            for table in list(state.values())[::13]:
                table[1] += 1
            ckpt.step()
            with gpu.counting() as found[count]:
                ckpt.save()
        assert_stored(uri, deep_copy(state))
    assert found[1000] == found[26]
    assert found[26]["launches"] <= 5  # Flags after the restore, scan, compaction twice, gather.
    assert found[26]["syncs"] == 2


def test_an_object_reaches_the_arena_in_one_copy(gpu, folder_uri):
    state = build()  # Adam keeps its step counts on the host, between its tensors on the GPU.
    with deltadeck.Checkpointer(state, folder_uri) as ckpt:
        ckpt.restore()
        train_step(state)
        ckpt.step()
        before = gpu.counts["downloads"]
        with gpu.counting() as own:
            ckpt.save()
        ckpt.wait()
        assert gpu.counts["downloads"] - before - own["downloads"] == 1
        assert own["downloads"] == 2  # The totals of the scan and of the gather.


@pytest.mark.parametrize("has_context_events", [True, False])
def test_a_checkpoint_follows_the_writes_of_every_stream(gpu, folder_uri, has_context_events):
    gpu.has_context_events = has_context_events
    table = torch.zeros(100, 32, device=GPU)
    with deltadeck.Checkpointer({"table": table}, folder_uri) as ckpt:
        ckpt.restore()
        torch.cuda.Stream(GPU).later(lambda: table.add_(1))
        ckpt.save()
    assert_stored(folder_uri, {"table": torch.ones(100, 32)})


def test_the_stall_leaves_out_the_kernels_that_training_queued(gpu, folder_uri, monkeypatch):
    clock, hours = time.perf_counter, []
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 3600 * len(hours))
    with deltadeck.Checkpointer({"table": torch.ones(9, 4, device=GPU)}, folder_uri) as ckpt:
        ckpt.restore()
        torch.cuda.current_stream(GPU).later(lambda: hours.append(1))
        ckpt.save()
        assert hours
        assert 0 < ckpt.stats.stall_seconds < 1800


def test_training_goes_on_during_a_slow_download(gpu, folder_uri):
    table = torch.zeros(100, 32, device=GPU)
    with deltadeck.Checkpointer({"table": table}, folder_uri, every=1) as ckpt:
        ckpt.restore()
        gpu.download_seconds = 0.3
        for step in range(3):
            table[step] += 1
            ckpt.step()
    for step in (1, 2, 3):
        expected = torch.zeros(100, 32)
        expected[:step] = 1
        assert_stored(folder_uri, {"table": expected}, step)


def test_a_failed_download_is_reported_and_its_rows_are_stored_later(gpu, folder_uri, caplog):
    table = torch.zeros(100, 32, device=GPU)
    with deltadeck.Checkpointer({"table": table}, folder_uri, every=1) as ckpt:
        ckpt.restore()
        ckpt.save()
        gpu.failing_downloads = 1
        table[1] += 1
        ckpt.step()
        eventually(lambda: ckpt.step() or "simulated download failed" in caplog.text, seconds=20)
        table[2] += 1
        ckpt.step()
    assert gpu.failing_downloads == 0
    assert_stored(folder_uri, {"table": table.cpu()}, steps(folder_uri)[-1])


def test_memory_that_cannot_be_pinned_only_makes_copies_slower(gpu, folder_uri, caplog):
    gpu.can_pin, state = False, build()
    with deltadeck.Checkpointer(state, folder_uri) as ckpt:
        ckpt.restore()
        train_step(state)
        ckpt.step()
    assert "cannot pin" in caplog.text
    assert_stored(folder_uri, deep_copy(state))


def test_a_reader_does_not_wait_for_the_upload_that_it_has_just_begun(gpu, folder_uri):
    with deltadeck.Checkpointer({"table": torch.ones(500, 32)}, folder_uri) as ckpt:
        ckpt.restore()
        ckpt.save()
    table = torch.zeros(500, 32, device=GPU)
    with deltadeck.Checkpointer({"table": table}, folder_uri) as ckpt:
        before = gpu.counts["syncs"]
        with gpu.counting() as own:
            ckpt.restore()
        assert gpu.counts["syncs"] - before == own["syncs"]
    assert_same(table, torch.ones(500, 32))


def test_a_restart_reads_a_folded_copy_and_the_store_where_that_is_damaged(
    gpu, folder_uri, tmp_path, caplog
):
    def live(steps):
        caplog.clear()
        state = {"table": torch.zeros(2000, 16, device="cuda")}
        with deltadeck.Checkpointer(state, folder_uri, every=1, cache=tmp_path / "cache") as ckpt:
            ckpt.restore()
            assert torch.equal(state["table"].cpu(), expected)
            for step in range(steps):
                state["table"][step::7] += step + 1
                expected[step::7] += step + 1
                ckpt.step()
                ckpt.wait()
                time.sleep(0.05)
        return "and 0 B from the store" in caplog.text

    caplog.set_level("INFO", "deltadeck")
    expected = torch.zeros(2000, 16)
    live(6)
    assert live(0)
    with min(tmp_path.glob("cache/*/objects/*")).open("r+b") as file:
        file.write(b"x" * 640)
    assert not live(0)
    assert live(0)
