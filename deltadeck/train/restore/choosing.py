"""Rank 0 chooses a checkpoint and all ranks read it, again if a merge replaced it meanwhile."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

from deltadeck.errors import Damaged
from deltadeck.store.backends.interface import Store
from deltadeck.store.catalog.catalog import Catalog, with_catalog
from deltadeck.store.catalog.readers import reading
from deltadeck.store.format.keys import Point
from deltadeck.store.format.records import Checkpoint
from deltadeck.train.distributed.ranks import Ranks
from deltadeck.train.restore.source import Choice, Source
from deltadeck.verify.checkpoints import add_recovery_hint

Choose = Callable[[Catalog], Choice | None]


class Chosen[Result](NamedTuple):
    checkpoint: Checkpoint
    head: Point | None
    """The store's newest checkpoint, as rank 0 saw it."""
    result: Result


def read_chosen[Result](
    store: Store,
    ranks: Ranks,
    choose: Choose,
    action: Callable[[Source], Result],
) -> Chosen[Result] | None:
    """Run `action` on every rank, unless nothing is chosen. It must raise its errors on all."""
    failures: dict[int, Damaged] = {}

    def plan(catalog: Catalog) -> tuple[Choice | None, Point | None]:
        if catalog.version in failures:  # No merge explains it.
            raise failures[catalog.version]
        return choose(catalog), catalog.head

    def attempt(choice: Choice) -> Result:
        rank, count = ranks.place
        own = rank if choice.checkpoint.ranks == count else None
        with nullcontext() if ranks.rank else reading(store, choice.checkpoint, choice.version):
            return action(ranks.each(lambda: Source(choice, own, store)))

    while True:
        try:
            choice, head = ranks.lead(lambda: with_catalog(store, plan))
        except Damaged as damage:
            raise _with_hint(store, ranks, damage) from damage
        if choice is None:
            return None
        try:
            return Chosen(choice.checkpoint, head, attempt(choice))
        except Damaged as damage:
            failures[choice.version] = damage


def _with_hint(store: Store, ranks: Ranks, damage: Damaged) -> Damaged:
    if ranks.place[1] == 1:
        return add_recovery_hint(store, damage)
    # Finding that step means reading whole checkpoints, while all other ranks would wait.
    hint = f"`deltadeck verify {store.uri}` finds the newest step that still restores"
    return Damaged(f"{damage}; {hint}")
