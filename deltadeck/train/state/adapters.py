"""The things in a `state`: how each kind gives up its state and takes it back."""

import random
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from deltadeck.errors import ConfigError, StateError
from deltadeck.store.format.nodes import RNG, Path, is_users
from deltadeck.train.state.pieces import is_sharded
from deltadeck.train.state.snapshot import Snapshot

_IN_PLACE_BYTES = 16 << 20


class Adapter:
    """Any object with `state_dict` and `load_state_dict`."""

    remedy = "resize it"
    """What to do about a tensor of another shape than the checkpoint's."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def save(self) -> Any:
        return self.target.state_dict()

    def peek(self) -> Any:
        """The state, to restore into and to check afterwards. None if asking would disturb it."""
        return self.save()

    def load(self, value: Any) -> None:
        self.target.load_state_dict(value)

    def fixed(self) -> set[Path]:
        """The paths of tensors that the checkpoint must hold, in their present shape and dtype."""
        return set()

    def in_place(self, tensor: torch.Tensor) -> bool:
        """Whether to read straight into this tensor of its state, and then hand it back."""
        # An unknown `load_state_dict` may not expect its own memory, so only where size demands.
        return tensor.size().numel() * tensor.dtype.itemsize >= _IN_PLACE_BYTES

    def model_for(self, path: Path) -> torch.Tensor | None:
        """A tensor with the device and sharding for state that does not exist yet."""
        return None

    def size(self) -> int:
        """Bytes of state on this rank, as far as that is known without asking for it."""
        return 0

    def collective(self) -> bool:
        """Whether the ranks hold it together, so that none can restore it alone."""
        tensors = Snapshot({"state": self.peek()}).tensors.values()
        return any(is_sharded(tensor) for tensor, _ in tensors)

    def rigid(self, path: Path) -> bool:
        """Whether this tensor has a meaning only in the shards that it was saved in."""
        return False

    def watch(self, on_step: Callable[..., None], hooks: ExitStack) -> None:
        """Set up what it needs while training runs. Call `on_step` when it takes a step."""

    def amend(self, values: dict[str, Any]) -> None:
        """Correct what the members have just saved."""


class TensorAdapter(Adapter):
    def save(self) -> Any:
        return self.target

    def load(self, value: Any) -> None:
        if value is not self.target:
            with torch.no_grad():
                self.target.copy_(value)

    def fixed(self) -> set[Path]:
        return {()}

    def in_place(self, tensor: torch.Tensor) -> bool:
        return True

    def size(self) -> int:
        return _local_bytes(self.target)


class ModuleAdapter(Adapter):
    def fixed(self) -> set[Path]:
        return {(name,) for name, _ in self.target.named_parameters(remove_duplicate=False)}

    def in_place(self, tensor: torch.Tensor) -> bool:
        return True

    def size(self) -> int:
        return sum(map(_local_bytes, (*self.target.parameters(), *self.target.buffers())))

    def collective(self) -> bool:
        replicated = torch.nn.parallel.DistributedDataParallel
        return any(isinstance(m, replicated) for m in self.target.modules()) or super().collective()


class OptimizerAdapter(Adapter):
    def load(self, value: Any) -> None:
        optimizer = self.target
        options = [set(group) & set(optimizer.defaults) for group in optimizer.param_groups]
        optimizer.load_state_dict(value)
        for needed, group in zip(options, optimizer.param_groups, strict=False):
            if lacking := sorted(needed - set(group)):
                raise ValueError(f"it was saved by another optimizer, which has no {lacking[0]}")
        # torch casts state to its parameter's dtype, which loses fp32 state of bf16 weights.
        for number, parameter in enumerate(self._parameters()):
            if number in value.get("state", ()) and parameter in optimizer.state:
                state = optimizer.state[parameter]
                state.update(_uncast(value["state"][number], state))

    def in_place(self, tensor: torch.Tensor) -> bool:
        return True

    def model_for(self, path: Path) -> torch.Tensor | None:
        if len(path) < 3 or path[0] != "state" or type(path[1]) is not int:
            return None
        return next(iter(self._parameters()[path[1] : path[1] + 1]), None)

    def size(self) -> int:
        # A guess, since most state is made at the first step.
        return sum(map(_local_bytes, self._parameters()))

    def collective(self) -> bool:
        return any(map(is_sharded, self._parameters()))

    def watch(self, on_step: Callable[..., None], hooks: ExitStack) -> None:
        if hasattr(self.target, "_optimizer_step_post_hooks"):
            hooks.enter_context(self.target.register_step_post_hook(on_step))

    def _parameters(self) -> list[torch.Tensor]:
        return [p for group in self.target.param_groups for p in group["params"]]


def _uncast(saved: Any, loaded: Any) -> Any:
    if isinstance(saved, torch.Tensor) and isinstance(loaded, torch.Tensor):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if isinstance(saved, dict) and isinstance(loaded, dict):
        return {k: _uncast(saved[k], v) if k in saved else v for k, v in loaded.items()}
    if type(saved) in (list, tuple) and type(loaded) is type(saved) and len(saved) == len(loaded):
        return type(saved)(map(_uncast, saved, loaded))
    return saved if isinstance(saved, str) else loaded


class LoaderAdapter(Adapter):
    """torchdata's `StatefulDataLoader`."""

    def peek(self) -> Any:
        return None  # Its `state_dict` would start an iterator, before the user's `set_epoch`.

    def load(self, value: Any) -> None:
        loader = self.target
        loader.load_state_dict(value)

        # A new iterator draws a seed from the global generator. The unbroken run drew this one's
        # before the checkpoint, so drawing it again must not show.
        def resume() -> Any:
            del loader._get_iterator
            with torch.random.fork_rng(devices=[]):
                iterator = loader._get_iterator()
            # torchdata counts twice the batches that it skips in a dataset with no state.
            iterator._num_yielded = value.get("_num_yielded", iterator._num_yielded)
            return iterator

        loader._get_iterator = resume


