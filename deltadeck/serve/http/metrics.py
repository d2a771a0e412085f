"""A server's state, for Prometheus. Whichever worker is asked reports for them all."""

import mmap
import time
from bisect import bisect_left
from collections.abc import Iterator

import numpy as np
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from deltadeck.serve.cache.view import TIERS, View
from deltadeck.serve.replica import Stats

PREFIX = "deltadeck_serve_"
_BOUNDS = [scale * 10.0**power for power in range(-4, 1) for scale in (1, 2.5, 5)] + [np.inf]
_SECONDS, _DROPS, _WORDS = range(len(_BOUNDS), len(_BOUNDS) + 3)


class Traffic:
    """Counts of requests, in memory that forked workers share. Each writes to a row of its own."""

    def __init__(self, workers: int) -> None:
        self._all = self._own = memoryview(mmap.mmap(-1, 8 * _WORDS * workers)).cast("d")

    def become(self, worker: int) -> None:
        self._own = self._all[worker * _WORDS :]

    def observe(self, seconds: float) -> None:
        self._own[bisect_left(_BOUNDS, seconds)] += 1
        self._own[_SECONDS] += seconds

    def count_drop(self) -> None:
        self._own[_DROPS] += 1

    def collect(self) -> Iterator[Metric]:
        totals = np.asarray(self._all).reshape(-1, _WORDS).sum(0)
        buckets = list(zip(map(floatToGoString, _BOUNDS), totals.cumsum().tolist(), strict=False))
        seconds, drops = totals[[_SECONDS, _DROPS]].tolist()
        yield HistogramMetricFamily(PREFIX + "request_seconds", "Time to answer.", buckets, seconds)
        yield CounterMetricFamily(PREFIX + "dropped_clients", "Slow clients dropped.", drops)


class ServerCollector(Collector):
    def __init__(self, stats: Stats, view: View | None, traffic: Traffic) -> None:
        self._stats, self._view, self._traffic = stats, view, traffic

    def collect(self) -> Iterator[Metric]:
        stats, view, now = self._stats, self._view, time.time()
        ids = CounterMetricFamily(
            PREFIX + "ids", "Ids looked up, by the tier that answered.", labels=["table", "tier"]
        )
        rates = GaugeMetricFamily(
            PREFIX + "hit_rate", "The share of ids that a local cache answered.", labels=["table"]
        )
        for name, table in view.of.items() if view else ():
            counts = {tier: getattr(table.answered, tier) for tier in TIERS}
            if total := sum(counts.values()):
                for tier, count in counts.items():
                    ids.add_metric([name, tier], count)
                rates.add_metric([name], (counts["gpu"] + counts["host"]) / total)
        yield from (ids, rates, *self._traffic.collect())
        for name, text, value in (
            ("changed_rows", "Rows that refreshes have changed in place.", stats.changed_rows),
            ("read_bytes", "Bytes of rows and ids read from the store.", stats.read_bytes),
            ("refresh_failures", "Refreshes that failed.", stats.failures),
        ):
            yield CounterMetricFamily(PREFIX + name, text, value)
        text = "1 while the newest checkpoint is not served because of a NaN or an infinity."
        yield GaugeMetricFamily(PREFIX + "nonfinite", text, stats.nonfinite_step is not None)
        if view:
            taken = view.checkpoint.time
            stale = now - max(stats.fresh_at, taken)
            for name, text, level in (
                ("step", "The step being served.", view.step),
                ("checkpoint_age_seconds", "Since the served checkpoint was taken.", now - taken),
                ("staleness_seconds", "Since it was last known to be the one to serve.", stale),
            ):
                yield GaugeMetricFamily(PREFIX + name, text, level)
