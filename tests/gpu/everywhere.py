"""A pytest plugin that runs any suite on a simulated GPU: `pytest -p tests.gpu.everywhere ...`.

The tensors of every state that a Checkpointer is given move to the GPU, where they are. Servers
choose the GPU by themselves. Processes that a test starts stay on the CPU.
"""

from collections.abc import Mapping

import pytest


@pytest.fixture(autouse=True)
def everything_on_a_gpu(monkeypatch):
    # Imported only now: tests/conftest.py must choose Triton's interpreter first.
    import deltadeck
    from deltadeck.fingerprint.gpu.engine import GpuEngine
    from tests.gpu.simulation import simulate
    from tests.gpu.simulation.tensors import move_in_place

    construct = deltadeck.Checkpointer.__init__

    def construct_on_gpu(checkpointer, state, *args, **kwargs):
        for tensor in _tensors(state):
            move_in_place(machine, tensor, 0)
        construct(checkpointer, state, *args, **kwargs)

    monkeypatch.setattr(deltadeck.Checkpointer, "__init__", construct_on_gpu)
    # The trial at start-up is slow in the interpreter, and tests/gpu covers it.
    monkeypatch.setattr("deltadeck.fingerprint.gpu.trial.tried_engine", GpuEngine)
    with simulate(gpus=1, threads=4096) as machine:
        machine.strict = False  # The suites make their batches on the host.
        yield


def _tensors(value, depth=4):
    import torch

    if isinstance(value, torch.nn.Module):
        value = [*value.parameters(), *value.buffers()]
    elif isinstance(value, torch.optim.Optimizer):
        value = [x for state in value.state.values() for key, x in state.items() if key != "step"]
    elif isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, torch.Tensor):
        if not torch.nn.parameter.is_lazy(value):
            yield value
    elif isinstance(value, list | tuple) and depth:
        for item in value:
            yield from _tensors(item, depth - 1)
