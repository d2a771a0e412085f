"""Sparse and quantized tensors, as the dense tensors that they consist of."""

from collections.abc import Callable
from typing import Any

import torch

from deltadeck.errors import StateError

_BY_ROW = {torch.sparse_csr: "csr", torch.sparse_bsr: "bsr"}
_COMPRESSED = {**_BY_ROW, torch.sparse_csc: "csc", torch.sparse_bsc: "bsc"}


def split(tensor: torch.Tensor, name: str) -> tuple[str, dict[str, Any]] | None:
    """The name of a maker and its arguments, or None for a tensor that is dense already."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return None
    layout = tensor.layout
    if layout is torch.strided and not tensor.is_quantized:
        return None
    tensor = tensor.detach()
    if layout is torch.sparse_coo:
        # Not coalesced first: that would change the order of the sums to come.
        parts = {"indices": tensor._indices(), "values": tensor._values()}
        return "coo", {**parts, "size": tensor.size(), "coalesced": tensor.is_coalesced()}
    if layout in _COMPRESSED:
        by_row = layout in _BY_ROW
        return _COMPRESSED[layout], {
            "compressed": tensor.crow_indices() if by_row else tensor.ccol_indices(),
            "plain": tensor.col_indices() if by_row else tensor.row_indices(),
            "values": tensor.values(),
            "size": tensor.size(),
        }
    if tensor.dtype not in (torch.qint8, torch.quint8, torch.qint32):
        raise StateError(f"{name} is a {layout} tensor of {tensor.dtype}, which cannot be stored")
    if tensor.qscheme() == torch.per_tensor_affine:
        scale, zero = tensor.q_scale(), tensor.q_zero_point()
        return "per_tensor", {"values": tensor.int_repr(), "scale": scale, "zero": zero}
    return "per_channel", {
        "values": tensor.int_repr(),
        "scales": tensor.q_per_channel_scales(),
        "zeros": tensor.q_per_channel_zero_points(),
        "axis": tensor.q_per_channel_axis(),
    }


def _coo(indices: torch.Tensor, values: torch.Tensor, size: torch.Size, coalesced: bool) -> Any:
    return torch.sparse_coo_tensor(
        indices, values, size, is_coalesced=coalesced, check_invariants=True
    )


def _compressed(layout: torch.layout) -> Callable[..., torch.Tensor]:
    return lambda *parts: torch.sparse_compressed_tensor(
        *parts, layout=layout, check_invariants=True
    )


MAKERS: dict[str, Callable[..., Any]] = {
    "coo": _coo,
    **{name: _compressed(layout) for layout, name in _COMPRESSED.items()},
    "per_tensor": torch._make_per_tensor_quantized_tensor,
    "per_channel": torch._make_per_channel_quantized_tensor,
}
