"""The things in a `state`: how each kind gives up its state and takes it back."""

import random
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from deltadeck.errors import ConfigError, StateError
from deltadeck.store.format.nodes import RNG, Path, is_users
from deltadeck.train.state.pieces import is_sharded
from deltadeck.train.state.snapshot import Snapshot

_IN_PLACE_BYTES = 16 << 20
_MODULE_METHODS = ("state_dict", "load_state_dict", "_save_to_state_dict", "set_extra_state")
_MODULE_LOADERS = (nn.Module._load_from_state_dict, nn.BatchNorm1d._load_from_state_dict)


class IdMap(NamedTuple):
    """This rank's part of a table whose rows are given out to raw ids."""

    table: str
    """The key of the table's vectors in its model's state dict."""
    prefix: str
    """What the keys of the map's own tensors start with."""
    first_row: int
    rows: int
    """How many rows this rank has. The last is for ids that have none."""
    owns: Callable[[torch.Tensor], torch.Tensor]
    """Flags those of some ids that are sent to this rank."""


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

    def transparent(self) -> bool:
        """Whether `load` is known to run none of the user's code, and to change no values."""
        kind = type(self.target)
        return kind.__module__ == torch.optim.lr_scheduler.__name__ or kind is torch.amp.GradScaler

    def kind(self) -> str:
        """What sort of object this is. State that another sort saved does not fit it."""
        return type(self.target).__name__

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

    def id_maps(self) -> list[IdMap]:
        return []

    def regroup(self, of_ranks: Callable[[], list[Any]]) -> Any:
        """If this state follows ids, make this rank's from that of all the ranks that saved it."""
        return None

    def watch(self, on_step: Callable[..., None], hooks: ExitStack) -> None:
        """Install the hooks that training needs. They call `on_step` at each optimizer step."""

    def amend(self, values: dict[str, Any]) -> None:
        """Correct the values that the state's members have just saved."""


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

    def transparent(self) -> bool:
        return True

    def size(self) -> int:
        return _local_bytes(self.target)


class DictAdapter(Adapter):
    """A plain dict. It stays the same object, and so do its tensors where they fit."""

    def save(self) -> Any:
        return self.target

    def load(self, value: Any) -> None:
        if not isinstance(value, dict):
            raise TypeError(f"it was saved as a {type(value).__name__}, not a dict")
        self.target.clear()
        for key, item in value.items():  # A Counter's `update` would add.
            self.target[key] = item

    def in_place(self, tensor: torch.Tensor) -> bool:
        return tensor.is_contiguous() and tensor.grad_fn is None

    def transparent(self) -> bool:
        return True


class GeneratorAdapter(Adapter):
    def save(self) -> Any:
        return self.target.get_state()

    def load(self, value: Any) -> None:
        self.target.set_state(value)

    def transparent(self) -> bool:
        return True


class ModuleAdapter(Adapter):
    def transparent(self) -> bool:
        return all(map(_loads_by_copying, self.target.modules()))

    def fixed(self) -> set[Path]:
        return {(name,) for name, _ in self.target.named_parameters(remove_duplicate=False)}

    def in_place(self, tensor: torch.Tensor) -> bool:
        return True

    def size(self) -> int:
        return sum(map(_local_bytes, (*self.target.parameters(), *self.target.buffers())))

    def collective(self) -> bool:
        replicated = torch.nn.parallel.DistributedDataParallel
        return any(isinstance(m, replicated) for m in self.target.modules()) or super().collective()


def _loads_by_copying(module: nn.Module) -> bool:
    hooked = (
        module._state_dict_pre_hooks
        or module._state_dict_hooks
        or module._load_state_dict_pre_hooks
        or module._load_state_dict_post_hooks
    )
    own = vars(module)
    patched = "state_dict" in own or "load_state_dict" in own or "_load_from_state_dict" in own
    return not (hooked or patched) and _has_stock_methods(type(module))


@cache
def _has_stock_methods(kind: type[nn.Module]) -> bool:
    return kind._load_from_state_dict in _MODULE_LOADERS and all(
        getattr(kind, name) is getattr(nn.Module, name) for name in _MODULE_METHODS
    )


