"""The GPU engine against the CPU's: on a GPU if there is one, else in Triton's interpreter."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from deltadeck.fingerprint.cpu import CpuEngine, Span
from deltadeck.fingerprint.gpu import GpuEngine
from deltadeck.fingerprint.tracker import Copy, Rows
from deltadeck.store.format.geometry import Box
from deltadeck.store.io.sinks import ArraySink
from deltadeck.train.restore.tensor_reader import DeviceSink
from deltadeck.train.state.pieces import byte_tensor

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def take(engine, rows, rehash):
    copies, used = [], 0
    for cut in rows.tracker.cuts():
        ids = used + cut.count * rows.tracker.box.width
        copies.append(Copy(rows, cut, used, ids))
        used = ids + 4 * cut.count * cut.sparse
    arena = np.zeros(used, np.uint8)
    if download := engine.gather(copies, arena, rehash):
        download()
    for copy in copies:
        rows.tracker.clear(copy.cut)
    return [copy.cut for copy in copies], arena.tobytes()


class Twins:
    """One matrix under both engines, which must agree after every move."""

    def __init__(self, count, width, margin=0, **options):
        wide = np.random.default_rng(width).integers(0, 256, (count, margin + width), np.uint8)
        self.host, self.device = wide[:, margin:], torch.tensor(wide, device=DEVICE)[:, margin:]
        self.cpu, self.gpu = CpuEngine(1), GpuEngine(DEVICE, **options)
        box = Box(2**33, count, 48, width)
        self.ours = Rows(self.cpu.track(box), Span.of(self.host))
        self.theirs = Rows(self.gpu.track(box), self.device)

    def change(self, rows):
        self.host[rows, -1] += 1
        self.device[rows, -1] += 1

    def scan(self, only=None):
        flags = None if only is None else torch.tensor(only, device=DEVICE)
        self.cpu.scan([replace(self.ours, only=only)])
        self.gpu.scan([replace(self.theirs, only=flags)])
        self.agree()

    def gather(self, rehash=False):
        taken = take(self.cpu, self.ours, rehash)
        assert take(self.gpu, self.theirs, rehash) == taken
        self.agree()
        return taken[0]

    def agree(self):
        ours, theirs = self.ours.tracker, self.theirs.tracker
        assert np.array_equal(theirs.fingerprints.cpu().numpy().view(np.uint64), ours.fingerprints)
        assert np.array_equal(theirs.dirty.cpu().numpy(), ours.dirty)
        assert np.array_equal(theirs.counts, ours.counts)
        assert (theirs.digest, theirs.changed) == (ours.digest, ours.changed)


@pytest.mark.parametrize(
    ("width", "margin"), [(1, 0), (4, 0), (6, 2), (24, 0), (64, 0), (100, 3), (512, 8), (16400, 0)]
)
def test_both_kernels_find_and_take_the_same_rows(width, margin):
    count = max(12_000 // width, 5)
    twins = Twins(count, width, margin)
    twins.scan()
    twins.gather()
    twins.change([0, count - 1])
    twins.scan()
    twins.change([0])
    assert [cut.count for cut in twins.gather(rehash=True)] == [2]
    twins.change([1, 2])
    twins.scan(only=np.arange(count) == 2)
    assert twins.theirs.tracker.changed == 1


def test_a_small_gather_buffer_takes_dense_and_sparse_blocks_in_turns():
    twins = Twins(3 * 1024 + 5, 4096, gather_bytes=1 << 20)
    twins.change([7, 3075])
    twins.scan(only=np.isin(np.arange(3077), [7, 1023, 2048, 3075]))
    for rows in (twins.ours, twins.theirs):
        rows.tracker.dirty[1024:2048] = True
        rows.tracker.counts[1] = 1024
    assert [cut.sparse for cut in twins.gather()] == [True, False, True]


def test_device_sink_writes_what_the_host_sink_does():
    tensor, box = torch.zeros(12, 8, device=DEVICE)[2:, :5], Box(0, 10, 0, 20)
    host = np.zeros((10, 20), np.uint8)
    data = np.arange(24, dtype=np.uint8).reshape(3, 8)
    for sink in (DeviceSink(byte_tensor(tensor, box, 32), box), ArraySink(host, box)):
        sink.write(slice(1, 4), slice(4, 12), data)
        sink.write(np.array([0, 3, 9]), slice(8, 16), data)
    assert tensor.cpu().contiguous().numpy().tobytes() == host.tobytes()
