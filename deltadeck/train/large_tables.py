"""Warns, once, of a large table that changes almost whole from one checkpoint to the next."""

from deltadeck.log import log
from deltadeck.runs import causes
from deltadeck.store.format import nodes
from deltadeck.train.capture.writer import Written
from deltadeck.units import format_size

_TIMES_RUNNING = 3


class LargeTables:
    def __init__(self) -> None:
        self._streaks: dict[str, int] | None = None
        self._explained: set[str] = set()

    def observe(self, written: Written) -> None:
        """Count a checkpoint of this rank. The first writes everything, and so says nothing."""
        streaks, first = self._streaks or {}, self._streaks is None
        self._streaks = {
            name: streaks.get(name, 0) + 1
            for name, (size, held) in written.tables.items()
            if not first and causes.changes_whole(size, held)
        }
        lasting = {name for name, times in self._streaks.items() if times >= _TIMES_RUNNING}
        if not lasting <= self._explained:
            self._warn(lasting - self._explained, written)

    def _warn(self, lasting: set[str], written: Written) -> None:
        self._explained |= lasting
        # Of the ranks that share a table, the one with its first shard speaks for all.
        ours = (s for s in written.shards if s.name in lasting and s.box.row == s.box.column == 0)
        large = {
            shard.name: written.tables[shard.name] for shard in ours if causes.is_large_table(shard)
        }
        if not large:
            return
        optimizers = causes.Optimizers([nodes.decode(written.tree)])
        # Optimizer state may pass the mark before its parameter does, or after.
        changing = {name for name in self._streaks or () if name not in self._explained}
        parameters = {optimizers.state[t].parameter for t in large if t in optimizers.state}
        tables = [*sorted(large, key=large.__getitem__, reverse=True), *parameters & changing]
        self._explained.update(tables)
        self._explained.update(t for t, s in optimizers.state.items() if s.parameter in tables)
        log.warning(
            "each checkpoint writes %s, since %s.",
            format_size(written.size),
            ". Also, ".join(causes.explain(tables, written.shards, optimizers)),
        )
