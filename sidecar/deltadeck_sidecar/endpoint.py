"""The HTTP endpoint of an injected sidecar: health, status and metrics."""

import socket
import threading
import time
from collections.abc import Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer

import msgspec
from msgspec.structs import replace
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from deltadeck.staging import protocol
from deltadeck_sidecar.admission import Admission
from deltadeck_sidecar.lanes import Lanes
from deltadeck_sidecar.watcher import Watcher

_LANE_METRICS = (
    (GaugeMetricFamily, "checkpoint_step", "The step of the rank's last durable commit."),
    (GaugeMetricFamily, "checkpoint_timestamp_seconds", "When that commit became durable."),
    (CounterMetricFamily, "checkpoints", "Commits made durable."),
    (CounterMetricFamily, "stall_seconds", "Training time spent on checkpoints."),
    (CounterMetricFamily, "written_bytes", "Bytes made durable."),
    (GaugeMetricFamily, "dirty_ratio", "The share of the state that the last checkpoint wrote."),
    (GaugeMetricFamily, "pending_bytes", "Bytes in the arena that are not yet durable."),
    (CounterMetricFamily, "restores", "Trainers that resumed from a checkpoint."),
    (GaugeMetricFamily, "lane_failing", "1 while the rank cannot checkpoint."),
    (GaugeMetricFamily, "cache_bytes", "What the rank's copy takes on the node's disk."),
)


class _Metrics(Collector):
    def __init__(self, lanes: Lanes, watcher: Watcher) -> None:
        self._lanes, self._watcher = lanes, watcher

    def collect(self) -> Iterator[Metric]:
        families = [
            kind(f"deltadeck_{name}", text, labels=["rank", "device"])
            for kind, name, text in _LANE_METRICS
        ]
        restored = CounterMetricFamily(
            "deltadeck_restored_bytes",
            "Bytes that trainers read to resume, from the node's copy or from the store.",
            labels=["rank", "device", "source"],
        )
        for lane in self._lanes.statuses():
            uploader = self._lanes.uploaders[lane.lane]
            progress = self._lanes.tenants[lane.lane].progress
            values = (
                lane.durable_step,
                lane.durable_time,
                uploader.checkpoints,
                progress.stall_seconds,
                uploader.written_bytes,
                progress.dirty_ratio,
                lane.pending_bytes,
                self._lanes.restores.get(lane.lane, 0),
                lane.error is not None,
                uploader.keeper.size if uploader.keeper else None,
            )
            for source, size in self._lanes.restored_bytes[lane.lane].copy().items():
                restored.add_metric([str(lane.rank), lane.device, source], size)
            for family, value in zip(families, values, strict=True):
                if value is not None:
                    family.add_metric([str(lane.rank), lane.device], float(value))
        yield from (*families, restored)
        store = self._watcher.status
        if store.last_step is not None:
            yield GaugeMetricFamily("deltadeck_model_bytes", "The state's size.", store.model_bytes)
            yield GaugeMetricFamily(
                "deltadeck_chain_bytes", "What a restore would read.", store.chain_bytes
            )


def start(port: int, lanes: Lanes, watcher: Watcher, admission: Admission, host: str) -> None:
    registry = CollectorRegistry()
    registry.register(_Metrics(lanes, watcher))

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            if self.path == "/healthz":
                body, kind = b"ok\n", "text/plain"
            elif self.path == "/status":
                status = replace(
                    watcher.status,
                    lanes=lanes.statuses(),
                    refusal=admission.refusal,
                    probe_error=admission.probe_error,
                )
                body, kind = msgspec.json.encode(status), "application/json"
            elif self.path == "/detached":  # As a hook, it holds SIGTERM back until the last save.
                while lanes.attached():
                    if protocol.hung_up(self.connection):
                        return
                    time.sleep(0.05)
                body, kind = b"ok\n", "text/plain"
            elif self.path == "/metrics":
                body, kind = generate_latest(registry), CONTENT_TYPE_LATEST
            else:
                self.send_error(HTTPStatus.NOT_FOUND)
                return
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            """Probes and scrapes would drown the log."""

    class Server(ThreadingHTTPServer):
        dual = not host and socket.has_dualstack_ipv6()
        address_family = socket.AF_INET6 if dual else socket.AF_INET

        def server_bind(self) -> None:
            TCPServer.server_bind(self)  # HTTPServer's asks the DNS for a name, and can hang.

    server = Server((host, port), Handler)
    threading.Thread(target=server.serve_forever, name="endpoint", daemon=True).start()
