import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
import torch
import valkey

from tests.gpu.fixtures import device, gpu
from tests.minio import free_port
from tests.programs import eventually
from tests.serve.training import CpuServer, GpuServer, Trainer

__all__ = ["device", "gpu"]

VALKEY = Path(__file__).parents[2] / ".tools/valkey/bin/valkey-server"


@pytest.fixture
def start_trainer(folder_uri):
    torch.manual_seed(0)
    with ExitStack() as stack:

        def start(uri=folder_uri, **tensors):
            trainer = Trainer(uri, **tensors)
            stack.enter_context(trainer.checkpointer)
            trainer.save()
            return trainer

        yield start


@pytest.fixture
def trainer(start_trainer):
    return start_trainer(users=torch.randn(4000, 8), items=torch.randn(3000, 6).half())


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """A run that has ended, for tests that only read."""
    torch.manual_seed(0)
    trainer = Trainer(
        str(tmp_path_factory.mktemp("served") / "store"),
        users=torch.randn(4000, 8),
        items=torch.randn(3000, 5).bfloat16(),
        codes=torch.randint(256, (2000, 3), dtype=torch.uint8),
        wide=torch.randn(100, 300, dtype=torch.float64),
        cubes=torch.randn(500, 2, 3).to(torch.float8_e4m3fn),
        bias=torch.tensor([1.0, -0.0, float("nan")]),
        scale=torch.tensor(2.5),
        nothing=torch.empty(0, 4),
    )
    with trainer.checkpointer:
        trainer.save()
        trainer.save(users=100, items=100)
    return trainer


@pytest.fixture(params=[CpuServer, GpuServer], ids=["cpu", "gpu"])
def kind(request):
    if request.param is GpuServer:
        request.getfixturevalue("device")
    return request.param


@contextmanager
def running_valkey(folder, *options):
    """A client of a real Valkey on loopback. It knows its `url` and its `process`."""
    port = free_port()
    command = [VALKEY, "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", folder]
    client = valkey.Valkey("127.0.0.1", port)
    client.url = f"redis://127.0.0.1:{port}"

    def answers():
        with suppress(valkey.ConnectionError):
            return client.ping()

    with subprocess.Popen([*command, *options], stdout=subprocess.DEVNULL) as client.process:
        try:
            eventually(answers)
            yield client
        finally:
            client.process.kill()


@pytest.fixture
def shared(tmp_path):
    with running_valkey(tmp_path) as client:
        yield client
