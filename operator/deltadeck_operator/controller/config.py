"""The operator's settings, which the chart passes on its command line."""

from argparse import ArgumentParser
from dataclasses import dataclass
from pathlib import Path

from deltadeck_operator.specs.containers import Image

METRICS_PORT = 8080
HEALTH_PORT = 8081


@dataclass(frozen=True)
class Config:
    image: Image
    namespaces: list[str]
    """Those to serve. Empty means all."""
    own_namespace: str
    lease: str
    identity: str
    certificates: Path
    poll_seconds: float
    webhook_port: int
    any_address: str
    """The wildcard of the pod's own address family."""
    publish_to: str | None
    """The webhook configuration that this replica has to add its CA to, if any."""


def parse_arguments(arguments: list[str] | None = None) -> Config:
    parser = ArgumentParser("python -m deltadeck_operator", description="The DeltaDeck operator.")
    add = parser.add_argument
    add("--image", required=True, help="the image of sidecars and merge Jobs")
    add("--pull-policy", default="IfNotPresent")
    add("--pull-secret", action="append", default=[])
    add("--namespace", action="append", default=[], help="serve only these; the default is all")
    add("--own-namespace", required=True, help="where the lease is")
    add("--lease", required=True, help="the Lease by which replicas choose a leader")
    add("--identity", required=True, help="this replica's name")
    add("--certificates", required=True, type=Path, help="a folder with tls.crt and tls.key")
    add("--poll-seconds", type=float, default=5, help="how often sidecars are asked for progress")
    add("--webhook-port", type=int, default=10250)
    add("--pod-ip", default="", help="tells whether to listen on IPv4 or IPv6")
    add("--publish-ca", help="add ca.crt to the bundle of this MutatingWebhookConfiguration")
    given = parser.parse_args(arguments)
    return Config(
        Image(given.image, given.pull_policy, tuple(given.pull_secret)),
        given.namespace,
        given.own_namespace,
        given.lease,
        given.identity,
        given.certificates,
        given.poll_seconds,
        given.webhook_port,
        "::" if ":" in given.pod_ip else "0.0.0.0",
        given.publish_ca,
    )
