"""The GPU engine against the CPU's: on a GPU if there is one, else on a simulated one."""

import numpy as np
import pytest
import torch

from deltadeck.fingerprint.cpu import CpuEngine, Span
from deltadeck.fingerprint.gpu import trial
from deltadeck.fingerprint.gpu.descriptors import LAYOUTS
from deltadeck.fingerprint.gpu.engine import GpuEngine
from deltadeck.fingerprint.gpu.launch import choose_layout
from deltadeck.fingerprint.tracker import GROUP_BYTES, Copy, Rows
from deltadeck.store.format.extents import chunk_size, extent_size
from deltadeck.store.format.geometry import Box, Cut
from deltadeck.store.io.sinks import ArraySink
from deltadeck.train.restore.device_sink import DeviceSink
from deltadeck.train.state.pieces import byte_tensor
from tests.fingerprint import reference
from tests.gpu.fixtures import device, gpu

__all__ = ["device", "gpu"]


def take(engine, rows, cuts):
    """The rows and ids of each chunk, as a gather leaves them in an arena."""
    copies, end, width = [], 64, rows.tracker.box.width
    for cut in cuts:
        copies.append(Copy(rows, cut, end, end + extent_size(cut.count * width)))
        end += chunk_size(cut.count, width, cut.sparse)
        rows.tracker.clear(cut)
    arena = np.zeros(end + 64, np.uint8)
    if download := engine.gather(copies, arena):
        download()
    assert not arena[:64].any() and not arena[-64:].any()
    return [
        (
            arena[copy.rows_out :][: copy.cut.count * width].tobytes(),
            arena[copy.ids_out :][: 4 * copy.cut.count * copy.cut.sparse].tobytes(),
        )
        for copy in copies
    ]


class Twins:
    """One matrix under both engines, which must agree after every move."""

    def __init__(self, device, count, width, margin=0, group=1):
        wide = np.random.default_rng(width).integers(0, 256, (count, margin + width), np.uint8)
        self.host, self.device = wide[:, margin:], torch.tensor(wide, device=device)[:, margin:]
        self.cpu, self.gpu = CpuEngine(1), GpuEngine(device)
        box = Box(2**33, count, 48 if group == 1 else 0, width)
        self.on_cpu = Rows(self.cpu.track(box, group), Span.of(self.host))
        span = Span(self.device.data_ptr(), margin + width, self.device)
        self.on_gpu = Rows(self.gpu.track(box, group), span)
        self.tracker = self.on_gpu.tracker

    def change(self, rows):
        self.host[rows, -1] += 1
        self.device[rows, -1] += 1

    def mark_all(self, dirty):
        self.cpu.mark_all(self.on_cpu.tracker, dirty)
        self.gpu.mark_all(self.tracker, dirty)

    def resize(self, row, count):
        box = self.tracker.box._replace(row=row, rows=count)
        self.on_cpu.tracker = self.cpu.resize(self.on_cpu.tracker, box)
        self.on_gpu.tracker = self.tracker = self.gpu.resize(self.tracker, box)

    def scan(self, only=None, sample=None):
        flags = None if only is None else np.isin(np.arange(len(self.host)), only)
        self.cpu.scan([Rows(self.on_cpu.tracker, self.on_cpu.matrix, flags, sample)])
        flags = None if only is None else torch.tensor(flags, device=self.device.device)
        self.gpu.scan([Rows(self.tracker, self.on_gpu.matrix, flags, sample)])
        self.agree()
        ours = self.on_cpu.tracker
        assert self.tracker.changed == ours.changed
        assert only is None or self.tracker.strays == ours.strays

    def gather(self, cuts=None):
        cuts = cuts or list(self.tracker.cuts())
        assert take(self.gpu, self.on_gpu, cuts) == take(self.cpu, self.on_cpu, cuts)
        self.agree()
        return cuts

    def agree(self):
        assert self.tracker.counts.tolist() == self.on_cpu.tracker.counts.tolist()
        assert self.tracker.digest == self.on_cpu.tracker.digest


def test_the_trial_at_start_up_covers_every_layout():
    numbers = [choose_layout(width, group, width & 15, 128)[0] for width, group in trial.SHAPES]
    assert numbers == list(range(len(LAYOUTS)))


