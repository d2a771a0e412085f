"""The short way for the usual lookup, much of whose time would otherwise be Python's."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, int64

from deltadeck.serve.cache.kernels import MEAN, READ, SUM, UNPOOLED, lookup_at, lookup_shared
from deltadeck.serve.cache.tiers import Tiers
from deltadeck.serve.cache.view import View
from deltadeck.serve.tensors import ServedTensor, from_array


def quick_lookup(
    view: View,
    tiers: Tiers,
    name: str,
    ids: Any,
    offsets: Any,
    mode: Any,
    include_last_offset: bool,
    by_row: bool,
) -> ServedTensor | None:
    """Look up plain tensors with one kernel call. Anything else, or a mistake, gives None."""
    table = view.of.get(name)
    for given in (ids,) if offsets is None else (ids, offsets):
        if not (
            type(given) is Tensor
            and given.dtype is int64
            and given.is_cpu
            and given.is_contiguous()
        ):
            return None
    if table is None or not tiers.direct:
        return None
    count = ids.numel()
    if by_row:
        table = table.by_row
    if offsets is None:
        if mode is not None:
            return None
        shape, bags, pooling, starts, bounds = (*ids.shape, *table.row_shape), count, UNPOOLED, 0, 0
    else:
        starts, bounds = offsets.data_ptr(), offsets.numel()
        pooling = SUM if mode is None or mode == "sum" else MEAN if mode == "mean" else UNPOOLED
        shape = (bags := bounds - include_last_offset, *table.row_shape)
        if not (pooling and bags > 0 and table.can_pool and ids.ndim == offsets.ndim == 1):
            return None
    rows: Any = from_array(np.empty(shape, table.dtype))
    out = rows.data_ptr()
    if count <= table.few or (threads := tiers.threads_for(view)) == 1:
        outside = lookup_at(table.fields, ids.data_ptr(), count, out, bags, pooling, starts, bounds)
    else:
        fates = np.empty(count, np.uint8)
        call = table.address, ids.data_ptr(), count, out, bags, fates.ctypes.data, READ, pooling
        outside = lookup_shared(threads, *call, starts, bounds, 0, 0)
    if outside < 0:
        return None
    rows.step = view.step
    rows.defaulted = (
        torch.from_numpy(tiers.defaulted(view, table, ids.numpy())) if outside else None
    )
    return rows  # type: ignore[no-any-return]
