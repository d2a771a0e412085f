"""Compiles the kernels and tries them against the CPU's, before anything relies on them."""

import numpy as np
import torch

from deltadeck.errors import ConfigError
from deltadeck.fingerprint.cpu import CpuEngine, Span
from deltadeck.fingerprint.gpu.compiler import first_launch
from deltadeck.fingerprint.gpu.engine import GpuEngine
from deltadeck.fingerprint.tracker import GROUP_BYTES, Copy, Engine, Rows
from deltadeck.store.format.extents import chunk_size, extent_size
from deltadeck.store.format.geometry import Box, Cut

SHAPES = (
    *((width, 1) for width in (16 << 10, 528, 272, 48, 132, 20, 131)),
    *((width, GROUP_BYTES // width) for width in (4, 2, 8, 1)),
)
"""A width and a group for each layout."""
_ROWS = 3


def tried_engine(device: torch.device) -> GpuEngine:
    """An engine whose kernels have given the right result in every layout."""
    random, cpu, ours, theirs = np.random.default_rng(0), CpuEngine(1), [], []
    with first_launch(device):
        gpu = GpuEngine(device)
        for width, group in SHAPES:
            box = Box(5, _ROWS, 0, width)
            matrix = random.integers(0, 256, (_ROWS, width), np.uint8)
            tensor = torch.from_numpy(matrix).to(device)
            ours.append(Rows(gpu.track(box, group), Span(tensor.data_ptr(), width, tensor)))
            theirs.append(Rows(cpu.track(box, group), Span.of(matrix)))
        agree = _scan_and_gather(gpu, ours) == _scan_and_gather(cpu, theirs)
    if not agree:
        raise ConfigError(
            f"the kernels that Triton compiled for {device} give wrong results; install the Triton"
            f" that torch {torch.__version__} ships with"
        )
    return gpu


def _scan_and_gather(engine: Engine, shards: list[Rows]) -> list[object]:
    engine.scan(shards)
    found: list[object] = [(s.tracker.digest, s.tracker.counts.tolist()) for s in shards]
    copies, end = [], 0
    for shard in shards:
        width = shard.tracker.box.width
        copies.append(
            Copy(shard, Cut(0, _ROWS, _ROWS, True), end, end + extent_size(_ROWS * width))
        )
        end += chunk_size(_ROWS, width, True)
    arena = np.zeros(end, np.uint8)
    if download := engine.gather(copies, arena):
        download()
    for copy in copies:
        tracker = copy.rows.tracker
        rows, ids = arena[copy.rows_out :][: tracker.box.size], arena[copy.ids_out :][: 4 * _ROWS]
        found += tracker.digest, rows.tobytes(), ids.tobytes()
    return found
