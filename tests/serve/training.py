"""A real trainer that remembers what each of its checkpoints held."""

import torch

import deltadeck
from deltadeck.serve.server import EmbeddingServer
from deltadeck.store.backends.uri import open_store
from deltadeck.store.catalog import labels
from tests.exact import assert_same


class GpuServer(EmbeddingServer):
    """Needs the `device` fixture."""

    def __init__(self, uri, **options):
        super().__init__(uri, device=f"cuda:{torch.cuda.device_count() - 1}", **options)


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
        lowest = rows[:, :: self.tensors[name].element_size()]  # So that floats stay finite.
        shape = lowest[ids].shape
        lowest[ids] += torch.randint(1, 8, shape, dtype=torch.uint8, generator=self.random)
        return ids

    def grow(self, **rows):
        self.tensors |= {name: torch.cat([self.tensors[name], new]) for name, new in rows.items()}

    def save(self, **changes):
        for name, count in changes.items():
            self.change(name, count)
        self.step += 1
        self.history[self.step] = {f"model.{n}": t.clone() for n, t in self.tensors.items()}
        self.checkpointer.step()
        self.checkpointer.save()
        self.checkpointer.wait()
        return self.step

    def tag(self, name, step):
        labels.tag(open_store(self.uri), name, step)

    def roll_back(self, step):
        self.step = self.checkpointer.restore(step)

    def check(self, name, ids, rows):
        assert rows.defaulted is None
        assert_same(rows.cpu(), self.history[rows.step][name][ids])

    def check_all(self, server):
        """The server is at our step, and every row of it is right."""
        assert server.step == self.step
        tensors = self.history[self.step]
        everything = {name: torch.arange(len(tensor)) for name, tensor in tensors.items()}
        for name, rows in server.lookup_many(everything).items():
            self.check(name, everything[name], rows)
