import json
import os
import pickle
import zipfile
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import get_state_dict

import deltadeck
from deltadeck.store.backends.uri import open_store
from tests.convert.states import awkward, noise
from tests.exact import assert_same, deep_copy
from tests.programs import steps
from tests.train.models import Holder, build, restored, train, train_step

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def save_dcp(value, path):
    dcp.save(value, checkpoint_id=path)


def save_legacy(value, path):
    torch.save(value, path, _use_new_zipfile_serialization=False)


def save_zipped_again(value, path):
    torch.save(value, plain := path.with_suffix(".plain"))
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))


def save_split(value, path):
    path.mkdir()
    files = {name: f"{number % 2}.safetensors" for number, name in enumerate(value)}
    for file in set(files.values()):
        save_file({name: value[name] for name in value if files[name] == file}, path / file)
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def stepped():
    state = build(optimizer=torch.optim.Adam)
    state["scheduler"] = torch.optim.lr_scheduler.MultiStepLR(state["optimizer"], [2])
    train_step(state)
    return state


@pytest.mark.parametrize("save", [torch.save, save_file, save_split, save_dcp])
def test_awkward_tensors_arrive_bit_for_bit_as_the_model(run, folder_uri, tmp_path, save):
    save(awkward(), tmp_path / "in")
    run("import", tmp_path / "in", folder_uri)
    assert_same(sorted(deltadeck.load(folder_uri)["model"].items()), sorted(awkward().items()))


@pytest.mark.parametrize("save", [torch.save, save_legacy, save_zipped_again])
def test_views_sparse_tensors_and_plain_values_of_torch_save_arrive(
    run, folder_uri, tmp_path, save
):
    table = noise(torch.float32, 6, 4)
    views = {"whole": table, "turned": table.T, "some": table[1::2, 1:], "tied": table}
    value = {"views": views, "more": [torch.eye(3).to_sparse(), {3: (1.5, None)}], "epoch": 4}
    save(value, tmp_path / "in")
    run("import", tmp_path / "in", folder_uri)
    assert_same(deltadeck.load(folder_uri), value)


@pytest.mark.parametrize("zipped", [True, False], ids=["archive", "legacy"])
@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_a_file_of_any_pickle_protocol_arrives(run, folder_uri, tmp_path, protocol, zipped):
    # Names that the pickle also needs for classes, which protocol 4 takes from its memo.
    words = ["torch", "collections", "OrderedDict", "é" * 300]
    value = {"before": words[:2], **deep_copy(stepped()), "after": words, "same": (words, words)}
    value["plain"] = [True, None, -7, 1 << 70, 1.5, b"\xff", bytearray(b"a"), 1j, torch.Size([2])]
    value["sets"] = [set(), few := {"a", (1, 2)}, set(range(2500)), few]
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": zipped}
    torch.save(value, tmp_path / "in", **options)
    run("import", tmp_path / "in", folder_uri)
    assert_same(deltadeck.load(folder_uri), value)


@pytest.mark.parametrize(
    ("save", "reason"),
    [
        (partial(torch.save, {"a": torch.ones(2)}, pickle_protocol=0), "pickle_protocol=0"),
        (partial(torch.save, {"a": frozenset({1})}, pickle_protocol=4), "refers to frozenset"),
        (partial(torch.save, torch.nn.ReLU(), pickle_protocol=5), "refers to torch.nn.*ReLU"),
        (lambda path: path.write_bytes(pickle.dumps({"a": 1})), "it is a plain pickle"),
        (lambda path: torch.jit.script(torch.nn.ReLU()).save(str(path)), "TorchScript"),
    ],
)
def test_a_file_is_refused_for_its_true_reason(run, folder_uri, tmp_path, save, reason):
    save(tmp_path / "in")
    with pytest.raises(deltadeck.StateError, match=reason):
        run("import", tmp_path / "in", folder_uri)


def test_a_tied_tensor_is_stored_once_and_stays_tied(run, folder_uri, tmp_path):
    table = noise(torch.complex128, 1000, 8)
    torch.save({"odd": torch.ones(1), "a": table, "b": table, "c": table.clone()}, tmp_path / "in")
    run("import", tmp_path / "in", folder_uri)
    found = deltadeck.load(folder_uri)["model"]
    assert_same([found[name] for name in "abc"], [table] * 3)
    assert found["a"].data_ptr() == found["b"].data_ptr() != found["c"].data_ptr()
    assert sum(size for _, size in open_store(folder_uri).entries("objects")) < 2.5 * table.nbytes


@pytest.mark.parametrize("value", [1.0, float("nan")])
def test_an_import_is_listed_as_finite_only_if_it_is(run, folder_uri, tmp_path, value):
    torch.save({"a": torch.tensor([0.0, value])}, tmp_path / "in")
    run("import", tmp_path / "in", folder_uri)
    assert [found.finite for found in deltadeck.Run(folder_uri).checkpoints()] == [value == 1]


def by_name(state):
    model, optimizer = get_state_dict(state["model"], state["optimizer"])
    return {"model": model, "optimizer": optimizer, "scheduler": state["scheduler"].state_dict()}


