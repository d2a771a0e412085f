import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from msgspec.structs import replace
from safetensors.torch import load_file

import deltadeck
from deltadeck.store.backends.uri import open_store
from deltadeck.store.format import keys, records
from tests.convert.states import awkward
from tests.exact import assert_same, deep_copy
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


def test_a_dtype_that_safetensors_lacks_is_refused_by_name(run, pod, folder_uri, tmp_path):
    save(folder_uri, torch.ones(2, dtype=torch.complex128))
    with pytest.raises(deltadeck.StateError, match=r"x\.value, of complex128; use --format dcp"):
        run("export", folder_uri, tmp_path / "out")


@pytest.mark.parametrize("kind", ["safetensors", "dcp"])
def test_rows_that_miss_their_digest_leave_no_output(run, pod, folder_uri, tmp_path, kind):
    save(folder_uri, torch.ones(50, 4))
    store, key = open_store(folder_uri), keys.commit(keys.Point(1, 1), 0)
    commit = records.fetch(store, key, records.Commit)
    commit.state.shards[0] = replace(commit.state.shards[0], digest=1)
    store.put(key, records.encode(key, commit))
    with pytest.raises(deltadeck.Damaged, match=r"x\.value.*does not match the digest"):
        run("export", folder_uri, tmp_path / "out", "--format", kind)
    assert list(tmp_path.iterdir()) == [Path(folder_uri)]


@pytest.mark.parametrize("kind", ["safetensors", "dcp"])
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
