"""Tensors that say that they are on a GPU. The mark is on the storage, so views share it."""

import threading
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_HOST = -1
_BLOCKING = {
    *("_local_scalar_dense", "item", "is_nonzero", "equal", "allclose", "nonzero", "masked_select"),
    *("_unique2", "unique_dim", "unique_consecutive", "bincount"),
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_TENSORS_A_LAUNCH = 110
"""How many tensors one kernel of a `_foreach` operation takes."""


class _Placement(threading.local):
    index = None
    """Where the call in progress was told to put its result."""
    hidden = False
    """True inside `torch.nn.functional`, whose own calls `_Calls` does not see."""


_placement = _Placement()


def _storages(tensor):
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return []
        if tensor.is_sparse:
            return [tensor._values().untyped_storage(), tensor._indices().untyped_storage()]
        plain = tensor.layout == torch.strided and not tensor.is_meta
        return [tensor.untyped_storage()] if plain else []


def gpu_of(tensor):
    """The index of a tensor's GPU, or None for a tensor on the host."""
    return next((getattr(storage, "gpu", None) for storage in _storages(tensor)), None)


def move_in_place(machine, tensor, index):
    for storage in _storages(tensor):
        if not hasattr(storage, "gpu"):
            machine.allocate(storage, index)


def install(machine, patch):
    def answer(name, on_gpu):
        real = getattr(torch._C.TensorBase, name)

        def get(tensor):
            index = None if _placement.hidden else gpu_of(tensor)
            return real.__get__(tensor) if index is None else on_gpu(index)

        patch.setattr(torch.Tensor, name, property(get), raising=False)

    answer("device", lambda index: torch.device("cuda", index))
    answer("is_cuda", lambda index: True)
    answer("is_cpu", lambda index: False)


@contextmanager
def modes(machine):
    with _Calls(machine), _Operations(machine):
        yield


@contextmanager
def _placing(index, hidden=False):
    before = _placement.index, _placement.hidden
    _placement.index, _placement.hidden = index, hidden
    try:
        yield
    finally:
        _placement.index, _placement.hidden = before


class _Calls(TorchFunctionMode):
    """Handles the calls that name a device or pinned memory, which a CPU build would refuse."""

    def __init__(self, machine):
        super().__init__()
        self._machine = machine

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if handler := getattr(self, f"_{name.strip('_')}_call", None):
            return handler(func, *args, **kwargs)
        if getattr(func, "__module__", "") == "torch.nn.functional":
            places = (gpu_of(x) for x in args if isinstance(x, torch.Tensor))
            with _placing(next((p for p in places if p is not None), None), hidden=True):
                return func(*args, **kwargs)
        pin = kwargs.get("pin_memory") and kwargs.pop("pin_memory")
        index = None if name in ("device", "_parse_to") else self._index(kwargs.get("device"))
        if index is not None:
            kwargs["device"] = "cpu"
        if name in ("tensor", "as_tensor", "asarray") and index is not None:
            return self._move(func(*args, **kwargs), index)
        with _placing(index):
            result = func(*args, **kwargs)
        if pin:
            self._machine.pin(result.untyped_storage())
        return result

    def _index(self, device):
        if device is None:
            return None
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        return {"cuda": self._machine.index(device), "cpu": _HOST}.get(device.type)

    def _move(self, tensor, index, dtype=None, non_blocking=False, copy=False):
        source = gpu_of(tensor)
        if index == (_HOST if source is None else source):
            return tensor.to(dtype or tensor.dtype, copy=copy)
        with _placing(index):
            if tensor.layout != torch.strided or tensor.is_quantized:
                return tensor.clone()
            moved = torch.empty_like(tensor, dtype=dtype)
        if index == _HOST and non_blocking:
            self._machine.pin(moved.untyped_storage())
        return moved.copy_(tensor, non_blocking)

    def _to_call(self, func, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], torch.Tensor):
            args = args[0].device, args[0].dtype, *args[1:]
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args[:3], **kwargs)
        if (index := self._index(device)) is None:
            return func(tensor, *args, **kwargs, **({"copy": True} if copy else {}))
        return self._move(tensor, index, dtype, non_blocking, copy)

    def _cuda_call(self, func, tensor, device=None, non_blocking=False):
        return self._move(tensor, self._machine.index(device), None, non_blocking)

    def _cpu_call(self, func, tensor):
        return func(tensor) if gpu_of(tensor) is None else self._move(tensor, _HOST)

    def _tolist_call(self, func, tensor):
        tensor = self._cpu_call(torch.Tensor.cpu, tensor)
        with torch._C._DisableTorchDispatch():
            return func(tensor)

    def _numpy_call(self, func, tensor, force=False):
        if gpu_of(tensor) is not None and not force:
            raise TypeError(f"can't convert {tensor.device} device type tensor to numpy")
        return func(self._cpu_call(torch.Tensor.cpu, tensor), force=force)

    def _pin_memory_call(self, func, tensor):
        assert gpu_of(tensor) is None, "only host memory can be pinned"
        pinned = tensor.clone()
        self._machine.pin(pinned.untyped_storage())
        return pinned

    def _is_pinned_call(self, func, tensor):
        return self._machine.is_pinned(tensor.data_ptr())

    def _record_stream_call(self, func, tensor, stream):
        return None

    def _deepcopy_call(self, func, tensor, memo):
        copy = func(tensor, memo)
        if (index := gpu_of(tensor)) is not None:
            move_in_place(self._machine, copy, index)
        return copy


