"""The Helm chart's values. `values.yaml` and `values.schema.json` are generated from these."""

from typing import Any, Literal

from pydantic import ConfigDict, Field

from deltadeck_operator.api.fields import Model


class _Section(Model):
    model_config = ConfigDict(extra="forbid")


class Image(_Section):
    repository: str = Field(default="deltadeck", min_length=1)
    """The image of the operator, sidecars, merges and servers, built from the Dockerfile."""
    tag: str = ""
    """The default is the chart's `appVersion`."""
    pull_policy: Literal["Always", "IfNotPresent", "Never"] = "IfNotPresent"
    """When nodes pull it."""
    pull_secrets: list[str] = Field(default=[])
    """Names of Secrets to pull it with. They must exist in each namespace that trains, too."""


class Certificate(_Section):
    days: int = Field(default=3650, ge=1)
    """How long a certificate that the chart makes is valid."""
    renew_before_days: int = Field(default=365, ge=0)
    """`helm upgrade` replaces a certificate that has less than this left."""
    cert_manager: bool = False
    """Have cert-manager issue and renew the certificate."""


class Monitoring(_Section):
    pod_monitor: bool = False
    """Create PodMonitors for the operator and the sidecars. Needs the Prometheus Operator."""
    rules: bool = False
    """Create a PrometheusRule with alerts. Needs the Prometheus Operator."""
    dashboard: bool = False
    """Create a ConfigMap with a dashboard, labelled for Grafana's sidecar."""
    labels: dict[str, str] = Field(default={})
    """More labels for those objects, for your Prometheus to select them by."""


class Values(_Section):
    image: Image = Image()
    """The one image."""
    namespaces: list[str] = Field(default=[])
    """Serve only these namespaces, with Roles in place of a ClusterRole. Empty means all."""
    replicas: int = Field(default=2, ge=1)
    """With one, no training pod can be created while the operator restarts."""
    poll_seconds: float = Field(default=5, ge=1)
    """How often the operator asks each sidecar for its progress."""
    webhook_port: int = Field(default=10250, ge=1024, le=65535)
    """The pods' port for the webhook. A private GKE cluster lets the API server reach this one."""
    install_crd: bool = True
    """Install and upgrade the CRD. It stays when the chart is uninstalled."""
    certificate: Certificate = Certificate()
    """The webhook's certificate."""
    monitoring: Monitoring = Monitoring()
    """Prometheus and Grafana."""
    resources: dict[str, Any] = Field(
        default={"requests": {"cpu": "50m", "memory": "160Mi"}, "limits": {"memory": "512Mi"}}
    )
    """Of each replica."""
    node_selector: dict[str, str] = Field(default={})
    """Of the operator's pods."""
    tolerations: list[dict[str, Any]] = Field(default=[])
    """Of the operator's pods."""
    priority_class_name: str = ""
    """Of the operator's pods."""
    global_: dict[str, Any] = Field(default={}, alias="global")
    """Unused. Helm passes it to every subchart."""
