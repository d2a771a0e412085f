"""Each checkpointer behind one interface, set up as well as we know how."""

import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp

import deltadeck
from benchmarks.checkpointing.workload import Workload
from tests.programs import sidecars

sys.path.append(str(Path(__file__).parents[2] / ".tools/peers"))

Durable = Callable[[], object]


class System:
    copies = 0
    """Copies of the model that it holds in host memory."""
    warm_ups = 1

    def __init__(self, workload: Workload, uri: str) -> None:
        self.workload, self.uri, self.on_s3 = workload, uri, uri.startswith("s3://")

    def save(self) -> Durable:
        """Stall training for a checkpoint. Returns a call that blocks until it is durable."""
        raise NotImplementedError

    def stage(self) -> Durable:
        """As `save`, when only the stall is measured."""
        return self.save()

    def settle(self) -> None:
        """Finish whatever follows a checkpoint, so that it does not run into the next timing."""

    def restore(self) -> None:
        raise NotImplementedError

    def written(self) -> int:
        """The bytes that the last checkpoint wrote."""
        return sum(tensor.nbytes for tensor in self.workload.tensors().values())

    def close(self) -> None:
        pass


class DeltaDeck(System):
    track = "scan"
    warm_ups = 2
    """The first checkpoint writes everything, and the second may enlarge the arena."""

    def __init__(self, workload: Workload, uri: str, cache: str | None = None) -> None:
        super().__init__(workload, uri)
        self._open, others = (
            partial(deltadeck.Checkpointer, workload.state, uri, cache=cache),
            sidecars(),
        )
        self.ckpt = self._open(every=1, track=self.track)
        self.ckpt.restore()
        (self.sidecar,) = set(sidecars()) - set(others)

    def save(self) -> Durable:
        before = self.ckpt.stats.checkpoints
        self.ckpt.step()
        if self.ckpt.stats.checkpoints == before:  # It began a pre-copy; count all as stall.
            self.ckpt.save(keep=False)
        return self.ckpt.wait

    def settle(self) -> None:
        stats = self.ckpt.stats
        large = stats.last_written_bytes > 0.05 * stats.state_bytes
        # The sidecar takes a moment to see that a merge is due.
        time.sleep(0.6 if large or stats.checkpoints % 16 == 0 else 0.02)
        while self.sidecar.children():
            time.sleep(0.02)

    def restore(self) -> None:
        with self._open(read_only=True) as ckpt:
            ckpt.restore()

    def written(self) -> int:
        return self.ckpt.stats.last_written_bytes

    def close(self) -> None:
        self.ckpt.close()


class DeltaDeckLookups(DeltaDeck):
    track = "lookups"
    warm_ups = 4
    """Its first checkpoints are checked by a full scan."""


class Safetensors(System):
    """Stalls only to fill the page cache. A thread then syncs the file, or uploads it.

    From a folder it restores by mapping the file, and from S3 with the Run:ai model streamer.
    """

    def __init__(self, workload: Workload, uri: str) -> None:
        super().__init__(workload, uri)
        self._folder = Path(tempfile.mkdtemp() if self.on_s3 else uri)
        self._folder.mkdir(exist_ok=True, parents=True)
        self._new, self._saves = self._folder / "new", 0
        if self.on_s3:
            import boto3

            self._s3 = boto3.client("s3")
            os.environ["RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING"] = "0"

    @property
    def _file(self) -> str:
        return f"{self.uri}/{self._saves % 2}.safetensors"

    def save(self) -> Durable:
        from safetensors.torch import save_file

        save_file(self.workload.tensors(), self._new)
        self._saves += 1
        return self._persist

    def settle(self) -> None:
        for path in self._folder.iterdir():
            if str(path) != self._file:
                path.unlink()

    def restore(self) -> None:
        if not self.on_s3:
            from safetensors.torch import load_file

            self.workload.load(load_file(self._file))
            return
        from runai_model_streamer import SafetensorsStreamer

        live = self.workload.tensors()
        with SafetensorsStreamer() as streamer:
            streamer.stream_file(self._file)
            for name, tensor in streamer.get_tensors():
                live[name].copy_(tensor)

    def _persist(self) -> None:
        if self.on_s3:
            self._s3.upload_file(str(self._new), *self._file.removeprefix("s3://").split("/", 1))
        else:
            _sync(self._new).replace(self._file)

    def close(self) -> None:
        shutil.rmtree(self._folder)


