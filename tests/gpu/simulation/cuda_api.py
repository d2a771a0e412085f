"""`torch.cuda`, and the few calls of the driver and of FBGEMM that the product makes."""

import ctypes
import time
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import torch

from tests.gpu.simulation.machine import Queue


class Event:
    machine = None
    by_handle = None

    def __init__(self, enable_timing=False, blocking=False):
        self.cuda_event, self._marks, self._time = 0, [], None

    def record(self, stream=None):
        self.capture([(stream or self.machine.stream(self.machine.index())).queue])

    def capture(self, queues):
        for queue in queues:
            self.machine.contexts.add(queue.index)
            if queue.done == queue.queued:
                self._note_time()
            else:
                queue.put(self._note_time)
        self._marks = [(queue, queue.queued) for queue in queues]
        self.cuda_event = id(self)
        self.by_handle[id(self)] = self

    def wait(self, stream=None):
        stream = stream or self.machine.stream(self.machine.index())
        for queue, until in self._marks:
            if queue is not stream.queue:
                stream.queue.put(partial(queue.finish, until))

    def query(self):
        return all(queue.done >= until for queue, until in self._marks)

    def synchronize(self):
        self.machine.count("syncs")
        for queue, until in self._marks:
            queue.finish(until)

    def elapsed_time(self, end):
        assert self.query() and end.query(), "both events must have completed"
        return 1000 * (end._time - self._time)

    def _note_time(self):
        self._time = time.perf_counter()


class Stream:
    machine = None

    def __init__(self, device=None, priority=0):
        self.device = torch.device("cuda", self.machine.index(device))
        self.queue, self.cuda_stream = Queue(self.device.index), id(self)
        self.machine.queues.append(self.queue)
        self.machine.contexts.add(self.device.index)

    def later(self, work):
        """Queue a function, as a kernel that runs only once something waits for it."""
        self.queue.put(work)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def synchronize(self):
        self.machine.wait(self.queue)


def install(machine, patch):
    thread = machine.thread
    for kind in (Event, Stream):
        patch.setattr(kind, "machine", machine)
    patch.setattr(Event, "by_handle", {})
    machine.default_streams = [Stream(index) for index in range(machine.gpus)]
    machine.contexts.clear()

    def set_device(device):
        thread.device = machine.index(device)
        machine.contexts.add(thread.device)

    def set_stream(stream):
        set_device(stream.device)
        thread.streams[thread.device] = stream

    @contextmanager
    def on_device(device):
        before = thread.device
        set_device(device)
        try:
            yield
        finally:
            thread.device = before  # Unlike leaving a stream, this opens no context.

    @contextmanager
    def on_stream(stream):
        if stream is None:
            yield
            return
        before = machine.stream(stream.device.index), machine.stream(thread.device)
        set_stream(stream)
        try:
            yield
        finally:
            for earlier in before:
                set_stream(earlier)

    def queues(index):
        return [queue for queue in machine.queues if queue.index == index]

    def synchronize(device=None):
        machine.contexts.add(index := machine.index(device))
        machine.count("syncs")
        for queue in queues(index):
            queue.finish()

    def register(address, size, flags):
        machine.contexts.add(thread.device)
        if machine.can_pin:
            machine.pinned[address] = size
        else:
            thread.last_error = "invalid argument"
        return int(not machine.can_pin)

    def unregister(address):
        machine.contexts.add(thread.device)
        del machine.pinned[address]
        return 0

    def raw_stream(index):
        return machine.stream(index).cuda_stream

    def device_pointer(reference, address, flags):
        reference._obj.value = address.value
        return int(not machine.is_pinned(address.value))

    def generator(device):
        return machine.generators[machine.index(device)]

    runtime = SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=unregister)
    functions = {
        "Event": Event,
        "Stream": Stream,
        "cudart": lambda: runtime,
        "current_device": lambda: thread.device,
        "current_stream": lambda device=None: machine.stream(machine.index(device)),
        "default_stream": lambda device=None: machine.default_streams[machine.index(device)],
        "device": on_device,
        "device_count": lambda: machine.gpus,
        "empty_cache": lambda: None,
        "get_device_properties": lambda device=None: SimpleNamespace(
            name="a simulated GPU", total_memory=machine.memory
        ),
        "get_rng_state": lambda device=None: generator(device).get_state(),
        "is_available": lambda: True,
        "is_current_stream_capturing": lambda: False,
        "is_initialized": lambda: bool(machine.contexts),
        "manual_seed_all": lambda seed: [g.manual_seed(seed) for g in machine.generators],
        "mem_get_info": lambda device=None: (
            machine.memory - machine.in_use(machine.index(device)),
            machine.memory,
        ),
        "memory_allocated": lambda device=None: machine.in_use(machine.index(device)),
        "set_device": set_device,
        "set_rng_state": lambda state, device=None: generator(device).set_state(state),
        "set_stream": set_stream,
        "stream": on_stream,
        "synchronize": synchronize,
    }
    for name, function in functions.items():
        patch.setattr(torch.cuda, name, function)
    patch.setattr(torch._C, "_cuda_hasPrimaryContext", machine.contexts.__contains__, raising=False)
    patch.setattr(torch._C, "_cuda_getCurrentRawStream", raw_stream, raising=False)
    patch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)

    def current_context(reference):
        reference._obj.value = 1 + thread.device
        return 0

    def record_context(context, event):
        Event.by_handle[event.value].capture(queues(context.value - 1))
        return 0

    def load_library(name, *args, **kwargs):
        if name != "libcuda.so.1":
            return real_library(name, *args, **kwargs)
        driver = SimpleNamespace(
            cuCtxGetCurrent=current_context, cuMemHostGetDevicePointer_v2=device_pointer
        )
        if machine.has_context_events:
            driver.cuCtxRecordEvent = record_context
        return driver

    real_library = ctypes.CDLL
    patch.setattr(ctypes, "CDLL", load_library)

    operators = {
        "is_uvm_tensor": lambda tensor: hasattr(tensor.untyped_storage(), "managed"),
        "new_managed_tensor": lambda like, size: machine.managed(size, like.dtype, like.device),
    }
    for name, function in operators.items():
        patch.setattr(torch.ops.fbgemm, name, function, raising=False)
