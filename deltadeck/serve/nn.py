"""Modules through which a trained model infers from an `EmbeddingServer`."""

import threading
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from deltadeck.errors import ConfigError, StateError
from deltadeck.serve.server import EmbeddingServer
from deltadeck.serve.tensors import upload
from deltadeck.store.format.records import Checkpoint


class _Served(nn.Module):
    def __init__(
        self,
        server: EmbeddingServer,
        table: str,
        *,
        max_norm: float | None = None,
        norm_type: float = 2.0,
    ) -> None:
        super().__init__()
        self.server, self.table, self.max_norm, self.norm_type = server, table, max_norm, norm_type
        no_rows = server.lookup(table, [])
        self.embedding_dim, self._dtype = no_rows.shape[-1], no_rows.dtype

    @property
    def num_embeddings(self) -> int:
        return self.server.tables[self.table][0]

    @property
    def weight(self) -> torch.Tensor:
        """A copy of the whole table, for code that reaches past `forward`."""
        return self.server.weights(self.table)[self.table]

    def extra_repr(self) -> str:
        return repr(self.table)

    def _rows(self, ids: torch.Tensor) -> torch.Tensor:
        rows = self.server.lookup(self.table, ids, by_row=True)
        if self.max_norm is not None:
            flat = rows.view(-1, rows.shape[-1])
            places = torch.arange(len(flat), device=flat.device)
            torch.embedding_renorm_(flat, places, self.max_norm, self.norm_type)
        return rows


class Embedding(_Served):
    """Stands in for `nn.Embedding`. As there, its input is row numbers."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._rows(input)


class EmbeddingBag(_Served):
    """Stands in for `nn.EmbeddingBag`. As there, its input is row numbers."""

    def __init__(
        self,
        server: EmbeddingServer,
        table: str,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
    ) -> None:
        super().__init__(server, table, max_norm=max_norm, norm_type=norm_type)
        self.mode, self.include_last_offset = mode, include_last_offset
        if padding_idx is not None and padding_idx < 0:
            padding_idx += self.num_embeddings
        self.padding_idx = padding_idx

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        plain = self.mode != "max" and self.padding_idx is None and self.max_norm is None
        # Torch's kernels round sums of 16-bit floats in ways of their own.
        if plain and self._dtype in (torch.float32, torch.float64):
            return self.server.lookup(
                self.table,
                input,
                offsets,
                pooling=self.mode,
                weights=per_sample_weights,
                include_last_offset=self.include_last_offset,
                by_row=True,
            )
        rows, padding = self._rows(input.reshape(-1)), None
        places = torch.arange(len(rows), dtype=input.dtype, device=rows.device).view(input.shape)
        if self.padding_idx is not None:
            padding, rows = len(rows), functional.pad(rows, (0, 0, 0, 1))
            places = places.masked_fill(upload(input, rows.device) == self.padding_idx, padding)
        return functional.embedding_bag(
            places,
            rows,
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )


class ServedModel(nn.Module):
    """A model, checkpointed under `name`, whose every forward pass runs on one checkpoint.

    The model is changed in place: its embeddings become served ones, its other weights follow the
    server's, and it is put in eval mode. What its state dict holds may be on the meta device.
    """

    def __init__(self, model: nn.Module, server: EmbeddingServer, name: str = "model") -> None:
        super().__init__()
        self.server, self._name = server, name
        self._loaded: Checkpoint | None = None
        self._loading, self._last = threading.Lock(), threading.local()
        with server.pinned():
            stand_ins = {
                path: stand_in
                for path, module in model.named_modules(remove_duplicate=False)
                if (stand_in := _stand_in(module, server, ".".join(filter(None, (name, path)))))
            }
            model = stand_ins.pop("", model)
            for path, stand_in in stand_ins.items():
                model.set_submodule(path, stand_in)
            self.model = model
            self.eval().requires_grad_(False)
            self._load()
        _refuse_meta(model)

    @property
    def step(self) -> int | None:
        """The step that this thread's last forward pass ran on."""
        return getattr(self._last, "step", None)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self.server.pinned() as step:
            self._load()
            self._last.step = step
            return self.model(*args, **kwargs)

    def _load(self) -> None:
        """Load the dense weights. Pins ensure that no thread is still at the last checkpoint."""
        with self._loading:
            if (checkpoint := self.server.checkpoint) is self._loaded:
                return
            state = self.model.state_dict()
            keys = {f"{self._name}.{k}": k for k, v in state.items() if isinstance(v, torch.Tensor)}
            state.update({keys[n]: tensor for n, tensor in self.server.weights(keys).items()})
            if self.server.device.type == "cuda":
                # Other streams may still read the old weights, and must not yet read the new.
                torch.cuda.synchronize(self.server.device)
            try:
                self.model.load_state_dict(state, assign=True)
            except RuntimeError as error:
                raise StateError(
                    f"step {checkpoint.step} does not fit the model: {error}"
                ) from None
            self._loaded = checkpoint


def _refuse_meta(model: nn.Module) -> None:
    """Torch may compute with a tensor on the meta device as if it held anything, with no error."""
    left = [
        ".".join(filter(None, (path, name)))
        for path, module in model.named_modules()
        for name, value in (vars(module) | module._parameters | module._buffers).items()
        if name not in ("_parameters", "_buffers")
        and any(isinstance(leaf, torch.Tensor) and leaf.is_meta for leaf in tree_leaves(value))
    ]
    if left:
        raise ConfigError(
            f"the model has {', '.join(left)} on the meta device, outside its state dict; build"
            " only its embedding tables on meta, or give that a real value first"
        )


def _stand_in(module: Any, server: EmbeddingServer, path: str) -> _Served | None:
    """A subclass with a `forward` of its own stays, and is loaded whole like a dense weight."""
    kinds = {nn.Embedding.forward: Embedding, nn.EmbeddingBag.forward: EmbeddingBag}
    kind = kinds.get(type(module).forward)
    if kind is None or list(module.state_dict()) != ["weight"]:
        return None
    options = ["max_norm", "norm_type"]
    if kind is EmbeddingBag:
        options += ["mode", "include_last_offset", "padding_idx"]
    served: _Served = kind(
        server, f"{path}.weight", **{name: getattr(module, name) for name in options}
    )
    if served.embedding_dim != module.embedding_dim:
        raise ConfigError(
            f"{served.table} has {served.embedding_dim} columns in the checkpoint but"
            f" {module.embedding_dim} in the model; build the model as it was trained"
        )
    return served
