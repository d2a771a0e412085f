import json
import subprocess
import sys
import zipfile
from collections import defaultdict, deque
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from msgspec.structs import replace
from safetensors.torch import load_file

import deltadeck
from deltadeck.store.backends.uri import open_store
from deltadeck.store.catalog import labels
from tests.convert.states import awkward
from tests.exact import assert_same, deep_copy
from tests.faults.forging import edit_head
from tests.train.models import Holder, build, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A store of a base and deltas, and the state at each step."""
    uri = tmp_path_factory.mktemp("trained")
    return uri, train(build(), uri, 3, every=1)


def save(uri, value):
    with deltadeck.Checkpointer({"x": Holder(value)}, uri) as ckpt:
        ckpt.save()


def test_safetensors_holds_each_tensor_of_the_step_under_its_dotted_name(run, trained, tmp_path):
    uri, copies = trained
    report = json.loads(run("export", uri, tmp_path / "out", "--step", 2, "--json"))
    expected = {f"model.{name}": tensor for name, tensor in copies[2]["model"].items()}
    for number, state in copies[2]["optimizer"]["state"].items():
        expected |= {f"optimizer.state.{number}.{name}": t for name, t in state.items()}
    found = load_file(tmp_path / "out")
    assert_same(sorted(found.items()), sorted(expected.items()))
    size = sum(tensor.nbytes for tensor in expected.values())
    assert report == {"step": 2, "names": ["model", "optimizer"], "tensors": 9, "bytes": size}


def test_safetensors_of_the_model_alone_is_written_without_torch(trained, tmp_path):
    program = "import sys; sys.modules['torch'] = None; from deltadeck.cli.main import main; main()"
    arguments = "export", trained[0], tmp_path / "out", "--only", "model"
    subprocess.run([sys.executable, "-c", program, *arguments], check=True)
    assert sorted(load_file(tmp_path / "out")) == [
        "model.0.weight",
        "model.2.bias",
        "model.2.weight",
    ]


def test_dcp_load_fills_a_new_model_and_optimizer(run, trained, tmp_path):
    uri, copies = trained
    run("export", uri, tmp_path / "out", "--format", "dcp")
    state = build(seed=1)
    state["optimizer"].param_groups[0]["lr"] = 5.0
    dcp.load(state, checkpoint_id=tmp_path / "out")
    assert_same(deep_copy(state), copies[3])


def test_awkward_tensors_reach_both_libraries_bit_for_bit(run, pod, folder_uri, tmp_path):
    tensors = awkward()
    others = {
        "pair": (torch.arange(3), "text"),
        "array": np.arange(2000.0),
        "list": [torch.ones(2)],
    }
    save(folder_uri, tensors | others)
    run("export", folder_uri, tmp_path / "file")
    found = load_file(tmp_path / "file")
    assert_same({name: found[f"x.value.{name}"] for name in tensors}, tensors)

    run("export", folder_uri, tmp_path / "folder", "--format", "dcp")
    target = {name: torch.empty_like(tensor) for name, tensor in tensors.items()}
    target |= {"pair": None, "array": None, "list": [torch.zeros(2)]}
    dcp.load({"x": {"value": target}}, checkpoint_id=tmp_path / "folder")
    assert_same(target, tensors | others)


@pytest.mark.parametrize(("name", "mmap"), [("out.pt", False), ("out.PTH", True)])
def test_a_pt_file_is_what_load_returns(run, trained, tmp_path, name, mmap):
    run("export", trained[0], tmp_path / name)
    found = torch.load(tmp_path / name, weights_only=True, mmap=mmap)
    assert_same(found, deltadeck.load(trained[0]))
    assert found["model"]._metadata == trained[1][3]["model"]._metadata
    assert found["model"]["0.weight"].data_ptr() % 64 == 0
    assert zipfile.ZipFile(tmp_path / name).testzip() is None


def test_a_pt_file_holds_awkward_tensors_and_keeps_only_true_ties(run, pod, folder_uri, tmp_path):
    table = torch.ones(3, 4)
    value = awkward() | {
        "a": table,
        "tied": table,
        "equal": table.clone(),
        "sparse": table.to_sparse(),
    }
    value |= {
        "pair": (torch.arange(3), b"", b"\xff", {1}),
        "large": dict.fromkeys(range(50_000), 1),
    }
    save(folder_uri, value)
    run("export", folder_uri, tmp_path / "out.pt")
    found = torch.load(tmp_path / "out.pt", weights_only=True)["x"]["value"]
    assert_same(found, value)
    assert found["a"] is found["tied"] and found["a"].data_ptr() != found["equal"].data_ptr()


def test_what_weights_only_refuses_goes_out_as_the_nearest_type_with_a_warning(
    run, pod, folder_uri, tmp_path, caplog
):
    pairs = [
        (np.arange(2000.0), torch.arange(2000.0, dtype=torch.float64)),
        (np.array(["a", "b"]), ["a", "b"]),
        (np.float32(0.5), 0.5),
        (defaultdict(list, {frozenset({1}): deque([2])}), {(1,): [2]}),
        (Path("a/b"), "a/b"),
        (timedelta(minutes=1), 60.0),
        (1 << 3000, hex(1 << 3000)),
    ]
    save(folder_uri, [saved for saved, _ in pairs])
    run("export", folder_uri, tmp_path / "out.pt")
    found = torch.load(tmp_path / "out.pt", weights_only=True)["x"]["value"]
    assert_same(found, [expected for _, expected in pairs])
    assert "x.value.0 (ndarray)" in caplog.text


def test_a_large_python_value_is_no_tensor_of_an_export(run, pod, folder_uri, tmp_path):
    save(folder_uri, value := {"ids": {f"id {n}": n for n in range(20_000)}, "w": torch.ones(2)})
    run("export", folder_uri, tmp_path / "out")
    assert [name for name in load_file(tmp_path / "out") if name[0] == "x"] == ["x.value.w"]
    run("import", tmp_path / "out", tmp_path / "again")
    assert_same(deltadeck.load(tmp_path / "again"), {"x": {"value": value}})


def test_a_step_may_be_given_by_its_tag(run, trained, tmp_path):
    labels.tag(open_store(trained[0]), "prod", 2)
    assert (
        json.loads(run("export", trained[0], tmp_path / "a", "--step", "prod", "--json"))["step"]
        == 2
    )


def test_a_dtype_that_safetensors_lacks_is_refused_by_name(run, pod, folder_uri, tmp_path):
    save(folder_uri, torch.ones(2, dtype=torch.complex128))
    with pytest.raises(deltadeck.StateError, match=r"x\.value, of complex128; use --format torch"):
        run("export", folder_uri, tmp_path / "out")


@pytest.mark.parametrize("kind", ["safetensors", "torch", "dcp"])
def test_rows_that_miss_their_digest_leave_no_output(run, pod, folder_uri, tmp_path, kind):
    save(folder_uri, torch.ones(50, 4))
    edit_head(
        open_store(folder_uri),
        lambda state: replace(
            state, shards=[replace(state.shards[0], digest=1), *state.shards[1:]]
        ),
    )
    with pytest.raises(deltadeck.Damaged, match=r"x\.value.*does not match the digest"):
        run("export", folder_uri, tmp_path / "out", "--format", kind)
    assert list(tmp_path.iterdir()) == [Path(folder_uri)]


@pytest.mark.parametrize("kind", ["safetensors", "torch", "dcp"])
def test_an_existing_output_is_never_overwritten(run, trained, tmp_path, kind):
    (tmp_path / "out").write_text("mine")
    with pytest.raises(deltadeck.ConfigError, match="exists already"):
        run("export", trained[0], tmp_path / "out", "--format", kind)
    assert (tmp_path / "out").read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["out", "--only", "modle"], 'no "modle"; it has model, optimizer'),
        (["out", "--rank", 1], "no rank 1"),
        (["out", "--step", 7], "the nearest are 1, 2, 3"),
        (["s3://bucket/out"], "not a local path"),
    ],
)
def test_a_mistake_is_named(run, trained, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(deltadeck.DeltaDeckError, match=message):
        run("export", trained[0], *arguments)
    assert not list(tmp_path.iterdir())
