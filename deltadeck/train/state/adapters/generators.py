"""Random number generators: a program's own, and the global ones."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from deltadeck.train.state.adapters.base import Adapter


class GeneratorAdapter(Adapter):
    def save(self) -> Any:
        return self.target.get_state()

    def load(self, value: Any) -> None:
        self.target.set_state(value)

    def transparent(self) -> bool:
        return True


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