class Trainer(NamedTuple):
    """What updates a parameter."""

    optimizer: torch.optim.Optimizer | None
    """None if it is fused into an embedding kernel."""
    group: dict[str, Any]
    parameter: torch.Tensor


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

    def transparent(self) -> bool:
        optimizer = self.target
        hooks = (value for name, value in vars(optimizer).items() if "state_dict" in name)
        return type(optimizer).__module__.startswith("torch.optim.") and not any(hooks)

    def model_for(self, path: Path) -> torch.Tensor | None:
        if len(path) < 3 or path[0] != "state" or type(path[1]) is not int or path[1] < 0:
            return None
        number = path[1]
        for group in self.target.param_groups:
            if number < len(group["params"]):
                return group["params"][number]  # type: ignore[no-any-return]
            number -= len(group["params"])
        return None

    def parameters(self) -> dict[int | str, torch.Tensor]:
        """The parameters, by the keys that their state has in the state dict."""
        return dict(enumerate(self._parameters()))

    def trainers(self) -> dict[int | str, Trainer]:
        """What updates each parameter, by the same keys."""
        groups = self.target.param_groups
        return dict(enumerate(Trainer(self.target, g, p) for g in groups for p in g["params"]))

    def set_steps(self, steps: Mapping[int | str, int]) -> None:
        """Say how many steps these parameters have had, if their state has no place for that."""

    def groups(self) -> dict[str, dict[str, Any]]:
        """The live parameter groups, by names that are the same in every run."""
        return {f"group {number}": group for number, group in enumerate(self.target.param_groups)}

    def options_changed(self) -> None:
        """Pass on what was just written to the groups, if the optimizer keeps it elsewhere too."""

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

    def transparent(self) -> bool:
        return True  # It only keeps the value, for its next iterator.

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

    gpus: Callable[[], list[torch.device]] = list
    """Gives the GPUs that hold the state. With none, the current device's generator is taken."""

    def save(self) -> Any:
        version, words, gauss = random.getstate()
        gpus = self._gpus() if torch.cuda.is_initialized() else []
        on_gpus = [torch.cuda.get_rng_state(gpu).numpy().tobytes() for gpu in gpus]
        return {
            "python": (version, np.array(words, np.uint32), gauss),
            "numpy": np.random.get_state(legacy=False),
            "torch": torch.get_rng_state().numpy().tobytes(),
            "cuda": on_gpus[0] if on_gpus else None,
            "more_cuda": on_gpus[1:],
        }

    def transparent(self) -> bool:
        return True

    def peek(self) -> Any:
        return None

    def load(self, value: Any) -> None:
        version, words, gauss = value["python"]
        random.setstate((version, tuple(words.reshape(words.size).tolist()), gauss))
        np.random.set_state(value["numpy"])
        torch.set_rng_state(_byte_tensor(value["torch"]))
        if value["cuda"] and torch.cuda.is_available():
            on_gpus = [value["cuda"], *value.get("more_cuda", ())]
            for gpu, state in zip(self._gpus(), on_gpus, strict=False):
                torch.cuda.set_rng_state(_byte_tensor(state), gpu)

    def _gpus(self) -> list[torch.device]:
        return self.gpus() or [torch.device("cuda")]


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
    if isinstance(target, torch.Generator):
        return GeneratorAdapter(target)
    if isinstance(target, dict) and not hasattr(target, "load_state_dict"):
        if hasattr(target, "_metadata") or {"state", "param_groups"} <= target.keys():
            raise StateError(
                f'state["{name}"] is a state dict, which training would leave behind; give the'
                " module or optimizer itself"
            )
        return DictAdapter(target)
    if not all(callable(getattr(target, m, None)) for m in ("state_dict", "load_state_dict")):
        is_loader = isinstance(target, torch.utils.data.DataLoader)
        raise StateError(
            f'state["{name}"] is a {type(target).__name__}, which cannot be restored in place; give'
            + (
                " torchdata's StatefulDataLoader instead"
                if is_loader
                else " a tensor, a dict, or an object with state_dict() and load_state_dict()"
            )
        )
    if isinstance(target, torch.nn.Module):
        return ModuleAdapter(target)
    if isinstance(target, torch.optim.Optimizer):
        return OptimizerAdapter(target)
    if isinstance(target, torch.utils.data.DataLoader):
        return LoaderAdapter(target)
    return Adapter(target)
