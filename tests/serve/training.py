"""A real trainer that remembers what each of its checkpoints held."""

import torch

import deltadeck
from deltadeck.serve.gpu.tier import GpuTier
from deltadeck.serve.server import EmbeddingServer
from tests.exact import assert_same

GPU = "cuda" if torch.cuda.is_available() else "cpu"


class GpuServer(EmbeddingServer):
    """With no GPU, the GPU tier keeps its caches in host memory and Triton interprets it."""

    def __init__(self, uri, **options):
        super().__init__(uri, device=GPU, **options)

    def _gpu_tier(self, budget):
        return GpuTier(self._tiers, self.device, budget)


class CpuServer(EmbeddingServer):
    def __init__(self, uri, **options):
        super().__init__(uri, device="cpu", **options)


class Trainer:
    """Its tensors are served as `model.NAME`. `history` maps each step to copies of them."""

    def __init__(self, uri, **tensors):
        self.uri, self.tensors, self.history = uri, tensors, {}
        self.random = torch.Generator().manual_seed(0)
        self.checkpointer = deltadeck.Checkpointer({"model": self}, uri, every=10**9)
        self.step = self.checkpointer.restore()

    def state_dict(self):
        return self.tensors

    def load_state_dict(self, tensors):
        self.tensors = dict(tensors)

    def change(self, name, count):
        """Give some rows new bytes, and return their ids."""
        rows = self.tensors[name].view(torch.uint8).view(len(self.tensors[name]), -1)
        ids = torch.randperm(len(rows), generator=self.random)[:count]
        rows[ids] += torch.randint(1, 8, rows[ids].shape, dtype=torch.uint8, generator=self.random)
        return ids

    def save(self, **changes):
        for name, count in changes.items():
            self.change(name, count)
        self.step += 1
        self.history[self.step] = {f"model.{n}": t.clone() for n, t in self.tensors.items()}
        self.checkpointer.step()
        self.checkpointer.save()
        self.checkpointer.wait()
        return self.step

    def roll_back(self, step):
        self.step = self.checkpointer.restore(step)

    def check(self, name, ids, rows):
        assert rows.defaulted is None
        assert_same(rows, self.history[rows.step][name][ids])

    def check_all(self, server):
        """The server is at our step, and every row of it is right."""
        assert server.step == self.step
        tensors = self.history[self.step]
        everything = {name: torch.arange(len(tensor)) for name, tensor in tensors.items()}
        for name, rows in server.lookup_many(everything).items():
            self.check(name, everything[name], rows)
