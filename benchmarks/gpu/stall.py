"""How long a checkpoint holds training up, beside DCP's `async_save` with reused pinned staging."""

import shutil
import statistics
import time

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import BlockingAsyncStager

import deltadeck
from benchmarks.checkpointing.workload import GIB, Case, Workload

GOALS = {26: 40, 1000: 15}
"""For each number of tables, how many times shorter than DCP's the stall should be."""


def run(device, folder, size=8 * GIB, goals=GOALS, repeats=7):
    for tables, goal in goals.items():
        case = Case(size=size, tables=None if tables == 26 else tables, device=str(device))
        workload = Workload(case)
        ours = deltadeck_stall(workload, folder / "deltadeck", device, repeats)
        theirs = dcp_stall(workload, folder / "dcp", device)
        print(
            f"{tables} tables, {size / GIB:g} GiB, {case.dirty:.0%} dirty: stall"
            f" {1000 * ours:.1f} ms, DCP's {1000 * theirs:.1f} ms: {theirs / ours:.1f} times"
            f" shorter (the goal is {goal})"
        )


def stalled(call, device):
    """The seconds until training's next kernel could start, and the call's result."""
    torch.cuda.synchronize(device)
    started, result = time.perf_counter(), call()
    torch.cuda.current_stream(device).synchronize()
    return time.perf_counter() - started, result


def deltadeck_stall(workload, uri, device, repeats):
    state, stalls = {"model": workload.model}, []
    with deltadeck.Checkpointer(state, uri, every=1) as ckpt:
        ckpt.restore()
        ckpt.save()
        for _ in range(repeats):
            ckpt.wait()
            workload.change()
            before = ckpt.stats.checkpoints
            stalls.append(stalled(ckpt.step, device)[0])
            assert ckpt.stats.checkpoints == before + 1, "the step was not checkpointed"
    saved = [tensor.clone() for tensor in workload.model.state_dict().values()]
    workload.wipe()
    with deltadeck.Checkpointer(state, uri, read_only=True) as ckpt:
        print(f"restored in {stalled(ckpt.restore, device)[0]:.2f} s")
    assert all(map(torch.equal, saved, workload.model.state_dict().values()))
    shutil.rmtree(uri)
    return statistics.median(stalls)


def dcp_stall(workload, path, device):
    """The shorter of two saves after the one that allocates the staging memory."""
    stager, stalls = BlockingAsyncStager(cache_staged_state_dict=True), []

    def save():
        writer = dcp.FileSystemWriter(path, thread_count=8, sync_files=False, overwrite=True)
        options = {"storage_writer": writer, "async_stager": stager, "no_dist": True}
        return dcp.async_save(workload.model.state_dict(), **options)

    for _ in range(3):
        seconds, durable = stalled(save, device)
        stalls.append(seconds)
        durable.result()
    shutil.rmtree(path)
    return min(stalls[1:])
