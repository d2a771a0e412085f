"""The embedding server on a simulated GPU, which is not the current device of any thread."""

import gc

import pytest
import torch

import deltadeck
from deltadeck.serve.nn import ServedModel

GPU = torch.device("cuda", 3)


@pytest.fixture
def trainer(folder_uri):
    """A model on the host with tables of three widths, and a function that publishes it."""
    torch.manual_seed(0)
    tables = [torch.nn.Embedding(400, width) for width in (3, 16, 40)]
    model = torch.nn.ModuleDict({"tables": torch.nn.ModuleList(tables)})
    with deltadeck.Checkpointer({"model": model}, folder_uri) as ckpt:
        ckpt.restore()

        def publish():
            ckpt.step()
            ckpt.save()
            ckpt.wait()

        publish()
        yield model.requires_grad_(False), publish


@pytest.mark.parametrize("host_cache", [0, "1Mi"])
@pytest.mark.parametrize("gpu_cache", [0, "32Ki", "1Mi"])
def test_a_call_waits_once_and_compiles_nothing(trainer, gpu, folder_uri, gpu_cache, host_cache):
    model, publish = trainer
    weights = {f"model.{name}": weight for name, weight in model.state_dict().items()}
    with deltadeck.EmbeddingServer(
        folder_uri, device=GPU, gpu_cache=gpu_cache, host_cache=host_cache, poll=None
    ) as server:
        compiles = gpu.counts["compiles"]
        for names in ([*weights], [*weights][:1], [*weights][1:]):
            for ids in (torch.randint(400, (9,)), torch.randint(400, (34,), device=GPU)[1:]):
                with gpu.counting() as counts:
                    found = server.lookup_many(dict.fromkeys(names, ids))
                assert counts["syncs"] <= 1
                for name in names:
                    assert found[name].device == GPU
                    assert torch.equal(found[name].cpu(), weights[name][ids.cpu()])
            model["tables"][1].weight[::3] += 1
            publish()
            server.refresh()
        assert gpu.counts["compiles"] == compiles
    assert gpu.contexts == {3}


@pytest.mark.parametrize("can_pin", [True, False])
def test_the_hosts_cache_is_pinned_while_it_is_served(trainer, gpu, folder_uri, can_pin, caplog):
    weight, ids = trainer[0]["tables"][2].weight, torch.arange(40, device=GPU)
    gpu.can_pin, name = can_pin, "model.tables.2.weight"
    before = set(gpu.pinned)
    with deltadeck.EmbeddingServer(folder_uri, device=GPU, gpu_cache=0, tables=name) as server:
        (cache,) = gpu.pinned.keys() - before or [None]
        assert (cache is not None) == can_pin == ("cannot pin" not in caplog.text)
        with torch.cuda.device(GPU):
            server.lookup(name, ids)
            with gpu.counting() as counts:
                rows = server.lookup(name, ids)
        assert torch.equal(rows.cpu(), weight[:40])
        assert counts["syncs"] == 1 and (counts["uploads"] == 0) == can_pin
    gc.collect()
    assert cache not in gpu.pinned


def test_a_server_without_a_compiler_is_refused_at_the_start(trainer, gpu, folder_uri):
    gpu.has_compiler = False
    with pytest.raises(deltadeck.ConfigError, match="C compiler"):
        deltadeck.EmbeddingServer(folder_uri, device=GPU).close()


def test_dense_weights_are_replaced_only_when_no_stream_reads_them(gpu, folder_uri):
    trained, seen = torch.nn.Linear(4, 4), []
    with deltadeck.Checkpointer({"model": trained}, folder_uri) as ckpt:
        ckpt.restore()
        ckpt.save()
        ckpt.wait()
        with deltadeck.EmbeddingServer(folder_uri, device=GPU, poll=None) as server:
            served = ServedModel(torch.nn.Linear(4, 4), server)
            old = served.model.weight.data_ptr()
            torch.cuda.Stream(GPU).later(lambda: seen.append(served.model.weight.data_ptr()))
            trained.weight.data += 1
            ckpt.step()
            ckpt.save()
            ckpt.wait()
            server.refresh()
            served(torch.ones(4, device=GPU))
            assert torch.equal(served.model.weight.cpu(), trained.weight)
    assert seen == [old]
