"""Answers a request whose JSON has been seen before, with no parsing and no encoding.

With binary tensors the JSON holds only names and shapes, so a client's requests mostly repeat it.
"""

from typing import Any, NamedTuple

import numpy as np

from deltadeck.serve.cache import kernels
from deltadeck.serve.cache.sets import NO_ROWS
from deltadeck.serve.cache.tiers import Tiers
from deltadeck.serve.cache.view import NO_WEIGHTS, TableView, View
from deltadeck.serve.http import protocol
from deltadeck.serve.http.protocol import Query, Reply

_MOST_PLANS = 256
_LONGEST_JSON = 16 << 10


class _Plan(NamedTuple):
    body_size: int
    lookups: list[tuple[TableView, np.dtype[Any], int, int]]
    """For each output: its table, and the type, number and offset of its ids in the body."""
    header: bytes


def answer_again(view: View, json: bytes, body: bytes) -> Reply | None:
    """None if there is no plan for this JSON, or if an id needs more than a plain lookup."""
    plan: _Plan | None = view.plans.get(json)
    if plan is None or plan.body_size != len(body):
        return None
    tensors = []
    for table, dtype, count, offset in plan.lookups:
        ids = np.frombuffer(body, dtype, count, offset).astype(np.int64)
        out, fates = np.empty((count, table.width), np.uint8), np.empty(count, np.uint8)
        how = kernels.READ_IF_IN_MEMORY, kernels.UNPOOLED, NO_ROWS, NO_WEIGHTS, 0
        if kernels.lookup(table.fields, ids, out, fates, *how):
            return None
        tensors.append(out.ravel().data)
    return Reply(plan.header, tensors)


def answer_and_plan(
    view: View, tiers: Tiers, query: Query, limit: int, most_work: int, json: bytes, body_size: int
) -> Reply:
    """As `protocol.answer`. If the request is only of plain lookups, a plan is kept for it."""
    reply, lookups = protocol.answer(view, tiers, query, limit, most_work), []
    if query.id is not None or len(json) > _LONGEST_JSON or not tiers.direct:
        return reply
    for name, binary in query.outputs.items():
        table, place = view.of.get(name), query.places.get(name)
        if not (binary and table and place) or query.lookups[name][1] or table.keys_on_disk:
            return reply
        if tiers.defaults.vector(name) is not None:  # Its replies differ in their outputs.
            return reply
        lookups.append((table, *place))
    if len(view.plans) >= _MOST_PLANS:
        view.plans.clear()
    view.plans[json] = _Plan(body_size, lookups, reply.header)
    return reply
