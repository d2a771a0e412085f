"""The pooling arguments of a lookup in Python: for the CPU's kernel, or for torch's on a GPU."""

from typing import Any, NamedTuple

import torch
from torch.nn import functional

from deltadeck.mirror.version import Ids
from deltadeck.serve.cache import lookups
from deltadeck.serve.cache.lookups import Bags
from deltadeck.serve.cache.view import View
from deltadeck.serve.tensors import id_array, id_tensor, upload, weight_tensor


class Pooling(NamedTuple):
    """One table's arguments, as the caller gave them."""

    offsets: Any
    mode: Any
    weights: Any
    include_last_offset: bool

    def is_wanted(self) -> bool:
        return not (self.offsets is None and self.mode is None and self.weights is None)

    def bags(self, name: str, ids: Ids) -> Bags | None:
        if not self.is_wanted():
            return None
        offsets, mode, weights, include_last_offset = self
        offsets = None if offsets is None else id_array(offsets, name)
        weights = None if weights is None else weight_tensor(weights, name).cpu().numpy()
        return lookups.as_bags(name, ids, offsets, mode, weights, include_last_offset)


def pool_gathered(
    view: View, name: str, ids: torch.Tensor, rows: torch.Tensor, pooled: Pooling
) -> torch.Tensor:
    """Pool rows on their GPU. Offsets that are there too are left for torch to check."""
    if name not in view.of:
        raise lookups.unknown(name, view.tables, view.step)
    if not (table := view.of[name]).can_pool:
        raise lookups.cannot_pool(table.table)
    offsets = None if pooled.offsets is None else id_tensor(pooled.offsets, name)
    weights = None if pooled.weights is None else weight_tensor(pooled.weights, name)
    mode = lookups.check_pooling(name, pooled.mode, ids, offsets, weights)
    count, device, closed = ids.numel(), rows.device, pooled.include_last_offset
    if offsets is None:
        offsets, closed = torch.arange(len(ids)) * ids.shape[1], False
    elif not offsets.is_cuda:
        bounds = offsets.tolist()
        if (bounds[0] if bounds else count) or bounds != sorted(bounds) or bounds[-1:] > [count]:
            raise lookups.bad_offsets(name, count)
    with torch.cuda.device(device):
        if weights is not None:
            weights = upload(weights.reshape(-1), device).to(rows.dtype)
        sums = functional.embedding_bag(
            torch.arange(count, device=device),
            rows.view(count, table.width // rows.element_size()),
            upload(offsets, device),
            mode=mode,
            per_sample_weights=weights,
            include_last_offset=closed,
        )
    return sums.view(len(sums), *table.row_shape)
