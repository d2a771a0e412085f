"""The state of the simulated GPUs: contexts, memory, streams, and counts of what was asked."""

import gc
import threading
import time
import weakref
from collections import Counter, deque
from contextlib import contextmanager

import torch


class Queue:
    """A stream's unfinished work. It runs as late as CUDA allows, so a missing wait shows."""

    def __init__(self, index):
        self.index, self.queued, self.done = index, 0, 0
        self._work, self._lock = deque(), threading.RLock()

    def put(self, work):
        with self._lock:
            self._work.append(work)
            self.queued += 1

    def finish(self, until=None):
        with self._lock:
            while self._work and (until is None or self.done < until):
                work = self._work.popleft()
                self.done += 1
                with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                    work()


class _ThreadState(threading.local):
    def __init__(self):
        self.device, self.streams, self.counters = 0, {}, []
        self.last_error = None


class Machine:
    def __init__(self, gpus=4, memory=8 << 30):
        self.gpus, self.memory = gpus, memory
        self.used = [0] * gpus
        self.contexts = set()
        """The GPUs on which the process has opened a context."""
        self.counts = Counter()
        """Launches, uploads, downloads, syncs, allocations and compiles, over all threads."""
        self.download_seconds = 0.0
        self.failing_downloads = 0
        """How many more downloads on a stream other than the default one fail."""
        self.can_pin = self.has_compiler = self.has_context_events = True
        self.strict = True
        """Whether an operation on both host and GPU tensors is an error."""
        self.on_compile = lambda name: None
        self.thread = _ThreadState()
        self.queues, self.pinned, self.variants = [], {}, set()
        self.generators = [torch.Generator() for _ in range(gpus)]
        self.default_streams = []
        self._lock = threading.RLock()

    @contextmanager
    def counting(self):
        """The counts of the calling thread alone, during a block."""
        self.thread.counters.append(counter := Counter())
        try:
            yield counter
        finally:
            self.thread.counters.pop()

    def count(self, what, number=1):
        with self._lock:
            for counter in (self.counts, *self.thread.counters):
                counter[what] += number

    def index(self, device=None):
        if isinstance(device, str):
            device = torch.device(device)
        index = getattr(device, "index", device)
        return self.thread.device if index is None else index

    def stream(self, index):
        return self.thread.streams.get(index) or self.default_streams[index]

    def wait(self, queue, until=None):
        """Block the host until a stream has done its work."""
        self.contexts.add(queue.index)
        self.count("syncs")
        queue.finish(until)

    def launch(self, index, number=1):
        """Note a kernel that the caller then runs at once, after what its stream still holds."""
        error, self.thread.last_error = self.thread.last_error, None
        if error:  # After a launch torch asks for the thread's last error, whatever call made it.
            raise RuntimeError(f"CUDA error: {error}")
        self.contexts.add(index)
        self.count("launches", number)
        self.stream(index).queue.finish()

    def download(self, index, copy):
        stream = self.stream(index)

        def work():
            if stream is not self.default_streams[index]:
                time.sleep(self.download_seconds)
                if self.failing_downloads:
                    self.failing_downloads -= 1
                    raise RuntimeError("CUDA error: the simulated download failed")
            copy()

        self.count("downloads")
        stream.queue.put(work)

    def in_use(self, index):
        gc.collect()  # The interpreter leaves a launch's arguments in reference cycles.
        return self.used[index]

    def allocate(self, storage, index):
        """Put host memory on a GPU, within that GPU's capacity."""
        size = storage.nbytes()
        with self._lock:
            limit = self.memory - size
            if self.used[index] > limit and self.in_use(index) > limit:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
            self._add(index, size)
        self.contexts.add(index)
        self.count("allocations", size > 0)
        storage.gpu = index
        weakref.finalize(storage, self._add, index, -size)

    def managed(self, shape, dtype=torch.float32, device=None):
        """A UVM tensor: it is on a GPU, and takes none of its memory."""
        tensor = torch.zeros(shape, dtype=dtype, device="cpu")
        storage = tensor.untyped_storage()
        storage.gpu, storage.managed = self.index(device), True
        self.contexts.add(storage.gpu)
        return tensor

    def pin(self, storage):
        self.pinned[storage.data_ptr()] = storage.nbytes()
        weakref.finalize(storage, self.pinned.pop, storage.data_ptr(), None)

    def is_pinned(self, address):
        return any(0 <= address - start < size for start, size in self.pinned.copy().items())

    def _add(self, index, size):
        with self._lock:
            self.used[index] += size
