"""Checkpoints restore though something else writes during a capture, or a capture fails."""

import pytest
import torch

import deltadeck
from deltadeck.train.capture.engines import Engines
from tests.exact import assert_same, deep_copy
from tests.train.models import restored


def tied():
    model = torch.nn.Sequential(torch.nn.Embedding(9000, 32), torch.nn.Linear(32, 9000))
    model[1].weight = model[0].weight
    return {"model": model, "flat": torch.zeros(50_000)}


def test_writes_between_the_scan_and_the_copy_leave_checkpoints_that_restore(
    folder_uri, monkeypatch
):
    state, gather = tied(), Engines.gather
    tensors = state["model"][0].weight.data, state["flat"]

    def write_first(*arguments):
        for tensor in tensors:
            tensor[:200] += 1  # Half of these rows were found dirty, and half were not.
        return gather(*arguments)

    with deltadeck.Checkpointer(state, folder_uri) as ckpt:
        with monkeypatch.context() as patch:
            patch.setattr(Engines, "gather", write_first)
            for _ in range(3):
                for tensor in tensors:
                    tensor[:100] += 1
                ckpt.step()
                ckpt.save()
        ckpt.step()
    for step in (1, 2, 3):
        assert_same(restored(tied(), folder_uri, step), deltadeck.load(folder_uri, step))
    assert_same(deltadeck.load(folder_uri, 4), deep_copy(state))


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("phase", ["scan", "gather"])
def test_after_a_failed_capture_the_next_has_every_change(folder_uri, monkeypatch, phase, error):
    state, real = tied(), getattr(Engines, phase)

    def fail_afterwards(*arguments):
        real(*arguments)
        raise error

    with deltadeck.Checkpointer(state, folder_uri) as ckpt:
        ckpt.save()
        state["model"][0].weight.data[5] += 1
        ckpt.step()
        with monkeypatch.context() as patch:
            patch.setattr(Engines, phase, fail_afterwards)
            with pytest.raises(error):
                ckpt.save()
        state["flat"][7] += 1
        ckpt.step()
    assert_same(deltadeck.load(folder_uri), deep_copy(state))


def test_a_tensor_that_is_freed_for_a_while_costs_no_rewrite(folder_uri):
    state = {"large": torch.randn(100_000, 16), "freed": torch.randn(100, 16)}
    storage = state["freed"].untyped_storage()
    with deltadeck.Checkpointer(state, folder_uri) as ckpt:
        ckpt.save()
        storage.resize_(0)
        with pytest.raises(deltadeck.StateError, match="freed has had its memory freed"):
            ckpt.save()
        storage.resize_(6400)
        state["freed"].fill_(1)
        ckpt.step()
    assert ckpt.stats.last_written_bytes < 50_000
    assert_same(deltadeck.load(folder_uri), deep_copy(state))
