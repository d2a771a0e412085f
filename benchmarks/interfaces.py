"""`python -m benchmarks.interfaces`: rewrites the table "Other ways in" of docs/benchmarks.md."""

import logging
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

import deltadeck
from benchmarks.checkpointing import report
from benchmarks.checkpointing.__main__ import PAGE, ROOT
from benchmarks.checkpointing.workload import GIB, MIB, Case, Workload
from tests.programs import cli

SIZES = {"16 MiB": 16 * MIB, "1 GiB": GIB}
ROUNDS = 5


def timed(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def start_up(size: int, folder: Path) -> list[tuple[str, float, str, float]]:
    """On a run with one checkpoint. The yardstick is what the same program pays in any case."""
    workload, starts = Workload(Case(size)), []
    for _ in range(ROUNDS + 1):
        started = time.perf_counter()
        with deltadeck.Checkpointer(workload.state, folder / "run", every="1h") as ckpt:
            ckpt.restore()
            ckpt.step()
            starts.append(time.perf_counter() - started)
    dcp.save(workload.tensors(), checkpoint_id=folder / "dcp")
    loads = (
        timed(lambda: dcp.load(workload.tensors(), checkpoint_id=folder / "dcp")) for _ in starts
    )
    listings = (timed(lambda: cli("ls", folder / "run")) for _ in starts)
    bare = (timed(lambda: subprocess.run([sys.executable, "-c", ""])) for _ in starts)
    return [
        (
            "From `Checkpointer()` to the first step",
            median(starts[1:]),
            "`dcp.load`",
            median(loads),
        ),
        ("`deltadeck ls`", median(listings), "Python's start", median(bare)),
    ]


def _rank(rank: int, size: int, folder: Path, results: torch.Tensor) -> None:
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

    _quiet()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_WORLD_SIZE="2")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    workload, mesh = Workload(Case(size // 2)), init_device_mesh("cpu", (2,))
    tensors = workload.tensors().items()
    state = {name: DTensor.from_local(own, mesh, [Shard(0)]) for name, own in tensors}
    stager, stalls = DefaultStager(StagingOptions(False, False, False, False)), []
    with deltadeck.Checkpointer({"model": state}, folder / "ranks", every=1) as ckpt:
        ckpt.save()
        for _ in range(ROUNDS + 1):
            workload.change()
            ckpt.wait()
            dist.barrier()
            ours = timed(ckpt.step)
            ckpt.wait()
            dist.barrier()
            started = time.perf_counter()
            saving = dcp.async_save(state, checkpoint_id=folder / "ranks-dcp", async_stager=stager)
            stalls.append((ours, time.perf_counter() - started))
            saving.result()
    results[rank] = torch.tensor(stalls[1:]).median(0).values
    dist.destroy_process_group()


def two_ranks(size: int, folder: Path) -> list[tuple[str, float, str, float]]:
    results = torch.zeros(2, 2).share_memory_()
    torch.multiprocessing.spawn(_rank, (size, folder, results), 2)
    ours, theirs = results.max(0).values.tolist()
    return [("The stall on two ranks, with DTensors", ours, "DCP `async_save`", theirs)]


def lightning_fit(size: int, folder: Path) -> list[tuple[str, float, str, float]]:
    """The time between two batches, with a checkpoint at each."""
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from torchdata.stateful_dataloader import StatefulDataLoader

    from deltadeck.lightning import DeltaCheckpoint

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    workload = Workload(Case(size))

    def gap(callback: lightning.Callback) -> float:
        stamps = []

        class Module(lightning.LightningModule):
            def training_step(self, *_: object) -> None:
                stamps.append(time.perf_counter())
                if checkpointer := getattr(callback, "checkpointer", None):
                    checkpointer.wait()
                workload.change()
                stamps.append(time.perf_counter())

            def configure_optimizers(self) -> torch.optim.Optimizer:
                return torch.optim.SGD(self.parameters(), lr=0)

        module = Module()
        module.model = workload.model
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(max_epochs=1, callbacks=[callback], accelerator="cpu", **quiet)
        trainer.fit(module, StatefulDataLoader(range(ROUNDS + 4)))
        return median([b - a for a, b in zip(stamps[1::2], stamps[2::2], strict=False)][-ROUNDS:])

    ours = gap(DeltaCheckpoint(folder / "fit", every=1))
    theirs = gap(ModelCheckpoint(folder / "fit-files", every_n_train_steps=1))
    return [("The stall under Lightning", ours, "`ModelCheckpoint`", theirs)]


def _quiet() -> None:
    warnings.simplefilter("ignore")
    logging.getLogger("deltadeck").setLevel(logging.ERROR)


def main() -> None:
    _quiet()
    (build := ROOT / "build/bench").mkdir(parents=True, exist_ok=True)
    lines = []
    for measure in (start_up, two_ranks, lightning_fit):
        for label, size in SIZES.items():
            with tempfile.TemporaryDirectory(dir=build) as folder:
                for what, ours, yardstick, theirs in measure(size, Path(folder)):
                    cells = report.seconds(ours), yardstick, report.seconds(theirs)
                    lines.append([f"{what}, {label}", *cells, report.times(theirs / ours)])
                    print(*lines[-1], sep=" | ", flush=True)
    head = "", "DeltaDeck", "Yardstick", "Its time", "Gain"
    report.write_section(PAGE, "interfaces", report.table(head, sorted(lines)))


if __name__ == "__main__":
    main()