@pytest.mark.parametrize(
    ("layout", "arguments"),
    [
        (by_name, []),
        (by_name, ["--name", "all"]),
        (lambda state: {"app": by_name(state), "step": 3}, []),
        (lambda state: state["model"].state_dict(), []),
        (lambda state: {name: item.state_dict() for name, item in state.items()}, []),
    ],
    ids=["by name", "under --name", "nested", "bare", "numbered"],
)
def test_dcp_that_is_imported_and_exported_loads_in_the_code_that_saved_it(
    run, folder_uri, tmp_path, layout, arguments
):
    original, other = stepped(), stepped()
    train_step(original)
    save_dcp(layout(original), tmp_path / "in")
    run("import", tmp_path / "in", folder_uri, *arguments)
    run("export", folder_uri, tmp_path / "out", "--format", "dcp")
    dcp.load(expected := layout(stepped()), checkpoint_id=tmp_path / "in")
    dcp.load(found := layout(other), checkpoint_id=tmp_path / "out")
    assert_same(found, expected)
    assert_same(other["model"].state_dict(), original["model"].state_dict())


@pytest.mark.parametrize("kind", ["torch.save", "dcp", "dcp by name"])
def test_training_goes_on_from_an_import_as_from_the_original(run, folder_uri, tmp_path, kind):
    original, state = stepped(), stepped()
    value = deep_copy(original)
    if kind == "dcp by name":
        value["model"], value["optimizer"] = get_state_dict(
            original["model"], original["optimizer"]
        )
    (torch.save if kind == "torch.save" else save_dcp)(value, tmp_path / "in")
    run("import", tmp_path / "in", folder_uri, "--step", 1)
    train_step(state)
    with deltadeck.Checkpointer(state, folder_uri, read_only=True) as ckpt:
        assert ckpt.restore() == 1
    for side in (original, state):
        torch.manual_seed(5)
        for _ in range(4):
            train_step(side)
            side["scheduler"].step()
    assert state["scheduler"].get_last_lr() == [0.001]
    assert_same(state["model"].state_dict(), original["model"].state_dict())


def test_a_run_moved_to_s3_through_safetensors_ends_as_an_unbroken_one(
    run, folder_uri, s3_uri, tmp_path
):
    def new(seed):
        return build(seed=seed) | {"sparse": Holder(torch.eye(3).to_sparse() * seed)}

    copies = train(new(1), folder_uri, 6, every=3)
    run("export", folder_uri, tmp_path / "moved", "--step", 3)
    run("import", tmp_path / "moved", s3_uri)
    assert_same(train(new(2), s3_uri, 6), {step: copies[step] for step in (4, 5, 6)})
    assert_same(restored(new(3), s3_uri), copies[6])
    assert steps(s3_uri) == [3, 6]


@pytest.mark.parametrize(
    ("key", "arguments", "expected"),
    [
        ("model.a", [], ("model", "a")),
        ("model.a", ["--name", "model"], ("model", "model.a")),
        ("a.b", ["--name", "teacher"], ("teacher", "a.b")),
    ],
)
def test_bare_tensors_go_under_one_name(run, folder_uri, tmp_path, key, arguments, expected):
    save_file({key: torch.ones(2)}, tmp_path / "in")
    run("import", tmp_path / "in", folder_uri, *arguments)
    assert_same(deltadeck.load(folder_uri), {expected[0]: {expected[1]: torch.ones(2)}})


def test_a_store_that_holds_checkpoints_is_left_as_it_is(run, folder_uri, tmp_path):
    torch.save({"a": torch.ones(2)}, tmp_path / "in")
    run("import", tmp_path / "in", folder_uri)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(deltadeck.ConfigError, match="holds checkpoints"):
        run("import", tmp_path / "in", folder_uri)
    assert sorted(tmp_path.rglob("*")) == before


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def save_as_metadata(value, path):
    path.mkdir()
    (path / ".metadata").write_bytes(pickle.dumps(value))


@pytest.mark.parametrize(
    "save",
    [torch.save, partial(torch.save, pickle_protocol=4), save_legacy, save_dcp, save_as_metadata],
)
def test_code_in_a_file_is_never_run(run, folder_uri, tmp_path, save):
    save({"a": MakesFolder(tmp_path / "ran"), "b": torch.ones(2)}, tmp_path / "in")
    with pytest.raises(deltadeck.StateError, match=r"posix\.mkdir.*could run code"):
        run("import", tmp_path / "in", folder_uri)
    assert list(tmp_path.iterdir()) == [tmp_path / "in"]


@pytest.mark.parametrize("save", [torch.save, save_legacy, save_file, save_split, save_dcp])
def test_a_file_cut_short_is_refused_and_a_whole_one_then_imports(run, folder_uri, tmp_path, save):
    value, path = {"a": torch.ones(5000), "b": torch.ones(5000)}, tmp_path / "in"
    save(value, path)
    file = max(path.iterdir(), key=os.path.getsize) if path.is_dir() else path
    whole = file.read_bytes()
    file.write_bytes(whole[:-100])
    with pytest.raises(deltadeck.StateError, match="cannot import"):
        run("import", path, folder_uri)
    file.write_bytes(whole)
    run("import", path, folder_uri)
    assert_same(deltadeck.load(folder_uri), {"model": value})


@pytest.mark.parametrize("content", [b"", b"user,item\n", None])
def test_what_is_no_checkpoint_is_refused(run, folder_uri, tmp_path, content):
    if content is not None:
        (tmp_path / "in").write_bytes(content)
    with pytest.raises(deltadeck.ConfigError, match=r"is not a DCP folder|does not exist"):
        run("import", tmp_path / "in", folder_uri)
