"""The operator's Prometheus metrics. Only the leader reports on resources."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime

from prometheus_client import Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from deltadeck_operator.api.status import Status

ERRORS = Counter("deltadeck_operator_errors", "Passes and actions that failed.")
LEADER = Gauge("deltadeck_operator_leader", "1 in the replica that looks after resources.")
ADMISSIONS = Histogram(
    "deltadeck_operator_admission_seconds",
    "Time taken to admit or refuse a pod.",
    buckets=(0.005, 0.01, 0.025, 0.05, 0.1, 0.5, 2.5),
)


def _age(status: Status) -> float | None:
    taken = status.last_checkpoint_time
    return (datetime.now(UTC) - taken).total_seconds() if taken else None


_GAUGES: dict[str, tuple[str, Callable[[Status], float | None]]] = {
    "last_step": ("The step of the newest checkpoint.", lambda status: status.last_step),
    "checkpoint_age_seconds": ("Time since the newest checkpoint.", _age),
    "stored_bytes": ("What the store holds.", lambda status: status.stored_bytes),
    "restarts": ("Restarts of the current workload.", lambda status: status.restarts),
    "merge_failures": ("Merges that have failed in a row.", lambda status: status.merge.failures),
}


class Resources(Collector):
    """Reads the statuses at each scrape, so that a deleted resource leaves no series behind."""

    def __init__(self, statuses: Callable[[], dict[tuple[str, str], Status]]) -> None:
        self._statuses = statuses

    def collect(self) -> Iterator[GaugeMetricFamily]:
        statuses, labels = self._statuses(), ["namespace", "checkpoint"]
        for name, (description, read) in _GAUGES.items():
            family = GaugeMetricFamily(f"deltadeck_resource_{name}", description, labels=labels)
            for key, status in statuses.items():
                if (value := read(status)) is not None:
                    family.add_metric(key, value)
            yield family
        labels = [*labels, "type", "status", "reason"]
        family = GaugeMetricFamily("deltadeck_resource_condition", "Always 1.", labels=labels)
        for key, status in statuses.items():
            for found in status.conditions:
                family.add_metric([*key, found.type, found.status, found.reason], 1)
        yield family
