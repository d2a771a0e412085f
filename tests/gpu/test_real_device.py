"""What the simulation counts, asked of CUDA itself."""

import pytest
import torch

import deltadeck
from tests.exact import assert_same

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]


def test_a_checkpoint_follows_a_slow_write_on_another_stream(device, folder_uri):
    table = torch.zeros(100_000, 32, device=device)
    with deltadeck.Checkpointer({"table": table}, folder_uri) as ckpt:
        ckpt.restore()
        with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(1 << 30)
            table += 1
        ckpt.save()
    assert_same(deltadeck.load(folder_uri)["table"], torch.ones(100_000, 32))


def test_steps_between_checkpoints_never_block_the_host(device, folder_uri):
    model = torch.nn.Embedding(1000, 32, device=device)
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    ids = torch.arange(10, device=device)
    with deltadeck.Checkpointer(state, folder_uri, every=100, track="lookups") as ckpt:
        ckpt.restore()
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(5):
                model(ids).sum().backward()
                state["optimizer"].step()
                ckpt.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert_same(deltadeck.load(folder_uri)["model"]["weight"], model.weight)


def test_no_other_gpu_gets_a_context(device, folder_uri):
    def contexts():
        return [torch._C._cuda_hasPrimaryContext(n) for n in range(torch.cuda.device_count())]

    table = torch.ones(100_000, 32, device=device)
    before = contexts()
    with deltadeck.Checkpointer({"table": table}, folder_uri) as ckpt:
        ckpt.restore()
        ckpt.save()
        table.zero_()
        ckpt.restore()
    assert contexts() == before
    assert table.all()