@pytest.mark.parametrize(
    ("width", "margin", "grouped"),
    [
        *((width, 0, False) for width in (4, 24, 64, 132, 272, 1040, 16400)),
        *((width, margin, False) for width, margin in ((6, 2), (100, 3), (512, 8))),
        *((width, 0, True) for width in (1, 2, 4, 8, 16)),
    ],
)
def test_both_engines_find_and_take_the_same_rows(device, width, margin, grouped):
    group = GROUP_BYTES // width if grouped else 1
    count = max(min(2500 // width, 140 * group), 5) | 1
    twins = Twins(device, count, width, margin, group)
    twins.scan()
    assert twins.tracker.digest == reference.digest(twins.host, twins.tracker.box)
    twins.gather()
    twins.change([0, count - 1])
    twins.scan()
    dirty = group + (count % group or group)
    assert twins.tracker.counts.tolist() == [dirty]
    twins.change([0])  # After the scan, so only the gather can put this into the digest.
    twins.gather([Cut(0, count, dirty, True)])
    assert twins.tracker.digest == reference.digest(twins.host, twins.tracker.box)


def test_a_guided_scan_reads_marked_and_sampled_rows_and_counts_strays(device):
    twins = Twins(device, 200, 64)
    twins.scan()
    twins.mark_all(False)
    twins.change([1, 2, 13, 14, 193])
    twins.scan(only=[2, 3])
    assert (twins.tracker.changed, twins.tracker.strays) == (1, 0)
    twins.scan(only=[1], sample=(3, 10))
    assert (twins.tracker.changed, twins.tracker.strays) == (3, 2)
    assert twins.gather() == [Cut(0, 200, 4, True)]


@pytest.mark.parametrize(("width", "group"), [(64, 1), (4, 16)])
def test_a_resized_shard_keeps_its_clean_and_dirty_rows(device, width, group):
    twins = Twins(device, 300, width, group=group)
    for row, count in [(0, 150), (0, 290), (7, 210)]:
        twins.resize(row, count)
        twins.scan()
        assert twins.tracker.digest == reference.digest(twins.host[:count], twins.tracker.box)
        twins.mark_all(False)
        twins.change([40])
        twins.scan()


def test_ids_are_listed_in_order_across_programs_and_blocks(device):
    twins = Twins(device, 70_000, 64)
    rows = [5, 6, 16_383, 16_384, 40_000, 65_535, 65_536, 69_999]
    twins.scan(only=rows)
    assert twins.tracker.counts.tolist() == [6, 2]
    assert twins.gather() == [Cut(0, 70_000, 8, True)]


def test_a_delta_larger_than_the_buffer_is_taken_in_rounds(gpu, monkeypatch):
    monkeypatch.setattr("deltadeck.fingerprint.gpu.kernels.THREADS", 1 << 14)
    gpu.memory = 64 << 20
    twins = Twins(torch.device("cuda", 1), 3 * 1024 + 5, 4096)
    twins.mark_all(True)
    with gpu.counting() as counts:
        assert len(twins.gather()) == 4
    assert counts["launches"] == 1 + 3  # To set the flags, and then one for each round.
    assert counts["syncs"] == 2 + 3  # Since this arena is not pinned, each copy blocks too.
    assert twins.tracker.digest == CpuEngine(1).digest(twins.host, twins.tracker.box)


def test_device_sink_writes_what_the_host_sink_does(device):
    tensor, box = torch.zeros(12, 8, device=device)[2:, :5], Box(0, 10, 0, 20)
    host = np.zeros((10, 20), np.uint8)
    data = np.arange(24, dtype=np.uint8).reshape(3, 8)
    for sink in (DeviceSink(byte_tensor(tensor, box, 32), box), ArraySink(host, box)):
        sink.write(slice(1, 4), slice(4, 12), data)
        sink.write(np.array([0, 3, 9]), slice(8, 16), data)
        sink.write(np.array([2, 4, 5]), slice(1, 8), data[:, :7])
    assert tensor.cpu().contiguous().numpy().tobytes() == host.tobytes()
