"""TorchRec's collections and its DLRM, served as the manual shows."""

import pytest
import torch

import deltadeck
from tests.exact import assert_same
from tests.serve.training import CpuServer
from tests.test_docs import snippets

torchrec = pytest.importorskip("torchrec")
from torchrec.models.dlrm import DLRM  # noqa: E402
from torchrec.modules import hash_mc_modules, mc_embedding_modules, mc_modules  # noqa: E402


def jagged(values, lengths, keys="ab"):
    return torchrec.KeyedJaggedTensor(list(keys), values, lengths=torch.tensor(lengths))


def save(model, uri):
    with deltadeck.Checkpointer({"model": model}, uri) as checkpointer:
        checkpointer.save()


def test_the_stock_dlrm_gives_its_trained_scores_or_names_what_is_on_meta(folder_uri):
    tables = [torchrec.EmbeddingBagConfig(5000, 16, name, feature_names=[name]) for name in "ab"]
    tables[1].pooling = torchrec.PoolingType.MEAN

    def build(device):
        bags = torchrec.EmbeddingBagCollection(tables, device=torch.device(device))
        return DLRM(bags, 13, [64, 16], [64, 1], dense_device=torch.device(device))

    trained = build("cpu")
    batch = torch.randn(2, 13), jagged(torch.randint(5000, (8,)), [1, 3, 2, 2])
    save(trained, folder_uri)
    with CpuServer(folder_uri, host_cache="40Ki") as server, torch.no_grad():
        (code,) = [code for code in snippets("docs/serving.md", "python") if "DLRM(" in code]
        names = {"deltadeck": deltadeck, "tables": tables, "server": server}
        exec(code, names := names | dict(zip(("dense", "sparse"), batch, strict=True)))
        assert_same(names["scores"], trained(*batch))
        with torch.device("meta"):
            shell = build("meta")
        with pytest.raises(deltadeck.ConfigError, match=r"inter_arch\.triu_indices on the meta"):
            deltadeck.ServedModel(shell, server)


def managed(device="cpu", pooled=True, manager=None):
    device, policy = torch.device(device), mc_modules.LRU_EvictionPolicy()
    if pooled:
        tables = [torchrec.EmbeddingBagConfig(64, 8, "a", feature_names=["a"])]
        rows = torchrec.EmbeddingBagCollection(tables, device=device)
        kind = mc_embedding_modules.ManagedCollisionEmbeddingBagCollection
    else:
        tables = [torchrec.EmbeddingConfig(64, 8, "a", feature_names=["a"])]
        rows = torchrec.EmbeddingCollection(tables, device=device)
        kind = mc_embedding_modules.ManagedCollisionEmbeddingCollection
    manager = manager or mc_modules.MCHManagedCollisionModule(64, torch.device("cpu"), policy, 1)
    return kind(rows, mc_modules.ManagedCollisionCollection({"a": manager}, tables))


@pytest.mark.parametrize("pooled", [True, False], ids=["bags", "sequences"])
def test_auto_keys_follow_a_managed_collision_table_through_evictions(folder_uri, pooled):
    def vectors(model, ids):
        output = model(jagged(ids, [1] * len(ids), "a"))[0]
        return output.values() if pooled else output["a"].values()

    torch.manual_seed(0)
    model, ids, server = managed(pooled=pooled), torch.randint(1 << 60, (120,)), None
    table = f"model._embedding_module.{'embedding_bags' if pooled else 'embeddings'}.a.weight"
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with deltadeck.Checkpointer({"model": model}, folder_uri, every=1) as checkpointer:
        for start in range(0, 120, 20):
            vectors(model.train(), ids[start:][:20]).square().sum().backward()
            optimizer.step()
            checkpointer.step()
            checkpointer.wait()
            server = server or CpuServer(folder_uri, keys="auto", default=9, poll=None)
            server.refresh()
            with torch.no_grad():
                expected, rows = vectors(model.eval(), ids), server.lookup(table, ids)
            held = next(b for n, b in model.named_buffers() if n.endswith("sorted_raw_ids"))
            known = torch.isin(ids, held)
            assert_same(rows.defaulted, ~known)
            assert_same(rows[known], expected[known])
    with server:
        assert known.sum() == 63 and not known[0]
        assert_same(vectors(deltadeck.ServedModel(managed("meta", pooled), server), ids), expected)


def test_auto_keys_find_the_identities_of_a_hashed_table(folder_uri):
    manager = hash_mc_modules.HashZchManagedCollisionModule(
        64, torch.device("cpu"), 1, input_hash_size=0
    )
    model, identities = managed(manager=manager).eval(), manager._hash_zch_identities.data
    # It inserts ids only on a GPU. One slot past its home, an id is found only by its identity.
    ids = torch.randint(1 << 60, (2000,))
    homes = torch.ops.fbgemm.zero_collision_hash(ids, identities, 128, True, readonly=True)[0]
    ids = torch.stack([ids[homes == home][0] for home in range(20)])
    identities[:21, 0] = torch.cat([torch.tensor([5]), ids])
    save(model, folder_uri)
    with CpuServer(folder_uri, keys="auto", default=0) as server, torch.no_grad():
        rows = server.lookup("model._embedding_module.embedding_bags.a.weight", [*ids.tolist(), -1])
        assert_same(rows[:20], model(jagged(ids, [1] * 20, "a"))[0].values())
        assert rows.defaulted.tolist() == [False] * 20 + [True]
