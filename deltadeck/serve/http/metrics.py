"""A replica's state, for Prometheus."""

import time
from collections.abc import Iterator
from dataclasses import asdict

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from deltadeck.serve.replica import Replica

PREFIX = "deltadeck_serve_"


class ReplicaCollector(Collector):
    def __init__(self, replica: Replica) -> None:
        self._replica = replica

    def collect(self) -> Iterator[Metric]:
        stats, version, now = self._replica.stats, self._replica.tiers.version, time.time()
        ids = CounterMetricFamily(
            PREFIX + "ids", "Ids looked up, by the tier that answered.", labels=["table", "tier"]
        )
        rates = GaugeMetricFamily(
            PREFIX + "hit_rate", "The share of ids that a local cache answered.", labels=["table"]
        )
        for table, answered in list(stats.answered.items()):
            counts = asdict(answered)
            for tier, count in counts.items():
                ids.add_metric([table, tier], count)
            rates.add_metric(
                [table], (counts["gpu"] + counts["host"]) / (sum(counts.values()) or 1)
            )
        yield from (ids, rates)
        for name, text, value in (
            ("changed_rows", "Rows that refreshes have changed in place.", stats.changed_rows),
            ("read_bytes", "Bytes of rows and ids read from the store.", stats.read_bytes),
            ("refresh_failures", "Refreshes that failed.", stats.failures),
        ):
            yield CounterMetricFamily(PREFIX + name, text, value)
        if version:
            step, age = version.checkpoint.step, now - version.checkpoint.time
            stale = now - max(stats.fresh_at, version.checkpoint.time)
            for name, text, level in (
                ("step", "The step being served.", step),
                ("checkpoint_age_seconds", "Since the served checkpoint was taken.", age),
                ("staleness_seconds", "Since it was last known to be the newest.", stale),
            ):
                yield GaugeMetricFamily(PREFIX + name, text, level)