class Dcp(System):
    """`async_save` with its staging memory reused, and a writing thread for each core."""

    copies = 1

    def __init__(self, workload: Workload, uri: str) -> None:
        from torch.distributed.checkpoint import staging

        super().__init__(workload, uri)
        self._threads = len(os.sched_getaffinity(0))
        self._stager = (
            staging.DefaultStager(staging.StagingOptions(False, False, False, False))
            if workload.case.device == "cpu"
            else staging.BlockingAsyncStager(cache_staged_state_dict=True)
        )
        if self.on_s3:
            from s3torchconnector import S3ClientConfig
            from s3torchconnector._s3client import S3Client

            self._region = os.environ["AWS_DEFAULT_REGION"]
            self._client = S3Client(
                self._region,
                endpoint=os.environ["AWS_ENDPOINT_URL"],
                s3client_config=S3ClientConfig(force_path_style=True),
            )
        else:
            Path(uri).mkdir(parents=True)

    def save(self) -> Durable:
        options = {"thread_count": self._threads, "overwrite": True}
        if self.on_s3:
            from s3torchconnector.dcp import S3StorageWriter

            writer = self._through_client(S3StorageWriter(self._region, self.uri, **options))
        else:
            writer = dcp.FileSystemWriter(self.uri, **options)
        tensors = self.workload.tensors()
        return dcp.async_save(
            tensors, storage_writer=writer, async_stager=self._stager, no_dist=True
        ).result

    def restore(self) -> None:
        if self.on_s3:
            from s3torchconnector.dcp import S3StorageReader

            reader = self._through_client(S3StorageReader(self._region, self.uri))
        else:
            reader = dcp.FileSystemReader(self.uri)
        dcp.load(self.workload.tensors(), storage_reader=reader, no_dist=True)

    def _through_client(self, storage: Any) -> Any:
        """s3torchconnector's readers and writers take no endpoint, but their file system does."""
        storage.fs._client = self._client
        return storage


class DlRover(System):
    """Flash checkpoint. It restores from its shared memory, as after a crash of the process."""

    copies = 1

    def __init__(self, workload: Workload, uri: str) -> None:
        super().__init__(workload, uri)
        os.environ |= {"TORCHELASTIC_RUN_ID": f"bench{os.getpid()}", "DLROVER_LOG_LEVEL": "ERROR"}
        # Forking its saver could hang on our threads' locks, and would write-protect the model.
        multiprocessing.set_start_method("spawn", force=True)
        from dlrover.python.common.multi_process import SharedQueue
        from dlrover.trainer.torch.flash_checkpoint import engine
        from dlrover.trainer.torch.flash_checkpoint.ddp import DdpCheckpointer

        # Started ahead, as dlrover-run does: it drops a request that comes while it sets up.
        engine.CheckpointEngine.saver_proc = engine.start_saver_process()
        engine.wait_socket_server(SharedQueue(name="factory"))
        time.sleep(0.3)
        Path(uri).mkdir(parents=True)
        self._checkpointer, self._step = DdpCheckpointer(uri), 0

    def save(self) -> Durable:
        self._step += 1
        self._checkpointer.save_checkpoint(self._step, self.workload.tensors())
        return self._persist

    def stage(self) -> Durable:
        from dlrover.trainer.torch.flash_checkpoint.checkpointer import StorageType

        self._step += 1
        self._checkpointer.save_checkpoint(
            self._step, self.workload.tensors(), storage_type=StorageType.MEMORY
        )
        return lambda: None

    def settle(self) -> None:
        shutil.rmtree(Path(self.uri, str(self._step - 1)), ignore_errors=True)

    def restore(self) -> None:
        self.workload.load(self._checkpointer.load_checkpoint())

    def _persist(self) -> None:
        marker = Path(self.uri, "dlrover_latest.txt")
        while not (marker.exists() and marker.read_text() == str(self._step)):
            time.sleep(0.002)
        _sync(Path(self.uri, str(self._step), "rank_0.pt"))

    def close(self) -> None:
        for child in multiprocessing.active_children():
            child.kill()
        for segment in Path("/dev/shm").glob(f"bench{os.getpid()}_*"):
            segment.unlink()
        shutil.rmtree(f"/tmp/ckpt_sock/bench{os.getpid()}", ignore_errors=True)


def _sync(path: Path) -> Path:
    with path.open("rb") as file:
        os.fsync(file.fileno())
    return path


OURS, LOOKUPS, DCP = "DeltaDeck", 'DeltaDeck, `track="lookups"`', "DCP `async_save`"
DLROVER, SAFETENSORS, CACHED = "DLRover flash", "safetensors", "DeltaDeck, with `cache=`"
SYSTEMS: dict[str, type[System]] = {
    OURS: DeltaDeck,
    LOOKUPS: DeltaDeckLookups,
    DCP: Dcp,
    DLROVER: DlRover,
    SAFETENSORS: Safetensors,
}