class RngAdapter(Adapter):
    """The global generators of Python, NumPy and torch."""

    def save(self) -> Any:
        version, words, gauss = random.getstate()
        return {
            "python": (version, np.array(words, np.uint32), gauss),
            "numpy": np.random.get_state(legacy=False),
            "torch": torch.get_rng_state().numpy().tobytes(),
            # Only this rank's device: asking the others would open a context on each.
            "cuda": torch.cuda.get_rng_state().numpy().tobytes()
            if torch.cuda.is_initialized()
            else None,
        }

    def peek(self) -> Any:
        return None

    def load(self, value: Any) -> None:
        version, words, gauss = value["python"]
        random.setstate((version, tuple(words.reshape(words.size).tolist()), gauss))
        np.random.set_state(value["numpy"])
        torch.set_rng_state(_byte_tensor(value["torch"]))
        if value["cuda"] and torch.cuda.is_available():
            torch.cuda.set_rng_state(_byte_tensor(value["cuda"]))


def _byte_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(memoryview(data)), dtype=torch.uint8)


def _local_bytes(tensor: Any) -> int:
    if torch.nn.parameter.is_lazy(tensor):
        return 0
    if hasattr(tensor, "local_shards"):
        return sum(_local_bytes(shard.tensor) for shard in tensor.local_shards())
    local = getattr(tensor, "_local_tensor", tensor)
    return int(local.numel() * local.dtype.itemsize)


def adapters_of(state: Mapping[str, Any]) -> dict[str, Adapter]:
    """The user's state, and the generators last, so that nothing draws from them after a load."""
    if not isinstance(state, Mapping) or not state:
        raise ConfigError('state must map names to things, as {"model": model, "optimizer": opt}')
    adapters = {}
    for name, target in state.items():
        if not isinstance(name, str) or not is_users(name):
            raise ConfigError(f"{name!r} cannot name a part of the state; use another string")
        adapters[name] = _adapter(name, target)
    return {**adapters, RNG: RngAdapter(None)}


def _adapter(name: str, target: Any) -> Adapter:
    if isinstance(target, torch.Tensor):
        return TensorAdapter(target)
    if not all(callable(getattr(target, m, None)) for m in ("state_dict", "load_state_dict")):
        is_loader = isinstance(target, torch.utils.data.DataLoader)
        raise StateError(
            f'state["{name}"] is a {type(target).__name__}, which cannot be restored in place; give'
            + (
                " torchdata's StatefulDataLoader instead"
                if is_loader
                else " a tensor, or an object with state_dict() and load_state_dict()"
            )
        )
    if isinstance(target, torch.nn.Module):
        return ModuleAdapter(target)
    if isinstance(target, torch.optim.Optimizer):
        return OptimizerAdapter(target)
    if isinstance(target, torch.utils.data.DataLoader):
        return LoaderAdapter(target)
    return Adapter(target)
