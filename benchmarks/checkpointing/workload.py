"""The model that is checkpointed, the rows that change, and the training that is slowed down."""

import math
from dataclasses import dataclass

import torch
import xxhash

MIB, GIB = 1 << 20, 1 << 30
ZIPF = 1.05
MLPERF_ROWS = (
    *(40000000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40000000, 3067956, 405282, 10),
    *(2209, 11938, 155, 4, 976, 14, 40000000, 40000000, 40000000, 590152, 12973, 108, 36),
)


@dataclass(frozen=True)
class Case:
    size: int = GIB
    dirty: float = 0.02
    width: int = 128
    dtype: str = "float32"
    tables: int | None = None
    """That many equal tables, or None for the 26 of MLPerf's DLRMv2."""
    storage: str = "folder"
    device: str = "cpu"
    adagrad: bool = False
    """Train with Adagrad, whose state is then half of the size, and not with SGD."""


def table_rows(case: Case) -> list[int]:
    """MLPerf's large tables shrink until the model has the size asked for."""
    total = case.size // (case.width * getattr(torch, case.dtype).itemsize * (1 + case.adagrad))
    if case.tables:
        return [total // case.tables] * case.tables
    low, high = 1, max(MLPERF_ROWS)
    while low < high:
        cap = (low + high) // 2
        enough = sum(min(rows, cap) for rows in MLPERF_ROWS) >= total
        low, high = (low, cap) if enough else (cap + 1, high)
    return [min(rows, low) for rows in MLPERF_ROWS]


class Workload:
    def __init__(self, case: Case) -> None:
        torch.manual_seed(0)
        self.case, dtype = case, getattr(torch, case.dtype)
        tile = torch.randn(1 << 14, case.width, dtype=dtype, device=case.device)
        tables = []
        for rows in table_rows(case):
            weight = torch.empty(rows, case.width, dtype=dtype, device=case.device)
            for number, part in enumerate(weight.split(len(tile))):
                torch.add(tile[: len(part)], number / 1000, out=part)
            options = {"freeze": False, "mode": "sum", "sparse": True}
            tables.append(torch.nn.EmbeddingBag.from_pretrained(weight, **options))
        hidden = math.isqrt(case.size // 4000)  # The dense layers are a thousandth of the model.
        dense = torch.nn.Sequential(*map(torch.nn.Linear, (13, hidden), (hidden, hidden)))
        self.model = torch.nn.ModuleDict(
            {"tables": torch.nn.ModuleList(tables), "dense": dense.to(case.device)}
        )
        optimizer = torch.optim.Adagrad if case.adagrad else torch.optim.SGD
        self._optimizer = optimizer(self.model.parameters(), lr=0.125)
        self.state = {"model": self.model} | (
            {"optimizer": self._optimizer} if case.adagrad else {}
        )
        ranks = (torch.randperm(len(table.weight), device=case.device) + 1 for table in tables)
        self._slowness = [rank**ZIPF for rank in ranks]
        self._work = torch.randn(2, 384, 384, device=case.device)

    def change(self) -> int:
        """Train, by one step of SGD, on the dirty share of each table, drawn by Zipf's law.

        Returns the bytes that changed, counting four for the id of each embedding row.
        """
        changed = 0
        for table, slowness in zip(self.model["tables"], self._slowness, strict=True):
            count = math.ceil(self.case.dirty * len(slowness))
            # The first `count` distinct ids of a stream are those with the earliest arrivals.
            arrival = torch.rand(len(slowness), device=self.case.device).log_().mul_(slowness)
            table(arrival.topk(count, sorted=False).indices[None]).sum().backward()
            changed += count * (table.weight[0].nbytes + 4)
        for parameter in self.model["dense"].parameters():
            parameter.grad = torch.ones_like(parameter)
            changed += parameter.nbytes
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.synchronize()
        return changed * (1 + self.case.adagrad)

    def tensors(self) -> dict[str, torch.Tensor]:
        """All tensors of the state by name, as the peers take them."""
        tensors = self.model.state_dict()
        if self.case.adagrad:
            for number, state in self._optimizer.state_dict()["state"].items():
                tensors |= {f"optimizer.{number}.{key}": item for key, item in state.items()}
        return tensors

    def load(self, tensors: dict[str, torch.Tensor]) -> None:
        self.model.load_state_dict(tensors)

    def compute(self) -> None:
        """A step of dense arithmetic on all threads, which leaves the model alone."""
        for _ in range(4):
            torch.mm(*self._work)
        self.synchronize()

    def synchronize(self) -> None:
        if self.case.device != "cpu":
            torch.cuda.current_stream().synchronize()

    def checksum(self) -> int:
        """Of every byte, by a hash that none of the systems uses to find changes."""
        digest = xxhash.xxh3_128()
        for tensor in self.tensors().values():
            for part in tensor.view(-1).view(torch.uint8).split(64 * MIB):
                digest.update(part.cpu().numpy())
        return digest.intdigest()

    def wipe(self) -> None:
        for tensor in self.tensors().values():
            tensor.zero_()
        self.synchronize()
