"""Each mistake gives an error that names its cause, and harms nothing stored."""

import socket
from pathlib import Path

import pytest
import torch

import deltadeck
from deltadeck import Checkpointer, DeltaDeckError
from tests.exact import assert_same, deep_copy
from tests.train.models import Holder, build, train


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A store of step 2, which no test may change."""
    uri = tmp_path_factory.mktemp("stored")
    train(build(), uri, 2)

    def contents():
        return {path: path.read_bytes() for path in uri.rglob("*") if path.is_file()}

    before = contents()
    yield uri
    assert contents() == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"uri": None}, "no store is given"),
        ({"uri": ""}, "URI is empty"),
        ({"uri": "ftp://bucket/run"}, "ftp:// is not a kind of store"),
        ({"uri": "/proc/deltadeck/run"}, "cannot write to /proc/deltadeck/run"),
        ({"every": 0}, "every is 0"),
        ({"every": 2.5}, "every is 2.5"),
        ({"every": "soon"}, "duration with a unit"),
        ({"track": "magic"}, "track is 'magic'"),
        ({"state": {"epoch": 3}}, r'state\["epoch"\] is a int'),
        ({"state": {"data": torch.utils.data.DataLoader([1])}}, "StatefulDataLoader"),
        ({"state": torch.nn.Linear(1, 1)}, "state must map names"),
    ],
)
def test_bad_arguments_are_refused_at_once(folder_uri, options, cause):
    with pytest.raises(DeltaDeckError, match=cause):
        Checkpointer(**{"state": build(), "uri": folder_uri} | options)


@pytest.mark.parametrize(
    ("variable", "cause"),
    [
        (None, "the bucket does not exist"),
        ("AWS_ACCESS_KEY_ID", "does not know the access key"),
        ("AWS_SECRET_ACCESS_KEY", "the secret key is wrong"),
    ],
)
def test_a_missing_bucket_or_wrong_keys_are_not_an_empty_store(
    s3_uri, monkeypatch, variable, cause
):
    if variable:
        monkeypatch.setenv(variable, "not-the-right-one")
    uri = s3_uri if variable else "s3://no-such-bucket/run"
    with pytest.raises(deltadeck.StoreError, match=cause):
        Checkpointer(build(), uri)
    with pytest.raises(deltadeck.StoreError, match=cause):
        Checkpointer(build(), uri, read_only=True).restore()


@pytest.mark.parametrize("size", ["1Mi", "900Ti"])
def test_too_little_shared_memory_is_an_error(stored, monkeypatch, size):
    monkeypatch.setenv("DELTADECK_ARENA", size)
    with pytest.raises(deltadeck.StagingError, match="too little shared memory"):
        Checkpointer(build(), stored)


@pytest.mark.parametrize("listening", [False, True])
def test_a_sidecar_that_never_answers_is_an_error(stored, tmp_path, monkeypatch, listening):
    monkeypatch.setenv("DELTADECK_STAGING", str(tmp_path))
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as mute:
        if listening:
            mute.bind(str(tmp_path / "socket"))
            mute.listen()
        with pytest.raises(deltadeck.StagingError, match=r"sidecar .* did not answer"):
            Checkpointer(build(), stored, timeout="0.3s")


def test_a_uri_that_conflicts_with_the_pods_is_an_error(stored, tmp_path, monkeypatch):
    monkeypatch.setenv("DELTADECK_STAGING", str(tmp_path))
    monkeypatch.setenv("DELTADECK_URI", "s3://bucket/theirs")
    with pytest.raises(deltadeck.ConfigError, match="gives s3://bucket/theirs"):
        Checkpointer(build(), stored)


def with_layers(change):
    state = build(seed=1)
    change(state["model"])
    return {"model": state["model"]}


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: build(rows=1000), "model.0.weight has 1,000 rows but step 2 has 2,000"),
        (lambda: build(width=8), r"model.0.weight has shape \(2000, 8\)"),
        (lambda: with_layers(lambda m: m.double()), "has dtype float64 but step 2 has float32"),
        (lambda: with_layers(lambda m: m.append(torch.nn.PReLU())), "has no model.3.weight"),
        (lambda: build(seed=1) | {"ema": torch.ones(1)}, 'has no "ema"; exclude "ema"'),
    ],
)
def test_a_model_that_does_not_match_is_refused_untouched(stored, make, cause):
    state = make()
    before = deep_copy(state)
    with pytest.raises(deltadeck.StateError, match=cause):
        Checkpointer(state, stored, read_only=True).restore()
    assert_same(deep_copy(state), before)


def test_a_model_that_lacks_a_stored_tensor_is_refused(stored):
    with pytest.raises(deltadeck.StateError, match=r"Unexpected key.*2\.weight"):
        Checkpointer(with_layers(lambda m: m.pop(2)), stored, read_only=True).restore()


def test_another_kind_of_optimizer_is_refused(stored):
    with pytest.raises(deltadeck.StateError, match='"optimizer" does not match step 2'):
        Checkpointer(build(optimizer=torch.optim.SGD), stored, read_only=True).restore()


def test_a_load_state_dict_that_changes_the_values_fails_the_digest(stored):
    state = build()
    state["model"].register_load_state_dict_post_hook(
        lambda model, _: model[0].weight.data[7].neg_() is None or None
    )
    with pytest.raises(deltadeck.StateError, match=r"model\.0\.weight does not equal"):
        Checkpointer(state, stored, read_only=True).restore()


def test_stepping_without_a_restore_never_buries_a_run(stored):
    with Checkpointer(build(rows=5), stored) as ckpt:
        with pytest.raises(DeltaDeckError, match=r"call restore\(\) first"):
            ckpt.step()
        with pytest.raises(deltadeck.StateError):
            ckpt.restore()
        with pytest.raises(DeltaDeckError, match=r"call restore\(\) first"):
            ckpt.save()


def test_read_only_refuses_to_write(stored):
    with Checkpointer(build(), stored, read_only=True) as ckpt:
        assert ckpt.restore() == 2
        with pytest.raises(deltadeck.ConfigError, match="read_only"):
            ckpt.step()


def test_a_step_or_a_folder_that_is_not_there_is_named(stored):
    with pytest.raises(deltadeck.NoCheckpoint, match="step 9; the nearest are 2"):
        deltadeck.load(stored, 9)
    with pytest.raises(deltadeck.StoreError, match="No such file or directory"):
        deltadeck.load(Path(stored, "typo"))


def test_a_value_that_cannot_be_stored_is_named_by_its_path(folder_uri):
    holder = Holder({"hooks": [1, print]})
    with Checkpointer({"trainer": holder}, folder_uri) as ckpt:
        with pytest.raises(deltadeck.StateError, match=r"trainer\.value\.hooks\.1 is a builtins"):
            ckpt.save()
        holder.value = "fine"
        ckpt.save()
    assert deltadeck.load(folder_uri) == {"trainer": {"value": "fine"}}


@pytest.mark.parametrize(
    ("metrics", "cause"),
    [
        (0.8, "map names to numbers"),
        ({1: 0.8}, "a metric's name is 1"),
        ({"auc": "0.8"}, "'auc' is not one real number"),
        ({"auc": None}, "'auc' is not one real number"),
        ({"auc": torch.ones(2)}, "'auc' is not one real number"),
    ],
)
def test_metrics_that_are_no_numbers_are_refused(stored, metrics, cause):
    with pytest.raises(deltadeck.ConfigError, match=cause):
        Checkpointer(build(), stored, read_only=True).save(metrics=metrics)