class _Operations(TorchDispatchMode):
    """Puts each result on its operands' GPU, and counts what a GPU would launch, copy and await."""

    def __init__(self, machine):
        super().__init__()
        self._machine = machine

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        machine, kwargs, name = self._machine, kwargs or {}, func.overloadpacket.__name__
        operands = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        places = [gpu_of(operand) for operand in operands]
        index = _placement.index
        if index is None:
            index = next((place for place in places if place is not None), _HOST)
        if name == "copy_" and places[0] != places[1] and None in places[:2]:
            return self._transfer(func, *args, **kwargs)
        if index == _HOST or torch.Tag.inplace_view in func.tags or name == "set_":
            return func(*args, **kwargs)
        from_host = any(p is None and x.dim() for x, p in zip(operands, places, strict=True))
        if "empty" not in name and not func.is_view:
            if from_host and machine.strict and name not in _INDEXING and "like" not in name:
                raise RuntimeError(f"{name} expected all tensors to be on the same device")
            tensors = len(args[0]) if name.startswith("_foreach") else 1
            machine.launch(index, -(-tensors // _TENSORS_A_LAUNCH))
            if self._blocks(name, args, kwargs, from_host):
                machine.count("syncs")
        result = func(*args, **kwargs)
        if not func._schema.is_mutable:
            for tensor in tree_leaves(result):
                if isinstance(tensor, torch.Tensor):
                    move_in_place(machine, tensor, index)
        return result

    def _blocks(self, name, args, kwargs, from_host):
        if name in _INDEXING:
            masked = any(index is not None and index.dtype == torch.bool for index in args[1])
            return from_host or (masked and (name == "index" or args[2].numel() > 1))
        return name in _BLOCKING or (name == "repeat_interleave" and "output_size" not in kwargs)

    def _transfer(self, func, target, source, non_blocking=False):
        machine, downward = self._machine, gpu_of(target) is None
        host, index = (target, gpu_of(source)) if downward else (source, gpu_of(target))
        queue = machine.stream(index).queue
        machine.contexts.add(index)

        def copy():
            with torch.inference_mode():
                func(target, source)

        if downward:
            machine.download(index, copy)
        else:
            machine.count("uploads")
            queue.put(copy)
        if host.numel() and not (non_blocking and machine.is_pinned(host.data_ptr())):
            machine.wait(queue)
        return target
